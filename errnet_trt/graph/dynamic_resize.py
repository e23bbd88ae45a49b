"""Pillow's resize as graph nodes, for `export --input photo`. In memory, the graph has a fixed-size uint8 input.

ONNX's Resize can antialias, but OpenVINO silently ignores that attribute. Two matrix products are unambiguous, and the
matrices are computed from the input shape.
"""

from dataclasses import replace

import numpy as np

from ..contract import INPUT, INPUT_SIZE
from .interface import NCHW_IMAGE, add_nhwc_to_nchw
from .ir import BATCH, HEIGHT, WIDTH, Graph, GraphEditor, TensorSpec, make_int64_array


def _add_resize_weights(edit: GraphEditor, name: str, axis: int) -> str:
    """Add the [352, length] triangle filter for `axis`, with a radius of the larger of an input and an output pixel.

    Coordinates are integers, in units of 1/704 input pixel, so that a runtime that computes in 16 bits preserves them.
    """

    def add_node(op: str, suffix: str, *inputs: str | np.ndarray, **attrs: object) -> str:
        return edit.add_node(op, f"{name}/{suffix}", *inputs, **attrs)

    def to_int32(value: object) -> np.ndarray:
        return np.array(value, np.int32)

    length = edit.add_cast(
        f"{name}/length", add_node("Gather", "size", "photo/shape", np.array(axis, np.int64)), np.int32
    )
    radius = add_node("Mul", "reach", add_node("Max", "larger", length, to_int32(INPUT_SIZE)), to_int32(2))
    end = add_node("Mul", "end", length, to_int32(2 * INPUT_SIZE))
    input_centers = add_node("Range", "inputs", to_int32(INPUT_SIZE), end, to_int32(2 * INPUT_SIZE))
    output_centers = add_node("Mul", "outputs", to_int32(2 * np.arange(INPUT_SIZE)[:, None] + 1), length)
    distance = add_node("Abs", "distance", add_node("Sub", "offset", input_centers, output_centers))
    margin = add_node("Sub", "nearness", radius, distance)
    triangle = add_node("Relu", "triangle", edit.add_cast(f"{name}/float", margin, np.float32))
    return add_node("Div", "weights", triangle, add_node("ReduceSum", "sum", triangle, make_int64_array(1), keepdims=1))


def _add_rounding(edit: GraphEditor, output: str, x: str) -> str:
    """Round `x` half up, as Pillow does after each of its two passes."""
    return edit.add_node("Floor", output, edit.add_node("Add", f"{x}/half", x, np.array(0.5, np.float32)))


def add_dynamic_resize(graph: Graph) -> Graph:
    if graph.info.input != "photo":
        return graph
    edit = GraphEditor(graph)
    edit.add_node("Shape", "photo/shape", INPUT)
    x = edit.add_cast("photo/float", edit.add_node("Transpose", "photo/planes", INPUT, perm=[0, 3, 1, 2]), np.float32)
    column_weights = edit.add_node(
        "Transpose", "photo/across", _add_resize_weights(edit, "photo/columns", 2), perm=[1, 0]
    )
    x = _add_rounding(edit, "photo/narrowed", edit.add_node("MatMul", "photo/wide", x, column_weights))
    _add_rounding(
        edit, NCHW_IMAGE, edit.add_node("MatMul", "photo/tall", _add_resize_weights(edit, "photo/rows", 1), x)
    )
    return replace(edit.build_graph(), inputs={INPUT: TensorSpec(np.dtype(np.uint8), (BATCH, HEIGHT, WIDTH, 3))})


def remove_dynamic_resize(graph: Graph) -> Graph:
    if graph.info.input != "photo":
        return graph
    add_nhwc_to_nchw(edit := GraphEditor(graph))
    return replace(
        edit.build_graph(), inputs={INPUT: TensorSpec(np.dtype(np.uint8), (BATCH, INPUT_SIZE, INPUT_SIZE, 3))}
    )
