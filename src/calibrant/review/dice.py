"""The expected Dice of each structure and of each case, with lower bounds."""

from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number
from calibrant.core.saving import Json
from calibrant.review.conformal import Bounds, Correction
from calibrant.review.table import Predicted, Truth

_RIDGE = 2.0
_FEATURES = 2
# Even a structure that looks perfect can be this far off.
_LEAST_VARIANCE = 0.02


@dataclass(frozen=True, eq=False)
class DiceModel:
    """Of one structure. Where none of it is drawn, its Dice is 1 if it is absent and 0 if it was missed.

    Attributes:
        absence: The share of the fitting cases that lack it.
    """

    when_drawn: Correction
    when_empty: Correction
    absence: float
    shortfalls: Bounds

    @classmethod
    def fit(cls, predicted: Predicted, truth: Truth, sizes: Array, units: Array) -> tuple[DiceModel, Array]:
        """Also gives each case's expected Dice by a fit without it."""
        features, is_drawn, dice = _features(predicted, sizes), predicted.drawn > 0, np.nan_to_num(truth.dice, nan=1)
        absence = float(np.mean(truth.true == 0)) if len(units) else 0.0
        expected, corrections = np.where(is_drawn, predicted.soft_dice, absence), []
        for some in (is_drawn, ~is_drawn):
            correction, held_out = Correction.fit(features[some], (dice - expected)[some], units[some], _RIDGE)
            expected[some] = (expected[some] + held_out).clip(0, 1)
            corrections.append(correction)
        shortfalls = fit_shortfalls(expected, truth.dice, is_drawn, units)
        return cls(corrections[0], corrections[1], absence, shortfalls), expected

    def expected(self, predicted: Predicted, sizes: Array) -> Array:
        features = _features(predicted, sizes)
        # Confidence beyond any that the fit has seen earns nothing.
        drawn = np.minimum(predicted.soft_dice, self.when_drawn.highest[0]) + self.when_drawn(features)
        empty = self.absence + self.when_empty(features)
        return np.where(predicted.drawn > 0, drawn, empty).clip(0, 1)

    @classmethod
    def restore(cls, saved: Json) -> DiceModel:
        when_drawn, when_empty = (Correction.restore(saved[key], _FEATURES) for key in ("when_drawn", "when_empty"))
        check_number("absence", saved["absence"], 0, 1)
        return cls(when_drawn, when_empty, float(saved["absence"]), Bounds.restore(saved["shortfalls"]))


def fit_shortfalls(expected: Array, dice: Array, is_drawn: Array, units: Array) -> Bounds:
    counts = is_drawn & ~np.isnan(dice)
    return Bounds.of(((expected - dice) / _spread(expected))[counts], units[counts])


def lower_bounds(expected: Array, is_drawn: Array, shortfalls: Bounds, level: float) -> Array:
    """Nothing is promised of an empty segmentation."""
    return np.where(is_drawn, (expected - _spread(expected) * shortfalls.at(level)).clip(0, expected), 0)


class CaseDice:
    """A case's Dice is the mean over the structures that are present or drawn, but for the background.

    Its sums are over all classes, so that leaving out any one of them costs little.
    """

    def __init__(self, expected: Array, is_drawn: Array) -> None:
        self._terms = np.stack([expected * is_drawn, is_drawn, (1 - expected) * ~is_drawn])
        self._sums = self._terms.sum(axis=-1)

    def expected(self, background: int | None) -> tuple[Array, Array]:
        """With whether any structure is drawn."""
        dice, drawn, missed = self._sums if background is None else self._sums - self._terms[..., background]
        is_drawn = drawn > 0
        # With nothing drawn, it is the least that the chance of missing nothing can be.
        return np.where(is_drawn, dice / np.maximum(drawn + missed, 1), 1 - missed).clip(0, 1), is_drawn


def true_case_dice(dice: Array) -> Array:
    """From (cases, classes), the mean without each class in turn and then with all. NaN where nothing is left."""
    terms = np.stack([np.nan_to_num(dice), ~np.isnan(dice)])
    sums, counts = terms.sum(axis=-1, keepdims=True) - np.pad(terms, [(0, 0), (0, 0), (0, 1)])
    return sums / np.where(counts > 0, counts, np.nan)


def _features(predicted: Predicted, sizes: Array) -> Array:
    return np.column_stack([predicted.soft_dice, np.log1p(predicted.mass * sizes)])


def _spread(expected: Array) -> Array:
    """The lower a Dice, the less sure it is."""
    return np.sqrt(1 - expected + _LEAST_VARIANCE)
