"""Conversion of any supported image to the network's input, and of output maps back to the image's size."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..contract import INPUT_SIZE, MEAN, STD
from ..errors import InvalidImage, Refusal
from ..system.cpu import get_core_count
from . import color
from .decoding import EncodedImage, get_orientation, get_white_level, is_high_depth, open_image, to_unit_range
from .resampling import resize_reduced_pixels

type ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | EncodedImage | Image.Image | np.ndarray
type Size = tuple[int, int]
"""Width, then height."""

_MIN_DECODED_SIDE = 2 * INPUT_SIZE
_MAX_FLOAT_UPSCALE_PIXELS = 1 << 22
_STRIP_PIXELS = 1 << 17
_NORMALIZATION_LUTS = ((np.arange(256) / 255 - np.c_[list(MEAN)]) / np.c_[list(STD)]).astype(np.float32)
_FILL_COLOR = tuple(round(255 * mean) for mean in MEAN)
"""Fill color of transparent pixels, which normalizes to zero."""
_CICP_PATTERNS = {"AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.S), "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.S)}

if get_core_count() < cv2.getNumThreads():  # OpenCV does not read OMP_NUM_THREADS.
    cv2.setNumThreads(get_core_count())


def _check_16_bit_range(max_fraction: float) -> None:
    """Data of 10 to 14 bits is often saved unscaled, and is then indistinguishable from a very dark image."""
    if 0 < max_fraction < 0.25:
        raise InvalidImage(
            f"its maximum is {max_fraction:.1%} of the 16-bit range (expected at least 25%), as with 12-bit data, "
            "and it declares no white level. Scale it to 8 bits or to the full 16-bit range."
        )


def _to_uint8(values: np.ndarray, header: Image.Image | None = None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    scaled = to_unit_range(values, header)
    if values.dtype.kind != "f" and not (header and get_white_level(header)):
        _check_16_bit_range(values.max() / 65535)
    return np.rint(scaled * 255).astype(np.uint8)


def _has_16_bit_color(header: Image.Image, data: bytes) -> bool:
    """Pillow retains only the upper 8 bits of such an image."""
    if header.format == "PNG":
        return data[24:25] == b"\x10"
    return getattr(header, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))[0] == 16


def _read_color_codes(header: Image.Image, data: bytes) -> tuple[int, int]:
    """Return the H.273 primaries and transfer function. Pillow does not expose them for AVIF and PNG."""
    if codes := header.info.get("nclx_profile"):
        return codes["color_primaries"], codes["transfer_characteristics"]
    if (pattern := _CICP_PATTERNS.get(header.format or "")) and (match := pattern.search(data, 0, 1 << 16)):
        return ord(match[1]), ord(match[2])
    return 1, 1


def _to_srgb(header: Image.Image, image: Image.Image, data: bytes) -> tuple[Image.Image, Image.Image | None]:
    alpha = None
    if is_high_depth(image):
        image = Image.fromarray(_to_uint8(np.asarray(image), header))
    else:
        if image.has_transparency_data:
            image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
            alpha = image.getchannel("A")
        if image.mode not in ("L", "RGB", "RGBX", "CMYK", "LAB"):
            image = image.convert("L" if image.mode == "LA" else "RGB")
        if _has_16_bit_color(header, data):
            _check_16_bit_range(np.max(image.getextrema()) / 255)
    if color.is_srgb(*(codes := _read_color_codes(header, data))):
        image = color.from_profile(image, header.info.get("icc_profile"))
    else:
        image = Image.fromarray(color.from_codes(np.asarray(image.convert("RGB")), *codes))
    return image, None if alpha is None or alpha.getextrema() == (255, 255) else alpha


def _from_array(array: np.ndarray) -> Image.Image:
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not has_valid_shape or not array.size or array.dtype.name not in ("uint8", "uint16", "float32", "float64"):
        expected = "height × width × RGB, as uint8, uint16 or floats in [0, 1]"
        raise Refusal(f"photo must be {expected}, got {array.dtype} {array.shape}.")
    try:
        return Image.fromarray(_to_uint8(array[:, :, 0] if array.shape[2:] == (1,) else array))
    except ValueError as error:
        raise Refusal(f"The photo cannot be used: {error}") from None


def load_image_source(photo: ImageSource) -> EncodedImage | Image.Image:
    """Read the current content of a path, a file object or an array."""
    if isinstance(photo, EncodedImage | Image.Image):
        return photo
    if isinstance(photo, str | os.PathLike):
        return EncodedImage.from_path(photo)
    if isinstance(photo, np.ndarray):
        return _from_array(photo)
    data = photo.read() if hasattr(photo, "read") else photo
    if not isinstance(data, bytes | bytearray | memoryview):
        expected = "a path, encoded bytes, a binary file, a Pillow image or an RGB array"
        raise Refusal(f"photo must be {expected}, got {type(photo).__name__}.")
    return EncodedImage(bytes(data))


@contextmanager
def _open_srgb(
    photo: ImageSource, min_side: int | None = None
) -> Iterator[tuple[Image.Image, Image.Image, Image.Image | None]]:
    """Yield the header of `photo`, its upright pixels in 8-bit sRGB (L, RGB or RGBX), and its alpha unless opaque."""
    with open_image(source := load_image_source(photo), min_side) as (header, image):
        yield header, *_to_srgb(header, image, source.data if isinstance(source, EncodedImage) else b"")


def _to_rgb_array(image: Image.Image) -> np.ndarray:
    """Copy in strips: for a whole image, Pillow would make three full-size copies."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        data = (strip if strip.mode in ("RGB", "RGBX") else strip.convert("RGB")).tobytes("raw", "RGB")
        pixels[top : top + strip_height] = np.frombuffer(data, np.uint8).reshape(-1, image.width, 3)
    return pixels


def load_upright_pixels(photo: ImageSource) -> np.ndarray:
    """Return uint8 [height, width, RGB] at full size, or RGBA if any pixel is transparent."""
    with _open_srgb(photo) as (_, image, alpha):
        return _to_rgb_array(image) if alpha is None else np.dstack([_to_rgb_array(image), np.asarray(alpha)])


def _is_reduced(header: Image.Image, image: Image.Image) -> bool:
    return max(image.size) < max(header.size)


def load_opaque_pixels(photo: ImageSource) -> np.ndarray:
    """Return the uint8 [height, width, RGB] pixels that Pillow's bilinear filter resizes to the network's input."""
    with _open_srgb(photo, _MIN_DECODED_SIDE) as (header, image, alpha):
        if _is_reduced(header, image):  # It has no such pixels but the input itself.
            return _resize_reduced_image(header, image)[0]
        return _to_rgb_array(fill_transparency(image, alpha))


def fill_transparency(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha is None:
        return image
    (background := Image.new("RGB", image.size, _FILL_COLOR)).paste(image, mask=alpha)
    return background


@dataclass(frozen=True)
class Canvas:
    """The geometry that aligns a map with its image: the upright size and the fully transparent pixels."""

    size: Size
    transparency_mask: bytes | None = None
    """Compressed, because a pipeline queues many images at once."""

    def fit_map(self, probabilities: np.ndarray, size: Size | None = None) -> np.ndarray:
        """Resize `probabilities` to `size` (default: the image's), and zero them at fully transparent pixels."""
        resized = resize_map(probabilities, size or self.size)
        if self.transparency_mask:
            mask = Image.frombytes("1", self.size, zlib.decompress(self.transparency_mask))
            resized[np.asarray(mask.resize(size or self.size, Image.Resampling.NEAREST))] = 0
        return resized

    def fit_gray_levels(self, probabilities: np.ndarray) -> np.ndarray:
        """Return `fit_map` as uint8. A large image is upscaled in 8 bits, which differs by at most one level."""
        if self.size[0] * self.size[1] > _MAX_FLOAT_UPSCALE_PIXELS:
            return self.fit_map(to_gray_levels(probabilities))
        return to_gray_levels(self.fit_map(probabilities))


def _resize_reduced_image(header: Image.Image, image: Image.Image) -> tuple[np.ndarray, Canvas]:
    orientation, factor = get_orientation(header), round(max(header.size) / max(image.size))
    size = (header.height, header.width) if orientation in (5, 6, 7, 8) else header.size
    is_reversed = orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)
    return resize_reduced_pixels(_to_rgb_array(image), size, factor, is_reversed), Canvas(size)


def preprocess_image(photo: ImageSource) -> tuple[np.ndarray, Canvas]:
    """Return the network's uint8 [352, 352, 3] input for `photo`, and the `Canvas` that resizes its maps back."""
    with _open_srgb(photo, _MIN_DECODED_SIDE) as (header, image, alpha):
        if _is_reduced(header, image):
            return _resize_reduced_image(header, image)
        # Other bilinear filters round differently, and one gray level can flip 1% of a photo's mask.
        resized = fill_transparency(image, alpha).resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR)
        mask = None if alpha is None else zlib.compress(alpha.point([255] + [0] * 255, "1").tobytes(), 1)
        return _to_rgb_array(resized), Canvas(image.size, mask)


def load_input_pixels(photo: ImageSource) -> tuple[np.ndarray, Size]:
    """Return the network's input and the upright size, for callers that need no `Canvas`."""
    pixels, canvas = preprocess_image(photo)
    return pixels, canvas.size


def to_model_input(pixels: np.ndarray, input_type: str) -> np.ndarray:
    """Convert uint8 [..., height, width, 3] `pixels` to the input of a model of `input_type`."""
    if input_type != "float":
        return pixels
    if pixels.ndim == 4:
        return np.stack([to_model_input(image, input_type) for image in pixels])
    normalized = np.empty((3, *pixels.shape[:2]), np.float32)
    for plane, table, output in zip(cv2.split(pixels), _NORMALIZATION_LUTS, normalized):
        cv2.LUT(plane, table, output)
    return normalized


def resize_map(probabilities: np.ndarray, size: Size) -> np.ndarray:
    """Bilinear, without aligned corners or antialiasing."""
    return cv2.resize(probabilities, size, interpolation=cv2.INTER_LINEAR)


def to_gray_levels(probabilities: np.ndarray) -> np.ndarray:
    """Multiply by 255 and round to the nearest uint8."""
    return cv2.convertScaleAbs(probabilities, alpha=255)
