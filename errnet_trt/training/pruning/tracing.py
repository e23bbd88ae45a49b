"""The network as a graph of operators, with each batch norm folded into its convolution."""

from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from ...model.layers import Network, resize_like


class FoldedConv(nn.Module):
    """A convolution and its batch norm, with running statistics. It shares their parameters, so it can train them."""

    def __init__(self, network: Network, name: str, norm_name: str | None) -> None:
        super().__init__()
        self.name, self.norm_name = name, norm_name
        self.conv: nn.Conv2d = network.get_submodule(name)  # type: ignore[assignment]
        self.norm: nn.BatchNorm2d | None = network.get_submodule(norm_name) if norm_name else None  # type: ignore[assignment]
        self.frozen_parameters: tuple[Tensor, Tensor | None] | None = None

    def uses_centre_tap_only(self, side: int) -> bool:
        """If the dilation is at least `side`, the input's size, the outer taps read only padding."""
        return self.conv.kernel_size == (3, 3) and self.conv.dilation[0] >= side

    def _compute_gain(self) -> Tensor:
        assert self.norm is not None and self.norm.running_var is not None
        return self.norm.weight * torch.rsqrt(self.norm.running_var + self.norm.eps)

    def add_to_parameters(self, weight: Tensor, bias: Tensor) -> None:
        """Add `weight` (all taps, or only the centre) and `bias`. A channel with near-zero gain keeps its filter."""
        conv, norm = self.conv, self.norm
        if norm is not None:
            gain = self._compute_gain()
            weight = weight * torch.where(gain.abs() > 1e-4, 1 / gain, 0)[:, None, None, None]
        conv.weight += F.pad(weight, [(conv.kernel_size[0] - weight.shape[2]) // 2] * 4)
        if (offset := (norm or conv).bias) is not None:
            offset += bias

    def get_folded_parameters(self, side: int) -> tuple[Tensor, Tensor | None]:
        conv, norm = self.conv, self.norm
        weight = conv.weight[:, :, 1:2, 1:2] if self.uses_centre_tap_only(side) else conv.weight
        if norm is None:
            return weight, conv.bias
        assert norm.running_mean is not None
        gain = self._compute_gain()
        offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
        return weight * gain[:, None, None, None], norm.bias + gain * offset

    def forward(self, x: Tensor) -> Tensor:
        conv, side = self.conv, x.shape[2]
        weight, bias = self.frozen_parameters or self.get_folded_parameters(side)
        if self.uses_centre_tap_only(side):
            return F.conv2d(x, weight, bias, conv.stride)
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation)


class _FeaturesAndLogits(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        features = self.network.extract_features(image)
        return features, self.network.run_heads(*features)


class TracedNetwork:
    """Calling it on an image of `side` pixels returns the values of `feature_nodes`, and the five unresized logits."""

    def __init__(self, network: Network, side: int) -> None:
        wrapper, self.side = _FeaturesAndLogits(network.eval()), side
        self.module = fx.GraphModule(wrapper, fx.Tracer(autowrap_functions=(resize_like,)).trace(wrapper))
        self.convs: dict[fx.Node, FoldedConv] = {}
        for node in list(self.module.graph.nodes):
            if isinstance(self.get_module(node), nn.Conv2d):
                self._fold_batch_norm(network, node)
        output = self.module.graph.output_node()
        stages, logits = cast(tuple[list[fx.Node], tuple[fx.Node, ...]], output.args[0])
        self.feature_nodes = [
            *stages[2:],
            *(get_input_node(node) for node, folded in self.convs.items() if folded.conv.out_channels == 1),
        ]
        """E3 to E5, then the input of each head's last convolution."""
        output.args = ((self.feature_nodes, logits),)
        self.module.recompile()
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        with torch.no_grad():
            interpreter.run(torch.zeros(1, 3, side, side, device=next(network.parameters()).device))
        self.shapes = {node: value.shape for node, value in interpreter.env.items() if isinstance(value, Tensor)}

    def _fold_batch_norm(self, network: Network, node: fx.Node) -> None:
        norm = next(iter(node.users)) if len(node.users) == 1 else None
        norm = norm if norm and isinstance(self.get_module(norm), nn.BatchNorm2d) else None
        name, norm_name = (call and str(call.target).removeprefix("network.") for call in (node, norm))
        self.convs[node] = FoldedConv(network, str(name), norm_name or None)
        self.module.add_submodule(node.name, self.convs[node])
        node.target = node.name
        if norm:
            norm.replace_all_uses_with(node)
            self.module.graph.erase_node(norm)

    def get_module(self, node: fx.Node) -> nn.Module | None:
        return self.module.get_submodule(str(node.target)) if node.op == "call_module" else None

    @torch.no_grad()
    def freeze_weights(self, dtype: torch.dtype | None) -> None:
        """Fold the weights and cast them to `dtype` once, for a network that is not being trained."""
        for node, conv in self.convs.items():
            weight, bias = conv.get_folded_parameters(self.shapes[get_input_node(node)][2])
            weight = weight.detach().to(dtype or weight.dtype).contiguous(memory_format=torch.channels_last)
            conv.frozen_parameters = weight, None if bias is None else bias.detach().to(weight.dtype)

    def __call__(self, image: Tensor) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        return self.module(image)


def get_input_node(node: fx.Node) -> fx.Node:
    """Return the first input of `node`."""
    return node.all_input_nodes[0]
