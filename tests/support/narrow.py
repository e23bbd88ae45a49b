"""A narrow ERRNet for fast tests: one block per stage and 1/8 of the channels, with all the same layer types."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import torch

from errnet_trt.model import checkpoint
from errnet_trt.model.random_weights import initialize_random_weights
from errnet_trt.model.weights import create_network, get_width_metadata
from errnet_trt.model.widths import get_widths


def _reduce_channel_count(channels):
    if channels <= 3:
        return channels
    return channels // 13 * 2 if channels % 13 == 0 else channels // 8  # Res2Net's 26 is not divisible by 8.


def create_narrow_network(arch="released", encoder="resnet50", widths=None):
    """Replaces the network factory. If a checkpoint passes its own `widths`, they take precedence."""
    if widths is None:
        with torch.device("meta"):
            full_widths = get_widths(create_network(arch, encoder))
        widths = {
            name: [_reduce_channel_count(channels) for channels in layer_widths]
            for name, layer_widths in full_widths.items()
            if not re.match(r"resnet\.layer\d\.[1-9]", name)
        }
    return create_network(arch, encoder, widths)


@contextmanager
def patch_network_factory():
    with (
        patch("errnet_trt.model.weights.create_network", create_narrow_network),
        patch("errnet_trt.workflows.train.create_network", create_narrow_network),
    ):
        yield


def write_narrow_checkpoint(path, arch="released", encoder="resnet50", seed=0):
    """Write random weights with realistic activations to `path`. Weights loaded from a file count as trained."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        initialize_random_weights(network := create_narrow_network(arch, encoder))
    metadata = get_width_metadata(network, arch, encoder)
    checkpoint.save_checkpoint(path, checkpoint.get_used_state(network), arch=arch, encoder=encoder, **metadata)
    return path
