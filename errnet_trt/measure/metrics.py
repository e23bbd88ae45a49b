"""Standard metrics of a predicted map against its ground-truth mask, as the field's evaluation toolbox computes them.

S-measure: Fan et al., ICCV 2017. E-measure: Fan et al., IJCAI 2018. Weighted F-measure: Margolin et al., CVPR 2014.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

_EPS = float(np.spacing(1))
_BETA_SQUARED = 0.3
"""β² of the F-measure, which weights precision above recall."""


class Scores(NamedTuple):
    s_measure: float
    e_measure: float
    weighted_f: float
    mae: float
    dice: float
    iou: float


class Curves(NamedTuple):
    """Each metric at the 256 thresholds, in ascending order."""

    precision: np.ndarray
    recall: np.ndarray
    f_measure: np.ndarray
    e_measure: np.ndarray


def _count_levels(levels: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return [2, 256] histograms of `levels` for background and foreground, which determine all but weighted F."""
    return np.bincount((target.astype(np.uint16) << 8 | levels).ravel(), minlength=512).reshape(2, 256)


def _compute_object_similarity(values: np.ndarray, counts: np.ndarray) -> float:
    total = counts.sum()
    mean = values @ counts / total
    std = np.sqrt((values - mean) ** 2 @ counts / max(total - 1, 1))
    return 2 * mean / (mean**2 + 1 + std + _EPS)


def _compute_ssim(values: np.ndarray, counts: np.ndarray) -> float:
    total, level_counts, class_counts = counts.sum(), counts.sum(0), counts.sum(1)
    x, y = values @ (level_counts / total), class_counts[1] / total
    dx, dy = values - x, np.array([0, 1]) - y
    variance_sum = (dx**2 @ level_counts + dy**2 @ class_counts) / (total - 1 + _EPS)
    numerator = 4 * x * y * (dy @ counts @ dx) / (total - 1 + _EPS) if class_counts.all() else 0.0
    denominator = (x**2 + y**2) * variance_sum
    return numerator / (denominator + _EPS) if numerator else float(denominator == 0)


def _compute_s_measure(levels: np.ndarray, target: np.ndarray, values: np.ndarray, counts: np.ndarray) -> float:
    fraction, mean = target.mean(), values @ counts.sum(0) / target.size
    if fraction in (0, 1):
        return mean if fraction else 1 - mean
    object_score = fraction * _compute_object_similarity(values, counts[1])
    object_score += (1 - fraction) * _compute_object_similarity(1 - values, counts[0])
    row, column = (round(target.sum(1 - axis) @ np.arange(target.shape[axis]) / counts[1].sum()) + 1 for axis in (0, 1))
    quadrants = [(rows, columns) for rows in np.s_[:row, row:] for columns in np.s_[:column, column:]]
    histograms = (_count_levels(levels[quadrant], target[quadrant]) for quadrant in quadrants)
    region_score = sum(hist.sum() / target.size * _compute_ssim(values, hist) for hist in histograms if hist.any())
    return max(0.0, (object_score + region_score) / 2)


def _compute_curves(values: np.ndarray, counts: np.ndarray) -> Curves:
    total, class_counts = counts.sum(), counts.sum(1)
    positives = counts @ ((values * 255).astype(np.uint8)[:, None] >= np.arange(256))
    confusion = np.stack([class_counts[:, None] - positives, positives])  # [predicted, true, threshold]
    if not class_counts.all():
        enhanced = confusion[0, 0] + confusion[1, 1]
    else:
        dx = np.array([0, 1])[:, None, None] - positives.sum(0) / total
        dy = np.array([0, 1])[None, :, None] - class_counts[1] / total
        enhanced = (confusion * (2 * dx * dy / (dx**2 + dy**2 + _EPS) + 1) ** 2 / 4).sum((0, 1))
    precision, recall = positives[1] / np.maximum(positives.sum(0), 1), positives[1] / max(class_counts[1], 1)
    f_measure = (1 + _BETA_SQUARED) * precision * recall / np.maximum(_BETA_SQUARED * precision + recall, _EPS)
    return Curves(precision, recall, f_measure, enhanced / max(total - 1, 1))


def _compute_weighted_f(predicted: np.ndarray, target: np.ndarray) -> float:
    if not target.any():
        return 0.0
    distance, nearest = ndimage.distance_transform_edt(~target, return_indices=True)
    error = np.abs(predicted - target)
    smoothed = cv2.GaussianBlur(error[tuple(nearest)], (7, 7), 5, borderType=cv2.BORDER_CONSTANT)
    false_negatives = np.minimum(error[target], smoothed[target])
    false_positives = (error[~target] * (2 - np.exp2(distance[~target] / -5))).sum()
    true_positives = false_negatives.size - false_negatives.sum()
    recall = true_positives / false_negatives.size
    precision = true_positives / (true_positives + false_positives + _EPS)
    return 2 * recall * precision / (recall + precision + _EPS)


def compute_dice(predicted: np.ndarray, target: np.ndarray) -> float:
    """Return the Dice coefficient of two boolean masks. As in the toolbox, it is 0 if both are empty."""
    total_area = int(np.count_nonzero(predicted) + np.count_nonzero(target))
    return 2 * int(np.count_nonzero(predicted & target)) / max(total_area, 1)


def compute_auc(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """Return the ROC AUC: the probability that a positive scores above a negative, with ties counting half."""
    lower, upper = (np.searchsorted(np.sort(negatives), positives, side) for side in ("left", "right"))
    return float((lower + upper).mean() / (2 * len(negatives)))


def compute_scores_and_curves(levels: np.ndarray, target: np.ndarray, stretch: bool = True) -> tuple[Scores, Curves]:
    """Score the 8-bit map `levels` against boolean `target`. `stretch` min-max scales it first, like the toolbox."""
    values, low, high = np.arange(256) / 255, levels.min() / 255, levels.max() / 255
    if stretch and high > low:
        values = ((values - low) / (high - low)).clip(0, 1)
    counts = _count_levels(levels, target)
    dice_score, curves = compute_dice((values > 0.5)[levels], target), _compute_curves(values, counts)
    scores = Scores(
        float(_compute_s_measure(levels, target, values, counts)),
        float(curves.e_measure.mean()),
        float(_compute_weighted_f(values[levels], target)),
        float((values @ counts[0] + (1 - values) @ counts[1]) / target.size),
        dice_score,
        dice_score / (2 - dice_score),
    )
    return scores, curves
