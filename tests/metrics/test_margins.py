"""The error rates of the interval margins, for means of distributions with a known mean of 0."""

import numpy as np
import pytest
from scipy import stats

from calibrant.metrics.margins import compute_margins, compute_standard_error

SAMPLE_COUNT = 1500
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "exponential": lambda rng, shape: rng.exponential(1, shape) - 1,
    "lognormal": lambda rng, shape: rng.lognormal(0, 1, shape) - np.exp(0.5),
    "symmetric_heavy_tails": lambda rng, shape: rng.lognormal(0, 1.5, shape) * rng.standard_normal(shape),
}


def compute_deltas(values, weights):
    total = (weights * values).sum(axis=0)
    return total / weights.sum(axis=0) - (total - weights * values) / (weights.sum(axis=0) - weights)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("unit_count", "min_coverage"), [(5, 0.88), (20, 0.93), (100, 0.94)])
def test_interval_covers_weighted_mean(distribution, unit_count, min_coverage):
    rng = np.random.default_rng(0)
    values = DISTRIBUTIONS[distribution](rng, (unit_count, SAMPLE_COUNT))
    weights = rng.uniform(1, 3, values.shape)
    means = np.average(values, axis=0, weights=weights)
    lower_margins, upper_margins = compute_margins(compute_deltas(values, weights), 0.95, weights)
    coverage = np.mean((means - lower_margins <= 0) & (means + upper_margins >= 0))
    assert coverage >= min_coverage
    if distribution == "normal":
        assert coverage < 0.98


def test_standard_error_of_mean_matches_closed_form():
    values = np.random.default_rng(0).lognormal(size=30)
    assert compute_standard_error(compute_deltas(values, np.ones(30))) == pytest.approx(stats.sem(values))


def test_single_unit_has_no_margins():
    with np.errstate(all="ignore"):
        assert np.isnan(compute_margins(np.zeros(1), 0.95, np.ones(1))).all()
