"""Seeded simulations that count how often intervals cover the truth, and how often verdicts are false."""

import collections

import numpy as np
import pytest
from helpers import draw
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.selection.cross_fit import splits

TRIAL_COUNT = 60
BINNED_ERRORS = {"ece", "ace", "classwise_ece", "case_mean_ece"}


def sample_rows(row_count, rng, temperature=1.0):
    logits = 2 * rng.standard_normal((row_count, 5))
    return temperature * logits, draw(logits, rng)


def sample_rare_positives(row_count, rng, shift=0.0):
    """About 1.5% of the rows are positive."""
    logits = 1.3 * rng.standard_normal((row_count, 1)) - 5
    return expit(logits + shift), rng.random(logits.shape) < expit(logits)


def sample_lesions(case_count, rng, temperature=1.0):
    """Lesion sizes are lognormal, so a few cases carry most of the loss."""
    sizes = rng.lognormal(2, 1, (case_count, 1))
    noise = rng.standard_normal((case_count, 200))
    margins = np.where(np.arange(200) < sizes, 1.5 * noise + 0.5, noise - 8)
    labels = (rng.random(margins.shape) < expit(margins)).astype(int)
    return np.stack([np.zeros_like(margins), temperature * margins], axis=1), labels


def is_covered(interval, value):
    return interval.low - 1e-9 <= value <= interval.high + 1e-9


@pytest.mark.parametrize(("sample", "size"), [(sample_rows, 500), (sample_rare_positives, 400), (sample_lesions, 12)])
def test_binned_errors_of_calibrated_predictions_cover_zero(sample, size):
    rng = np.random.default_rng(0)
    covered = collections.defaultdict(list)
    for _ in range(30):
        result = cb.evaluate(*sample(size, rng))
        for name in BINNED_ERRORS & result.before.keys():
            assert result.before[name] > 0
            covered[name].append(is_covered(result.intervals["before"][name], 0))
        for row in result.tables.get("per_label", ()):
            covered["per_label"].append(row["ece_before_low"] == 0)
    assert min(map(np.mean, covered.values())) >= 0.9


def test_ece_interval_is_narrow_for_miscalibrated_predictions():
    rng = np.random.default_rng(0)
    logits, labels = sample_rows(5000, rng, temperature=2.5)
    calibrator = cb.TemperatureScaling().fit(*sample_rows(2000, rng, temperature=2.5))
    result = cb.evaluate(logits, labels, calibrator)
    # Every bin is overconfident, so the true ECE is the mean confidence minus the expected accuracy.
    true_ece = np.mean(softmax(logits, axis=1).max(axis=1) - softmax(logits / 2.5, axis=1).max(axis=1))
    interval = result.intervals["before"]["ece"]
    assert 0.85 * true_ece < interval.low < true_ece < interval.high < 1.15 * true_ece
    assert result.change["ece"].high < -0.7 * true_ece


def test_ece_difference_covers_zero_between_calibrated_models_with_different_bias():
    """A constant prediction fills one bin, so noise raises its ECE less than that of a sharp model."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(20):
        logits, labels = sample_rows(500, rng)
        comparison = cb.compare({"sharp": logits, "constant": np.full_like(logits, -1)}, labels)
        difference = comparison.difference("sharp", "constant")
        covered += [is_covered(difference[name], 0) for name in ("ece", "classwise_ece")]
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize(
    ("sample", "size", "miscalibration", "calibrator", "population_size"),
    [
        (sample_rows, 40, 2.0, cb.TemperatureScaling(), 100_000),
        (sample_rare_positives, 300, 1.0, cb.PerLabelCalibration(), 200_000),
        (sample_lesions, 20, 2.0, cb.TemperatureScaling(), 4000),
    ],
    ids=["few_rows", "rare_positives", "skewed_cases"],
)
def test_every_interval_covers_population_value(sample, size, miscalibration, calibrator, population_size):
    rng = np.random.default_rng(0)
    calibrator.fit(*sample(10 * size, rng, miscalibration))
    population = cb.evaluate(*sample(population_size, rng, miscalibration), calibrator)
    covered = collections.defaultdict(list)
    for _ in range(TRIAL_COUNT):
        result = cb.evaluate(*sample(size, rng, miscalibration), calibrator)
        for stage, intervals in result.intervals.items():
            for name, interval in intervals.items():
                scale = size / population_size if name == "flagged" else 1
                if np.isfinite(interval.low):
                    covered[stage, name].append(
                        is_covered(interval, scale * population.intervals[stage][name].estimate)
                    )
    coverages = {key: np.mean(values) for key, values in covered.items()}
    # With 60 trials, a coverage of 95% has a standard error of 2.8%.
    assert {key: coverage for key, coverage in coverages.items() if coverage < 0.85} == {}
    assert np.mean(list(coverages.values())) >= 0.94


@pytest.mark.parametrize("group_size", [1, 10])
def test_reliability_bins_and_smooth_curve_cover_calibrated_probabilities(group_size):
    rng = np.random.default_rng(0)
    bins_covered = []
    curve_covered = []
    for _ in range(30):
        probs, targets = (np.repeat(values, group_size) for values in sample_rare_positives(800, rng))
        result = cb.evaluate(probs, targets, groups=np.arange(len(probs)) // group_size)
        bins = result.bins["before"].filled(0)
        bins_covered += list((bins.low <= bins.predicted) & (bins.predicted <= bins.high))
        curve = result.curves()["before"]
        curve_covered += list((curve.low <= curve.predicted) & (curve.predicted <= curve.high))
    assert np.mean(bins_covered) >= 0.92
    assert np.mean(curve_covered) >= 0.9


def test_verdict_is_better_for_skewed_gains():
    rng = np.random.default_rng(0)
    calibrator = cb.TemperatureScaling().fit(*sample_lesions(100, rng, temperature=3))
    logits = np.zeros((40, 2, 2000))
    logits[:, 1] = -20
    labels = np.zeros((40, 2000), int)
    for case_index, missed_count in enumerate([1500, 200, 100, *rng.integers(1, 10, 37)]):
        labels[case_index, :missed_count] = 1
    result = cb.evaluate(logits, labels, calibrator)
    changes = [row["nll_after"] - row["nll_before"] for row in result.rows("per_case")]
    assert abs(np.mean(changes)) < 2 * np.std(changes) / np.sqrt(40)
    assert result.verdict == "better"


def test_sharpening_is_not_called_better_on_few_rows_without_errors():
    """Sharpening calibrated probabilities is worse, but half of these samples have no error that shows it."""
    rng = np.random.default_rng(0)
    calibrator = cb.TemperatureScaling().fit(*sample_rows(2000, rng, temperature=0.5))
    verdicts = []
    for _ in range(TRIAL_COUNT):
        logits = 0.3 * rng.standard_normal((60, 5)) + np.array([6, 0, 0, 0, 0])
        verdicts.append(cb.evaluate(logits, draw(logits, rng), calibrator).verdict)
    assert verdicts.count("better") <= 0.05 * TRIAL_COUNT


def test_cross_fitted_change_covers_true_change_of_fold_calibrators():
    rng = np.random.default_rng(0)
    population, _ = sample_rows(4000, rng)
    true_probs = softmax(population, axis=1)

    def compute_true_change(logits, labels):
        probs = cb.VectorScaling().fit(logits, labels).transform(population)
        return np.mean(np.sum(true_probs * np.log(true_probs / probs), axis=1))

    covered = []
    for _ in range(30):
        logits, labels = sample_rows(300, rng)
        change = cb.evaluate(logits, labels, cb.VectorScaling(), cross_fit=True).change["nll"]
        folds = splits(np.arange(300), 5)
        covered.append(
            is_covered(change, np.mean([compute_true_change(logits[rows], labels[rows]) for _, rows in folds]))
        )
    assert np.mean(covered) >= 0.86


def test_comparison_of_equally_good_models_rarely_claims_a_difference():
    rng = np.random.default_rng(0)
    claim_count = 0
    for _ in range(40):
        logits, labels = sample_rows(150, rng)
        models = {f"model_{index}": logits + rng.standard_normal(logits.shape) for index in range(8)}
        claim_count += "clearly" in cb.compare(models, labels).sentence
    assert claim_count <= 4


def test_comparison_of_many_models_finds_clearly_worse_one():
    rng = np.random.default_rng(0)
    logits, labels = sample_rows(600, rng)
    models = {f"model_{index}": logits + 0.5 * rng.standard_normal(logits.shape) for index in range(7)}
    comparison = cb.compare(models | {"noisy": logits + 1.5 * rng.standard_normal(logits.shape)}, labels)
    assert "That is clearly better than noisy." in comparison.sentence
    marginal = comparison.difference("noisy", comparison.best)["nll"]
    joint = comparison.difference("noisy", comparison.best, joint=True)["nll"]
    assert 0 < joint.low < marginal.low < marginal.high < joint.high
    rows = comparison.to_frame("differences").set_index(["first", "second", "metric"])
    assert rows.loc[("noisy", comparison.best, "nll"), "joint_low"] == joint.low


def test_calibrated_subgroups_are_rarely_called_miscalibrated():
    rng = np.random.default_rng(0)
    results = [cb.evaluate(*sample_rows(900, rng), by=np.arange(900) % 15) for _ in range(10)]
    assert sum("miscalibrated" in result.sentence for result in results) <= 1
