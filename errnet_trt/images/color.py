"""Conversion from ICC profiles and ITU-T H.273 code points to 8-bit sRGB, which the network was trained on."""

import io
from functools import cache, lru_cache

import cv2
import numpy as np
from PIL import Image, ImageCms

from ..errors import InvalidImage

_PQ, _HLG = 16, 18
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
_WHITE_NITS = 203
"""HDR reference white, in cd/m² (ITU-R BT.2408)."""
_KNEE = 0.9
"""HDR values below this fraction of white are unchanged. Highlights are compressed into the remaining range."""
_LINEAR_STEPS = 8192
"""Quantization steps of linear light, from black to white."""
_PROFILE_SPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK", "LAB": "Lab"}


@lru_cache(32)
def _build_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if no conversion is needed, as with the sRGB profile that many JPEGs embed."""
    source = ImageCms.getOpenProfile(io.BytesIO(profile)).profile if profile else ImageCms.createProfile("LAB")
    if source.xcolor_space.strip() != _PROFILE_SPACES[mode]:  # Stale profile, which viewers also ignore.
        return None
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode != "RGB":
        return transform
    colors = (np.indices((16, 16, 16), np.uint8) * np.uint8(17)).reshape(3, 64, 64).transpose(1, 2, 0)
    error = np.asarray(transform.apply(Image.fromarray(colors)), int) - colors
    return transform if np.abs(error).mean() > 0.5 else None


def from_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an L, RGB, RGBX, CMYK or LAB `image` to sRGB, in mode L, RGB or RGBX."""
    mode = image.mode.removesuffix("X")
    if profile or mode == "LAB":
        try:
            transform = _build_transform(None if mode == "LAB" else profile, mode)
        except ImageCms.PyCMSError:
            raise InvalidImage("its ICC profile is corrupt. Save it again as sRGB.") from None
        if transform:
            return transform.apply(image if image.mode == mode else image.convert(mode))
    return image.convert("RGB") if mode == "CMYK" else image


def is_srgb(primaries: int, transfer: int) -> bool:
    """Return whether the code points are sRGB or close to it, as in SDR video."""
    return primaries not in _TO_SRGB and transfer not in (_PQ, _HLG)


@cache
def _build_linear_lut(transfer: int, max_value: int) -> np.ndarray:
    """Map each code value to linear light with white at 1 or, for HLG, to scene light with its peak at 1."""
    value = np.arange(max_value + 1) / max_value
    if transfer == _PQ:
        power = value ** (32 / 2523)
        nits = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305) * 1e4
        linear = nits / _WHITE_NITS
    elif transfer == _HLG:
        linear = np.where(value <= 0.5, value**2 / 3, (np.exp((value - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        linear = np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)


@cache
def _build_srgb_lut(is_hdr: bool) -> np.ndarray:
    """Map 65,536 steps of linear light to sRGB levels."""
    linear = np.arange(65536) / _LINEAR_STEPS
    excess = np.maximum(linear - _KNEE, 0)
    linear = np.minimum(linear, _KNEE) + excess / (1 + excess / (1 - _KNEE)) if is_hdr else np.minimum(linear, 1)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)


def from_codes(pixels: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """Convert uint8 or uint16 HDR or wide-gamut RGB to uint8 sRGB, in strips that fit in the CPU cache."""
    linear_lut = _build_linear_lut(transfer, np.iinfo(pixels.dtype).max)
    srgb_lut = _build_srgb_lut(transfer in (_PQ, _HLG))
    matrix = np.array(_TO_SRGB.get(primaries, np.eye(3)), np.float32) * _LINEAR_STEPS
    result = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), 32):
        linear = linear_lut.take(pixels[top : top + 32])
        if transfer == _HLG:  # OOTF of a 1,000 cd/m² display (ITU-R BT.2100).
            luminance = cv2.transform(linear, np.array([[0.2627, 0.678, 0.0593]]))
            linear *= (luminance**0.2 * (1000 / _WHITE_NITS))[:, :, None]
        result[top : top + 32] = srgb_lut.take((cv2.transform(linear, matrix) + 0.5).clip(0, 65535).astype(np.uint16))
    return result
