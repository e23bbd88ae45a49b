"""Decode a photo or label file to one complete, upright image, or raise `Refusal`."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ..errors import InvalidImage, Refusal, summarize_error
from ..system.memory import create_memory_error, reserve_memory
from . import jpeg

pillow_heif.register_heif_opener()

MAX_PIXELS = 175_000_000
MAX_SIDE = 1_000_000
"""libpng's limit, which applies to the output mask."""
_SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
}
IMAGE_SUFFIXES = frozenset(" ".join(_SUFFIXES_BY_FORMAT.values()).split())
Image.init()
_SUPPORTED_FORMATS = [name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN]
_TRANSPOSE_NAMES = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_TRANSPOSES = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TRANSPOSE_NAMES.split(), 2)}
_TAG = ExifTags.Base


@contextmanager
def _translate_errors(name: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise _create_size_error(name) from None
    except UnidentifiedImageError:
        raise Refusal(f"{name} is corrupt, or is not one of {', '.join(_SUPPORTED_FORMATS)}.") from None
    except MemoryError:
        raise create_memory_error(name) from None
    except Refusal:
        raise
    except Exception as error:  # Decoders raise almost any exception type on corrupt files.
        raise Refusal(f"{name} cannot be read: {getattr(error, 'strerror', None) or summarize_error(error)}") from None


def _create_size_error(name: object) -> Refusal:
    return Refusal(f"{name} exceeds {MAX_PIXELS // 10**6} megapixels or {MAX_SIDE:,} pixels per side. Downscale it.")


def check_size(name: object, size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE:
        raise _create_size_error(f"{name} ({size[0]}×{size[1]})")


def _read_header(file: BinaryIO, name: object) -> Image.Image:
    """Detect the format from the content, not from the suffix."""
    image = Image.open(file, formats=_SUPPORTED_FORMATS)
    check_size(name, image.size)
    return image


@dataclass(frozen=True, repr=False)
class EncodedImage:
    """A file's bytes, read once, so that the hashed and the decoded data are identical."""

    data: bytes
    name: str = "the encoded photo"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> "EncodedImage":
        with _translate_errors(path), Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > 1 << 26:  # Check the limits before reading a large file.
                _read_header(file, path)
                file.seek(0)
            return cls(file.read(), os.fspath(path))

    def compute_sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def read_capture_time(self) -> str:
        """Return EXIF `DateTimeOriginal`, which editing does not change, or "" if it is missing."""
        with suppress(Exception):  # Malformed tags raise almost any type. Decoding reports the errors that matter.
            image = _read_header(io.BytesIO(self.data), self)
            exif = Image.Image.getexif(image)  # The PNG override decodes the pixels, to read trailing chunks.
            return str(exif.get_ifd(ExifTags.IFD.Exif).get(_TAG.DateTimeOriginal, ""))
        return ""


def _count_pages(image: Image.Image) -> int:
    """Exclude an MPO's additional images (previews or stereo views) and a TIFF's thumbnails and masks."""
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if count > 1 and (tags := getattr(image, "tag_v2", None)):
        for index in range(count - 1, -1, -1):
            image.seek(index)
            count -= bool(tags.get(_TAG.NewSubfileType, 0) & 0b101)
    return count


def _check_single_image(image: Image.Image, data: bytes) -> None:
    tags = getattr(image, "tag_v2", {})
    if _TAG.DNGVersion in tags or tags.get(_TAG.NewSubfileType, 0) & 1 or (tags and data[8:10] == b"CR"):
        raise ValueError("its first image is only a preview, as in camera raw files. Export it as JPEG or TIFF.")
    if (page_count := _count_pages(image)) > 1:
        raise ValueError(f"it has {page_count} pages or frames; expected 1. Save each as a separate file.")


def _decode_if_unloaded(image: Image.Image, min_side: int | None) -> Image.Image:
    """Decode strictly a JPEG that Pillow has opened but not loaded, unless `draft` has reconfigured it."""
    if type(image) is JpegImageFile and image.tile and image.fp and not image.decoderconfig:
        image.fp.seek(0)
        return jpeg.decode_jpeg(image, image.fp.read(), min_side)
    return image


@contextmanager
def open_image(
    source: EncodedImage | Image.Image, min_side: int | None = None
) -> Iterator[tuple[Image.Image, Image.Image]]:
    """Yield the image as Pillow opened it, for its metadata, and its upright pixels.

    With `min_side`, the pixels of a large JPEG may be reduced, to no fewer than that many a side.
    Any decoder error becomes a `Refusal`. Of the errors in the block, only `InvalidImage` and `MemoryError` do.
    """
    name = "The photo" if isinstance(source, Image.Image) else source
    with ExitStack() as stack:
        with _translate_errors(name):
            if isinstance(source, Image.Image):
                header, pixels = source, _decode_if_unloaded(source, min_side)
            else:
                header = _read_header(io.BytesIO(source.data), source)
                _check_single_image(header, source.data)
                if header.format == "PNG":  # Decoding alone does not verify the checksums.
                    _read_header(io.BytesIO(source.data), source).verify()
                stack.enter_context(reserve_memory(header.size, 8))
                is_jpeg = header.format in ("JPEG", "MPO")
                pixels = jpeg.decode_jpeg(header, source.data, min_side) if is_jpeg else header
            pixels = _apply_exif_orientation(header, pixels)
        try:
            yield header, pixels
        except (InvalidImage, MemoryError):
            with _translate_errors(name):
                raise


def get_orientation(header: Image.Image) -> int:
    return header.getexif().get(_TAG.Orientation, 1)


def _apply_exif_orientation(header: Image.Image, pixels: Image.Image) -> Image.Image:
    """Replaces `ImageOps.exif_transpose`, which also rewrites the other tags and fails on malformed ones."""
    pixels.load()
    transpose = _TRANSPOSES.get(get_orientation(header))
    return pixels if transpose is None else pixels.transpose(transpose)


def is_high_depth(image: Image.Image) -> bool:
    """Return whether `image` is grayscale of more than 8 bits, which Pillow's conversion clips to white."""
    return image.mode.startswith(("I", "F"))


def get_white_level(header: Image.Image) -> int | None:
    """Return the white level that a TIFF declares, or None if it declares none below 65,535."""
    tags = getattr(header, "tag_v2", {})
    if not tags or header.mode == "F":
        return None
    is_signed = tags.get(_TAG.SampleFormat, (1,))[0] == 2
    levels = [2 ** (tags[_TAG.BitsPerSample][0] - is_signed) - 1, *np.ravel(tags.get(_TAG.MaxSampleValue, ())).tolist()]
    return min((level for level in levels if 255 <= level < 65535), default=None)


def to_unit_range(values: np.ndarray, header: Image.Image | None = None) -> np.ndarray:
    """Scale `values` to float32 from 0 (black) to 1 (white), using the bit depth and polarity in `header`."""
    white_level = 1 if values.dtype.kind == "f" else (header and get_white_level(header)) or 65535
    if not (values.min() >= 0 and values.max() <= white_level):
        raise InvalidImage(f"its {values.dtype} values are outside [0, {white_level}]. Convert it to 8 or 16 bits.")
    scaled = np.divide(values, white_level, dtype=np.float32)
    white_is_zero = getattr(header, "tag_v2", {}).get(_TAG.PhotometricInterpretation) == 0
    return 1 - scaled if white_is_zero else scaled
