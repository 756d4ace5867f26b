"""One binary model's output, as one score or as two columns."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import each, labelled, problem
from scipy.special import logit
from sklearn import metrics

import calibrant as cb

PROBS, TARGETS = (values[:, 0] for values in labelled(800, 1))
BOTH = np.c_[1 - PROBS, PROBS]


@each([cb.PerLabelCalibration, cb.MatrixScaling, cb.AutoCalibrator])
@pytest.mark.parametrize("input_type", ["probs", "logits"])
def test_both_forms_give_the_same(method, input_type):
    one, two = (PROBS, BOTH) if input_type == "probs" else (logit(PROBS), np.c_[0 * PROBS, logit(PROBS)])
    from_one, from_two = (method(input_type=input_type).fit(scores[:400], TARGETS[:400]) for scores in (one, two))
    probs = from_one.transform(one)
    np.testing.assert_allclose(from_two.transform(one), probs, atol=1e-6)
    np.testing.assert_allclose(from_one.transform(two), np.c_[1 - probs, probs], atol=1e-6)
    assert from_one.predict(two).tolist() == from_one.predict(one).tolist()
    assert from_one.transform(pd.Series(one, np.arange(800) + 5)).index[0] == 5
    for scores in (one, two):
        found = cb.evaluate(scores[400:], TARGETS[400:], from_one).after
        assert found["nll"] == pytest.approx(metrics.log_loss(TARGETS[400:], probs[400:]), rel=1e-5)
        assert found["auc"] == pytest.approx(metrics.roc_auc_score(TARGETS[400:], probs[400:]))
        assert found["recall"] == metrics.recall_score(TARGETS[400:], from_one.predict(one[400:]))
        assert cb.cross_fit(method(input_type=input_type), scores, TARGETS).shape == scores.shape


@pytest.mark.parametrize("scores", [PROBS, BOTH, BOTH.tolist()], ids=["one", "two", "lists"])
def test_the_metrics_take_both(scores):
    assert cb.negative_log_likelihood(scores, TARGETS) == pytest.approx(metrics.log_loss(TARGETS, PROBS))
    assert cb.brier_score(scores, TARGETS) == pytest.approx(2 * metrics.brier_score_loss(TARGETS, PROBS))
    assert cb.auc_interval(TARGETS, scores).estimate == pytest.approx(metrics.roc_auc_score(TARGETS, PROBS))
    assert cb.tune_thresholds(scores, TARGETS) == cb.tune_thresholds(PROBS, TARGETS)


def test_two_labels_are_not_taken_for_two_classes():
    with pytest.raises(ValueError, match="two labels and not one binary model"):
        cb.PerLabelCalibration().fit(labelled(800, 2)[0], TARGETS)


def test_predict_has_the_form_of_the_targets():
    logits, labels = problem((4, 3, 5, 6))
    calibrator = cb.MatrixScaling().fit(logits, labels)
    expected = calibrator.transform(logits).argmax(axis=1)
    np.testing.assert_array_equal(calibrator.predict(logits), expected)
    np.testing.assert_array_equal(calibrator.predict(list(logits)), expected)
    np.testing.assert_array_equal(calibrator.predict(cb.Case(logits[0])), expected[0])
    frame = pd.DataFrame(logits[:, :, 0, 0], index=[*"wxyz"])
    assert calibrator.predict(frame).to_dict() == dict(zip("wxyz", expected[:, 0, 0], strict=True))


@pytest.mark.parametrize(("shape", "noun", "other"), [((50, 2), "row", "voxel"), ((5, 2, 10), "voxel", "row")])
@pytest.mark.parametrize(("input_type", "value"), [("probs", 0.4), ("probs", 0), ("logits", 0.5)])
def test_errors_speak_of_rows_or_of_voxels(shape, noun, other, input_type, value):
    targets, wrong = problem(shape)[1], np.full(shape, value)
    calls = [cb.TemperatureScaling(input_type=input_type).fit, lambda *data: cb.evaluate(*data, input_type=input_type)]
    for call in calls + ([cb.brier_score] if input_type == "probs" else []):
        with pytest.raises(ValueError, match=noun) as caught:
            call(wrong, targets)
        assert other not in str(caught.value)


def test_a_row_of_logits_that_looks_like_probabilities_is_still_logits():
    calibrator = cb.PerLabelCalibration(input_type="logits").fit(logit(PROBS), TARGETS)
    assert calibrator.transform([[0.7, 0.3]])[0, 1] == pytest.approx(calibrator.transform([-0.4])[0])
    with pytest.raises(ValueError, match="holds probabilities"):
        calibrator.transform(BOTH)


@each([cb.PerLabelCalibration, cb.TemperatureScaling])
def test_tensors_frames_masks_and_raters(method):
    calibrator = method(input_type="probs").fit(pd.DataFrame(BOTH), TARGETS)
    expected = calibrator.transform(BOTH)
    for scores in (PROBS, BOTH):
        assert all(torch.is_tensor(call(torch.tensor(scores))) for call in (calibrator.transform, calibrator.predict))
    np.testing.assert_allclose(calibrator.transform(pd.DataFrame(BOTH)[[1, 0]])[[0, 1]], expected)
    np.testing.assert_allclose(calibrator.transform(BOTH, TARGETS), expected * TARGETS[:, None])
    assert cb.cross_fit(method(input_type="probs"), BOTH, cb.Raters([TARGETS, TARGETS])).shape == BOTH.shape


def test_saturated_probabilities_cost_no_auc():
    logits = np.c_[0 * PROBS, 90 * logit(PROBS)].astype(np.float32)
    found = cb.evaluate(logits[400:], TARGETS[400:], cb.TemperatureScaling().fit(logits[:400], TARGETS[:400]))
    assert found.before["auc"] == found.after["auc"] == pytest.approx(metrics.roc_auc_score(TARGETS[400:], PROBS[400:]))


def test_a_stream_of_two_classes_keeps_to_its_memory():
    with pytest.warns(cb.CalibrationWarning, match="past the memory budget"):
        found = cb.evaluate(((BOTH, TARGETS) for _ in range(700)), memory="1MB")
    assert "auc" not in found.before
