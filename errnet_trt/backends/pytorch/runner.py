"""The parity reference: PyTorch in FP32 eager mode."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from ...contract import OUTPUTS
from ...errors import Unavailable
from ...model.weights import load_network
from ...system.cuda import Gpu, select_gpu
from ...system.install import get_install_command
from ...system.progress import log
from ..base import PROFILE_RUN_COUNT, Outputs, Runner, compute_median_layer_times

_CUDNN_FLAGS_LOCK = threading.Lock()


def select_torch_gpu(device: str) -> Gpu | None:
    gpu = select_gpu(device)
    if gpu and not torch.cuda.is_available():
        cause = f"PyTorch {torch.__version__} cannot use {gpu}"
        if device != "auto":
            raise Unavailable(f"{cause}. Use --device cpu, or run: {get_install_command('torch')}")
        log.warning("%s, so it runs on the CPU.", cause)
        return None
    return gpu


class TorchRunner(Runner):
    def __init__(
        self, weights: str | os.PathLike[str] | None, device: str, arch: str | None = None, encoder: str | None = None
    ) -> None:
        gpu = select_torch_gpu(device)
        network, info = load_network(weights, arch, encoder)
        super().__init__(str(weights or info.weights), info, f"pytorch {torch.__version__}", gpu)
        self.network = network.to(self.device)

    def _forward(self, batch: torch.Tensor) -> dict[str, torch.Tensor]:
        # cuDNN defaults to TF32 for FP32 convolutions, which is no more precise than the models being checked.
        with _CUDNN_FLAGS_LOCK, torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.inference_mode():
            return dict(zip(OUTPUTS, self.network(batch)))

    def _run(self, batch: np.ndarray, outputs: tuple[str, ...]) -> Outputs:
        results = self._forward(torch.tensor(batch, device=self.device))
        return {name: results[name].cpu().numpy() for name in outputs}

    def stage_batch(self, batch: np.ndarray) -> Callable[[], object]:
        device_input = torch.tensor(batch, device=self.device)

        def compute() -> None:
            self._forward(device_input)
            if self.gpu:
                torch.cuda.synchronize(self.device)

        return compute

    def profile_layers(self, batch: np.ndarray) -> dict[str, float]:
        timestamps: list[tuple[str, float]] = []

        def record_timestamp(name: str, *_: object) -> None:
            if self.gpu:
                torch.cuda.synchronize(self.device)
            timestamps.append((name, time.perf_counter() * 1e3))

        compute, layers = self.stage_batch(batch), self.network.named_modules()
        with ExitStack() as hooks:
            for name, layer in (entry for entry in layers if not any(entry[1].children())):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_timestamp, name)))
                hooks.enter_context(layer.register_forward_hook(partial(record_timestamp, name)))
            for _ in range(PROFILE_RUN_COUNT):
                compute()
        return compute_median_layer_times(
            (name, end - start) for (name, start), (_, end) in zip(timestamps[::2], timestamps[1::2])
        )

    def _handle_fork(self) -> None:
        super()._handle_fork()
        torch.set_num_threads(1)  # OpenMP would wait for the parent's threads.

    def _release_resources(self) -> None:
        del self.network
