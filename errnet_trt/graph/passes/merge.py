"""Passes that merge convolutions into fewer, wider ones."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..ir import Graph, GraphEditor, Node, make_int64_array
from .concat_weights import add_concat_conv, split_weight_by_input


def _group_siblings(graph: Graph, convs: Iterable[Node]) -> list[list[Node]]:
    """Return the groups of `convs` that have the same input, kernel size, strides, dilations and padding."""
    groups = defaultdict(list)
    for conv in convs:
        if conv.attrs["group"] == 1:
            window = [conv.attrs[key] for key in ("strides", "dilations", "pads")], graph.get_shape(conv.inputs[1])[2:]
            groups[conv.inputs[0], str(window)].append(conv)
    return [group for group in groups.values() if len(group) > 1]


def _add_merged_conv(edit: GraphEditor, group: list[Node]) -> str:
    module = group[0].name.rpartition(".")[0]
    name = "+".join([group[0].name, *(conv.name.removeprefix(f"{module}.") for conv in group[1:])])
    weights, biases = zip(*map(edit.graph.get_weight_and_bias, group))
    return edit.add_conv(name, group[0].inputs[0], np.concatenate(weights), np.concatenate(biases), **group[0].attrs)


def merge_concatenated_siblings(graph: Graph) -> Graph:
    """Merge sibling branches whose outputs are concatenated, and reorder the consumer's weights to match."""
    edit = GraphEditor(graph)
    for consumer in graph.find_nodes("Conv"):
        weights = split_weight_by_input(graph, consumer)
        relus = (graph.get_producer(name, "Relu") for name in weights if graph.get_sole_consumer(name))
        relu_names = {
            conv: relu.name for relu in relus if relu and (conv := graph.get_producer(relu.inputs[0], "Conv"))
        }
        groups = _group_siblings(graph, relu_names)
        for group in groups:
            merged = _add_merged_conv(edit, group)
            weight = np.concatenate([weights.pop(relu_names[conv]) for conv in group], 1)
            weights[edit.add_node("Relu", f"{merged}/relu", merged)] = weight
        if groups:
            add_concat_conv(edit, consumer.name, consumer, weights, graph.get_weight_and_bias(consumer)[1])
    return edit.build_graph()


def merge_siblings(graph: Graph) -> Graph:
    """Merge sibling convolutions (such as query, key and value) into one convolution and a Split."""
    edit = GraphEditor(graph)
    float_convs = (conv for conv in graph.find_nodes("Conv") if conv.inputs[1] in graph.constants)
    # Skip a convolution that feeds an Add: the Add could no longer be fused into it.
    for group in _group_siblings(
        graph, (conv for conv in float_convs if not graph.get_sole_consumer(conv.name, "Add"))
    ):
        split_sizes = make_int64_array(*(graph.get_shape(conv.name)[1] for conv in group))
        edit.add_node("Split", (conv.name for conv in group), _add_merged_conv(edit, group), split_sizes, axis=1)
    return edit.build_graph()


def merge_projection_shortcuts(graph: Graph) -> Graph:
    """Merge two summed 1×1 convolutions into one over both inputs, which saves a kernel and storing the shortcut."""
    edit = GraphEditor(graph)
    for add in graph.find_nodes("Add"):
        convs = [
            conv for name in add.inputs if (conv := graph.get_producer(name, "Conv")) and graph.get_sole_consumer(name)
        ]
        is_pointwise = (
            graph.get_shape(c.inputs[1])[2:] == (1, 1) and c.attrs["group"] == 1 and not any(c.attrs["pads"])
            for c in convs
        )
        if len(convs) < 2 or not all(is_pointwise) or graph.get_shape(convs[0].name) != graph.get_shape(convs[1].name):
            continue
        inputs = []
        for conv in convs:
            x, strides = conv.inputs[0], conv.attrs["strides"]
            if strides != [1, 1]:
                bounds = (
                    make_int64_array(0, 0),
                    make_int64_array(*graph.get_shape(x)[2:]),
                    make_int64_array(2, 3),
                    make_int64_array(*strides),
                )
                x = edit.add_node("Slice", f"{conv.name}/sampled", x, *bounds)
            inputs.append(x)
        weights, biases = zip(*map(graph.get_weight_and_bias, convs))
        concatenated = edit.add_node("Concat", f"{add.name}/input", *inputs, axis=1)
        edit.add_conv(add.name, concatenated, np.concatenate(weights, 1), biases[0] + biases[1])
    return edit.build_graph()
