"""Self-attention over the spatial positions of a feature map."""

from typing import NamedTuple

import numpy as np

from ..ir import BATCH, Graph, GraphEditor, Node, make_int64_array


class AttentionInputs(NamedTuple):
    """The feature maps that are flattened into the query, key and value."""

    query: str
    key: str
    value: str


def find_attention(graph: Graph, reshape: Node) -> AttentionInputs | None:
    """Match reshape(value @ softmax(queryᵀ @ key)ᵀ), ending at the node `reshape`. Cast nodes may occur anywhere."""

    def match_inputs(name: str, op: str, **attrs: object) -> tuple[str, ...]:
        node = graph.get_producer(graph.skip_casts(name), op)
        if not node or any(node.attrs.get(key) != value for key, value in attrs.items()):
            raise LookupError
        return node.inputs

    try:
        value, weights = match_inputs(match_inputs(reshape.name, "Reshape")[0], "MatMul")
        (weights,) = match_inputs(weights, "Transpose", perm=[0, 2, 1])
        query, key = match_inputs(match_inputs(weights, "Softmax", axis=-1)[0], "MatMul")
        (query,) = match_inputs(query, "Transpose", perm=[0, 2, 1])
        flattened = query, key, value
        attention = AttentionInputs(*(graph.skip_casts(match_inputs(name, "Reshape")[0]) for name in flattened))
    except LookupError:
        return None
    keeps_channels = all(
        graph.get_shape(flat)[1] == graph.get_shape(name)[1] for flat, name in zip(flattened, attention)
    )
    return attention if keeps_channels and graph.get_shape(attention.value) == graph.get_shape(reshape.name) else None


def attention_as_heads(graph: Graph) -> Graph:
    """TensorRT fuses attention that has a transformer's layout: tokens in rows, and heads of equal dimension.

    So split the value into heads of the query's dimension, and repeat the query and key for each head.
    """
    edit = GraphEditor(graph)
    for reshape in graph.find_nodes("Reshape"):
        attention = find_attention(graph, reshape)
        convs = [conv for name in attention or () if (conv := graph.get_producer(name, "Conv"))]
        if not attention or len(convs) < 3 or len({conv.inputs[0] for conv in convs}) > 1:
            continue
        (_, channels, height, width), head_dim = graph.get_shape(reshape.name), graph.get_shape(attention.query)[1]
        if channels % head_dim or any(graph.get_shape(conv.inputs[1])[2:] != (1, 1) for conv in convs):
            continue
        name, x, head_count = reshape.name, convs[0].inputs[0], channels // head_dim
        tokens = edit.add_node(
            "Reshape", f"{name}/flat", x, make_int64_array(BATCH, graph.get_shape(x)[1], height * width)
        )
        tokens = edit.add_node("Transpose", f"{name}/tokens", tokens, perm=[0, 2, 1])
        qkv = []
        for conv, perm in zip(convs, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])):
            weight, bias = graph.get_weight_and_bias(conv)
            repeats = channels // len(weight)
            projected = edit.add_node("MatMul", f"{conv.name}/rows", tokens, np.tile(weight[:, :, 0, 0].T, repeats))
            projected = edit.add_node("Add", f"{conv.name}/biased", projected, np.tile(bias, repeats))
            head_shape = make_int64_array(BATCH, height * width, head_count, head_dim)
            projected = edit.add_node("Reshape", f"{conv.name}/cut", projected, head_shape)
            qkv.append(edit.add_node("Transpose", f"{conv.name}/heads", projected, perm=perm))
        weights = edit.add_node(
            "Softmax", f"{name}/weights", edit.add_node("MatMul", f"{name}/scores", *qkv[:2]), axis=-1
        )
        attended = edit.add_node("MatMul", f"{name}/attended", weights, qkv[2])
        attended = edit.add_node("Transpose", f"{name}/planes", attended, perm=[0, 1, 3, 2])
        edit.add_node("Reshape", name, attended, make_int64_array(BATCH, channels, height, width))
    return edit.build_graph()
