"""How an FP16 or INT8 graph is serialized, so that third-party runtimes interpret it correctly.

In memory, the graph follows the conventions of NVIDIA's tools, and our builders receive that form. Both forms have the
same arithmetic.
"""

import numpy as np

from .ir import Graph, GraphEditor

MAX_PAIR_SUM = 128
"""x86 without VNNI sums the products of two adjacent input channels in 16 bits, which fit 255 times this value."""
_UNBIASED, _QUANTIZED, _WIDENED = "/unbiased", "/q", "/widened"


def compute_max_pair_sum(weight: np.ndarray) -> np.ndarray:
    """Return, per output channel of `weight`, the largest magnitude of one weight or of an adjacent pair's sum."""
    weight = weight.astype(np.float32, copy=False)
    max_magnitude = np.abs(weight).max((1, 2, 3))
    if weight.shape[1] % 2:  # Kernels differ in which value they pair with the last channel.
        return 2 * max_magnitude
    return np.maximum(max_magnitude, np.abs(weight[:, 0::2] + weight[:, 1::2]).max((1, 2, 3)))


def _unfuse_biases(graph: Graph) -> Graph:
    """ONNX Runtime converts a convolution's fused bias to INT32 by dividing it by the product of two scales.

    It computes in the dtype of the scales. In FP16, the product underflows and the quotient overflows.
    """
    edit = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        if graph.get_producer(conv.inputs[1], "DequantizeLinear") and len(conv.inputs) > 2:
            unbiased = edit.add_node("Conv", conv.name + _UNBIASED, *conv.inputs[:2], **conv.attrs)
            edit.add_node("Add", conv.name, unbiased, graph.constants[conv.inputs[2]].reshape(1, -1, 1, 1))
    return edit.build_graph()


def _fuse_biases(graph: Graph) -> Graph:
    edit = GraphEditor(graph)
    for add in graph.find_nodes("Add"):
        if conv := graph.get_producer(add.name + _UNBIASED, "Conv"):
            edit.add_node("Conv", add.name, *conv.inputs, graph.constants[add.inputs[1]].ravel(), **conv.attrs)
    return edit.build_graph()


def _quantize_before_concats(graph: Graph) -> Graph:
    """OpenVINO converts a signed Q/DQ pair to unsigned. Next to a Concat, it then uses [-128, 127] as the real range.

    That gives a quantization step of 1. A Concat of integer tensors leaves it nothing to convert.
    """
    edit = GraphEditor(graph)

    def add_quantize(output: str, name: str, qparams: tuple[str, ...]) -> str:
        if not (concat := graph.get_producer(name, "Concat")):
            return edit.add_node("QuantizeLinear", output, name, *qparams)
        inputs = [add_quantize(f"{name}{_QUANTIZED}{index}", x, qparams) for index, x in enumerate(concat.inputs)]
        return edit.add_node("Concat", name + _QUANTIZED, *inputs, **concat.attrs)

    for node in graph.find_nodes("QuantizeLinear"):
        if graph.get_producer(node.inputs[0], "Concat"):
            add_quantize(node.name, node.inputs[0], node.inputs[1:])
    return edit.build_graph()


def _quantize_after_concats(graph: Graph) -> Graph:
    edit = GraphEditor(graph)

    def get_float_source(name: str) -> tuple[str, tuple[str, ...]]:
        node = graph.producers[name]
        if node.op == "QuantizeLinear":
            return node.inputs[0], node.inputs[1:]
        sources, input_qparams = zip(*map(get_float_source, node.inputs))
        return edit.add_node("Concat", name.removesuffix(_QUANTIZED), *sources, **node.attrs), input_qparams[0]

    for node in graph.find_nodes("DequantizeLinear"):
        if concat := graph.get_producer(node.inputs[0], "Concat"):
            source, qparams = get_float_source(concat.name)
            edit.add_node("QuantizeLinear", concat.name, source, *qparams)
    return edit.build_graph()


def quantize_from_fp32(graph: Graph) -> Graph:
    """Older ONNX Runtime versions, including 1.22, truncate FP16 values when quantizing, but round FP32 values."""
    edit = GraphEditor(graph)
    for node in graph.find_nodes("QuantizeLinear"):
        if (scale := graph.constants[node.inputs[1]]).dtype == np.float16:
            widened = edit.add_cast(node.name + _WIDENED, node.inputs[0], np.float32)
            edit.replace_inputs(node, (widened, scale.astype(np.float32), *node.inputs[2:]))
    return edit.build_graph()


def _quantize_from_fp16(graph: Graph) -> Graph:
    edit = GraphEditor(graph)
    for node in graph.find_nodes("QuantizeLinear"):
        if cast := graph.get_producer(node.name + _WIDENED, "Cast"):
            edit.replace_inputs(
                node, (cast.inputs[0], graph.constants[node.inputs[1]].astype(np.float16), *node.inputs[2:])
            )
    return edit.build_graph()


def _convert_prelu_to_leaky_relu(graph: Graph) -> Graph:
    """OpenCV reads an FP16 PRelu slope as FP32, so two of the four bytes come from past the end of the buffer."""
    edit = GraphEditor(graph)
    for node in graph.find_nodes("PRelu"):
        if (slope := graph.constants[node.inputs[1]]).dtype == np.float16 and slope.size == 1:
            edit.add_node("LeakyRelu", node.name, node.inputs[0], alpha=slope.item())
    return edit.build_graph()


def _convert_leaky_relu_to_prelu(graph: Graph) -> Graph:
    edit = GraphEditor(graph)
    for node in graph.find_nodes("LeakyRelu"):
        edit.add_node("PRelu", node.name, node.inputs[0], np.full((1, 1, 1, 1), node.attrs["alpha"], np.float16))
    return edit.build_graph()


def _uses_portable_format(graph: Graph) -> bool:
    return graph.metadata.portable and not graph.metadata.cpu_form


def to_portable(graph: Graph) -> Graph:
    if not _uses_portable_format(graph):
        return graph
    return _convert_prelu_to_leaky_relu(quantize_from_fp32(_quantize_before_concats(_unfuse_biases(graph))))


def from_portable(graph: Graph) -> Graph:
    if not _uses_portable_format(graph):
        return graph
    return _fuse_biases(_quantize_after_concats(_quantize_from_fp16(_convert_leaky_relu_to_prelu(graph))))
