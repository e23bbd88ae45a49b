"""Runs `.fused` engines through the CUDA driver, without PyTorch or Triton."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...artifacts.info import ModelInfo
from ...system.cuda import CAPTURE_LOCK, Gpu, call_driver, synchronize_device
from ..base import PROFILE_RUN_COUNT, compute_median_layer_times
from ..cuda_graph import CudaGraphRunner, StreamSlot
from .engine import ARENA, WEIGHTS, Engine
from .launcher import Launcher

_PREQUEUED_IMAGE_COUNT = 32


class FusedRunner(CudaGraphRunner):
    def __init__(self, name: str, data: bytes, info: ModelInfo, batch: int, gpu: Gpu) -> None:
        super().__init__(name, info, "fused", gpu, batch)
        self._engine = engine = Engine.from_bytes(data, Path(name))
        with CAPTURE_LOCK, gpu.use_context():
            self._launcher = Launcher(gpu, engine.kernels)
            self._weights = self._launcher.allocate_memory(len(engine.weights))
            call_driver(
                "cuMemcpyHtoD", self._weights, np.frombuffer(engine.weights, np.uint8).ctypes.data, len(engine.weights)
            )
            synchronize_device()  # A copy from pageable memory may return before the transfer completes.
        self._capture_common_batch_sizes()

    def _get_addresses(self, slot: StreamSlot) -> dict[str, int]:
        if ARENA not in slot.state:
            slot.state[ARENA] = slot.allocate_memory(self._engine.arena)
        return {**slot.addresses, WEIGHTS: self._weights, ARENA: slot.state[ARENA]}

    def _create_enqueue_function(self, slot: StreamSlot, image_count: int) -> Callable[[], None]:
        return self._launcher.create_enqueuer(
            self._engine.get_schedule(image_count), self._get_addresses(slot), image_count, slot, slot.stream_handle
        )

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        self._run(batch, ())
        calls, times = self._engine.get_schedule(len(batch)), []
        with self._acquire_slot() as slot:
            events = [slot.create_event(timed=True) for _ in range(len(calls) + 1)]
            for _ in range(PROFILE_RUN_COUNT):
                # Python enqueues more slowly than the GPU executes, so fill the queue with full runs first.
                for _ in range(_PREQUEUED_IMAGE_COUNT // len(batch)):
                    self._launch_batch(slot, len(batch))
                call_driver("cuEventRecord", events[0], slot.stream_handle)
                for kernel_call, event in zip(calls, events[1:]):
                    self._launcher.launch_kernel(kernel_call, self._get_addresses(slot), len(batch), slot.stream_handle)
                    call_driver("cuEventRecord", event, slot.stream_handle)
                call_driver("cuStreamSynchronize", slot.stream_handle)
                times += [
                    (entry.name, call_driver("cuEventElapsedTime", *events[i : i + 2])) for i, entry in enumerate(calls)
                ]
        return compute_median_layer_times(times)

    def _release_resources(self) -> None:
        super()._release_resources()
        self._launcher.close()
