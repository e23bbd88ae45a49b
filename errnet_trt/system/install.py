"""Builds the platform-specific install command for a missing optional dependency."""

import sys
from importlib.metadata import PackageNotFoundError, requires
from importlib.util import find_spec
from pathlib import Path

from ..errors import Unavailable
from . import cuda

_EXTRA_BY_MODULE = {
    **dict.fromkeys(("torch", "timm", "onnxscript", "safetensors", "gdown", "matplotlib"), "torch"),
    **dict.fromkeys(("fastapi", "uvicorn", "python_multipart"), "serve"),
    "openvino": "openvino",
    "ray": "ray",
    "triton": "fused",
}
_JETSON_RELEASE_PATH = Path("/etc/nv_tegra_release")
_JETSON_REMEDIES = {
    "tensorrt": "sudo apt install python3-libnvinfer, and create the environment with --system-site-packages",
    "cuda": "pip uninstall onnxruntime, and install the onnxruntime-gpu that NVIDIA builds for your JetPack",
}


def _get_requirements(extra: str) -> list[str]:
    """Return the requirements of `extra` individually, since the user may have no clone of the repository."""
    try:
        entries = [line.partition(";") for line in requires("errnet-trt") or ()]
    except PackageNotFoundError:  # Run from a source tree.
        return [f".[{extra}]"]
    return [name.strip() for name, _, marker in entries if f"extra == '{extra}'" in marker.replace('"', "'")]


def get_install_command(extra: str) -> str:
    if extra in _JETSON_REMEDIES and _JETSON_RELEASE_PATH.exists():
        return _JETSON_REMEDIES[extra]
    command = "pip install " + " ".join(f'"{requirement}"' for requirement in _get_requirements(extra))
    if extra == "torch" and sys.platform == "win32" and cuda.list_gpus()[0]:  # PyPI's PyTorch for Windows has no CUDA.
        index_url = "https://download.pytorch.org/whl/cu132"
        return f"pip install --force-reinstall torch torchvision --index-url {index_url}, then {command}"
    return command


def require_modules(purpose: str, *modules: str) -> None:
    """Raise `Unavailable`, with the install command, if any of the optional `modules` is not installed."""
    for module in modules:
        if find_spec(module) is None:
            command = get_install_command(_EXTRA_BY_MODULE[module])
            raise Unavailable(f"{purpose} needs {module}, which is not installed. Run: {command}")
