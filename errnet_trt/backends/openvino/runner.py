"""Runs a graph in OpenVINO, whose integer kernels fuse residual additions and skip the padding."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

import numpy as np

from ...artifacts.info import ModelInfo
from ...errors import Refusal, summarize_error
from ...system.cpu import get_core_count
from ..base import PROFILE_RUN_COUNT, Outputs, Runner, compute_median_layer_times, concatenate_outputs
from ..cpu_graph import get_cpu_concurrency


def import_openvino() -> ModuleType:
    """Import OpenVINO with its telemetry module blocked, since it would otherwise report to Google Analytics."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


class OpenVinoRunner(Runner):
    """Compiled for batch size 1, since static shapes are faster and batching does not help on a CPU."""

    def __init__(self, name: str, info: ModelInfo, model: Path | bytes, for_throughput: bool = False) -> None:
        super().__init__(name, info, f"openvino {import_openvino().__version__.partition('-')[0]}", None)
        self._model = model
        self.concurrency = get_cpu_concurrency(for_throughput)
        compiled_model = self._compile_model()
        self._idle_requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(self.concurrency):
            self._idle_requests.put(compiled_model.create_infer_request())

    def _compile_model(self, **extra_settings: object) -> Any:
        settings = {"NUM_STREAMS": str(self.concurrency), "INFERENCE_NUM_THREADS": get_core_count(), **extra_settings}
        settings["ENABLE_CPU_PINNING"] = False  # Pinning would affect the calling thread and ignore other processes.
        settings["INFERENCE_PRECISION_HINT"] = "f32"  # The default is BF16 or FP16 if the CPU supports it.
        core = import_openvino().Core()
        try:
            model = core.read_model(self._model)
            model.reshape([1, *model.input().partial_shape[1:]])
            return core.compile_model(model, "CPU", settings)
        except RuntimeError as error:
            raise Refusal(f"OpenVINO cannot load {self.name}: {summarize_error(error)} Use --device cpu.") from None

    @contextmanager
    def _acquire_request(self) -> Iterator[Any]:
        if self._is_forked:
            raise Refusal(f"OpenVINO does not survive a fork. Open {self.name} in a process started by spawn.")
        request = self._idle_requests.get()
        try:
            yield request
        finally:
            self._idle_requests.put(request)

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        with self._acquire_request() as request:
            results = (request.infer([image[None]], share_inputs=True, share_outputs=True) for image in batch)
            return concatenate_outputs([{name: result[name].copy() for name in outputs} for result in results])

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        images = [image[None].copy() for image in batch]

        def compute() -> None:
            with self._acquire_request() as request:
                for image in images:
                    request.infer([image], share_inputs=True, share_outputs=True)

        return compute

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        request, times = self._compile_model(PERF_COUNT=True).create_infer_request(), list[tuple[str, float]]()
        for _ in range(PROFILE_RUN_COUNT):
            request.infer([batch[:1]])
            executed_layers = (layer for layer in request.profiling_info if layer.status == layer.Status.EXECUTED)
            times += (
                (layer.node_name, len(batch) * layer.real_time.total_seconds() * 1e3) for layer in executed_layers
            )
        return compute_median_layer_times(times)

    def _release_resources(self) -> None:
        del self._idle_requests, self._model
