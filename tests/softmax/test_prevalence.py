"""Calibrators of classes at another prevalence."""

import numpy as np
import pytest
import torch
from helpers import each, problem, volumes
from scipy.special import softmax

import calibrant as cb


@each([cb.TemperatureScaling, cb.EnsembleTemperatureScaling, cb.SpatialScaling, cb.AutoCalibrator])
def test_it_is_bayes_rule_in_every_interface(method, tmp_path):
    logits, labels = volumes((20, 20), 6)
    calibrator, wanted = method().fit(logits, labels), np.array([0.2, 0.3, 0.5])
    with pytest.warns(cb.CalibrationWarning, match="no longer keeps the top class"):
        calibrator.with_prevalence([0.9, 0.05, 0.05]).with_prevalence(wanted).save(tmp_path / "cal.json")
    moved = cb.load_calibrator(tmp_path / "cal.json")
    expected = calibrator.transform(logits) * (wanted * labels.size / np.bincount(labels.ravel()))[:, None, None]
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(moved.transform(logits), expected, atol=1e-6)
    np.testing.assert_allclose(softmax(moved.decision_function(logits), axis=1), expected, atol=1e-5)
    np.testing.assert_allclose(moved.to_torch()(torch.tensor(logits)), expected, atol=1e-4)
    np.testing.assert_array_equal(moved.predict(logits), expected.argmax(axis=1))
    assert list(moved.prevalence_.values()) == pytest.approx(wanted)
    assert moved.result_ == calibrator.result_


def test_classes_that_are_not_named_share_the_rest():
    logits, labels = problem((2000, 3))
    calibrator, counts = cb.MatrixScaling().fit(logits, labels), np.bincount(labels)
    moved = calibrator.with_prevalence({2: 0.1})
    assert list(moved.prevalence_.values()) == pytest.approx([*(0.9 * counts[:2] / counts[:2].sum()), 0.1])
    np.testing.assert_array_equal(moved.weights_, calibrator.weights_)


@pytest.mark.parametrize(
    ("prevalence", "message"),
    [
        (0.1, "a number for each of the classes 0, 1, 2"),
        ([0.5, 0.4, 0.3], "sum to 1.2"),
        ({"cat": 0.1}, "has the classes cat"),
        ({0: 20}, "below 1, but is 20"),
    ],
)
def test_errors(prevalence, message):
    with pytest.raises(ValueError, match=message):
        cb.MatrixScaling().fit(*problem((200, 3))).with_prevalence(prevalence)
