"""Build the student network from the retained channels."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from ...model.checkpoint import get_used_state
from ...model.layers import Network
from ...model.widths import set_widths
from .groups import ChannelGroups, RetainedChannels
from .moments import Moments
from .tracing import get_input_node


def create_student_network(teacher: Network, groups: ChannelGroups, retained: RetainedChannels) -> Network:
    """Return a copy of `teacher` with the `retained` widths and the traced input side. Its weights are not loaded."""
    widths = {}
    for node, conv in groups.traced.convs.items():
        widths[conv.name] = [len(groups.get_retained_channels(arg, retained)) for arg in (get_input_node(node), node)]
        if conv.norm_name:
            widths[conv.norm_name] = widths[conv.name][1:]
    student = copy.deepcopy(teacher)
    set_widths(student, widths)
    student.side = groups.traced.side
    return student.eval()


def _compute_reconstruction(moments: Moments, retained: Tensor) -> Tensor:
    """Return [channel, retained channel]: the least-squares estimate of each channel from the `retained` ones."""
    return torch.linalg.solve(moments.values[retained[:, None], retained], moments.values[retained]).T.float()


def remove_channels(
    teacher: Network, groups: ChannelGroups, retained: RetainedChannels, moments: Mapping[fx.Node, Moments]
) -> Network:
    """Return the student. The estimate of each removed channel is folded into the convolutions that read it."""
    state = {key: value.cpu() for key, value in get_used_state(teacher).items()}
    for node, conv in groups.traced.convs.items():
        inputs, outputs = (groups.get_retained_channels(operand, retained) for operand in (get_input_node(node), node))
        for key in state:
            if key.rpartition(".")[0] in (conv.name, conv.norm_name):
                state[key] = state[key][outputs]
        if len(inputs) < conv.conv.in_channels:
            key, reconstruction = f"{conv.name}.weight", _compute_reconstruction(moments[get_input_node(node)], inputs)
            state[key] = torch.einsum("oiyx,ik->okyx", state[key], reconstruction)
    student = create_student_network(teacher, groups, retained)
    student.load_state_dict(state, strict=False)
    return student
