"""Intervals for the AUC and the average precision of a table of labels, or for the difference between two tables."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.threads import sum_over
from calibrant.labels.table import LabelTable
from calibrant.metrics.influence import Places, auc_influence, places_of, precision_influence
from calibrant.metrics.intervals import Interval, effective_count, quantile_for, wilson

INFLUENCES: dict[str, Callable[[Places], tuple[float, Array]]] = {
    "auc": auc_influence,
    "average_precision": precision_influence,
}
# With fewer positives than this, or groups that have any, the spread that a label shows is itself unsure.
_FEW_POSITIVES = 50
_FEW_ERRORS = 3
_AUCS = (1 - np.cos(np.linspace(0, np.pi, 4001))) / 2
# How much an unseen positive would move the figure, as a share of the most that it could. Set by simulation.
_UNSEEN_OF_ONE, _UNSEEN_OF_TWO = 0.35, 0.5
# Below this, Student's t would count a second time what the growing variance has allowed for.
_FEWEST_UNITS = 8
_PROBED_CELLS = 500
_THREADED_CELLS = 10_000


class Intervals(NamedTuple):
    macro: Interval
    per_label: list[Interval]
    spread: _Spread

    @property
    def p_value(self) -> float:
        """Two-sided, of a macro figure of zero."""
        return _p_value(self.spread)


class _Spread(NamedTuple):
    """A figure, with what its interval needs."""

    value: float
    variance: float
    units: float  # how many the variance rests on
    # For each unit of distance from the value, the variance there is this much larger: downward and upward.
    growth: tuple[float, float]


class _Label(NamedTuple):
    values: dict[str, float]
    variances: dict[str, float]
    negatives: float
    positives: float
    rarer: float  # how many independent units have a cell of the rarer class
    rare_units: Array | None  # those units, if they are few
    disagreement: float | None  # between two tables: the usual difference of a cell's two ranks


class Influences(NamedTuple):
    """Of one label in one table: each metric's value, and how much each cell moves it."""

    negatives: float
    positives: float
    by_metric: dict[str, tuple[float, Array]]


def influences_of(table: LabelTable, label: int, metrics: Sequence[str]) -> Influences:
    places = places_of(table.scores[label], table.targets[label], _weight_of(table, label))
    by_metric = {name: INFLUENCES[name](places) for name in metrics}
    return Influences(float(places.negatives.sum()), float(places.positives.sum()), by_metric)


def _weight_of(table: LabelTable, label: int) -> Array | None:
    return None if table.weight is None else table.weight[label if len(table.weight) > 1 else 0]


def ranking_intervals(
    tables: Sequence[LabelTable],
    metrics: Sequence[str] = ("auc",),
    level: float = 0.95,
    known: Sequence[Influences] = (),
) -> dict[str, Intervals]:
    """For one table, or for a first less a second with the same targets. Of one label, influences may be `known`."""
    first = tables[0]
    units = None if first.units is None else np.unique(first.units, return_inverse=True)[1]
    unit_count = math.inf if units is None else int(units.max()) + 1
    row_weight = first.weight[0] if first.weight is not None and len(first.weight) == 1 else None

    def of_label(label: int) -> tuple[list[_Label], dict[str, Array]]:
        weight, influences = _weight_of(first, label), known or [influences_of(one, label, metrics) for one in tables]
        values, variances, moves = {}, {}, {}
        for name in metrics:
            values[name], own = influences[0].by_metric[name]
            for other in influences[1:]:
                other_value, other_moves = other.by_metric[name]
                values[name], own = values[name] - other_value, own - other_moves
            moves[name] = own if units is None else np.bincount(units, own if weight is None else own * weight)
            variances[name] = _variance(moves[name], units is not None, weight)
        sizes = influences[0].negatives, influences[0].positives
        rarer, rare_units = min(sizes), None
        if units is not None or rarer < _FEW_POSITIVES:
            rows = np.flatnonzero(first.targets[label] == int(sizes[1] <= sizes[0]))
            rare_units = rows if units is None else np.flatnonzero(np.bincount(units[rows]))
            rarer = min(rarer, len(rare_units))
        rare_units = rare_units if rarer < _FEW_POSITIVES else None
        disagreement = _disagreement(tables, label) if len(tables) > 1 and rarer < _FEW_POSITIVES else None
        return [_Label(values, variances, *sizes, rarer, rare_units, disagreement)], moves

    labels, moves = sum_over(range(len(first)), of_label, 1 if first.size < _THREADED_CELLS else len(first))
    scored = [label for label in labels if label.rarer > 0]
    results = {}
    for name in metrics:
        per_label = [_of_one_label(label, name, unit_count, level, is_paired=len(tables) > 1) for label in labels]
        variance = _variance(moves[name], units is not None, row_weight) / max(len(scored), 1) ** 2
        macro = _spread(scored, name, variance, unit_count)
        interval = per_label[0] if len(first) == 1 else _score_interval(macro, level)
        results[name] = Intervals(interval, per_label, macro)
    return results


def _variance(moves: Array, are_of_units: bool, weight: Array | None) -> float:
    if not are_of_units:
        return float(moves @ (moves if weight is None else moves * weight))
    return float(moves @ moves * len(moves) / (len(moves) - 1)) if len(moves) > 1 else math.nan


def _disagreement(tables: Sequence[LabelTable], label: int) -> float:
    probes = [table.scores[label, :: max(table.size // _PROBED_CELLS, 1)] for table in tables]
    first, second = (np.sort(scores).searchsorted(scores) / len(scores) for scores in probes)
    return float(np.std(first - second))


def _spread(labels: Sequence[_Label], name: str, variance: float, units: float) -> _Spread:
    """Of the mean over these labels.

    Most of the variance comes from the few positives that are ranked badly. A sample that happens to lack them has
    both a figure that is too good and a variance that is too small, so the variance must grow with the distance.
    """
    if not labels:
        return _Spread(math.nan, math.nan, math.inf, (0, 0))
    count, value = len(labels), math.fsum(label.values[name] for label in labels) / len(labels)
    rare = [label for label in labels if label.rarer < _FEW_POSITIVES]
    if not rare:
        return _Spread(value, variance, units, (0, 0))
    lone = [label for label in rare if min(label.negatives, label.positives) < 2]
    if rare[0].disagreement is None:
        step = _UNSEEN_OF_ONE * sum(1 / label.rarer for label in rare) / count**2
        growth = (max(2 * value - 1, 0) * step, max(1 - 2 * value, 0) * step) if name == "auc" else (step, step)
        # One positive shows no spread at all. This is that of its rank, for such a figure.
        variance += len(lone) * value * (1 - value) / 3 / count**2
    else:
        growth = (_UNSEEN_OF_TWO * sum((label.disagreement or 0) / label.rarer for label in rare) / count**2,) * 2
        variance += sum((label.disagreement or 0) ** 2 for label in lone) / count**2
    return _Spread(value, variance, min(units, max(_freedom(labels) + 1, _FEWEST_UNITS)), growth)


def _freedom(labels: Sequence[_Label]) -> float:
    """Welch and Satterthwaite's degrees of freedom, for labels whose positives vary alike.

    Rare labels that are positive in the same rows or groups have fewer, as each of those counts only once.
    """
    sizes = np.array([label.rarer for label in labels])
    # A label's variance goes as 1 / size, and each of its units adds an equal part of that.
    variances, is_rare = 1 / sizes, sizes < _FEW_POSITIVES
    unsureness = variances**2 / np.maximum(sizes - 1, 1)
    units = [label.rare_units for label in labels if label.rare_units is not None]
    parts = np.repeat((variances / sizes)[is_rare], list(map(len, units)))
    by_unit = np.bincount(np.concat(units), parts)
    # This is 1 if no unit is shared, and the number of labels if all are.
    unsureness[is_rare] *= (by_unit @ by_unit) / (parts @ parts)
    return float(variances.sum() ** 2 / unsureness.sum())


def _score_interval(spread: _Spread, level: float) -> Interval:
    """All values from which the figure is not too many of their own standard errors away."""
    quantile = quantile_for(level, spread.units)
    pulls = [quantile**2 * growth / 2 for growth in spread.growth]
    down, up = (pull + math.sqrt(quantile**2 * spread.variance + pull**2) for pull in pulls)
    return Interval(spread.value, spread.value - down, spread.value + up)


def _p_value(spread: _Spread) -> float:
    """One less the level at which `_score_interval` just reaches zero."""
    from scipy.special import stdtr

    error = math.sqrt(spread.variance + spread.growth[0] * abs(spread.value))
    if not error:
        return float(spread.value == 0)
    return 2 * float(stdtr(min(spread.units - 1, 1e9), -abs(spread.value) / error))


def _of_one_label(label: _Label, name: str, units: float, level: float, *, is_paired: bool) -> Interval:
    value, variance = label.values[name], label.variances[name]
    if math.isnan(value + variance):
        return Interval(value, math.nan, math.nan)
    if is_paired:
        return _score_interval(_spread([label], name, variance, units), level)
    if name == "auc":
        return _widened(_score_interval(_Spread(value, variance, units, (0, 0)), level), label, level)
    # An average precision is much like a share of the positives (Boyd et al., 2013).
    count = effective_count(np.float64(value), np.sqrt(variance), label.positives, label.rarer)
    quantile = quantile_for(level, units)
    low, high = wilson(value, count, quantile)
    if label.rarer < _FEW_POSITIVES:
        # One positive that ranks first by chance adds 1 / count, so the lower bound needs a continuity correction.
        low, _ = wilson(max(value - 0.5 / count, 0), count, quantile)
    return Interval(value, float(low), float(high))


def _widened(interval: Interval, label: _Label, level: float) -> Interval:
    """A few well-ranked positives show no spread, so DeLong's interval covers far too little there.

    It is then joined with a score interval, which uses the variance that each AUC would have (Hanley and McNeil's).
    """
    auc, negatives, positives = interval.estimate, label.negatives, label.positives
    if not min(negatives, positives) * min(auc, 1 - auc) < _FEW_ERRORS:
        return interval
    terms = 1 + (positives - 1) * (1 - _AUCS) / (2 - _AUCS) + (negatives - 1) * _AUCS / (1 + _AUCS)
    errors = np.sqrt(_AUCS * (1 - _AUCS) * terms / (negatives * positives))
    near = _AUCS[abs(_AUCS - auc) <= quantile_for(level) * errors]
    return Interval(auc, float(near.min(initial=interval.low)), float(near.max(initial=interval.high)))
