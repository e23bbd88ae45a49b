"""Networks with fewer channels or blocks than the published ones, described by their convolutions' widths."""

from collections.abc import Mapping, Sequence

from timm.models.res2net import Bottle2neck
from torch import nn

from .layers import Network

Widths = Mapping[str, Sequence[int]]
"""Input and output channels by module name: two numbers for a convolution, and one for a batch norm."""


def get_widths(network: Network) -> dict[str, list[int]]:
    return {
        name: [module.in_channels, module.out_channels] if isinstance(module, nn.Conv2d) else [module.num_features]
        for name, module in network.named_modules()
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d)
    }


def set_widths(network: Network, widths: Widths) -> None:
    """Replace each layer with an untrained one of `widths`, never wider. Drop encoder blocks that `widths` omits."""
    for stage in (f"resnet.layer{number}" for number in range(1, 5)):
        blocks = (
            block
            for index, block in network.get_submodule(stage).named_children()
            if f"{stage}.{index}.conv1" in widths
        )
        network.set_submodule(stage, nn.Sequential(*blocks))
    for name, max_widths in get_widths(network).items():
        if not all(0 < width <= limit for width, limit in zip(widths[name], max_widths, strict=True)):
            raise ValueError(f"{name} has widths {widths[name]}, expected 1 to {max_widths}")
        layer = network.get_submodule(name)
        if isinstance(layer, nn.Conv2d):
            in_channels, out_channels = widths[name]
            geometry = {key: getattr(layer, key) for key in ("kernel_size", "stride", "padding", "dilation")}
            network.set_submodule(name, nn.Conv2d(in_channels, out_channels, bias=layer.bias is not None, **geometry))
        else:
            network.set_submodule(name, nn.BatchNorm2d(widths[name][0]))
    for name, block in network.named_modules():
        if isinstance(block, Bottle2neck):
            block.width = widths[f"{name}.convs.0"][0]
