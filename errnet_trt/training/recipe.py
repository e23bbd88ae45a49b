"""Training hyperparameters. The defaults are the paper's."""

import math
from dataclasses import dataclass

from ..contract import INPUT_SIZE
from ..errors import Refusal


@dataclass(frozen=True)
class Recipe:
    epochs: int = 30
    batch: int = 36
    """The global batch size, summed over all processes."""
    lr: float = 1e-4
    scales: tuple[float, ...] = (0.75, 1.0, 1.25)
    """Each step samples one of these input scales."""
    validation: float = 0.05
    """The fraction of the labelled images that is held out for validation."""
    seed: int = 0
    amp: bool = True

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("epochs", self.epochs >= 1, "at least 1"),
            ("batch", self.batch >= 2, "at least 2"),
            ("lr", 0 < self.lr < math.inf, "finite and above 0"),
            ("validation", 0 <= self.validation <= 0.5, "in [0, 0.5]"),
            ("scales", self.scales and all(0.15 <= scale <= 4 for scale in self.scales), "values in [0.15, 4]"),
            ("seed", 0 <= self.seed < 2**32, "in [0, 2**32 - 1]"),
        ):
            if not is_valid:
                raise Refusal(f"--{name} must be {expected}, got {getattr(self, name)}.")

    @property
    def sides(self) -> list[int]:
        """The input side for each of `scales`, rounded to a multiple of 32, the encoder's total stride."""
        return [32 * round(INPUT_SIZE * scale / 32) for scale in self.scales]
