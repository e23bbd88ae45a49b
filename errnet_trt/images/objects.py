"""Object detection: the connected components of a thresholded probability map."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from .preprocessing import Size, resize_map

_OUTLINE_TOLERANCE = 1 / 800
"""Fraction of the image's longer side."""


def _compress_run_lengths(runs: np.ndarray) -> str:
    """Apply COCO's compression: the signed difference `runs[i] - runs[i - 2]`, at five bits per character."""
    codes = []
    for value in np.concatenate([runs[:3], runs[3:] - runs[1:-2]]).tolist():
        while not -16 <= value < 16:
            codes.append(48 + 32 + (value & 31))
            value >>= 5
        codes.append(48 + (value & 31))
    return bytes(codes).decode()


@dataclass(frozen=True)
class DetectedObject:
    box: tuple[int, int, int, int]
    """Left, top, right and bottom. The last two are exclusive."""
    area: int
    score: float
    """Mean probability."""
    mask: np.ndarray = field(compare=False, repr=False)
    """Boolean, cropped to `box`."""

    def to_rle(self, size: Size) -> str:
        """Return COCO's compressed run-length encoding (column-major, background first) in an image of `size`."""
        columns, rows = np.nonzero(np.diff(self.mask.T, prepend=False, append=False))
        changes, counts = np.unique((self.box[0] + columns) * size[1] + self.box[1] + rows, return_counts=True)
        end = size[0] * size[1]
        boundaries = changes[(counts == 1) & (changes < end)]  # A run may continue in the next column.
        return _compress_run_lengths(np.diff(boundaries, prepend=0, append=end))

    def to_polygon(self, size: Size) -> list[int]:
        """Return the outer contour as [x, y, x, y, ...], simplified for a thumbnail of an image of `size`."""
        pixels = self.mask.view(np.uint8)
        (contour,), _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=self.box[:2])
        return cv2.approxPolyDP(contour, max(size) * _OUTLINE_TOLERANCE, True).ravel().astype(int).tolist()


_SHAPE_ENCODERS = {"segmentation": DetectedObject.to_rle, "outline": DetectedObject.to_polygon}


@dataclass(frozen=True)
class Detections:
    width: int
    height: int
    score: float
    """Ranking score: the highest object score or, with no object, the highest probability, capped at the threshold."""
    objects: tuple[DetectedObject, ...]
    """Largest first."""

    def to_record(self, details: Collection[str] = ()) -> dict[str, Any]:
        """Return a JSON-serializable dict. Objects include `segmentation` and `outline` if those are in `details`."""
        size = self.width, self.height
        objects = [
            {"box": list(obj.box), "area": obj.area, "score": obj.score}
            | {name: encode(obj, size) for name, encode in _SHAPE_ENCODERS.items() if name in details}
            for obj in self.objects
        ]
        return {"width": self.width, "height": self.height, "score": self.score, "objects": objects}


def _iter_components(binary: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield the rows, the columns and the uint8 mask of each 8-connected component, in raster order.

    Tracing contours takes a fraction of the time of labelling every pixel.
    """
    contours, hierarchy = cv2.findContours(binary, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    outer_contours = [contour for index, contour in enumerate(contours) if hierarchy[0, index, 3] < 0]
    for contour in sorted(outer_contours, key=lambda contour: contour[0, 0, ::-1].tolist()):
        left, top, width, height = cv2.boundingRect(contour)
        mask = binary[rows := slice(top, top + height), columns := slice(left, left + width)]
        if len(outer_contours) > 1:  # The box may hold parts of others.
            filled = cv2.floodFill(mask.copy(), None, (contour[0, 0] - (left, top)).tolist(), [2], flags=8)[1]
            mask = (filled == 2).view(np.uint8)
        yield rows, columns, mask


def _iter_upscaled_windows(values: np.ndarray, size: Size, threshold: float) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the left, the top and the content of each window of `values`, upscaled to `size`, that may hold objects."""
    x_scale, y_scale = values.shape[1] / size[0], values.shape[0] / size[1]
    if max(x_scale, y_scale) >= 1:
        yield 0, 0, values if values.shape[::-1] == size else resize_map(values, size)
        return
    # An upscaled pixel exceeds the threshold only within one pixel of a value that does.
    neighborhoods = cv2.dilate((values > threshold).view(np.uint8), np.ones((3, 3), np.uint8))
    for rows, columns, mask in _iter_components(neighborhoods):
        left, right = (math.ceil(x / x_scale - 0.5) for x in (columns.start, columns.stop))
        top, bottom = (math.ceil(y / y_scale - 0.5) for y in (rows.start, rows.stop))
        x_offset, y_offset = (left + 0.5) * x_scale - 0.5 - columns.start, (top + 0.5) * y_scale - 0.5 - rows.start
        matrix = np.array([[x_scale, 0, x_offset], [0, y_scale, y_offset]])
        patch = values[rows, columns] * mask  # Without the other neighborhoods in this box.
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        yield left, top, cv2.warpAffine(patch, matrix, (right - left, bottom - top), None, flags, cv2.BORDER_REPLICATE)


def find_objects(probabilities: np.ndarray, threshold: float, min_area: int, size: Size | None = None) -> Detections:
    """Return the objects that `probabilities` has once it is resized to `size` (default: its own)."""
    objects, size = [], size or (probabilities.shape[1], probabilities.shape[0])
    for left, top, window in _iter_upscaled_windows(probabilities, size, threshold):
        for rows, columns, mask in _iter_components((window > threshold).view(np.uint8)):
            if (area := cv2.countNonZero(mask)) >= min_area:
                box = left + columns.start, top + rows.start, left + columns.stop, top + rows.stop
                score = round(cv2.mean(window[rows, columns], mask)[0], 4)
                objects.append(DetectedObject(box, area, score, mask.view(bool)))
    score = max(obj.score for obj in objects) if objects else round(min(float(probabilities.max()), threshold), 4)
    return Detections(*size, score, tuple(sorted(objects, key=lambda obj: -obj.area)))
