"""The backend for PyTorch checkpoints."""

import os
from collections.abc import Collection
from pathlib import Path

from ...system.install import require_modules
from ..base import Backend, Runner


def open_checkpoint(
    weights: str | os.PathLike[str] | None, device: str = "auto", arch: str | None = None, encoder: str | None = None
) -> Runner:
    """Return a PyTorch FP32 runner for `weights`, which may be any value that `--weights` accepts."""
    require_modules("Running a checkpoint", "torch", "timm", "safetensors")
    from .runner import TorchRunner

    return TorchRunner(weights, device, arch, encoder)


class PyTorch(Backend):
    def open(self, path: Path, device: str, required_outputs: Collection[str] | None, for_throughput: bool) -> Runner:
        return open_checkpoint(path, device)


BACKEND = PyTorch()
