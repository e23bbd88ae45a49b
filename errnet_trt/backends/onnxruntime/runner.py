"""Runs a graph in ONNX Runtime, on the CPU or on CUDA."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnxruntime as ort

from ...artifacts.info import ModelInfo
from ...contract import INPUT
from ...errors import Refusal, Unavailable, summarize_error
from ...system.cpu import get_core_count
from ...system.cuda import CAPTURE_LOCK, Gpu
from ...system.install import get_install_command
from ...system.progress import log
from ..base import PROFILE_RUN_COUNT, Outputs, Runner, compute_median_layer_times, concatenate_outputs
from ..cpu_graph import get_cpu_concurrency
from .session import create_onnx_session, create_session_options

if TYPE_CHECKING:  # Importing `onnx` would add 0.1 s to startup.
    from ...graph.ir import Graph

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_BATCH_SIZES = (1, 4, 16)
"""On CUDA, a session plans its convolutions again when its batch size changes (microsoft/onnxruntime#23006). So each
of these sizes has its own session, and other batches are padded."""


def _get_providers(gpu: Gpu | None) -> list[Any]:
    return [(_CUDA_PROVIDER, {"device_id": gpu.index, "use_tf32": 0})] if gpu else ["CPUExecutionProvider"]


def _create_cuda_session(model: Path | bytes, gpu: Gpu, name: str, info: ModelInfo, batch: int) -> ort.InferenceSession:
    """Create a session on `gpu`, or raise `Unavailable`. By default, ONNX Runtime silently falls back to the CPU when a
    CUDA library or an operator's kernel is missing."""
    if _CUDA_PROVIDER not in ort.get_available_providers():
        raise Unavailable(
            f"This ONNX Runtime has no CUDA support. Run: pip uninstall onnxruntime, then {get_install_command('cuda')}"
        )
    ort.preload_dlls()
    cuda_only_options = create_session_options()
    cuda_only_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        try:
            session, is_cuda_only = create_onnx_session(model, cuda_only_options, _get_providers(gpu), name), True
        except Refusal:
            session, is_cuda_only = create_onnx_session(model, None, _get_providers(gpu), name), False
        if _CUDA_PROVIDER not in session.get_providers():
            raise Refusal("its CUDA libraries did not load")
        session.run(None, {INPUT: np.zeros(info.get_input_shape(batch), info.input_dtype)})  # This loads cuDNN.
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise Unavailable(
            f"ONNX Runtime could not start on {gpu}: {summarize_error(error)}. Run: {get_install_command('cuda')}"
        ) from None
    if not is_cuda_only:
        log.warning("ONNX Runtime %s runs some operators of %s on the CPU. An engine is faster.", ort.__version__, name)
    return session


class OnnxRunner(Runner):
    def __init__(
        self,
        name: str,
        info: ModelInfo,
        model: Path | bytes,
        gpu: Gpu | None = None,
        for_throughput: bool = False,
        integer_kernels: bool = False,
    ) -> None:
        super().__init__(name, info, f"onnxruntime {ort.__version__}", gpu)
        self._model, self._integer_kernels = model, integer_kernels
        self._cuda_sessions: dict[int, ort.InferenceSession] = {}
        if gpu:
            with CAPTURE_LOCK:
                self.session = _create_cuda_session(model, gpu, name, info, 1)
            self._cuda_sessions[1] = self.session
        else:
            self.concurrency = get_cpu_concurrency(for_throughput)
            self.session = create_onnx_session(
                model, create_session_options(get_core_count() // self.concurrency, integer_kernels), name=name
            )

    @classmethod
    def from_graph(cls, graph: "Graph", name: str) -> Self:
        """Create a CPU runner for an in-memory `graph`. Q/DQ nodes run unfused, unless it is in CPU form."""
        from ...graph.ir import serialize_graph
        from ...graph.portable import quantize_from_fp32

        if graph.info.input == "photo":  # The resize is added only when the graph is saved.
            graph = graph.replace_info(input="uint8")
        model = serialize_graph(quantize_from_fp32(graph), infer_output_types=False)
        return cls(name, graph.info, model, integer_kernels=graph.metadata.cpu_form)

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        if not self.gpu:
            return dict(zip(outputs, self.session.run(outputs, {INPUT: batch})))
        parts = []
        for start in range(0, len(batch), _CUDA_BATCH_SIZES[-1]):
            chunk = batch[start : start + _CUDA_BATCH_SIZES[-1]]
            size = min(size for size in _CUDA_BATCH_SIZES if size >= len(chunk))
            padded = chunk if size == len(chunk) else np.resize(chunk, (size, *chunk.shape[1:]))
            results = self._get_cuda_session(self.gpu, size).run(outputs, {INPUT: padded})
            parts.append({name: maps[: len(chunk)] for name, maps in zip(outputs, results)})
        return concatenate_outputs(parts)

    def _get_cuda_session(self, gpu: Gpu, batch_size: int) -> ort.InferenceSession:
        with CAPTURE_LOCK:
            if batch_size not in self._cuda_sessions:
                self._cuda_sessions[batch_size] = _create_cuda_session(
                    self._model, gpu, self.name, self.info, batch_size
                )
            return self._cuda_sessions[batch_size]

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        location = ("cuda", self.gpu.index) if self.gpu else ("cpu", 0)
        device_input = ort.OrtValue.ortvalue_from_numpy(batch, *location)
        session = self._get_cuda_session(self.gpu, len(batch)) if self.gpu else self.session
        binding = session.io_binding()
        binding.bind_ortvalue_input(INPUT, device_input)
        for name in self.info.outputs:
            binding.bind_output(name, *location)
        # The binding holds no reference to its input, so the closure does. A run synchronizes its own stream.
        return lambda: (session.run_with_iobinding(binding), device_input)

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as trace_directory:
            options = create_session_options(integer_kernels=self._integer_kernels)
            options.enable_profiling, options.profile_file_prefix = True, f"{trace_directory}/trace"
            session = create_onnx_session(self._model, options, _get_providers(self.gpu), self.name)
            for _ in range(PROFILE_RUN_COUNT):
                session.run(None, {INPUT: batch})
            events = json.loads(Path(session.end_profiling()).read_bytes())
        nodes = (event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time"))
        return compute_median_layer_times(
            (event["name"].removesuffix("_kernel_time"), event["dur"] / 1e3) for event in nodes
        )

    def _release_resources(self) -> None:
        del self.session, self._model, self._cuda_sessions
