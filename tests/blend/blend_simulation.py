"""Simulations that count how often a blend's intervals miss the true gain, and how often its claims are false.

The tests run a few trials. `python tests/blend/blend_simulation.py TRIAL_COUNT` prints the rates of more.
"""

import sys
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.base import clone

import calibrant as cb

TEST_ROW_COUNT = 30_000
TEST_SEED = 10_000
OUTLIER_SCALE = 6
MAX_DROP_COST = 0.01


@dataclass(frozen=True)
class Scenario:
    """Each model's logit is the true logit plus noise. No blend can beat a model whose noise scale is 0."""

    row_count: int
    logit_mean: float
    logit_scale: float
    noise_scales: tuple[float, ...]
    outlier_fraction: float = 0.0


SCENARIOS = {
    "rare positives, no blend can win": Scenario(1000, -4.9, 1.5, (0, 0.5, 0.5, 0.7, 1)),
    "rare positives, similar models": Scenario(1000, -4.9, 1.5, (1,) * 5),
    "skewed losses": Scenario(500, -1, 2, (0.5,) * 5, outlier_fraction=0.02),
    "300 rows, no blend can win": Scenario(300, -1, 2, (0, 0.5, 0.5, 0.7, 1)),
    "2,000 rows, graded models": Scenario(2000, -0.5, 2, (0.8, 1.1, 1.5, 2.1, 2.9, 4)),
}


class ErrorCounts(NamedTuple):
    interval_count: int
    missed: int
    false_claims: int


def make_scores(scenario, seed, row_count=None):
    """Return (n, M) probabilities and (n,) targets."""
    rng = np.random.default_rng(seed)
    shape = (row_count or scenario.row_count, len(scenario.noise_scales))
    true_logits = scenario.logit_mean + scenario.logit_scale * rng.standard_normal(shape[0])
    targets = (rng.random(shape[0]) < expit(true_logits)).astype(int)
    noise = rng.standard_normal(shape) * scenario.noise_scales
    noise += OUTLIER_SCALE * rng.standard_normal(shape) * (rng.random(shape) < scenario.outlier_fraction)
    return expit(true_logits[:, None] + noise), targets


def compute_score(metric, probs, targets, decisions=None):
    """Return `metric` with the sign that makes higher better."""
    if metric == "auc":
        return cb.multilabel_auc(targets, probs)[0]
    if metric == "f1":
        return 2 * (decisions @ targets) / (decisions.sum() + targets.sum())
    if metric == "brier":
        return -np.mean((probs - targets) ** 2)
    return np.mean(np.log(np.where(targets, probs, 1 - probs)))


def count_errors(blend, scenario, trial_count):
    """Compare the intervals of the blend's gains with the gains of the same fitted blend on new rows."""
    metric = getattr(blend, "metric", "auc")
    test_scores, test_targets = make_scores(scenario, TEST_SEED, TEST_ROW_COUNT)

    def score_fitted(fitted, scores):
        decisions = fitted.predict(scores).astype(int) if metric == "f1" else None
        return compute_score(metric, fitted.transform(scores), test_targets, decisions)

    records = []
    for seed in range(trial_count):
        scores, targets = make_scores(scenario, seed)
        fitted = clone(blend).fit(scores, targets)
        verdict = fitted.verdict_
        blend_score = score_fitted(fitted, test_scores)
        best = [list(verdict.aucs).index(verdict.best)]
        if metric == "auc":
            best_score = compute_score(metric, test_scores[:, best[0]], test_targets)
        else:
            best_score = score_fitted(cb.Blend("mean").fit(scores[:, best], targets), test_scores[:, best])
        records.append((verdict.gain.low, verdict.gain.high, blend_score - best_score))
        if isinstance(blend, cb.Blend):
            if metric == "f1":
                mean_score = score_fitted(cb.Blend("mean").fit(scores, targets), test_scores)
            else:
                mean_score = compute_score(metric, test_scores.mean(axis=1), test_targets)
            gains = next(kind for kind in verdict.kinds if kind["kind"] == "blend")
            records.append((gains["over_mean_low"], gains["over_mean_high"], blend_score - mean_score))
    low, high, true_gain = np.transpose(records)
    is_missed = (true_gain < low) | (true_gain > high)
    is_false_claim = ((low > 0) & (true_gain <= 0)) | ((high < 0) & (true_gain >= 0))
    return ErrorCounts(len(records), int(is_missed.sum()), int(is_false_claim.sum()))


def count_false_drops(scenario, trial_count):
    """Return how many fits name droppable models, and in how many dropping those raises the test NLL by over 1%."""
    test_scores, test_targets = make_scores(scenario, TEST_SEED, TEST_ROW_COUNT)
    costs = []
    for seed in range(trial_count):
        scores, targets = make_scores(scenario, seed)
        blend = cb.Blend().fit(scores, targets)
        is_retained = ~np.isin(list(blend.verdict_.aucs), blend.verdict_.droppable)
        if not is_retained.all():
            reduced_probs = cb.Blend().fit(scores[:, is_retained], targets).transform(test_scores[:, is_retained])
            full_score = compute_score("nll", blend.transform(test_scores), test_targets)
            costs.append(compute_score("nll", reduced_probs, test_targets) / full_score - 1)
    return len(costs), sum(cost > MAX_DROP_COST for cost in costs)


def print_error_rates(trial_count):
    blends = [*(cb.Blend(metric=metric) for metric in ("auc", "nll", "brier", "f1")), cb.RankBlend()]
    for title, scenario in SCENARIOS.items():
        for blend in blends:
            print(f"{title}, {blend}: {count_errors(blend, scenario, trial_count)}")
        claim_count, false_drop_count = count_false_drops(scenario, trial_count)
        print(f"{title}: {false_drop_count} of {claim_count} lists of droppable models cost over 1%")


if __name__ == "__main__":
    warnings.simplefilter("ignore", cb.CalibrationWarning)
    print_error_rates(int(sys.argv[1]))
