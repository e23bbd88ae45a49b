"""One interface to every runtime. The suffix of a model file selects its runner."""

import os
from collections.abc import Collection
from pathlib import Path

from .backends import get_backend_for_model
from .backends.base import Runner
from .backends.pytorch.backend import open_checkpoint
from .errors import Refusal

__all__ = ["Runner", "open_checkpoint", "open_runner"]


def open_runner(
    model: str | os.PathLike[str],
    device: str = "auto",
    required_outputs: Collection[str] | None = None,
    for_throughput: bool = False,
) -> Runner:
    """Open `model`. It may omit outputs not in `required_outputs`, and is tuned for latency unless `for_throughput`."""
    path = Path(model)
    if not path.is_file():
        raise Refusal(f"There is no model at {path}. Create one with errnet-trt export, then errnet-trt build.")
    return get_backend_for_model(path, device).open(path, device, required_outputs, for_throughput)
