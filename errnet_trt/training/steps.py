"""The base of training and distillation: mixed precision, the optimizer step, and the resumable state."""

from typing import Any

import torch
from torch import Tensor

from ..model.layers import Network
from ..system.cpu import get_cpu_info


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the mixed-precision dtype for `device`, or None on a CPU that would only emulate BF16."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if {"avx512_bf16", "amx_bf16"} & set(get_cpu_info("flags").split()) else None


def create_autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


class Learner:
    """A network and its Adam optimizer, on one device."""

    def __init__(self, network: Network, device: torch.device, lr: float, amp: bool) -> None:
        self.network, self.device, self.dtype = network, device, get_autocast_dtype(device) if amp else None
        network.to(device).to(memory_format=torch.channels_last)
        self._optimizer = torch.optim.Adam(network.parameters(), lr, fused=True)
        self._optimizers: list[torch.optim.Optimizer] = [self._optimizer]
        """They step in order and clear their gradients, so only the first that owns a parameter updates it."""
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)

    def get_state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])

    def step_optimizers(self, loss: Tensor) -> Tensor:
        self._scaler.scale(loss).backward()
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        return loss.detach()

    def should_sync_losses(self, pending_count: int) -> bool:
        """Reading a loss synchronizes the host with the GPU, so on a GPU wait until `pending_count` reaches 20."""
        return self.device.type == "cpu" or pending_count >= 20
