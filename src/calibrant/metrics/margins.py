"""Interval margins from jackknife deltas, for statistics that a few units can dominate.

`deltas` has one row per independent unit: the statistic minus its value without that unit. Further axes hold separate
statistics.
"""

import functools
import math

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.metrics.intervals import quantile_for

# Each subset is used together with its complement.
_SUBSET_COUNT = 1000
# A skewed sample usually misses the far tail, and so understates the skewness. The skewness of the mean is therefore
# multiplied by 1 + _SKEWNESS_INFLATION * abs(skewness), which tends to 1 in the normal limit.
_SKEWNESS_INFLATION = 3.0


def compute_standard_error(deltas: Array) -> Array:
    """Return the jackknife standard error, which is NaN for a single unit."""
    unit_count = len(deltas)
    if unit_count < 2:
        return np.full(deltas.shape[1:], np.nan)
    return np.sqrt((unit_count - 1) * deltas.var(axis=0))


def compute_margins(deltas: Array, level: float, weights: Array | None = None, variance_factor: float = 1.0) -> Array:
    """Return the distances from the estimate to the lower and the upper bound, stacked on a new first axis.

    The margin on the side of the longer tail exceeds Student's t margin by a Cornish-Fisher term. The other margin is
    the t margin, unless `weights` is given: the statistic is then a weighted mean over the units, and that margin may
    shrink as far as a sign-flip test allows. The Cornish-Fisher term alone would shrink it too far for symmetric heavy
    tails, whose sample skewness is correlated with the error of the mean.

    `variance_factor` multiplies the variance of the t margin.
    """
    unit_count = len(deltas)
    standard_error = math.sqrt(variance_factor) * compute_standard_error(deltas)
    t_margin = quantile_for(level, max(unit_count, 2)) * standard_error
    factors = _compute_skewness_factors(deltas, level)
    tail_probability = (1 - level) / 2
    # The smallest p-value of a sign-flip test is 2 ** -unit_count.
    if weights is None or 0.5**unit_count > tail_probability:
        return t_margin * np.maximum(factors, 1)
    return np.maximum(t_margin * factors, _compute_subsample_margins(deltas, weights, tail_probability))


def _compute_skewness_factors(deltas: Array, level: float) -> Array:
    """Return the ratios of the lower and the upper margin to the t margin."""
    centered = deltas - deltas.mean(axis=0)
    squares = centered * centered
    mean_skewness = np.nan_to_num((squares * centered).sum(axis=0) / squares.sum(axis=0) ** 1.5)
    # The usual small-sample correction of the sample skewness.
    mean_skewness *= math.sqrt(len(deltas) * (len(deltas) - 1)) / max(len(deltas) - 2, 1)
    quantile = quantile_for(level)
    multiplier = 1 + _SKEWNESS_INFLATION * abs(mean_skewness)
    correction = multiplier * mean_skewness * (2 * quantile**2 + 1) / 6
    corrections = np.stack([-correction, correction])
    factors = 1 + (corrections + np.maximum(corrections, 0) ** 2) / quantile
    # The skewness of a few units is mostly noise, which must not extend the margin without bound.
    return np.minimum(factors, math.sqrt(len(deltas)))


def _compute_subsample_margins(deltas: Array, weights: Array, tail_probability: float) -> Array:
    """Return quantiles of the means of random subsets, which inverts the sign-flip test (Hartigan, 1969)."""
    fractions = weights / weights.sum(axis=0)
    # For a weighted mean, this equals fraction * (the unit's mean - the overall mean).
    residuals = deltas * (1 - fractions)
    subsets = _draw_subsets(len(deltas))
    subset_residuals = subsets @ residuals
    subset_fractions = subsets @ fractions
    # The residuals sum to 0 and the fractions to 1, which gives the complements.
    offsets = np.concat([subset_residuals / subset_fractions, -subset_residuals / (1 - subset_fractions)])
    offsets = np.sort(np.nan_to_num(offsets, posinf=0, neginf=0), axis=0)
    rank = max(math.floor(tail_probability * len(offsets)), 1)
    return np.stack([-offsets[rank - 1], offsets[-rank]])


@functools.lru_cache(maxsize=1)
def _draw_subsets(unit_count: int) -> Array:
    """Return a 0/1 matrix with a row for each random subset that is neither empty nor complete."""
    membership = np.random.default_rng(0).integers(0, 2, (_SUBSET_COUNT, unit_count), dtype=bool)
    is_proper = membership.any(axis=1) & ~membership.all(axis=1)
    return membership[is_proper].astype(np.float64)
