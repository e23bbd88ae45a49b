"""Random geometric augmentation. The teacher receives the same augmented images, so no labels are needed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LOG_SCALE_RANGE = (-0.35, 0.1)
"""The range of log(crop side / image side)."""
_MAX_LOG_STRETCH = 0.15
_MAX_OUT_OF_BOUNDS = 0.1
_REORIENT_PROBABILITY = 0.25


def augment_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomly crop, flip and transpose each of `images`. Pixels outside an image are filled by reflection."""
    image_count = len(images)
    stretch = rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, (image_count, 1)) * (1, -1)
    scale = np.exp(rng.uniform(*_LOG_SCALE_RANGE, (image_count, 1)) + stretch)
    flips = np.where(rng.random((image_count, 2)) < (0.5, _REORIENT_PROBABILITY), -1, 1)
    axes = np.where(rng.random((image_count, 1, 1)) < _REORIENT_PROBABILITY, np.eye(2)[::-1], np.eye(2))
    centre = rng.uniform(-1, 1, (image_count, 2)) * (abs(1 - scale) + _MAX_OUT_OF_BOUNDS)
    affine = np.dstack([(scale * flips)[:, :, None] * axes, centre])
    grid = F.affine_grid(images.new_tensor(affine), list(images.shape), align_corners=False)
    augmented = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return augmented.contiguous(memory_format=torch.channels_last)
