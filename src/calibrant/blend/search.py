"""The weights that maximise AUC: quasi-Newton steps on ever less smoothed AUCs, then moves on the exact one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.labels.table import LabelTable
from calibrant.metrics.runs import area_under_roc
from calibrant.solvers.newton import newton
from calibrant.solvers.objective import Derivatives, Tolerance

# The smoothing kernel's standard deviation is this many bins.
_KERNEL = np.exp(-0.5 * (np.arange(-9, 10) / 3) ** 2)
_KERNEL /= _KERNEL.sum()
_BINS = (400, 2_000, 10_000)
# Roughly how steeply the log-odds rise with the rank. It only scales the first step.
_STEEPNESS = 6.0
_CURVATURE_ROWS = 20_000
_MOVES = (0.02, 0.005, 0.001)
# The exact AUC is rough only on few rows, so its search gets a budget in cells.
_EXACT_CELLS, _MOST_EXACT = 3_000_000, 400


@dataclass(frozen=True, eq=False)
class Ranked:
    """Ranks (L, M, n) with their targets (L, n), for labels that have both classes."""

    ranks: Sequence[Array]
    targets: Array

    def auc(self, weights: Array, *, precise: bool = False) -> float:
        total = 0.0
        for ranks, targets in zip(self.ranks, self.targets, strict=True):
            blended = weighted_sum(weights, ranks) if precise else weights.astype(ranks.dtype) @ ranks
            total += area_under_roc(*LabelTable(blended[None], targets[None]).cells(0))
        return total / len(self.targets)


def weighted_sum(weights: Array, ranks: Array) -> Array:
    """In float64, without a float64 copy of all the ranks."""
    total = np.zeros(ranks.shape[1])
    for model in np.flatnonzero(weights):
        total += np.multiply(ranks[model], weights[model], dtype=np.float64)
    return total


class _Smoothed:
    """Minus the smoothed macro AUC, which two histograms give in time linear in the rows."""

    def __init__(self, data: Ranked, bins: int) -> None:
        self.data, self.bins = data, bins
        self.offsets = (data.targets + 1).astype(np.int32) * (bins + 1)

    def slopes(self, label: int, weights: Array) -> tuple[float, Array]:
        """One label's smoothed AUC, and its derivative by each row's blended rank."""
        ranks = self.data.ranks[label]
        index = ((weights * self.bins).astype(ranks.dtype) @ ranks).astype(np.intp)
        index += self.offsets[label]
        counts = np.bincount(index, minlength=3 * (self.bins + 1)).reshape(3, -1)[1:]
        shares = counts / counts.sum(axis=1, keepdims=True)
        reach = len(_KERNEL) // 2
        negatives, positives = (np.convolve(share, _KERNEL) for share in shares)
        auc = shares[1] @ (np.cumsum(negatives) - negatives / 2)[reach:-reach]
        table = np.zeros((3, self.bins + 1), ranks.dtype)
        table[1] = positives[reach:-reach] * (-self.bins / counts[0].sum())
        table[2] = negatives[reach:-reach] * (self.bins / counts[1].sum())
        return float(auc), table.take(index, mode="wrap")

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives:
        mass, count = x.sum(), len(self.offsets)
        if not mass > 0:
            return Derivatives(np.ones(1), np.zeros_like(x))
        weights, auc, gradient = x[0] / mass, 0.0, np.zeros(x.shape[1])
        for label in range(count):
            value, slopes = self.slopes(label, weights)
            auc += value / count
            gradient += self.data.ranks[label] @ slopes / count
        # AUC ignores the weights' sum, which the square holds at 1.
        return Derivatives(
            np.array([1 - auc + (mass - 1) ** 2]), ((gradient @ weights - gradient) / mass + 2 * (mass - 1))[None]
        )

    def curvature(self, weights: Array) -> Array:
        """How the models disagree on the rows that decide the AUC."""
        result = np.full((len(weights),) * 2, 2.0)
        for label, ranks in enumerate(self.data.ranks):
            step = max(ranks.shape[1] // _CURVATURE_ROWS, 1)
            away = ranks[:, ::step] - weights.astype(ranks.dtype) @ ranks[:, ::step]
            away *= np.sqrt(abs(self.slopes(label, weights)[1][::step]))
            result += _STEEPNESS * step / len(self.offsets) * (away @ away.T)
        return result[None]


def _climb(data: Ranked, weights: Array, bins: int, gain: float) -> Array:
    objective = _Smoothed(data, bins)
    lower, hessian = np.zeros(len(weights)), objective.curvature(weights)
    found = newton(objective, weights[None], lower, Tolerance(0, gain), 30, hessian=hessian, exact_every=100).x[0]
    found[found < 1e-9] = 0
    return found / found.sum()


def best_weights(data: Ranked, best_model: int, *, quick: bool = False) -> Array:
    """Never below the best model or equal weights. `quick` skips what only fits the noise of these very rows."""
    count = len(data.ranks[0])
    equal, single = np.full(count, 1 / count), np.eye(count)[best_model]
    if count == 1:
        return single
    trail = [equal]
    for bins in _BINS[:2] if quick else _BINS:
        trail.append(_climb(data, trail[-1], bins, 2e-6 if quick else 3e-7))
    # A small share of the other models can break the best one's ties, and can hold an optimum of its own.
    candidates = [single, *trail[-1 if quick else 1 :], 0.999 * single + 0.001 * equal]
    if not quick:
        candidates.append(_climb(data, 0.99 * single + 0.01 * equal, _BINS[1], 3e-7))
    scores = [data.auc(weights) for weights in candidates]
    found = candidates[int(np.argmax(scores))]
    if quick:
        return found
    found = _polish(data, found, max(scores))
    return max((single, found, equal), key=lambda weights: data.auc(weights, precise=True))


def rough_weights(data: Ranked, best_model: int) -> Array:
    """One climb, for a blend that mixes the ranks with other kinds."""
    count = len(data.ranks[0])
    single = np.eye(count)[best_model]
    if count == 1:
        return single
    return max(single, _climb(data, np.full(count, 1 / count), _BINS[0], 1e-5), key=data.auc)


def _polish(data: Ranked, weights: Array, auc: float) -> Array:
    budget, count = min(_EXACT_CELLS // data.targets.size, _MOST_EXACT), len(weights)
    for move in _MOVES:
        improved = True
        while improved:
            improved = False
            for model in np.argsort(-weights, kind="stable")[: max(budget // 4, 0)]:
                for sign in (1, -1) if weights[model] else (1,):
                    trial = np.maximum(weights + sign * move * (np.arange(count) == model), 0)
                    trial /= trial.sum()
                    budget -= 1
                    if (score := data.auc(trial)) > auc:
                        weights, auc, improved = trial, score, True
                        break
    return weights
