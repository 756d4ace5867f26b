"""Seeded simulations of the reviewer's error rates: coverage, false flags, and false verdicts of `evaluate`.

Each population is reduced to its sums once, and each trial draws new fitting and test cases from those sums.
"""

import functools
from collections import Counter

import numpy as np
import pytest

import calibrant as cb
from calibrant.engine.opening import open_dataset
from calibrant.fitted.estimator import fitted_map
from calibrant.inputs.batches import BatchReader
from calibrant.review.checking import check_promises
from calibrant.review.masks import sensitivity_index
from calibrant.review.promises import Promises
from calibrant.review.sums import Summer
from calibrant.review.table import LabelledTable

LEVEL = 0.9
SENSITIVITY = 0.9
POPULATION_SIZE = 1200
IMAGE_SIDE = 24
TEST_CASE_COUNT = 100
TRIAL_COUNT = 150
# For each class the fraction of cases that have it, the deviation of the log radius, and the fraction that is missed.
POPULATIONS = {"skewed": ([1], 0.7, 0), "often absent": ([1, 0.3], 0.5, 0.1)}


def generate_discs(presence, log_deviation, miss_rate):
    """Return logits and labels of one disc for each foreground class. The model also invents some."""
    rng = np.random.default_rng(0)
    shape = (POPULATION_SIZE, len(presence), 1, 1)
    centres = rng.uniform(5, IMAGE_SIDE - 5, (2, *shape))
    distances = np.linalg.norm(np.indices((IMAGE_SIDE, IMAGE_SIDE))[:, None, None] - centres, axis=0)
    radii = rng.lognormal(1.1, log_deviation, shape)
    is_present = rng.random(shape) < np.reshape(presence, (-1, 1, 1))
    is_predicted = rng.random(shape) < np.where(is_present, 1 - miss_rate, 0.05)
    depths = np.where(is_present, radii - distances, -1)
    predicted_depths = np.where(is_predicted, radii * rng.lognormal(0, 0.2, shape) - distances, -4)
    logits = 3 * predicted_depths.clip(-4, 3) + rng.normal(size=distances.shape)
    return np.insert(logits, 0, 0, axis=1).astype(np.float32), np.insert(depths, 0, 0, axis=1).argmax(axis=1)


@functools.cache
def get_population(name):
    logits, labels = generate_discs(*POPULATIONS[name])
    model = fitted_map(cb.TemperatureScaling().fit(logits[:100], labels[:100]))
    with open_dataset([(logits[100:], labels[100:])], BatchReader(), None) as dataset:
        return LabelledTable.of(Summer([model]).of_dataset(dataset))


def select_cases(table, indices):
    """A repeated index gives cases of one group."""
    return LabelledTable(
        [table.keys[index] for index in indices],
        [table.geometries[index] for index in indices],
        table.predicted._make(sums[indices] for sums in table.predicted),
        table.truth._make(sums[indices] for sums in table.truth),
        table.highest_bins[indices],
    )


def iterate_trials(name, group_count, group_size=1, trial_count=TRIAL_COUNT):
    population = get_population(name)
    rng = np.random.default_rng(1)
    for _ in range(trial_count):
        order = rng.permutation(len(population.keys))
        promises = Promises.fit(select_cases(population, order[:group_count].repeat(group_size)))
        yield promises, select_cases(population, order[group_count:][:TEST_CASE_COUNT])


def iterate_outcomes(promises, table, is_flagged):
    """Yield each guarantee's name, whether it held, and in which cases the review gave it."""
    estimates = promises.estimates(table, LEVEL, 0)
    truth = table.truth
    is_predicted = table.predicted.drawn > 0
    min_bins = promises.mask_bins(SENSITIVITY, LEVEL)
    for label in range(1, truth.true.shape[1]):
        volume = truth.true[:, label]
        low = estimates.volumes.low[:, label]
        is_covered = (low <= volume) & (volume <= estimates.volumes.high[:, label])
        has_interval = ~is_flagged & ~np.isnan(low)
        yield f"volume {label} where predicted", is_covered, has_interval & is_predicted[:, label]
        yield f"volume {label} where empty", is_covered, has_interval & ~is_predicted[:, label]
        dice_low = estimates.dice_low[:, label]
        has_bound = ~is_flagged & ~np.isnan(dice_low) & is_predicted[:, label]
        yield f"Dice {label}", truth.dice[:, label] >= dice_low, has_bound
        is_sensitive = table.highest_bins[:, label, sensitivity_index(SENSITIVITY)] >= min_bins[label]
        yield f"mask {label}", is_sensitive, ~is_flagged & ~np.isnan(min_bins[label]) & (volume > 0)
    case_dice = np.ma.masked_invalid(truth.dice[:, 1:]).mean(axis=1).filled(np.nan)
    has_bound = ~is_flagged & ~np.isnan(estimates.case_dice_low) & is_predicted[:, 1:].any(axis=1)
    yield "case Dice", case_dice >= estimates.case_dice_low, has_bound


@pytest.mark.parametrize("name", POPULATIONS)
@pytest.mark.parametrize(("group_count", "group_size"), [(12, 1), (40, 1), (20, 3)])
def test_coverage_and_false_flag_rate(name, group_count, group_size):
    held_counts = Counter()
    checked_counts = Counter()
    flag_rates = []
    for promises, table in iterate_trials(name, group_count, group_size):
        is_flagged = np.array([bool(reason) for reason in promises.reasons(table, None)])
        flag_rates.append(is_flagged.mean())
        for guarantee, has_held, is_checked in iterate_outcomes(promises, table, is_flagged):
            held_counts[guarantee] += has_held[is_checked].sum()
            checked_counts[guarantee] += is_checked.sum()
    coverage = {key: held_counts[key] / count for key, count in checked_counts.items() if count >= 500}
    assert len(coverage) >= 4
    # The standard error over the trials is about 0.007.
    assert min(coverage.values()) > LEVEL - 0.02, coverage
    assert np.mean(flag_rates) < 0.06


def test_false_flag_rate_with_six_fitting_cases():
    reasons = [promises.reasons(table, None) for promises, table in iterate_trials("skewed", 6)]
    assert np.mean(np.array(reasons) != "") < 0.06


@pytest.mark.parametrize("name", POPULATIONS)
def test_evaluate_rarely_reports_a_violation_on_in_distribution_cases(name):
    trials = iterate_trials(name, 30, trial_count=300)
    summaries = [check_promises(promises, table, None, 0, LEVEL, SENSITIVITY)[1] for promises, table in trials]
    # At the stated rate of 1%, more than 7 of 300 has a probability of 1%.
    assert sum("do not hold" in summary for summary in summaries) <= 7
