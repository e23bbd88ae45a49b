"""The CUDA driver, on each device's primary context, which PyTorch, CuPy and `pycuda.autoprimaryctx` share."""

import ctypes
import gc
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..contract import CPU_DEVICES
from ..errors import Refusal, Unavailable

CAPTURE_LOCK = threading.RLock()
"""Held during graph capture, and during any operation that can invalidate another thread's capture: allocating,
freeing, loading code, creating an execution context, a first run, and synchronizing the device."""
FORK_REMEDY = "CUDA does not survive a fork. Use the GPU only in the child process, or start that process with spawn."


class CaptureFailed(Refusal):
    """The work runs when enqueued directly, but cannot be captured as a CUDA graph."""


@cache
def get_driver() -> Any:
    from cuda.bindings import driver

    return driver


def _get_remedy(status_name: str) -> str:
    # GPU enumeration calls `cuInit` first, so the driver is uninitialized only in a forked child.
    if status_name == "CUDA_ERROR_NOT_INITIALIZED":
        return FORK_REMEDY
    return "Check the GPU's state and its other processes: nvidia-smi"


def call_driver(function: str, *args: Any) -> Any:
    """Call the driver's `function` and return its result. Raise `Refusal` with the status name if it fails."""
    status, *values = getattr(get_driver(), function)(*args)
    if status:
        raise Refusal(f"CUDA's {function} failed with {status.name}. {_get_remedy(status.name)}")
    return values[0] if len(values) == 1 else values


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: int
    """Major × 10 + minor."""
    multiprocessors: int
    shared_memory: int
    """The maximum per thread block, in bytes."""
    driver: tuple[int, int]
    """The newest CUDA version that the driver supports."""

    def __str__(self) -> str:
        return f"{self.name} (cuda:{self.index})"

    @property
    def description(self) -> str:
        return f"{self}, compute capability {self.capability / 10}, CUDA {self.driver[0]}.{self.driver[1]} driver"

    @contextmanager
    def use_context(self) -> Iterator[None]:
        """Push this device's context on the calling thread, and restore the previous one on exit."""
        call_driver("cuCtxPushCurrent", _get_primary_context(self.index))
        try:
            yield
        finally:
            call_driver("cuCtxPopCurrent")

    def get_used_memory_bytes(self) -> int:
        with self.use_context():
            free, total = call_driver("cuMemGetInfo")
        return total - free


@cache
def _get_primary_context(index: int) -> Any:
    return call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", index))


def _query_gpu(index: int) -> Gpu:
    device = call_driver("cuDeviceGet", index)

    def get_attribute(name: str) -> int:
        return call_driver(
            "cuDeviceGetAttribute", getattr(get_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
        )

    version = call_driver("cuDriverGetVersion")
    return Gpu(
        index,
        call_driver("cuDeviceGetName", 128, device).split(b"\0")[0].decode(),
        get_attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + get_attribute("COMPUTE_CAPABILITY_MINOR"),
        get_attribute("MULTIPROCESSOR_COUNT"),
        get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        (version // 1000, version % 1000 // 10),
    )


@cache
def list_gpus() -> tuple[tuple[Gpu, ...], str]:
    """Return the visible GPUs and, if there are none, the reason."""
    try:
        (status,) = get_driver().cuInit(0)
    except ImportError:
        return (), "cuda-bindings is not installed"
    except RuntimeError:
        return (), "no NVIDIA driver is installed"
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":  # Another library used CUDA in the parent process.
        return (), "CUDA was initialized before this process was forked (start it with spawn)"
    if status:
        return (), f"the NVIDIA driver returned {status.name}"
    return tuple(map(_query_gpu, range(call_driver("cuDeviceGetCount")))), ""


def parse_device_index(device: str) -> int:
    if not (match := re.fullmatch(r"auto|cpu|openvino|cuda(?::(\d+))?", device)):
        raise Refusal(f"device must be auto, cpu, openvino, cuda or cuda:N, got {device!r}.")
    return int(match[1] or 0)


def select_gpu(device: str) -> Gpu | None:
    """Return the GPU that `device` selects, or None for the CPU. "cuda" never falls back to the CPU."""
    index = parse_device_index(device)
    if device in CPU_DEVICES:
        return None
    gpus, reason = list_gpus()
    if index < len(gpus):
        return gpus[index]
    if device == "auto":
        return None
    raise Unavailable(
        f"device={device!r} is unavailable: {reason or f'this machine has {len(gpus)} GPU(s)'}. Use --device auto."
    )


def require_gpu(device: str, purpose: str) -> Gpu:
    if gpu := select_gpu(device):
        return gpu
    cause = f"--device is {device}" if device in CPU_DEVICES else list_gpus()[1]
    raise Unavailable(f"{purpose} needs an NVIDIA GPU, and {cause}.")


class CudaResources:
    """Owns device resources and frees them in reverse order on `close` or collection. Needs a current context."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._resources: list[tuple[str, Any]] = []
        self.close = weakref.finalize(
            self, _free_resources, get_driver(), _get_primary_context(gpu.index), self._resources, os.getpid()
        )
        self.close.atexit = False

    def register_handle(self, destructor_name: str, handle: Any) -> Any:
        self._resources.append((destructor_name, handle))
        return handle

    def allocate_memory(self, size: int) -> int:
        with CAPTURE_LOCK:
            return int(self.register_handle("cuMemFree", call_driver("cuMemAlloc", max(size, 1))))

    def create_stream(self) -> int:
        return int(
            self.register_handle(
                "cuStreamDestroy", call_driver("cuStreamCreate", get_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            )
        )

    def create_event(self, timed: bool = False) -> Any:
        flags = get_driver().CUevent_flags
        flag = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        return self.register_handle("cuEventDestroy", call_driver("cuEventCreate", flag))

    def capture_graph(self, stream: int, enqueue: Callable[[], None]) -> Any:
        """Capture the work that `enqueue` puts on `stream`, for replay. It must not allocate or load code."""
        with CAPTURE_LOCK:
            try:
                graph = self.register_handle("cuGraphDestroy", _capture_graph(stream, enqueue))
                return self.register_handle("cuGraphExecDestroy", call_driver("cuGraphInstantiate", graph, 0))
            except Refusal as error:
                raise CaptureFailed(str(error)) from None


def _capture_graph(stream: int, enqueue: Callable[[], None]) -> Any:
    was_gc_enabled = gc.isenabled()
    call_driver("cuStreamBeginCapture", stream, get_driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    gc.disable()  # A collection could free device memory, which a capture forbids.
    try:
        enqueue()
    except BaseException:
        status, graph = get_driver().cuStreamEndCapture(stream)
        if not status:
            get_driver().cuGraphDestroy(graph)
        raise
    else:
        return call_driver("cuStreamEndCapture", stream)
    finally:
        if was_gc_enabled:
            gc.enable()


def _free_resources(api: Any, context: Any, resources: list[tuple[str, Any]], owner_pid: int) -> None:
    """Free `resources`, ignoring each status: after a fault, which has already been reported, every call fails."""
    if os.getpid() != owner_pid:  # A forked child must not free its parent's resources.
        return
    with CAPTURE_LOCK:
        api.cuCtxPushCurrent(context)
        for destructor_name, handle in reversed(resources):
            getattr(api, destructor_name)(handle)
        api.cuCtxPopCurrent()


def allocate_pinned_memory(gpu: Gpu, size: int) -> Any:
    """Allocate `size` bytes of page-locked host memory, which is freed when the buffer is garbage-collected."""
    owner = CudaResources(gpu)
    with CAPTURE_LOCK:
        address = owner.register_handle("cuMemFreeHost", call_driver("cuMemHostAlloc", size, 0))
    buffer = (ctypes.c_char * size).from_address(int(address))
    buffer.owner = owner  # type: ignore[attr-defined]
    return buffer


def get_cuda_array_interface(value: Any) -> dict[str, Any] | None:
    """Return the description of a GPU array, or None for any other `value`."""
    if getattr(value, "requires_grad", False):  # PyTorch exports only detached tensors, which share their memory.
        value = value.detach()
    return getattr(value, "__cuda_array_interface__", None)


def synchronize_device() -> None:
    with CAPTURE_LOCK:
        call_driver("cuCtxSynchronize")
