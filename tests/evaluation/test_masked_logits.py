"""A masked class or label has probability 0, whichever value masks it."""

import numpy as np
import pytest
from helpers import labelled, problem
from scipy.special import expit, logit, softmax
from sklearn.metrics import roc_auc_score

import calibrant as cb

MASK_VALUES = pytest.mark.parametrize("mask_value", [-np.inf, -1e4, np.finfo(np.float32).min])


def assert_finite_intervals(result):
    for stage, intervals in result.intervals.items():
        for name, interval in intervals.items():
            assert np.isfinite([interval.estimate, interval.low, interval.high]).all(), (stage, name)


@MASK_VALUES
@pytest.mark.parametrize("shape", [(600, 4), (600, 2), (8, 3, 10, 10)])
def test_masked_classes_score_like_zero_probabilities(shape, mask_value):
    logits, labels = problem(shape)
    # This also masks some true classes.
    is_masked = (np.random.default_rng(0).random(shape) < 0.3) & (logits < logits.max(axis=1, keepdims=True))
    logits[is_masked] = mask_value
    result = cb.evaluate(logits, labels, cb.TemperatureScaling().fit(*problem(shape, seed=1)))
    assert_finite_intervals(result)
    probs = softmax(logits.astype(np.float64), axis=1)
    expected = cb.evaluate(probs, labels).before
    for name in {"nll", "brier", "ece", "accuracy", "auc"} & expected.keys():
        assert result.before[name] == pytest.approx(expected[name], rel=1e-4)
    assert result.before["nll"] == pytest.approx(cb.negative_log_likelihood(probs, labels), rel=1e-4)
    assert "nan" not in str(cb.compare({"a": logits, "b": logits / 2}, labels)).lower()


@MASK_VALUES
def test_masked_labels_score_like_zero_probabilities(mask_value):
    probs, targets = labelled(600, 2)
    logits = np.where(np.random.default_rng(0).random(probs.shape) < 0.2, mask_value, logit(probs))
    result = cb.evaluate(logits, targets)
    assert_finite_intervals(result)
    expected = cb.evaluate(expit(logits), targets).before
    for name in ("nll", "brier", "ece", "auc", "average_precision", "f1"):
        assert result.before[name] == pytest.approx(expected[name], rel=1e-4)
    assert cb.auc_interval(targets, logits).estimate == pytest.approx(roc_auc_score(targets, expit(logits)))


@pytest.mark.parametrize("plot", [cb.plots.reliability_diagram, cb.plots.calibration_curve])
def test_plots_of_masked_logits_are_finite(plot):
    logits, labels = problem((600, 2))
    logits[::10, 0] = -np.inf
    logits[5::10, 1] = -np.inf
    assert np.isfinite(plot(logits, labels).lines[-1].get_xydata()).all()
