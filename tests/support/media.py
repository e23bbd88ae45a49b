"""Test images, and formats and signals that Pillow cannot write, built from their specifications."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image

from errnet_trt.datasets.synthetic import generate_synthetic_image

_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def write_image(name, seed=0, capture_time=None, size=(90, 60)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if capture_time:
        exif.get_ifd(0x8769)[0x9003] = capture_time
    Image.fromarray(generate_synthetic_image(seed)[0]).resize(size).save(name, exif=exif)


def encode_tiff(values, size, tags):
    """Return a single-strip grayscale TIFF with `tags`."""
    data = values.tobytes()
    tags = {256: size[0], 257: size[1], 259: 1, 262: 1, 273: 8, 277: 1, 278: size[1], 279: len(data)} | tags
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def build_icc_profile(gray=False):
    """Return a ProPhoto RGB profile, or a linear grayscale one if `gray`."""

    def pack_xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = pack_xyz(0.9642, 1, 0.8249), b"curv" + struct.pack(">IIHH", 0, 1, 256 if gray else 461, 0)
    primaries = {
        b"rXYZ": pack_xyz(0.7977, 0.288, 0),
        b"gXYZ": pack_xyz(0.1352, 0.7119, 0),
        b"bXYZ": pack_xyz(0.0313, 0.0001, 0.8249),
    }
    tags = {b"wtpt": white} | ({b"kTRC": curve} if gray else primaries | {b"%cTRC" % name: curve for name in b"rgb"})
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table, body = table + name + struct.pack(">II", start + len(body), len(data)), body + data
    header = struct.pack(">III", start + len(body), 0, 0x02100000) + b"mntr" + (b"GRAY" if gray else b"RGB ") + b"XYZ "
    return (header + bytes(12) + b"acsp" + bytes(28) + white[8:]).ljust(128, b"\0") + table + body


def to_linear(levels):
    value = levels / 255
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)


def to_hdr_signal(pixels, transfer):
    """Convert sRGB to BT.2100 PQ (`transfer` 16) or HLG (18) in [0, 1], with white at 203 cd/m²."""
    nits = to_linear(pixels) @ _TO_BT2020.T * 203
    if transfer == 16:
        power = (nits / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * np.maximum(nits @ [0.2627, 0.678, 0.0593] / 1000, 1e-9)[..., None] ** (-0.2 / 1.2)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), log_segment)
