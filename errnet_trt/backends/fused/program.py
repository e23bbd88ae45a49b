"""The intermediate representation that the compiler's stages exchange."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import Any, NamedTuple, Self

import numpy as np

type Shape = tuple[int, int, int]
"""Height, width, channels."""

type Expression = tuple[Any, ...]
"""An operator's name, then its operands, as `kernels.evaluate` reads them:

    ("tile",)                                  the kernel's accumulator tile
    ("load", view)
    ("lookup", table, indices)                 table[channel, indices[y, x]]
    ("channels", e, first, count)              a slice of e's channels; count=1 broadcasts
    ("pad", e, channels)                       e, zero-padded after `channels`
    ("parts", e, count, width)                 the sum of e's `count` slices of `width` channels
    ("convolution", e, filters, window, depth) an inline convolution, with K tile size `depth`
    ("int8" | "float16", e)                    e, rounded as by a store in this dtype
    ("levels", e)                              127 × e, clamped to [0, 1] first
    ("resize", e, height, width, new height, new width)
    ("maximum" | "average", e, height, width, size, stride, padding)
    ("relu" | "sigmoid", e)
    ("add" | "sub" | "mul" | "prelu", e, e)
"""
TILE: Expression = ("tile",)


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype
    elements: int
    """Per image, or in total for a constant."""
    data: np.ndarray | None = None
    io_name: str | None = None
    """The name of the graph input or output, if it is one."""

    def count_bytes(self, batch: int) -> int:
        return self.elements * self.dtype.itemsize * (batch if self.data is None else 1)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    channels: int
    strides: tuple[int, int, int, int]
    """In elements, for image, row, column and channel. Zero along an axis that is broadcast."""
    offset: int = 0

    @classmethod
    def allocate(cls, dtype: np.dtype, shape: Shape, planar: bool = False, **fields: Any) -> Self:
        height, width, channels = shape
        strides = (width, 1, height * width) if planar else (width * channels, channels, 1)
        row, column, channel = (stride if size > 1 else 0 for stride, size in zip(strides, shape))
        buffer = Buffer(np.dtype(dtype), height * width * channels, **fields)
        return cls(buffer, channels, (buffer.elements if buffer.data is None else 0, row, column, channel))

    @classmethod
    def from_constant(cls, values: np.ndarray) -> Self:
        """`values` has shape [height, width, channels]."""
        height, width, channels = values.shape
        return cls.allocate(values.dtype, (height, width, channels), data=np.ascontiguousarray(values))

    def slice_channels(self, start: int, channels: int) -> Self:
        return replace(self, channels=channels, offset=self.offset + start * self.strides[3])


@dataclass(frozen=True)
class Filters:
    """A convolution's weights: a row of taps × channels for each output channel, padded to a multiple of 16."""

    buffer: Buffer
    channels: int
    length: int


class Window(NamedTuple):
    """A convolution's input shape and filter geometry."""

    height: int
    width: int
    channels: int
    size: int
    stride: int
    dilation: int
    padding: int


class Store(NamedTuple):
    expression: Expression
    view: View
    first_channel: int = 0
    """The index of the view's first channel in the step's tile."""


class ChainedConvolution(NamedTuple):
    """A 1×1 convolution whose input is the preceding tile in the same kernel."""

    source: Expression
    channels: int
    saved_views: tuple[View, ...]
    """Views in which its input is also stored, for other steps."""
    filters: Filters
    stores: tuple[Store, ...]


@dataclass(eq=False)
class Step:
    """One kernel's computation: a tile, and the stores from it."""

    name: str
    kernel: str
    shape: Shape
    operands: dict[str, Any] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)
    chain: tuple[ChainedConvolution, ...] = ()

    @property
    def all_stores(self) -> list[Store]:
        return [*self.stores, *(store for conv in self.chain for store in conv.stores)]

    @property
    def reads(self) -> list[Buffer]:
        """A buffer is listed once per read."""
        chain_inputs = ((conv.source, conv.filters) for conv in self.chain)
        return list(
            find_buffers((*self.operands.values(), *chain_inputs, *(store.expression for store in self.all_stores)))
        )

    @property
    def writes(self) -> list[Buffer]:
        views = (
            *(store.view for store in self.all_stores),
            *(view for conv in self.chain for view in conv.saved_views),
        )
        return [view.buffer for view in views]


def find_buffers(value: object) -> Iterator[Buffer]:
    if isinstance(value, View | Filters):
        yield value.buffer
    elif isinstance(value, tuple):
        for item in value:
            yield from find_buffers(item)


def find_operators(expression: Expression) -> Iterator[str]:
    for item in expression:
        if isinstance(item, str):
            yield item
        elif isinstance(item, tuple):
            yield from find_operators(item)


def substitute(value: Any, old: Expression, new: Expression) -> Any:
    """Return `value` (an expression, a store or a tuple of them) with every `old` replaced by `new`."""
    if not isinstance(value, tuple):
        return value
    return new if value == old else getattr(type(value), "_make", tuple)(substitute(item, old, new) for item in value)


def sort_topologically(steps: Iterable[Step]) -> dict[Step, list[Step]]:
    """Map each of `steps`, in topological order, to the steps that write its inputs."""
    steps = list(steps)
    writers: dict[Buffer, list[Step]] = {}
    for step in steps:
        for buffer in step.writes:
            writers.setdefault(buffer, []).append(step)
    dependencies = {
        step: list(dict.fromkeys(w for buffer in step.reads for w in writers.get(buffer, ()))) for step in steps
    }
    return {step: dependencies[step] for step in TopologicalSorter(dependencies).static_order()}
