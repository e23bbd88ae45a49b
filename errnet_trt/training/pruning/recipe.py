"""Pruning hyperparameters."""

import math
from dataclasses import dataclass

from ...contract import INPUT_SIZE
from ...errors import Refusal

VALID_SIDES = range(160, INPUT_SIZE + 1, 32)
OUTPUT_WEIGHTS = (1.0, 0.25, 0.25, 0.5, 2.0)
"""The weight of each of `contract.OUTPUTS`, in both channel selection and the distillation loss."""


@dataclass(frozen=True)
class PruningRecipe:
    flops: float = 0.38
    """The fraction of the teacher's multiply-accumulates to retain."""
    minutes: float = 45.0
    """The distillation time limit, which includes the time spent before a run was resumed."""
    steps: int | None = None
    """A step limit that overrides `minutes`, so that a run is exactly reproducible."""
    side: int | None = None
    """The side in pixels that the input is downscaled to inside the network. None uses the teacher's."""
    batch: int | None = None
    """The batch size. None selects 4 on a CPU and 32 on a GPU."""
    lr: float = 1e-4
    seed: int = 0
    amp: bool = True

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("flops", 0 < self.flops < 1, "the fraction of operations to retain, above 0 and below 1"),
            (
                "side",
                self.side is None or self.side in VALID_SIDES,
                f"a multiple of 32 from {VALID_SIDES[0]} to {INPUT_SIZE}",
            ),
            ("minutes", 0 <= self.minutes < math.inf, "finite and 0 or more"),
            ("steps", (self.steps or 0) >= 0, "0 or more"),
            ("seed", 0 <= self.seed < 2**32, "in [0, 2**32 - 1]"),
            ("lr", 0 < self.lr < math.inf, "finite and above 0"),
            ("batch", self.batch is None or self.batch >= 1, "at least 1"),
        ):
            if not is_valid:
                raise Refusal(f"--{name} must be {expected}, got {getattr(self, name)}.")

    def compute_progress(self, steps: int, seconds: float) -> float:
        """Return the fraction of the limit used after `steps` steps and `seconds` seconds. It can exceed 1."""
        elapsed, total = (seconds, 60 * self.minutes) if self.steps is None else (steps, self.steps)
        return elapsed / total if total else 1.0
