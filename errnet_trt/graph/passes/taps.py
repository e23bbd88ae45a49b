"""Rewrites of a 3×3 convolution's taps."""

import numpy as np

from ..ir import Graph, GraphEditor, Node, make_int64_array

_MIN_CHANNELS, _MAX_HEIGHT, _GROUP_COUNT = 512, 44, 8


def is_same_padded_3x3(graph: Graph, conv: Node) -> bool:
    """Return whether `conv` is an ungrouped 3×3 convolution whose center tap is aligned with the output pixel."""
    dilation = conv.attrs["dilations"][0]
    expected = {"strides": [1, 1], "dilations": [dilation] * 2, "pads": [dilation] * 4, "group": 1}
    return graph.get_shape(conv.inputs[1])[2:] == (3, 3) and all(conv.attrs[key] == expected[key] for key in expected)


def drop_dead_taps(graph: Graph) -> Graph:
    """Reduce a convolution to 1×1 if its dilation is at least the map size: its outer taps read only padding."""
    edit = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        if is_same_padded_3x3(graph, conv) and conv.attrs["dilations"][0] >= max(graph.get_shape(conv.name)[2:]):
            weight, bias = graph.get_weight_and_bias(conv)
            edit.add_conv(conv.name, conv.inputs[0], weight[:, :, 1:2, 1:2], bias)
    return edit.build_graph()


def _find_long_reductions(graph: Graph) -> list[Node]:
    """Return the 3×3 convolutions with few output pixels and a long reduction, which leave most of a GPU idle."""
    return [
        conv
        for conv in graph.find_nodes("Conv")
        if is_same_padded_3x3(graph, conv)
        and graph.get_shape(conv.name)[2] <= _MAX_HEIGHT
        and graph.get_shape(conv.inputs[0])[1] >= max(_MIN_CHANNELS, 2 * graph.get_shape(conv.name)[1])
    ]


def _add_sum(edit: GraphEditor, output: str, terms: list[str], bias: np.ndarray) -> None:
    total = terms[0]
    for index, term in enumerate(terms[1:]):
        total = edit.add_node("Add", f"{output}/sum{index}", total, term)
    edit.add_node("Add", output, total, bias.reshape(1, -1, 1, 1))


def split_long_sums_by_tap(graph: Graph) -> Graph:
    """Use a 1×1 convolution with 9× the channels, then a shifted sum: 9× the tiles, each with 1/9 of the reduction."""
    edit = GraphEditor(graph)
    for conv in _find_long_reductions(graph):
        (weight, bias), dilation = graph.get_weight_and_bias(conv), conv.attrs["dilations"][0]
        _, channels, height, width = graph.get_shape(conv.name)
        taps = edit.add_conv(
            f"{conv.name}.taps", conv.inputs[0], weight.transpose(2, 3, 0, 1).reshape(9 * channels, -1, 1, 1)
        )
        padded = edit.add_node("Pad", f"{conv.name}.taps/pad", taps, make_int64_array(*[0, 0, dilation, dilation] * 2))
        starts = (make_int64_array(tap * channels, tap // 3 * dilation, tap % 3 * dilation) for tap in range(9))
        size = make_int64_array(channels, height, width)
        shifted = [
            edit.add_node("Slice", f"{conv.name}.taps/{tap}", padded, start, start + size, make_int64_array(1, 2, 3))
            for tap, start in enumerate(starts)
        ]
        _add_sum(edit, conv.name, shifted, bias)
    return edit.build_graph()


def split_long_sums_by_group(graph: Graph) -> Graph:
    """Shorten each long reduction with a grouped convolution over slices of the input channels, then a sum."""
    edit = GraphEditor(graph)
    for conv in _find_long_reductions(graph):
        weight, bias = graph.get_weight_and_bias(conv)
        if weight.shape[1] % _GROUP_COUNT == 0:
            grouped = np.concatenate(np.split(weight, _GROUP_COUNT, axis=1))
            attrs = {**conv.attrs, "group": _GROUP_COUNT}
            partial_sums = edit.add_conv(f"{conv.name}.groups", conv.inputs[0], grouped, **attrs)
            terms = [f"{partial_sums}/{group}" for group in range(_GROUP_COUNT)]
            edit.add_node("Split", terms, partial_sums, make_int64_array(*[len(weight)] * _GROUP_COUNT), axis=1)
            _add_sum(edit, conv.name, terms, bias)
    return edit.build_graph()
