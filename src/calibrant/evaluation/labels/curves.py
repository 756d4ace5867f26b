"""A smooth calibration curve: a logistic regression of one label's targets on a spline of the logit."""

from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import sigmoid
from calibrant.labels.table import LabelTable
from calibrant.metrics.intervals import quantile_for
from calibrant.multilabel.logistic import Prior, regress
from calibrant.solvers.objective import Tolerance

_POINTS = 60
# With at least this many of the rarer class, the spline has this many knots. With fewer, the curve is a line.
_KNOTS = ((200, 5), (60, 4), (20, 3))
_OUTER_KNOT, _OUTER_POINT = 0.05, 0.005
# Only enough to keep the fit finite where the classes do not overlap.
_PRECISION = 0.02
_TOLERANCE = Tolerance(1e-7, 1e-4)


@dataclass(frozen=True, eq=False)
class CalibrationCurve:
    """How often a label is true at each predicted probability, with a 95% band. It is empty without both classes."""

    predicted: Array
    observed: Array
    low: Array
    high: Array


def smooth_curve(table: LabelTable, widening: float) -> CalibrationCurve:
    """The table has one label's logits. `widening` is how much its groups enlarge a standard error."""
    x, is_positive, given = table.cells(0)
    weight = np.ones(len(x)) if given is None else given
    positives, negatives = weight[is_positive].sum(), weight[~is_positive].sum()
    if not (positives and negatives):
        return CalibrationCurve(*np.empty((4, 0)))
    # Both classes count equally, or a rare label's knots would all lie where nothing happens.
    balanced = weight / np.where(is_positive, positives, negatives)

    def quantiles(shares: Array) -> Array:
        return np.quantile(x, shares, weights=balanced, method="inverted_cdf")

    count = next((count for least, count in _KNOTS if min(positives, negatives) >= least), 2)
    knots = np.unique(quantiles(np.linspace(_OUTER_KNOT, 1 - _OUTER_KNOT, count)))
    first, last = quantiles(np.array([_OUTER_POINT, 1 - _OUTER_POINT]))
    points = np.unique(np.linspace(first, last, _POINTS))
    features = _natural_spline(points, knots)
    size = len(features)
    prior = Prior(np.zeros(size), _PRECISION * np.diag(np.arange(size) > 0)[None])
    start = np.log(positives / negatives) * np.eye(size)[:1]
    fit = regress(table, lambda x, _: _natural_spline(x[0], knots)[None], prior, start, None, _TOLERANCE)
    logits = fit.theta[0] @ features
    errors = np.sqrt((features * np.linalg.solve(fit.hessian[0], features)).sum(axis=0))
    margin = quantile_for() * widening * errors
    return CalibrationCurve(sigmoid(points), sigmoid(logits + 0), sigmoid(logits - margin), sigmoid(logits + margin))


def _natural_spline(x: Array, knots: Array) -> Array:
    """A constant, a line, and cubics between the knots that go on as lines beyond them."""
    span = knots[-1] - knots[0] or 1
    x, knots = (x - knots.mean()) / span, (knots - knots.mean()) / span
    cubes = np.maximum(x - knots[:, None], 0) ** 3
    slopes = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
    return np.vstack([np.ones_like(x), span * x, span * (slopes[:-1] - slopes[-1:])]).astype(np.float32)
