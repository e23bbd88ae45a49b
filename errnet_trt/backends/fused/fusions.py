"""Finds candidates for fusing several steps into one kernel, and selects among them.

A fusion saves launches and memory traffic, but has fewer programs or recomputes values, so it can be slower. The tuner
therefore times each one against the steps that it replaces. Every value is still rounded as a store would round it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .folding import get_constant
from .program import TILE, Buffer, ChainedConvolution, Expression, Step, Store, View, sort_topologically, substitute

_MAX_CHANNELS = 256
_ELEMENTWISE = ("add", "sub", "mul", "prelu", "relu", "sigmoid", "levels")
"""Operators that read their operands at the output's pixel and channel."""


@dataclass(frozen=True, eq=False)
class FusionCandidate:
    """A step and the original steps that it replaces. An unfused step replaces only itself."""

    step: Step
    replaces: tuple[Step, ...]

    @property
    def is_unfused(self) -> bool:
        return self.replaces == (self.step,)


def _round_to_stored_dtype(store: Store) -> Expression:
    dtype = store.view.buffer.dtype
    return store.expression if dtype == np.float32 else (dtype.name, store.expression)


def _find_elementwise_loads(expression: Expression) -> Iterator[View]:
    if expression[0] == "load":
        yield expression[1]
    elif expression[0] in _ELEMENTWISE:
        for operand in expression[1:]:
            yield from _find_elementwise_loads(operand)


def _is_nondecreasing(expression: Expression) -> bool:
    """Return whether `expression` is a nondecreasing function of the tile, and the same one at every pixel."""
    if expression[0] in ("relu", "levels"):
        return _is_nondecreasing(expression[1])
    if expression[0] in ("add", "mul") and (values := get_constant(expression[2])) is not None:
        preserves_order = expression[0] == "add" or bool((values >= 0).all())
        return preserves_order and values.shape[:2] == (1, 1) and _is_nondecreasing(expression[1])
    return expression == TILE


def _is_1x1_conv(step: Step) -> bool:
    return step.kernel == "convolve" and step.operands["WINDOW"].size == 1 and not step.operands["WINDOW"].padding


def _uses_tensor_cores(step: Step) -> bool:
    return step.kernel == "convolve" and step.operands["W"].buffer.dtype != np.float32


class _FusionFinder:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.readers: dict[Buffer, list[Step]] = {}
        self.writers: dict[Buffer, list[Step]] = {}
        self.depth: dict[Step, int] = {}
        for step, dependencies in sort_topologically(steps).items():
            self.depth[step] = 1 + max((self.depth[other] for other in dependencies), default=0)
            for table, buffers in ((self.readers, step.reads), (self.writers, step.writes)):
                for buffer in buffers:
                    table.setdefault(buffer, []).append(step)

    def get_producer(self, view: View) -> tuple[Step, Store] | None:
        """Return the step whose entire tile is written to `view`, and the store that writes it."""
        writers = self.writers.get(view.buffer, [])
        if len(writers) != 1 or writers[0].shape[2] != view.channels:
            return None
        return next(((writers[0], s) for s in writers[0].stores if s.view == view and not s.first_channel), None)

    def has_single_reader(self, view: View) -> bool:
        """Return whether `view` is read exactly once and is not a graph input or output."""
        return len(self.readers[view.buffer]) == 1 and not view.buffer.io_name

    def get_exclusive_producer(self, view: View) -> Step | None:
        """Return the step whose only store is to `view`, if `view` has a single reader."""
        producer = self.get_producer(view)
        return producer[0] if producer and len(producer[0].stores) == 1 and self.has_single_reader(view) else None

    def fuse_shortcut(self, step: Step) -> Iterator[FusionCandidate]:
        """Yield `step` with a 1×1 convolution computed in its epilogue, instead of loaded there."""
        views = (
            view
            for store in step.stores
            if not store.first_channel
            for view in _find_elementwise_loads(store.expression)
        )
        for view in views if _uses_tensor_cores(step) else ():
            conv = self.get_exclusive_producer(view)
            if conv and conv.shape == step.shape and _is_1x1_conv(conv) and _uses_tensor_cores(conv):
                x, filters, window = (conv.operands[name] for name in ("X", "W", "WINDOW"))
                depth = 128 // filters.buffer.dtype.itemsize
                sums = "convolution", x, filters, window, depth if window.channels % depth == 0 else depth // 2
                inlined = substitute(_round_to_stored_dtype(conv.stores[0]), TILE, sums)
                stores = [substitute(store, ("load", view), inlined) for store in step.stores]
                if self.can_fuse_without_cycle(conv, step):
                    yield FusionCandidate(replace(step, name=f"{step.name} + {conv.name}", stores=stores), (step, conv))

    def fuse_input(self, step: Step) -> Iterator[FusionCandidate]:
        """Yield the convolution `step` with the graph input's conversion fused into its loads."""
        cast = self.get_exclusive_producer(step.operands["X"][1])
        if cast and cast.kernel == "pointwise" and self.depth[cast] == 1 and cast.shape[2] <= 4:
            source = cast.stores[0].expression
            if source[0] != "load":
                operands = step.operands | {"X": source}
                yield FusionCandidate(replace(step, name=f"{cast.name} + {step.name}", operands=operands), (step, cast))

    def fuse_pool(self, fusion: FusionCandidate) -> Iterator[FusionCandidate]:
        """Yield `fusion` fused with the 3×3 max pool after it. The pool runs first, on the raw accumulators."""
        step, store = fusion.step, fusion.step.stores[0]
        height, width, channels = step.shape
        if store.view.buffer not in self.readers or self.get_exclusive_producer(store.view) is not fusion.replaces[0]:
            return
        (pool,), maximum = self.readers[store.view.buffer], ("maximum", ("load", store.view), height, width, 3, 2, 1)
        stores = [substitute(pool_store, maximum, TILE) for pool_store in pool.stores]
        if pool.kernel != "pointwise" or pool.shape != (height / 2, width / 2, channels):
            return
        if all(_is_nondecreasing(candidate.expression) for candidate in (store, *stores)):
            stores = [
                pool_store._replace(expression=store.expression)
                if pool_store.expression == TILE and pool_store.view.buffer.dtype == store.view.buffer.dtype
                else substitute(pool_store, TILE, _round_to_stored_dtype(store))
                for pool_store in stores
            ]
            fused = Step(f"{step.name} + {pool.name}", "convolve_and_pool", pool.shape, step.operands, stores)
            yield FusionCandidate(fused, (*fusion.replaces, pool))

    def can_fuse_without_cycle(self, step: Step, head: Step, excluded: Buffer | None = None) -> bool:
        """Return whether every buffer that `step` reads, except `excluded`, is written at a lower depth than `head`."""
        writers = (writer for buffer in step.reads if buffer is not excluded for writer in self.writers.get(buffer, ()))
        return all(self.depth[writer] < self.depth[head] for writer in writers)

    def fuse_chain(self, fusion: FusionCandidate, last: Step, tail: FusionCandidate) -> FusionCandidate | None:
        """Return `fusion`, whose final step is `last`, chained with the 1×1 convolution `tail`, if possible."""
        view, step = tail.step.operands["X"][1], fusion.step
        producer = self.get_producer(view)
        if not producer or producer[0] is not last or tail.step.reads.count(view.buffer) > 1:
            return None
        if not self.can_fuse_without_cycle(tail.step, fusion.replaces[0], view.buffer):
            return None
        stores = step.chain[-1].stores if step.chain else step.stores
        (source,) = [store for store in stores if store.view == view]
        other_stores = [store for store in stores if store.view != view]
        saved_views = () if self.has_single_reader(view) else (view,)
        conv = ChainedConvolution(
            source.expression, view.channels, saved_views, tail.step.operands["W"], tuple(tail.step.stores)
        )
        if step.chain:
            step = replace(step, chain=(step.chain[0]._replace(stores=tuple(other_stores)), conv))
        else:
            step = replace(step, stores=other_stores, chain=(conv,))
        return FusionCandidate(
            replace(step, name=f"{step.name} + {tail.step.name}"), (*fusion.replaces, *tail.replaces)
        )


def _make_input_resident(fusion: FusionCandidate) -> FusionCandidate:
    """Return the 1×1 convolution `fusion` as a kernel that loads its pixels once and loops over output channels."""
    step, x = fusion.step, fusion.step.operands["X"]
    conv = ChainedConvolution(x, x[1].channels, (), step.operands["W"], tuple(step.stores))
    return replace(fusion, step=Step(step.name, "pointwise", (*step.shape[:2], x[1].channels), chain=(conv,)))


def list_fusions(steps: Sequence[Step]) -> list[FusionCandidate]:
    """Return an unfused candidate for each of `steps`, followed by every fusion."""
    finder = _FusionFinder(steps)
    unfused = [FusionCandidate(step, (step,)) for step in steps]
    convolutions = [fusion for fusion in unfused if _uses_tensor_cores(fusion.step)]
    shortcuts = [fused for fusion in convolutions for fused in finder.fuse_shortcut(fusion.step)]
    inputs = [fused for fusion in convolutions for fused in finder.fuse_input(fusion.step)]
    pools = [fused for fusion in convolutions + inputs for fused in finder.fuse_pool(fusion)]

    tails = [f for f in convolutions + shortcuts if _is_1x1_conv(f.step) and f.step.operands["WINDOW"].stride == 1]
    heads = [f for f in convolutions if f.step.shape[2] <= _MAX_CHANNELS and not _is_1x1_conv(f.step)]
    # Pairs of a candidate and the last step that it computes.
    singles = [
        (_make_input_resident(f), f.replaces[0]) for f in tails if f.step.operands["WINDOW"].channels <= _MAX_CHANNELS
    ]
    singles += [
        (fused, tail.replaces[0])
        for head in heads
        for tail in tails
        if (fused := finder.fuse_chain(head, head.step, tail))
    ]
    doubles = [
        fused
        for fusion, last in singles
        for tail in tails
        if len(tail.replaces) == 1 and tail.step.shape[2] <= _MAX_CHANNELS
        if (fused := finder.fuse_chain(fusion, last, tail))
    ]
    return [*unfused, *shortcuts, *inputs, *pools, *(fusion for fusion, _ in singles), *doubles]


def select_cheapest_cover(steps: Sequence[Step], costs: Mapping[FusionCandidate, float]) -> list[FusionCandidate]:
    """Return the candidates that cover each of `steps` exactly once at minimum cost. Ties go to the earlier one."""
    step_indices = {step: index for index, step in enumerate(steps)}
    by_first_index: dict[int, list[tuple[FusionCandidate, frozenset[int]]]] = {}
    for fusion in costs:
        indices = frozenset(step_indices[step] for step in fusion.replaces)
        by_first_index.setdefault(min(indices), []).append((fusion, indices))

    # The cheapest cover of the steps before `index`, keyed by the set of later steps that it also covers.
    best: dict[frozenset[int], tuple[float, list[FusionCandidate]]] = {frozenset(): (0.0, [])}
    for index in range(len(steps)):
        previous, best = best, {}
        for covered, (cost, selected) in previous.items():
            extensions = [(covered, cost, selected)] if index in covered else []
            extensions += [
                (covered | indices, cost + costs[fusion], [*selected, fusion])
                for fusion, indices in by_first_index.get(index, ())
                if not indices & covered
            ]
            for new_covered, new_cost, new_selected in extensions:
                if (state := new_covered - {index}) not in best or new_cost < best[state][0]:
                    best[state] = new_cost, new_selected
    return best[frozenset()][1]
