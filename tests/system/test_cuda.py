import gc

import pytest

from errnet_trt import Refusal
from errnet_trt.system import cuda
from tests.support.fake_gpu import GPU

list_gpus_uncached = cuda.list_gpus.__wrapped__


def test_gpu_enumeration_and_selection(fake_gpu):
    assert list_gpus_uncached() == ((GPU,), "")
    assert [cuda.select_gpu(device) for device in ("auto", "cuda", "cuda:0", "cpu")] == [GPU, GPU, GPU, None]
    with pytest.raises(Refusal, match="device='cuda:1' is unavailable"):
        cuda.select_gpu("cuda:1")


def test_driver_error_includes_function_and_status(fake_gpu, monkeypatch):
    monkeypatch.setattr(
        fake_gpu, "cuMemAlloc", lambda size: (fake_gpu.real_driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    )
    with GPU.use_context(), pytest.raises(Refusal, match="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"):
        cuda.CudaResources(GPU).allocate_memory(1)


def test_fake_driver_validates_arguments_with_real_bindings(fake_gpu):
    if fake_gpu.has_gpu:
        pytest.skip("the real bindings would execute the call on this machine")
    with GPU.use_context(), pytest.raises(TypeError):
        cuda.call_driver("cuMemsetD32Async", 0, "not a number", 1, 0)


@pytest.mark.parametrize("operation", ["memory", "stream", "device"])
def test_allocation_or_synchronization_fails_capture(fake_gpu, operation):
    with GPU.use_context():
        resources = cuda.CudaResources(GPU)
        stream = resources.create_stream()
        enqueue = {
            "memory": lambda: resources.allocate_memory(1),
            "stream": lambda: cuda.call_driver("cuStreamSynchronize", stream),
            "device": cuda.synchronize_device,
        }[operation]
        with pytest.raises(cuda.CaptureFailed, match="CAPTURE_UNSUPPORTED"):
            resources.capture_graph(stream, enqueue)
        assert resources.capture_graph(stream, lambda: None) and gc.isenabled()


def test_description_includes_driver_version(fake_gpu):
    fake_gpu.device.version = 12040
    assert list_gpus_uncached()[0][0].description == "Fake GPU (cuda:0), compute capability 8.9, CUDA 12.4 driver"
