"""Exact rewrites of an FP16 or INT8 graph for the NHWC kernels."""

import numpy as np

from ...graph.ir import Graph, GraphEditor, make_int64_array
from ...graph.passes.merge import merge_siblings


def hoist_quantization(graph: Graph) -> Graph:
    """Quantization commutes with Concat and MaxPool, so their producers can write INT8 in place."""
    editor = GraphEditor(graph)
    for node in graph.find_nodes("QuantizeLinear"):
        source = graph.producers.get(node.inputs[0])
        if source and source.op in ("Concat", "MaxPool") and graph.get_sole_consumer(source.name):
            quantized_inputs = [
                editor.add_node(node.op, f"{node.name}{i}", name, *node.inputs[1:])
                for i, name in enumerate(source.inputs)
            ]
            editor.add_node(source.op, node.name, *quantized_inputs, **source.attrs)
    return editor.build_graph()


def pad_input_channels(graph: Graph) -> Graph:
    """Zero-pad convolution inputs to 4 channels: a GPU can copy an 8-byte pixel asynchronously."""
    editor = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        channels = graph.get_shape(conv.inputs[0])[1]
        if channels < 4 and conv.inputs[1] in graph.constants:
            weight, bias = graph.get_weight_and_bias(conv)
            x = editor.add_node(
                "Pad", f"{conv.name}/input", conv.inputs[0], make_int64_array(0, 0, 0, 0, 0, 4 - channels, 0, 0)
            )
            editor.replace_inputs(conv, (x, np.pad(weight, [(0, 0), (0, 4 - channels), (0, 0), (0, 0)]), bias))
    return editor.build_graph()


def rewrite_for_nhwc(graph: Graph) -> Graph:
    """Split is free in this backend, so sibling convolutions are always merged."""
    return pad_input_channels(hoist_quantization(merge_siblings(graph)))
