"""Conversion of an FP16 or INT8 graph back to FP32 arithmetic."""

from dataclasses import replace

import numpy as np

from .ir import Graph


def convert_fp16_to_fp32(graph: Graph) -> Graph:
    """Convert every FP16 tensor and constant in `graph` to FP32, including quantization scales. Q/DQ pairs remain."""

    def is_float_cast(op: str, source: str) -> bool:
        return op == "Cast" and graph.specs[source].dtype.kind == "f"

    aliases = {
        node.name: node.inputs[0]
        for node in graph.nodes
        if is_float_cast(node.op, node.inputs[0]) and node.name not in graph.outputs
    }

    def resolve_alias(name: str) -> str:
        return resolve_alias(aliases[name]) if name in aliases else name

    nodes = (
        replace(node, op="Identity", attrs={}) if is_float_cast(node.op, node.inputs[0]) else node
        for node in graph.nodes
        if node.name not in aliases
    )
    return replace(
        graph,
        nodes=tuple(replace(node, inputs=tuple(map(resolve_alias, node.inputs))) for node in nodes),
        constants={name: v.astype(np.float32) if v.dtype == np.float16 else v for name, v in graph.constants.items()},
    )
