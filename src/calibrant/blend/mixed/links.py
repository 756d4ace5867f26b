"""From one kind of blend's scores to calibrated logits, by an increasing curve for each label or class."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves
from calibrant.blend.mixed.bounds import compute_bounds
from calibrant.blend.truth import HeldOut, Truth
from calibrant.core.errors import CalibrationWarning, suppress_warnings
from calibrant.engine.folds import FOLDS
from calibrant.labels.histograms import condensed, ranges_of_scores
from calibrant.multilabel.logistic import ROUGH, Logistic, Prior, regress
from calibrant.multilabel.scale import Scale
from calibrant.softmax.calibrators import VectorScaling

_BINS = 512
_MOST_STEPS = 100
# The curve bends at these logits of Platt's line, and no score lies beyond the outer two.
_KNOTS = np.array([-1e4, -6, -4, -3, -2, -1, 0, 1, 2, 4, 1e4])
_AT_ZERO = int(np.flatnonzero(_KNOTS == 0)[0])
# Standard deviations around that line: of each stretch's slope, and of the value at zero.
_SLOPE_SD, _OFFSET_SD = 0.25, 0.2
_LEAST_SLOPE = 0.05
_POSITIVES_TO_BEND = 100
# Beyond its bounds, a curve rises by `_TAIL_RISE` over `_TAIL_WIDTH`, and is constant after that.
_TAIL_WIDTH = 100.0
_TAIL_RISE = 0.1
# With more positives a label than this, a curve flatters the rows that it was fitted on by under 0.1% of their NLL.
_POSITIVES_TO_TRUST = 2000


class Calibrated(NamedTuple):
    link: Curves
    logits: HeldOut


def calibrated(scores: Array, truth: Truth) -> Calibrated:
    """For (L, n) scores that are held out already."""
    scores = scores.astype(np.float64)
    bounds = compute_bounds(scores)
    clipped = scores.clip(*bounds)
    link = _flatten_tails(_fit_link(clipped, truth), *bounds)
    ordered = link(scores)
    if truth.rarer_counts.mean() >= _POSITIVES_TO_TRUST:
        return Calibrated(link, HeldOut(ordered, ordered))
    by_fold = [_fit_link(clipped, truth.without(fold))(clipped) for fold in range(FOLDS)]
    return Calibrated(link, HeldOut(ordered, truth.own_fold(np.stack(by_fold))))


def _flatten_tails(link: Curves, low: float, high: float) -> Curves:
    """Return `link` between `low` and `high`. Outside them it rises only enough to preserve the ranking."""
    knots = []
    for x, y in link.knots:
        inner_x = np.concat([[low], x[(low < x) & (x < high)], [high]])
        inner_y = np.maximum.accumulate(np.interp(inner_x, x, y))
        new_x = np.concat([[low - _TAIL_WIDTH], inner_x, [high + _TAIL_WIDTH]])
        new_y = np.concat([inner_y[:1] - _TAIL_RISE, inner_y, inner_y[-1:] + _TAIL_RISE])
        knots.append((new_x, new_y))
    return Curves(knots)


def _fit_link(scores: Array, truth: Truth) -> Curves:
    """Platt's line, bent where there is evidence for that. Classes get vector scaling."""
    if truth.one_of_k:
        return _vector_scaling(scores, truth)
    count, ranges = len(scores), ranges_of_scores(scores)
    cells = condensed(truth.with_scores(scores), ranges, _BINS)
    as_they_are = Scale("logits", np.zeros(count), np.ones(count))
    family = Logistic(False, False, as_they_are, ranges.bulk(of_logits=False)[1], _MOST_STEPS)
    lines = family.fit(cells, (truth.rarer_counts > 0) & (ranges.high > ranges.low)).theta

    straight = np.append(np.ones(len(_KNOTS) - 1), 0)
    theta = np.tile(straight, (count, 1))
    # A second fit of a rare label would undo what Platt's line has borrowed from the other labels.
    if len(common := np.flatnonzero(truth.rarer_counts >= _POSITIVES_TO_BEND)):
        on_line = replace(cells, scores=cells.scores * lines[:, :1] + lines[:, 1:]).part(common)
        precision = np.diag(np.where(straight, _SLOPE_SD, _OFFSET_SD) ** -2)
        prior = Prior(straight, np.broadcast_to(precision, (len(common), *precision.shape)))
        lower = np.where(straight, _LEAST_SLOPE, -np.inf)
        theta[common] = regress(on_line, _stretches, prior, theta[common], lower, ROUGH).theta
    heights = np.cumsum(np.insert(theta[:, :-1] * np.diff(_KNOTS), 0, 0, axis=1), axis=1)
    heights += theta[:, -1:] - heights[:, _AT_ZERO, None]
    return Curves([((_KNOTS - intercept) / slope, y) for (slope, intercept), y in zip(lines, heights, strict=True)])


def _stretches(x: Array, labels: slice) -> Array:
    """How much of each stretch lies between zero and x, and a constant."""
    starts, stops = _KNOTS[:-1, None], _KNOTS[1:, None]
    covered = x[:, None].clip(starts, stops) - np.clip(0, starts, stops)
    return np.concat([covered, np.ones_like(x[:, None])], axis=1, dtype=np.float32)


def _vector_scaling(scores: Array, truth: Truth) -> Curves:
    # Centred scores cannot be mistaken for probabilities.
    centre, ends = scores.mean(), _KNOTS[[0, -1]]
    # The blend has named any class that no target has.
    with suppress_warnings(CalibrationWarning):
        lines = VectorScaling(device="cpu").fit((scores - centre).T, truth.as_given()).weights_
    return Curves([(ends, max(slope, 0) * (ends - centre) + bias) for slope, bias in lines])
