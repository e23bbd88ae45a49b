"""Loads cubins and launches them through the CUDA driver, for both the runner and the tuner."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...system import cuda
from ...system.cuda import CudaResources, Gpu, call_driver
from .engine import Binary, Call, compute_grid_size


class Launcher(CudaResources):
    """Must be used inside `gpu.current()`."""

    def __init__(self, gpu: Gpu, binaries: Mapping[str, Binary]) -> None:
        super().__init__(gpu)
        self._binaries, self._functions = binaries, {}
        attribute = cuda.get_driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for key, binary in binaries.items():
            module = self.register_handle("cuModuleUnload", call_driver("cuModuleLoadData", binary.cubin))
            self._functions[key] = call_driver("cuModuleGetFunction", module, binary.function.encode())
            call_driver("cuFuncSetAttribute", self._functions[key], attribute, binary.shared_memory)

    def launch_kernel(self, kernel_call: Call, addresses: Mapping[str, int], image_count: int, stream: int) -> None:
        api, binary = cuda.get_driver(), self._binaries[kernel_call.kernel]
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *compute_grid_size(kernel_call.grid, image_count), 1
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
        config.sharedMemBytes, config.hStream = binary.shared_memory, api.CUstream(stream)
        if kernel_call.dependent:
            attribute = api.CUlaunchAttribute()
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        pointers = [addresses[base] + offset for base, offset in kernel_call.pointers]
        null_count = binary.parameters - len(pointers) - 1
        values = (*pointers, image_count, *[0] * null_count)
        types = (*[ctypes.c_void_p] * len(pointers), ctypes.c_int, *[ctypes.c_void_p] * null_count)
        call_driver("cuLaunchKernelEx", config, self._functions[kernel_call.kernel], (values, types), 0)

    def create_enqueuer(
        self,
        calls: Sequence[Call],
        addresses: Mapping[str, int],
        image_count: int,
        resources: CudaResources,
        main_stream: int,
    ) -> Callable[[], None]:
        """Return a function that enqueues `calls`. Side streams fork from and join `main_stream`, as capture needs."""
        side_streams = {
            index: resources.create_stream() for index in sorted({kernel_call.stream for kernel_call in calls} - {0})
        }
        streams = {0: main_stream, **side_streams}
        events: dict[int, Any] = {
            index: resources.create_event() for kernel_call in calls for index in kernel_call.waits
        }
        fork, joins = resources.create_event(), {stream: resources.create_event() for stream in side_streams.values()}

        def enqueue_calls() -> None:
            call_driver("cuEventRecord", fork, main_stream)
            for stream in joins:
                call_driver("cuStreamWaitEvent", stream, fork, 0)
            for index, kernel_call in enumerate(calls):
                for awaited in kernel_call.waits:
                    call_driver("cuStreamWaitEvent", streams[kernel_call.stream], events[awaited], 0)
                self.launch_kernel(kernel_call, addresses, image_count, streams[kernel_call.stream])
                if index in events:
                    call_driver("cuEventRecord", events[index], streams[kernel_call.stream])
            for stream, join in joins.items():
                call_driver("cuEventRecord", join, stream)
                call_driver("cuStreamWaitEvent", main_stream, join, 0)

        return enqueue_calls
