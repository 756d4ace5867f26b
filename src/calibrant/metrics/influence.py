"""One label's AUC and average precision, and how much each cell moves them."""

import math
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array

# A cell is missing, negative or positive.
_KINDS = 3


class Places(NamedTuple):
    """The order of the scores, cut into stretches: each distinct score of a positive, and the gaps around those."""

    index: Array  # each cell's stretch and kind
    negatives: Array  # the weight in each stretch, from the lowest
    positives: Array

    @property
    def has_both_classes(self) -> bool:
        return bool(self.negatives.any() and self.positives.any())


def places_of(scores: Array, targets: Array, weight: Array | None) -> Places:
    """Targets below zero are missing."""
    order = np.argsort(scores)
    ordered, kinds = scores.take(order), targets.take(order)
    of_positives = ordered[kinds == 1]
    values = of_positives[np.flatnonzero(np.diff(of_positives, prepend=-np.inf))]
    edges = np.empty(2 * len(values) + 2, np.intp)
    edges[0], edges[-1] = 0, len(scores)
    edges[1:-1:2], edges[2:-1:2] = ordered.searchsorted(values), ordered.searchsorted(values, "right")
    size = _KINDS * (len(edges) - 1)
    in_order = np.repeat(np.arange(1, size, _KINDS), np.diff(edges))
    in_order += kinds
    index = np.empty(len(scores), np.intp)
    index[order] = in_order
    weights = np.bincount(in_order, None if weight is None else weight.take(order), size).astype(np.float64)
    return Places(index, weights[1::_KINDS], weights[2::_KINDS])


def auc_influence(places: Places) -> tuple[float, Array]:
    """The AUC, and the influence of one copy of each cell, as DeLong et al. (1988) scale it."""
    if not places.has_both_classes:
        return math.nan, np.zeros(len(places.index))
    negatives, positives = places.negatives.sum(), places.positives.sum()
    below = (np.cumsum(places.negatives) - places.negatives / 2) / negatives
    above = 1 - (np.cumsum(places.positives) - places.positives / 2) / positives
    auc = float(places.positives @ below / positives)
    return auc, _of_cells(places, (above - auc) * _scale(negatives), (below - auc) * _scale(positives))


def precision_influence(places: Places) -> tuple[float, Array]:
    """The same for the average precision: the mean over positives of the precision at their own score."""
    if not places.has_both_classes:
        return math.nan, np.zeros(len(places.index))
    hits = np.cumsum(places.positives[::-1])[::-1]
    flagged = np.maximum(hits + np.cumsum(places.negatives[::-1])[::-1], np.finfo(float).tiny)
    precision, shares = hits / flagged, places.positives / hits[0]
    average = float(shares @ precision)
    # A cell also changes the precision of every positive that is not above it.
    of_negatives = -np.cumsum(shares * precision / flagged)
    of_positives = np.cumsum(shares * (1 - precision) / flagged) + (precision - average) / hits[0]
    return average, _of_cells(places, of_negatives, of_positives)


def _scale(count: float) -> float:
    return 1 / math.sqrt(count * (count - 1)) if count > 1 else 0


def _of_cells(places: Places, of_negatives: Array, of_positives: Array) -> Array:
    return np.stack([np.zeros_like(of_negatives), of_negatives, of_positives], axis=1).take(places.index, mode="wrap")
