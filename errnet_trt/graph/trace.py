"""Export of a PyTorch network to an unoptimized graph: PyTorch's exporter, then cleanup that changes no arithmetic."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch

from ..artifacts.info import ModelInfo
from ..contract import INPUT, OUTPUTS
from .ir import OPSET, Graph, GraphEditor, Node, from_proto, make_int64_array


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _make_shapes_static(graph: Graph) -> Graph:
    """Give Resize and Reshape nodes constant arguments, instead of sizes computed from the batch at run time."""
    edit = GraphEditor(graph)
    for node in graph.find_nodes("Resize"):
        exact_scales = np.divide(graph.get_shape(node.name), graph.get_shape(node.inputs[0]))
        scales = exact_scales.astype(np.float32)  # Never rounded down: a runtime computes floor(size × scale).
        scales = np.where(scales < exact_scales, np.nextafter(scales, np.float32(np.inf)), scales)
        attrs = {key: node.attrs[key] for key in ("mode", "coordinate_transformation_mode")}
        edit.add_node("Resize", node.name, node.inputs[0], "", scales, **attrs)
    for node in graph.find_nodes("Reshape"):
        edit.add_node("Reshape", node.name, node.inputs[0], np.array(graph.get_shape(node.name), np.int64))
    return edit.build_graph()


def _convert_slices_to_splits(graph: Graph) -> Graph:
    """PyTorch 2.16 exports `torch.split` as one Slice per output, where earlier versions emit one Split."""
    edit = GraphEditor(graph)
    for source in dict.fromkeys(node.inputs[0] for node in graph.find_nodes("Slice")):
        slices = [node for node in graph.consumers[source] if node.op == "Slice"]
        bounds = {node: [graph.constants[name].item() for name in node.inputs[1:]] for node in slices}
        slices.sort(key=bounds.__getitem__)
        offsets = [0, *accumulate(sizes := [graph.get_shape(node.name)[1] for node in slices])]
        split_bounds = [[start, end, 1, 1] for start, end in pairwise(offsets)]
        if offsets[-1] == graph.get_shape(source)[1] and [bounds[node] for node in slices] == split_bounds:
            edit.add_node("Split", [node.name for node in slices], source, make_int64_array(*sizes), axis=1)
    return edit.build_graph()


def _rename_nodes_by_layer(graph: Graph) -> Graph:
    """Name each convolution after its module, and every other node after the last convolution upstream of it."""
    new_names: dict[str, str] = {}
    last_conv: dict[str, tuple[int, str]] = {}
    name_counts: Counter[str] = Counter()
    for index, node in enumerate(graph.nodes):
        if node.op == "Conv":
            source = index, re.sub(r"(\.\w+)\.conv$", r"\1", node.inputs[1].removesuffix(".weight"))
        else:
            source = max((last_conv[name] for name in node.inputs if name in last_conv), default=(0, INPUT))
        prefix = source[1] if node.op == "Conv" else f"{source[1]}/{node.op.lower()}"
        for name in node.outputs:
            last_conv[name] = source
            name_counts[prefix] += 1
            if name not in graph.outputs:
                new_names[name] = prefix if name_counts[prefix] == 1 else f"{prefix}{name_counts[prefix]}"

    def rename_node(node: Node) -> Node:
        inputs, outputs = (tuple(new_names.get(name, name) for name in names) for names in (node.inputs, node.outputs))
        return replace(node, inputs=inputs, outputs=outputs)

    return replace(graph, nodes=tuple(map(rename_node, graph.nodes)))


def trace_network(network: torch.nn.Module, info: ModelInfo) -> Graph:
    """Export `network` with no passes applied. Batch norms are folded into convolutions, as in every exporter."""
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            network,
            (torch.zeros(info.get_input_shape(2)),),
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = _rename_nodes_by_layer(_convert_slices_to_splits(_make_shapes_static(from_proto(program.model_proto))))
    return graph.replace_metadata(info=info)
