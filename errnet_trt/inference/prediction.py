"""The result type."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..backends.base import Outputs
from ..images import rendering
from ..images.objects import Detections, find_objects
from ..images.preprocessing import Canvas, to_gray_levels
from ..system.memory import reserve_memory
from .options import PredictOptions


@dataclass(frozen=True)
class Prediction:
    """One image's maps at the network's resolution. Views upscale them, or decode the image, only on demand."""

    maps: Outputs
    canvas: Canvas
    options: PredictOptions
    load_pixels: Callable[[], np.ndarray]
    """Returns the upright image as uint8 RGB or RGBA."""
    network_pixels: np.ndarray | None = None
    """The resized image, kept only for smoothing and thumbnails."""

    def upscale_output(self, output: str) -> np.ndarray:
        return self.canvas.fit_map(self.maps[output])

    @cached_property
    def pixels(self) -> np.ndarray:
        return self.load_pixels()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The mask as float32, at the image's size."""
        values = self.upscale_output(self.options.mask_output)
        if self.options.authors_protocol:
            return (values - values.min()) / (np.ptp(values) + np.float32(1e-8))
        return values

    @cached_property
    def levels(self) -> np.ndarray:
        """The mask as uint8, at the image's size."""
        if self.options.authors_protocol:
            return to_gray_levels(self.probabilities)
        return self.canvas.fit_gray_levels(self.maps[self.options.mask_output])

    def render_image(self, kind: str) -> np.ndarray:
        """Return the image of one of `contract.SAVE_KINDS`, as uint8 grey, RGB or RGBA."""
        threshold = self.options.threshold
        renderers: dict[str, Callable[[], np.ndarray]] = {
            "mask": lambda: self.levels,
            "binary": lambda: rendering.binarize_map(self.probabilities, threshold),
            "edge": lambda: self.canvas.fit_gray_levels(self.maps["P_e"]),
            "cutout": lambda: rendering.render_cutout(self.pixels, self.probabilities, threshold),
            "overlay": lambda: rendering.render_overlay(self.pixels, self.levels, threshold),
            "panel": lambda: rendering.render_panel(self.maps, self.canvas),
        }
        return renderers[kind]()

    def encode_thumbnail(self) -> str:
        pixels = self.pixels if self.network_pixels is None else self.network_pixels
        return rendering.encode_thumbnail(pixels, self.canvas.size)

    def find_objects(self) -> Detections:
        options, needs_full_size = self.options, self.options.authors_protocol or self.canvas.transparency_mask
        values = self.probabilities if needs_full_size else self.maps[options.mask_output]
        return find_objects(values, options.threshold, options.min_area, self.canvas.size)

    def to_record(self) -> dict[str, Any]:
        """Return the image's size, score and objects as JSON values."""
        return self.find_objects().to_record(self.options.details)

    def reserve_memory(self) -> AbstractContextManager[None]:
        """Reserve the approximate peak memory of the views that `options` requests."""
        options = self.options
        has_temporaries = options.lists_objects or options.authors_protocol or "cutout" in options.kinds
        return reserve_memory(self.canvas.size, 20 if has_temporaries or "overlay" in options.kinds else 7)
