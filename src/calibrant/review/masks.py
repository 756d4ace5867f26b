"""Sensitive masks: the threshold at which a structure's mask holds enough of it in enough cases."""

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace
from calibrant.core.errors import check_number
from calibrant.review.conformal import Bounds

# Saved files hold thresholds for these, so they are part of the format, like the bins. Others are rounded up.
SENSITIVITIES = np.array([*range(100, 500, 100), *range(500, 850, 50), *range(850, 1000, 10), 995, 999, 1000]) / 1000
# A bin is a float32 without its last bits: 32 steps for each halving, down to 2 ** -32.
BINS = 1025
_DROPPED_BITS = 18
_FIRST = (int(np.float32(1).view(np.int32)) >> _DROPPED_BITS) - (BINS - 1)
_ROUNDING = 1e-9


def sensitivity_index(sensitivity: float) -> int:
    check_number("sensitivity", sensitivity, SENSITIVITIES[0].item(), 1)
    return int(SENSITIVITIES.searchsorted(sensitivity - _ROUNDING))


def probability_bins(probs: Array) -> Array:
    bits = cast(probs, "float32").view(namespace(probs).int32)
    return ((bits >> _DROPPED_BITS) - _FIRST).clip(0, BINS - 1)


def lowest_probabilities(bins: Array) -> Array:
    """Where each bin starts, in float32."""
    starts = ((bins.astype(np.int32) + _FIRST) << _DROPPED_BITS).view(np.float32)
    return np.where(bins > 0, starts, np.float32(0))


def highest_bins(histograms: Array) -> Array:
    """For each of the `SENSITIVITIES`, the highest bin from which on that share of a (..., BINS) histogram lies."""
    from_bin = np.cumsum(histograms[..., ::-1], axis=-1).reshape(-1, BINS)
    result = np.zeros((len(from_bin), len(SENSITIVITIES)), np.int16)
    for row in np.flatnonzero(from_bin[:, -1]).tolist():
        result[row] = BINS - 1 - from_bin[row].searchsorted(SENSITIVITIES * from_bin[row, -1] - _ROUNDING)
    return result.reshape(*histograms.shape[:-1], -1)


def fit_masks(bins: Array, units: Array) -> Bounds:
    """From the (cases, sensitivities) highest bins of the cases that have the structure. A low one scores high."""
    return Bounds.of(-bins.T.astype(np.int64), units)
