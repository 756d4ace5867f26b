"""How a threshold was chosen, and where calibrated probabilities alone would put it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import sigmoid
from calibrant.core.errors import check_choice, check_number
from calibrant.core.saving import Json, read_numbers
from calibrant.metrics.intervals import Interval
from calibrant.metrics.rules import OPERATING_POINTS, Rule

# No probability reaches this threshold.
NEVER = float(np.nextafter(1, 2))
# The kind of rule of a threshold that the user has set.
OWN = "own"
_STEP, _STEPS = 0.25, 80
_LOGITS = _STEP * np.arange(-_STEPS, _STEPS + 1)
_PROBS = sigmoid(_LOGITS.copy())
_SAVED_DECIMALS = 2
# Each round is a Newton step on a convex function, so a few are exact.
_ROUNDS, _SETTLED = 12, 1e-4


class Histogram(NamedTuple):
    """How many rows have each calibrated logit, on a fixed grid from its place `first` on."""

    first: int
    counts: Array

    @classmethod
    def trimmed(cls, counts: Array) -> Histogram:
        counts = counts.round(_SAVED_DECIMALS)
        filled = np.flatnonzero(counts)
        return cls(int(filled[0]), counts[filled[0] : filled[-1] + 1]) if len(filled) else cls(_STEPS, np.ones(1))

    def whole(self) -> Array:
        counts = np.zeros(len(_LOGITS))
        counts[self.first : self.first + len(self.counts)] = self.counts
        return counts

    def at_prevalence(self, before: float, after: float, shift: float) -> Histogram:
        weight = self.whole() * (_PROBS * after / before + (1 - _PROBS) * (1 - after) / (1 - before))
        return Histogram.trimmed(counts_on_grid(_LOGITS[None] + shift, weight[None])[0])


@dataclass(frozen=True, eq=False)
class Tuning:
    """`reached` is an operating point's. A rule whose best cut depends on the prevalence has a histogram."""

    rule: Rule
    reached: Interval | None = None
    histogram: Histogram | None = None

    def saved(self) -> Json:
        return {
            "rule": [self.rule.kind, self.rule.value],
            "reached": self.reached and list(vars(self.reached).values()),
            "histogram": self.histogram and self.histogram._asdict(),
        }

    @classmethod
    def restore(cls, saved: Json) -> Tuning:
        rule, histogram = Rule(*saved["rule"]), saved["histogram"]
        check_choice("rule", rule.kind, ("f", "youden", "costs", OWN, *OPERATING_POINTS))
        check_number("rule", rule.value, strict=True)
        if histogram is not None:
            histogram = Histogram(histogram["first"], read_numbers(histogram, "counts", (None,), 0))
            check_number("first", histogram.first, 0, len(_LOGITS) - len(histogram.counts), whole=True)
        return cls(rule, saved["reached"] and Interval(*read_numbers(saved, "reached", (3,)).tolist()), histogram)


def counts_on_grid(logits: Array, weight: Array) -> Array:
    """For (L, n) cells. Each is shared between its two nearest places, which keeps the mean."""
    size = len(_LOGITS)
    place = np.clip(logits / _STEP + _STEPS, 0, size - 1.001)
    below = place.astype(np.intp)
    upper = (weight * (place - below)).ravel()
    index = (below + size * np.arange(len(logits))[:, None]).ravel()
    counts = np.bincount(index, weight.ravel() - upper, size * len(logits))
    return (counts + np.bincount(index + 1, upper, size * len(logits))).reshape(-1, size)


def expected_f_threshold(counts: Array, beta: Array) -> Array:
    return best_f_threshold(_PROBS, counts, beta)


def best_f_threshold(probs: Array, counts: Array, beta: Array) -> Array:
    """For calibrated probabilities, the best threshold is the best F-score over 1 + beta² (Lipton et al., 2014)."""
    hits = counts * probs
    threshold, scaled_positives = np.zeros(len(counts)), beta**2 * hits.sum(axis=1)
    for _ in range(_ROUNDS):
        is_flagged = threshold[:, None] <= probs
        before, threshold = threshold, np.vecdot(hits, is_flagged) / (scaled_positives + np.vecdot(counts, is_flagged))
        if np.allclose(before, threshold, rtol=_SETTLED, atol=0):
            break
    return threshold


def expected_logit(rule: Rule, histogram: Histogram) -> float:
    """That of the threshold which the probabilities expect to be best. Infinite if none is precise enough."""
    if rule.kind == "f":
        threshold = expected_f_threshold(histogram.whole()[None], np.array(rule.value))[0]
        return float(np.log(threshold / (1 - threshold)))
    places = histogram.first + np.arange(len(histogram.counts))[::-1]
    counts = histogram.counts[::-1]
    precision = np.cumsum(counts * _PROBS[places]) / np.cumsum(counts)
    return float(np.interp(-rule.value, -precision, _LOGITS[places], left=np.inf))
