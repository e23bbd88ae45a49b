"""Muon (Jordan et al., 2024): orthogonalized momentum, so that a step updates a filter equally in all directions.

PyTorch's implementation rejects convolution weights. It and timm's compute in BF16, which most CPUs only emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC_COEFFICIENTS, _ITERATION_COUNT = (3.4445, -4.775, 2.0315), 4
_ADAM_RMS = 0.2
"""The approximate RMS of Adam's update, relative to its learning rate. Matching it lets both use one learning rate."""


def orthogonalize_matrix(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrix` with all but its smallest singular values near 1, by Newton-Schulz iteration in `dtype`."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T, dtype).T
    x, (a, b, c) = (matrix / (matrix.norm() + 1e-30)).to(dtype), _QUINTIC_COEFFICIENTS
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Optimize only those `parameters` that are convolution filters with more than one output channel."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, dtype: torch.dtype) -> None:
        super().__init__([tensor for tensor in parameters if tensor.ndim == 4 and len(tensor) > 1], {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM).permute(0, 2, 3, 1)
            update = orthogonalize_matrix(momentum.flatten(1), self._dtype)
            step_size = group["lr"] * _ADAM_RMS * max(update.shape) ** 0.5
            weight.permute(0, 2, 3, 1).sub_(update.reshape(momentum.shape), alpha=step_size)
