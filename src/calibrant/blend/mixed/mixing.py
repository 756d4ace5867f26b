"""Choose how much of each kind of blend to take."""

import itertools
from collections.abc import Mapping

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.metrics import METRICS, BlendMetric
from calibrant.blend.truth import HeldOut, Truth
from calibrant.engine.folds import FOLDS

_LEAST_SHARE = 0.08
# Cross-validated losses vary about twice as much as those of independent rows, so their likelihood is tempered.
_NLL_EXPONENT = 0.5


def choose_mix(logits: Mapping[str, HeldOut], truth: Truth, metric: BlendMetric) -> tuple[dict[str, float], HeldOut]:
    """The share of each kind that has any, and logits for which even those shares were chosen on other rows."""
    if len(logits) == 1:
        return dict.fromkeys(logits, 1.0), next(iter(logits.values()))
    mixes = np.array([chosen for chosen in itertools.product((0.0, 1.0), repeat=len(logits)) if any(chosen)])
    mixes /= mixes.sum(axis=1, keepdims=True)
    rows = [np.flatnonzero(truth.folds == fold) for fold in range(FOLDS)]
    metrics = list(dict.fromkeys([METRICS["nll"], metric]))

    def of_fold(own: Array) -> Array:
        if not len(own):
            return np.full((len(metrics), len(mixes)), np.nan)
        part, mixed = truth.rows(own), np.tensordot(mixes, [one.fair[:, own] for one in logits.values()], 1)
        probs = list(map(truth.probabilities, mixed))
        return np.array([[one.sign * one.value(each, part) for each in probs] for one in metrics])

    merits, held_out = np.array(list(map(of_fold, rows))), HeldOut(*np.empty((2, *truth.targets.shape)))
    merits[:, 0] *= np.array([truth.counts[own].sum() for own in rows])[:, None]
    mean = int(np.argmax(mixes[:, list(logits).index("mean")]))
    for fold, own in enumerate(rows):
        of_others = _shares(np.delete(merits, fold, axis=0), mixes, mean)
        for result, by_kind in zip(held_out, zip(*logits.values(), strict=True), strict=True):
            result[:, own] = np.tensordot(of_others, [one[:, own] for one in by_kind], 1)
    shares = zip(logits, _shares(merits, mixes, mean).tolist(), strict=True)
    return {kind: share for kind, share in shares if share}, held_out


def _shares(merits: Array, mixes: Array, mean: int) -> Array:
    """`merits` is by (fold, metric, mix). The summed NLL comes first, and always has a say, since it is least noisy.

    This is model averaging. A mix's likelihood is that of its held-out NLL, tempered, times Student's t density of the
    standard errors by which it trails in any other metric. The prior is split evenly between equal weights (the mix
    at index `mean`) and fitted weights (all other mixes).
    """
    evidence = _NLL_EXPONENT * np.nansum(merits[:, 0], axis=0)
    degrees_of_freedom = len(merits) - 1
    for metric_merits in merits.swapaxes(0, 1)[1:]:
        z_scores = _errors_behind(metric_merits)
        evidence -= (degrees_of_freedom + 1) / 2 * np.log1p(z_scores**2 / degrees_of_freedom)
    evidence[mean] += np.log(len(mixes) - 1)
    shares = np.exp(evidence - evidence.max()) @ mixes
    shares[shares < _LEAST_SHARE * shares.sum()] = 0
    return shares / shares.sum()


def _errors_behind(merits: Array) -> Array:
    """By how many standard errors each mix trails the best, over the folds in which the metric is defined."""
    merits = merits[np.isfinite(merits).all(axis=1)]
    if len(merits) < 2:
        return np.zeros(merits.shape[1])
    behind = merits[:, [merits.mean(axis=0).argmax()]] - merits
    return np.nan_to_num(behind.mean(axis=0) * np.sqrt(len(merits)) / behind.std(axis=0, ddof=1), posinf=1e3)
