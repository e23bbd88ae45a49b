import math

import numpy as np
import pytest
import torch

from errnet_trt.training.losses import (
    compute_pixel_weights,
    compute_total_loss,
    compute_weighted_cross_entropy,
    compute_weighted_iou_loss,
)


def make_row(*values):
    return torch.tensor(values, dtype=torch.float64).view(1, 1, 1, -1)


# Probabilities 3/4 and 1/2, on an object pixel of weight 3 and a background pixel of weight 1.
LOGITS, TARGET, WEIGHTS = make_row(math.log(3), 0), make_row(1, 0), make_row(3, 1)


def test_pixel_weights_match_a_naive_box_filter():
    target = np.zeros((40, 36))
    target[5:30, 10:22] = 1
    expected = [
        [
            1 + 5 * abs(target[max(y - 15, 0) : y + 16, max(x - 15, 0) : x + 16].sum() / 961 - target[y, x])
            for x in range(36)
        ]
        for y in range(40)
    ]
    np.testing.assert_allclose(compute_pixel_weights(torch.tensor(target)[None, None])[0, 0], expected)


def test_cross_entropy_applies_pixel_weights():
    assert compute_weighted_cross_entropy(LOGITS, TARGET, WEIGHTS) == pytest.approx(
        (3 * math.log(4 / 3) + math.log(2)) / 4
    )
    assert compute_weighted_cross_entropy(LOGITS, TARGET, make_row(1, 1)) == pytest.approx(
        (math.log(4 / 3) + math.log(2)) / 2
    )


def test_iou_loss_applies_pixel_weights():
    assert compute_weighted_iou_loss(LOGITS, TARGET, WEIGHTS) == pytest.approx(1 - (2.25 + 1) / (3.5 + 1))


def test_total_loss_sums_one_edge_loss_and_four_mask_losses():
    """With an empty target every weight is 1, and two pixels with logits of 0 have a union of 1."""
    empty = make_row(0, 0).float()
    assert compute_total_loss([empty + math.log(3), *[empty] * 4], empty, empty) == pytest.approx(
        math.log(4) + 4 * (math.log(2) + 0.5)
    )
