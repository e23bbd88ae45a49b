"""A convolution over a concatenation, represented as one weight slice per concatenated input."""

import numpy as np

from ..ir import Graph, GraphEditor, Node


def split_weight_by_input(graph: Graph, conv: Node) -> dict[str, np.ndarray]:
    """Return a weight slice per input, or {} unless `conv` is the sole consumer of a duplicate-free channel Concat."""
    concat = graph.get_producer(conv.inputs[0], "Concat")
    if not concat or concat.attrs["axis"] != 1 or not graph.get_sole_consumer(concat.name) or conv.attrs["group"] != 1:
        return {}
    ends = np.cumsum([graph.get_shape(name)[1] for name in concat.inputs])
    weights = dict(zip(concat.inputs, np.split(graph.get_weight_and_bias(conv)[0], ends[:-1], axis=1)))
    return weights if len(weights) == len(concat.inputs) else {}


def add_concat_conv(
    edit: GraphEditor, output: str, conv: Node, weights: dict[str, np.ndarray], bias: np.ndarray
) -> str:
    """Add a convolution with the attributes of `conv`, over the tensors that are the keys of `weights`."""
    x = edit.add_node("Concat", f"{output}/input", *weights, axis=1) if len(weights) > 1 else next(iter(weights))
    return edit.add_conv(output, x, np.concatenate(list(weights.values()), 1), bias, **conv.attrs)
