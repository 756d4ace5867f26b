"""One label's scores in order, grouped around its positives: all that AUC, thresholds and isotonic fits need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.threads import run_all

_LONG = 100_000


@dataclass(frozen=True, eq=False)
class Runs:
    """The i-th distinct score of a positive fills `ordered[start[i]:stop[i]]`."""

    ordered: Array
    cumulative: Array | None  # the weight before each place in `ordered`, if cells have weights
    start: Array
    stop: Array
    positives: Array  # the weight of the positives in each run

    def weight_before(self, places: Array) -> Array:
        return places if self.cumulative is None else self.cumulative[places]

    @property
    def weight(self) -> float:
        return float(self.weight_before(len(self.ordered)))


def _in_parts(function: Callable[[Any], Array], parts: Sequence[Any], size: int) -> list[Array]:
    """Labels usually share the threads between them. One very long label has them to itself."""
    return run_all(function, parts) if size > _LONG else list(map(function, parts))


def _search(ordered: Array, values: Array, side: Any) -> Array:
    if len(values) <= _LONG:
        return ordered.searchsorted(values, side)
    return np.concat(run_all(lambda part: ordered.searchsorted(part, side), np.array_split(values, 16)))


def sorted_runs(scores: Array, positive: Array, weight: Array | None) -> Runs:
    # Sorting values is several times faster than argsort, which only weights need.
    if weight is None:
        parts = [lambda: scores, lambda: scores.take(positive.nonzero()[0])]
        (ordered, values), cumulative = _in_parts(lambda part: np.sort(part()), parts, len(scores)), None
    else:
        order = np.argsort(scores)
        ordered, weight, places = scores[order], weight[order], np.flatnonzero(positive[order])
        cumulative, values = np.concat([[0], np.cumsum(weight, dtype=np.float64)]), ordered[places]
    edges = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=edges[1:-1])
    firsts = edges.nonzero()[0]
    counts, values = firsts[1:] - firsts[:-1], values[firsts[:-1]]
    start = _search(ordered, values, "left")
    stop = start + counts
    tied = (ordered.take(stop, mode="clip") == values).nonzero()[0]
    stop[tied] = _search(ordered, values[tied], "right")
    if weight is not None and len(values):
        counts = np.add.reduceat(weight[places], firsts[:-1], dtype=np.float64)
    return Runs(ordered, cumulative, start, stop, counts)


def area_under_roc(scores: Array, positive: Array, weight: Array | None = None) -> float:
    """ROC-AUC with ties counting half, or NaN where there is only one class."""
    count = np.count_nonzero(positive)
    if count in (0, len(positive)):
        return np.nan
    if 2 * count > len(positive):
        return 1 - area_under_roc(scores, ~positive, weight)
    return auc_of_runs(sorted_runs(scores, positive, weight))


def auc_of_runs(runs: Runs) -> float:
    positives = float(runs.positives.sum())
    # Of all the weight below a positive, that of the other positives adds up to half their square.
    twice_below = runs.weight_before(runs.start) + runs.weight_before(runs.stop)
    pairs = float(np.dot(runs.positives, twice_below)) - positives**2
    return pairs / (2 * positives * (runs.weight - positives))
