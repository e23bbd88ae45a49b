"""Refit each convolution by least squares, in graph order, so that it compensates for the error of earlier layers."""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from ...system.progress import track_progress
from ..steps import create_autocast
from .groups import ChannelGroups, RetainedChannels
from .tracing import FoldedConv, TracedNetwork, get_input_node

_SAMPLE_COUNT = 32_000
"""The approximate number of spatial positions in each fit, summed over all batches."""
_MAX_UNKNOWN_COUNT = 4608
"""Per output channel. A larger filter would have too few samples per unknown, so only distillation updates it."""


class _StepwiseRun(fx.Interpreter):
    """Run a batch of `images` through `traced`, one node at a time."""

    def __init__(self, traced: TracedNetwork, images: Tensor, dtype: torch.dtype | None) -> None:
        super().__init__(traced.module)
        self.args_iter, self._device, self._dtype = iter([images]), images.device, dtype

    def evaluate_node(self, node: fx.Node) -> None:
        with create_autocast(self._device, self._dtype):
            self.env[node] = self.run_node(node)

    def release_inputs(self, node: fx.Node) -> None:
        for input_node in self.user_to_last_uses.get(node, ()):
            del self.env[input_node]


def _gather_windows(conv: FoldedConv, x: Tensor, image_index: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Return [position, tap × channel + 1]: the inputs of `conv` for these output pixels, and a 1 for the bias."""
    layer, is_centre_only = conv.conv, conv.uses_centre_tap_only(x.shape[2])
    kernel_size, padding = (1, 0) if is_centre_only else (layer.kernel_size[0], int(layer.padding[0]))
    taps = layer.dilation[0] * torch.arange(kernel_size, device=x.device)
    rows, columns = (layer.stride[0] * index[:, None, None] for index in (row, column))
    padded = F.pad(x, [padding] * 4).permute(0, 2, 3, 1)
    windows = padded[image_index[:, None, None], rows + taps[:, None], columns + taps]
    return F.pad(windows.flatten(1), (0, 1), value=1).float()


def _correct_weights(conv: FoldedConv, inputs: list[Tensor], errors: Iterable[Tensor]) -> None:
    """Add to `conv` the ridge-regression update that best predicts `errors`. Fewer samples increase the ridge term."""
    weight = conv.get_folded_parameters(inputs[0].shape[2])[0]
    unknown_count, sample_count = weight[0].numel() + 1, 0
    moments, products = weight.new_zeros(unknown_count, unknown_count), weight.new_zeros(unknown_count, len(weight))
    for x, error in zip(inputs, errors):
        grid = (len(error), *error.shape[2:])
        indices = torch.randperm(error[:, 0].numel(), device=x.device)[: _SAMPLE_COUNT // len(inputs)]
        image_index, row, column = torch.unravel_index(indices, grid)
        windows = _gather_windows(conv, x, image_index, row, column)
        moments.addmm_(windows.T, windows)
        products.addmm_(windows.T, error[image_index, :, row, column].float())
        sample_count += len(indices)
    diagonal = moments.diagonal()
    diagonal += diagonal * unknown_count / sample_count + 1e-3 * diagonal.mean()
    update = torch.cholesky_solve(products, torch.linalg.cholesky(moments)).T
    conv.add_to_parameters(update[:, :-1].unflatten(1, (*weight.shape[2:], -1)).permute(0, 3, 1, 2), update[:, -1])


def _is_refittable(student: TracedNetwork, node: fx.Node) -> bool:
    """Exclude the stem, which loses no input channel, and convolutions with only one output position per image."""
    if node not in student.convs or get_input_node(node).op == "placeholder" or student.shapes[node][2] == 1:
        return False
    weight, _ = student.convs[node].get_folded_parameters(student.shapes[get_input_node(node)][2])
    return weight[0].numel() <= _MAX_UNKNOWN_COUNT


def _find_shortcuts(student: TracedNetwork, node: fx.Node) -> list[fx.Node]:
    """Return the earlier nodes whose outputs are added to the output of `node`."""
    operands = (operand for user in node.users if user.target is operator.add for operand in user.all_input_nodes)
    return [operand for operand in operands if operand < node and student.shapes[operand] == student.shapes[node]]


@torch.no_grad()
def refit_convolutions(
    student: TracedNetwork,
    groups: ChannelGroups,
    retained: RetainedChannels,
    batches: Iterable[Tensor],
    dtype: torch.dtype | None,
) -> None:
    """Fit each convolution of `student` to the teacher's output, or to the sum if it ends a residual branch."""
    teacher_nodes = dict(zip(student.module.graph.nodes, groups.traced.module.graph.nodes))
    run_pairs = [[_StepwiseRun(traced, batch, dtype) for traced in (student, groups.traced)] for batch in batches]

    def iter_errors(nodes: list[fx.Node]) -> Iterator[Tensor]:
        channels = groups.get_retained_channels(teacher_nodes[nodes[0]], retained)
        for student_run, teacher_run in run_pairs:
            errors = [teacher_run.env[teacher_nodes[node]][:, channels] - student_run.env[node] for node in nodes]
            yield torch.stack(errors).sum(0)

    for node in track_progress(teacher_nodes, "Refitting", unit="node"):
        for student_run, teacher_run in run_pairs:
            student_run.evaluate_node(node)
            teacher_run.evaluate_node(teacher_nodes[node])
        if _is_refittable(student, node):
            inputs = [student_run.env[get_input_node(node)] for student_run, _ in run_pairs]
            _correct_weights(student.convs[node], inputs, iter_errors([node, *_find_shortcuts(student, node)]))
            for student_run, _ in run_pairs:
                student_run.evaluate_node(node)
        for student_run, teacher_run in run_pairs:
            student_run.release_inputs(node)
            teacher_run.release_inputs(teacher_nodes[node])
