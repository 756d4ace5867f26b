"""Thresholds that hold on new rows, operating points, and another prevalence."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import labelled
from scipy.special import expit, logit
from sklearn.metrics import f1_score, precision_score, recall_score
from statsmodels.stats.proportion import proportion_confint

import calibrant as cb
from calibrant.demo import synthetic

MEASURES = {
    "sensitivity": recall_score,
    "specificity": lambda y, chosen: recall_score(y, chosen, pos_label=0),
    "precision": precision_score,
}


def binormal(rows, prevalence, rng):
    """Miscalibrated probabilities, of which the classes' distributions do not depend on the prevalence."""
    y = (rng.random(rows) < prevalence).astype(int)
    return expit(3 * (rng.standard_normal(rows) + 2 * y) - 2), y


@pytest.mark.filterwarnings("ignore:The scores of these labels")
@pytest.mark.parametrize("rows", [600, 20_000])
def test_the_default_does_better_on_new_rows_than_the_exact_cut(rows):
    probs, targets = synthetic.multilabel(rows + 30_000, 40, 0)
    default = cb.PerLabelCalibration().fit(probs[:rows], targets[:rows])
    exact = default.with_thresholds(cb.tune_thresholds(default.transform(probs[:rows]), targets[:rows]))
    ours, theirs = (f1_score(targets[rows:], one.predict(probs[rows:]), average="macro") for one in (default, exact))
    assert ours > theirs + (0.004 if rows == 600 else 0)


@pytest.mark.parametrize("method", ["platt", "isotonic", "auto"])
def test_a_label_without_signal_flags_nothing(method):
    probs, targets = labelled(labels=3)
    probs[:, 1] = np.random.default_rng(1).random(3000)
    with pytest.warns(cb.CalibrationWarning, match="no signal.* flag nothing: label_1.$"):
        calibrator = cb.PerLabelCalibration(method).fit(probs, targets)
    assert calibrator.predict(np.ones((1, 3))).tolist() == [[1, 0, 1]]
    assert calibrator.with_thresholds(calibrator.thresholds_).thresholds_ == calibrator.thresholds_


@pytest.mark.parametrize("kind", MEASURES)
def test_an_operating_point_holds_on_average_and_has_wilsons_interval(kind):
    rng, reached = np.random.default_rng(0), []
    fresh, fresh_y = binormal(20_000, 0.3, rng)
    for _ in range(60):
        probs, y = binormal(200, 0.3, rng)
        calibrator = cb.PerLabelCalibration(threshold_metric=f"{kind}=0.85").fit(probs, y)
        reached.append(MEASURES[kind](fresh_y, calibrator.predict(fresh)))
    assert 0.84 < np.mean(reached) < 0.885
    chosen, point = calibrator.predict(probs), calibrator.operating_points_["label_0"]
    trials = {"sensitivity": y, "specificity": 1 - y, "precision": chosen}[kind].sum()
    assert point.estimate == pytest.approx(MEASURES[kind](y, chosen))
    # The lower bound of a precision allows for one more false positive.
    low = proportion_confint(point.estimate * trials, trials + (kind == "precision"), method="wilson")[0]
    high = proportion_confint(point.estimate * trials, trials, method="wilson")[1]
    assert (point.low, point.high) == pytest.approx((low, high))
    copies = cb.PerLabelCalibration(threshold_metric=f"{kind}=0.85")
    copies.fit(probs.repeat(9), y.repeat(9), groups=np.arange(200).repeat(9))
    of_copies = copies.operating_points_["label_0"]
    assert of_copies.high - of_copies.low == pytest.approx(point.high - point.low, rel=0.2)


@pytest.mark.parametrize("kind", MEASURES)
def test_tune_thresholds_finds_the_best_cut_that_reaches_an_operating_point(kind):
    probs, y = binormal(150, 0.3, np.random.default_rng(0))
    other = MEASURES["specificity" if kind == "sensitivity" else "sensitivity"]
    chosen = probs >= cb.tune_thresholds(probs, y, f"{kind}=0.9")["label_0"]
    assert MEASURES[kind](y, chosen) >= 0.9
    assert other(y, chosen) == max(other(y, probs >= cut) for cut in probs if MEASURES[kind](y, probs >= cut) >= 0.9)


def test_each_label_can_have_its_own_rule_also_in_cross_fitting(tmp_path):
    probs, targets = (pd.DataFrame(values, columns=[*"abc"]) for values in labelled(labels=3))
    calibrator = cb.PerLabelCalibration(threshold_metric={"a": "sensitivity=0.9", "b": None}).fit(probs, targets)
    calibrator.save(tmp_path / "cal.json")
    loaded = cb.load_calibrator(tmp_path / "cal.json")
    assert list(loaded.operating_points_.items()) == [("a", calibrator.operating_points_["a"])]
    assert loaded.thresholds_["b"] == 0.5
    assert loaded.thresholds_["c"] == cb.PerLabelCalibration().fit(probs, targets).thresholds_["c"]
    rows = cb.evaluate(probs, targets, calibrator, cross_fit=True).rows("per_label")
    assert rows[0]["recall_after"] == pytest.approx(0.9, abs=0.01)
    with pytest.raises(ValueError, match="has the labels d, but"):
        cb.PerLabelCalibration(threshold_metric={"d": "f2"}).fit(probs, targets)


@pytest.mark.parametrize(
    ("metric", "message"),
    [("sensitivity=0.95", "takes 19 positives"), ("specificity=0.999", "999 negatives"), ("precision=0.9", "No cut")],
)
def test_an_operating_point_out_of_reach_is_named(metric, message):
    scores, y = np.linspace(0.01, 0.99, 200), np.isin(np.arange(200), np.arange(150, 198, 4))
    with pytest.warns(cb.CalibrationWarning, match=f"{message}.*: label_0"):
        chosen = cb.PerLabelCalibration(threshold_metric=metric).fit(scores, y).predict(scores)
    assert chosen.sum() == (50 if metric.startswith("sens") else 0)


@pytest.mark.parametrize("method", ["platt", "beta", "isotonic", "auto"])
def test_another_prevalence_adds_the_difference_of_the_log_odds(method, tmp_path):
    probs, targets = labelled(labels=2, slope=1, shift=0)
    calibrator = cb.PerLabelCalibration(method).fit(probs, targets)
    calibrator.with_prevalence({"label_1": 0.3}).with_prevalence({1: 0.02}).save(tmp_path / "cal.json")
    moved = cb.load_calibrator(tmp_path / "cal.json")
    shift = [0, logit(0.02) - logit(targets[:, 1].mean())]
    np.testing.assert_allclose(logit(moved.transform(probs)), logit(calibrator.transform(probs)) + shift, atol=1e-6)
    assert moved.prevalence_ == pytest.approx({"label_0": targets[:, 0].mean(), "label_1": 0.02})


@pytest.mark.parametrize("metric", ["f1", "f2", "precision=0.6", (1, 5), "sensitivity=0.9", "youden"])
def test_thresholds_move_to_where_a_fit_on_the_new_population_puts_them(metric):
    rng = np.random.default_rng(0)
    (probs, y), (rare, rare_y) = binormal(200_000, 0.4, rng), binormal(400_000, 0.04, rng)
    moved = cb.PerLabelCalibration(threshold_metric=metric).fit(probs, y).with_prevalence(0.04)
    refitted = cb.PerLabelCalibration(threshold_metric=metric).fit(rare, rare_y)
    assert logit(moved.thresholds_["label_0"]) == pytest.approx(logit(refitted.thresholds_["label_0"]), abs=0.25)
    assert moved.transform(rare).mean() == pytest.approx(0.04, rel=0.03)


def test_a_file_of_version_1_needs_the_old_prevalence_and_keeps_its_flags():
    calibrator = cb.load_calibrator(Path(__file__).parents[1] / "saved/v1/platt.json")
    name, probs = calibrator.label_names_[0], labelled(labels=len(calibrator.label_names_))[0]
    with pytest.raises(ValueError, match=f"Give that of {name} too"):
        calibrator.with_prevalence({name: 0.01})
    moved = calibrator.with_prevalence({name: 0.01}, {name: 0.3})
    np.testing.assert_array_equal(moved.predict(probs), calibrator.predict(probs))
    assert (moved.transform(probs)[:, 0] < calibrator.transform(probs)[:, 0]).all()
    again, direct = moved.with_prevalence({name: 0.2}), calibrator.with_prevalence({name: 0.2}, {name: 0.3})
    np.testing.assert_allclose(again.transform(probs), direct.transform(probs))


def test_auto_does_not_pass_a_certainty_through():
    votes = np.r_[np.zeros(150), np.full(20, 0.5), np.ones(150)]
    result = cb.PerLabelCalibration("auto").fit_transform(votes, np.r_[np.zeros(160), np.ones(160)])
    assert 0 < result.min() < result.max() < 1


def test_a_precision_that_was_out_of_reach_comes_back():
    probs, y = binormal(50_000, 0.3, np.random.default_rng(0))
    calibrator = cb.PerLabelCalibration(threshold_metric="precision=0.9").fit(probs, y)
    with pytest.warns(cb.CalibrationWarning, match="no cut reaches"):
        rare = calibrator.with_prevalence(1e-7)
    assert precision_score(y, rare.with_prevalence(0.3).predict(probs)) == pytest.approx(0.9, abs=0.03)


def test_few_patients_are_too_few_however_many_rows_they_have():
    probs, y = binormal(30, 0.2, np.random.default_rng(0))
    with pytest.warns(cb.CalibrationWarning, match="It takes 9 positives"):
        cb.PerLabelCalibration(threshold_metric="sensitivity=0.9").fit(
            probs.repeat(50), y.repeat(50), groups=np.arange(30).repeat(50)
        )


def test_cross_fitting_refuses_what_it_would_lose():
    probs, targets = labelled()
    with pytest.raises(ValueError, match="would lose"):
        cb.evaluate(probs, targets, cb.PerLabelCalibration().fit(probs, targets).with_thresholds(0.1), cross_fit=True)
