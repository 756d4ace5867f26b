"""Seeded simulations of a blend's quality, and of the coverage and false claims of its verdict."""

import numpy as np
import pytest
from blend_simulation import SCENARIOS, count_errors, count_false_drops, make_scores
from helpers import binary_nll
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import calibrant as cb

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrationWarning")
TRIAL_COUNT = 10


def get_max_error_count(claim_count):
    """Return the count that claims with an error rate of 5% exceed with a probability below 2%."""
    return binom.ppf(0.98, claim_count, 0.05)


@pytest.mark.parametrize(
    ("scenario", "metric"),
    [
        ("rare positives, no blend can win", "auc"),
        ("rare positives, no blend can win", "f1"),
        ("rare positives, similar models", "nll"),
        ("skewed losses", "nll"),
        ("300 rows, no blend can win", "brier"),
    ],
)
def test_blend_intervals_cover_and_claims_hold(scenario, metric):
    counts = count_errors(cb.Blend(metric=metric), SCENARIOS[scenario], TRIAL_COUNT)
    assert counts.missed <= get_max_error_count(counts.interval_count)
    assert counts.false_claims <= get_max_error_count(counts.interval_count)


@pytest.mark.parametrize("scenario", ["rare positives, no blend can win", "skewed losses"])
def test_rank_blend_intervals_cover_and_claims_hold(scenario):
    counts = count_errors(cb.RankBlend(), SCENARIOS[scenario], TRIAL_COUNT)
    assert counts.missed <= get_max_error_count(counts.interval_count)
    assert counts.false_claims <= get_max_error_count(counts.interval_count)


def test_droppable_models_cost_under_one_percent():
    claim_count, false_claim_count = count_false_drops(SCENARIOS["2,000 rows, graded models"], 8)
    assert claim_count >= 2
    assert false_claim_count == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_baseline_is_the_model_that_is_named(seed):
    scores, targets = make_scores(SCENARIOS["rare positives, similar models"], seed)
    verdict = cb.Blend().fit(scores, targets).verdict_
    aucs = {row["kind"]: row["auc"] for row in verdict.kinds}
    named_auc = metrics.roc_auc_score(targets, scores[:, int(verdict.best[-1])])
    assert aucs["best single model"] == pytest.approx(named_auc)
    assert verdict.gain.estimate == pytest.approx(aucs["blend"] - named_auc)


@pytest.mark.parametrize(
    ("noise_scales", "base_logit"),
    [(np.ones(10), -1), (np.geomspace(0.3, 6, 10), -1), (np.geomspace(0.3, 6, 10), -3.5)],
    ids=["similar", "dissimilar", "dissimilar and rare"],
)
def test_300_rows_of_ten_models_are_within_two_percent_of_the_best_kind(noise_scales, base_logit):
    losses = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        true_logits = 2 * rng.standard_normal(5300) + base_logit
        targets = rng.random(5300) < expit(true_logits)
        logits = true_logits[:, None] + noise_scales * rng.standard_normal((5300, 10))
        blends = [cb.Blend(method).fit(expit(logits[:300]), targets[:300]) for method in ("auto", "mean", "stack")]
        outputs = [blend.transform(expit(logits[300:])) for blend in blends]
        outputs.append(LogisticRegression().fit(logits[:300], targets[:300]).predict_proba(logits[300:])[:, 1])
        losses.append([binary_nll(probs, targets[300:]) for probs in outputs])
    auto_loss, *other_losses = np.mean(losses, axis=0)
    assert auto_loss < 1.02 * min(other_losses)


def test_the_plain_mean_gets_a_tuned_f1_threshold():
    scores, targets = make_scores(SCENARIOS["rare positives, similar models"], 0, 8000)
    # Class weights inflate the probabilities like this, which misplaces a threshold that is derived from them.
    scores = expit(logit(scores) + 4)
    rows = {row["kind"]: row for row in cb.Blend(metric="f1").fit(scores, targets).verdict_.kinds}
    precision, recall, _ = metrics.precision_recall_curve(targets, scores.mean(axis=1))
    best_f1 = np.max(2 * precision * recall / (precision + recall + 1e-12))
    assert rows["plain mean"]["value"] == pytest.approx(best_f1, abs=0.04)
    assert rows["blend"]["over_mean_low"] <= 0


@pytest.mark.parametrize("thresholds", [[0.5], [0.3], [0.2, 0.6]])
def test_predict_makes_the_decisions_that_a_metric_function_scores(thresholds, tmp_path):
    def compute_accuracy(targets, probs):
        return np.mean((probs > thresholds) == targets)

    labels = [make_scores(SCENARIOS["300 rows, no blend can win"], seed, 1000) for seed in range(len(thresholds))]
    models = dict(enumerate(np.stack([scores.T for scores, _ in labels], axis=2)))
    targets = np.stack([label_targets for _, label_targets in labels], axis=1)
    cb.Blend(metric=compute_accuracy).fit(models, targets).save(tmp_path / "blend.json")
    blend = cb.load_calibrator(tmp_path / "blend.json")
    decisions = blend.predict(models)
    value = next(row["value"] for row in blend.verdict_.kinds if row["kind"] == "blend")
    assert list(blend.thresholds_.values()) == thresholds
    np.testing.assert_array_equal(decisions, blend.transform(models) > thresholds)
    assert value == pytest.approx(np.mean(decisions == targets), abs=0.015)


@pytest.mark.parametrize("metric", [metrics.log_loss, metrics.roc_auc_score])
def test_a_metric_function_without_a_threshold_leaves_the_f1_threshold(metric):
    scores, targets = make_scores(SCENARIOS["300 rows, no blend can win"], 0)
    expected = cb.Blend("mean", threshold_metric="f1").fit(scores, targets).thresholds_
    assert cb.Blend("mean", metric).fit(scores, targets).thresholds_ == expected
