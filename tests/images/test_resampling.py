"""Large JPEGs, which are decoded at a fraction of their size."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from errnet_trt import Refusal
from errnet_trt.datasets.synthetic import generate_synthetic_image
from errnet_trt.images import preprocessing
from errnet_trt.images.preprocessing import load_opaque_pixels, load_upright_pixels, preprocess_image
from tests.support.media import build_icc_profile

SCENE = Image.fromarray(generate_synthetic_image(0)[0])


def encode_scene(size, mode="RGB", orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    SCENE.resize(size).convert(mode).save(file := io.BytesIO(), "JPEG", quality=92, exif=exif, **options)
    return file.getvalue()


def measure_error(data):
    """Return the mean difference in gray levels from a full decode."""
    (actual, canvas), full = preprocess_image(data), load_upright_pixels(data)
    assert canvas.size == full.shape[1::-1] == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size
    return np.abs(actual.astype(int) - preprocess_image(full)[0]).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_partial_blocks_stay_aligned_in_every_orientation(monkeypatch, orientation):
    monkeypatch.setattr(preprocessing, "_MIN_DECODED_SIDE", 352)  # Magnifies the shift that a partial block causes.
    assert 0 < measure_error(encode_scene((1601, 1409), orientation=orientation, subsampling=0)) < 0.6


@pytest.mark.parametrize(("mode", "options"), [("RGB", {}), ("L", {}), ("RGB", {"icc_profile": build_icc_profile()})])
def test_reduced_decode_is_close_to_the_full_one(mode, options):
    assert 0 < measure_error(data := encode_scene((1409, 1500), mode, **options)) < 0.5
    assert np.array_equal(load_opaque_pixels(data), preprocess_image(data)[0])


@pytest.mark.parametrize(("width", "options"), [(1407, {}), (1408, {"mode": "CMYK"}), (1408, {"progressive": True})])
def test_smaller_cmyk_and_progressive_jpegs_are_decoded_in_full(width, options):
    assert measure_error(encode_scene((width, 1500), **options)) == 0


def test_damaged_large_jpeg_is_rejected():
    data = encode_scene((1500, 1500))
    for damaged in (data[: len(data) // 2], data[:20_000] + bytes(4096) + data[24_096:]):
        with pytest.raises(Refusal, match="corrupt or truncated"):
            preprocess_image(damaged)
