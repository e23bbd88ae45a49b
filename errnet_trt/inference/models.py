"""Selects the models to run when none is named, and reports those that are skipped."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.base import Artifact
from ..artifacts.engine import EngineFile
from ..artifacts.graph import GraphFile
from ..artifacts.project import ModelSelection, list_project_models, read_artifact
from ..contract import DEFAULT_GRAPH, ENGINE_DIR, EXPORT_DIR, MASK
from ..errors import Refusal, Unavailable
from ..runners import Runner, open_runner
from ..system.cuda import select_gpu
from ..system.progress import log

# Fastest first, for models that `deploy` has not benchmarked. `tensorrt_rtx` does not fuse requantization, so
# TensorRT's INT8 is not assumed to be faster than its FP16.
_GPU_RANKING = (
    *("int8.fused", "fp16.fused", "fp16.engine", "int8.engine", "fp32.engine", "fp32.fused"),
    *("fp16.onnx", "fp32.onnx", "int8.onnx"),
)
_CPU_RANKING = ("int8.onnx", "int8.cpu", "fp32.onnx", "fp16.onnx")


@dataclass(frozen=True)
class SkippedItem:
    model: str
    reason: str
    broken: bool = False
    """True if the cause is the file, and false if it is this machine."""

    @classmethod
    def from_refusal(cls, refusal: Refusal, model: object) -> "SkippedItem":
        return cls(str(model), str(refusal), not isinstance(refusal, Unavailable))


def _find_model_paths() -> list[Path]:
    if models := list_project_models():
        return models
    raise Refusal(f"There is no model in {EXPORT_DIR}/ or {ENGINE_DIR}/. Name one, or run: errnet-trt export")


def open_models[T](
    models: Iterable[str | os.PathLike[str]],
    device: str,
    skipped: list[SkippedItem],
    open_model: Callable[[Path, str], T],
) -> Iterator[T]:
    """Yield `models` opened; the caller closes them. If it is empty, try the project's, adding errors to `skipped`."""
    named_paths = [Path(model) for model in models]
    opened_count = 0
    for path in named_paths or _find_model_paths():
        try:
            if not named_paths:
                read_artifact(path).check_not_stale()
            model = open_model(path, device)
        except Refusal as refusal:
            if named_paths:
                raise
            skipped.append(SkippedItem.from_refusal(refusal, path))
            continue
        opened_count += 1
        yield model
    if not opened_count:
        reasons = " ".join(dict.fromkeys(entry.reason for entry in skipped))
        raise Refusal(f"No model can run on device={device!r}. {reasons}")


def _read_usable_models(
    outputs: Collection[str], selection: ModelSelection, errors: list[Refusal]
) -> Iterator[Artifact]:
    for path in _find_model_paths():
        try:
            model = read_artifact(path)
            model.info.require_trained(path)
            model.info.require_outputs(path, outputs)
            model.check_not_stale()
            source_checksum = model.sources[-1].checksum if _get_kind(model) == "int8.cpu" and model.sources else None
            if selection.rejected and selection.rejected.keys() & {model.digest, source_checksum}:
                raise Refusal(f"deploy rejected {path}: see its report.")
        except Refusal as refusal:
            errors.append(refusal)
        else:
            yield model


def _filter_by_weights(models: list[Artifact], selected: Artifact | None) -> list[Artifact]:
    """Return the `models` with the weights of `selected`, or else the only weights, preferring unpruned ones."""
    if selected:
        return [model for model in models if model.info.weights_sha256 == selected.info.weights_sha256]
    models = [model for model in models if not model.info.teacher] or models
    if len({model.info.weights_sha256 for model in models}) > 1:
        lines = "".join(f"\n  {model.path} ({model.info.weights}, {model.info.weights_sha256[:8]})" for model in models)
        raise Refusal(f"The models have different weights. Select one with --model, or run deploy.{lines}")
    return models


def _get_kind(model: Artifact) -> str:
    is_cpu_form = isinstance(model, GraphFile) and model.metadata.cpu_form
    return model.info.precision + (".cpu" if is_cpu_form else model.path.suffix.lower())


def _rank_candidates(models: list[Artifact], first: Artifact | None, device: str) -> Iterator[tuple[Artifact, str]]:
    """Yield (model, device) pairs in the order to try: every GPU candidate precedes the CPU fallbacks."""

    def sort_models(order: tuple[str, ...], first: Artifact | None) -> list[Artifact]:
        kinds = {model: _get_kind(model) for model in models}
        return sorted(
            (model for model in models if kinds[model] in order),
            key=lambda model: (
                model is not first,
                MASK not in model.info.outputs,
                order.index(kinds[model]),
                model.path.name.partition(".")[0] != DEFAULT_GRAPH.stem,
            ),
        )

    if gpu := select_gpu(device):
        yield from ((model, f"cuda:{gpu.index}") for model in sort_models(_GPU_RANKING, first))
    if not gpu or device == "auto":
        yield from ((model, "cpu" if gpu else device) for model in sort_models(_CPU_RANKING, None if gpu else first))


def _open_default(device: str, outputs: Collection[str], streams: bool) -> Runner:
    selection, errors = ModelSelection.read(), list[Refusal]()
    models = list(_read_usable_models(outputs, selection, errors))
    selected = next((model for model in models if selection.digest and model.digest == selection.digest), None)
    if selection.model and not selected:
        log.warning("%s, which deploy selected, is missing, modified or unusable on this machine.", selection.model)
    models, gpu = _filter_by_weights(models, selected), select_gpu(device)
    if not gpu and any(isinstance(model, EngineFile) for model in models):
        errors.insert(0, Unavailable(f"{ENGINE_DIR}/, since an engine needs an NVIDIA GPU."))
    for model, target in _rank_candidates(models, selected if selection.on_gpu == bool(gpu) else None, device):
        try:
            runner = open_runner(model.path, target, outputs, streams)
        except Refusal as refusal:
            errors.append(refusal)
            continue
        for error in {str(error): error for error in errors}.values():
            is_expected = isinstance(error, Unavailable) and runner.gpu == gpu
            log.log(logging.INFO if is_expected else logging.WARNING, "Skipped: %s", error)
        if gpu and not runner.gpu:
            log.warning("No model can use %s, so %s runs on the CPU.", gpu, model.path)
        return runner
    cause = errors[-1] if errors else ""
    raise Refusal(f"No usable model in {EXPORT_DIR}/ or {ENGINE_DIR}/ for device={device!r}. {cause}")


def open_trained_model(
    model: str | os.PathLike[str] | None, device: str, outputs: Collection[str], streams: bool = True
) -> Runner:
    """Open `model`, else `deploy`'s selection, else the highest ranked. It must be trained, and have `outputs`."""
    runner = _open_default(device, outputs, streams) if model is None else open_runner(model, device, outputs, streams)
    try:
        runner.info.require_trained(runner.name)
        runner.info.require_outputs(runner.name, outputs)
    except Refusal:
        runner.close()
        raise
    log.info("Using %s", runner)
    return runner
