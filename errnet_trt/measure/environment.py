"""The hardware and software environment of a measurement."""

import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from .. import __version__
from ..system.cpu import get_core_count, get_cpu_info
from ..system.cuda import list_gpus

_PACKAGES = "torch onnx onnxruntime onnxruntime-gpu tensorrt tensorrt-rtx cuda-bindings triton openvino numpy pillow"


def get_package_versions(names: Iterable[str] = tuple(_PACKAGES.split())) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


def describe_environment() -> dict[str, Any]:
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "errnet-trt": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{get_cpu_info()}, {get_core_count()} core{'s' * (get_core_count() > 1)}",
        "gpus": [gpu.description for gpu in list_gpus()[0]],
        "packages": get_package_versions(),
    }
