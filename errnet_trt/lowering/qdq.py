"""Inserts explicit Q/DQ pairs where TensorRT fuses them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..graph.ir import Graph, GraphEditor, Node
from ..graph.portable import compute_max_pair_sum
from .thresholds import QUANT_MAX


@dataclass(frozen=True)
class CalibrationStatistics:
    """Calibration statistics, keyed by tensor name."""

    ranges: Mapping[str, tuple[float, float]]
    means: Mapping[str, np.ndarray]
    peaks: Mapping[str, float] = field(default_factory=dict)


def find_quantizable_convs(graph: Graph, keep_fp32: Collection[str] = ()) -> list[str]:
    """Return the convolutions to quantize. Excludes `keep_fp32`, and the stem, heads, pooled branch and attention,
    which cost little compute and have high quantization error."""

    def should_quantize(conv: Node) -> bool:
        output_channels, input_channels = graph.get_shape(conv.inputs[1])[:2]
        is_reshaped = any(consumer.op == "Reshape" for consumer in _get_consumers_through_split(graph, conv.name))
        return (
            min(input_channels, output_channels) >= 16 and graph.get_shape(conv.name)[2:] != (1, 1) and not is_reshaped
        )

    return [conv.name for conv in graph.find_nodes("Conv") if conv.name not in keep_fp32 and should_quantize(conv)]


def _get_consumers_through_split(graph: Graph, name: str) -> list[Node]:
    split = graph.get_sole_consumer(name, "Split")
    return [consumer for output in (split.outputs if split else (name,)) for consumer in graph.consumers[output]]


def compute_fp16_scale(limit: np.ndarray | float) -> np.ndarray:
    """Return `limit` / 127, rounded up to a normal FP16 number: a runtime may flush a subnormal one to zero."""
    exact_scale = np.maximum(np.asarray(limit, np.float64) / QUANT_MAX, np.finfo(np.float16).smallest_normal)
    scale = exact_scale.astype(np.float16)
    return np.where(scale < exact_scale, np.nextafter(scale, np.float16(np.inf)), scale).astype(np.float32)


def _find_projection_shortcuts(graph: Graph, layers: Collection[str]) -> list[str]:
    """Return the shallower input of each sum of two INT8 `layers`. The deeper one fuses the sum into its kernel."""
    depth: dict[str, int] = {}
    for node in graph.nodes:
        depth |= dict.fromkeys(node.outputs, 1 + max(depth.get(name, 0) for name in node.inputs))
    add_nodes = (node for node in graph.find_nodes("Add") if all(name in layers for name in node.inputs))
    return [min(node.inputs, key=depth.__getitem__) for node in add_nodes]


def _compute_bias_shift(graph: Graph, conv: Node, rounding_error: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the mean shift per output channel caused by the weights' `rounding_error`, for bias correction."""
    kernel_size = rounding_error.shape[2]
    offsets = np.abs(np.arange(kernel_size) - kernel_size // 2) * conv.attrs["dilations"][0]
    coverage = (1 - offsets / graph.get_shape(conv.inputs[0])[2]).clip(0)  # The fraction of reads that are not padding.
    tap_coverage = np.outer(coverage, coverage).astype(np.float32).ravel()
    channel_errors = rounding_error.reshape(*rounding_error.shape[:2], -1) @ tap_coverage
    groups = conv.attrs["group"]
    shifts = channel_errors.reshape(groups, -1, rounding_error.shape[1]) * means.reshape(groups, 1, -1)
    return shifts.sum(2).astype(np.float32).ravel()


def insert_qdq(graph: Graph, statistics: CalibrationStatistics, layers: Collection[str]) -> Graph:
    """Quantize `layers` to symmetric INT8: activations per tensor, weights per output channel. Biases stay float.

    All consumers of a tensor share one Q/DQ pair, so that it is only written as INT8. The exception is a convolution
    outside `layers`, which reads the unquantized tensor.
    """
    editor, zero_point = GraphEditor(graph), np.zeros((), np.int8)
    convs = [graph.producers[name] for name in layers]
    dequantized_names = {}
    for name in dict.fromkeys([*(conv.inputs[0] for conv in convs), *_find_projection_shortcuts(graph, layers)]):
        scale = compute_fp16_scale(max(map(abs, statistics.ranges[name])))
        quantized = editor.add_node("QuantizeLinear", f"{name}/q", name, scale, zero_point)
        dequantized_names[name] = editor.add_node("DequantizeLinear", f"{name}/dq", quantized, scale, zero_point)
    for node in graph.nodes:
        if node.op != "Conv" and dequantized_names.keys() & node.inputs:
            editor.replace_inputs(node, (dequantized_names.get(name, name) for name in node.inputs))
    for conv in convs:
        weight, bias = graph.get_weight_and_bias(conv)
        scale = compute_fp16_scale(compute_max_pair_sum(weight))  # Rounding adds at most 1 to a pair.
        int8_weight = np.rint(weight / scale[:, None, None, None]).astype(np.int8)
        rounding_error = int8_weight * scale[:, None, None, None] - weight
        bias = bias - _compute_bias_shift(graph, conv, rounding_error, statistics.means[conv.inputs[0]])
        dequantized_weight = editor.add_node(
            "DequantizeLinear", f"{conv.name}/weight", int8_weight, scale, np.zeros_like(scale, np.int8), axis=0
        )
        editor.replace_inputs(conv, (dequantized_names[conv.inputs[0]], dequantized_weight, bias))
    return editor.build_graph()
