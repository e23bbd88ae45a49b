"""Compute the paper's metrics for models and directories of saved maps, on one or more datasets."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2

from ..backends.base import Runner
from ..contract import MASK
from ..datasets.masks import read_ground_truth, read_map
from ..datasets.pairs import Pair, Pairing, find_datasets, find_map_directory, find_pairs, get_superclass
from ..errors import Refusal
from ..images.preprocessing import to_gray_levels
from ..inference.models import open_trained_model
from ..inference.options import PredictOptions
from ..inference.prediction import Prediction
from ..inference.stages import call_catching_errors
from ..inference.throughput import map_predictions
from ..measure.environment import describe_environment
from ..measure.metrics import Scores
from ..measure.published import PublishedScores, get_published_scores
from ..measure.scoring import ImageScores, MeanScores, compute_mean_curves, compute_mean_scores, score_image
from ..system import spreadsheets
from ..system.install import require_modules
from ..system.memory import reserve_memory
from ..system.overwrite import OutputPath
from ..system.parallel import map_ordered
from ..system.progress import track_progress

PathLike = str | os.PathLike[str]
_BYTES_PER_PIXEL = 64
"""Mostly used by the distance transform of the weighted F-measure."""
_Run = tuple[MeanScores, list[ImageScores]]


@dataclass(frozen=True)
class Evaluation:
    results: tuple[MeanScores, ...]
    """Ordered by dataset; within one, the models precede the map directories."""
    published: tuple[PublishedScores, ...]
    ran_on: tuple[str, ...]
    """One entry per model."""
    output: str
    stretched: bool
    unpaired: tuple[Path, ...]
    failed: tuple[str, ...]
    non_camouflaged: int
    environment: dict[str, Any]

    @property
    def complete(self) -> bool:
        return not self.unpaired and not self.failed


def _score_model(runner: Runner, pairs: Sequence[Pair], output: str, stretch: bool) -> Iterator[ImageScores | Refusal]:
    """Score each map at its mask's size and in 8 bits, as `predict` would save it."""

    def score_pair(pair: Pair, prediction: Prediction) -> ImageScores:
        truth = read_ground_truth(pair, prediction.canvas.size)
        with reserve_memory(size := truth.shape[1::-1], _BYTES_PER_PIXEL):
            levels = to_gray_levels(prediction.canvas.fit_map(prediction.maps[output], size))
            return score_image(str(pair), levels, truth, stretch)

    return map_predictions(runner, pairs, lambda pair: pair.source, score_pair, PredictOptions(raw_outputs=(output,)))


def _score_maps(pairs: Sequence[Pair], stretch: bool) -> Iterator[ImageScores | Refusal]:
    def score_pair(pair: Pair) -> ImageScores:
        levels = read_map(pair.source)
        truth = read_ground_truth(pair, levels.shape[1::-1])
        with reserve_memory(size := truth.shape[1::-1], _BYTES_PER_PIXEL):
            return score_image(str(pair), cv2.resize(levels, size, interpolation=cv2.INTER_LINEAR), truth, stretch)

    return map_ordered(lambda pair: call_catching_errors(pair, lambda: score_pair(pair)), pairs)


def _collect_run(
    model: str, dataset: str, pairs: Sequence[Pair], scores: Iterable[ImageScores | Refusal], failed: list[str]
) -> _Run:
    """Return the mean and per-image scores. Append the errors in `scores` to `failed`."""
    groups: dict[str | None, list[ImageScores]] = defaultdict(list)
    for pair, result in zip(track_progress(pairs, f"Scoring {dataset}".strip()), scores):
        if isinstance(result, Refusal):
            failed.append(str(result))
            continue
        for group in {None, get_superclass(pair.mask)}:
            groups[group].append(result)
    if not groups:
        raise Refusal(f"No image could be scored. {failed[-1]}")
    by_class = {group: compute_mean_scores(model, dataset, groups[group]) for group in sorted(filter(None, groups))}
    return replace(compute_mean_scores(model, dataset, groups[None]), by_class=by_class), groups[None]


def score_runner(
    runner: Runner, pairs: Sequence[Pair], output: str = MASK, stretch: bool = True
) -> tuple[MeanScores, list[str]]:
    """Return the mean scores of `runner` on `pairs`, and an error message for each pair that failed."""
    failed: list[str] = []
    return _collect_run(runner.name, "", pairs, _score_model(runner, pairs, output, stretch), failed)[0], failed


def _to_paths(paths: Iterable[PathLike] | PathLike | None) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(dict.fromkeys(map(Path, paths or ())))


def _create_output(
    path: PathLike | None, option: str, suffixes: Sequence[str], pairings: Iterable[Pairing], overwrite: bool
) -> OutputPath | None:
    if path and Path(path).suffix.lower() not in suffixes:
        raise Refusal(f"{option} must end in {' or '.join(suffixes)}, got {path}.")
    inputs = (file for pairing in pairings for pair in pairing.pairs for file in (pair.source, pair.mask))
    return OutputPath(Path(path), option, overwrite, inputs=inputs) if path else None


def _write_image_scores(output: OutputPath, runs: Sequence[_Run]) -> None:
    rows = [
        [
            *map(spreadsheets.escape_path, (run.dataset, run.model, image.name)),
            *(round(value, 6) for value in image.scores),
            *(int(image.is_empty), image.object_count, image.image_score),
        ]
        for run, images in runs
        for image in images
    ]
    columns = "dataset", "model", "source", *Scores._fields, "empty", "objects", "photo_score"
    text = spreadsheets.format_header(columns, map(str, rows)) + spreadsheets.format_rows(rows)
    output.write_bytes(text.encode(errors="backslashreplace"))


def _plot_curves(output: OutputPath, runs: Sequence[_Run]) -> None:
    from ..measure.charts import create_subplots, encode_figure, escape_label

    names = list(dict.fromkeys(run.dataset for run, _ in runs))
    figure, axes = create_subplots(*map(escape_label, names), width=4.6, height=4.2)
    for run, images in runs:
        panel = axes[names.index(run.dataset)]
        # Recall is undefined for an empty mask.
        curves = compute_mean_curves([image for image in images if not image.is_empty] or images)
        panel.plot(curves.recall, curves.precision, label=escape_label(run.model))
        panel.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1))
        panel.legend(frameon=False, loc="lower left", fontsize=8)
    output.write_bytes(encode_figure(figure, output.path.suffix[1:].lower()))


def evaluate(
    datasets: Iterable[PathLike] | PathLike,
    *,
    model: Iterable[PathLike] | PathLike | None = None,
    maps: Iterable[PathLike] | PathLike | None = None,
    output: str = MASK,
    stretch: bool = True,
    per_photo: PathLike | None = None,
    curves: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> Evaluation:
    """Score each `model` and each directory in `maps`. By default, score the project's best model.

    In `datasets`, a dataset root selects its Test split, and a directory of datasets selects each of them.
    """
    directories = _to_paths(maps)
    models: Sequence[Path | None] = _to_paths(model) or ([] if directories else [None])
    roots = find_datasets(_to_paths(datasets), "test", allow_masks_only=not models)
    image_pairings = {name: find_pairs(root, "test") for name, root in roots.items() if models}
    map_pairings = {
        (name, directory): find_pairs(
            root, "test", find_map_directory(directory, name, is_only_dataset=len(roots) == 1)
        )
        for name, root in roots.items()
        for directory in directories
    }
    pairings = [*image_pairings.values(), *map_pairings.values()]
    csv_output = _create_output(per_photo, "--per-photo", [".csv"], pairings, overwrite)
    if curves:
        require_modules("--curves", "matplotlib")
    curves_output = _create_output(curves, "--curves", [".png", ".svg", ".pdf"], pairings, overwrite)
    runs, failed = list[_Run](), list[str]()
    with ExitStack() as stack:
        runners = [stack.enter_context(open_trained_model(path, device, [output])) for path in models]
        for name in roots:
            for runner in runners:
                pairs = image_pairings[name].pairs
                scores = _score_model(runner, pairs, output, stretch)
                runs.append(_collect_run(runner.name, name, pairs, scores, failed))
            for directory in directories:
                pairs = map_pairings[name, directory].pairs
                runs.append(_collect_run(str(directory), name, pairs, _score_maps(pairs, stretch), failed))
    if csv_output:
        _write_image_scores(csv_output, runs)
    if curves_output:
        _plot_curves(curves_output, runs)
    return Evaluation(
        tuple(run for run, _ in runs),
        tuple(filter(None, map(get_published_scores, roots))),
        tuple(map(str, runners)),
        output,
        stretch,
        tuple(dict.fromkeys(path for pairing in pairings for path in pairing.unpaired)),
        tuple(dict.fromkeys(failed)),
        sum((image_pairings.get(name) or map_pairings[name, directories[0]]).non_camouflaged for name in roots),
        describe_environment(),
    )
