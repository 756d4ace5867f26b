"""Logistic regressions of the targets on the logit of their probability: the calibration slope and intercept."""

from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace
from calibrant.backend.tails import logit, sigmoid
from calibrant.labels.histograms import Ranges
from calibrant.labels.table import LabelTable
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.multilabel.logistic import Prior, regress
from calibrant.solvers.objective import Tolerance

# The pass over all cells takes one more Newton step.
_TOLERANCE = Tolerance(1e-7, 1e-4, 10)
# The intercept is that of a line whose slope is held at 1, which this precision does.
_HELD = np.diag([1e14, 0])


class Lines(NamedTuple):
    """By label. NaN where there is no best line."""

    free: Array  # (L, 2): the slope, and the intercept that goes with it
    covariance: Array  # (L, 2): of the slope with those two
    intercept: Array
    intercept_variance: Array
    weight: Array  # of the cells that they were fitted on
    limits: Array

    @property
    def values(self) -> dict[str, Array]:
        return {"slope": self.free[:, 0], "intercept": self.intercept}

    @property
    def errors(self) -> dict[str, Array]:
        """The standard errors, if all cells are independent."""
        return {"slope": np.sqrt(self.covariance[:, 0]), "intercept": np.sqrt(self.intercept_variance)}

    def influences(self, probs: Array, is_positive: Array) -> dict[str, Array]:
        """How much each of (L, n) cells moves the two values. Their sums are the rest of the way to the optimum."""
        x, truth = cast(limited_logit(probs, self.limits), "float32"), cast(is_positive, "float32")
        numbers = np.nan_to_num(np.vstack([self.free.T, self.covariance.T, self.intercept, self.intercept_variance]))
        slope, offset, with_slope, with_offset, intercept, variance = beside(numbers[..., None], x, "float32")
        return {
            "slope": (truth - sigmoid(x * slope + offset)) * (x * with_slope + with_offset),
            "intercept": (truth - sigmoid(x + intercept)) * variance,
        }


def logit_limits(ranges: Ranges, *, may_be_rounded: bool) -> Array:
    """(2, L, 1). A rounded 0 stands for a quarter of the smallest value, as in a fit, or it would rule the slope."""
    nearest = (
        np.stack([ranges.inner_low, 1 - ranges.inner_high]) / 4 if may_be_rounded else np.zeros((2, len(ranges.low)))
    )
    return (logit(np.nan_to_num(nearest).clip(SMALLEST_PROBABILITY, 0.25)) * [[1], [-1]])[..., None]


def limited_logit(probs: Array, limits: Array) -> Array:
    xp, (low, high) = namespace(probs), beside(limits, probs)
    return xp.minimum(xp.maximum(logit(probs), low), high)


def fit_lines(table: LabelTable, limits: Array) -> Lines:
    """The table's scores are logits within these limits. It may be a histogram."""
    x, count = table.scores, len(table)
    highest, lowest = (
        [np.where(table.targets == kind, sign * x, -np.inf).max(axis=1) * sign for kind in (0, 1)] for sign in (1, -1)
    )
    has_both = np.isfinite(highest[0]) & np.isfinite(highest[1])
    # Where the classes do not overlap, a steeper line is always better.
    has_slope = has_both & (highest[0] > lowest[1]) & (highest[1] > lowest[0])

    def fit(labels: Array, start: Array, precision: Array) -> tuple[Array, Array]:
        theta, covariance = np.full((count, 2), np.nan), np.full((count, 2, 2), np.nan)
        if labels.any():
            prior = Prior(np.array([1.0, 0.0]), np.broadcast_to(precision, (int(labels.sum()), 2, 2)))
            found = regress(table.part(labels), _with_ones, prior, start[labels], None, _TOLERANCE)
            is_sound = found.converged & (np.linalg.det(found.hessian) > 0)
            done = np.flatnonzero(labels)[is_sound]
            theta[done], covariance[done] = found.theta[is_sound], np.linalg.inv(found.hessian[is_sound])
        return theta, covariance

    held, held_covariance = fit(has_both, np.tile([1.0, 0.0], (count, 1)), _HELD)
    # A flat line at the base rate is a start that no wild logit can spoil.
    free, covariance = fit(has_slope, np.outer(logit(table.prevalence()), [0, 1]), np.zeros((2, 2)))
    return Lines(free, covariance[:, 0], held[:, 1], held_covariance[:, 1, 1], table.weights().sum(axis=1), limits)


def _with_ones(x: Array, labels: slice) -> Array:
    return np.stack([x, np.ones_like(x)], axis=1, dtype=np.float32)
