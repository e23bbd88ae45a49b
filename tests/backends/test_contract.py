"""Contract tests for every runner. A "fake" runner runs our code on host memory, and is not a GPU test."""

import copy
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from errnet_trt import Refusal
from errnet_trt.backends.base import NonFiniteOutput
from errnet_trt.backends.onnxruntime import runner as onnx_runner
from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.contract import OUTPUTS
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.runners import open_checkpoint, open_runner
from errnet_trt.workflows.build import build
from tests.support.models import make_synthetic_pixels

gpu = pytest.mark.gpu
RUNNER_IDS = [
    "pytorch-cpu",
    "onnxruntime-cpu",
    "openvino-cpu",
    "tensorrt-fake",
    "fused-fake",
    *(pytest.param(f"{runtime}-cuda", marks=gpu) for runtime in ("pytorch", "onnxruntime", "tensorrt", "fused")),
]


@pytest.fixture(scope="module")
def inputs():
    return to_model_input(make_synthetic_pixels(5), "float")


@pytest.fixture(scope="module")
def model_cache():
    """Caches the runners and engines that are slow to create."""
    return {}


@pytest.fixture(params=RUNNER_IDS)
def runner(request, small_graph_path, model_cache):
    runtime, target = request.param.split("-")
    if runtime == "tensorrt" and not trt.list_installed_libraries():
        pytest.skip("needs TensorRT")
    if target == "fake":
        request.getfixturevalue("interpreted_gpu" if runtime == "fused" else "fake_gpu")
    device = "cpu" if target == "cpu" else "cuda"
    if runtime == "pytorch":
        if device not in model_cache:
            model_cache[device] = open_checkpoint(None, device)
        model_runner = copy.copy(model_cache[device])
    elif runtime == "openvino":
        model_runner = open_runner(small_graph_path, "openvino")
    elif runtime == "onnxruntime":
        if device == "cuda" and "CUDAExecutionProvider" not in __import__("onnxruntime").get_available_providers():
            pytest.skip("needs onnxruntime-gpu")
        model_runner = open_runner(small_graph_path, device)
    else:
        if request.param not in model_cache:
            model_cache[request.param] = build(batch=3, backend=runtime).engine.resolve()
        model_runner = open_runner(model_cache[request.param], device)
    with model_runner:
        assert model_runner.device == device.replace("cuda", "cuda:0")
        yield model_runner


def test_batched_outputs_match_single_image_outputs(runner, inputs):
    batch_outputs = runner.run(inputs)
    assert tuple(batch_outputs) == OUTPUTS
    for name, single_output in runner.run(inputs[3:4]).items():
        assert (batch_outputs[name].shape, single_output.dtype) == ((5, 1, 352, 352), np.float32)
        np.testing.assert_allclose(batch_outputs[name][3], single_output[0], atol=0.02)
        assert np.abs(batch_outputs[name][0] - single_output[0]).mean() > 0.02


def test_outputs_are_selected_by_name(runner, inputs):
    all_outputs, selected_outputs = runner.run(inputs[:1]), runner.run(inputs[:1], ["P_4", "P_e"])
    assert list(selected_outputs) == ["P_4", "P_e"]
    assert all(np.array_equal(selected_outputs[name], all_outputs[name]) for name in selected_outputs)


def test_results_stay_valid_after_later_runs_and_close(runner, inputs):
    views, copies = [], []
    for index in range(5):
        views.append(runner.run(inputs[index : index + 1])["P_3"][0, 0, 5:])
        copies.append(views[-1].copy())
    runner.close()
    assert all(map(np.array_equal, views, copies))
    with pytest.raises(Refusal, match="closed"):
        runner.run(inputs)


def test_concurrent_runs_match_sequential_runs(runner, inputs):
    def run_image(index):
        return runner.run(inputs[index % 3 : index % 3 + 1])["P_3"]

    expected = [run_image(index) for index in range(3)]
    with ThreadPoolExecutor(4) as pool:
        for index, actual in enumerate(pool.map(run_image, range(9))):
            np.testing.assert_allclose(actual, expected[index % 3], atol=1e-5)


def test_invalid_shape_or_dtype_is_rejected(runner, inputs):
    for invalid_batch in (inputs[0], inputs[:0], inputs.astype(np.float64), make_synthetic_pixels(1)):
        with pytest.raises(Refusal, match=r"takes float32 \[batch, 3, 352, 352\]"):
            runner.run(invalid_batch)


def test_nan_output_raises(runner, inputs, monkeypatch):
    run = runner._run
    monkeypatch.setattr(runner, "_run", lambda *args: {name: maps * np.nan for name, maps in run(*args).items()})
    with pytest.raises(NonFiniteOutput, match="P_e"):
        runner.run(inputs[:1])


def test_profile_returns_layer_times(runner, inputs):
    layers = runner.profile_layers(inputs[:3])
    assert len(layers) > 5 and min(layers.values()) >= 0 < sum(layers.values())


def test_staging_does_not_change_results(runner, inputs):
    expected = runner.run(inputs[:1])["P_3"]
    runner.stage_batch(inputs[1:2])()
    assert np.array_equal(runner.run(inputs[:1])["P_3"], expected)


@pytest.mark.parametrize("model", ["export/errnet.onnx", "w.pth"])
def test_cuda_device_never_falls_back_to_cpu(small_graph_path, no_gpu, model):
    Path("w.pth").touch()
    with pytest.raises(Refusal, match="device='cuda' is unavailable"):
        open_runner(model, "cuda")


def test_onnxruntime_reports_cuda_initialization_failure(small_graph_path, fake_gpu, caplog):
    if fake_gpu.has_gpu:
        pytest.skip("CUDA is available on this machine")
    with pytest.raises(Refusal, match="onnxruntime-gpu"):
        open_runner(small_graph_path, "cuda")
    assert open_runner(small_graph_path, "auto").device == "cpu" and "runs on the CPU" in caplog.text


@pytest.mark.parametrize("failure_mode", ["no cuDNN", "no Resize kernel"])
def test_onnxruntime_reports_missing_cudnn_or_kernel(small_graph_path, fake_gpu, monkeypatch, caplog, failure_mode):
    def create_fake_session(model, options, providers, name):
        if options and failure_mode == "no Resize kernel":
            assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
            raise Refusal("graph nodes are assigned to the default CPU EP")
        run = Mock(side_effect=RuntimeError("libcudnn.so.9: cannot open") if failure_mode == "no cuDNN" else None)
        return Mock(get_providers=lambda: ["CUDAExecutionProvider"], run=run)

    monkeypatch.setattr(onnx_runner, "create_onnx_session", create_fake_session)
    monkeypatch.setattr(onnx_runner.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    if failure_mode == "no cuDNN":
        with pytest.raises(Refusal, match=r"libcudnn.*\[cuda,cudnn\]"):
            open_runner(small_graph_path, "cuda")
    else:
        assert open_runner(small_graph_path, "cuda").device == "cuda:0" and "on the CPU" in caplog.text


def test_onnxruntime_cuda_uses_one_session_per_batch_size(small_graph_path, fake_gpu, monkeypatch, inputs):
    batch_sizes = defaultdict(set)

    def create_session(model, gpu, name, info, size):
        def run(outputs, feeds):
            batch_sizes[size].add(len(feeds["image"]))
            return session.run(outputs, feeds)

        return Mock(run=run)

    session, expected = create_onnx_session(small_graph_path), open_runner(small_graph_path, "cpu").run(inputs)["P_3"]
    monkeypatch.setattr(onnx_runner, "_create_cuda_session", create_session)
    runner = open_runner(small_graph_path, "cuda")
    for count in (1, 2, 3, 5, 18):
        indices = np.arange(count) % len(inputs)
        np.testing.assert_allclose(runner.run(inputs[indices], ["P_3"])["P_3"], expected[indices], atol=1e-5)
    assert batch_sizes == {1: {1}, 4: {4}, 16: {16}}


def test_pytorch_reference_runs_without_tf32(inputs):
    with open_checkpoint(None, "cpu") as runner:
        tf32_flags = []
        runner.network.register_forward_pre_hook(lambda *_: tf32_flags.append(torch.backends.cudnn.allow_tf32))
        runner.run(inputs[:1])
    assert tf32_flags == [False] and torch.backends.cudnn.allow_tf32


FORK_SCRIPT = """
import os, signal, sys, numpy, errnet_trt
detector, photo = errnet_trt.Detector(sys.argv[1], "cpu"), numpy.arange(30_000, dtype="uint8").reshape(100, 100, 3)
expected = detector.predict(photo)
for cleanup in (detector.close, lambda: None):
    if not (child := os.fork()):
        signal.alarm(60)
        assert numpy.allclose([detector.predict(photo), *detector.predict([photo])], expected, atol=1e-4)
        cleanup()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
assert numpy.array_equal(detector.predict(photo), expected)
"""


@pytest.mark.parametrize("model", ["small_graph_path", "narrow_weights"])
def test_forked_child_predicts_and_exits(request, model):
    process = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT, request.getfixturevalue(model)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_gpu_runner_raises_in_forked_child(small_graph_path, fake_gpu, inputs):
    runner = open_runner(build().engine)
    runner._handle_fork()
    with pytest.raises(Refusal, match="does not survive a fork"):
        runner.run(inputs)


def test_openvino_loads_no_telemetry_and_raises_in_forked_child(small_graph_path, inputs):
    runner = open_runner(small_graph_path, "openvino", for_throughput=True)
    assert not [name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")]
    runner._handle_fork()
    with pytest.raises(Refusal, match="does not survive a fork"):
        runner.run(inputs)
