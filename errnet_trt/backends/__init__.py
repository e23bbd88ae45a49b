"""One subpackage per runtime, behind the interfaces in `base`. Each is imported lazily."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ..contract import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES, GRAPH_SUFFIX, OPENVINO
from ..errors import Refusal

if TYPE_CHECKING:
    from .base import Backend, EngineBackend

_BACKEND_BY_SUFFIX = {
    **dict.fromkeys(CHECKPOINT_SUFFIXES, "pytorch"),
    GRAPH_SUFFIX: "onnxruntime",
    **{suffix: name for name, suffix in ENGINE_SUFFIXES.items()},
}


def get_backend_for_model(model_path: Path, device: str = "auto") -> "Backend":
    if model_path.suffix.lower() not in _BACKEND_BY_SUFFIX:
        raise Refusal(
            f"{model_path} is not a model: expected a suffix in {', '.join(_BACKEND_BY_SUFFIX)}, "
            f"got {model_path.suffix!r}."
        )
    name = _BACKEND_BY_SUFFIX[model_path.suffix.lower()]
    if (name, device) == ("onnxruntime", OPENVINO):
        name = OPENVINO
    return import_module(f"{__name__}.{name}.backend").BACKEND


def get_engine_backend(name: str) -> "EngineBackend":
    if name not in ENGINE_SUFFIXES:
        raise Refusal(f"backend must be one of {', '.join(ENGINE_SUFFIXES)}, got {name!r}.")
    return import_module(f"{__name__}.{name}.backend").BACKEND
