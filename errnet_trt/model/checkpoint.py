"""Read checkpoints in the common save formats, without executing any code from them."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..contract import check_format
from ..errors import Refusal, summarize_error
from ..system.files import write_bytes
from .legacy import MAGIC, read_legacy_checkpoint

FORMAT = 2
"""Version 2 adds `widths`, `side` and `teacher`. An unpruned checkpoint is still written as version 1."""
State = dict[str, Tensor]
_WRAPPER_PREFIXES = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_UNUSED_KEYS = re.compile(r"^resnet\.fc\.|(^|\.)(num_batches_tracked|total_ops|total_params|n_averaged)$")
"""The ImageNet classifier, and the counters of batch norm, THOP and `AveragedModel`."""
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")


def _list_safe_globals() -> list[Any]:
    """Return the types that training scripts save with the weights: options, PyTorch's version and NumPy scores."""
    factories = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    aliases = [(factory, f"numpy.core.multiarray.{factory.__name__}") for factory in factories]  # type: ignore[union-attr]
    dtypes = [type(np.dtype(code)) for code in "?bBhiIlLefd"]
    return [argparse.Namespace, TorchVersion, type(Path()), np.dtype, np.ndarray, *factories, *aliases, *dtypes]


def _format_unpickling_error(path: Path) -> str:
    """Name the unsafe globals in `path`. PyTorch can list them without executing them, but only for the zip format."""
    remedy = "Save only the weights: torch.save(model.state_dict(), FILE)"
    with suppress(Exception), torch.serialization.safe_globals(_list_safe_globals()):  # Corrupt files raise any type.
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return f"{path} would run code when loaded ({', '.join(sorted(names)[:3])}), so it was rejected. {remedy}"
    return f"{path} is truncated, or is not plain data and would run code when loaded. Copy it again. {remedy}"


def read_checkpoint(path: Path) -> tuple[Any, dict[str, str]]:
    """Return the deserialized content of `path`, and its metadata, which only safetensors files have."""
    with path.open("rb") as file:
        header = file.read(512)
    is_safetensors = header[7:9] == b"\0{"
    if not is_safetensors and header.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise Refusal(f"{path} is a saved web page, not a checkpoint. Download the checkpoint file again.")
    if header.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer, not a checkpoint. Run: git lfs pull")
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as tensors:
                return {key: tensors.get_tensor(key) for key in tensors.keys()}, tensors.metadata() or {}  # noqa: SIM118
        if MAGIC in header[:32]:
            ignored_names = [
                entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__name__}"
                for entry in _list_safe_globals()
            ]
            with path.open("rb") as file:
                return read_legacy_checkpoint(file, path.stat().st_size, ignored_names), {}
        with (
            torch.serialization.safe_globals(_list_safe_globals()),
            warnings.catch_warnings(),
            path.open("rb") as file,
        ):
            warnings.simplefilter("ignore")
            return torch.load(file, "cpu", weights_only=True), {}
    except pickle.UnpicklingError:
        raise Refusal(_format_unpickling_error(path)) from None
    except Exception as error:  # Corrupt files raise almost any exception type.
        cause = summarize_error(error)[:80]
        raise Refusal(f"{path} is truncated or is not a checkpoint ({cause}). Copy or download it again.") from None


def _find_state_dicts(content: object, parent_key: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, Mapping):
        tensors = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
        if any("." in key for key in tensors):
            yield parent_key, tensors
        for key, value in content.items():
            yield from _find_state_dicts(value, str(key))


def _strip_key_prefixes(state: State) -> State:
    """Remove `module.` and `_orig_mod.` at any depth, and any prefix common to all keys of `state`."""
    state = {_WRAPPER_PREFIXES.sub("", key): value for key, value in state.items() if not _UNUSED_KEYS.search(key)}
    while len({key.partition(".")[0] for key in state}) == 1 and all(key.count(".") > 1 for key in state):
        state = {key.partition(".")[2]: value for key, value in state.items()}
    return {key: value for key, value in state.items() if not _UNUSED_KEYS.search(key)}


def read_state(path: Path) -> tuple[State, dict[str, str]]:
    """Return the state dict in `path`, with wrapper prefixes removed from its keys, and the file's metadata."""
    if not path.is_file():
        raise Refusal(f"There is no checkpoint at {path}. Set --weights to an existing file, or to 'official'.")
    content, metadata = read_checkpoint(path)
    if "errnet_trt.format" in metadata:
        check_format(path, metadata["errnet_trt.format"], FORMAT)
    candidates = list(_find_state_dicts(content))
    if not candidates:
        raise Refusal(f"{path} contains no state dict. Save one: torch.save(model.state_dict(), FILE)")
    max_key_count = max(len(state) for _, state in candidates)
    candidates = [(key, state) for key, state in candidates if len(state) > max_key_count / 2]
    selected = [state for key, state in candidates if key in _STATE_KEYS or len(candidates) == 1]
    if len(selected) != 1:
        names = ", ".join(repr(key) for key, _ in candidates)
        raise Refusal(f"{path} contains several state dicts ({names}); expected one. Save it in a separate file.")
    return _strip_key_prefixes(selected[0]), metadata


def get_used_state(module: torch.nn.Module) -> State:
    return {key: value for key, value in module.state_dict().items() if not _UNUSED_KEYS.search(key)}


def load_state(module: torch.nn.Module, state: State, path: Path, model_name: str) -> None:
    """Load `state` into `module`, or raise a `Refusal` that names `path`, `model_name` and the mismatched keys."""
    expected = get_used_state(module)
    common_keys = [key for key in expected if key in state]
    mismatches = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "with the wrong shape": [
            f"{key} is {list(state[key].shape)}, expected {list(expected[key].shape)}"
            for key in common_keys
            if state[key].shape != expected[key].shape
        ],
        "NaN or infinite": [key for key in common_keys if not state[key].isfinite().all()],
    }
    if any(mismatches.values()):
        is_other_model = len(mismatches["missing"]) > len(expected) / 5
        details = "; ".join(
            f"{len(keys)} {category}: {', '.join(keys[:3])}{', …' * (len(keys) > 3)}"
            for category, keys in mismatches.items()
            if keys
        )
        summary = "contains another model's weights; expected" if is_other_model else "does not match"
        raise Refusal(f"{path} {summary} {model_name}. Keys: {details}.")
    module.load_state_dict(state, strict=False)


def save_checkpoint(path: Path, state: State, **metadata: str) -> None:
    tensors = {key: value.contiguous() for key, value in state.items()}
    version = FORMAT if "widths" in metadata else 1
    write_bytes(path, safetensors.torch.save(tensors, {"errnet_trt.format": str(version), **metadata}))
