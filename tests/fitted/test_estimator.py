"""Ordinary Python that could go wrong in silence."""

import copy

import numpy as np
import pytest
from helpers import draw, labelled, problem

import calibrant as cb

LOGITS, LABELS = problem((2, 3, 8, 9))
PROBS, TARGETS = labelled(400, 2)


@pytest.mark.parametrize("gap", ["target", "weight"])
def test_a_fit_with_a_gap_still_knows_its_rows(gap):
    targets, weight = TARGETS.astype(float), None
    if gap == "target":
        targets[7, 0] = np.nan
    else:
        weight = np.arange(400) != 7
    calibrator = cb.PerLabelCalibration().fit(PROBS, targets, sample_weight=weight)
    with pytest.warns(cb.CalibrationWarning, match="same data"):
        assert cb.evaluate(PROBS, targets, calibrator).self_graded


def test_a_subclass_of_the_same_name_replaces_nothing(tmp_path):
    class TemperatureScaling(cb.TemperatureScaling):
        pass

    class Mine(cb.TemperatureScaling):
        pass

    for kind in (cb.TemperatureScaling, TemperatureScaling, Mine):
        kind().fit(LOGITS, LABELS).save(tmp_path / "cal.json")
        assert type(cb.load_calibrator(tmp_path / "cal.json")) is cb.TemperatureScaling
    logits, _ = problem()
    assert (
        type(cb.AutoCalibrator().fit(logits, draw(logits / 3, np.random.default_rng(0))).best_) is cb.TemperatureScaling
    )


def test_thresholds_change_only_through_a_copy(tmp_path):
    calibrator = cb.PerLabelCalibration().fit(PROBS, TARGETS)
    before = copy.deepcopy(calibrator.thresholds_)
    with pytest.raises(TypeError, match="with_thresholds"):
        calibrator.thresholds_["label_1"] = 0.01
    calibrator.with_thresholds({"label_1": 0.01}).save(tmp_path / "cal.json")
    changed = cb.load_calibrator(tmp_path / "cal.json")
    assert calibrator.thresholds_ == before
    np.testing.assert_array_equal(changed.predict(PROBS), calibrator.transform(PROBS) >= [before["label_0"], 0.01])
    for wrong, words in (({"Mass": 0.1}, "Mass"), ({"label_0": 2}, "at most 1")):
        with pytest.raises(ValueError, match=words):
            calibrator.with_thresholds(wrong)


def test_groups_that_a_mask_empties_are_not_counted():
    groups = np.arange(400) // 10
    assert cb.evaluate(PROBS, TARGETS, mask=groups < 25, groups=groups).units == 25
    assert cb.evaluate(PROBS, np.where(groups[:, None] < 20, TARGETS, np.nan), groups=groups).units == 20
    logits, labels = problem((400, 3))
    assert cb.evaluate([(logits, np.where(groups < 30, labels, -100), groups >= 5)], groups=groups).units == 25


def test_a_subclass_that_computes_something_else_is_not_saved_as_ours(tmp_path):
    class Halved(cb.TemperatureScaling):
        def transform(self, predictions):
            return super().transform(predictions / 2)

    with pytest.raises(ValueError, match="Halved has its own transform"):
        Halved().fit(LOGITS, LABELS).save(tmp_path / "cal.json")


def test_one_case_without_a_batch_axis_is_pointed_to_case():
    with pytest.raises(ValueError, match=r"Case\(predictions\)"):
        cb.TemperatureScaling().fit(LOGITS, LABELS).transform(LOGITS[0])
