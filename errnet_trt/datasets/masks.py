"""Reading of ground-truth masks and saved maps in any encoding. An ambiguous mask is rejected."""

import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import InvalidImage, Refusal
from ..images.decoding import EncodedImage, is_high_depth, open_image, to_unit_range
from ..images.preprocessing import Size
from .pairs import Pair

_MAX_LABEL_COUNT = 16
"""Up to this many distinct values are class labels. More indicate a soft edge or JPEG noise."""
_NOISE_LEVEL = 32
_REMEDY = "so its foreground is ambiguous. Save it with 255 on the object and 0 elsewhere."


def _reduce_bit_depth(header: Image.Image, image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    scaled = to_unit_range(values, header)
    if values.dtype.kind != "f" and values.max() < 256 and scaled.max() < 0.5:  # Small labels in a wide type.
        return values.astype(np.uint8)
    levels = np.rint(scaled * 255).astype(np.uint8)
    return levels if values.dtype.kind == "f" else np.maximum(levels, scaled > 0)  # Keep label 1 nonzero.


def _compute_brightness(rgba: np.ndarray) -> np.ndarray:
    """Return the maximum of R, G and B, so that a red mask equals a white one. Transparent pixels are background."""
    gray, alpha = np.maximum.reduce([rgba[:, :, channel] for channel in range(3)]), rgba[:, :, 3]
    if alpha.min() == alpha.max():
        return gray
    return alpha if np.ptp(gray[alpha > 0]) == 0 else np.minimum(gray, alpha)


def _to_grayscale(header: Image.Image, image: Image.Image) -> np.ndarray:
    if is_high_depth(image):
        return _reduce_bit_depth(header, image)
    return np.asarray(image) if image.mode == "L" else _compute_brightness(np.asarray(image.convert("RGBA")))


def read_map(path: Path) -> np.ndarray:
    """Read a saved prediction as 8-bit grayscale."""
    with open_image(EncodedImage.from_path(path)) as (header, image):
        return _to_grayscale(header, image)


def _find_constant_regions(levels: np.ndarray, kernel_size: int) -> np.ndarray:
    """Mark the interior of constant regions, which excludes the pixels of a smoothed edge."""
    return cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones((kernel_size, kernel_size), np.uint8)) == 0


def _binarize_grayscale(levels: np.ndarray) -> np.ndarray:
    """Select levels above 128, as the evaluation toolbox does, or the only nonzero value of a mask such as 0/1."""
    counts = np.array(Image.fromarray(levels).histogram())
    values, bright = np.flatnonzero(counts), levels > 128
    if values[-1] <= 128:
        if np.count_nonzero(values) > 1:
            raise InvalidImage(f"it has several gray levels, none above 128, {_REMEDY}")
        return levels > 0
    if len(values) <= 2:
        return bright
    if len(values) > _MAX_LABEL_COUNT and counts[_NOISE_LEVEL:-_NOISE_LEVEL].sum() > levels.size / 2:
        raise InvalidImage(f"it is mostly midtones, like a photo, {_REMEDY}")
    is_discrete = len(values) <= _MAX_LABEL_COUNT
    floor, size, limit = (values[0], 3, 0) if is_discrete else (max(values[0], _NOISE_LEVEL), 5, bright.sum() / 20)
    labels = levels[(levels > floor) & ~bright & _find_constant_regions(levels, size)]
    if labels.size > limit:
        raise InvalidImage(
            f"it has regions of both {np.bincount(labels).argmax()} and {values[-1]}, "
            f"as with several classes or a value to ignore, {_REMEDY}"
        )
    return bright


def _select_inner_region(region: np.ndarray) -> np.ndarray:
    """Return `region` or its complement, whichever the other one surrounds."""
    border_fraction = np.concatenate([region[0], region[-1], region[:, 0], region[:, -1]]).mean()
    if 0.2 < border_fraction < 0.8:
        raise InvalidImage(f"either of its two colors could be the background, {_REMEDY}")
    return region if border_fraction <= 0.2 else ~region


def _binarize_colors(image: Image.Image) -> np.ndarray | None:
    """Binarize an opaque color or palette mask, whose background need not be black. None means: use brightness."""
    rgba = image.convert("RGBA")
    pixels = np.asarray(rgba)
    if np.ptp(pixels[:, :, 3]):
        return None
    is_gray = bool((pixels[:, :, :2] == pixels[:, :, 1:3]).all())
    colors = [np.array(color)[:3] for _, color in rgba.getcolors(_MAX_LABEL_COUNT) or ()]
    if len(colors) == 2 and (image.mode == "P" or not is_gray):
        darker = min(colors, key=np.max)
        lighter = (pixels[:, :, :3] != darker).any(2)
        is_black = darker.max() <= _NOISE_LEVEL
        if image.mode == "P" and not (indices := np.asarray(image)).all():  # Index 0 is usually background.
            first_is_lighter = lighter[indices == 0][0]
            if not (is_black and first_is_lighter):
                return ~lighter if first_is_lighter else lighter
        elif is_black:
            return lighter
        return _select_inner_region(lighter)
    if len(colors) == 1 and image.mode == "P" and np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any():
        return np.asarray(image) > 0
    if not is_gray and len(colors) > 2:
        raise InvalidImage(f"it has {len(colors)} colors, as with several classes or one to ignore, {_REMEDY}")
    if not is_gray and _compute_brightness(pixels).min() > _NOISE_LEVEL:
        raise InvalidImage(f"it is in color with no black background, {_REMEDY}")
    return None


def read_mask(path: Path) -> np.ndarray:
    """Return a boolean array that is true on the object."""
    with open_image(EncodedImage.from_path(path)) as (header, image):
        mask = None if image.mode in ("1", "L") or is_high_depth(image) else _binarize_colors(image)
        return _binarize_grayscale(_to_grayscale(header, image)) if mask is None else mask


def read_ground_truth(pair: Pair, size: Size) -> np.ndarray:
    """Read the mask for an image of `size`. It may be scaled, but a mask rotated by 90° labels the wrong pixels."""
    mask = read_mask(pair.mask)
    height, width = mask.shape
    if size[0] != size[1] and (width < height) == (size[0] > size[1]):
        error, rotated_error = (abs(math.log(size[0] / size[1] * ratio)) for ratio in (height / width, width / height))
        if rotated_error < min(0.02, error / 4):
            sizes = f"{size[0]}×{size[1]} upright and its mask is {width}×{height}"
            raise Refusal(f"{pair.source} is {sizes}. Rotate one of them.")
    return mask
