"""Tests of the CUDA graph runner. They use a fake GPU unless marked `gpu`."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from errnet_trt import Detector, Refusal
from errnet_trt.images.preprocessing import to_model_input
from errnet_trt.runners import open_runner
from errnet_trt.workflows.build import build
from tests.support import fake_gpu as fakes
from tests.support.models import make_synthetic_pixels


@pytest.fixture(scope="module")
def inputs():
    return to_model_input(make_synthetic_pixels(3), "float")


@pytest.fixture
def engine_path(small_graph_path, fake_gpu):
    return build(batch=2).engine


def test_steady_state_run_only_copies_and_replays(engine_path, fake_gpu, inputs):
    runner = open_runner(engine_path)
    results = [runner.run(inputs[:2], ["P_3"]) for _ in range(3)]
    initial_calls = fake_gpu.calls.copy()
    results += [runner.run(inputs[:2], ["P_3"]) for _ in range(4)]
    expected_calls = (
        "cuCtxPushCurrent cuMemcpyHtoDAsync cuGraphLaunch cuMemcpyDtoHAsync cuStreamSynchronize cuCtxPopCurrent"
    )
    assert fake_gpu.calls - initial_calls == dict.fromkeys(expected_calls.split(), 4)


def test_close_frees_all_device_resources(engine_path, fake_gpu, inputs):
    with open_runner(engine_path) as runner:
        runner.run(inputs)
    gc.collect()
    device = fake_gpu.device
    assert not (device.allocations or device.streams or device.objects or device.thread.depth)


@pytest.mark.parametrize("reported_stream", ["producer", "another", None])
def test_gpu_array_is_synchronized_and_not_uploaded(engine_path, fake_gpu, inputs, reported_stream):
    expected = open_runner(engine_path).run(inputs)["P_3"][:, 0]
    upload_count = fake_gpu.calls["cuMemcpyHtoDAsync"]
    actual = Detector(engine_path).predict(fakes.GpuArray(fake_gpu.device, inputs, reported_stream))
    assert np.array_equal(actual, expected) and fake_gpu.calls["cuMemcpyHtoDAsync"] == upload_count


def test_unsupported_gpu_arrays_are_rejected(engine_path, fake_gpu, inputs, small_graph_path):
    array = fakes.GpuArray(fake_gpu.device, inputs)
    with pytest.raises(Refusal, match="need an engine"):
        Detector(small_graph_path, "cpu").predict(array)
    fake_gpu.device.cuPointerGetAttribute = lambda *_: 1
    with pytest.raises(Refusal, match="is on cuda:1"):
        Detector(engine_path).predict(array)
    array.__cuda_array_interface__["strides"] = (352 * 352 * 12, 4, 352 * 12, 12)
    with pytest.raises(Refusal, match="contiguous"):
        Detector(engine_path).predict(array)


def test_failed_enqueue_raises(engine_path, inputs, monkeypatch):
    monkeypatch.setattr(fakes.IExecutionContext, "execute_async_v3", lambda *_: False)
    with pytest.raises(Refusal, match="could not run"):
        open_runner(engine_path).run(inputs)


def test_uncapturable_engine_is_enqueued_directly(engine_path, fake_gpu, inputs, caplog):
    expected = open_runner(engine_path).run(inputs)
    fake_gpu.device.capturable, replay_count = False, fake_gpu.calls["cuGraphLaunch"]
    with open_runner(engine_path) as runner:
        for _ in range(2):
            assert all(np.array_equal(actual, expected[name]) for name, actual in runner.run(inputs).items())
    assert fake_gpu.calls["cuGraphLaunch"] == replay_count and "without CUDA graphs" in runner.runtime
    assert caplog.text.count("cannot be captured") == 1 and not fake_gpu.device.capturing


def test_batch_sizes_one_and_max_are_captured_when_the_model_opens(engine_path, fake_gpu, inputs):
    with open_runner(engine_path) as runner, ThreadPoolExecutor(2) as pool:
        capture_count = fake_gpu.calls["cuStreamBeginCapture"]
        list(pool.map(runner.run, [inputs[:1], inputs[:2]] * 3))
    assert fake_gpu.calls["cuStreamBeginCapture"] == capture_count


def test_failed_capture_is_retried_with_backoff(engine_path, fake_gpu, inputs):
    fake_gpu.device.capturable = False
    with open_runner(engine_path) as runner:
        capture_count = fake_gpu.calls["cuStreamBeginCapture"]
        expected, *_ = (runner.run(inputs[:1])["P_3"].copy() for _ in range(8))
        assert fake_gpu.calls["cuStreamBeginCapture"] - capture_count == 3  # After 1, 2 and 4 launches.
        fake_gpu.device.capturable, replay_count = True, fake_gpu.calls["cuGraphLaunch"]
        assert np.array_equal(runner.run(inputs[:1])["P_3"], expected)
    assert fake_gpu.calls["cuGraphLaunch"] == replay_count + 1


def test_gpu_tensor_that_requires_grad_is_detached(engine_path, fake_gpu, inputs):
    class Tensor:
        requires_grad = True

        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad.")

        def detach(self):
            return fakes.GpuArray(fake_gpu.device, inputs)

    assert np.array_equal(Detector(engine_path).predict(Tensor()), open_runner(engine_path).run(inputs)["P_3"][:, 0])


def test_opening_engine_in_forked_child_raises_fork_error(engine_path, fake_gpu, monkeypatch):
    monkeypatch.setattr(
        fake_gpu, "cuCtxPushCurrent", lambda _: (fake_gpu.real_driver.CUresult.CUDA_ERROR_NOT_INITIALIZED,)
    )
    with pytest.raises(Refusal, match=r"does not survive a fork.*spawn"):
        open_runner(engine_path)


def test_concurrent_run_does_not_invalidate_capture(small_graph_path, fake_gpu, inputs, monkeypatch):
    engine_path = build(batch=3).engine  # Batch size 2 is captured on first use.
    capture_started, begin_capture = threading.Event(), fake_gpu.device.cuStreamBeginCapture

    def begin_capture_with_delay(*args):
        begin_capture(*args)
        capture_started.set()
        time.sleep(0.2)

    monkeypatch.setattr(fake_gpu.device, "cuStreamBeginCapture", begin_capture_with_delay)
    with open_runner(engine_path) as runner, ThreadPoolExecutor(1) as pool:
        capture_started.clear()
        future = pool.submit(runner.run, inputs[:2])
        assert capture_started.wait(30)
        result = runner.run(inputs[:2])
        assert np.array_equal(future.result()["P_3"], result["P_3"]) and "without" not in runner.runtime
    assert fake_gpu.calls["cuStreamCreate"] >= 2


@pytest.mark.parametrize("batch", [1, 2])
def test_optimization_profile_count_depends_on_batch_size(small_graph_path, fake_gpu, inputs, batch):
    with open_runner(build(batch=batch).engine) as runner:
        assert runner.run(inputs)["P_3"].shape[0] == 3 and fake_gpu.device.profile_count == batch


def test_failed_profile_selection_raises(engine_path, inputs, monkeypatch):
    monkeypatch.setattr(fakes.IExecutionContext, "set_optimization_profile_async", lambda *_: False)
    with pytest.raises(Refusal, match="could not select the batch-1 profile"):
        open_runner(engine_path).run(inputs[:1])


@pytest.mark.parametrize(
    ("imports", "classes"),
    [
        ("tensorrt_rtx as real", "ICudaEngine IExecutionContext IRuntimeConfig IRuntimeCache"),
        ("tensorrt_lean_libs, tensorrt_lean_bindings as real", "ICudaEngine IExecutionContext"),
    ],
)
def test_fake_api_is_subset_of_real_api(imports, classes):
    """Uses a subprocess, since two TensorRT libraries cannot be loaded in one process."""
    script = f"import {imports}; print(*(f'{{c}}.{{n}}' for c in {classes.split()} for n in dir(getattr(real, c))))"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if "ModuleNotFoundError" in process.stderr:
        pytest.skip(f"needs {imports}")
    fake_members = {
        f"{name}.{member}" for name in classes.split() for member in vars(getattr(fakes, name)) if member[0] != "_"
    }
    assert fake_members <= set(process.stdout.split())


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "pycuda.gpuarray"])
def test_predict_accepts_real_gpu_arrays(small_graph_path, inputs, library):
    module = pytest.importorskip(library)
    if library == "pycuda.gpuarray":
        __import__("pycuda.autoprimaryctx")
    to_gpu = {"torch": lambda x: module.tensor(x, requires_grad=True).cuda(), "cupy": lambda x: module.asarray(x)}.get(
        library
    ) or module.to_gpu
    engine_path = build(batch=2, backend="fused").engine
    with Detector(engine_path) as detector, open_runner(engine_path) as runner:
        assert np.array_equal(detector.predict(to_gpu(inputs)), runner.run(inputs)["P_3"][:, 0])
