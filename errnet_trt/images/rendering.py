"""Images rendered from probability maps: binary masks, cutouts, overlays, panels and thumbnails."""

import base64
from collections.abc import Mapping

import cv2
import numpy as np
from PIL import Image

from ..contract import INPUT_SIZE, OUTPUTS
from .jpeg import encode_jpeg
from .preprocessing import Canvas, Size, fill_transparency, to_gray_levels

_TINT = (255, 0, 200)  # Magenta, which is rare in nature.
_OUTLINE_COLOR = (255, 255, 255)
_OPACITY, _STRIP_HEIGHT = 0.45, 32
_THUMBNAIL_SIDE = 256


def _remove_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pixels
    return np.asarray(fill_transparency(Image.fromarray(pixels[:, :, :3]), Image.fromarray(pixels[:, :, 3])))


def limit_size(size: Size, max_side: int) -> Size:
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def encode_thumbnail(pixels: np.ndarray, image_size: Size | None = None) -> str:
    """Return a small JPEG in Base64, with the aspect ratio of `image_size` (default: that of `pixels`)."""
    size = limit_size(image_size or pixels.shape[1::-1], _THUMBNAIL_SIDE)
    thumbnail = cv2.resize(_remove_alpha(pixels), size, interpolation=cv2.INTER_AREA)
    return base64.b64encode(encode_jpeg(thumbnail, quality=60)).decode()


def binarize_map(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    return (probabilities > threshold).view(np.uint8) * np.uint8(255)


def render_cutout(pixels: np.ndarray, probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Return RGBA with the mask as alpha, fading to 0 within two pixels outside the outline at `threshold`.

    Fully transparent pixels are black, so that the rest of the image cannot be recovered.
    """
    feather = cv2.blur(cv2.dilate(binarize_map(probabilities, threshold), np.ones((3, 3), np.uint8)), (3, 3))
    alpha = cv2.multiply(to_gray_levels(probabilities), feather, scale=1 / 255)
    if pixels.shape[2] == 4:
        alpha = np.minimum(alpha, pixels[:, :, 3])
    cutout = np.dstack([pixels[:, :, :3], alpha])
    cutout *= (alpha > 0)[:, :, None]
    return cutout


def render_overlay(pixels: np.ndarray, levels: np.ndarray, threshold: float) -> np.ndarray:
    """Return the image tinted in proportion to the uint8 mask `levels`, with an outline at `threshold`."""
    pixels = _remove_alpha(pixels)
    overlay, tint = pixels.copy(), np.full((_STRIP_HEIGHT, *pixels.shape[1:]), _TINT, np.uint8)
    for top in range(0, len(pixels), _STRIP_HEIGHT):  # In strips, so that the temporaries stay in the CPU's cache.
        left, _, width, _ = cv2.boundingRect(levels[top : top + _STRIP_HEIGHT])
        if width:
            window = np.s_[top : top + _STRIP_HEIGHT, left : left + width]
            weights = cv2.cvtColor(levels[window], cv2.COLOR_GRAY2RGB)
            base = cv2.subtract(pixels[window], cv2.multiply(pixels[window], weights, scale=_OPACITY / 255))
            overlay[window] = cv2.add(base, cv2.multiply(tint[: len(weights), :width], weights, scale=_OPACITY / 255))
    contours, _ = cv2.findContours((levels > 255 * threshold).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(overlay, contours, -1, _OUTLINE_COLOR, 1 + max(levels.shape) // 900, cv2.LINE_AA)


def render_panel(maps: Mapping[str, np.ndarray], canvas: Canvas) -> np.ndarray:
    """Return the five maps side by side, labelled, each in the image's aspect ratio and at most 704 pixels per side."""
    size, cells = limit_size(canvas.size, 2 * INPUT_SIZE), []
    for name in OUTPUTS:
        levels = to_gray_levels(canvas.fit_map(maps[name], size))
        cell = cv2.copyMakeBorder(levels, 24, 2, 2, 2, cv2.BORDER_CONSTANT, value=[96])
        cells.append(cv2.putText(cell, name, (6, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.55, [255], 1, cv2.LINE_AA))
    return np.hstack(cells)
