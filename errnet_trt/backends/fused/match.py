"""Converts a graph to steps. A convolution, pool, mean or attention starts a step; other nodes become expressions.

A step *owns* a tensor that it can compute from its own tile. The tensor is stored only if another step reads it. An
unowned tensor is computed by each step that reads it, or by a separate step if it must be stored.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from ...errors import Refusal
from ...graph.ir import Graph, Node
from ...graph.passes.attention import find_attention
from ...graph.passes.resizes import is_aligned_bilinear
from .folding import fold_quantization
from .program import TILE, Expression, Filters, Shape, Step, Store, View, Window, sort_topologically

_ELEMENTWISE = {"Relu": "relu", "Sigmoid": "sigmoid", "Add": "add", "Sub": "sub", "Mul": "mul", "PRelu": "prelu"}
_PATTERN_INTERNAL_OPS = {"Reshape", "Transpose", "MatMul", "Softmax", "Cast"}
_MAX_ATTENTION_POSITIONS = 256


@dataclass(frozen=True)
class _Tensor:
    expression: Callable[[Step | None], Expression]
    """Takes the step that will evaluate the expression."""
    sources: frozenset[Step]
    owner: Step | None = None
    first_channel: int = 0
    """The index of this tensor's first channel in the owner's tile."""


def _create_error(node: Node, detail: str = "") -> Refusal:
    return Refusal(f"The fused backend does not support {node.op}{detail}, at {node.name}. Use --backend tensorrt.")


def _load_constant(values: np.ndarray) -> Expression:
    """Return a load of `values`, which must broadcast against [batch, channels, height, width]."""
    planes = values.reshape((1, 1, 1, *values.shape)[-3:])
    return "load", View.from_constant(planes.transpose(1, 2, 0).astype(np.float32))


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors: dict[str, _Tensor] = {}
        self.views: dict[str, View] = {}
        self.steps: list[Step] = []
        self.dependencies: dict[Step, set[Step]] = {}
        self.depth: dict[Step, int] = {}

    def get_hwc(self, name: str) -> Shape:
        _, channels, height, width = self.graph.get_shape(name)
        return height, width, channels

    # From tensors to memory.

    def get_expression(self, name: str, step: Step | None) -> Expression:
        """Return the expression for tensor `name` in `step`: from its own tile, loaded, or recomputed."""
        if name in self.graph.constants:
            return _load_constant(self.graph.constants[name])
        tensor = self.tensors[name]
        if tensor.owner in (None, step):
            return tensor.expression(step)
        return self.load_tensor(name)

    def load_tensor(self, name: str) -> Expression:
        return "load", self.get_or_allocate_view(name)

    def get_or_allocate_view(self, name: str) -> View:
        if name not in self.views:
            view = View.allocate(self.graph.specs[name].dtype, self.get_hwc(name))
            self.store_tensor(name, view)
            self.views[name] = view
        return self.views[name]

    def store_tensor(self, name: str, view: View) -> None:
        if concat := self.graph.get_producer(name, "Concat"):  # Each part is written in place.
            offset = 0
            for part in concat.inputs:
                self.store_tensor(part, view.slice_channels(offset, self.get_hwc(part)[2]))
                offset += self.get_hwc(part)[2]
            return
        tensor = self.tensors[name]
        step = tensor.owner or Step(name, "pointwise", self.get_hwc(name))
        expression = tensor.expression(step)
        if view.buffer.dtype == np.int8:
            expression = fold_quantization(expression)
        step.stores.append(Store(expression, view, tensor.first_channel))
        if not tensor.owner:
            self.steps.append(step)

    # From nodes to tensors.

    def get_sources(self, names: Iterable[str]) -> frozenset[Step]:
        return frozenset(step for name in names if name in self.tensors for step in self.tensors[name].sources)

    def depends_on(self, steps: Iterable[Step], dependency: Step) -> bool:
        visited, pending = set(), list(steps)
        while pending and dependency not in visited:
            if (step := pending.pop()) not in visited:
                visited.add(step)
                pending += self.dependencies[step]
        return dependency in visited

    def start_step(
        self, node: Node, kernel: str, reads: Iterable[str], tile: Expression = TILE, **operands: object
    ) -> None:
        step = Step(node.name, kernel, self.get_hwc(node.name), operands)
        self.steps.append(step)
        self.dependencies[step] = set(self.get_sources(reads))
        self.depth[step] = 1 + max((self.depth[other] for other in self.dependencies[step]), default=0)
        self.tensors[node.name] = _Tensor(lambda _: tile, frozenset([step]), step)

    def add_unowned(self, name: str, reads: Iterable[str], expression: Callable[[], Expression]) -> None:
        self.tensors[name] = _Tensor(lambda _: expression(), self.get_sources(reads))

    def add_elementwise(self, name: str, inputs: Iterable[str], build: Callable[..., Expression]) -> None:
        """Assign `name` to the deepest step that owns one of `inputs`, unless another input depends on that step."""
        inputs = list(inputs)
        tensors = {x: self.tensors[x] for x in inputs if x in self.tensors}
        owned = [
            (t.owner, t.first_channel) for x, t in tensors.items() if t.owner and self.get_hwc(x) == self.get_hwc(name)
        ]

        def get_result(step: Step | None) -> Expression:
            return build(*(self.get_expression(x, step) for x in inputs))

        for owner, offset in sorted(owned, key=lambda entry: -self.depth[entry[0]]):
            others = self.get_sources(x for x, t in tensors.items() if (t.owner, t.first_channel) != (owner, offset))
            if not self.depends_on(others, owner):
                self.dependencies[owner] |= others
                self.tensors[name] = _Tensor(get_result, frozenset([owner]), owner, offset)
                return
        self.add_unowned(name, inputs, lambda: get_result(None))

    def add_convolution(self, node: Node) -> None:
        graph, x, gain = self.graph, node.inputs[0], None
        weight = graph.constants.get(node.inputs[1])
        if weight is None:
            weights, pixels = (graph.get_producer(name, "DequantizeLinear") for name in (node.inputs[1], x))
            if not weights or not pixels:
                raise _create_error(node, " with non-constant weights")
            weight, x = graph.constants[weights.inputs[0]], pixels.inputs[0]
            gain = graph.constants[weights.inputs[1]].astype(np.float32) * np.float32(graph.constants[pixels.inputs[1]])
        window = [
            set(values) for values in (weight.shape[2:], *(node.attrs[key] for key in ("strides", "dilations", "pads")))
        ]
        if node.attrs["group"] != 1 or any(len(values) > 1 for values in window):
            raise _create_error(node, " with group != 1 or a non-square kernel, strides, dilations or pads")
        rows = weight.transpose(0, 2, 3, 1).reshape(len(weight), 1, -1)
        rows = np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % 16)])  # Align each row to 16 bytes.
        tile = TILE if gain is None else ("mul", TILE, _load_constant(gain.reshape(-1, 1, 1)))
        if len(node.inputs) > 2:
            tile = "add", tile, _load_constant(graph.constants[node.inputs[2]].reshape(-1, 1, 1))
        geometry = Window(*self.get_hwc(x), *(values.pop() for values in window))
        filters = Filters(View.from_constant(rows).buffer, len(rows), rows.shape[2])
        self.start_step(node, "convolve", [x], tile, X=self.load_tensor(x), W=filters, WINDOW=geometry)

    def add_pool(self, node: Node) -> None:
        x, attrs = node.inputs[0], node.attrs
        window = [set(attrs[key]) for key in ("kernel_shape", "strides", "pads")]
        if any(len(values) > 1 for values in window) or set(attrs.get("dilations", [1])) != {1}:
            raise _create_error(node, " with dilations != 1 or a non-square kernel_shape, strides or pads")
        size, stride, pad = (values.pop() for values in window)
        overhang = max(
            (new - 1) * stride + size - pad - old for old, new in zip(self.get_hwc(x)[:2], self.get_hwc(node.name))
        )
        if node.op == "AveragePool" and max(overhang, pad) > pad * attrs.get("count_include_pad", 0):
            raise _create_error(node, " that excludes padding from its divisor (count_include_pad, ceil_mode)")
        operator = "maximum" if node.op == "MaxPool" else "average"
        self.start_step(
            node, "pointwise", [x], (operator, self.get_expression(x, None), *self.get_hwc(x)[:2], size, stride, pad)
        )

    def add_lookup(self, node: Node) -> None:
        reshape = self.graph.get_producer(self.graph.skip_casts(node.inputs[0]), "Reshape")
        indices = self.graph.constants.get(node.inputs[1])
        if (
            not reshape
            or indices is None
            or indices.ndim != 2
            or node.attrs["axis"] != 2
            or self.get_hwc(reshape.inputs[0])[:2] != (1, 1)
        ):
            raise _create_error(node, " other than on axis=2 of a reshaped 1×1 map with constant 2-D indices")
        x, (_, channels, count) = reshape.inputs[0], self.graph.get_shape(reshape.name)

        def get_lookup() -> Expression:
            table = replace(self.get_or_allocate_view(x), channels=channels, strides=(channels * count, 0, 0, count))
            return "lookup", table, View.from_constant(indices[:, :, None].astype(np.int32))

        self.add_unowned(node.name, [x], get_lookup)

    def add_split(self, node: Node) -> None:
        x, offset = node.inputs[0], 0
        for name in node.outputs:
            source = self.tensors[x]

            def get_slice(step: Step | None, span: tuple[int, int] = (offset, self.get_hwc(name)[2])) -> Expression:
                return "channels", self.get_expression(x, step), *span

            self.tensors[name] = _Tensor(
                get_slice, source.sources, source.owner, source.first_channel + offset if source.owner else 0
            )
            offset += self.get_hwc(name)[2]

    def match_node(self, node: Node) -> None:
        graph, op, name, x = self.graph, node.op, node.name, node.inputs[0]
        if op in ("QuantizeLinear", "DequantizeLinear") and (
            graph.constants[node.inputs[2]].dtype != np.int8 or graph.constants[node.inputs[2]].any()
        ):
            raise _create_error(node, " with a zero point other than int8 0")
        if x in graph.constants and op == "DequantizeLinear":
            return  # A convolution's weights.
        if len(graph.get_shape(name)) != 4 and op in _PATTERN_INTERNAL_OPS:
            return  # The node that produces a 4-D tensor from this one must match the entire pattern.
        if op == "Conv":
            self.add_convolution(node)
        elif (
            op == "Reshape"
            and (qkv := find_attention(graph, node))
            and np.prod(self.get_hwc(name)[:2]) <= _MAX_ATTENTION_POSITIONS
        ):
            q, k, v = map(self.get_or_allocate_view, (qkv.query, qkv.key, qkv.value))
            self.start_step(node, "attend", qkv, Q=q, K=k, V=v)
        elif op == "Gather":
            self.add_lookup(node)
        elif len(graph.get_shape(name)) != 4:
            raise _create_error(node)
        elif op in _ELEMENTWISE:
            self.add_elementwise(name, node.inputs, lambda *operands: (_ELEMENTWISE[op], *operands))
        elif op == "Cast" or (op == "Transpose" and node.attrs["perm"] == [0, 3, 1, 2] and self.is_uint8_input(x)):
            self.add_elementwise(name, [x], lambda operand: operand)  # Expressions are FP32; views carry the layout.
        elif op == "QuantizeLinear":  # Storing as INT8 rounds and saturates.
            scale = graph.constants[node.inputs[1]].astype(np.float32)
            self.add_elementwise(name, [x], lambda operand: ("mul", operand, _load_constant(1 / scale)))
        elif op == "DequantizeLinear":
            scale = graph.constants[node.inputs[1]]
            self.add_unowned(name, [x], lambda: ("mul", self.load_tensor(x), _load_constant(scale)))
        elif op == "Resize" and is_aligned_bilinear(node):
            sizes = *self.get_hwc(x)[:2], *self.get_hwc(name)[:2]
            self.add_unowned(name, [x], lambda: ("resize", self.get_expression(x, None), *sizes))
        elif op in ("MaxPool", "AveragePool"):
            self.add_pool(node)
        elif op == "ReduceMean" and sorted(graph.constants[node.inputs[1]] % 4) == [2, 3]:
            self.start_step(node, "average", [x], X=self.get_expression(x, None), WINDOW=self.get_hwc(x)[:2])
        elif op == "Pad" and len(node.inputs) == 2 and np.flatnonzero(graph.constants[node.inputs[1]]).tolist() == [5]:
            self.add_unowned(name, [x], lambda: ("pad", self.get_expression(x, None), self.get_hwc(x)[2]))
        elif op == "Concat" and node.attrs["axis"] == 1:
            self.add_unowned(name, node.inputs, lambda: self.load_tensor(name))
        elif op == "Split" and node.attrs["axis"] == 1:
            self.add_split(node)
        else:
            raise _create_error(node)

    def is_uint8_input(self, name: str) -> bool:
        return self.graph.specs[self.graph.skip_casts(name)].dtype == np.uint8


def convert_graph_to_steps(graph: Graph) -> list[Step]:
    matcher = _Matcher(graph)
    for name, (dtype, (_, *sizes)) in graph.inputs.items():
        planar = dtype != np.uint8
        height, width, channels = (*sizes[1:], sizes[0]) if planar else sizes
        view = View.allocate(dtype, (height, width, channels), planar, io_name=name)
        matcher.tensors[name] = _Tensor(lambda _, view=view: ("load", view), frozenset())  # type: ignore[misc]
    for node in graph.nodes:
        matcher.match_node(node)
    for name in graph.outputs:
        matcher.store_tensor(
            name, View.allocate(graph.specs[name].dtype, matcher.get_hwc(name), planar=True, io_name=name)
        )
    return list(sort_topologically(matcher.steps))
