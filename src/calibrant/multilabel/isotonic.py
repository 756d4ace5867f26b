"""Isotonic regression through the centres of its blocks, so that it keeps the ranking."""

from collections.abc import Callable

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Knots
from calibrant.backend.tails import logit, softplus
from calibrant.metrics.runs import Runs

# Candidate limits, in logits, on how far a curve may be more confident than Platt scaling.
_CONFIDENCE_LIMITS = (0.5, 0.6, 0.7, 0.85, 1.0, 1.25, 1.5, 2.0, 3.0)
# The limit may raise the fitting loss by this fraction, plus the second over the squared number of cases.
_BASE_LOSS_TOLERANCE = 0.005
_FEW_CASE_LOSS_TOLERANCE = 0.05
_GRID_POINTS = 64
# The rounding error of a difference of cumulative weights is below this fraction of the total.
_RELATIVE_WEIGHT_TOLERANCE = 1e-13


def isotonic_knots(runs: Runs, to_x: Callable[[Array], Array], *, keeps_decision: bool = False) -> Knots:
    """Knots from x to the logit of the probability. With `keeps_decision`, they pass through (0, 0)."""
    from scipy.optimize import isotonic_regression

    # The negatives between two positives always end in one block, so they can start as one.
    edges, hits = np.empty(2 * len(runs.start) + 2, np.int64), np.zeros(2 * len(runs.start) + 1)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, runs.start, runs.stop, len(runs.ordered)
    hits[1::2] = runs.positives
    before = runs.weight_before(edges)
    weight = before[1:] - before[:-1]
    filled = np.flatnonzero(weight > 0)
    weight = weight[filled].astype(np.float64)
    # With fractional weights, rounding would split a run of positives into blocks whose rates are nearly 1.
    is_all_positive = abs(weight - hits[filled]) < _RELATIVE_WEIGHT_TOLERANCE * runs.weight
    rates = np.where(is_all_positive & (hits[filled] > 0), 1, hits[filled] / weight)
    fit = isotonic_regression(rates, weights=weight)
    firsts = fit.blocks[:-1]
    middle = before[filled[firsts]] + fit.weights / 2
    places = middle.astype(np.int64) if runs.cumulative is None else runs.cumulative.searchsorted(middle) - 1
    x, kept = np.unique(to_x(runs.ordered[places].astype(np.float64)), return_index=True)
    y = np.maximum.accumulate(logit(_inside(np.clip(fit.x[firsts], 0, 1), fit.weights)))[kept]
    if not keeps_decision:
        return x, y
    left, right = x < 0, x > 0
    return np.concat([x[left], [0], x[right]]), np.concat([np.minimum(y[left], 0), [0], np.maximum(y[right], 0)])


def limit_confidence(
    knots: Knots, line: Array, x: Array, is_positive: Array, weight: Array | None, case_count: int
) -> Knots:
    """Clip a curve to the tightest limit beyond `line` (slope, intercept) that barely raises the loss at `x`.

    The tails of a curve reflect how rarely the fitting scans had a gross error. In a shifted scan or a missed structure
    such errors are common, and each costs the tail's logit.
    """
    grid = np.union1d(knots[0], np.linspace(x.min(), x.max(), _GRID_POINTS))
    curve = np.interp(grid, *knots)
    reference = np.polyval(line, grid)

    def compute_loss(logits: Array) -> float:
        losses = softplus(np.where(is_positive, -1, 1) * np.interp(x, grid, logits))
        return float(np.average(losses, weights=weight))

    max_loss = (1 + _BASE_LOSS_TOLERANCE + _FEW_CASE_LOSS_TOLERANCE / case_count**2) * compute_loss(curve)
    for limit in _CONFIDENCE_LIMITS:
        clipped = curve.clip(np.minimum(reference, 0) - limit, np.maximum(reference, 0) + limit)
        if compute_loss(clipped) <= max_loss:
            return grid, np.maximum.accumulate(clipped)
    return knots


def _inside(shares: Array, weights: Array) -> Array:
    """An end block that is all of one class gets half a cell of the other, yet stays beyond its neighbour."""
    shares, half = shares.copy(), 0.5 / (weights + 1)
    if shares[0] < 1e-12:
        shares[0] = min(half[0], shares[1] / 2 if len(shares) > 1 else 1)
    if shares[-1] > 1 - 1e-12:
        shares[-1] = 1 - min(half[-1], (1 - shares[-2]) / 2 if len(shares) > 1 else 1)
    return np.clip(shares, 1e-15, 1 - 1e-15)
