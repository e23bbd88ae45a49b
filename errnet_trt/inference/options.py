"""The options of a prediction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..contract import MASK, MIN_AREA, MIN_TILE, OUTPUTS, SAVE_KINDS
from ..errors import Refusal


@dataclass(frozen=True)
class PredictOptions:
    """Which views of each `Prediction` will be requested, and how its maps are computed."""

    kinds: tuple[str, ...] = ()
    """The images to render, from `SAVE_KINDS`."""
    lists_objects: bool = False
    details: tuple[str, ...] = ()
    """The optional fields of a record: `segmentation`, `outline` and `thumbnail`."""
    raw_outputs: tuple[str, ...] = ()
    """Model outputs that are read directly."""
    threshold: float = 0.5
    min_area: int = MIN_AREA
    authors_protocol: bool = False
    """Use P_g for the mask, min-max normalized, as the authors' test script does."""
    smooth: int = 1
    """The number of video frames that the maps are averaged over."""
    every: float | None = None
    """The interval between sampled video frames in seconds, or None for all frames."""
    tile: int | None = None
    """The side of a tile in image pixels, or None to disable tiling."""
    batch: int | None = None
    """The batch size, or None for the runner's default."""

    def __post_init__(self) -> None:
        if unknown_kinds := [kind for kind in self.kinds if kind not in SAVE_KINDS]:
            raise Refusal(f"save contains {unknown_kinds[0]!r}; expected one of {', '.join(SAVE_KINDS)}.")
        if not 0 < self.threshold < 1:
            raise Refusal(f"threshold must be in (0, 1), got {self.threshold}.")
        if self.min_area < 0:
            raise Refusal(f"min_area must be 0 or more, got {self.min_area}.")
        if not self.smooth >= 1:
            raise Refusal(f"smooth must be 1 frame or more, got {self.smooth}.")
        if self.every is not None and not 0 < self.every < math.inf:
            raise Refusal(f"every must be a finite number of seconds above 0, got {self.every}.")
        if self.tile is not None and (not isinstance(self.tile, int | np.integer) or self.tile < MIN_TILE):
            raise Refusal(f"tile must be an integer of {MIN_TILE} or more, got {self.tile}.")
        if self.tile and self.smooth > 1:
            raise Refusal(f"tile={self.tile} cannot be combined with smooth={self.smooth}. Omit tile, or set smooth=1.")

    @property
    def mask_output(self) -> str:
        return "P_g" if self.authors_protocol else MASK

    @property
    def outputs(self) -> tuple[str, ...]:
        """The model outputs that the requested views need."""
        outputs_by_kind = {"edge": ("P_e",), "panel": OUTPUTS}
        names = [name for kind in self.kinds for name in outputs_by_kind.get(kind, (self.mask_output,))]
        return tuple(dict.fromkeys([*names, *[self.mask_output] * self.lists_objects, *self.raw_outputs]))

    def get_result_settings(self) -> dict[str, Any]:
        """Return the options that change the content of a result. Stored recipes have `every` only if it is set."""
        names = "threshold", "min_area", "authors_protocol", "smooth", "tile"
        return {name: getattr(self, name) for name in names} | ({"every": float(self.every)} if self.every else {})

    def get_video_kinds(self, source: object) -> tuple[str, ...]:
        if self.kinds == ("cutout",):
            raise Refusal(f"{source} is a video, which has no alpha for a cutout. Save its mask or overlay.")
        return tuple(kind for kind in self.kinds if kind != "cutout")
