"""The form of an INT8 graph that a CPU runs with integer kernels.

TensorRT requires signed inputs to each convolution and floating-point outputs. CPU kernels require unsigned tensors
throughout. Both forms have the same weights and ranges, and both use Q/DQ pairs around standard operators.
"""

from dataclasses import replace

import numpy as np

from .ir import Graph, GraphEditor, Node
from .passes.resizes import resize_by_matrices
from .portable import MAX_PAIR_SUM, compute_max_pair_sum
from .precision import convert_fp16_to_fp32


def _strip_fp16_and_activation_qdq(graph: Graph) -> Graph:
    """Convert `graph` to FP32 and remove the Q/DQ pairs of its activations. Those of the weights remain."""
    graph = convert_fp16_to_fp32(graph)
    aliases = {
        node.name: quantize.inputs[0]
        for node in graph.find_nodes("DequantizeLinear")
        if (quantize := graph.get_producer(node.inputs[0], "QuantizeLinear"))
    }
    nodes = (replace(node, inputs=tuple(aliases.get(name, name) for name in node.inputs)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes)).extract_subgraph(graph.outputs)


def _move_pool_before_relu(graph: Graph) -> Graph:
    """After a floating-point layer, ONNX Runtime would hoist a Q/DQ pair above the pool and use a far slower kernel."""
    edit = GraphEditor(graph)
    for pool in graph.find_nodes("MaxPool"):
        relu = graph.get_producer(pool.inputs[0], "Relu")
        if relu and graph.get_sole_consumer(relu.name) and relu.inputs[0] not in graph.metadata.int8_layers:
            edit.add_node("Relu", pool.name, edit.add_node(pool.op, f"{pool.name}/signed", *relu.inputs, **pool.attrs))
    return edit.build_graph()


def _find_unquantized_tensors(graph: Graph) -> set[str]:
    """Return each `kept_fp16` layer's inputs, back to the previous convolutions: quantizing them negates its FP16."""
    tensors: set[str] = set()
    pending = [graph.producers[name].inputs[0] for name in graph.metadata.kept_fp16 if name in graph.producers]
    while pending:
        node = graph.producers.get(name := pending.pop())
        if node and node.op != "DequantizeLinear" and name not in tensors:
            tensors.add(name)
            pending += () if node.op == "Conv" else node.inputs
    return tensors


class _CpuLowering:
    def __init__(self, graph: Graph, may_saturate: bool) -> None:
        self.graph, self.edit, self.ranges = graph, GraphEditor(graph), graph.metadata.ranges
        self.may_saturate = may_saturate
        self.dequantized: dict[str, str] = {}
        """Maps each quantized tensor to the output of its Q/DQ pair."""

    def get_qparams(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return scale and zero point. A Concat input uses the Concat's, unless a fused ReLU would pass negatives."""
        concat = self.graph.get_sole_consumer(name, "Concat")
        uses_concat_range = concat and not (self.graph.get_producer(name, "Relu") and self.ranges[concat.name][0] < 0)
        low, high = self.ranges[concat.name if concat and uses_concat_range else name]
        scale = (high - low) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def add_qdq(self, name: str, source: str, output: str) -> str:
        quantized = self.edit.add_node("QuantizeLinear", f"{name}/u8", source, *self.get_qparams(name))
        self.dequantized[name] = self.edit.add_node("DequantizeLinear", output, quantized, *self.get_qparams(name))
        return output

    def get_or_add_qdq(self, name: str) -> str:
        return self.dequantized.get(name) or self.add_qdq(name, name, f"{name}/dq")

    def quantize_node(self, node: Node, *inputs: str) -> None:
        """Add a Q/DQ pair after `node`. A following ReLU is fused: quantizing to a range from zero is equivalent."""
        name = (self.graph.get_sole_consumer(node.name, "Relu") or node).name
        self.add_qdq(name, self.edit.add_node(node.op, f"{node.name}/int8", *inputs, **node.attrs), name)

    def quantize_conv(self, conv: Node, weight_dq: Node) -> None:
        int_weight, scale, zero_point = (self.graph.constants[name] for name in weight_dq.inputs)
        if self.may_saturate and compute_max_pair_sum(int_weight).max() > MAX_PAIR_SUM:  # uint8 is slower, but exact.
            int_weight, zero_point = (values.view(np.uint8) ^ 128 for values in (int_weight, zero_point))
        weight = self.edit.add_node("DequantizeLinear", weight_dq.name, int_weight, scale, zero_point, axis=0)
        bias_scale = self.get_qparams(conv.inputs[0])[0] * scale
        int_bias = np.rint(self.graph.constants[conv.inputs[2]] / bias_scale.astype(np.float64))
        int_bias = int_bias.clip(-(2**30), 2**30).astype(np.int32)
        bias = self.edit.add_node("DequantizeLinear", f"{conv.name}/bias", int_bias, bias_scale, axis=0)
        self.quantize_node(conv, self.get_or_add_qdq(conv.inputs[0]), weight, bias)

    def lower_node(self, node: Node) -> None:
        if node.op == "Conv" and (weight_dq := self.graph.get_producer(node.inputs[1], "DequantizeLinear")):
            self.quantize_conv(node, weight_dq)
        elif (
            node.op in ("Add", "Mul", "Concat")
            and any(name in self.dequantized for name in node.inputs)
            and all(name in self.ranges for name in node.inputs)
        ):
            self.quantize_node(node, *map(self.get_or_add_qdq, node.inputs))


def to_cpu_form(graph: Graph) -> Graph:
    """Return a graph that is correct on any processor. Format 1 weights that could saturate become unsigned."""
    if graph.metadata.cpu_form:
        return graph
    # ONNX Runtime pads a one-channel map to sixteen before it resizes it.
    fp32_graph = resize_by_matrices(_move_pool_before_relu(_strip_fp16_and_activation_qdq(graph)))
    lowering, unquantized = _CpuLowering(fp32_graph, not graph.metadata.portable), _find_unquantized_tensors(fp32_graph)
    for node in fp32_graph.nodes:
        if node.name not in unquantized:
            lowering.lower_node(node)
    return lowering.edit.build_graph().replace_metadata(cpu_form=True)
