"""Resizes between fixed sizes."""

import numpy as np

from ..ir import Graph, GraphEditor, Node


def is_aligned_bilinear(resize: Node) -> bool:
    return (resize.attrs.get("mode"), resize.attrs.get("coordinate_transformation_mode")) == ("linear", "align_corners")


def _make_resize_matrix(in_size: int, out_size: int) -> np.ndarray:
    """Return the [`out_size`, `in_size`] matrix of linear interpolation weights, with aligned corners."""
    positions = np.linspace(0, in_size - 1, out_size)
    return np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(in_size))).astype(np.float32)


def resize_by_matrices(graph: Graph) -> Graph:
    """Replace each bilinear resize of a one-channel map with a left and a right product by constant matrices."""
    edit = GraphEditor(graph)
    for resize in filter(is_aligned_bilinear, graph.find_nodes("Resize")):
        (_, channels, *in_size), out_size = graph.get_shape(resize.inputs[0]), graph.get_shape(resize.name)[2:]
        if channels == 1:
            vertical, horizontal = map(_make_resize_matrix, in_size, out_size)
            resized_rows = edit.add_node("MatMul", f"{resize.name}/rows", resize.inputs[0], horizontal.T)
            edit.add_node("MatMul", resize.name, vertical, resized_rows)
    return edit.build_graph()
