"""The five losses, with F3Net's pixel weights, which emphasize pixels that differ from their neighbourhood."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_SPATIAL_DIMS = (2, 3)


def compute_pixel_weights(target: Tensor) -> Tensor:
    """Return 1 + 5·|mean₃₁(`target`) − `target`|. The box filter is separable, and counts its padding as zeros."""
    mean = F.avg_pool2d(F.pad(target, [15] * 4), (1, 31), 1)
    return 1 + 5 * (F.avg_pool2d(mean, (31, 1), 1) - target).abs()


def compute_weighted_cross_entropy(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    pixel_losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return ((weights * pixel_losses).sum(_SPATIAL_DIMS) / weights.sum(_SPATIAL_DIMS)).mean()


def compute_weighted_iou_loss(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    probabilities = torch.sigmoid(logits)
    intersection = (probabilities * target * weights).sum(_SPATIAL_DIMS)
    total = ((probabilities + target) * weights).sum(_SPATIAL_DIMS)
    return (1 - (intersection + 1) / (total - intersection + 1)).mean()


def compute_total_loss(logits: Sequence[Tensor], mask: Tensor, edge: Tensor) -> Tensor:
    """Sum the edge loss and the four mask losses. `logits` has P_e first, then the four mask outputs."""
    edge_logits, *mask_logits = (head_logits.float() for head_logits in logits)
    weights = compute_pixel_weights(mask)
    loss = compute_weighted_cross_entropy(edge_logits, edge, compute_pixel_weights(edge))
    for head_logits in mask_logits:
        loss = loss + compute_weighted_cross_entropy(head_logits, mask, weights)
        loss = loss + compute_weighted_iou_loss(head_logits, mask, weights)
    return loss
