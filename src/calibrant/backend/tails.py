"""Between probabilities and their logarithms, with exact zeros and ones kept finite and no new ties."""

import math

import numpy as np

from calibrant.backend.arrays import Array, is_tensor, namespace
from calibrant.backend.shortcuts import log_of, lower_bound, upper_bound

# Below the logarithm of the smallest float64.
LOG_ZERO = -750.0
# An exact zero stands for a quarter of the smallest value that the data can show.
_DROP = math.log(4)
_HIGHEST_KNEE = math.log(0.25)
_UNSEEN_MARGIN = 9.0


def knee_for(smallest: Array, saw_zero: Array) -> Array:
    """Where the floor sets in, from the smallest finite log-probability or logit in the data."""
    knee = np.minimum(smallest, _HIGHEST_KNEE) - np.where(saw_zero, 0, _UNSEEN_MARGIN)
    return np.maximum(knee, LOG_ZERO + 2 * _DROP)


def floored(logs: Array, knee: Array) -> Array:
    """Squeeze all that lies below `knee`, minus infinity included, into a short stretch under it."""
    below = logs.clip(LOG_ZERO, None) - knee
    below *= _DROP / (knee - LOG_ZERO)
    below += knee
    return namespace(logs).maximum(logs, below)


def within_unit_range(probs: Array) -> Array:
    """Probabilities that rounding took outside [0, 1], brought back. It may be `probs` itself."""
    return probs.clip(0, 1) if lower_bound(probs) < 0 or upper_bound(probs) > 1 else probs


def logit(probs: Array) -> Array:
    """Infinite at 0 and at 1, which a probability may have overshot by rounding."""
    probs = within_unit_range(probs)
    rest = 1 - probs
    if is_tensor(probs):
        return log_of(probs) - log_of(rest)
    return np.log(np.divide(probs, rest, out=rest), out=rest)


def sigmoid(logits: Array) -> Array:
    """It uses up the logits."""
    if is_tensor(logits):
        return logits.sigmoid()
    np.exp(np.negative(logits, out=logits), out=logits)
    logits += 1
    return np.reciprocal(logits, out=logits)


def softplus(values: Array) -> Array:
    xp, size = namespace(values), abs(values)
    return xp.log1p(xp.exp(-size)) + (values + size) / 2
