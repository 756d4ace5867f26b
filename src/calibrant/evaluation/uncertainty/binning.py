"""The sampling noise of binned calibration gaps: the bias that it gives an ECE, and each bin's interval."""

import math
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.evaluation.result import Bins
from calibrant.metrics.intervals import DEFAULT_LEVEL, effective_count, quantile_for, wilson

# Relative to the largest bin, a smaller weight is rounding error.
_MIN_RELATIVE_WEIGHT = 1e-9


class BinnedGaps(NamedTuple):
    """The sums of some bins.

    Attributes:
        unit_gaps: By unit and bin, the summed probability minus the weight of the positives.
        weights: By bin, over all units.
        positives: The weight of the positives, by bin.
        mean_weight: The mean weight of one row, voxel or cell.
    """

    unit_gaps: Array
    weights: Array
    positives: Array
    mean_weight: float

    def compute_max_bias(self) -> Array:
        """Return, by bin, how far noise may have raised the absolute gap."""
        gaps = self.unit_gaps.sum(axis=0)
        expected = self.positives + gaps
        # A bin without positives has almost no sample variance, so the binomial variance is the minimum.
        binomial_variance = self.mean_weight * expected * (1 - expected / self.weights)
        unit_count = len(self.unit_gaps)
        variance = np.fmax(self._compute_sample_variance(), binomial_variance)
        return compute_absolute_value_bias(gaps, variance, unit_count if unit_count > 1 else math.inf)

    def build_reliability_bins(self, *, are_independent: bool) -> Bins:
        """Return the bins with Wilson intervals. Unless rows `are_independent`, those use the effective sample size."""
        weights = np.where(self.weights > _MIN_RELATIVE_WEIGHT * self.weights.max(), self.weights, np.nan)
        predicted = (self.positives + self.unit_gaps.sum(axis=0)) / weights
        observed = np.clip(self.positives / weights, 0, 1)
        sample_sizes = weights / self.mean_weight
        quantile: Array = quantile_for()
        if not are_independent:
            from scipy.special import stdtrit

            unit_counts = np.count_nonzero(self.unit_gaps, axis=0).clip(1)
            standard_errors = np.sqrt(self._compute_sample_variance()) / weights
            sample_sizes = effective_count(observed, standard_errors, sample_sizes, unit_counts)
            quantile = stdtrit(unit_counts - 1, (1 + DEFAULT_LEVEL) / 2)
        low, high = wilson(observed, sample_sizes, quantile)
        return Bins(np.nan_to_num(weights), predicted, observed, low, high)

    def _compute_sample_variance(self) -> Array:
        """Return the variance of each bin's total gap, which is NaN for a single unit."""
        unit_count = len(self.unit_gaps)
        return self.unit_gaps.var(axis=0) * unit_count**2 / np.float64(unit_count - 1)


def compute_absolute_value_bias(values: Array, variance: Array, unit_count: float = math.inf) -> Array:
    """Return a bound for the amount by which `abs(values)` exceeds the absolute value of their expectation.

    The bias is 0.8 standard errors at an expectation of 0, and vanishes far from it. So the bound is one standard error
    for a value within noise of 0, and falls to 0 over the next standard error.
    """
    standard_error = np.sqrt(np.fmax(variance, 0))
    threshold = (quantile_for(units=unit_count) + 1) * standard_error
    return np.clip(threshold - abs(values), 0, standard_error)
