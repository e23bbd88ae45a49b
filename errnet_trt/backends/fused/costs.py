"""The cost model: counts a program's operations from its step and tiling, and estimates the kernel's time.

The estimate only selects which tilings the tuner times. Its rates come from the H100 data sheet, not from measurement.
"""

import math
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from ...system.cuda import Gpu
from .engine import compute_grid_size
from .launches import HOPPER, Tiling, compute_grid, get_chain_output_width, split_into_kernels
from .program import Expression, Filters, Step, Store, View, Window

_LAUNCH_NS, _LOAD_NS, _ITERATION_NS, _WGMMA_WAIT_NS = 1500, 500, 30, 30
_DRAM_BYTES_PER_NS = 2500
# Throughput per multiprocessor per nanosecond:
_L2_BYTES, _SHARED_BYTES, _ELEMENT_OPS, _MMA_PRODUCTS, _WGMMA_PRODUCTS = 50, 224, 25, 4000, 6000

_REGISTERS, _RESERVED_SHARED_BYTES, _MAX_THREADS = 65536, 1024, 1536


@dataclass
class Workload:
    """Operation counts for one program."""

    l2_bytes: float = 0
    """Bytes loaded and stored, assuming no L1 hits."""
    operand_bytes: float = 0
    """The part of `l2_bytes` that is matrix operands: pixels and weights."""
    products: float = 0
    """An FP16 product counts as two INT8 ones."""
    element_ops: float = 0
    """Elementwise operations in its expressions."""
    iterations: int = 0
    """Summed over its loops."""
    dots: int = 0
    """Matrix products."""
    stalls: int = 0
    """Loads whose latency is not hidden."""
    accumulators: int = 0
    stage_bytes: int = 0
    """Shared memory for one iteration of its largest loop."""

    def add_load(self, view: View, pixels: float, channels: int) -> None:
        rows, columns = pixels if any(view.strides[:3]) else 1, min(channels, view.channels) if view.strides[3] else 1
        self.l2_bytes += rows * columns * view.buffer.dtype.itemsize

    def add_expression(self, expression: Expression, pixels: float, channels: int) -> None:
        operator, *operands = expression
        if operator in ("load", "lookup"):
            for view in operands:
                self.add_load(view, pixels, channels)
        elif operator == "convolution":
            x, filters, window, depth = operands
            self.add_convolution(x, filters, window, Tiling(int(pixels), channels, depth))
            self.element_ops += pixels * channels
            self.stalls += 1
        elif operator in ("maximum", "average"):
            self.element_ops += pixels * channels * operands[3] ** 2 / 3
            self.add_expression(operands[0], pixels * operands[3] ** 2, channels)
        elif operator in ("resize", "parts"):
            self.add_expression(operands[0], pixels * (4 if operator == "resize" else operands[1]), channels)
        else:
            for operand in operands:
                if isinstance(operand, tuple):
                    self.add_expression(operand, pixels, channels)

    def add_stores(self, stores: list[Store] | tuple[Store, ...], pixels: int, channels: int, columns: int = 1) -> None:
        """A store may cover only some of the `columns` tiles along the channel axis."""
        for store in stores:
            self.add_expression(store.expression, pixels, channels)
            self.l2_bytes += pixels * store.view.channels / columns * store.view.buffer.dtype.itemsize
            self.element_ops += pixels * channels

    def add_matmul(self, filters: Filters, pixels: int, channels: int, length: float) -> None:
        itemsize = filters.buffer.dtype.itemsize
        self.products += pixels * channels * length * (itemsize if itemsize < 4 else 32)

    def add_convolution(self, x: Expression, filters: Filters, window: Window, tiling: Tiling) -> None:
        filter_rows, itemsize = window.size if tiling.rows > 1 else 1, filters.buffer.dtype.itemsize
        pixels = tiling.pixels * ((tiling.rows - 1) * window.stride + filter_rows)
        length, iterations = (
            window.size**2 // filter_rows * window.channels / tiling.split,
            count_iterations(window, tiling),
        )
        initial_bytes = self.l2_bytes
        self.add_expression(x, pixels * length / window.channels * _get_unpadded_fraction(window) ** 2, window.channels)
        self.l2_bytes += tiling.channels * filter_rows * length * itemsize
        self.operand_bytes += self.l2_bytes - initial_bytes
        self.add_matmul(filters, tiling.pixels * tiling.rows, tiling.channels, iterations * tiling.depth * filter_rows)
        if x[0] != "load":
            self.element_ops += 2 * pixels * iterations * tiling.depth
        self.iterations += iterations
        self.dots += iterations * filter_rows * tiling.rows
        self.accumulators += tiling.pixels * tiling.rows * tiling.channels
        self.stage_bytes = max(self.stage_bytes, (pixels + tiling.channels * filter_rows) * tiling.depth * itemsize)

    def add_chain(self, step: Step, tiling: Tiling) -> None:
        (first, *second), pixels, chunk = step.chain, tiling.pixels, tiling.chunk
        self.add_expression(first.source, pixels, tiling.channels)
        if first.source[0] == "load":
            self.operand_bytes = self.l2_bytes
        else:
            self.element_ops += pixels * tiling.channels
        iteration, iterations = Workload(), math.ceil(first.filters.channels / chunk)
        iteration.add_stores(first.stores, pixels, chunk, iterations)
        for conv in second:
            iteration.add_expression(conv.source, pixels, chunk)
            iteration.element_ops += pixels * chunk
            self.add_stores(conv.stores, pixels, get_chain_output_width(step))
        for conv, width in zip(step.chain, (tiling.channels, get_chain_output_width(step))):
            size = conv.filters.buffer.dtype.itemsize
            self.l2_bytes += conv.filters.buffer.count_bytes(1) + len(conv.saved_views) * pixels * conv.channels * size
            self.operand_bytes += conv.filters.buffer.count_bytes(1)
            iteration.add_matmul(conv.filters, pixels, chunk, width)
            iteration.dots += 1
            iteration.stage_bytes += chunk * width * size
        for name in ("l2_bytes", "operand_bytes", "products", "element_ops", "iterations", "dots", "stalls"):
            setattr(self, name, getattr(self, name) + iterations * getattr(iteration, name))
        self.stalls += iterations
        # The resident input uses one register per four bytes.
        input_registers = pixels * tiling.channels * first.filters.buffer.dtype.itemsize // 4
        live_registers = input_registers + pixels * (chunk + get_chain_output_width(step)) + iteration.accumulators
        self.accumulators = max(self.accumulators, live_registers)
        self.stage_bytes = max(self.stage_bytes, iteration.stage_bytes)


@cache
def _get_unpadded_fraction(window: Window) -> float:
    """Return the fraction of vertical taps of `window` that are not on padding. Padding causes no loads."""
    extent = window.dilation * (window.size - 1)
    tops = range(-window.padding, window.height + window.padding - extent, window.stride)
    return fmean(0 <= top + tap * window.dilation < window.height for top in tops for tap in range(window.size))


def count_iterations(window: Window, tiling: Tiling) -> int:
    """Return the iteration count of the convolution loop, or 0 if `tiling.split` does not divide it."""
    taps = window.size if tiling.rows > 1 else window.size**2
    iterations, remainder = divmod(math.ceil(taps * window.channels / tiling.depth), tiling.split)
    return 0 if remainder else iterations


def compute_workload(step: Step, tiling: Tiling) -> Workload:
    """`step` and `tiling` are one element of the result of `split_into_kernels`."""
    work, operands, grid = Workload(), step.operands, compute_grid(step, tiling)
    pixels = tiling.pixels * tiling.rows
    if "W" in operands:
        work.add_convolution(operands["X"], operands["W"], operands["WINDOW"], tiling)
    if step.kernel == "convolve_and_pool":
        work.element_ops += pixels * tiling.channels / 2
        pixels = grid.pixels_per_program * (tiling.rows // 2)
    elif step.kernel == "average":
        work.add_expression(operands["X"], math.prod(operands["WINDOW"]), tiling.channels)
    elif step.kernel == "attend":
        work.add_load(operands["Q"], pixels, tiling.depth)
        work.add_load(operands["K"], math.prod(step.shape[:2]), tiling.depth)
        work.add_load(operands["V"], math.prod(step.shape[:2]), tiling.channels)
    work.add_stores(step.stores, pixels, tiling.channels, grid.columns * grid.splits)
    if step.chain:
        work.add_chain(step, tiling)
    return work


def count_programs(step: Step, tiling: Tiling, batch: int) -> int:
    return math.prod(compute_grid_size(compute_grid(step, tiling), batch))


def compute_footprint(step: Step, batch: int) -> int:
    """Return the total size in bytes of the buffers that `step` reads or writes."""
    return sum(buffer.count_bytes(batch) for buffer in {*step.reads, *step.writes})


def count_resident_blocks(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """Return the number of concurrent blocks per multiprocessor. `registers` are allocated in multiples of 8."""
    memory_limit = (gpu.shared_memory + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(memory_limit, _REGISTERS // (math.ceil(registers / 8) * 8 * threads), _MAX_THREADS // threads)


def estimate_resident_blocks(work: Workload, tiling: Tiling, gpu: Gpu) -> int:
    """Estimate `count_resident_blocks` before compilation."""
    threads = 32 * tiling.warps
    registers = min(255, 48 + work.accumulators * 3 // 2 // threads)
    shared_bytes = work.stage_bytes * min(tiling.stages, work.iterations + work.stalls)
    return count_resident_blocks(gpu, threads, registers, shared_bytes)


def estimate_kernel_ns(step: Step, tiling: Tiling, work: Workload, footprint: int, batch: int, gpu: Gpu) -> float:
    programs_per_sm = math.ceil(count_programs(step, tiling, batch) / gpu.multiprocessors)
    # Small tiles are bound by reading their operands from shared memory.
    if gpu.capability >= HOPPER and tiling.pixels >= 64:
        rate, wait_ns = min(_WGMMA_PRODUCTS, _SHARED_BYTES / (1 / 64 + 1 / tiling.channels)), work.dots * _WGMMA_WAIT_NS
    else:
        rate = min(_MMA_PRODUCTS, _SHARED_BYTES / 2 * math.sqrt(tiling.pixels * tiling.channels / tiling.warps))
        wait_ns = 0
    # Short contiguous accesses waste part of a cache line.
    contiguous_bytes = tiling.depth * step.operands["W"].buffer.dtype.itemsize if "W" in step.operands else 128
    load_ns, matmul_ns = work.l2_bytes / _L2_BYTES * (1 + 12 / contiguous_bytes), work.products / rate
    epilogue_ns, overhead_ns = work.element_ops / _ELEMENT_OPS, work.iterations * _ITERATION_NS + wait_ns
    loop_ns = max(load_ns, matmul_ns + overhead_ns, work.iterations * _LOAD_NS / max(1, tiling.stages - 1))
    block_ns = (1 + work.stalls) * _LOAD_NS + loop_ns + epilogue_ns
    # A block stalls on its own loads and products, so only another resident block can hide that latency.
    latency_ns = math.ceil(programs_per_sm / max(1, estimate_resident_blocks(work, tiling, gpu))) * block_ns
    throughput_ns = max(programs_per_sm * max(load_ns, matmul_ns + epilogue_ns), footprint / _DRAM_BYTES_PER_NS)
    return _LAUNCH_NS + max(latency_ns, throughput_ns) + min(latency_ns, throughput_ns) / 4


def estimate_step_ns(step: Step, tiling: Tiling, batch: int, gpu: Gpu) -> float:
    kernels = split_into_kernels(step, tiling)
    return sum(
        estimate_kernel_ns(*kernel, compute_workload(*kernel), compute_footprint(kernel[0], batch), batch, gpu)
        for kernel in kernels
    )
