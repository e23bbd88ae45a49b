"""Aggregation of per-image scores into dataset scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..contract import MIN_AREA
from ..images.objects import find_objects
from .metrics import Curves, Scores, compute_auc, compute_scores_and_curves


@dataclass(frozen=True)
class ImageScores:
    """The scores of one image."""

    name: str
    scores: Scores
    curves: Curves
    is_empty: bool
    """Whether the ground-truth mask contains no object."""
    object_count: int
    image_score: float
    """This and the object count match `predict --objects` with default options, so never come from a stretched map."""


@dataclass(frozen=True)
class MeanScores:
    model: str
    dataset: str
    images: int
    s_measure: float
    e_measure: float
    weighted_f: float
    mae: float
    dice: float
    iou: float
    max_f: float
    max_e: float
    """This and `max_f` use the single threshold that is best for the entire dataset."""
    empty_images: int
    false_alarms: float | None
    """The fraction of the empty images in which an object is detected."""
    auc: float | None
    """The ROC AUC of the image score, for separating images that contain an object from empty ones."""
    by_class: dict[str, "MeanScores"] = field(default_factory=dict)
    """Scores per COD10K super-class, if the file names encode one."""


def score_image(name: str, levels: np.ndarray, target: np.ndarray, stretch: bool) -> ImageScores:
    """Score the 8-bit map `levels` against the boolean mask `target`."""
    detections = find_objects(np.divide(levels, 255, dtype=np.float32), 0.5, MIN_AREA)
    scores, curves = compute_scores_and_curves(levels, target, stretch)
    return ImageScores(name, scores, curves, not target.any(), len(detections.objects), detections.score)


def compute_mean_curves(images: Sequence[ImageScores]) -> Curves:
    return Curves(*sum((np.array(image.curves) for image in images), np.zeros(1)) / len(images))


def compute_mean_scores(model: str, dataset: str, images: Sequence[ImageScores]) -> MeanScores:
    curves = compute_mean_curves(images)
    empty, nonempty = ([image for image in images if image.is_empty == is_empty] for is_empty in (True, False))
    image_scores = [[image.image_score for image in group] for group in (nonempty, empty)]
    return MeanScores(
        model,
        dataset,
        len(images),
        **dict(zip(Scores._fields, np.mean([image.scores for image in images], 0).tolist())),
        max_f=float(curves.f_measure.max()),
        max_e=float(curves.e_measure.max()),
        empty_images=len(empty),
        false_alarms=sum(image.object_count > 0 for image in empty) / len(empty) if empty else None,
        auc=compute_auc(*image_scores) if empty and nonempty else None,
    )
