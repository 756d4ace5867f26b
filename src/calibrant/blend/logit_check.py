"""Decide whether signed scores can be read as logits. Cosine similarities and SVM margins are signed too."""

import math

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import logit

# Similarities lie in [-1, 1], and logits rarely do.
_MAX_SIMILARITY_RANGE = 2.0
# Probabilities that expect a lower error rate than this are confident enough for logits.
_MAX_CONFIDENT_ERROR_RATE = 0.05
_MIN_Z_SCORE = 3.0
# A decision is borderline if its margin is below this fraction of the median margin.
_BORDERLINE_MARGIN = 0.25
_MIN_BORDERLINE_FRACTION = 0.04


def has_logit_range(probs: Array, *, one_of_k: bool) -> bool:
    """Return whether the scores behind (L, n) `probs`, their softmax or sigmoid, vary more than similarities can."""
    score_range = np.ptp(np.log(probs), axis=0).max() if one_of_k else np.ptp(logit(probs))
    return bool(score_range > _MAX_SIMILARITY_RANGE)


def is_logit_scale_refuted(probs: Array, targets: Array, *, one_of_k: bool) -> bool:
    """Return whether (L, n) `probs`, a softmax or sigmoid of scores, expect far more errors than `targets` show."""
    expected_count = compute_expected_errors(probs, targets, one_of_k=one_of_k)
    excess_count = expected_count - count_wrong_decisions(probs, targets, one_of_k=one_of_k)
    if excess_count <= _MIN_Z_SCORE * math.sqrt(expected_count):
        return False
    margins = _compute_margins(probs, targets, one_of_k=one_of_k)
    if expected_count <= _MAX_CONFIDENT_ERROR_RATE * len(margins):
        return False
    # Separable classes leave a gap at the decision boundary. Logits whose wrong rows were filtered out do not.
    borderline_fraction = np.mean(margins < _BORDERLINE_MARGIN * np.median(margins))
    return bool(borderline_fraction < _MIN_BORDERLINE_FRACTION)


def count_wrong_decisions(probs: Array, targets: Array, *, one_of_k: bool) -> int:
    if one_of_k:
        return int(np.count_nonzero((probs == probs.max(axis=0)) & (targets == 0)))
    return int(np.count_nonzero(targets == (probs <= 0.5)))


def compute_expected_errors(probs: Array, targets: Array, *, one_of_k: bool) -> float:
    """Return the expected number of wrong decisions at the known `targets`, if `probs` is calibrated."""
    if one_of_k:
        return float((1 - probs.max(axis=0)).sum(where=targets[0] >= 0))
    return float(np.minimum(probs, 1 - probs).sum(where=targets >= 0))


def _compute_margins(probs: Array, targets: Array, *, one_of_k: bool) -> Array:
    """Return the log odds of each decision against its runner-up, at the known `targets`."""
    if one_of_k:
        second, first = np.sort(probs[:, targets[0] >= 0], axis=0)[-2:]
        return np.log(first / second)
    return abs(logit(probs[targets >= 0]))
