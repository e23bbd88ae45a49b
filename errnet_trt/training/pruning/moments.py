"""Second moments of the convolutions' inputs and of their gradients, from one forward and backward pass per batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..steps import create_autocast
from .groups import ChannelGroups
from .tracing import get_input_node

_MAX_SAMPLES_PER_IMAGE = 512
"""The number of spatial positions sampled from each feature map of each image."""


@dataclass(frozen=True)
class Moments:
    """One tensor's [channel, channel] moments. They are uncentred, so an estimate from them also holds on padding."""

    values: Tensor
    """The mean of x·xᵀ, with a ridge term that grows as the sample count falls."""
    gradients: Tensor
    """The sum over an image's positions of g·gᵀ, where g is the gradient through the convolutions that read x."""


class _ConvInputRecorder(fx.Interpreter):
    """Pass each input to its convolutions through a separate view, whose gradient excludes that of a shortcut."""

    def __init__(self, groups: ChannelGroups) -> None:
        super().__init__(groups.traced.module)
        self.convs, self.conv_inputs = groups.traced.convs, dict[fx.Node, Tensor]()
        input_nodes = map(get_input_node, self.convs)
        self.recorded_nodes = {node for node in input_nodes if set(groups.layout[node]) & set(groups.prunable)}

    def run_node(self, node: fx.Node) -> Any:
        if node not in self.convs or (input_node := get_input_node(node)) not in self.recorded_nodes:
            return super().run_node(node)
        if input_node not in self.conv_inputs:
            self.conv_inputs[input_node] = self.env[input_node].view_as(self.env[input_node])
        return self.convs[node](self.conv_inputs[input_node])


def _project_logits(logits: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
    """Return a random sum of `logits`. To second order, its variance under a perturbation is the mean KL divergence."""
    terms = []
    for head_logits, weight in zip(logits, weights):
        p = torch.sigmoid(head_logits.detach().float())
        terms.append((head_logits * torch.randn_like(p) * torch.sqrt(weight * p * (1 - p) / p[0].numel())).sum())
    return torch.stack(terms).sum()


def _sample_positions(maps: Tensor) -> Tensor:
    rows = maps.detach().flatten(2).transpose(1, 2)
    if rows.shape[1] > _MAX_SAMPLES_PER_IMAGE:
        rows = rows[:, torch.randperm(rows.shape[1], device=maps.device)[:_MAX_SAMPLES_PER_IMAGE]]
    return rows.flatten(0, 1).float()


def measure_moments(
    groups: ChannelGroups, images: Iterable[Tensor], weights: Iterable[float], dtype: torch.dtype | None
) -> dict[fx.Node, Moments]:
    """Return the moments of each prunable convolution input over `images`. `weights` has one weight per output."""
    recorder, image_count = _ConvInputRecorder(groups), 0
    if not recorder.recorded_nodes:
        return {}
    sums: dict[fx.Node, Tensor] = {}
    for image in images:
        recorder.conv_inputs.clear()
        with create_autocast(image.device, dtype):
            logits = recorder.run(image.requires_grad_())[1]
        gradients = torch.autograd.grad(_project_logits(logits, weights), list(recorder.conv_inputs.values()))
        for (node, values), gradient in zip(recorder.conv_inputs.items(), gradients):
            if node not in sums:
                sums[node] = torch.zeros(2, values.shape[1], values.shape[1], device=image.device)
            for total, rows in zip(sums[node], map(_sample_positions, (values, gradient))):
                total.addmm_(rows.T, rows)
        image_count += len(image)

    def finalize_moments(node: fx.Node) -> Moments:
        position_count = groups.traced.shapes[node][2:].numel()
        sample_count = image_count * min(position_count, _MAX_SAMPLES_PER_IMAGE)
        values, gradients = sums.pop(node).double().cpu() / sample_count
        diagonal = values.diagonal()
        diagonal += diagonal * 0.1 * len(values) / sample_count + 1e-4 * diagonal.mean() + 1e-12
        return Moments(values, gradients * position_count)

    return {node: finalize_moments(node) for node in list(sums)}
