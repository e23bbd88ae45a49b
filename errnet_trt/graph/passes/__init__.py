"""Exact graph rewrites. Each matches a pattern, assumes no architecture, and leaves other graphs unchanged.

The function name of a pass is stored in graph metadata, so renaming one changes a stored value.
"""

from collections.abc import Callable, Iterable

from ..ir import Graph
from .attention import attention_as_heads
from .gates import convolve_before_gates, separate_ungated_inputs
from .merge import merge_concatenated_siblings, merge_projection_shortcuts, merge_siblings
from .pooled_branch import fold_pooled_branch
from .resizes import resize_by_matrices
from .stem import stem_space_to_depth
from .taps import drop_dead_taps, split_long_sums_by_group, split_long_sums_by_tap

Pass = Callable[[Graph], Graph]
DEFAULT_PASSES: tuple[Pass, ...] = (drop_dead_taps, fold_pooled_branch, merge_concatenated_siblings)
"""Passes applied to every export: each removes arithmetic or kernels, and adds no data movement."""

CANDIDATE_PASSES: dict[str, tuple[Pass, ...]] = {
    "long sums by tap": (split_long_sums_by_tap,),
    "long sums by group": (split_long_sums_by_group,),
    "edge halves apart": (separate_ungated_inputs,),
    "convolve before gates": (separate_ungated_inputs, split_long_sums_by_tap, convolve_before_gates, merge_siblings),
    "merged siblings": (merge_siblings,),
    "merged shortcuts": (merge_projection_shortcuts,),
    "attention as heads": (attention_as_heads,),
    "space-to-depth stem": (stem_space_to_depth,),
    "resizes as matrices": (resize_by_matrices,),
}
"""Passes that `build --tune` tries: each trades one cost for another, so it must be benchmarked on the GPU."""


def apply_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    """Apply `passes` in order, and record those that changed `graph` in its metadata."""
    for graph_pass in passes:
        rewritten = graph_pass(graph)
        if set(rewritten.nodes) != set(graph.nodes):
            graph = rewritten.replace_metadata(passes=(*graph.metadata.passes, graph_pass.__name__))
    return graph
