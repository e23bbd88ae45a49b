"""PNG files with their provenance in a text chunk, so that a rerun needs no sidecar file.

With the Up filter and ISA-L, a mask takes a fifth of the time of OpenCV's encoder, and is smaller.
"""

import json
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

_SIGNATURE, _UP_FILTER = b"\x89PNG\r\n\x1a\n", 2
_COLOR_TYPES = {1: 0, 3: 2, 4: 6}
"""By channel count."""
_KEY = b"errnet-trt\0"
_HEADER_SIZE = 33  # The signature and IHDR. The metadata chunk follows.
_IEND = b"IEND\xaeB`\x82"


def _create_chunk(chunk_type: bytes, data: bytes) -> list[bytes]:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
    return [struct.pack(">I4s", len(data), chunk_type), data, struct.pack(">I", checksum)]


def encode_png(pixels: np.ndarray, metadata: dict[str, Any] | None = None) -> bytes:
    """Encode uint8 grayscale, RGB or RGBA `pixels`."""
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, 8, _COLOR_TYPES[rows.shape[1] // width])
    text = [] if metadata is None else _create_chunk(b"tEXt", _KEY + json.dumps(metadata).encode())
    image_data = _create_chunk(b"IDAT", isal_zlib.compress(filtered.data, 2))
    return b"".join([_SIGNATURE, *_create_chunk(b"IHDR", header), *text, *image_data, *_create_chunk(b"IEND", b"")])


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return the embedded metadata or None. The added key `whole` is false if the file is truncated."""
    try:
        with path.open("rb") as file:
            file.seek(_HEADER_SIZE)
            length, chunk_type = struct.unpack(">I4s", file.read(8))
            if chunk_type != b"tEXt" or file.read(len(_KEY)) != _KEY:
                return None
            text = file.read(length - len(_KEY))
            if len(text) < length - len(_KEY):  # Truncated before the pixel data.
                return {"whole": False}
            metadata = json.loads(text)
            file.seek(-len(_IEND), os.SEEK_END)
            return {**metadata, "whole": file.read() == _IEND}
    except (OSError, TypeError, ValueError, struct.error):
        return None
