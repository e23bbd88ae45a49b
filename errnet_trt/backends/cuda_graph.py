"""Runs an engine by replaying a CUDA graph. A backend only implements enqueueing one batch."""

import math
import queue
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..artifacts.info import ModelInfo
from ..contract import INPUT, INPUT_SIZE
from ..errors import Refusal
from ..system import cuda
from ..system.cuda import CAPTURE_LOCK, CaptureFailed, CudaResources, Gpu, call_driver
from ..system.progress import log
from .base import Outputs, Runner, concatenate_outputs

_OUTPUT_MAP_BYTES = INPUT_SIZE * INPUT_SIZE * 4
_MAX_LEASED_BUFFERS = 2
_NO_GRAPHS_SUFFIX = " without CUDA graphs"


class StreamSlot(CudaResources):
    """A stream with its own buffers and graphs, used by one thread at a time."""

    def __init__(self, gpu: Gpu, info: ModelInfo, batch: int) -> None:
        super().__init__(gpu)
        self.stream_handle = self.create_stream()
        self._staging_shape, self._dtype = info.get_input_shape(batch), np.dtype(info.input_dtype)
        self.image_bytes = math.prod(info.get_input_shape(1)) * self._dtype.itemsize
        self._output_bytes = batch * _OUTPUT_MAP_BYTES
        self.addresses = {name: self.allocate_memory(self._output_bytes) for name in info.outputs}
        self.addresses[INPUT] = self.allocate_memory(batch * self.image_bytes)
        self._staging = np.frombuffer(cuda.allocate_pinned_memory(gpu, batch * self.image_bytes), self._dtype)
        self._output_buffers: dict[str, list[list[Any]]] = defaultdict(list)
        self.programs: dict[int, _Program] = {}
        """Keyed by batch size."""
        self.state: dict[str, Any] = {}
        """Backend objects that must stay alive as long as the graphs."""

    def upload_batch(self, batch: np.ndarray) -> None:
        self._staging[: batch.size] = batch.reshape(-1)
        call_driver(
            "cuMemcpyHtoDAsync", self.addresses[INPUT], self._staging.ctypes.data, batch.nbytes, self.stream_handle
        )

    def _acquire_output_buffer(self, name: str, batch_size: int) -> tuple[np.ndarray, bool]:
        """Return pinned memory that no result references, and whether it may be leased to the caller.

        A lease avoids a copy that takes as long as inference. Once callers hold `_MAX_LEASED_BUFFERS` buffers, one
        extra buffer is reused and copied from, so pinned memory stays bounded however many results they retain.
        """
        buffers = self._output_buffers[name]
        index = next((i for i, (_, lease) in enumerate(buffers[:_MAX_LEASED_BUFFERS]) if lease() is None), None)
        if index is None:
            index = min(len(buffers), _MAX_LEASED_BUFFERS)
        if index == len(buffers):
            buffers.append([cuda.allocate_pinned_memory(self.gpu, self._output_bytes), None])
        lease = np.frombuffer(buffers[index][0], np.float32)  # Every view of it keeps it alive.
        buffers[index][1] = weakref.ref(lease)
        return lease[: batch_size * INPUT_SIZE * INPUT_SIZE].reshape(
            batch_size, 1, INPUT_SIZE, INPUT_SIZE
        ), index < _MAX_LEASED_BUFFERS

    def download_outputs(self, batch_size: int, outputs: tuple[str, ...]) -> Outputs:
        buffers = {name: self._acquire_output_buffer(name, batch_size) for name in outputs}
        for name, (values, _) in buffers.items():
            call_driver(
                "cuMemcpyDtoHAsync", values.ctypes.data, self.addresses[name], values.nbytes, self.stream_handle
            )
        call_driver("cuStreamSynchronize", self.stream_handle)
        return {name: values if is_leased else values.copy() for name, (values, is_leased) in buffers.items()}


@dataclass
class _Program:
    """The work for one batch size on one slot. Until it has been captured, it is enqueued directly, as trtexec does."""

    enqueue: Callable[[], None]
    graph: Any = None
    capture_error: str = ""
    launch_count: int = 0

    def try_capture(self, slot: StreamSlot) -> None:
        try:
            self.graph, self.capture_error = slot.capture_graph(slot.stream_handle, self.enqueue), ""
        except CaptureFailed as error:
            self.capture_error = str(error)

    def launch(self, slot: StreamSlot) -> None:
        self.launch_count += 1
        if self.capture_error:
            self.enqueue()
        else:
            call_driver("cuGraphLaunch", self.graph, slot.stream_handle)


def _check_contiguous(interface: Mapping[str, Any]) -> None:
    expected_stride = np.dtype(interface["typestr"]).itemsize
    for size, stride in zip(reversed(interface["shape"]), reversed(interface.get("strides") or ())):
        if size > 1 and stride != expected_stride:
            raise Refusal(
                f"A GPU array must be C-contiguous, got strides {interface['strides']} for shape {interface['shape']}. "
                "Call .contiguous() or ascontiguousarray on it first."
            )
        expected_stride *= size


class CudaGraphRunner(Runner):
    concurrency = 2  # One batch's copies overlap the next one's compute.
    gpu: Gpu

    def __init__(self, name: str, info: ModelInfo, runtime: str, gpu: Gpu, batch: int) -> None:
        super().__init__(name, info, runtime, gpu)
        self.max_batch = batch
        # LIFO, so that a single thread always gets the same slot.
        self._idle_slots: queue.LifoQueue[StreamSlot | None] = queue.LifoQueue()
        self._slots: list[StreamSlot] = []

    def _capture_common_batch_sizes(self) -> None:
        """Create the slots, and capture batch sizes 1 and `max_batch`. A subclass calls this once it has loaded.

        A capture fails if any thread synchronizes the device meanwhile, which is least likely while the model opens.
        """
        with self.gpu.use_context():
            for _ in range(self.concurrency):
                slot = StreamSlot(self.gpu, self.info, self.max_batch)
                slot.programs.update({size: self._create_program(slot, size) for size in {1, self.max_batch}})
                self._slots.append(slot)
                self._idle_slots.put(slot)
        self._update_runtime_label()

    @abstractmethod
    def _create_enqueue_function(self, slot: StreamSlot, batch_size: int) -> Callable[[], None]:
        """Return a callable that enqueues `batch_size` images on the stream of `slot`, using `slot.addresses`."""

    @contextmanager
    def _acquire_slot(self) -> Iterator[StreamSlot]:
        slot = self._idle_slots.get()
        try:
            if not slot or self._is_closed:
                raise Refusal(f"{self.name} has been closed. Open it again.")
            with self.gpu.use_context():
                yield slot
        finally:
            self._idle_slots.put(slot)

    def _create_program(self, slot: StreamSlot, batch_size: int) -> _Program:
        with CAPTURE_LOCK:
            program = _Program(self._create_enqueue_function(slot, batch_size))
            program.try_capture(slot)
        return program

    def _update_runtime_label(self) -> None:
        """Mark `runtime`, and warn, while any program runs without a CUDA graph."""
        programs = (program for slot in self._slots for program in list(slot.programs.values()))
        error = next((program.capture_error for program in programs if program.capture_error), "")
        if error and not self.runtime.endswith(_NO_GRAPHS_SUFFIX):
            log.warning("%s cannot be captured as a CUDA graph, so it is slower until a retry. %s", self.name, error)
        self.runtime = self.runtime.removesuffix(_NO_GRAPHS_SUFFIX) + _NO_GRAPHS_SUFFIX * bool(error)

    def _launch_batch(self, slot: StreamSlot, batch_size: int) -> None:
        if not (program := slot.programs.get(batch_size)):
            program = slot.programs[batch_size] = self._create_program(slot, batch_size)
            self._update_runtime_label()
        elif program.capture_error and program.launch_count.bit_count() == 1:  # Exponential backoff.
            program.try_capture(slot)
            self._update_runtime_label()
        program.launch(slot)

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        with self._acquire_slot() as slot:
            slot.upload_batch(batch)
            self._launch_batch(slot, len(batch))
            return slot.download_outputs(len(batch), outputs)

    def _run_gpu_array(self, interface: Mapping[str, Any], outputs: tuple[str, ...]) -> Outputs:
        _check_contiguous(interface)
        image_count, address = interface["shape"][0], int(interface["data"][0])
        parts = []
        with self._acquire_slot() as slot:
            gpu_index = call_driver(
                "cuPointerGetAttribute",
                cuda.get_driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                address,
            )
            if gpu_index != self.gpu.index:
                raise Refusal(f"batch is on cuda:{gpu_index}, but {self.name} expects {self.device}. Move one of them.")
            cuda.synchronize_device()  # The interface's "stream" is absent, or for CuPy only the current one.
            for start in range(0, image_count, self.max_batch):
                batch_size, source = min(self.max_batch, image_count - start), address + start * slot.image_bytes
                call_driver(
                    "cuMemcpyAsync", slot.addresses[INPUT], source, batch_size * slot.image_bytes, slot.stream_handle
                )
                self._launch_batch(slot, batch_size)
                parts.append(slot.download_outputs(batch_size, outputs))
        return concatenate_outputs(parts)

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        self._run(batch, ())

        def compute() -> None:  # With one thread, the slot is the one that was just filled.
            with self._acquire_slot() as slot:
                self._launch_batch(slot, len(batch))
                call_driver("cuStreamSynchronize", slot.stream_handle)

        return compute

    def _release_resources(self) -> None:
        for slot in [self._idle_slots.get() for _ in self._slots]:
            self._idle_slots.put(None)  # Wakes a thread that is waiting for a slot.
            assert slot
            with CAPTURE_LOCK, self.gpu.use_context():
                slot.close()
                slot.programs.clear()
                slot.state.clear()
        self._slots.clear()
