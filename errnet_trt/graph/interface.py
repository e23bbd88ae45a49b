"""Transformations of a graph's inputs and outputs."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ..contract import INPUT, MEAN, STD
from .ir import BATCH, Graph, GraphEditor, TensorSpec

NCHW_IMAGE = "image/planes"


def select_outputs(graph: Graph, outputs: Collection[str]) -> Graph:
    retained_outputs = tuple(name for name in graph.outputs if name in outputs)
    return graph.extract_subgraph(retained_outputs).replace_info(outputs=retained_outputs)


def add_nhwc_to_nchw(edit: GraphEditor) -> str:
    return edit.add_node("Transpose", NCHW_IMAGE, edit.add_cast("image/float", INPUT, np.float32), perm=[0, 3, 1, 2])


def convert_input_to_uint8(graph: Graph) -> Graph:
    """Make `graph` accept uint8 pixels and normalize them itself, which cuts the host-to-device transfer to a quarter.

    Normalization is not folded into the stem, whose zero padding represents the mean color.
    """
    mean, std = (np.reshape(values, (1, 3, 1, 1)) for values in (MEAN, STD))
    edit = GraphEditor(graph)
    x = edit.add_node("Mul", "image/scaled", add_nhwc_to_nchw(edit), (1 / (255 * std)).astype(np.float32))
    x = edit.add_node("Sub", "image/normalised", x, (mean / std).astype(np.float32))
    for node in graph.consumers[INPUT]:
        edit.replace_inputs(node, (x if name == INPUT else name for name in node.inputs))
    _, channels, height, width = graph.get_shape(INPUT)
    spec = TensorSpec(np.dtype(np.uint8), (BATCH, height, width, channels))
    return replace(edit.build_graph(), inputs={INPUT: spec}).replace_info(input="uint8")
