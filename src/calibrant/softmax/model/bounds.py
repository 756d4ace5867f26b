"""Input bounds, which keep a linear model from extrapolating beyond the logits that it was fitted on.

A margin is the distance of a logit below the largest logit of its row, which is the row's peak.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, beside, is_tensor, namespace
from calibrant.backend.tails import LOG_ZERO
from calibrant.core.saving import Json, read_numbers
from calibrant.inputs.checks import FLOAT32_MAX

# At this temperature-scaled margin, a probability underflows float64. It marks a class as masked for the models that
# give every other class a minimum probability.
MASKED_MARGIN = -LOG_ZERO
# Temperature-scaled margins for models that were saved without bounds.
_DEFAULT_MAX_MARGIN = 200.0
_DEFAULT_FILL_MARGIN = 4.0


class BoundedLogits(NamedTuple):
    """Logits inside the bounds, and what was removed to bring them there.

    Attributes:
        logits: Shape `(classes, n)`.
        excess: Negative for an out-of-range class and 0 otherwise. None if no class is out of range.
    """

    logits: Array
    excess: Array | None


@dataclass(frozen=True, eq=False)
class InputBounds:
    """The range of logits in which a linear model is evaluated.

    Attributes:
        max_margin: A class with a larger margin is out of range.
        fill_margins: Shape `(classes,)`. The margin that is imputed for an out-of-range class. Clipping it to
            `max_margin` instead would give the other classes the most extreme features that the model has seen.
        min_peak: With `max_peak`, the range to which each row is translated.
    """

    max_margin: float
    fill_margins: Array
    min_peak: float = -FLOAT32_MAX
    max_peak: float = FLOAT32_MAX
    BUFFERS = ("max_margin", "fill_margins", "min_peak", "max_peak")

    def apply(self, logits: Array, *, preserve_order: bool = False) -> BoundedLogits:
        """Bound float32 `logits` of shape `(classes, n)`. The result may be `logits` itself."""
        xp = namespace(logits)
        peaks = xp.max(logits, axis=0)
        if not is_tensor(logits) and self._contains(logits, peaks):
            return BoundedLogits(logits, None)
        shifted = logits - peaks
        is_in_range = shifted >= -self.max_margin
        fill = -beside(self.fill_margins, logits, np.float32)[:, None]
        if preserve_order:
            lowest_in_range = xp.min(xp.where(is_in_range, shifted, 0.0), axis=0)
            fill = xp.minimum(lowest_in_range, xp.max(fill, axis=0))
        bounded = xp.where(is_in_range, shifted, fill)
        return BoundedLogits(bounded + peaks.clip(self.min_peak, self.max_peak), shifted - bounded)

    def to_dict(self) -> Json:
        return {
            "max_margin": self.max_margin,
            "fill_margins": self.fill_margins,
            "min_peak": self.min_peak,
            "max_peak": self.max_peak,
        }

    @classmethod
    def from_dict(cls, saved: Json, class_count: int) -> InputBounds:
        max_margin = float(read_numbers(saved, "max_margin", (), 1 / FLOAT32_MAX))
        fill_margins = read_numbers(saved, "fill_margins", (class_count,), 0).astype(np.float32)
        if fill_margins.max() > np.float32(max_margin):
            raise ValueError(f"fill_margins must be at most max_margin, {max_margin:g}")
        min_peak = float(read_numbers(saved, "min_peak", ()))
        max_peak = float(read_numbers(saved, "max_peak", (), min_peak))
        return cls(max_margin, fill_margins, min_peak, max_peak)

    @classmethod
    def from_slope(cls, slope: float, class_count: int) -> InputBounds:
        """Return bounds that only extreme logits exceed, for a model that scales logits by about `slope`."""
        scale = 1 / max(slope, 1 / math.sqrt(FLOAT32_MAX))
        max_margin = _DEFAULT_MAX_MARGIN * max(scale, 1)
        return cls(max_margin, get_fill_margins(np.full(class_count, _DEFAULT_FILL_MARGIN * scale), max_margin))

    def _contains(self, logits: Array, peaks: Array) -> bool:
        if peaks.min(initial=math.inf) < self.min_peak or peaks.max(initial=-math.inf) > self.max_peak:
            return False
        return bool((peaks - logits.min(axis=0) <= self.max_margin).all())


def get_fill_margins(typical_margins: Array, max_margin: float) -> Array:
    """Return `typical_margins` in float32, or `max_margin` for two classes, where clipping keeps the ranking."""
    if len(typical_margins) == 2:
        return np.full(2, max_margin, np.float32)
    return np.minimum(typical_margins, max_margin).astype(np.float32)
