"""Find models that a blend can do without."""

from collections.abc import Mapping

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.intervals import compute_selection_factor, scale_margins
from calibrant.blend.metrics import METRICS, BlendMetric
from calibrant.blend.mixed.candidates import Candidates
from calibrant.blend.mixed.kinds import KINDS
from calibrant.blend.mixed.links import calibrated
from calibrant.blend.mixed.stack import Stack, precision_for
from calibrant.blend.truth import HeldOut, Truth
from calibrant.engine.folds import FOLDS

# Dropping is free if it raises the held-out NLL by less than this share. The models that are kept were
# picked on these rows, so the proposal must be all but the best.
_FREE, _PROPOSED = 1e-3, 5e-5
# On few rows anything looks free, so the interval must also rule out a cost of this share.
_MOST_HIDDEN = 0.01
# With fewer, the luck that made one model look best also makes the others look useless.
_FEWEST_POSITIVES = 200
_SIZES_TRIED, _CHECKS = 16, 2


def droppable(
    candidates: Candidates, mix: Mapping[str, float], probs: HeldOut, metric: BlendMetric
) -> tuple[list[int], HeldOut | None]:
    """The models that can all go together, and the held-out probabilities without them.

    The stack's quadratic model proposes them. The same mix is then fitted without them, and must do as well.
    """
    truth, nll = candidates.truth, METRICS["nll"]
    if _count_independent_positives(truth) < _FEWEST_POSITIVES:
        return [], None
    *of_folds, order = (_least_useful_first(candidates.stack, *pair) for pair in enumerate(candidates.best_by_fit))
    count = _proposed_count(candidates.stack, of_folds)
    for _ in range(_CHECKS):
        if not count:
            break
        fewer = candidates.only(np.delete(np.arange(len(candidates.scales)), order[:count]))
        logits = [np.stack(calibrated(KINDS[kind].fit(fewer)[1], truth).logits) for kind in mix]
        without = HeldOut(*np.tensordot(list(mix.values()), logits, 1)).probabilities(truth)
        loss = nll.value(probs.fair, truth)
        gain = nll.compute_held_out_gains(without.fair, [probs.fair], truth)[0]
        # The remaining models were selected on these rows, which overrates them.
        gain = scale_margins(gain, compute_selection_factor(len(candidates.scales)))
        is_free = gain.estimate >= -_FREE * loss and gain.low >= -_MOST_HIDDEN * loss
        if is_free and not metric.gains(metric.part(without), [metric.part(probs)], truth)[0].high < 0:
            return sorted(order[:count]), without
        count //= 2
    return [], None


def _count_independent_positives(truth: Truth) -> int:
    """Return the positives (or negatives, if fewer) of all labels, counting those of one group once a label."""
    group_ids = truth.table.units
    if group_ids is None:
        return int(truth.rarer_counts.sum())
    return sum(min(len(np.unique(group_ids[targets == value])) for value in (0, 1)) for targets in truth.targets)


def _least_useful_first(stack: Stack, fit: int, best: int) -> list[int]:
    """Each time, the model whose loss the others can best make up for, in one fold's fit or the whole one."""
    shared = stack.fits[0]
    theta: Array = shared.theta[fit].copy()
    hessian = shared.hessian - stack.quadratic.hessian[fit] if fit < FOLDS else shared.hessian
    covariance = np.linalg.inv(hessian + precision_for(shared.centres[[fit]], shared.strength)[0])
    left, order = [model for model in range(len(theta) - 1) if model != best], []
    while left:
        model = left.pop(int(np.argmin(theta[left] ** 2 / covariance.diagonal()[left])))
        change = covariance[model] / covariance[model, model]
        theta -= theta[model] * change
        covariance -= np.outer(covariance[model], change)
        order.append(model)
    return order


def _proposed_count(stack: Stack, orders: list[list[int]]) -> int:
    """Each fold has an order that was found without it, or the luckiest useless models would seem worth keeping."""
    shared, total = stack.fits[0], len(orders[0]) + 1

    def loss(count: int) -> float:
        kept = np.array([np.delete(np.arange(total + 1), order[:count]) for order in orders])
        return stack.quadratic.held_out_loss(shared.centres, shared.strength, kept)

    counts = total - np.unique(np.geomspace(1, total, _SIZES_TRIED).round().astype(int))
    losses = np.array([loss(count) for count in counts])
    return int(counts[np.argmax(losses <= (1 + _PROPOSED) * losses.min())])
