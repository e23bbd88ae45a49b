"""Layers and the base class that both architectures use."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..contract import INPUT_SIZE

STRIDE = 32
"""The encoder's total stride: it halves the resolution five times."""
TIMM_NAMES = {"resnet50": "resnet50.tv_in1k", "res2net50": "res2net50d.in1k"}
"""`res2net50` is Res2Net-50 26w×4s with the deep stem, which its authors call v1b."""


def resize_like(x: Tensor, reference: Tensor) -> Tensor:
    """Resize `x` to the size of `reference`: bilinear, with aligned corners, and no antialiasing when downscaling."""
    if x.shape[2:] == reference.shape[2:]:
        return x
    return F.interpolate(x, reference.shape[2:], mode="bilinear", align_corners=True)


def downscale_image(image: Tensor, side: int) -> Tensor:
    """Scale `image` by `side` / 352, with its height and width rounded to multiples of `STRIDE`."""
    if side == INPUT_SIZE:
        return image
    size = [STRIDE * max(1, round(length * side / INPUT_SIZE / STRIDE)) for length in image.shape[2:]]
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def apply_reverse_attention(features: Tensor, guidance: Tensor) -> Tensor:
    """Suppress `features` wherever the `guidance` logits already predict foreground."""
    return (1 - torch.sigmoid(guidance)) * features


class ConvNorm(nn.Module):
    """3×3 convolution and batch norm, with no activation."""

    def __init__(self, in_channels: int, out_channels: int = 64, dilation: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False)
        self.bn = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class Network(nn.Module):
    """An encoder and five heads. Subclasses implement `run_heads`, which returns logits at each head's resolution."""

    side = INPUT_SIZE
    """The side that a 352-pixel image is downscaled to before the encoder. Only a pruned network has less than 352."""

    def __init__(self, encoder: str) -> None:
        super().__init__()
        self.resnet: timm.models.ResNet = timm.create_model(TIMM_NAMES[encoder], num_classes=0)  # type: ignore[assignment]

    def extract_features(self, image: Tensor) -> list[Tensor]:
        """Return the encoder feature maps E1 to E5."""
        resnet = self.resnet
        features = [resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(image))))]
        for name in ("layer1", "layer2", "layer3", "layer4"):
            features.append(resnet.get_submodule(name)(features[-1]))
        return features

    def run_heads(self, e1: Tensor, e2: Tensor, e3: Tensor, e4: Tensor, e5: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def compute_logits(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the logits in the order of `contract.OUTPUTS`, resized to the size of `image`."""
        features = self.extract_features(downscale_image(image, self.side))
        return tuple(resize_like(logit, image) for logit in self.run_heads(*features))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.sigmoid(logit) for logit in self.compute_logits(image))
