"""Differences between a model's outputs and a reference's, accumulated per batch in constant memory."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from ..artifacts.accuracy import Difference, Limits

_WORST_IMAGE_COUNT = 3
_Outputs = Mapping[str, np.ndarray]


class _ErrorAccumulator:
    def __init__(self) -> None:
        self.max_abs = self.mean_abs_sum = 0.0
        self.image_count = self.pixel_count = self.flipped = self.union = 0
        self.worst_images: list[tuple[str, float]] = []
        self.distances: dict[str, float] = {}

    def add_batch(self, image_names: Sequence[str], actual: np.ndarray, expected: np.ndarray) -> None:
        errors = np.abs(actual - expected)
        means = errors.reshape(len(errors), -1).mean(1).tolist()
        self.max_abs, self.mean_abs_sum = max(self.max_abs, float(errors.max())), self.mean_abs_sum + sum(means)
        self.image_count, self.pixel_count = self.image_count + len(errors), self.pixel_count + errors.size
        self.flipped += int(np.count_nonzero((actual > 0.5) != (expected > 0.5)))
        self.union += int(np.count_nonzero((actual > 0.5) | (expected > 0.5)))
        candidates = [*self.worst_images, *zip(image_names, means)]
        self.worst_images = heapq.nlargest(_WORST_IMAGE_COUNT, candidates, key=lambda entry: entry[1])


class Comparison:
    def __init__(self) -> None:
        self._accumulators: dict[str, _ErrorAccumulator] = {}
        self.nan_outputs: Sequence[str] = ()
        """The output names of a model that produced NaN. Each is reported with the maximum possible error, 1."""

    def add_batch(self, image_names: Sequence[str], actual: _Outputs, expected: _Outputs) -> None:
        for name, values in actual.items():
            accumulator = self._accumulators.setdefault(name, _ErrorAccumulator())
            accumulator.add_batch(image_names, values, expected[name])
            for other_name, reference in expected.items():
                distance = float(np.abs(values[..., ::5, ::5] - reference[..., ::5, ::5]).sum())
                accumulator.distances[other_name] = accumulator.distances.get(other_name, 0.0) + distance

    def compute_differences(self, limits: Limits) -> dict[str, Difference]:
        if self.nan_outputs:
            return {
                name: Difference(1.0, 1.0, 1.0, 0.0, (), None, limits.get_tolerance(name), False, nan=True)
                for name in self.nan_outputs
            }
        differences = {}
        for name, totals in self._accumulators.items():
            mean, flipped = totals.mean_abs_sum / totals.image_count, totals.flipped / totals.pixel_count
            limit = limits.get_tolerance(name)
            nearest = min(totals.distances, key=totals.distances.__getitem__)
            resembles = nearest if totals.distances[nearest] < 0.8 * totals.distances[name] else None
            passed = totals.max_abs <= limit.max_abs and mean <= limit.mean_abs and flipped <= limit.flipped
            iou = 1 - totals.flipped / max(totals.union, 1)
            passed, worst = passed and not resembles, tuple(totals.worst_images)
            differences[name] = Difference(totals.max_abs, mean, flipped, iou, worst, resembles, limit, passed)
        return differences


def are_all_within_tolerance(differences: Mapping[str, Difference]) -> bool:
    return bool(differences) and all(difference.passed for difference in differences.values())


def describe_worst_output(differences: Mapping[str, Difference]) -> str:
    """Describe the output that is furthest beyond its tolerance in one line, for an error message."""
    name, diff = max(differences.items(), key=lambda entry: (not entry[1].passed, entry[1].utilization))
    if diff.nan or diff.resembles:
        return "the outputs contain NaN" if diff.nan else f"{name} is closer to the reference's {diff.resembles}"
    return (
        f"{name} has mean_abs={diff.mean_abs:.4f} (limit {diff.tolerance.mean_abs:g}), "
        f"max_abs={diff.max_abs:.3f} and flipped={diff.flipped:.2%} (limit {diff.tolerance.flipped:.2%})"
    )
