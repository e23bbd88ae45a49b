import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from errnet_trt.measure.metrics import compute_auc, compute_scores_and_curves
from tests.support.metric_cases import make_metric_cases
from tests.support.models import ROOT

TOOLBOX_SCORES = json.loads((ROOT / "tests/data/pysodmetrics.json").read_text())


def compute_scores(*arguments):
    return compute_scores_and_curves(*arguments)[0]


def test_auc_counts_ties_as_half():
    assert compute_auc([0.9, 0.5, 0.1], [0.5, 0.0]) == (2 + 1.5 + 1) / 6


@pytest.mark.parametrize("name", make_metric_cases())
def test_matches_pysodmetrics(name):
    for stretch, expected in zip((True, False), TOOLBOX_SCORES[name], strict=True):
        scores, curves = compute_scores_and_curves(*make_metric_cases()[name], stretch)
        curve_statistics = curves.f_measure.max(), curves.e_measure.max(), curves.precision.mean(), curves.recall.mean()
        assert (*scores, *curve_statistics) == pytest.approx(expected, abs=1e-7)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    array_shapes(min_dims=2, max_dims=2, max_side=7).flatmap(lambda s: st.tuples(arrays(np.uint8, s), arrays(bool, s)))
)
def test_scores_are_finite_for_any_shape(case):
    levels, target = case
    assert np.isfinite(compute_scores(levels, target)).all()
    perfect_scores = compute_scores(target.astype(np.uint8) * 255, target)
    assert perfect_scores.mae == 0 and perfect_scores.dice == target.any()
