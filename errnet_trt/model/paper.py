"""ERRNet as its paper describes it. docs/training.md lists the design choices that the paper leaves unspecified."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from .layers import ConvNorm, Network, apply_reverse_attention, resize_like


class ConvNormRelu(ConvNorm):
    def forward(self, x: Tensor) -> Tensor:
        return relu(super().forward(x))


class GlobalPrior(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(ConvNormRelu(2048, 256, dilation) for dilation in (1, 6, 12, 18))
        self.merge = ConvNormRelu(4 * 256 + 2048)
        self.out = nn.Conv2d(64, 1, 1)

    def forward(self, e5: Tensor) -> Tensor:
        return self.out(self.merge(torch.cat([*(branch(e5) for branch in self.branches), e5], 1)))


class EdgePrior(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.w = ConvNormRelu(64), ConvNormRelu(256), ConvNormRelu(64)
        self.aw, self.bw, self.merge = ConvNormRelu(64), ConvNormRelu(64), ConvNormRelu(128)
        self.out = nn.Conv2d(64, 1, 1)

    def forward(self, e1: Tensor, e2: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self.a(e1), self.b(e2)
        w = self.w(a * b)
        edges = self.merge(torch.cat([self.aw(a + w), self.bw(b + w)], 1))
        return edges, self.out(edges)


class Recalibration(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out = nn.Conv2d(64 + channels, 1, 3, padding=1)

    def forward(self, features: Tensor, guidance: Tensor, edges: Tensor) -> Tensor:
        return self.out(torch.cat([resize_like(edges, features), apply_reverse_attention(features, guidance)], 1))


class PaperNetwork(Network):
    def __init__(self, encoder: str) -> None:
        super().__init__(encoder)
        self.prior = GlobalPrior()
        self.edge = EdgePrior()
        self.unit5, self.unit4, self.unit3 = Recalibration(2048), Recalibration(1024), Recalibration(512)

    def run_heads(self, e1: Tensor, e2: Tensor, e3: Tensor, e4: Tensor, e5: Tensor) -> tuple[Tensor, ...]:
        edges, p_e = self.edge(e1, e2)
        p_g = self.prior(e5)
        p_5 = self.unit5(e5, p_g, edges)
        p_4 = self.unit4(e4, resize_like(p_5, e4) + resize_like(p_g, e4), edges)
        p_3 = self.unit3(e3, resize_like(p_4, e3) + resize_like(p_g, e3), edges)
        return p_e, p_g, p_5, p_4, p_3
