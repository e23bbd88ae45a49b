"""Baseline runners, each configured as a user who optimizes for speed would."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config

from bench.openvino_tools import import_without_telemetry
from errnet_trt.artifacts.info import ModelInfo
from errnet_trt.backends.base import Outputs, Runner
from errnet_trt.contract import OUTPUTS
from errnet_trt.errors import Unavailable
from errnet_trt.model.weights import load_network
from errnet_trt.system.cpu import get_core_count
from errnet_trt.system.cuda import Gpu


class _Baseline(Runner):
    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        raise Unavailable(f"Profile {self.runtime} with its own tools.")


class PyTorch(_Baseline):
    """Runs in FP32 eager mode with PyTorch's defaults, which include TF32 convolutions.

    With `tuned`, it uses channels-last and, on a GPU, FP16 in a CUDA graph with pinned buffers.
    """

    def __init__(
        self, weights: Path | None, gpu: Gpu | None, batch: int, tuned: bool = False, compiled: bool = False
    ) -> None:
        network, info = load_network(weights)
        super().__init__(
            "pytorch", replace(info, precision="fp16" if gpu else "fp32"), f"pytorch {torch.__version__}", gpu
        )
        self.max_batch, dtype = batch, torch.float16 if tuned and gpu else torch.float32
        layout = torch.channels_last if tuned else torch.contiguous_format
        network = network.requires_grad_(False).to(self.device, dtype).to(memory_format=layout)
        self._input = torch.zeros(info.get_input_shape(batch), device=self.device)
        self._host_input = torch.zeros(info.get_input_shape(batch), pin_memory=bool(gpu))

        def forward(image: torch.Tensor) -> list[torch.Tensor]:
            return [maps.float() for maps in network(image.to(dtype, memory_format=layout))]

        torch.compiler.reset()
        torch._inductor.config.freezing = True  # Set globally: tracing reads it before compile options apply.
        torch._inductor.config.autotune_local_cache = False  # An earlier process may have timed on a busy GPU.
        self._forward = torch.compile(forward, dynamic=False) if compiled else forward
        self._graph = None
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=tuned):
            for _ in range(3 if gpu else 1):
                self._outputs = self._forward(self._input)
            if tuned and gpu:
                torch.cuda.synchronize()
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph):
                    self._outputs = self._forward(self._input)

    def _launch_forward(self) -> None:
        if self._graph:
            self._graph.replay()
        else:
            with torch.no_grad():
                self._outputs = self._forward(self._input)

    def _synchronize_device(self) -> None:
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        self._host_input.numpy()[: len(batch)] = batch
        self._input.copy_(self._host_input, non_blocking=True)
        self._launch_forward()
        device_outputs = dict(zip(OUTPUTS, self._outputs))
        # From a GPU, a non-blocking copy goes to pinned memory.
        host_outputs = {name: device_outputs[name][: len(batch)].to("cpu", non_blocking=True) for name in outputs}
        self._synchronize_device()
        return {name: maps.numpy() for name, maps in host_outputs.items()}

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        def compute() -> None:
            self._launch_forward()
            self._synchronize_device()

        self._run(batch, ())
        return compute


class OpenVino(_Baseline):
    """`force_fp32` overrides OpenVINO's default, which is BF16 if the CPU supports it.

    Without it, parity is checked against the INT8 budget, the loosest that any errnet-trt row has.
    """

    def __init__(self, path: Path, info: ModelInfo, batch: int, force_fp32: bool) -> None:
        openvino = import_without_telemetry("openvino")
        super().__init__(
            str(path), info if force_fp32 else replace(info, precision="int8"), f"openvino {openvino.__version__}", None
        )
        core, self.max_batch = openvino.Core(), batch
        model = core.read_model(path)
        model.reshape(list(info.get_input_shape(batch)))
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": get_core_count()}
        compiled = core.compile_model(
            model, "CPU", settings | ({"INFERENCE_PRECISION_HINT": "f32"} if force_fp32 else {})
        )
        self._request = compiled.create_infer_request()

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        padded = batch if len(batch) == self.max_batch else np.resize(batch, self.info.get_input_shape(self.max_batch))
        results = self._request.infer([padded], share_inputs=True)
        return {name: results[name][: len(batch)] for name in outputs}

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        return lambda: self._request.infer([batch], share_inputs=True, share_outputs=True)
