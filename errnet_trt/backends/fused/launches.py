"""Converts a step and a tiling to kernel launches."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...system.cuda import Gpu
from ...system.files import hash_values
from .program import TILE, Buffer, Filters, Step, Store, View, substitute

HOPPER = 90
"""The first compute capability with dependent launch."""
_POINTER_TYPES = {"float32": "*fp32", "float16": "*fp16", "int8": "*i8", "uint8": "*u8", "int32": "*i32"}


class Tiling(NamedTuple):
    pixels: int
    channels: int
    depth: int = 0
    """Reduction elements per loop iteration (the K dimension of the tile)."""
    split: int = 1
    warps: int = 4
    stages: int = 1
    rows: int = 1
    """Consecutive output rows per program, with one tile in each."""
    chunk: int = 0
    """Output channels of the first chained convolution per loop iteration."""


@dataclass(frozen=True)
class Kernel:
    """All inputs to compilation. Layers that differ only in their weights use the same kernel."""

    function: str
    pointers: tuple[str, ...]
    constants: dict[str, Any]
    warps: int
    stages: int
    capability: int

    @property
    def key(self) -> str:
        return hash_values(vars(self))


class Grid(NamedTuple):
    pixels: int
    """Per image."""
    pixels_per_program: int
    columns: int
    """Programs along the channel axis."""
    splits: int


@dataclass(frozen=True, eq=False)
class Launch:
    step: Step
    tiling: Tiling
    kernel: Kernel
    buffers: tuple[Buffer, ...]

    @cached_property
    def grid(self) -> Grid:
        return compute_grid(self.step, self.tiling)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def get_tile_size(number: int) -> int:
    """Return the smallest valid `tl.dot` dimension that is at least `number`."""
    return max(16, next_power_of_2(number))


def get_chain_input_width(step: Step) -> int:
    """Return the width of the first chained convolution's input tile. An INT8 `tl.dot` needs K >= 32."""
    return max(32, next_power_of_2(step.shape[2]))


def get_chain_output_width(step: Step) -> int:
    """Return the width of the second chained convolution's output tile, or 0 if there is none."""
    return get_tile_size(step.chain[1].filters.channels) if step.chain[1:] else 0


def compute_grid(step: Step, tiling: Tiling) -> Grid:
    (height, width, channels), rows, per_program = step.shape, tiling.rows, tiling.pixels
    if step.kernel == "convolve_and_pool":
        rows, per_program = rows // 2, per_program // 2 - 1
    pixels = math.ceil(height / rows) * width
    if step.kernel == "attend":  # Its programs do not span images.
        pixels = math.ceil(pixels / per_program) * per_program
    return Grid(pixels, per_program, math.ceil(channels / tiling.channels), tiling.split)


def split_into_kernels(step: Step, tiling: Tiling) -> list[tuple[Step, Tiling]]:
    """Split-K needs two kernels: one stores partial sums, and one adds them in a fixed order and runs the epilogue."""
    if tiling.split == 1:
        return [(step, tiling)]
    height, width, channels = step.shape
    partial_sums = View.allocate(np.dtype(np.float32), (height, width, channels * tiling.split))
    total = "parts", ("load", partial_sums), tiling.split, channels
    stores = [substitute(store, TILE, total) for store in step.stores]
    reduction = Step(f"{step.name} (sum)", "pointwise", step.shape, {}, stores)
    tile_width = min(64, next_power_of_2(channels))
    reduction_tiling = Tiling(512 // tile_width, tile_width)
    if step.chain:
        first, *rest = step.chain
        reduction.chain = first._replace(source=substitute(first.source, TILE, total)), *rest
        reduction_tiling = Tiling(16, get_chain_input_width(step), stages=2, chunk=tiling.chunk)
    partial_step = replace(step, stores=[Store(TILE, partial_sums)], chain=())
    return [(partial_step, tiling._replace(chunk=0)), (reduction, reduction_tiling)]


def _create_launch(step: Step, tiling: Tiling, gpu: Gpu) -> Launch:
    arguments: dict[Buffer, int] = {}

    def encode_constant(value: Any) -> Any:
        if isinstance(value, View):
            return arguments.setdefault(value.buffer, len(arguments)), value.offset, value.channels, *value.strides
        if isinstance(value, Filters):
            return arguments.setdefault(value.buffer, len(arguments)), value.channels, value.length
        return tuple(map(encode_constant, value)) if isinstance(value, tuple) else value

    chain_constants = {"CHAIN": step.chain, "BF": tiling.chunk, "BL": get_chain_output_width(step)}
    kernel_constants: dict[str, dict[str, Any]] = {
        "pointwise": chain_constants,
        "convolve": {"BK": tiling.depth, "ROWS": tiling.rows, "SPLIT": tiling.split, **chain_constants},
        "convolve_and_pool": {"BK": tiling.depth, "ROWS": tiling.rows},
        "average": {"BK": tiling.depth},
        "attend": {"BK": tiling.depth, "KEYS": get_tile_size(step.shape[0] * step.shape[1])},
    }
    values = {"SHAPE": step.shape, **step.operands, "STORES": tuple(step.stores), **kernel_constants[step.kernel]}
    values |= {"BM": tiling.pixels, "BN": tiling.channels, "PDL": gpu.capability >= HOPPER}
    constants = {name: encode_constant(value) for name, value in values.items()}
    pointers = tuple(_POINTER_TYPES[buffer.dtype.name] for buffer in arguments)
    kernel = Kernel(step.kernel, pointers, constants, tiling.warps, tiling.stages, gpu.capability)
    return Launch(step, tiling, kernel, tuple(arguments))


def create_launches(step: Step, tiling: Tiling, gpu: Gpu) -> list[Launch]:
    return [_create_launch(*kernel, gpu) for kernel in split_into_kernels(step, tiling)]
