"""A fake CUDA driver and TensorRT runtime, backed by host memory. It tests our logic only, not a GPU.

It enforces what the real ones do: work runs only when its stream is synchronized, a context must be current, copies
must stay within allocations, and allocating or synchronizing invalidates a capture. The arguments of each function's
first call are validated by the real cuda-bindings.
"""

import contextlib
import ctypes
import itertools
import threading
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from errnet_trt.backends.onnxruntime import runner as onnx_runner
from errnet_trt.backends.onnxruntime.session import create_onnx_session
from errnet_trt.backends.tensorrt import builder
from errnet_trt.backends.tensorrt import library as trt
from errnet_trt.contract import INPUT
from errnet_trt.graph.ir import from_proto, serialize_graph
from errnet_trt.graph.portable import quantize_from_fp32
from errnet_trt.system import cuda
from tests.support import interpreter

GPU = cuda.Gpu(0, "Fake GPU", 89, 8, 101376, (13, 0))
_CAPTURE_INVALIDATING_CALLS = ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuModuleLoadData", "cuCtxSynchronize")


def view_host_memory(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype).reshape(shape)


class CudaError(Exception):
    """Converted to the `CUresult` that its message names."""


class Device:
    """The driver's functions, without the status in their return values."""

    def __init__(self):
        self.allocations, self.streams, self.objects, self.capturing = {}, {}, {}, {}
        self.handles, self.thread, self.lock = itertools.count(1000), threading.local(), threading.RLock()
        self.version, self.profile_count, self.capturable, self.invalidated = 13000, 2, True, set()

    def invalidate_captures(self):
        """Invalidate the active captures of all threads, so that they fail when ended. Return whether there were
        any."""
        self.invalidated |= (streams := set(self.capturing))
        return bool(streams)

    def create_handle(self, table, value):
        handle = next(self.handles)
        table[handle] = value
        return handle

    def assert_allocated(self, address, size):
        assert any(start <= address <= start + length - size for start, (_, length) in list(self.allocations.items()))

    def view_allocation_from(self, address):
        ((start, length),) = (
            (start, length) for start, (_, length) in list(self.allocations.items()) if 0 <= address - start < length
        )
        return view_host_memory(address, (start + length - address) // 4 * 4, np.uint8)

    def enqueue(self, stream, work):
        if stream in self.capturing:
            nodes, leaf_nodes = self.capturing[stream]
            nodes.append((work, set(leaf_nodes)))
            self.capturing[stream] = nodes, {len(nodes) - 1}
        else:
            self.streams[stream].append(work)

    def enqueue_copy(self, target, source, size, stream):
        self.assert_allocated(target, size), self.assert_allocated(source, size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyAsync = enqueue_copy

    def cuDeviceGet(self, index):
        return index

    def cuInit(self, flags):
        return []

    def cuDeviceGetCount(self):
        return 1

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetName(self, length, device):
        return b"Fake GPU".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return {"MAJOR": 8, "MINOR": 9, "COUNT": 8, "OPTIN": 101376}[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return 1

    def cuCtxPushCurrent(self, context):
        self.thread.depth = getattr(self.thread, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        self.thread.depth -= 1

    def cuPointerGetAttribute(self, attribute, address):
        return 0

    def cuMemGetInfo(self):
        return [2**34 - sum(length for _, length in self.allocations.values()), 2**34]

    def cuMemAlloc(self, size, flags=0):
        allocation = np.full(size + 256, 0xFF, np.uint8)  # NaN, in any floating-point type.
        address = -(-allocation.ctypes.data // 256) * 256
        self.allocations[address] = allocation, size
        return address

    def cuMemFree(self, address):
        self.allocations.pop(address)[0].fill(0xFF)

    cuMemHostAlloc, cuMemFreeHost = cuMemAlloc, cuMemFree

    def cuStreamCreate(self, flags):
        return self.create_handle(self.streams, [])

    def cuStreamDestroy(self, stream):
        del self.streams[stream]

    def cuStreamSynchronize(self, stream):
        if getattr(self.thread, "is_capturing", False):
            self.invalidate_captures()
            raise CudaError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        with self.lock:
            while self.streams[stream]:
                self.streams[stream].pop(0)()

    def cuCtxSynchronize(self):
        for stream in list(self.streams):
            self.cuStreamSynchronize(stream)

    def cuStreamBeginCapture(self, stream, mode):
        self.capturing[stream], self.thread.is_capturing = ([], set()), True

    def cuStreamEndCapture(self, stream):
        """Order the nodes adversarially: always run the last captured node whose dependencies have run."""
        nodes, leaf_nodes = self.capturing[stream]
        streams = {other_stream for other_stream, capture in self.capturing.items() if capture[0] is nodes}
        invalid_streams, self.invalidated, self.thread.is_capturing = (
            streams & self.invalidated,
            self.invalidated - streams,
            False,
        )
        for other_stream in streams:
            del self.capturing[other_stream]
        if invalid_streams:
            raise CudaError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
        assert set(range(len(nodes))) == leaf_nodes.union(*(dependencies for _, dependencies in nodes)), (
            "a side stream was not joined"
        )
        order = {}
        while len(order) < len(nodes):
            next_index = max(
                index
                for index, (_, dependencies) in enumerate(nodes)
                if index not in order and dependencies <= order.keys()
            )
            order[next_index] = nodes[next_index][0]
        return self.create_handle(self.objects, list(order.values()))

    def cuEventCreate(self, flags):
        return self.create_handle(self.objects, None)

    def cuEventRecord(self, event, stream):
        if stream not in self.capturing:
            self.cuStreamSynchronize(stream)
        self.objects[event] = self.capturing.get(stream, time.perf_counter())

    def cuStreamWaitEvent(self, stream, event, flags):
        if isinstance(self.objects[event], tuple):
            nodes, leaf_nodes = self.objects[event]
            self.capturing[stream] = nodes, leaf_nodes | self.capturing.get(stream, (nodes, set()))[1]

    def cuEventElapsedTime(self, start, end):
        return (self.objects[end] - self.objects[start]) * 1e3

    def cuMemcpyHtoD(self, target, source, size):
        self.assert_allocated(target, size)
        ctypes.memmove(target, source, size)

    def cuMemcpyDtoH(self, target, source, size):
        self.assert_allocated(source, size)
        ctypes.memmove(target, source, size)

    def cuMemsetD32Async(self, target, value, count, stream):
        self.assert_allocated(target, 4 * count)
        self.enqueue(stream, lambda: view_host_memory(target, count, np.uint32).fill(value))

    def cuModuleLoadData(self, image):
        return self.create_handle(self.objects, image)

    def cuModuleGetFunction(self, module, name):
        return module

    def cuFuncSetAttribute(self, function, attribute, value):
        pass

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        assert all(
            attribute.value.programmaticStreamSerializationAllowed == 1 for attribute in config.attrs[: config.numAttrs]
        )
        cubin, grid = self.objects[function], (config.gridDimX, config.gridDimY)
        self.enqueue(int(config.hStream), lambda: interpreter.run_fake_cubin(cubin, grid, arguments[0], self))

    def cuGraphInstantiate(self, graph, flags):
        return self.create_handle(self.objects, self.objects[graph])

    def cuGraphLaunch(self, graph, stream):
        self.streams[stream].extend(self.objects[graph])

    def destroy_object(self, handle):
        del self.objects[handle]

    cuGraphDestroy = cuGraphExecDestroy = cuEventDestroy = cuModuleUnload = destroy_object


class Driver:
    """Implements the interface of `cuda.bindings.driver`."""

    def __init__(self, real_driver, has_gpu):
        self.real_driver, self.has_gpu, self.device, self.calls = real_driver, has_gpu, Device(), Counter()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(self.real_driver, name)

        def call_function(*args):
            if not self.calls[name] and not self.has_gpu:
                with contextlib.suppress(RuntimeError):  # Raised after argument validation: no driver.
                    getattr(self.real_driver, name)(*args)
            self.calls[name] += 1
            if not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtxPush")):
                assert getattr(self.device.thread, "depth", 0), f"{name} needs a current context"
            try:
                if name.startswith(_CAPTURE_INVALIDATING_CALLS) and self.device.invalidate_captures():
                    raise CudaError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
                result = getattr(self.device, name)(*args)
            except CudaError as error:
                return getattr(self.real_driver.CUresult, str(error)), None
            return self.real_driver.CUresult.CUDA_SUCCESS, *(result if isinstance(result, list) else [result])

        return call_function


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses, self._profile = engine, {}, 0
        self._shape = self._scratch = self.profiler = None
        self._has_run = False

    def set_optimization_profile_async(self, profile, stream):
        self._profile = profile
        return profile < self._engine.num_optimization_profiles

    def set_input_shape(self, name, shape):
        self._shape = shape
        return name == INPUT and (self._profile == 0 or shape[0] == 1)

    def set_device_memory(self, memory, size):
        self._engine._device.assert_allocated(memory, size)
        self._scratch = memory

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in self._engine._names

    def execute_async_v3(self, stream):
        engine, shape, addresses = self._engine, self._shape, dict(self._addresses)
        if not shape or not self._scratch or set(addresses) != set(engine._names):
            return False
        device = engine._device
        if not self._has_run:  # A first run loads its kernels.
            self._has_run = True
            device.invalidate_captures()
        if stream in device.capturing and not device.capturable:
            return not device.invalidate_captures()

        def run_inference():
            results = engine._session.run(
                None, {INPUT: view_host_memory(addresses[INPUT], shape, engine._graph.info.input_dtype)}
            )
            for name, values in zip(engine._graph.outputs, results):
                view_host_memory(addresses[name], values.shape, np.float32)[:] = values

        engine._device.enqueue(stream, run_inference)
        if self.profiler:
            for node in engine._graph.find_nodes("Conv"):
                self.profiler.report_layer_time(node.name, 0.01)
        return True


class ICudaEngine:
    device_memory_size_v2 = 4096

    def __init__(self, plan, device):
        self._graph, self._device = from_proto(onnx.load_from_string(plan)), device
        self._session = create_onnx_session(serialize_graph(quantize_from_fp32(self._graph)))
        self._names = [*reversed(self._graph.outputs), INPUT]  # Not the graph's order, so that binding by index fails.

    @property
    def num_optimization_profiles(self):
        return self._device.profile_count

    @property
    def num_io_tensors(self):
        return len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, allocation_strategy):
        self._device.invalidate_captures()
        return IExecutionContext(self)


class IRuntimeCache:
    def deserialize(self, blob):
        return blob == b"kernels"

    def serialize(self):
        return b"kernels"


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        pass

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class GpuArray:
    """A CuPy-like device array whose producer stream has not written `values` yet."""

    def __init__(self, device, values, reported_stream="producer"):
        address, stream = device.cuMemAlloc(values.nbytes), device.cuStreamCreate(0)
        device.enqueue(stream, lambda: np.copyto(view_host_memory(address, values.shape, values.dtype), values))
        self.__cuda_array_interface__ = {"shape": values.shape, "typestr": values.dtype.str, "data": (address, False)}
        if reported_stream:  # CuPy reports the stream that is current when the interface is read.
            self.__cuda_array_interface__["stream"] = (
                stream if reported_stream == "producer" else device.cuStreamCreate(0)
            )


def install_fake_driver(monkeypatch):
    """Install the fake driver and return it. A fake plan is the ONNX graph itself, run by ONNX Runtime."""
    real_driver = pytest.importorskip("cuda.bindings.driver")
    driver = Driver(real_driver, bool(cuda.list_gpus()[0]))
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda plan: ICudaEngine(plan, driver.device))
    if trt.list_installed_libraries():
        monkeypatch.setattr(trt.get_library().api, "Runtime", lambda logger: runtime)
    driver.real_build = builder._build_serialized_network

    def fake_build(trt, graph, info, batch, gpu, settings, monitor):
        driver.device.profile_count = 2 if batch > 1 and settings.batch_one_profile else 1
        return graph

    monkeypatch.setattr(builder, "_build_serialized_network", fake_build)
    monkeypatch.setattr(cuda, "get_driver", lambda: driver)
    monkeypatch.setattr(
        cuda, "list_gpus", lambda: ((replace(GPU, driver=divmod(driver.device.version // 10, 100)),), "")
    )
    if not driver.has_gpu:  # ONNX Runtime would fall back to the CPU, but some versions crash if CUDA is requested.
        monkeypatch.setattr(onnx_runner, "_get_providers", lambda gpu: ["CPUExecutionProvider"])
        monkeypatch.setattr(onnx_runner.ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(cuda, "_get_primary_context", lambda index: 1)
    return driver
