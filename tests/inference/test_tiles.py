"""`predict --tile`."""

import logging
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from errnet_trt import Detector, Refusal
from errnet_trt.inference.options import PredictOptions
from errnet_trt.inference.throughput import predict_tiled
from errnet_trt.inference.tiles import OVERLAP, compute_spans
from errnet_trt.workflows.predict import predict
from tests.support.media import write_image
from tests.support.models import make_synthetic_pixels, read_image_array, run_cli
from tests.video.test_clips import decode_frames, write_clip


def create_mock_runner(compute_mask, batch_sizes=None):
    """Return a runner that applies `compute_mask` to the red channel, scaled to [0, 1]."""

    def run_model(batch, outputs):
        (batch_sizes if batch_sizes is not None else []).append(len(batch))
        return {"P_3": compute_mask(batch[:, None, :, :, 0] / np.float32(255))}

    return SimpleNamespace(run=run_model, info=SimpleNamespace(input="uint8"), gpu=None, concurrency=1)


def predict_tiled_mask(runner, photo, tile, batch=None):
    return predict_tiled(runner, photo, PredictOptions(raw_outputs=("P_3",), tile=tile, batch=batch)).upscale_output(
        "P_3"
    )


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 20_000), st.integers(128, 3000))
def test_tiles_cover_the_image_and_weights_sum_to_one(length, tile):
    spans = compute_spans(length, tile)
    assert (spans[0].photo.start, spans[-1].photo.stop) == (0, length)
    weight_sums = np.zeros(spans[-1].map.stop)
    for span, next_span in zip(spans, [*spans[1:], None]):
        weight_sums[span.map] += span.weights
        assert span.photo.stop - span.photo.start == pytest.approx(min(tile, length), rel=0.01)
        assert not next_span or span.photo.stop - next_span.photo.start >= (OVERLAP - 0.02) * tile
    np.testing.assert_allclose(weight_sums, 1, atol=1e-6)


@pytest.mark.parametrize(("size", "tile"), [((1500, 1100), 500), ((1300, 90), 400), ((500, 400), 200)])
def test_each_tile_is_blended_at_its_crop_position(size, tile):
    rows, columns = np.ogrid[: size[1], : size[0]]
    waves, batch_sizes = 0.5 + np.sin(columns / 40) * np.cos(rows / 55) / 2, []
    mask = predict_tiled_mask(
        create_mock_runner(lambda red: red, batch_sizes), np.rint(waves * 255).astype(np.uint8), tile, batch=4
    )
    assert np.abs(mask - waves).max() < 0.012 and max(batch_sizes) == 4


def test_tiles_with_different_values_blend_without_a_seam():
    tile_values = iter([0, 1] * 20)
    mask = predict_tiled_mask(
        create_mock_runner(lambda red: np.full_like(red, next(tile_values))), np.zeros((1000, 1000), np.uint8), 400
    )
    assert np.ptp(mask) > 0.99 and max(np.abs(np.diff(mask, axis=axis)).max() for axis in (0, 1)) < 0.02


def test_memory_does_not_grow_with_the_number_of_tiles(monkeypatch):
    monkeypatch.setattr("errnet_trt.system.parallel.get_core_count", lambda: 2)
    photo, batch_sizes = np.zeros((1300, 1300), np.uint8), []
    tracemalloc.start()
    predict_tiled(
        create_mock_runner(lambda red: red, batch_sizes), photo, PredictOptions(raw_outputs=("P_3",), tile=128)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(batch_sizes) * 352 * 352 * 4 / 3


def test_cli_and_detector_return_the_same_tiled_mask(small_graph_path):
    write_image("a.png", size=(420, 200))
    run_cli("predict a.png --out out")
    assert "1 written" in run_cli("predict a.png --out out --tile 160 --resume").stdout
    with Detector() as detector:
        mask = detector.predict("a.png", tile=160)
        assert np.array_equal(read_image_array("out/a.png"), np.rint(mask * 255))
        assert np.abs(mask - detector.predict("a.png")).max() > 0.1
        for actual in (*detector.predict(["a.png"], tile=160), *detector.stream(["a.png"], batch=1, tile=160)):
            assert np.array_equal(actual, mask)
        assert (
            sum(detection.area for detection in detector.objects("a.png", 0.2, 0, tile=160).objects)
            == (mask > 0.2).sum()
        )
        assert np.array_equal(detector.predict("a.png", tile=420), detector.predict("a.png"))
        for tile in (0, 127, 200.5):
            with pytest.raises(Refusal, match="128 or more"):
                detector.predict(["a.png"], tile=tile)


def test_tiled_mask_is_zero_at_transparent_pixels(small_graph_path):
    pixels = np.dstack([make_synthetic_pixels(1)[0], np.tile(np.repeat(np.uint8([255, 0]), 176), (352, 1))])
    mask = Detector().predict(pixels, tile=256)
    assert mask[:, :176].all() and not mask[:, 176:].any()


def test_clip_is_tiled_and_missing_photo_is_reported(small_graph_path):
    write_clip("a.mp4", [0, 40], size=(256, 64))
    result = predict(["a.mp4", "missing.jpg"], "out", tile=128)
    assert result.written == 1 and "missing.jpg" in result.failed[0]
    expected = Detector().predict(decode_frames("a.mp4")[0][1], tile=128)
    assert np.abs(decode_frames("out/a.mp4")[0][1][:, :, 0] - expected * 255).mean() < 4


def test_large_photo_warning_is_logged_once(small_graph_path, caplog):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (3000, 20)).save(name)
    assert run_cli("predict a.png b.png --objects -").stderr.count("--tile 900") == 1
    assert "small objects" not in run_cli("predict a.png --objects - --tile 1500").stderr
    with caplog.at_level(logging.WARNING):
        Detector().predict(["a.png", "b.png"])
    assert caplog.text.count("tile=900") == 1
