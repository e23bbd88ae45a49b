"""The pooled branch of an atrous pyramid."""

import numpy as np

from ..ir import BATCH, Graph, GraphEditor, make_int64_array
from .concat_weights import add_concat_conv, split_weight_by_input
from .taps import is_same_padded_3x3


def fold_pooled_branch(graph: Graph) -> Graph:
    """A spatially constant branch contributes one of a few terms, depending on which taps read padding at that pixel.

    So compute the term once per tap mask (nine: corners, edges, interior) and gather it instead of convolving.
    """
    edit = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        weights = split_weight_by_input(graph, conv) if is_same_padded_3x3(graph, conv) else {}
        resizes = (graph.get_producer(name, "Resize") for name in weights)
        pooled = next((node for node in resizes if node and graph.get_shape(node.inputs[0])[2:] == (1, 1)), None)
        if not pooled or len(weights) < 2:
            continue
        _, channels, height, width = graph.get_shape(conv.name)
        offsets = conv.attrs["dilations"][0] * np.arange(-1, 2)
        rows, columns = (np.isin(np.arange(size)[:, None] + offsets, np.arange(size)) for size in (height, width))
        pixel_masks = (rows[:, None, :, None] & columns[None, :, None, :]).reshape(-1, 3, 3)
        masks, mask_indices = np.unique(pixel_masks, axis=0, return_inverse=True)
        weight = np.einsum("oiyx,kyx->oki", weights.pop(pooled.name), masks.astype(np.float32))

        term = edit.add_conv(f"{conv.name}.pooled", pooled.inputs[0], weight.reshape(channels * len(masks), -1, 1, 1))
        term = edit.add_node(
            "Reshape", f"{conv.name}.pooled/cases", term, make_int64_array(BATCH, channels, len(masks))
        )
        lookup = mask_indices.reshape(height, width).astype(np.int32)
        term = edit.add_node("Gather", f"{conv.name}.pooled/term", term, lookup, axis=2)
        remainder = add_concat_conv(edit, f"{conv.name}.rest", conv, weights, graph.get_weight_and_bias(conv)[1])
        edit.add_node("Add", conv.name, remainder, term)
    return edit.build_graph()
