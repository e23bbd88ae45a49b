"""Passes that remove computation from the critical path after a unit's gate, which is its last available input."""

from ..ir import Graph, GraphEditor
from .concat_weights import add_concat_conv, split_weight_by_input


def _match_gated_product(graph: Graph, name: str) -> tuple[str, str] | None:
    """Return (gate, features) if `name` is the product of a one-channel map and a multi-channel map."""
    if product := graph.get_producer(name, "Mul"):
        for gate, features in (product.inputs, product.inputs[::-1]):
            if graph.get_shape(gate)[1:2] == (1,) and graph.get_shape(features) == graph.get_shape(
                name
            ) != graph.get_shape(gate):
                return gate, features
    return None


def separate_ungated_inputs(graph: Graph) -> Graph:
    """The edge half of a unit's first convolution depends on no gate, so it can run concurrently with the encoder."""
    edit = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        weights = split_weight_by_input(graph, conv)
        gated = {name: weights.pop(name) for name in list(weights) if _match_gated_product(graph, name)}
        if gated and weights:
            bias = graph.get_weight_and_bias(conv)[1]
            ungated_output = add_concat_conv(edit, f"{conv.name}.ungated", conv, weights, bias)
            gated_output = add_concat_conv(edit, f"{conv.name}.gated", conv, gated, 0 * bias)
            edit.add_node("Add", conv.name, gated_output, ungated_output)
    return edit.build_graph()


def convolve_before_gates(graph: Graph) -> Graph:
    """A gate is one scalar per pixel, so it commutes with a 1×1 convolution that has no bias."""
    edit = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        weight, bias = graph.get_weight_and_bias(conv)
        factors = _match_gated_product(graph, conv.inputs[0])
        is_pointwise = weight.shape[2:] == (1, 1) and conv.attrs["strides"] == [1, 1] and not any(conv.attrs["pads"])
        if factors and is_pointwise and not bias.any():
            edit.add_node(
                "Mul", conv.name, factors[0], edit.add_conv(f"{conv.name}.early", factors[1], weight, **conv.attrs)
            )
    return edit.build_graph()
