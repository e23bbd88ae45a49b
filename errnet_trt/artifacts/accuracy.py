"""Accuracy tolerances, and the measured differences that artifacts record."""

from dataclasses import dataclass

from ..contract import MASK


@dataclass(frozen=True)
class Tolerance:
    max_abs: float
    mean_abs: float
    flipped: float

    def compute_utilization(self, mean_abs: float, flipped: float) -> float:
        return max(mean_abs / self.mean_abs, flipped / self.flipped)


@dataclass(frozen=True)
class Limits:
    mask: Tolerance
    others: Tolerance

    def get_tolerance(self, output: str) -> Tolerance:
        return self.mask if output == MASK else self.others


def create_int8_budget(mean_abs: float | None = None, flipped: float | None = None) -> Limits:
    """`mean_abs` and `flipped` apply to P_3. `max_abs` is unlimited: one pixel's error says little about INT8."""
    mean_abs, flipped = mean_abs or 0.008, flipped or 0.008
    return Limits(
        Tolerance(1.0, mean_abs, flipped), Tolerance(1.0, round(1.5 * mean_abs, 12), round(1.5 * flipped, 12))
    )


LIMITS = {  # docs/build.md gives the reasons.
    "fp32": Limits(Tolerance(2e-3, 2e-5, 1e-4), Tolerance(2e-3, 2e-5, 1e-4)),
    "fp16": Limits(Tolerance(0.5, 0.0015, 0.002), Tolerance(0.5, 0.0015, 0.002)),
    "int8": create_int8_budget(),
}


@dataclass(frozen=True)
class Difference:
    max_abs: float
    mean_abs: float
    flipped: float
    """The fraction of pixels on the other side of 0.5."""
    iou: float
    """Of the two masks at threshold 0.5, pooled over all images."""
    worst: tuple[tuple[str, float], ...]
    """The images with the largest mean difference."""
    resembles: str | None
    """Another reference output that this output is clearly closer to, which suggests that the two are swapped."""
    tolerance: Tolerance
    passed: bool
    nan: bool = False

    @property
    def utilization(self) -> float:
        """The largest ratio of a difference to its tolerance."""
        max_abs_ratio = self.max_abs / self.tolerance.max_abs * (self.tolerance.max_abs < 1)
        return max(max_abs_ratio, self.tolerance.compute_utilization(self.mean_abs, self.flipped))
