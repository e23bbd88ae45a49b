"""Flicker with and without `--smooth`, on labeled images that are panned by a known motion, with sensor noise."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import click
import numpy as np

from errnet_trt.backends.base import Outputs, Runner
from errnet_trt.cli import options
from errnet_trt.cli.output import format_table
from errnet_trt.contract import MASK
from errnet_trt.datasets.masks import read_ground_truth
from errnet_trt.datasets.pairs import Pair, find_pairs
from errnet_trt.images.preprocessing import load_upright_pixels, preprocess_image
from errnet_trt.inference.models import open_trained_model
from errnet_trt.inference.smoothing import Smoother

_FRAME_COUNT, _NOISE_STD = 20, 3
Method = Callable[[np.ndarray, Outputs], Outputs]


def _create_running_mean(frames: int) -> Method:
    """Return the baseline: the same running mean, without optical flow."""
    means: list[np.ndarray] = []

    def update_mean(_: np.ndarray, maps: Outputs) -> Outputs:
        means.append(means[-1] + (maps[MASK] - means[-1]) / min(len(means) + 1, frames) if means else maps[MASK])
        return {MASK: means[-1]}

    return update_mean


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return (first & second).sum() / union if (union := (first | second).sum()) else 1.0


def _score_panned_image(runner: Runner, pair: Pair, frames: tuple[int, ...]) -> Iterator[tuple[str, float, float]]:
    """Pan a window by 1% of the width and 0.5% of the height per frame. Score the region that all frames contain."""
    image, rng = load_upright_pixels(pair.source)[:, :, :3], np.random.default_rng(0)
    height, width = image.shape[:2]
    step_y, step_x = max(1, height // 200), max(1, width // 100)
    top, left = step_y * (_FRAME_COUNT - 1), step_x * (_FRAME_COUNT - 1)
    truth = read_ground_truth(pair, (width, height))[top:-top, left:-left]
    methods: dict[str, Method] = {"none": Smoother(1)} | {f"--smooth {count}": Smoother(count) for count in frames}
    methods[f"mean of {frames[0]}, no flow"] = _create_running_mean(frames[0])
    masks = defaultdict(list)
    for y, x in zip(range(0, top + 1, step_y), range(0, left + 1, step_x)):
        window = image[y : y + height - top, x : x + width - left]
        noisy = window + _NOISE_STD * rng.standard_normal(window.shape, np.float32)
        pixels, canvas = preprocess_image(noisy.clip(0, 255).astype(np.uint8))
        maps = {MASK: runner.run_pixels(pixels[None], [MASK])[MASK][0, 0]}
        for name, method in methods.items():
            mask = canvas.fit_map(method(pixels, maps)[MASK]) > 0.5
            masks[name].append(mask[top - y : height - top - y, left - x : width - left - x])
    for name, sequence in masks.items():
        stability = np.mean([_compute_iou(*adjacent) for adjacent in pairwise(sequence)])
        yield name, float(stability), float(np.mean([_compute_iou(mask, truth) for mask in sequence]))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("dataset", type=options.PATH)
@options.model
@click.option("--count", default=20, help="Images, sampled evenly from the data set.")
@click.option("--frames", type=options.CommaSeparated(click.IntRange(2)), default="8,4,16", help="Values of --smooth.")
def main(dataset: Path, model: Path | None, count: int, frames: tuple[int, ...]) -> None:
    pairs, scores = find_pairs(dataset, "test").pairs, defaultdict(list)
    with open_trained_model(model, "auto", [MASK]) as runner:
        for pair in pairs[:: max(1, len(pairs) // count)][:count]:
            for name, *ious in _score_panned_image(runner, pair, frames):
                scores[name].append(ious)
    rows = (
        (name, *(f"{value:.3f}" for value in (np.mean(stability), min(stability), np.mean(accuracy))))
        for name, (stability, accuracy) in ((name, zip(*samples)) for name, samples in scores.items())
    )
    click.echo(
        format_table(["smoothing", "IoU with the frame before", "on the worst photo", "IoU with the label"], rows)
    )


if __name__ == "__main__":
    main()
