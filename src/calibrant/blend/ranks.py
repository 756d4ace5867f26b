"""Ranks between 0 and 1, exact for the fitting rows and frozen for any later ones."""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves, Knots
from calibrant.blend.inputs import ModelScores, checked
from calibrant.core.errors import warn
from calibrant.engine.threads import run_all
from calibrant.inputs.checks import DOZENS, looks_like_probabilities

# How far ranks go on beyond the fitted range, for each e-fold of distance.
_TAIL = 2e-4
_KNOTS_IN_ALL, _KNOTS_FOR_EACH = 10_000, (500, 2_000)


def exact_ranks(scores: Array) -> Array:
    """Ties get their average. SciPy's rankdata takes 2.6 times as long, and most of a second to import."""
    order = np.argsort(scores)
    ordered, ranks = scores[order], np.empty(len(scores), np.float32 if len(scores) < 1 << 22 else np.float64)
    edges = np.flatnonzero(np.concat([[True], ordered[1:] != ordered[:-1], [True]]))
    middles = (edges[1:] + edges[:-1]) / (2 * len(scores))
    ranks[order] = middles if len(middles) == len(scores) else np.repeat(middles, np.diff(edges))
    return ranks


def auc_of_ranks(ranks: Array, targets: Array) -> float:
    """From `exact_ranks`, with no further sort. NaN if the targets are all alike."""
    rows, of_positives = len(ranks), ranks[targets == 1].astype(np.float64)
    positives = len(of_positives)
    # Each rank is a multiple of half a row, which float32 holds only nearly.
    twice_below = np.rint(of_positives * (2 * rows)).sum() - positives**2
    return float(twice_below / (2 * positives * (rows - positives))) if 0 < positives < rows else np.nan


def ranks_among(ordered: Array, scores: Array) -> Array:
    return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / (2 * len(ordered))


def rank_knots(scores: Array, count: int) -> Knots:
    """Exact ranks at about `count` quantiles, which lie closer at the ends, where rare labels are decided."""
    ordered = np.sort(scores)
    places = np.rint((1 - np.cos(np.linspace(0, np.pi, count))) / 2 * (len(ordered) - 1)).astype(np.int64)
    x = np.unique(ordered if len(ordered) <= count else ordered[places])
    # The rank jumps at a large tie, so its neighbours need knots of their own.
    start, stop = ordered.searchsorted(x), ordered.searchsorted(x, "right")
    large = stop - start > max(len(ordered) / count, 1)
    x = np.union1d(x, ordered.take(np.concat([start[large] - 1, stop[large]]), mode="clip"))
    return x, ranks_among(ordered, x)


def freeze_ranks(models: ModelScores, weights: Array) -> dict[int, Curves]:
    """For each model that has some weight."""
    used = np.flatnonzero(weights.any(axis=0)).tolist()
    knots = int(np.clip(_KNOTS_IN_ALL // (len(used) * len(weights)), *_KNOTS_FOR_EACH))

    def freeze(model: int) -> Curves:
        return Curves([rank_knots(checked(models.names[model], row), knots) for row in models.scores[model]])

    return dict(zip(used, run_all(freeze, used), strict=True))


def check_scale(name: str, curves: Curves, scores: Array, mask_threshold: float) -> None:
    """Ranks that were frozen on logits mean nothing for probabilities, nor the other way round."""
    low, high = min(x[0] for x, _ in curves.knots), max(x[-1] for x, _ in curves.knots)
    probe = scores[:, :: max(scores.shape[1] // 1000, 1)]
    probe = probe[probe > np.float64(mask_threshold)]
    if probe.size < DOZENS:
        return
    if low < -1 and looks_like_probabilities(probe) and np.ptp(probe) > 0.05:
        raise ValueError(f"model {name!r} was fitted on scores from {low:g} to {high:g}, but now has probabilities.")
    if ((probe < low) | (probe > high)).mean() > 0.5:
        warn(f"Most scores of model {name!r} lie outside its fitted range, {low:g} to {high:g}. Has its scale changed?")


def frozen_ranks(curves: Curves, scores: Array) -> Array:
    """For one model's (L, n) scores. Those beyond the fitted range keep their order."""
    ranks = curves(scores)
    for label, (x, _) in enumerate(curves.knots):
        inner = min(max(len(x) // 16, 1), len(x) - 1)
        for sign, end, near in ((-1, x[0], x[inner]), (1, x[-1], x[-1 - inner])):
            beyond = np.flatnonzero(scores[label] < end if sign < 0 else scores[label] > end)
            if len(beyond):
                distance = np.minimum(abs(scores[label, beyond] - end) / (abs(end - near) or 1), 1e300)
                ranks[label, beyond] += sign * _TAIL * np.log1p(distance)
    return ranks
