"""A runner that replays a model's maps, so that everything outside the network can be timed without a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import numpy as np

from errnet_trt.backends.base import Outputs, Runner, concatenate_outputs

_KEY_STRIDE = 997


class ReplayRunner(Runner):
    """Runs `source` once for each distinct input, and afterwards returns the recorded maps."""

    def __init__(self, source: Runner) -> None:
        super().__init__(__file__, source.info, "replay", None)  # `predict` hashes this file, in place of the model.
        self.source = source
        self.recordings: dict[tuple[bytes, tuple[str, ...]], Outputs] = {}

    def replay_outputs(self, network_input: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        key = network_input.ravel()[::_KEY_STRIDE].tobytes(), outputs
        if key not in self.recordings:
            self.recordings[key] = self.source.run(network_input[None], outputs)
        return self.recordings[key]

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        return concatenate_outputs([self.replay_outputs(network_input, outputs) for network_input in batch])

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        return lambda: self.run(batch)

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        return {}

    def close(self) -> None:
        """Stay open, since each workflow closes its runner."""

    def patch_open_runner(self) -> AbstractContextManager[object]:
        """Make `predict`, `serve` and `Detector` use this runner for any model."""
        return patch("errnet_trt.inference.models.open_runner", lambda *args, **kwargs: self)
