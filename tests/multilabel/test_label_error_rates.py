"""Simulations that count the coverage of operating-point intervals and the false claims about a label's signal."""

import re
import warnings

import numpy as np
import pytest
from scipy.stats import norm

import calibrant as cb

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.core.errors.RareLabelWarning")

# Each label is one independent repetition.
LABEL_COUNT = 300
each_design = pytest.mark.parametrize(
    ("group_count", "group_size", "prevalence"), [(200, 1, 0.3), (1000, 1, 0.02), (60, 10, 0.3), (200, 5, 0.06)]
)


def sample_noise(group_count, group_size, prevalence):
    """Return standard normal scores that are correlated within groups, independent targets, and the groups."""
    rng = np.random.default_rng(1)
    groups = np.arange(group_count).repeat(group_size)
    targets = (rng.random((group_count, LABEL_COUNT)) < prevalence)[groups]
    group_effects = rng.standard_normal((group_count, LABEL_COUNT))[groups]
    return np.sqrt(0.7) * group_effects + np.sqrt(0.3) * rng.standard_normal(targets.shape), targets, groups


@each_design
@pytest.mark.parametrize("rule", ["sensitivity=0.9", "specificity=0.95", "precision=0.8"])
def test_operating_point_intervals_cover_the_true_value(group_count, group_size, prevalence, rule):
    separation = 2.0
    noise, targets, groups = sample_noise(group_count, group_size, prevalence)
    calibrator = cb.PerLabelCalibration("platt", "logits", rule).fit(noise + separation * targets, targets, groups)
    grid = np.linspace(-6, 8, 1401)
    cuts = grid[calibrator.predict(np.tile(grid[:, None], LABEL_COUNT)).argmax(axis=0)]
    sensitivity = norm.sf(cuts - separation)
    precision = prevalence * sensitivity / (prevalence * sensitivity + (1 - prevalence) * norm.sf(cuts))
    by_kind = {"sensitivity": sensitivity, "specificity": norm.cdf(cuts), "precision": precision}
    true_values = dict(zip(calibrator.label_names_, by_kind[rule.partition("=")[0]], strict=True))
    is_covered = [point.low <= true_values[name] <= point.high for name, point in calibrator.operating_points_.items()]
    standard_error = np.sqrt(0.95 * 0.05 / len(is_covered))
    assert np.mean(is_covered) >= 0.95 - 2.5 * standard_error


@each_design
def test_noise_is_rarely_taken_for_a_signal_or_a_reversed_label(group_count, group_size, prevalence):
    noise, targets, groups = sample_noise(group_count, group_size, prevalence)
    with warnings.catch_warnings(record=True, action="always") as caught:
        calibrator = cb.PerLabelCalibration("platt", "logits").fit(noise, targets, groups)
    assert np.mean(np.array(list(calibrator.thresholds_.values())) <= 1) <= 0.03
    messages = " ".join(str(warning.message) for warning in caught if "below 0.5" in str(warning.message))
    assert len(re.findall(r"label_\d+", messages)) <= 1


@pytest.mark.parametrize("group_count", [2, 100])
def test_groups_leave_power_against_a_real_signal(group_count):
    rng = np.random.default_rng(0)
    targets = rng.random(2000) < 0.3
    scores = rng.standard_normal(2000) + 0.7 * targets
    groups = np.arange(2000) % group_count
    calibrator = cb.PerLabelCalibration("platt", "logits")
    assert calibrator.fit(scores, targets, groups).thresholds_["label_0"] < 1
    with pytest.raises(ValueError, match=r"clearly below 0\.5"):
        calibrator.fit(-scores, targets, groups)
