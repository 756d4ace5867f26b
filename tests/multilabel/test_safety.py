"""Per-label calibration on extreme inputs, outliers, few rows, easy rows, duplicates and shifted sigmoid maps."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import binary_nll
from scipy.optimize import minimize_scalar
from scipy.special import expit

import calibrant as cb

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.core.errors.RareLabelWarning")

METHODS = ["platt", "beta", "isotonic", "auto"]
DEFAULT_METHODS = ["platt", "auto"]
MASK_VALUES = [-np.inf, np.finfo(np.float32).min, -1e9, -1e4]
each_method = pytest.mark.parametrize("method", METHODS)
each_default = pytest.mark.parametrize("method", DEFAULT_METHODS)


def sample_rows(rng, shape, scale=3.0, temperature=1.0, mean=0.0):
    """Return logits, targets and the true probabilities, which give a held-out NLL with little noise."""
    true_logits = mean + scale * rng.standard_normal(shape)
    true_probs = expit(true_logits)
    return temperature * true_logits, (rng.random(shape) < true_probs).astype(int), true_probs


def fit_calibrator(method, scores, targets, input_type="logits", **options):
    return cb.PerLabelCalibration(method, input_type, threshold_metric=None).fit(scores, targets, **options)


def fit_inverse_temperature(logits, targets):
    return minimize_scalar(lambda slope: binary_nll(expit(slope * logits), targets), bounds=(0.01, 10)).x


@each_method
@pytest.mark.parametrize(("row_count", "scale"), [(300, 7.0), (5000, 3.0)])
@pytest.mark.parametrize(
    ("input_type", "score", "target"),
    [("logits", -1e4, 1), ("logits", 1e4, 0), ("logits", -50, 1), ("probs", 0, 1), ("probs", 1, 0)],
)
def test_one_outlier_changes_nll_by_under_two_percent(method, row_count, scale, input_type, score, target):
    rng = np.random.default_rng(0)
    link = expit if input_type == "probs" else np.asarray
    logits, targets, _ = sample_rows(rng, row_count, scale, 1.5)
    test_logits, _, test_probs = sample_rows(rng, 3000, scale, 1.5)
    clean = fit_calibrator(method, link(logits), targets, input_type)
    corrupted = fit_calibrator(method, np.append(link(logits), score), np.append(targets, target), input_type)
    clean_nll = binary_nll(clean.transform(link(test_logits)), test_probs)
    assert binary_nll(corrupted.transform(link(test_logits)), test_probs) == pytest.approx(clean_nll, rel=0.02)


def test_heavy_tailed_errors_are_not_excluded():
    rng = np.random.default_rng(0)
    logits, targets, _ = sample_rows(rng, 2000, 7.0)
    targets ^= rng.random(2000) < 0.03
    calibrator = fit_calibrator("platt", logits, targets)
    optimum = binary_nll(expit(fit_inverse_temperature(logits, targets) * logits), targets)
    assert binary_nll(calibrator.transform(logits), targets) < 1.005 * optimum


@each_method
@pytest.mark.parametrize("row_count", [400, 8000])
@pytest.mark.parametrize("mask_value", MASK_VALUES)
def test_masked_logits_are_excluded_and_get_probability_zero(method, row_count, mask_value):
    rng = np.random.default_rng(0)
    logits, targets, _ = sample_rows(rng, (row_count, 2), temperature=2.0)
    is_masked = (targets == 0) & (rng.random(targets.shape) < 0.3)
    masked_logits = np.where(is_masked, mask_value, logits).astype(np.float32)
    calibrator = cb.PerLabelCalibration(method, "logits").fit(masked_logits, targets)
    probs = calibrator.transform(masked_logits)
    assert probs[is_masked].max() <= (0 if mask_value < -1e38 else 1e-200)
    assert not calibrator.predict(masked_logits)[is_masked].any()
    expected = fit_calibrator(method, logits, np.where(is_masked, np.nan, targets)).transform(logits)
    np.testing.assert_allclose(probs[~is_masked], expected[~is_masked], atol=2e-3)
    np.testing.assert_allclose(calibrator.to_torch()(torch.tensor(masked_logits)), probs, atol=1e-6)
    assert cb.multilabel_auc(targets, probs) == cb.multilabel_auc(targets, masked_logits)


@pytest.mark.parametrize("memory", ["1GB", 1000])
@pytest.mark.parametrize("mask_value", [-np.inf, -1e4])
def test_sigmoid_maps_that_are_mostly_masked(memory, mask_value):
    rng = np.random.default_rng(0)
    logits, targets, true_probs = sample_rows(rng, (6, 2, 80, 80), temperature=2.0)
    is_masked = rng.random(logits.shape) < 0.7
    masked_logits = np.where(is_masked, mask_value, logits).astype(np.float32)
    targets[is_masked] = 0
    calibrator = fit_calibrator("platt", masked_logits, targets, memory=memory)
    probs = calibrator.transform(masked_logits)
    assert not probs[is_masked].any()
    np.testing.assert_allclose(probs[~is_masked], true_probs[~is_masked], atol=0.02)
    assert cb.evaluate(masked_logits, targets, calibrator, cross_fit=True).verdict == "better"


def test_negative_infinity_in_a_table(cli):
    logits, targets, _ = sample_rows(np.random.default_rng(0), (500, 2), temperature=2.0)
    logits[:400][targets[:400] == 0] = -np.inf
    pd.DataFrame(logits, columns=["a", "b"]).to_csv("scores.csv", index_label="id")
    pd.DataFrame(targets, columns=["a", "b"]).to_csv("labels.csv", index_label="id")
    cli("fit", "scores.csv", "labels.csv", "-o", "cal.json")
    cli("evaluate", "scores.csv", "labels.csv", "--calibrator", "cal.json")
    cli("apply", "cal.json", "scores.csv", "-o", "out.csv")
    expected = fit_calibrator("auto", logits, targets).transform(logits)
    np.testing.assert_allclose(pd.read_csv("out.csv", index_col="id"), expected, rtol=1e-6)


@pytest.mark.parametrize("method", ["platt", "beta"])
def test_output_is_bounded_outside_the_fitted_range(method, tmp_path):
    logits, targets, _ = sample_rows(np.random.default_rng(0), 5000, scale=1.0, temperature=0.5, mean=-1.0)
    fit_calibrator(method, logits, targets).save(tmp_path / "cal.json")
    calibrator = cb.load_calibrator(tmp_path / "cal.json")
    extremes = np.array([-700.0, -100, -20, 0, 20, 100, 1e4])
    probs = calibrator.transform(extremes)
    assert (np.diff(probs) > 0).all()
    # The fitted slope is 2, so a linear model would give exp(-1400).
    assert probs[0] > np.exp(-40)
    np.testing.assert_allclose(calibrator.to_torch()(torch.tensor(extremes)), probs, rtol=1e-5)
    document = json.loads((tmp_path / "cal.json").read_text())
    document["fitted"]["input_bounds"]["low"] = [1.0]
    (tmp_path / "cal.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="input_bounds must have low < 0 < high"):
        cb.load_calibrator(tmp_path / "cal.json")


def test_sentinel_scores_with_many_positives_are_ordinary_scores():
    logits, targets, _ = sample_rows(np.random.default_rng(0), 3000)
    logits[:600] = -9999
    probs = fit_calibrator("auto", logits, targets, "scores").transform(logits)
    assert probs[0] > 0.1


@each_default
@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_few_rows_rarely_lose_to_raw_or_temperature_scaling(method, temperature):
    rng = np.random.default_rng(0)
    test_logits, _, test_probs = sample_rows(rng, 2000, temperature=temperature)
    raw_ratios = []
    temperature_ratios = []
    for _ in range(40):
        logits, targets, _ = sample_rows(rng, 100, temperature=temperature)
        nll = binary_nll(fit_calibrator(method, logits, targets).transform(test_logits), test_probs)
        slope = fit_inverse_temperature(logits, targets)
        raw_ratios.append(nll / binary_nll(expit(test_logits), test_probs))
        temperature_ratios.append(nll / binary_nll(expit(slope * test_logits), test_probs))
    assert np.mean(raw_ratios) < 1.015
    assert np.mean(temperature_ratios) < 1.02
    assert np.quantile(raw_ratios, 0.85) < 1.03
    assert np.quantile(temperature_ratios, 0.95) < 1.1


@each_method
def test_duplicated_rows_give_the_fit_of_the_distinct_rows(method):
    logits, targets, _ = sample_rows(np.random.default_rng(0), (300, 2), temperature=2.0)
    rule = "sensitivity=0.9"
    expected = cb.PerLabelCalibration(method, "logits", rule).fit(logits, targets)
    repeated = cb.PerLabelCalibration(method, "logits", rule).fit(np.tile(logits, (5, 1)), np.tile(targets, (5, 1)))
    # An isotonic block with an even number of rows has two medians.
    assert abs(repeated.transform(logits) - expected.transform(logits)).mean() < (
        0.01 if method == "isotonic" else 1e-3
    )
    assert repeated.operating_points_["label_0"].low == pytest.approx(
        expected.operating_points_["label_0"].low, abs=1e-3
    )


def test_ties_of_a_discrete_score_are_independent_rows():
    rng = np.random.default_rng(0)
    probs = rng.integers(1, 20, 20_000) / 20
    true_probs = np.where(probs > 0.5, 0.7, 0.3)
    calibrator = fit_calibrator("auto", probs, rng.random(len(probs)) < true_probs, "probs")
    assert abs(calibrator.transform(probs) - true_probs).mean() < 0.03


@pytest.mark.parametrize("score_type", ["continuous", "rounded", "votes"])
def test_nearly_separable_underconfident_scores_are_sharpened(score_type):
    rng = np.random.default_rng(2)
    targets = rng.integers(0, 2, 40_000)
    probs = rng.normal(0.3 + 0.4 * targets, 0.06).clip(0, 1)
    if score_type == "rounded":
        probs = probs.round(2)
    if score_type == "votes":
        probs = rng.binomial(100, rng.beta(12 + 28 * targets, 40 - 28 * targets)) / 100
    calibrator = fit_calibrator("auto", probs[:20_000], targets[:20_000], "probs")
    assert binary_nll(calibrator.transform(probs[20_000:]), targets[20_000:]) < 0.006


def test_underconfident_scores_with_one_separable_error_are_sharpened():
    rng = np.random.default_rng(0)
    targets = np.arange(3000) % 2
    probs = rng.uniform(0.2, 0.4, 3000) + 0.4 * targets
    probs[0] = 0.51
    assert binary_nll(fit_calibrator("auto", probs, targets, "probs").transform(probs), targets) < 0.02


@each_default
def test_missed_structure_stays_near_temperature_scaling(method):
    rng = np.random.default_rng(0)
    logits = rng.normal(-10, 3, (24, 1, 48, 48))
    logits[:, :, :12] += 12
    # Near the boundary the logits are overconfident, but in the deep background the fitting cases have no error.
    targets = (rng.random(logits.shape) < expit(0.5 * logits + np.minimum(logits + 8, 0))).astype(int)
    calibrator = fit_calibrator(method, logits[:12], targets[:12])
    slope = fit_inverse_temperature(logits[:12], targets[:12])
    missed_logits = rng.normal(-10, 3, logits[12:].shape)
    nll = binary_nll(calibrator.transform(missed_logits), targets[12:])
    assert nll < 1.1 * binary_nll(expit(slope * missed_logits), targets[12:])
    assert nll < binary_nll(expit(missed_logits), targets[12:])


@pytest.mark.parametrize("seed", range(60))
def test_random_situation_satisfies_safety_rules(seed):
    rng = np.random.default_rng(seed)
    situation = rng.choice(["few", "no_error", "separable", "duplicated", "masked"])
    method = str(rng.choice(METHODS + DEFAULT_METHODS))
    label_count = rng.choice([2, 5])
    population = {"scale": rng.uniform(2, 5), "temperature": rng.choice([1, 2.5]), "mean": rng.uniform(-2, 0)}
    logits, targets, _ = sample_rows(rng, (100 if situation == "few" else 300, label_count), **population)
    test_logits, _, test_probs = sample_rows(rng, (2000, label_count), **population)
    slope = 1.0
    if situation in ("no_error", "separable"):
        targets = (logits > (0.2 if situation == "separable" else 0)).astype(int)
    else:
        slope = fit_inverse_temperature(logits, targets)
    baseline_nll = binary_nll(expit(slope * test_logits), test_probs)
    copy_count = 5 if situation == "duplicated" else 1
    logits = logits.repeat(copy_count, axis=0)
    targets = targets.repeat(copy_count, axis=0)
    if situation == "masked":
        logits[rng.random(len(logits)) < 0.3] = rng.choice(MASK_VALUES)
        targets[logits < -1000] = 0

    calibrator = fit_calibrator(method, logits, targets)
    nll = binary_nll(calibrator.transform(test_logits), test_probs)
    if method in DEFAULT_METHODS:
        assert nll <= 1.03 * binary_nll(expit(test_logits), test_probs)
        assert nll <= 1.1 * baseline_nll

    extremes = np.tile([[-np.inf], [-1e4], [-100], [0], [100], [1e4]], label_count)
    extreme_probs = calibrator.transform(extremes)
    assert (np.diff(extreme_probs, axis=0) > 0).all()
    assert extreme_probs[0].max() == 0
    assert extreme_probs[1].max() < 1e-200
    assert extreme_probs.max() < 1

    outlier = np.full((1, label_count), rng.choice([-np.inf, -1e4, -100, 100, 1e4]))
    corrupted = fit_calibrator(method, np.vstack([logits, outlier]), np.vstack([targets, outlier < 0]))
    assert binary_nll(corrupted.transform(test_logits), test_probs) == pytest.approx(nll, rel=0.02)
