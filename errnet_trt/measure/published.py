"""The scores in the ERRNet paper: Ji, Zhu, Zhuge and Fu, Pattern Recognition 123 (2022). Quoted, not measured."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PublishedScores:
    dataset: str
    model: str
    s_measure: float
    e_measure: float
    weighted_f: float
    mae: float
    dice: float | None = None
    iou: float | None = None


_RESNET, _RES2NET = "ERRNet paper (quoted)", "ERRNet paper, Res2Net (quoted)"
_SCORES = {
    row.dataset: row
    for row in (
        PublishedScores("chameleon", _RESNET, 0.877, 0.927, 0.805, 0.036),
        PublishedScores("camo", _RESNET, 0.761, 0.817, 0.660, 0.088),
        PublishedScores("cod10k", _RESNET, 0.780, 0.867, 0.629, 0.044),
        PublishedScores("kvasir", _RES2NET, 0.911, 0.952, 0.891, 0.027, 0.901, 0.840),
        PublishedScores("clinicdb", _RES2NET, 0.940, 0.986, 0.917, 0.009, 0.918, 0.868),
    )
}
_NAME_PATTERN = re.compile(rf"(?:cvc)?({'|'.join(_SCORES)})(?:v\d+|cviu2019|seg|te|test(?:ing)?|(?:data)?set)*")
"""Matches the names of the datasets' archives, in lowercase and without punctuation."""


def get_published_scores(dataset: str) -> PublishedScores | None:
    """Return the paper's scores for the test set named `dataset`, or `None` if it has none."""
    match = _NAME_PATTERN.fullmatch(re.sub(r"[ ._-]", "", dataset.lower()))
    return replace(_SCORES[match[1]], dataset=dataset) if match else None
