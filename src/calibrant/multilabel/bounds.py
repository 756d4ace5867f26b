"""Bounds on each label's input, learnt from the fitting data, so that no model extrapolates without limit."""

from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array, beside, is_tensor, namespace
from calibrant.backend.shortcuts import replace_where
from calibrant.backend.tails import LOG_ZERO
from calibrant.core.saving import Json, read_numbers
from calibrant.labels.histograms import MASK_DISTANCE, Ranges
from calibrant.multilabel.scale import Scale

# The bounds lie this fraction of the observed range outside it, so ordinary new inputs are not compressed.
_MARGIN = 0.25
# Stands for no bound. Its multiples still fit in float32.
_MAX_BOUND = 1e30


def compress_excess(excess: Array) -> Array:
    """Return `log(1 + log(1 + excess))`: strictly increasing, with slope 1 at 0, and below 7 for every float64."""
    xp = namespace(excess)
    return xp.log1p(xp.log1p(excess.clip(0, None)))


@dataclass(frozen=True, eq=False)
class LabelBounds:
    """The interval of `x` in which each label's model applies as fitted. `low` and `high` have shape (L, 1)."""

    low: Array
    high: Array

    BUFFERS = ("low", "high")

    @classmethod
    def from_ranges(cls, ranges: Ranges, scale: Scale, is_bounded: Array) -> LabelBounds:
        """Cover `ranges` and `x = 0`, so that compression never changes the sign of `x`."""
        extremes = scale(np.nan_to_num(np.stack([ranges.low, ranges.high], axis=1), posinf=0.5, neginf=0.5))
        low = np.minimum(extremes[:, :1], 0)
        high = np.maximum(extremes[:, 1:], 0)
        margin = _MARGIN * np.maximum(high - low, 1)
        margin[~is_bounded] = _MAX_BOUND
        return cls(np.maximum(low - margin, -_MAX_BOUND), np.minimum(high + margin, _MAX_BOUND))

    def is_exceeded(self, x: Array) -> bool:
        """Return whether (L, n) `x` may have a value outside the bounds. A graph cannot branch, so a tensor may."""
        if is_tensor(x):
            return True
        is_below = x.min(axis=1, initial=0) < self.low[:, 0]
        is_above = x.max(axis=1, initial=0) > self.high[:, 0]
        return bool(is_below.any() or is_above.any())

    def compress(self, x: Array) -> Array:
        """Compress values outside the bounds, preserving their order. Overwrites a NumPy `x` in place."""
        low = beside(self.low, x)
        high = beside(self.high, x)
        radius = (high - low) / 2
        x = replace_where(x > high, _compress_above, x, high, radius)
        return replace_where(x < low, _compress_below, x, low, radius)

    def compute_mask_offset(self, x: Array) -> Array:
        """Return the negative offset that restores probability 0 for mask logits such as -1e4; 0 for other logits."""
        low = beside(self.low, x)
        high = beside(self.high, x)
        threshold = (low - MASK_DISTANCE * (high - low)).clip(None, LOG_ZERO)
        return (x - threshold).clip(None, 0)

    def to_dict(self) -> Json:
        return {"low": self.low[:, 0], "high": self.high[:, 0]}

    @classmethod
    def from_dict(cls, saved: Json, label_count: int) -> LabelBounds:
        low = read_numbers(saved, "low", (label_count,))
        high = read_numbers(saved, "high", (label_count,))
        if (low >= 0).any() or (high <= 0).any():
            raise ValueError("input_bounds must have low < 0 < high for each label")
        return cls(low[:, None], high[:, None])


def _compress_above(x: Array, bound: Array, radius: Array) -> Array:
    return bound + radius * compress_excess((x - bound) / radius)


def _compress_below(x: Array, bound: Array, radius: Array) -> Array:
    return bound - radius * compress_excess((bound - x) / radius)
