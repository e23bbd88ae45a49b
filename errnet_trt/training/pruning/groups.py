"""Find the channels that can only be removed together, and count the multiply-accumulates (MACs) at given widths."""

import operator
from collections.abc import Mapping, Sequence

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, fx, nn
from torch.nn import functional as F

from ...model.layers import resize_like
from .tracing import TracedNetwork, get_input_node

BLOCK_SIZE = 16
"""Pruned widths are multiples of this channel count, which is efficient for both tensor cores and CPU SIMD."""
RetainedChannels = Mapping[str, Tensor]
"""The ascending indices of the retained channels, by group name."""

_CHANNELWISE_LAYERS = (nn.ReLU, nn.MaxPool2d, nn.AvgPool2d, nn.Identity, nn.Dropout2d)
_CHANNELWISE_FUNCTIONS = (F.relu, torch.sigmoid, resize_like)
_ELEMENTWISE_OPERATORS = (operator.add, operator.sub, operator.mul)


class ChannelGroups:
    """A group is the outputs of convolutions that are summed or multiplied together, such as a residual stream.

    It is named after one of their nodes. Channels that reach an operator with no propagation rule here, such as
    attention or Res2Net's split, are not prunable.
    """

    def __init__(self, traced: TracedNetwork) -> None:
        self.traced = traced
        self._sets, self._unprunable = DisjointSet(), set[str]()
        self._group_widths: dict[str, int] = {}
        self._node_groups: dict[fx.Node, list[str]] = {}
        for node in traced.module.graph.nodes:
            if node.op != "output":
                self._node_groups[node] = self._propagate_groups(node)
        self.layout = {node: [self._sets[group] for group in groups] for node, groups in self._node_groups.items()}
        """The groups that make up each node's output, in channel order."""
        self.widths = {group: self._group_widths[group] for groups in self.layout.values() for group in groups}
        unprunable = {self._sets[group] for group in self._unprunable}
        divisible = (group for group, width in self.widths.items() if width > BLOCK_SIZE and not width % BLOCK_SIZE)
        self.prunable = [group for group in divisible if group not in unprunable]
        self._mac_terms = []
        for node, conv in traced.convs.items():
            input_node = get_input_node(node)
            is_centre_only = conv.uses_centre_tap_only(traced.shapes[input_node][2])
            factor = (1 if is_centre_only else conv.conv.weight.shape[2:].numel()) * traced.shapes[node][2:].numel()
            self._mac_terms.append((factor, self.layout[input_node], self.layout[node]))

    def _get_channel_count(self, node: fx.Node) -> int:
        shape = self.traced.shapes.get(node, ())
        return shape[1] if len(shape) == 4 else 0

    def _create_group(self, node: fx.Node) -> list[str]:
        self._sets.add(node.name)
        self._group_widths[node.name] = self._get_channel_count(node)
        return [node.name]

    def _propagate_groups(self, node: fx.Node) -> list[str]:
        inputs, channel_count = node.all_input_nodes, self._get_channel_count(node)
        if node in self.traced.convs:
            return self._create_group(node)
        is_spatial_mean = node.target == "mean" and node.args[1:] == ((2, 3),) and channel_count
        is_channelwise_layer = isinstance(self.traced.get_module(node), _CHANNELWISE_LAYERS)
        if is_channelwise_layer or node.target in _CHANNELWISE_FUNCTIONS or is_spatial_mean:
            return self._node_groups[get_input_node(node)]
        if node.target is torch.cat and node.args[1:] == (1,):
            return [group for arg in node.args[0] for group in self._node_groups[arg]]  # type: ignore[union-attr, index]
        if node.target in _ELEMENTWISE_OPERATORS and channel_count:  # Skip broadcast operands: gates and scalars.
            operands = [self._node_groups[arg] for arg in inputs if self._get_channel_count(arg) == channel_count]
            if len({tuple(self._group_widths[group] for group in groups) for groups in operands}) == 1:
                for first, last in zip(operands[0], operands[-1]):
                    self._sets.merge(first, last)
                return operands[0]
        self._unprunable.update([node.name], *(self._node_groups[arg] for arg in inputs))
        return self._create_group(node)

    def count_macs(self, widths: Mapping[str, int]) -> int:
        """Return the convolutions' multiply-accumulates per image when the groups have `widths`."""

        def sum_widths(groups: Sequence[str]) -> int:
            return sum(widths[group] for group in groups)

        return sum(factor * sum_widths(inputs) * sum_widths(outputs) for factor, inputs, outputs in self._mac_terms)

    @property
    def min_macs(self) -> int:
        return self.count_macs(self.widths | dict.fromkeys(self.prunable, BLOCK_SIZE))

    def get_group_offsets(self, node: fx.Node) -> list[tuple[str, int]]:
        """Return each group in the output of `node`, with the index of its first channel there."""
        groups = self.layout[node]
        return [(group, sum(self.widths[name] for name in groups[:index])) for index, group in enumerate(groups)]

    def get_retained_channels(self, node: fx.Node, retained: RetainedChannels) -> Tensor:
        """Return the indices of the `retained` channels in the output of `node`."""
        return torch.cat([offset + retained[group] for group, offset in self.get_group_offsets(node)])
