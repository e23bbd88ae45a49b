"""Strict JPEG decoding, and encoding with metadata as in `png`.

Pillow suppresses libjpeg's warnings, and fills the missing part of a corrupt file with gray.
"""

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin

_ZEROED_SECTOR = bytes(256)
_HEADER_SIZE = 20  # SOI and the JFIF segment. The metadata comments follow.
_COM, _KEY, _EOI = b"\xff\xfe", b"errnet-trt\0", b"\xff\xd9"
_COMMENT_SIZE = 65_000
MAX_SIDE = 65_500


def _is_complete(data: bytes) -> bool:
    """libjpeg also warns about harmless extraneous bytes. FFmpeg's decoder rejects only an inconsistent scan."""
    import av

    JpegImagePlugin.JpegImageFile(file := io.BytesIO(data))  # Reads up to the first scan.
    scans, end_marker, _ = file.read().partition(_EOI)
    if not end_marker or _ZEROED_SECTOR in scans.rstrip(b"\0"):
        return False
    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        return bool(decoder.decode(av.Packet(data)))
    except av.error.PatchWelcomeError:  # A rare layout that only Pillow supports.
        return True
    except av.FFmpegError:
        return False


def decode_jpeg(image: Image.Image, data: bytes, min_side: int | None = None) -> Image.Image:
    """Decode `image`, which Pillow has opened from `data`. RGB is returned as RGBX, which needs no copy.

    With `min_side`, a baseline JPEG is decoded at 1/2, 1/4 or 1/8 of its size if that leaves that many pixels a side.
    A progressive one is not: most of its time is entropy decoding, which no reduction saves.
    """
    mode = "RGBX" if image.mode == "RGB" else image.mode
    min_side = None if image.info.get("progressive") else min_side
    factor = max((factor for factor in (2, 4, 8) if min_side and min(image.size) >= factor * min_side), default=1)
    minimums = {"min_width": image.width // factor, "min_height": image.height // factor, "min_factor": factor}
    try:
        pixels = simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else mode, strict=True, **minimums)
    except ValueError:
        if not _is_complete(data):
            raise ValueError("it is corrupt or truncated, so part of the image is missing. Copy it again.") from None
        return image
    if mode == "CMYK":  # Pillow detects which encoders invert CMYK.
        return image
    return Image.frombuffer(mode, pixels.shape[1::-1], pixels, "raw", mode, 0, 1)


def encode_jpeg(pixels: np.ndarray, metadata: dict[str, Any] | None = None, quality: int = 88) -> bytes:
    """Encode uint8 RGB `pixels` of at most `MAX_SIDE` per side."""
    data = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=quality, colorsubsampling="420")
    if metadata is None:
        return data
    text = json.dumps(metadata).encode()
    parts = (_KEY + text[start : start + _COMMENT_SIZE] for start in range(0, len(text), _COMMENT_SIZE))
    comments = (_COM + (len(part) + 2).to_bytes(2, "big") + part for part in parts)
    return b"".join([data[:_HEADER_SIZE], *comments, data[_HEADER_SIZE:]])


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return the embedded metadata or None. The added key `whole` is false if the file is truncated."""
    try:
        with path.open("rb") as file:
            file.seek(_HEADER_SIZE)
            text = b""
            while (prefix := file.read(4 + len(_KEY))).startswith(_COM) and prefix.endswith(_KEY):
                text += file.read(int.from_bytes(prefix[2:4], "big") - 2 - len(_KEY))
            if text and not prefix:  # Truncated before the pixel data.
                return {"whole": False}
            metadata = json.loads(text)
            file.seek(-len(_EOI), os.SEEK_END)
            return {**metadata, "whole": file.read() == _EOI}
    except (OSError, TypeError, ValueError):
        return None
