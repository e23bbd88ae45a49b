"""The state file from which an interrupted run resumes."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..contract import check_format
from ..errors import Refusal
from ..model.checkpoint import read_checkpoint
from ..system.files import write_atomically
from ..system.overwrite import OutputPath
from .steps import Learner

FORMAT = 1
SAVE_INTERVAL_S = 120
MAX_SAVE_TIME_FRACTION = 0.05
"""The largest fraction of the wall-clock time that may be spent on saving."""


def create_outputs(
    path: Path, plot_suffix: str, overwrite: bool, inputs: Iterable[Path] = ()
) -> tuple[OutputPath, OutputPath]:
    """Return the destinations of the checkpoint at `path` and of its plot."""
    if path.suffix != ".safetensors":
        raise Refusal(f"--out must end in .safetensors, the output format, got {path}.")
    plot_path = path.with_suffix(plot_suffix)
    return OutputPath(path, "--out", overwrite, inputs=inputs), OutputPath(plot_path, "--out", overwrite)


class ResumeFile:
    """`<output_path>.resume`. A run resumes from it only if `run_fingerprint`, over its data and settings, matches."""

    def __init__(self, output_path: Path, run_fingerprint: str) -> None:
        self.path, self._run_fingerprint = output_path.with_name(f"{output_path.name}.resume"), run_fingerprint
        self._last_save_time, self._save_duration = time.monotonic(), 0.0

    def read_run_state(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        state = read_checkpoint(self.path)[0]
        check_format(self.path, state.get("format"), FORMAT)
        if state["run"] != self._run_fingerprint:
            raise Refusal(
                f"{self.path} is from a run with other data or settings (fingerprint {state['run']}, "
                f"expected {self._run_fingerprint}). Repeat that run's command, or delete the file."
            )
        return state

    def save_state_if_due(self, learner: Learner, ignore_interval: bool = False) -> None:
        """Save `learner` every `SAVE_INTERVAL_S`, or now if `ignore_interval`, within `MAX_SAVE_TIME_FRACTION`."""
        now, interval = time.monotonic(), 0 if ignore_interval else SAVE_INTERVAL_S
        if now - self._last_save_time >= max(self._save_duration / MAX_SAVE_TIME_FRACTION, interval):
            with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
                torch.save({"format": FORMAT, "run": self._run_fingerprint, **learner.get_state()}, file)
            self._last_save_time = time.monotonic()
            self._save_duration = self._last_save_time - now

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)
