"""Base classes for backends and runners, with their shared validation."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..artifacts.engine import BuiltEngine, EngineFile, EngineRecord
from ..artifacts.info import ModelInfo
from ..contract import ENGINE_SUFFIXES, MAX_BATCH
from ..errors import Refusal, Unavailable
from ..images.preprocessing import to_model_input
from ..system.cuda import FORK_REMEDY, Gpu, get_cuda_array_interface, require_gpu

if TYPE_CHECKING:  # Importing `onnx` would add 0.1 s to startup.
    from ..graph.ir import Graph

Outputs = dict[str, np.ndarray]
PROFILE_RUN_COUNT = 7
_OPEN_RUNNERS: "weakref.WeakSet[Runner]" = weakref.WeakSet()


class NonFiniteOutput(Refusal):
    """An output contains NaN or infinity."""


class Runner(ABC):
    """Runs one model. Thread-safe, and never mutates a result that it has returned."""

    max_batch = MAX_BATCH
    concurrency = 1
    """The number of concurrent calls that maximizes device utilization."""

    def __init__(self, name: str, info: ModelInfo, runtime: str, gpu: Gpu | None) -> None:
        self.name, self.info, self.runtime, self.gpu = name, info, runtime, gpu
        self._is_closed = self._is_forked = False
        _OPEN_RUNNERS.add(self)

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu.index}" if self.gpu else "cpu"

    def __str__(self) -> str:
        variant = f"{'pruned, ' if self.info.teacher else ''}{self.info.precision}"
        return f"{self.name} ({variant}, {self.runtime} on {self.gpu or 'the CPU'})"

    @abstractmethod
    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs: ...

    @abstractmethod
    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        """Upload `batch`, and return a callable that runs inference on it and synchronizes, with no copies. For
        timing."""

    @abstractmethod
    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        """Return the median milliseconds per layer. Layers are timed separately, so the sum exceeds one full run."""

    def _run_gpu_array(self, interface: Mapping[str, Any], outputs: tuple[str, ...]) -> Outputs:
        raise Refusal(
            f"batch is a GPU array, but {self} expects host memory. GPU arrays need an engine: errnet-trt build --fp16"
        )

    def _release_resources(self) -> None:  # noqa: B027
        pass

    def _handle_fork(self) -> None:
        """Leak this runner in a forked child: a runtime's destructor would join threads that do not exist there."""
        self._is_forked = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _check_input(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if self._is_closed:
            raise Refusal(f"{self.name} has been closed. Open it again.")
        if self._is_forked and self.gpu:
            raise Refusal(f"{self.name} was opened in the parent process. {FORK_REMEDY}")
        expected_shape: tuple[object, ...] = self.info.get_input_shape(1)[1:]
        is_valid_shape = tuple(shape[1:]) == expected_shape
        if self.info.input == "photo":
            expected_shape, is_valid_shape = ("height", "width", 3), tuple(shape[3:]) == (3,)
        if dtype != self.info.input_dtype or not is_valid_shape or not all(shape):
            expected_spec = f"{self.info.input_dtype} [batch, {', '.join(map(str, expected_shape))}]"
            raise Refusal(f"{self.name} takes {expected_spec} as its batch, got {dtype} {list(shape)}.")

    def run(self, batch: Any, outputs: Iterable[str] | None = None) -> Outputs:
        """Run `batch`, a NumPy or GPU array of any batch size. Return float32 [batch, 1, 352, 352] per output name."""
        requested_outputs = self.info.outputs if outputs is None else tuple(dict.fromkeys(outputs))
        self.info.require_outputs(self.name, requested_outputs)
        if interface := get_cuda_array_interface(batch):
            self._check_input(interface["shape"], np.dtype(interface["typestr"]))
            results = self._run_gpu_array(interface, requested_outputs)
        else:
            batch = np.ascontiguousarray(batch)
            self._check_input(batch.shape, batch.dtype)
            starts = range(0, len(batch), self.max_batch)
            results = concatenate_outputs(
                [self._run(batch[start : start + self.max_batch], requested_outputs) for start in starts]
            )
        for name, values in results.items():
            if not np.isfinite(values.max()):
                raise NonFiniteOutput(
                    f"{self.name} returned NaN or infinity in {name}. Check its input, then run: errnet-trt parity"
                )
        return results

    def run_pixels(self, pixels: np.ndarray, outputs: Iterable[str] | None = None) -> Outputs:
        """Call `run` on uint8 `pixels` [batch, 352, 352, 3], converted to the model's input format."""
        return self.run(to_model_input(pixels, self.info.input), outputs)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if not self._is_forked:
                self._release_resources()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _handle_fork() -> None:
    for runner in list(_OPEN_RUNNERS):
        runner._handle_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handle_fork)


class Backend(ABC):
    """A runtime and the file format that it loads."""

    triton_backend: tuple[str, str] | None = None
    """The Triton Inference Server backend that loads this format, and the file name that it expects."""

    @abstractmethod
    def open(self, path: Path, device: str, required_outputs: Collection[str] | None, for_throughput: bool) -> Runner:
        """Return a runner. It may omit outputs not in `required_outputs`. `for_throughput` favours throughput over
        latency."""


class EngineBackend(Backend):
    """A backend that compiles a graph, lowered to its final precision, into a GPU engine."""

    name: str
    tunes_graph = False
    """Whether `--tune` searches over graph rewrites. Otherwise `build` does the tuning."""

    @property
    def suffix(self) -> str:
        return ENGINE_SUFFIXES[self.name]

    @abstractmethod
    def check_build_support(self, device: str) -> str:
        """Return the builder's library name and version. Raise `Unavailable` if this machine cannot build."""

    @abstractmethod
    def build(self, graph: "Graph", batch: int, gpu: Gpu | None, tune: bool = False) -> BuiltEngine: ...

    @abstractmethod
    def load(self, name: str, data: bytes, info: ModelInfo, batch: int, gpu: Gpu) -> Runner: ...

    def _load_engine_file(self, engine: EngineFile, data: bytes, gpu: Gpu) -> Runner:
        return self.load(str(engine.path), data, engine.info, engine.record.batch, gpu)

    def _is_compatible_with_gpu(self, record: EngineRecord, gpu: Gpu) -> bool:
        return record.capability == gpu.capability

    def check_servable(self, engine: EngineFile) -> None:
        """Raise `Refusal` if the Triton Inference Server backend cannot load `engine`."""

    def describe_requirements(self, record: EngineRecord) -> str:
        """Describe the hardware and software required to run the engine of `record`."""
        return record.target

    def open(self, path: Path, device: str, required_outputs: Collection[str] | None, for_throughput: bool) -> Runner:
        engine = EngineFile(path)
        data = engine.read()
        engine.check_not_stale()
        gpu = require_gpu(device, "Running an engine")
        if not self._is_compatible_with_gpu(engine.record, gpu):
            raise Unavailable(
                f"{path} was built for another GPU ({engine.record.target}) than this {gpu.name}. {engine.remedy}"
            )
        return self._load_engine_file(engine, data, gpu)


def compute_median_layer_times(samples: Iterable[tuple[str, float]]) -> dict[str, float]:
    times = defaultdict(list)
    for name, milliseconds in samples:
        times[name].append(milliseconds)
    return {name: float(np.median(layer_times)) for name, layer_times in times.items()}


def concatenate_outputs(parts: list[Outputs]) -> Outputs:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
