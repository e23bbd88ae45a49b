"""Prune a checkpoint using unlabeled images, and compare the result with the original."""

import json
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from ..backends.pytorch.runner import select_torch_gpu
from ..datasets.pairs import Pair, find_images, find_pairs
from ..datasets.samples import Sample
from ..errors import Refusal
from ..images.preprocessing import load_input_pixels
from ..measure.charts import create_subplots, draw_grouped_bars, encode_figure
from ..measure.environment import describe_environment
from ..measure.reference import Reference
from ..measure.scoring import MeanScores
from ..measure.timing import make_timing_input, time_interleaved_calls
from ..model.weights import load_network, save_network
from ..runners import Runner, open_checkpoint
from ..system.files import hash_values
from ..system.overwrite import OutputPath
from ..system.progress import log
from ..training.data import Examples
from ..training.pruning.distillation import Distiller
from ..training.pruning.pruner import Pruner, count_macs
from ..training.pruning.recipe import PruningRecipe
from ..training.resume import ResumeFile, create_outputs
from .evaluate import score_runner
from .export import resolve_checkpoint_path

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 32, 20_000
HELD_OUT_COUNT_RANGE = (8, 48)
"""Bounds on the number of held-out images, which is otherwise a tenth of the total."""
TIMING_DURATION_S = 2.0


@dataclass(frozen=True)
class ModelMetrics:
    model: str
    side: int
    macs: int
    """Convolution multiply-accumulates per image, excluding taps that read only padding."""
    parameters: int
    latency_ms: float
    scores: MeanScores | None


@dataclass(frozen=True)
class Agreement:
    """Agreement with the teacher on one output."""

    mean_abs: float
    flipped: float
    iou: float


@dataclass(frozen=True)
class PruneResult:
    path: Path
    plot: Path
    results: tuple[ModelMetrics, ModelMetrics]
    """The teacher, then the pruned model."""
    agreement: dict[str, Agreement]
    timed: str
    photos: int
    held_out: int
    steps: int
    crops: int
    minutes: float
    failed: tuple[str, ...]
    """The images in `data` that could not be scored."""
    environment: dict[str, Any]


def _find_images(sources: Iterable[Path], test_pairs: Sequence[Pair], seed: int) -> list[Path]:
    """Return the images in `sources`, shuffled by `seed`. A dataset contributes its training split."""
    paths = {
        path.resolve(): path
        for source in sources
        for path in ([source] if source.is_file() else find_images(source, "train"))
    }
    if overlap := paths.keys() & {pair.source.resolve() for pair in test_pairs}:
        log.warning("Excluded %d images that --data uses for scoring.", len(overlap))
    images = [path for resolved, path in paths.items() if resolved not in overlap]
    if len(images) > MAX_IMAGE_COUNT:
        log.info("Sampling %d of %d images.", MAX_IMAGE_COUNT, len(images))
    return random.Random(seed).sample(images, min(len(images), MAX_IMAGE_COUNT))


def _split_indices(indices: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    if len(indices) < MIN_IMAGE_COUNT:
        raise Refusal(
            f"Pruning requires at least {MIN_IMAGE_COUNT} unique images, got {len(indices)}. "
            "Provide a few hundred that resemble the model's inputs. Labels are not required."
        )
    held_out_count = int(np.clip(len(indices) // 10, *HELD_OUT_COUNT_RANGE))
    return indices[held_out_count:], indices[:held_out_count]


def _plot_results(result: PruneResult, losses: Sequence[float], output: OutputPath) -> None:
    teacher, pruned = result.results
    titles = ["Per cent of the teacher's", "Per cent of pixels flipped, held out", "Distillation loss"]
    figure, axes = create_subplots(*titles, *["Scores"] * bool(pruned.scores), width=4.0)
    costs = {"MACs": "macs", "parameters": "parameters", "latency": "latency_ms"}
    percentages = [100 * getattr(pruned, key) / getattr(teacher, key) for key in costs.values()]
    draw_grouped_bars(axes[0], costs, {"": percentages}, "%.0f")
    flipped = [100 * agreement.flipped for agreement in result.agreement.values()]
    draw_grouped_bars(axes[1], result.agreement, {"": flipped}, "%.1f")
    spans = np.array_split(np.arange(len(losses)), min(len(losses), 40)) if losses else []
    axes[2].plot([span[-1] + 1 for span in spans], [np.take(losses, span).mean() for span in spans], ".-")
    axes[2].set_xlabel("step")
    if pruned.scores:
        names = {"S": "s_measure", "mean E": "e_measure", "wF": "weighted_f", "MAE": "mae"}
        scores = {"teacher": teacher.scores, "pruned": pruned.scores}
        series = {label: [getattr(means, key) for key in names.values()] for label, means in scores.items()}
        draw_grouped_bars(axes[3], names, series, "%.2f")
    output.write_bytes(encode_figure(figure, "png"))


def _measure_latencies(runners: Sequence[Runner]) -> tuple[list[float], str]:
    """Use batch 32 on a GPU, where eager PyTorch at batch 1 would measure only kernel launch overhead."""
    batch = 32 if runners[0].gpu else 1
    calls = {runner: runner.stage_batch(make_timing_input(runner, batch)) for runner in runners}
    times = time_interleaved_calls(calls, TIMING_DURATION_S)
    return list(map(median, times.values())), f"PyTorch FP32 at batch {batch} on {runners[0].gpu or 'the CPU'}"


def _run_distillation(pruner: Pruner, examples: Examples, indices: Sequence[int], resume_file: ResumeFile) -> Distiller:
    try:
        if state := resume_file.read_run_state():
            distiller = pruner.resume_distillation(state)
            log.info("Resuming at step %d.", len(distiller.progress.losses) + 1)
        else:
            distiller = pruner.start_distillation(examples, indices)
            resume_file.save_state_if_due(distiller, ignore_interval=True)
        for _ in distiller.run_steps(examples, indices):
            resume_file.save_state_if_due(distiller)
    except torch.OutOfMemoryError:
        raise Refusal(f"{pruner.device} ran out of memory. Lower --batch.") from None
    return distiller


def prune(
    photos: Iterable[str | os.PathLike[str]],
    weights: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: PruningRecipe | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    arch: str | None = None,
    encoder: str | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> PruneResult:
    """Prune `weights` on `photos`: unlabeled directories, datasets or files. Repeat the call to resume a run."""
    out, recipe = Path(out), recipe or PruningRecipe()
    if not (source := resolve_checkpoint_path(weights)):
        raise Refusal("--weights must be a trained checkpoint, got untrained random weights.")
    checkpoint_output, plot_output = create_outputs(out, ".pruning.png", overwrite, [source])
    test_pairs = find_pairs(Path(data), "test").pairs if data else ()
    paths = _find_images(map(Path, photos), test_pairs, recipe.seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    _split_indices(range(len(paths)))  # Reject too few images before the slow steps.
    teacher, info = load_network(source, arch, encoder)
    gpu = select_torch_gpu(device)
    pruner = Pruner(teacher, recipe, torch.device(f"cuda:{gpu.index}" if gpu else "cpu"))
    examples = Examples(paths, lambda path: load_input_pixels(path)[0], out.parent, "Reading")
    training, held_out = _split_indices(examples.unique_indices)

    settings = asdict(replace(recipe, minutes=0, steps=None, batch=None))
    resume_file = ResumeFile(out, hash_values(settings, info.weights_sha256, examples.digest))
    log.info("Pruning on %d images, with %d held out, on %s.", len(training), len(held_out), gpu or "the CPU")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        distiller = _run_distillation(pruner, examples, training, resume_file)
    student, progress = distiller.network.cpu(), distiller.progress
    counts = {"photos": len(training), "steps": len(progress.losses), "crops": progress.crops}
    record = json.dumps({"recipe": asdict(recipe), **counts, "seconds": progress.seconds})
    checkpoint_output.recheck()
    save_network(out, student, info.arch, info.encoder, teacher=info.weights_sha256, pruning=record)
    resume_file.delete_file()
    log.info("Wrote %s. Comparing it with its teacher.", out)

    with open_checkpoint(source, device, arch, encoder) as original, open_checkpoint(out, device) as pruned:
        reference = Reference.from_runner(original, [Sample(paths[index]) for index in held_out])
        differences = reference.compare_runner(pruned)
        latencies, timing_method = _measure_latencies([original, pruned])
        scores = [score_runner(runner, test_pairs) if test_pairs else (None, []) for runner in (original, pruned)]
    teacher_metrics, student_metrics = (
        ModelMetrics(path.name, model.side, count_macs(model), sum(map(torch.numel, model.parameters())), ms, means)
        for path, model, ms, (means, _) in zip((source, out), (teacher, student), latencies, scores)
    )
    result = PruneResult(
        path=out,
        plot=plot_output.path,
        results=(teacher_metrics, student_metrics),
        agreement={name: Agreement(diff.mean_abs, diff.flipped, diff.iou) for name, diff in differences.items()},
        timed=timing_method,
        held_out=len(held_out),
        **counts,
        minutes=progress.seconds / 60,
        failed=tuple(scores[1][1]),
        environment=describe_environment(),
    )
    _plot_results(result, progress.losses, plot_output)
    return result
