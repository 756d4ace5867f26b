"""Estimates and their intervals, from leaving out one unit (a case, a group or a bucket of rows) at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.evaluation.metrics import Metric
from calibrant.evaluation.sums import map_sums
from calibrant.evaluation.units import UnitSums
from calibrant.metrics.intervals import DEFAULT_LEVEL, Interval
from calibrant.metrics.margins import compute_margins, compute_standard_error

# Two stages whose deltas agree within this relative tolerance are the same predictions, so their biases cancel.
_TIE_TOLERANCE = 1e-4
# In cross-fitting, each unit also affects the other folds' calibrators. That doubles the variance of a change near 0.
_CROSS_FIT_VARIANCE_FACTOR = 2.0


@dataclass(frozen=True, eq=False)
class Estimate:
    """One metric's value, or one for each label, with everything that its interval depends on.

    Attributes:
        deltas: By unit, `value` minus the value without that unit. Stages have the same units, so they can be paired.
        weights: By unit, if the metric is a weighted mean over the units.
        max_bias: How far noise may have raised `value`, as it does in a sum of absolute values.
        min_bias: The same in the other direction, so at most 0. Only differences have one.
        error_effect: The change in `value` from one more misclassified row or voxel.
    """

    value: Array
    deltas: Array
    weights: Array | None = None
    max_bias: Array = 0.0
    min_bias: Array = 0.0
    error_effect: Array = 0.0

    @property
    def standard_error(self) -> Array:
        return compute_standard_error(self.deltas)

    def __sub__(self, other: Estimate) -> Estimate:
        deltas = self.deltas - other.deltas
        differs = abs(deltas).max(axis=0) > _TIE_TOLERANCE * abs(self.deltas).max(axis=0)
        return replace(
            self,
            value=self.value - other.value,
            deltas=deltas,
            max_bias=differs * (self.max_bias - other.min_bias),
            min_bias=differs * (self.min_bias - other.max_bias),
            error_effect=self.error_effect - other.error_effect,
        )

    def compute_bounds(self, level: float = DEFAULT_LEVEL, variance_factor: float = 1.0) -> tuple[Array, Array]:
        """Return the lower and the upper confidence bound, which are NaN if the metric depends on a single unit."""
        lower_margin, upper_margin = compute_margins(self.deltas, level, self.weights, variance_factor)
        # A sample without errors has almost no variance. The Poisson limit for a count of 0 bounds the unseen errors.
        unseen_effect = -math.log((1 - level) / 2) * self.error_effect
        low = self.value - np.maximum(lower_margin, -unseen_effect) - self.max_bias
        high = self.value + np.maximum(upper_margin, unseen_effect) - self.min_bias
        return low, high

    def compute_interval(self, level: float = DEFAULT_LEVEL, variance_factor: float = 1.0) -> Interval:
        low, high = self.compute_bounds(level, variance_factor)
        return Interval(float(self.value), float(low), float(high))


def build_jackknife_sums[Sums: UnitSums](sums: Sums) -> Sums:
    """Return sums whose first entry is the total, and whose further entries each leave out one unit."""
    unit_count = len(sums.weight)
    # Metrics that are counts, such as "flagged", must keep the scale of the total.
    scale = unit_count / max(unit_count - 1, 1)

    def stack_totals(values: Array) -> Array:
        total = values.sum(axis=0, keepdims=True)
        return np.concat([total, (total - values) * scale])

    return map_sums(stack_totals, sums)


def build_estimate(metric: Metric, values: Array, weights: Array, mean_weight: float, max_bias: Array) -> Estimate:
    """Return the estimate for `values`, which is `metric` evaluated on the result of `build_jackknife_sums`.

    Args:
        weights: The total weight of each unit.
        mean_weight: The mean weight of one row, voxel or cell.
    """
    value = values[0]
    cell_count = weights.sum(axis=0) / mean_weight
    return Estimate(
        value=value,
        deltas=value - values[1:],
        weights=weights if metric.of_voxels else None,
        max_bias=max_bias,
        error_effect=metric.error_score(value) / cell_count,
    )


def compute_differences(
    first: Mapping[str, Estimate], second: Mapping[str, Estimate], level: float, *, is_cross_fitted: bool
) -> dict[str, Interval]:
    """Return the paired interval of `first` minus `second` for each metric."""
    variance_factor = _CROSS_FIT_VARIANCE_FACTOR if is_cross_fitted else 1.0
    return {name: (first[name] - second[name]).compute_interval(level, variance_factor) for name in first}
