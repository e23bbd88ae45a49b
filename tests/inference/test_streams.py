"""Smoothing, and `Detector.stream` on a live source."""

import gc
from itertools import islice, repeat

import cv2
import numpy as np
import psutil
import pytest

from errnet_trt import Detector, Refusal
from errnet_trt.backends.onnxruntime.runner import OnnxRunner
from errnet_trt.inference.smoothing import Smoother
from tests.support.models import make_synthetic_pixels


def create_texture(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).standard_normal((420, 420)), (0, 0), 3)
    return np.dstack([np.clip(128 + 40 * noise / noise.std(), 0, 255).astype(np.uint8)] * 3)


def test_smoothing_removes_flicker_without_lag_and_resets_at_a_cut():
    scene, smoother = create_texture(0), Smoother(8)
    expected = cv2.circle(np.full((420, 420), 0.2, np.float32), (210, 210), 40, 0.8, -1)
    for index in range(12):
        window = np.s_[2 * index : 352 + 2 * index, 5 * index : 352 + 5 * index]
        smoothed = smoother(scene[window].copy(), {"P_3": expected[window] + 0.2 * (-1) ** index})["P_3"]
    assert smoothed.dtype == np.float32 and np.abs(smoothed - expected[window]).mean() < 0.04
    assert ((smoothed > 0.5) != (expected[window] > 0.5)).sum() < 100
    assert smoother(create_texture(1)[:352, :352].copy(), {"P_3": np.zeros((352, 352), np.float32)})["P_3"].max() < 0.1


def test_smoothing_is_independent_of_batch_size(small_graph_path):
    frames = [create_texture(0)[:100, 2 * index : 100 + 2 * index] for index in range(4)]
    with Detector(small_graph_path) as detector:
        unsmoothed, batch_1, batch_3 = (
            list(detector.stream(frames, batch=b, smooth=s)) for b, s in ((1, 1), (1, 4), (3, 4))
        )
        with pytest.raises(Refusal, match="1 frame or more"):
            next(detector.stream(frames, smooth=0))
    assert np.array_equal(unsmoothed[0], batch_1[0]) and np.abs(unsmoothed[3] - batch_1[3]).max() > 0.01
    assert np.allclose(batch_1, batch_3, atol=1e-5)


def test_each_mask_is_yielded_before_the_next_frame_is_read(small_graph_path):
    events = []

    def generate_frames():
        for frame in make_synthetic_pixels(3):
            events.append("frame")
            yield frame

    with Detector(small_graph_path) as detector:
        for _ in detector.stream(generate_frames(), batch=1):
            events.append("mask")
    assert events == ["frame", "mask"] * 3


@pytest.mark.full
def test_memory_is_constant_over_ten_thousand_frames(small_graph_path, monkeypatch):
    monkeypatch.setattr(OnnxRunner, "_run", lambda self, batch, outputs: {"P_3": batch[:, :1] + 0})
    with Detector(small_graph_path) as detector:
        masks, rss_bytes = detector.stream(repeat(np.zeros((48, 64, 3), np.uint8)), batch=1), []
        for count in (500, 9500):
            assert sum(1 for _ in islice(masks, count)) == count
            gc.collect()
            rss_bytes.append(psutil.Process().memory_info().rss)
    assert rss_bytes[1] - rss_bytes[0] < 10e6
