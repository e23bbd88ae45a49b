"""The stem: the network's first convolution."""

import numpy as np

from ..ir import Graph, GraphEditor


def stem_space_to_depth(graph: Graph) -> Graph:
    """Three channels underutilize a tensor core. Folding each 2×2 block into 12 channels turns stride 2 into 1."""
    edit = GraphEditor(graph)
    for conv in graph.find_nodes("Conv"):
        (weight, bias), (_, channels, *spatial_dims) = graph.get_weight_and_bias(conv), graph.get_shape(conv.inputs[0])
        kernel_size, pad = weight.shape[2], weight.shape[2] // 2
        stem_attrs = {"strides": [2, 2], "dilations": [1, 1], "pads": [pad] * 4, "group": 1}
        if (
            channels > 4
            or kernel_size % 2 == 0
            or any(dim % 2 for dim in spatial_dims)
            or any(conv.attrs[key] != stem_attrs[key] for key in stem_attrs)
        ):
            continue
        padded = np.pad(weight, [(0, 0), (0, 0), *[(pad % 2, 1 - pad % 2)] * 2])  # Aligns the kernel to a block.
        block_count, pad_before = (kernel_size + 1) // 2, (pad + 1) // 2
        folded = (
            padded.reshape(-1, channels, block_count, 2, block_count, 2)
            .transpose(0, 3, 5, 1, 2, 4)
            .reshape(-1, 4 * channels, block_count, block_count)
        )
        x = edit.add_node("SpaceToDepth", f"{conv.name}/blocks", conv.inputs[0], blocksize=2)
        edit.add_conv(conv.name, x, folded, bias, pads=[pad_before, pad_before, *[block_count - 1 - pad_before] * 2])
    return edit.build_graph()
