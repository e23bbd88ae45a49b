"""Which tilings of a step are worth timing."""

from collections.abc import Iterator
from itertools import product

from ...system.cuda import Gpu
from .costs import footprint_of, kernel_ns, likely_blocks, loop_steps, predicted_ns, programs, work_of
from .fusions import Form
from .launches import Launch, Tiling, held_channels, kernels_of, launches, power_of_two, tile_side
from .program import Step, operators

_SIDES = (16, 32, 64, 128, 256)
_SPLITS = (2, 3, 4, 6, 9, 18)
_MOST_WAVES = 4
"""A split sum has at most this many programs for each multiprocessor, which also bounds its scratch memory."""


def _depths(step: Step, rows: int) -> list[int]:
    channels, size = step.operands["WINDOW"].channels, step.operands["W"].buffer.dtype.itemsize
    whole = [depth for depth in (32, 64, 128, 256) if channels % depth == 0 and depth * size <= 256 // min(rows, 2)]
    if rows > 1:
        return whole or [32 // size, 64 // size]
    # A step may span taps, so a pruned layer is not held to the small power of two that divides its channels.
    return whole[-3:] if len(whole) > 1 else [32, 64, 128][: 3 if size == 1 else 2]


def _strips(step: Step) -> tuple[int, ...]:
    """How many rows a program may take."""
    window, size = step.operands["WINDOW"], step.operands["W"].buffer.dtype.itemsize
    if step.kernel == "convolve_and_pool":
        return (3, 5) if window.dilation == 1 else ()
    shares_rows = window.size > window.stride and window.dilation == 1 and window.channels * size % 8 == 0
    return (1, 2, 4) if shares_rows and size < 4 and not step.followers else (1,)


def _splits(step: Step, whole: Tiling, batch: int, gpu: Gpu) -> list[int]:
    """A sum is split only where the grid would underfill the GPU."""
    count = programs(step, whole, batch)
    # The kernel that adds the parts has tiles too small for a convolution in its epilogue.
    inlines = any("convolution" in operators(store.expression) for store in step.stores)
    if step.kernel != "convolve" or inlines or count >= gpu.multiprocessors:
        return []
    splits = (split for split in _SPLITS if count * split <= _MOST_WAVES * gpu.multiprocessors)
    return [split for split in splits if loop_steps(step.operands["WINDOW"], whole._replace(split=split)) >= 2]


def _shapes(step: Step, batch: int, gpu: Gpu) -> Iterator[Tiling]:
    """Every tile, depth and split that the step's kernel can take."""
    heights = [side for side in _SIDES if side <= tile_side(batch * step.shape[0] * step.shape[1])]
    widest, chunks = tile_side(step.shape[2]), [0]
    if step.followers:
        widest = held_channels(step)
        chunks = [side for side in (32, 64, 128) if side <= max(32, power_of_two(step.followers[0].filters.channels))]
    if step.kernel == "pointwise":
        yield from (Tiling(pixels, widest, chunk=chunk) for pixels, chunk in product(heights, chunks))
        return
    for rows, pixels, channels, chunk in product(_strips(step), heights, (s for s in _SIDES if s <= widest), chunks):
        for depth in _depths(step, rows):
            whole = Tiling(pixels, channels, depth, rows=rows, chunk=chunk)
            if channels == widest or not step.followers:
                yield whole
            yield from (whole._replace(split=split) for split in _splits(step, whole, batch, gpu))


def _most_accumulators(step: Step) -> int:
    """For each thread, of its 255 registers. FP32 products get no tensor cores, and need many for their operands."""
    if "W" in step.operands and step.operands["W"].buffer.dtype.itemsize == 4:
        return 16
    return 160 if step.kernel == "convolve_and_pool" else 128


def _product_tilings(step: Step, batch: int, gpu: Gpu) -> dict[Tiling, bool]:
    """The most promising first, each with whether it should leave room for a second block on its multiprocessor.

    Of those that differ only in depth, stages and warps, the best that does is kept, and the best that does not.
    """
    found, most = [], _most_accumulators(step)
    for shape in _shapes(step, batch, gpu):
        if shape.pixels * shape.rows * shape.channels > 256 * most and step.kernel != "pointwise":
            continue
        (main, _), *adding = kernels_of(step, shape)
        work, footprint = work_of(main, shape), footprint_of(main, batch)
        adding_ns = sum(predicted_ns(*part, batch, gpu) for part in adding)
        for warps, count in product((4, 8), range(2, 2 + min(3, max(1, work.steps - 1)))):
            tiling, each = shape._replace(warps=warps, stages=count), work.accumulators / (32 * warps)
            # Eight warps are two groups, and each needs a tile of its own.
            busy = warps == 4 or (each >= 64 and (shape.pixels >= 128 or (shape.channels >= 128 and not shape.chunk)))
            if busy and each <= most and count * work.stage_bytes <= gpu.shared_memory * 9 // 10:
                kind = shape._replace(depth=0), likely_blocks(work, tiling, gpu) > 1
                found.append((kernel_ns(main, tiling, work, footprint, batch, gpu) + adding_ns, tiling, kind))
    best: dict[tuple[Tiling, bool], Tiling] = {}
    for _, tiling, kind in sorted(found):
        best.setdefault(kind, tiling)
    return {tiling: leaves_room for (_, leaves_room), tiling in best.items()}


def tilings(step: Step, batch: int, gpu: Gpu, count: int) -> list[Tiling]:
    """Up to `count`, the most promising first."""
    channels = power_of_two(step.shape[2])
    if step.kernel == "average":
        return [Tiling(1, min(channels, across), 128) for across in (32, 64)]
    if step.kernel == "attend":
        depth = tile_side(step.operands["Q"].channels)
        return [Tiling(rows, max(16, min(channels, across)), depth) for rows, across in ((16, 64), (64, 64), (32, 32))]
    if step.kernel == "pointwise" and not step.followers:
        across = min(channels, 64)
        return [Tiling(elements // across, across) for elements in (1024, 512, 2048)]
    found = _product_tilings(step, batch, gpu)
    # The guess is crude, so the best of each family is timed too: plain, split, in strips, and tall enough for
    # wgmma. That waits for each INT8 product, so the tall ones come with and without a second block to fill the gaps.
    families = (
        [t for t in found if t.split == 1 and t.rows == 1],
        [t for t in found if t.split > 1],
        [t for t in found if t.rows > 1],
        [t for t in found if t.pixels >= 64 and found[t]],
        [t for t in found if t.pixels >= 64 and not found[t]],
    )
    offered = [*list(found)[:1], *(t for family in families for t in family[: max(1, count // 6)]), *found]
    return sorted(list(dict.fromkeys(offered))[:count], key=list(found).index)


def get_reference_tiling(step: Step) -> Tiling:
    """Return a tiling of an unfused `step` with no split sum, no strip, no pipelining and no `wgmma` instruction."""
    channels = min(32, power_of_two(step.shape[2]))
    if step.kernel == "average":
        return Tiling(1, channels, 64)
    if step.kernel == "attend":
        return Tiling(16, 16, tile_side(step.operands["Q"].channels))
    return Tiling(256 // channels, channels) if step.kernel == "pointwise" else Tiling(32, max(16, channels), 32)


def candidates(form: Form, batch: int, gpu: Gpu, wide: bool = False) -> dict[Tiling, list[Launch]]:
    """What the tuner times for a form, the most promising first."""
    count = (12 if form.is_plain else 4) * (4 if wide else 1)
    return {tiling: launches(form.step, tiling, gpu) for tiling in tilings(form.step, batch, gpu, count)}
