"""Tests of the comparison with the OpenCV script."""

import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from bench import files
from bench.gil import measure_gil_usage
from bench.replay import ReplayRunner
from errnet_trt.runners import open_runner
from errnet_trt.workflows.predict import predict
from tests.support.media import write_image
from tests.support.models import make_synthetic_pixels, read_image_array

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="bench.files needs Linux")]


def run_benchmark(model, options):
    for seed in range(2):
        write_image(f"photos/{seed}.jpg", seed, size=(500, 400))
    command = [sys.executable, "-m", "bench.files", model, "photos", "--json", "results.json", *options.split()]
    subprocess.run(command, check=True)
    return json.loads(Path("results.json").read_text())


def test_every_row_runs(small_graph_path):
    results = run_benchmark(small_graph_path, "--large-count 1 --frames 2 --repeats 1 --gil-samples 20")
    assert [row["name"] for row in results["rows"] + results["gil"]] == list(files._ROW_NAMES)
    targets = [row["target"] for row in results["rows"] if row["target"]]
    assert targets == [2, 3, 4, 0.9, 1.3, 1.6, 1.7]
    assert all(row["is_met"] == (row["script_ms"] / row["ours_ms"] >= row["target"]) for row in results["rows"][:7])


def test_flips_mode_compares_each_photo(small_graph_path):
    (result,) = run_benchmark(small_graph_path, "--flips --only cod10k")["flips"]
    assert list(result["photos"]) == ["0.jpg", "1.jpg"] and result["max"] < 0.002


def test_inverted_mask_is_counted_as_flipped(small_graph_path):
    write_image("a.jpg")
    runner = ReplayRunner(open_runner(small_graph_path, "cpu"))

    def write_inverted_mask(paths, output_directory):
        predict(paths, output_directory, model=small_graph_path, device="cpu")
        Image.fromarray(255 - read_image_array(output_directory / "a.png")).save(output_directory / "a.png")

    result = files._measure_flips(runner, write_inverted_mask, "inverted", [Path("a.jpg")])
    assert result["mean"] > 0.99 and not result["is_met"]


def test_model_runs_once_per_input(small_graph_path):
    source, pixels = open_runner(small_graph_path, "cpu"), make_synthetic_pixels(2)
    expected, runner = source.run_pixels(pixels)["P_3"], ReplayRunner(source)
    with patch.object(source, "run", wraps=source.run) as run_model:
        runner.run_pixels(pixels)
        np.testing.assert_allclose(runner.run_pixels(pixels[::-1])["P_3"], expected[::-1], atol=1e-5)
    assert run_model.call_count == 2


@pytest.mark.parametrize("holds_gil", [True, False])
def test_gil_sampler_attributes_worker_thread(holds_gil):
    data = bytes(1 << 25)
    function = (lambda: sum(range(1_000_000))) if holds_gil else (lambda: hashlib.sha256(data))
    with ThreadPoolExecutor(1) as pool:
        usage = measure_gil_usage(lambda: pool.submit(function).result(), 1, 100)
    assert usage.held_ms / usage.cpu_ms == pytest.approx(float(holds_gil), abs=0.2)
