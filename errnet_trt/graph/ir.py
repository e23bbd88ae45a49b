"""An immutable view of an ONNX graph, so that a pass is a pure function that shares the weights it does not modify."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..artifacts.info import ModelInfo
from ..artifacts.metadata import GraphMetadata

OPSET = 19  # The first opset with FP16 quantization scales.
BATCH, HEIGHT, WIDTH = -1, -2, -3
_DYNAMIC_DIM_NAMES = {BATCH: "batch", HEIGHT: "height", WIDTH: "width"}


class TensorSpec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    """The dynamic dimension is BATCH. Only a `photo` input also has a dynamic HEIGHT and WIDTH."""


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the first output. For a convolution, this is its PyTorch module path."""
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray]
    inputs: Mapping[str, TensorSpec]
    outputs: tuple[str, ...]
    metadata: GraphMetadata = field(default_factory=GraphMetadata)

    @property
    def info(self) -> ModelInfo:
        assert self.metadata.info
        return self.metadata.info

    def replace_metadata(self, **changes: Any) -> "Graph":
        return replace(self, metadata=replace(self.metadata, **changes))

    def replace_info(self, **changes: Any) -> "Graph":
        return self.replace_metadata(info=replace(self.info, **changes))

    def find_nodes(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                consumers[name].append(node)
        return consumers

    def get_producer(self, name: str, op: str) -> Node | None:
        node = self.producers.get(name)
        return node if node and node.op == op else None

    def skip_casts(self, name: str) -> str:
        while cast := self.get_producer(name, "Cast"):
            name = cast.inputs[0]
        return name

    def get_sole_consumer(self, name: str, op: str | None = None) -> Node | None:
        consumers = self.consumers[name]
        is_sole_consumer = len(consumers) == 1 and name not in self.outputs
        return consumers[0] if is_sole_consumer and op in (None, consumers[0].op) else None

    def get_weight_and_bias(self, conv: Node) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and bias of the floating-point convolution `conv`. A missing bias is returned as zeros."""
        weight = self.constants[conv.inputs[1]]
        return weight, self.constants[conv.inputs[2]] if len(conv.inputs) > 2 else np.zeros(len(weight), weight.dtype)

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The dtype and shape of every tensor, from ONNX shape inference on a copy without the weights."""
        sentinel = 1009  # A prime that replaces the dynamic batch size, which shape inference loses at a Reshape.
        weights = {
            name: TensorSpec(value.dtype, value.shape) for name, value in self.constants.items() if value.size > 8
        }
        inputs = {name: _replace_dim(spec, BATCH, sentinel) for name, spec in self.inputs.items()}
        small_constants = {name: value for name, value in self.constants.items() if name not in weights}
        shape_model = to_proto(Graph(self.nodes, small_constants, {**inputs, **weights}, ()))
        inferred = onnx.shape_inference.infer_shapes(shape_model, check_type=True, strict_mode=True, data_prop=True)
        specs = {v.name: _replace_dim(_parse_value_info(v), sentinel, BATCH) for v in inferred.graph.value_info}
        return {**specs, **self.inputs, **{name: TensorSpec(v.dtype, v.shape) for name, v in self.constants.items()}}

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self.specs[name].shape

    @property
    def flops(self) -> int:
        """FLOPs per image: two for each multiply-add in a convolution or a matrix product."""
        reductions = {node: math.prod(self.get_shape(node.inputs[1])[1:]) for node in self.find_nodes("Conv")}
        reductions |= {node: self.get_shape(node.inputs[0])[-1] for node in self.find_nodes("MatMul")}
        return sum(2 * length * math.prod(self.get_shape(node.name)[1:]) for node, length in reductions.items())

    def extract_subgraph(self, outputs: Iterable[str]) -> "Graph":
        """Return the subgraph that computes `outputs`, in topological order. The last producer of a name is used."""
        outputs = tuple(outputs)
        ordered: dict[Node, None] = {}
        stack = [self.producers[name] for name in reversed(outputs) if name in self.producers]
        while stack:
            dependencies = (self.producers.get(name) for name in stack[-1].inputs)
            if unvisited := next((node for node in dependencies if node and node not in ordered), None):
                stack.append(unvisited)
            else:
                ordered[stack.pop()] = None
        consumed = dict.fromkeys(name for node in ordered for name in node.inputs)
        constants = {name: self.constants[name] for name in consumed if name in self.constants}
        return replace(self, nodes=tuple(ordered), constants=constants, outputs=outputs)


class GraphEditor:
    """Collects new nodes. A node that outputs an existing name replaces that name's producer."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = list(graph.nodes)
        self.constants = dict(graph.constants)

    def add_node(self, op: str, output: str | Iterable[str], *inputs: str | np.ndarray, **attrs: Any) -> str:
        outputs = (output,) if isinstance(output, str) else tuple(output)
        names = []
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                name = f"{outputs[0]}:{index}"
                while name in self.constants:
                    name += "'"
                self.constants[name], value = np.asarray(value), name
            names.append(value)
        self.nodes.append(Node(op, tuple(names), outputs, attrs))
        return outputs[0]

    def replace_inputs(self, node: Node, inputs: Iterable[str | np.ndarray]) -> None:
        self.add_node(node.op, node.outputs, *inputs, **node.attrs)

    def add_conv(self, output: str, x: str, *filters: np.ndarray, **attrs: Any) -> str:
        """Add a convolution with stride 1 and "same" padding, unless `attrs` override them."""
        pads = [filters[0].shape[2] // 2] * 4
        defaults = {"strides": [1, 1], "dilations": [1, 1], "pads": pads, "group": 1}
        return self.add_node("Conv", output, x, *filters, **{**defaults, **attrs})

    def add_cast(self, output: str, x: str, dtype: Any) -> str:
        return self.add_node("Cast", output, x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def build_graph(self) -> Graph:
        return replace(self.graph, nodes=tuple(self.nodes), constants=self.constants).extract_subgraph(
            self.graph.outputs
        )


def make_int64_array(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _replace_dim(spec: TensorSpec, old: int, new: int) -> TensorSpec:
    return TensorSpec(spec.dtype, tuple(new if dim == old else dim for dim in spec.shape))


def _parse_value_info(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(d.dim_value if d.HasField("dim_value") else BATCH for d in tensor.shape.dim)
    return TensorSpec(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _make_value_info(name: str, spec: TensorSpec) -> onnx.ValueInfoProto:
    shape = [_DYNAMIC_DIM_NAMES.get(d, d) for d in spec.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(spec.dtype), shape)


def from_proto(model: onnx.ModelProto) -> Graph:
    def decode_attribute(attribute: onnx.AttributeProto) -> tuple[str, Any]:
        value = helper.get_attribute_value(attribute)
        return attribute.name, value.decode() if isinstance(value, bytes) else value

    graph = model.graph
    return Graph(
        tuple(
            Node(node.op_type, tuple(node.input), tuple(node.output), dict(map(decode_attribute, node.attribute)))
            for node in graph.node
        ),
        {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer},
        {value.name: _parse_value_info(value) for value in graph.input},
        tuple(value.name for value in graph.output),
        GraphMetadata.decode({entry.key: entry.value for entry in model.metadata_props}),
    )


def to_proto(graph: Graph, infer_output_types: bool = True) -> onnx.ModelProto:
    """Convert `graph` to ONNX. `typed_outputs=False` skips output type inference, which is slow and optional to run."""
    model = onnx.ModelProto(ir_version=9, producer_name="errnet-trt")
    model.graph.name = "errnet"
    for node in graph.nodes:
        model.graph.node.append(helper.make_node(node.op, node.inputs, node.outputs, node.name, **node.attrs))
    model.opset_import.append(helper.make_opsetid("", OPSET))
    for name, value in graph.constants.items():  # `extend` takes twice as long.
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(value, name))
    model.graph.input.extend(_make_value_info(*entry) for entry in graph.inputs.items())
    for name in graph.outputs:
        value_info = _make_value_info(name, graph.specs[name]) if infer_output_types else onnx.ValueInfoProto(name=name)
        model.graph.output.append(value_info)
    helper.set_model_props(model, graph.metadata.encode())
    return model


def serialize_graph(graph: Graph, infer_output_types: bool = True) -> bytes:
    """Return `graph` as ONNX bytes, for a runtime or a builder to load from memory."""
    return to_proto(graph, infer_output_types).SerializeToString()
