"""ERRNet camouflaged object detection, from a PyTorch checkpoint to verified TensorRT engines."""

import os
from typing import TYPE_CHECKING, Any

from .errors import Refusal

if TYPE_CHECKING:
    from .detector import Detector

# ONNX Runtime reports each model and session to Microsoft, unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"
__all__ = ["Detector", "Refusal", "__version__"]


def __getattr__(name: str) -> Any:
    """Import `Detector` lazily: it loads NumPy and OpenCV, which would slow down `--help`."""
    if name == "Detector":
        from .detector import Detector

        return Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
