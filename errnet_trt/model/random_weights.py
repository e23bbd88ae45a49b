"""Seeded random weights whose activations resemble a trained network's, so that a parity check can fail.

A deep network of i.i.d. random filters amplifies rounding error ten times as much as a trained one, whose filters align
with the few principal directions of its inputs. So each layer's filters are biased toward its inputs on synthetic data.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..datasets.synthetic import generate_synthetic_image
from ..images.preprocessing import to_model_input
from .layers import Network

_PATCH_COUNT = 96
_NOISE_SCALE = 5.0
_LOGIT_STD = 3.0


def _sample_patches(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Return random input windows of `conv` as [patch, channel × tap], after subtracting each image's mean from `x`."""
    (kernel_size, _), (dilation, _) = conv.kernel_size, conv.dilation
    padded = F.pad(x - x.mean((2, 3), keepdim=True), [kernel_size // 2 * dilation] * 4)
    image_index, row, column = (torch.randint(x.shape[axis], (_PATCH_COUNT, 1, 1)) for axis in (0, 2, 3))
    taps = dilation * torch.arange(kernel_size)
    return padded[image_index, :, row + taps[:, None], column + taps].permute(0, 3, 1, 2).flatten(1)


def _initialize_filters(conv: nn.Conv2d, inputs: tuple[Tensor]) -> None:
    (x,) = inputs
    aligned = F.normalize(torch.randn(conv.out_channels, _PATCH_COUNT) @ _sample_patches(conv, x))
    conv.weight.copy_((aligned + _NOISE_SCALE * F.normalize(torch.randn(aligned.shape))).view_as(conv.weight))
    if conv.bias is not None:  # Heads and the attention's projections are not followed by batch norm.
        y = conv.forward(x) - conv.bias[:, None, None]
        is_head = conv.out_channels == 1
        gain = (_LOGIT_STD if is_head else 0.5) / y.std((0, 2, 3)).mean()
        conv.weight *= gain
        conv.bias.copy_(-gain * y.mean((0, 2, 3)) - is_head * 0.2 * _LOGIT_STD)  # Biased toward background.


def _fit_norm_statistics(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    norm.running_mean, norm.running_var = mean, variance + 0.1 * variance.mean()


@torch.no_grad()
def initialize_random_weights(network: Network) -> None:
    hooks = []
    for name, module in network.eval().named_modules():
        if isinstance(module, nn.Conv2d):
            hooks.append(module.register_forward_pre_hook(_initialize_filters))
        elif isinstance(module, nn.BatchNorm2d):
            scale = 0.3 if name.endswith("bn3") else 1.0  # Residual branches are scaled below their shortcuts.
            module.weight.uniform_(0.6 * scale, scale)
            module.bias.normal_(0.2 * scale, 0.1 * scale)
            hooks.append(module.register_forward_pre_hook(_fit_norm_statistics))
    for name, parameter in network.named_parameters():
        if name.endswith("gamma"):
            parameter.fill_(0.5)
    network(
        torch.from_numpy(
            to_model_input(np.stack([generate_synthetic_image(10_000 + seed)[0] for seed in range(6)]), "float")
        )
    )
    for hook in hooks:
        hook.remove()
