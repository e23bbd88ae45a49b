"""Resizing to the network's input size from a JPEG that was decoded at a fraction of its size."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from ..contract import INPUT_SIZE

_SHARPENING = 0.08
"""Each reduced pixel is the mean of a block, which blurs. This weight of a second difference cancels most of that."""


@lru_cache(32)
def _compute_weights(full_length: int, factor: int, is_reversed: bool) -> Any:
    """Return the sparse [352, reduced length] matrix that approximates Pillow's bilinear filter at `full_length`."""
    from scipy.sparse import csr_array  # Slow to import, and only large JPEGs need it.

    scale, reduced_length = full_length / INPUT_SIZE, -(-full_length // factor)
    distances = np.arange(0.5, INPUT_SIZE)[:, None] * scale - np.arange(0.5, full_length)
    triangles = np.maximum(0, 1 - np.abs(distances) / scale)
    weights = np.add.reduceat(triangles, np.arange(reduced_length) * factor, axis=1)
    weights -= _SHARPENING * np.diff(np.pad(weights, [(0, 0), (1, 1)], "edge"), 2)
    weights /= weights.sum(1, keepdims=True)
    return csr_array((weights[::-1, ::-1] if is_reversed else weights).astype(np.float32))


def resize_reduced_pixels(
    pixels: np.ndarray, full_size: tuple[int, int], factor: int, is_reversed: tuple[bool, bool]
) -> np.ndarray:
    """Resize uint8 RGB `pixels`, which are an image of `full_size` reduced by `factor`, to [352, 352, 3].

    The last reduced pixel of an axis may cover a partial block. Where `is_reversed` (x, then y), the first does.
    """
    for axis in (1, 0):
        rows = _compute_weights(full_size[axis], factor, is_reversed[axis]) @ pixels.reshape(len(pixels), -1)
        pixels = cv2.transpose(rows.reshape(INPUT_SIZE, -1, 3))
    return np.rint(pixels).clip(0, 255).astype(np.uint8)
