"""Build every model that this machine supports, check parity, score and time each, and recommend one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..artifacts.graph import GraphFile
from ..artifacts.info import ModelInfo
from ..artifacts.project import ModelSelection, create_selection_output, read_artifact
from ..backends import get_engine_backend
from ..contract import DEFAULT_BATCH, DEFAULT_GRAPH, ENGINE_SUFFIXES, MASK
from ..datasets.pairs import Pair, find_pairs
from ..datasets.samples import Sample
from ..errors import Refusal, Unavailable
from ..inference.models import SkippedItem
from ..lowering.lower import Calibration, Lowering
from ..measure.environment import describe_environment
from ..measure.scoring import MeanScores
from ..runners import Runner, open_checkpoint
from ..system.files import hash_file
from .bench import BenchResult, Timing, load_model, time_models
from .build import BuildResult, compile_engine, write_lowered_graphs
from .evaluate import score_runner
from .export import export
from .parity import ModelParity, ParityResult, check_parity, get_parity_samples

MAX_S_MEASURE_DROP, MAX_MAE_INCREASE = 0.003, 0.001
_WORST_IMAGE_COUNT = 2


@dataclass(frozen=True)
class WorstImage:
    name: str
    pixels: np.ndarray
    expected: np.ndarray
    actual: np.ndarray
    output: str


@dataclass(frozen=True)
class Deployment:
    info: ModelInfo
    built: tuple[BuildResult, ...]
    skipped: tuple[SkippedItem, ...]
    parity: ParityResult
    bench: BenchResult
    scores: dict[str, MeanScores]
    scored_on: str | None
    hashes: dict[str, str]
    worst: dict[str, list[WorstImage]] = field(repr=False)
    folders: tuple[Path, ...] = ()
    """The `data` and `calib` directories. A report shows only their base names."""

    @property
    def passed(self) -> bool:
        return self.parity.passed and not any(entry.broken for entry in self.skipped)

    def _preserves_scores(self, model: str) -> bool:
        if model not in self.scores:
            return True
        actual, fp32 = self.scores[model], self.scores[str(DEFAULT_GRAPH)]
        return actual.s_measure >= fp32.s_measure - MAX_S_MEASURE_DROP and actual.mae <= fp32.mae + MAX_MAE_INCREASE

    @property
    def rejected(self) -> list[str]:
        return [row.model for row in self.parity.results if not (row.passed and self._preserves_scores(row.model))]

    @property
    def best(self) -> Timing | None:
        """The fastest accepted model at batch 1. Within 5% of the highest FPS, the higher precision is preferred."""
        timings = [row for row in self.bench.results if row.model not in self.rejected and row.batch == 1]
        return next((row for row in timings if row.fps >= 0.95 * max(other.fps for other in timings)), None)

    @property
    def engines_ran(self) -> list[str]:
        engines = {str(build.engine) for build in self.built if build.engine}
        return [row.model for row in self.parity.results if row.model in engines]

    @property
    def headline(self) -> str:
        """A summary of which models passed parity, and on which devices."""
        results, engines = self.parity.results, self.engines_ran
        if not self.passed:
            broken = (entry.model for entry in self.skipped if entry.broken)
            return f"Failed: {', '.join([*(row.model for row in results if not row.passed), *broken])}."
        gpus = self.parity.environment["gpus"]
        labels = {row.device: "the CPU" if row.device == "cpu" else gpus[int(row.device[5:])] for row in results}
        clauses = []
        for kind, is_engine in (("graph", False), ("engine", True)):
            if devices := [row.device for row in results if (row.model in engines) == is_engine]:
                device_names = " and ".join(labels[device].partition(",")[0] for device in dict.fromkeys(devices))
                clauses.append(f"{len(devices)} {kind}{'s' * (len(devices) > 1)} on {device_names}")
        weights = "random weights" if not self.info.trained else "a pruned model" if self.info.teacher else None
        sentence = f"Parity with PyTorch holds for {' and '.join(clauses)}{f', with {weights}' if weights else ''}."
        return sentence if engines else f"{sentence} No engine has run."

    @property
    def recommendation(self) -> str:
        if not (best := self.best):
            return "No model passed parity: use none of them."
        fastest = f"{best.model} is the fastest that passes: {best.fps:.1f} FPS for one photo on {best.device}."
        if self.info.trained:
            return fastest
        return f"{fastest} Its weights are untrained, so it produces no masks: run deploy again with --weights."


def _build_models(
    source: GraphFile, calib: Path | None, batch: int, device: str
) -> Iterator[BuildResult | SkippedItem]:
    for precision, directory in (("fp16", None), ("int8", calib)):
        try:
            if precision == "int8" and source.info.trained and not directory:
                raise Unavailable("INT8 requires calibration images: add --calib DIRECTORY.")
            lowering = Lowering(source, precision, Calibration(directory))
            lowered = write_lowered_graphs(lowering)
        except Refusal as refusal:
            yield SkippedItem.from_refusal(refusal, precision)
            continue
        yield lowered.to_result()
        for name in ENGINE_SUFFIXES:
            try:
                yield compile_engine(lowering, lowered, get_engine_backend(name), batch, device, reuse=True)
            except Refusal as refusal:
                yield SkippedItem.from_refusal(refusal, f"{precision} on the {name} backend")


def _find_dataset(
    data: Path | None, calib: Path | None, skipped: list[SkippedItem]
) -> tuple[Path | None, Sequence[Pair]]:
    """Return the root and pairs of the dataset to score on: `data`, or else `calib` if it has masks."""
    if not (root := data or calib):
        return None, ()
    try:
        pairing = find_pairs(root, "test")
    except Refusal as refusal:
        if data:
            raise
        skipped.append(SkippedItem("scores", f"No masks were found: {refusal}"))
        return None, ()
    skipped += (SkippedItem(str(path), "It is unpaired, so it was not scored.") for path in pairing.unpaired)
    return root, pairing.pairs


def _get_worst(result: ModelParity, runner: Runner, pytorch: Runner, samples: Sequence[Sample]) -> Iterator[WorstImage]:
    output = MASK if result.passed else max(result.outputs, key=lambda name: result.outputs[name].utilization)
    for name, _ in result.outputs[output].worst[:_WORST_IMAGE_COUNT]:
        pixels = next(sample for sample in samples if str(sample) == name).load_pixels()
        expected, actual = (model.run_pixels(pixels[None])[output][0, 0].copy() for model in (pytorch, runner))
        yield WorstImage(name, pixels, expected, actual, output)


def _save_model_selection(result: Deployment) -> None:
    """Save the recommended and rejected models, which `predict`, `eval` and `Detector` use to select a model."""
    best, rejected = result.best, {read_artifact(Path(model)).digest: model for model in result.rejected}
    model, digest = (best.model, read_artifact(Path(best.model)).digest) if best else (None, None)
    ModelSelection(model, digest, best is not None and best.device != "cpu", rejected).write()


def deploy(
    weights: str | os.PathLike[str] | None = None,
    *,
    calib: Path | None = None,
    data: Path | None = None,
    arch: str | None = None,
    encoder: str | None = None,
    batch: int = DEFAULT_BATCH,
    seconds: float = 2.0,
    overwrite: bool = False,
    device: str = "auto",
) -> Deployment:
    """Run the deployment workflow. Up-to-date graphs and engines are reused; measurements are always repeated."""
    create_selection_output()  # Fail early if the file must not be overwritten.
    skipped: list[SkippedItem] = []
    dataset, pairs = _find_dataset(data, calib, skipped)
    samples, description = get_parity_samples(dataset)
    info = export(weights, arch=arch, encoder=encoder, overwrite=overwrite, reuse=True).info
    outcomes = list(_build_models(GraphFile(DEFAULT_GRAPH), calib, batch, device))
    built = [outcome for outcome in outcomes if isinstance(outcome, BuildResult)]
    skipped += (outcome for outcome in outcomes if isinstance(outcome, SkippedItem))
    paths = [DEFAULT_GRAPH, *(build.engine or build.graph for build in built)]
    with ExitStack() as stack:
        models = []
        for path in paths:
            try:
                models.append(load_model(path, device))
                stack.enter_context(models[-1].runner)
            except Refusal as refusal:
                skipped.append(SkippedItem.from_refusal(refusal, f"running {path}"))
        if not models:
            raise Refusal(skipped[-1].reason)
        runners = [model.runner for model in models]
        with open_checkpoint(weights, device, info.arch, info.encoder) as pytorch:
            results = check_parity(runners, pytorch, samples)
            worst = {row.model: [*_get_worst(row, runner, pytorch, samples)] for row, runner in zip(results, runners)}
        finite = [model for model, row in zip(models, results) if not row.outputs[MASK].nan]
        scores = {}
        for runner in (model.runner for model in finite if pairs and info.trained):
            scores[runner.name], failed = score_runner(runner, pairs)
            skipped += (SkippedItem(f"a score of {runner.name}", error, broken=True) for error in failed)
        batches = sorted({1, batch}) if any(runner.gpu for runner in runners) else [1]
        timings = time_models(finite, batches, seconds, device, [])
    parity = ParityResult(tuple(results), (), description, describe_environment())
    scored_on = f"{len(pairs)} pairs in {dataset.resolve().name}" if dataset and scores else None
    hashes = {str(path): hash_file(path) for path in (*paths, *(build.cpu_graph for build in built if build.cpu_graph))}
    roots = tuple(root for root in (data, calib) if root)
    result = Deployment(info, tuple(built), tuple(skipped), parity, timings, scores, scored_on, hashes, worst, roots)
    if info.trained:
        _save_model_selection(result)
    return result
