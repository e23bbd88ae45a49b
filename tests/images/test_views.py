"""The fast views of a map, against the plain way to compute each."""

import io

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from errnet_trt.images.objects import find_objects
from errnet_trt.images.png import encode_png
from errnet_trt.images.preprocessing import Canvas, resize_map
from errnet_trt.images.rendering import render_overlay

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def generate_map(seed, side=24):
    """Noise: many components, with holes, islands and overlapping boxes."""
    return np.random.default_rng(seed).random((side, side), np.float32)


@seeded
@given(st.integers(0, 999), st.tuples(st.integers(1, 150), st.integers(1, 150)), st.sampled_from([0.3, 0.6, 0.9]))
def test_objects_match_the_components_of_the_upscaled_map(seed, size, threshold):
    upscaled = resize_map(values := generate_map(seed), size)
    _, labels, stats, _ = cv2.connectedComponentsWithStats((upscaled > threshold).view(np.uint8))
    objects = find_objects(values, threshold, 0, size).objects
    assert sorted((obj.box, obj.area) for obj in objects) == sorted(
        ((x, y, x + width, y + height), area) for x, y, width, height, area in stats[1:].tolist()
    )
    for obj in objects:
        window = np.s_[obj.box[1] : obj.box[3], obj.box[0] : obj.box[2]]
        assert np.array_equal(obj.mask, labels[window] == labels[window][obj.mask][0])
        assert obj.score == pytest.approx(upscaled[window][obj.mask].mean(), abs=1e-4)


@seeded
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([(), (3,), (4,)]))
def test_png_round_trip(height, width, channels):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, *channels), np.uint8)[::-1]
    data = encode_png(pixels, {"format": 2})
    Image.open(io.BytesIO(data)).verify()
    assert np.array_equal(image := Image.open(io.BytesIO(data)), pixels) and image.text == {
        "errnet-trt": '{"format": 2}'
    }


@pytest.mark.parametrize(("size", "tolerance"), [((1024, 700), 0.501), ((2400, 1800), 1.5)])
def test_gray_levels_match_the_float_upscale(size, tolerance):
    values = generate_map(0, 352)
    assert np.abs(Canvas(size).fit_gray_levels(values) - 255 * resize_map(values, size)).max() < tolerance


def test_overlay_blends_every_strip():
    rng = np.random.default_rng(0)
    pixels, levels = rng.integers(0, 256, (75, 9, 3), np.uint8), rng.integers(0, 256, (75, 9), np.uint8)
    weights = 0.45 / 255 * levels[:, :, None]
    expected = pixels * (1 - weights) + np.array([255, 0, 200]) * weights
    assert np.abs(render_overlay(pixels, levels, threshold=1) - expected).max() <= 1
