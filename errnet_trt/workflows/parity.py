"""Check each output of each model for parity with PyTorch FP32."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.accuracy import Difference
from ..artifacts.info import ModelInfo
from ..artifacts.provenance import find_checkpoint
from ..datasets.pairs import find_images
from ..datasets.samples import Sample, create_synthetic_samples
from ..errors import Refusal
from ..inference.models import SkippedItem, open_models
from ..measure import saved_reference
from ..measure.compare import Comparison, are_all_within_tolerance
from ..measure.environment import describe_environment
from ..measure.reference import Reference
from ..measure.saved_reference import ReferenceOrigin
from ..runners import Runner, open_checkpoint, open_runner
from ..system.overwrite import OutputPath

SYNTHETIC_IMAGE_COUNT = 16
_CHUNK_SIZE = 65
_DEFAULT_REFERENCE_IMAGES, _MAX_REFERENCE_BYTES = 64, 30_000_000
_CPU_NOTES = {
    "fp16": "A CPU runs much of this graph in FP32, so overflow is not tested here: build measured the ranges.",
    "int8": "A CPU runs an INT8 graph in its CPU form. build checked that and the TensorRT form against the budget.",
}


@dataclass(frozen=True)
class ModelParity:
    model: str
    runtime: str
    device: str
    precision: str
    trained: bool
    reference: str
    passed: bool
    outputs: dict[str, Difference]
    problem: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class ParityResult:
    results: tuple[ModelParity, ...]
    skipped: tuple[SkippedItem, ...]
    images: str
    environment: dict[str, Any]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results) and not any(entry.broken for entry in self.skipped)


def _create_result(runner: Runner, comparison: Comparison, origin: ReferenceOrigin) -> ModelParity:
    info, problem = runner.info, None
    outputs = comparison.compute_differences(info.limits)
    passed = are_all_within_tolerance(outputs)
    if comparison.nan_outputs:
        problem = "The outputs contain NaN."
    elif not passed and info.weights_sha256 != origin.info.weights_sha256:
        problem = _describe_weights_mismatch(info, origin)
    target, note = (runner.runtime, runner.device), None if runner.gpu else _CPU_NOTES.get(info.precision)
    reference = f"{origin.info.weights} (fp32, {origin.runtime})"
    return ModelParity(runner.name, *target, info.precision, info.trained, reference, passed, outputs, problem, note)


def _describe_weights_mismatch(info: ModelInfo, origin: ReferenceOrigin) -> str:
    actual, expected = (f"{model.weights} ({model.weights_sha256[:8]})" for model in (info, origin.info))
    return f"The weights differ from the reference: got {actual}, expected {expected}."


def _get_origin(pytorch: Runner, images: str = "") -> ReferenceOrigin:
    return ReferenceOrigin(pytorch.info, f"{pytorch.runtime} on {pytorch.gpu or 'the CPU'}", images)


def _compare_chunks(
    runners: Sequence[Runner], chunks: Iterable[Reference], origin: ReferenceOrigin
) -> list[ModelParity]:
    comparisons = [Comparison() for _ in runners]
    for reference in chunks:
        for runner, comparison in zip(runners, comparisons):
            reference.update_comparison(comparison, runner)
    return [_create_result(runner, comparison, origin) for runner, comparison in zip(runners, comparisons)]


def check_parity(runners: Sequence[Runner], pytorch: Runner, samples: Sequence[Sample]) -> list[ModelParity]:
    """Compare `runners` with `pytorch`, processing `samples` in chunks to bound memory usage."""
    references = (Reference.from_runner(pytorch, chunk) for chunk in batched(samples, _CHUNK_SIZE))
    return _compare_chunks(runners, references, _get_origin(pytorch))


def _compare_with_saved(runners: Sequence[Runner], path: Path) -> tuple[list[ModelParity], str]:
    """A weights mismatch fails even within tolerance, because the user did not ask to compare different weights."""
    reference, origin = saved_reference.read_reference(path)
    results = [
        result
        if runner.info.weights_sha256 == origin.info.weights_sha256
        else replace(result, passed=False, problem=_describe_weights_mismatch(runner.info, origin))
        for runner, result in zip(runners, _compare_chunks(runners, [reference], origin))
    ]
    return results, f"{len(reference.samples)} of the {origin.images}, as saved in {path.name}"


def _sample_indices(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def _save_reference(output: OutputPath, pytorch: Runner, samples: list[Sample], images: str, size: int | None) -> None:
    """Write a reference of `size` images or, by default, as many as fit in `_MAX_REFERENCE_BYTES`."""
    indices = _sample_indices(len(samples), size or _DEFAULT_REFERENCE_IMAGES)
    full = Reference.from_runner(pytorch, [samples[index] for index in indices])
    count = len(full.samples)
    while True:
        indices = _sample_indices(len(full.samples), count)
        outputs = {name: maps[indices] for name, maps in full.outputs.items()}
        subset = Reference([full.samples[index] for index in indices], full.pixels[indices], outputs)
        data = saved_reference.encode_reference(subset, _get_origin(pytorch, images))
        if size or len(data) < _MAX_REFERENCE_BYTES:
            return output.write_bytes(data)
        count = min(count - 1, count * _MAX_REFERENCE_BYTES // len(data))


def _find_reference_conflict(path: Path) -> str | None:
    try:
        saved_reference.read_reference(path)
    except Refusal:
        return "is not a valid reference"
    return None


def _create_reference_output(path: Path, image_count: int | None) -> OutputPath:
    if path.suffix.lower() != ".npz":
        raise Refusal(f"--save-reference must end in .npz, got {path}.")
    if not 1 <= (image_count or 1) <= (limit := saved_reference.MAX_REFERENCE_IMAGE_COUNT):
        raise Refusal(f"--reference-photos must be in [1, {limit}], got {image_count}.")
    return OutputPath(path, "--save-reference", None, _find_reference_conflict)


def get_parity_samples(images: str | os.PathLike[str] | None) -> tuple[list[Sample], str]:
    if images is None:
        return create_synthetic_samples(SYNTHETIC_IMAGE_COUNT), f"{SYNTHETIC_IMAGE_COUNT} generated scenes"
    paths = find_images(Path(images), "test")
    return [Sample(path, Path(images)) for path in paths], f"{len(paths)} photos in {Path(images).resolve().name}"


def parity(
    models: Iterable[str | os.PathLike[str]] = (),
    *,
    weights: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
    reference: str | os.PathLike[str] | None = None,
    save_reference: str | os.PathLike[str] | None = None,
    reference_photos: int | None = None,
    device: str = "auto",
) -> ParityResult:
    """Check `models` (default: all in export/ and engines/) against `weights` (default: each model's checkpoint).

    `save_reference` writes PyTorch's outputs to a file and checks the models against it. `reference` reads such a file.
    """
    if reference and (weights or images or save_reference):
        raise Refusal("--reference contains its own images and outputs: omit --weights, --images and --save-reference.")
    reference_output = _create_reference_output(Path(save_reference), reference_photos) if save_reference else None
    samples, description = get_parity_samples(images)
    results, skipped, reference_path = [], list[SkippedItem](), reference or save_reference
    with ExitStack() as stack:
        all_runners = [stack.enter_context(runner) for runner in open_models(models, device, skipped, open_runner)]
        by_weights = defaultdict(list)
        for runner in () if reference else all_runners:
            by_weights[runner.info.weights_sha256, runner.info.arch, runner.info.encoder].append(runner)
        if save_reference and len(by_weights) > 1:
            raise Refusal(f"--save-reference expects one set of weights, got {len(by_weights)}. Specify one model.")
        for (_, arch, encoder), runners in by_weights.items():
            source = weights or find_checkpoint(runners[0].info, runners[0].name)
            with open_checkpoint(source, device, arch, encoder) as pytorch:
                if reference_output:
                    _save_reference(reference_output, pytorch, samples, description, reference_photos)
                else:
                    results += check_parity(runners, pytorch, samples)
        if reference_path:
            results, description = _compare_with_saved(all_runners, Path(reference_path))
    return ParityResult(tuple(results), tuple(skipped), description, describe_environment())
