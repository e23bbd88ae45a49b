"""Large photos in overlapping tiles, so that small objects are not lost in the resize to 352×352."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np

from ..backends.base import Outputs
from ..contract import INPUT_SIZE
from ..images.preprocessing import Size, resize_map
from ..system.progress import log
from .prediction import Prediction

OVERLAP = 0.25
"""The minimum fraction of a tile that its neighbour covers too."""
_MAX_UNTILED_SIDE = 8 * INPUT_SIZE


@dataclass(frozen=True)
class Span:
    """The extent of a row or a column of tiles, in the image and in the blended map."""

    photo: slice
    map: slice
    weights: np.ndarray
    """For each pixel of `map`. The weights of all spans sum to 1."""


def compute_spans(length: int, tile: int) -> list[Span]:
    """Return evenly spaced spans along `length`. The map has the network's resolution, or the image's if lower."""
    if length <= tile:
        return [Span(slice(0, length), slice(0, INPUT_SIZE), np.ones(INPUT_SIZE, np.float32))]
    side = min(INPUT_SIZE, tile)
    map_length = round(length * side / tile)
    span_count = 1 + math.ceil((map_length - side) / (side * (1 - OVERLAP)))
    starts = np.linspace(0, map_length - side, span_count).round().astype(int).tolist()
    # A tile has no weight at its edge, where it sees only part of an object, so no seam shows.
    edge_distances = np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5
    ramp, sums = np.minimum(edge_distances, side * OVERLAP), np.zeros(map_length)
    for start in starts:
        sums[start : start + side] += ramp
    return [
        Span(
            slice(round(start * length / map_length), round((start + side) * length / map_length)),
            slice(start, start + side),
            (ramp / sums[start : start + side]).astype(np.float32),
        )
        for start in starts
    ]


type Tile = tuple[Span, Span]
"""A row and a column."""


class TileGrid:
    """Crops an image into tiles, and blends their maps into one map for each output."""

    def __init__(self, pixels: np.ndarray, tile_side: int, outputs: Collection[str]) -> None:
        rows, columns = (compute_spans(length, tile_side) for length in pixels.shape[:2])
        self._pixels, self._outputs, self._map_shape = pixels, outputs, (rows[-1].map.stop, columns[-1].map.stop)
        self.tiles: list[Tile] = list(product(rows, columns))

    def crop_tile(self, tile: Tile) -> np.ndarray:
        return self._pixels[tile[0].photo, tile[1].photo]

    def weight_maps(self, tile: Tile, prediction: Prediction) -> Outputs:
        weights = np.outer(tile[0].weights, tile[1].weights)
        return {name: weights * resize_map(values, weights.shape[1::-1]) for name, values in prediction.maps.items()}

    def blend_maps(self, weighted_maps: Iterable[Outputs]) -> Outputs:
        """Sum the results of `weight_maps`, which are in the order of `tiles`."""
        sums = {name: np.zeros(self._map_shape, np.float32) for name in self._outputs}
        for (row, column), maps in zip(self.tiles, weighted_maps):
            for name, values in maps.items():
                sums[name][row.map, column.map] += values
        return {name: np.minimum(values, 1, out=values) for name, values in sums.items()}


class SizeWarning:
    """Warns once that an untiled image is too large for small objects to be detected."""

    def __init__(self, remedy: str) -> None:
        self._remedy, self._has_warned = remedy, False

    def check_size(self, name: object, size: Size) -> None:
        if max(size) > _MAX_UNTILED_SIDE and not self._has_warned:
            self._has_warned = True
            message = f"{name} is {size[0]}×{size[1]}, and is resized to {INPUT_SIZE}×{INPUT_SIZE} for the network"
            log.warning("%s, so small objects will be missed. To detect them, try %s.", message, self._remedy)
