"""Runs a TensorRT plan."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...artifacts.info import ModelInfo
from ...contract import INPUT
from ...errors import Refusal
from ...system.cache import get_cache_dir, read_cache, write_cache
from ...system.cuda import CAPTURE_LOCK, Gpu, call_driver
from ...system.files import hash_values
from ...system.progress import log
from ..base import PROFILE_RUN_COUNT, compute_median_layer_times
from ..cuda_graph import CudaGraphRunner, StreamSlot
from .library import Library


class TensorRTRunner(CudaGraphRunner):
    def __init__(
        self, name: str, plan: bytes, info: ModelInfo, batch: int, trt: Library, gpu: Gpu, remedy: str = ""
    ) -> None:
        super().__init__(name, info, str(trt), gpu, batch)
        trt.check_gpu_support(gpu)
        self._trt = trt
        with CAPTURE_LOCK, gpu.use_context():
            self._runtime = trt.create_object("Runtime")
            self._engine = trt.check_result(self._runtime.deserialize_cuda_engine(plan), f"load {name}", remedy)
            names = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
            if names != {INPUT, *info.outputs}:
                raise Refusal(
                    f"{name} has the tensors {sorted(names)}, expected {sorted([INPUT, *info.outputs])} from its "
                    f"record. {remedy}"
                )
            self._allocation = trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
            self._config = self._create_rtx_config() if trt.is_rtx else None
        self._capture_common_batch_sizes()

    def _create_rtx_config(self) -> Any:
        """`tensorrt_rtx` compiles kernels at run time, so cache them, and specialize them eagerly, before a capture."""
        trt = self._trt
        config = trt.check_result(self._engine.create_runtime_config(), "configure its runtime")
        config.set_execution_context_allocation_strategy(self._allocation)
        config.dynamic_shapes_kernel_specialization_strategy = trt.api.DynamicShapesKernelSpecializationStrategy.EAGER
        self._cache = trt.check_result(config.create_runtime_cache(), "create a runtime cache")
        self._cache_path = (
            get_cache_dir() / "runtime" / hash_values(str(trt), self.gpu.name, self.gpu.driver, self.info)
        )
        self._cache_data = read_cache(self._cache_path)
        if self._cache_data and not self._cache.deserialize(self._cache_data):
            log.warning("%s rejected its runtime cache (%s) and will recompile.", trt, trt.pop_first_error())
        trt.check_result(config.set_runtime_cache(self._cache), "use its runtime cache")
        return config

    def _create_context(self, slot: StreamSlot, batch_size: int) -> Any:
        """Each CUDA graph needs its own context, since it fixes the shapes. Those of `slot` share scratch memory."""
        trt, engine = self._trt, self._engine
        context = trt.check_result(
            engine.create_execution_context(self._config or self._allocation), "create a context"
        )
        if batch_size == 1 and engine.num_optimization_profiles > 1:
            trt.check_result(
                context.set_optimization_profile_async(1, slot.stream_handle), "select the batch-1 profile"
            )
        trt.check_result(
            context.set_input_shape(INPUT, self.info.get_input_shape(batch_size)), f"set batch={batch_size}"
        )
        if "scratch" not in slot.state:
            slot.state["scratch"] = slot.allocate_memory(engine.device_memory_size_v2)
        context.set_device_memory(slot.state["scratch"], engine.device_memory_size_v2)
        for name, address in slot.addresses.items():  # Bind by name: all outputs have the same shape.
            trt.check_result(context.set_tensor_address(name, address), f"bind {name}")
        return context

    def _create_enqueue_function(self, slot: StreamSlot, batch_size: int) -> Callable[[], None]:
        context = slot.state[f"context {batch_size}"] = self._create_context(slot, batch_size)
        trt, action, stream = self._trt, f"run {self.name}", slot.stream_handle

        def enqueue() -> None:
            trt.check_result(context.execute_async_v3(stream), action)

        enqueue()  # A first run loads code and allocates, which a capture forbids.
        call_driver("cuStreamSynchronize", stream)
        return enqueue

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        layer_times: list[tuple[str, float]] = []

        class Profiler(self._trt.api.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                layer_times.append((name, milliseconds))

        self._run(batch, ())
        with self._acquire_slot() as slot, CAPTURE_LOCK:
            context, profiler = self._create_context(slot, len(batch)), Profiler()
            context.profiler = profiler
            for _ in range(PROFILE_RUN_COUNT):
                self._trt.check_result(context.execute_async_v3(slot.stream_handle), f"run {self.name}")
                call_driver("cuStreamSynchronize", slot.stream_handle)
        return compute_median_layer_times(layer_times)

    def _release_resources(self) -> None:
        super()._release_resources()
        with CAPTURE_LOCK, self.gpu.use_context():
            if self._config and (cache_data := bytes(self._cache.serialize())) != self._cache_data:
                write_cache(self._cache_path, cache_data)
            self._config = self._cache = self._engine = self._runtime = None
