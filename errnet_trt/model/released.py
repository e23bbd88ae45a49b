"""The architecture of ERRNet's public checkpoint. Attribute names are the checkpoint's state dict keys."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from .layers import ConvNorm, Network, apply_reverse_attention, resize_like


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_conv = nn.Conv2d(256, 64, 1)
        self.key_conv = nn.Conv2d(256, 64, 1)
        self.value_conv = nn.Conv2d(256, 256, 1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, y: Tensor) -> Tensor:
        query, key, value = (conv(y).flatten(2) for conv in (self.query_conv, self.key_conv, self.value_conv))
        attention = torch.softmax(query.transpose(1, 2) @ key, dim=-1)  # Not scaled by 1/√d.
        return y + self.gamma * (value @ attention.transpose(1, 2)).reshape(y.shape)


class GlobalPrior(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.bn_x = nn.Conv2d(2048, 512, 1), nn.BatchNorm2d(512)
        self.conv2d_0, self.bn_0 = nn.Conv2d(2048, 512, 1), nn.BatchNorm2d(512)
        self.conv2d_1, self.bn_1 = nn.Conv2d(2048, 512, 3, padding=6, dilation=6), nn.BatchNorm2d(512)
        self.conv2d_2, self.bn_2 = nn.Conv2d(2048, 512, 3, padding=12, dilation=12), nn.BatchNorm2d(512)
        self.conv2d_3, self.bn_3 = nn.Conv2d(2048, 512, 3, padding=18, dilation=18), nn.BatchNorm2d(512)
        self.bottleneck, self.bn = nn.Conv2d(2560, 256, 3, padding=1), nn.BatchNorm2d(256)
        self.prelu = nn.PReLU()
        self.sa = SelfAttention()
        self.conv51 = nn.Sequential(
            nn.Conv2d(256, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.Dropout2d(0.1)
        )
        self.conv_out = nn.Conv2d(64, 1, 1)

    def forward(self, e5: Tensor) -> Tensor:
        branches = [
            resize_like(relu(self.bn_x(self.conv(e5.mean((2, 3), keepdim=True)))), e5),
            relu(self.bn_0(self.conv2d_0(e5))),
            relu(self.bn_1(self.conv2d_1(e5))),
            relu(self.bn_2(self.conv2d_2(e5))),
            relu(self.bn_3(self.conv2d_3(e5))),
        ]
        y = self.prelu(self.bn(self.bottleneck(torch.cat(branches, 1))))
        return self.conv_out(self.conv51(self.sa(y)))


class EdgePrior(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1h, self.conv2h, self.conv3h, self.conv4h = (ConvNorm(channels) for channels in (64, 64, 64, 64))
        self.conv1v, self.conv2v, self.conv3v, self.conv4v = (ConvNorm(channels) for channels in (256, 64, 64, 64))
        self.conv5 = ConvNorm(128)
        self.conv_out = nn.Conv2d(64, 1, 1)

    def forward(self, e1: Tensor, e2: Tensor) -> tuple[Tensor, Tensor]:
        h, v = relu(self.conv1h(e1)), relu(self.conv1v(e2))
        f = relu(self.conv2h(h)) * relu(self.conv2v(v))
        a = relu(self.conv4h(relu(self.conv3h(f)) + h))
        b = relu(self.conv4v(relu(self.conv3v(f)) + v))
        edges = self.conv5(torch.cat([a, b], 1))
        return edges, self.conv_out(edges)


class Recalibration(nn.Module):
    def __init__(self, in_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.ra_conv1 = ConvNorm(in_channels + 64, hidden_channels)
        self.ra_conv2 = ConvNorm(hidden_channels, hidden_channels)
        self.ra_conv3 = ConvNorm(hidden_channels, hidden_channels)
        self.ra_out = nn.Conv2d(hidden_channels, 1, 3, padding=1)

    def forward(self, features: Tensor, guidance: Tensor, edges: Tensor) -> Tensor:
        prior, edge_features = resize_like(guidance, features), resize_like(edges, features)
        hidden = self.ra_conv1(torch.cat([apply_reverse_attention(features, prior), edge_features], 1))
        return self.ra_out(relu(self.ra_conv3(relu(self.ra_conv2(hidden))))) + prior


class ReleasedNetwork(Network):
    def __init__(self, encoder: str) -> None:
        super().__init__(encoder)
        self.ASPP_Global = GlobalPrior()
        self.sea = EdgePrior()
        self.rru_4 = Recalibration(2048, 256)
        self.rru_3 = Recalibration(1024, 64)
        self.rru_2 = Recalibration(512, 64)

    def run_heads(self, e1: Tensor, e2: Tensor, e3: Tensor, e4: Tensor, e5: Tensor) -> tuple[Tensor, ...]:
        edges, p_e = self.sea(e1, e2)
        p_g = self.ASPP_Global(e5)
        p_5 = self.rru_4(e5, p_g, edges)
        p_4 = self.rru_3(e4, p_5 + p_g, edges)
        p_3 = self.rru_2(e3, p_4 + resize_like(p_g, p_4), edges)
        return p_e, p_g, p_5, p_4, p_3
