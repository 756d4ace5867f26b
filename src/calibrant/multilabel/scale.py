"""How each label's scores become the `x` that its map works on: a floored logit, or a standardised score."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array, beside
from calibrant.backend.shortcuts import lower_bound, replace_where, upper_bound
from calibrant.backend.tails import LOG_ZERO, floored, knee_for, logit
from calibrant.core.saving import Json, read_numbers
from calibrant.labels.histograms import Ranges

INPUT_TYPES = ("probs", "logits", "scores")


@dataclass(frozen=True, eq=False)
class Scale:
    """For "probs", `first` and `second` are the knees of the floors at 0 and at 1; else a centre and a spread."""

    input_type: str
    first: Array
    second: Array

    BUFFERS = ("first", "second")

    @classmethod
    def fit(cls, input_type: str, ranges: Ranges) -> Scale:
        if input_type == "scores":
            return cls(input_type, *ranges.bulk(of_logits=False))
        if input_type == "logits":
            return cls(input_type, np.zeros_like(ranges.low), np.ones_like(ranges.low))
        inner = logit(np.clip([ranges.inner_low, ranges.inner_high], 0, 1))
        return cls(input_type, knee_for(inner[0], ranges.low <= 0), knee_for(-inner[1], ranges.high >= 1))

    def __call__(self, scores: Array, labels: slice = slice(None)) -> Array:
        """A new array for float64 scores of shape (labels, n)."""
        if self.input_type == "logits":
            return scores + 0
        first, second = (beside(values[labels, None], scores) for values in (self.first, self.second))
        if self.input_type == "scores":
            return (scores - first) / second
        x = logit(scores)
        if lower_bound(x) < upper_bound(first):
            x = replace_where(x < first, floored, x, first)
        if -upper_bound(x) < upper_bound(second):
            x = replace_where(x > -second, lambda high, knee: -floored(-high, knee), x, second)
        return x

    def compute_spread(self, ranges: Ranges) -> Array:
        """Return a robust standard deviation of each label's `x`."""
        if self.input_type == "scores":
            return np.ones(len(ranges.low))
        return ranges.bulk(of_logits=self.input_type == "probs")[1]

    def of_label(self, label: int) -> Callable[[Array], Array]:
        return lambda scores: self(scores[None], slice(label, label + 1))[0]

    def saved(self) -> Json:
        if self.input_type == "probs":
            return {"floor_at_0": self.first, "floor_at_1": self.second}
        return {"centre": self.first, "spread": self.second}

    @classmethod
    def restore(cls, saved: Json, input_type: str, count: int) -> Scale:
        if input_type == "probs":
            at_0, at_1 = (read_numbers(saved, key, (count,), LOG_ZERO + 1) for key in ("floor_at_0", "floor_at_1"))
            return cls(input_type, at_0, at_1)
        return cls(input_type, read_numbers(saved, "centre", (count,)), read_numbers(saved, "spread", (count,), 1e-300))
