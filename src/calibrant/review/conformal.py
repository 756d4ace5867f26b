"""Correct an estimate by a small regression, and bound its error by the errors on held-out cases."""

import math
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number
from calibrant.core.saving import Json, read_numbers

HIGHEST_LEVEL = 0.995
_ROUNDING = 1e-9
_RIDGE_OF_CONSTANT = 0.5
# A feature that hardly varies must not be blown up to look like one that does.
_LEAST_SPREAD = 1e-3


def check_level(level: float) -> None:
    check_number("level", level, 0.5, HIGHEST_LEVEL)


def cases_needed(level: float) -> int:
    return math.ceil(level / (1 - level) - _ROUNDING)


@dataclass(frozen=True, eq=False)
class Bounds:
    """Held-out scores in rising order on the last axis: one for each group of cases, or fewer that stand for them."""

    scores: Array

    @classmethod
    def of(cls, scores: Array, units: Array) -> Bounds:
        """`scores` has the cases on its last axis. The cases of one unit share its weight."""
        _, inverse, sizes = np.unique(units, return_inverse=True, return_counts=True)
        kept = min(len(sizes), cases_needed(HIGHEST_LEVEL))
        ranks = np.ceil(np.arange(1, kept + 1) * (len(sizes) + 1) / (kept + 1) - _ROUNDING)

        def at_ranks(own: Array) -> Array:
            order = np.argsort(own)
            return own[order][np.cumsum(1 / sizes[inverse][order]).searchsorted(ranks * (1 - _ROUNDING))]

        return cls(np.apply_along_axis(at_ranks, -1, scores))

    @property
    def count(self) -> int:
        return int(self.scores.shape[-1])

    def at(self, level: float) -> Array:
        """NaN where there are too few cases."""
        if self.count < cases_needed(level):
            return np.full(self.scores.shape[:-1], np.nan)
        return self.scores[..., self.get_rank(level) - 1]

    def get_rank(self, level: float) -> int:
        """Return the rank, counted from 1, of the score that is the bound at `level`."""
        return math.ceil(level * (self.count + 1) - _ROUNDING)

    @classmethod
    def restore(cls, saved: Json, shape: tuple[int, ...] = (), least: float = -math.inf) -> Bounds:
        if np.shape(saved["scores"]) != (*shape, 0):
            read_numbers(saved, "scores", (*shape, None), least)
        if (np.diff(saved["scores"]) < 0).any():
            raise ValueError("scores is not in rising order")
        return cls(np.array(saved["scores"]))


@dataclass(frozen=True, eq=False)
class Correction:
    """A ridge regression for what a first estimate misses. Features are held to the range that it was fitted on."""

    lowest: Array
    highest: Array
    coefficients: Array  # the constant first

    @classmethod
    def fit(
        cls, features: Array, misses: Array, units: Array, ridge: float, weight: Array = 1.0
    ) -> tuple[Correction, Array]:
        """Also gives each case's correction by a fit without its unit. `ridge` counts in units."""
        count, width = features.shape
        if not count:
            return cls(np.zeros(width), np.zeros(width), np.zeros(width + 1)), misses
        _, inverse, sizes = np.unique(units, return_inverse=True, return_counts=True)
        weight = weight / sizes[inverse]
        weight = weight * len(sizes) / weight.sum()
        centre = np.average(features, axis=0, weights=weight)
        spread = np.sqrt(np.average((features - centre) ** 2, axis=0, weights=weight)) + _LEAST_SPREAD
        design = np.column_stack([np.ones(count), (features - centre) / spread])
        products, moments = np.zeros((len(sizes), width + 1, width + 1)), np.zeros((len(sizes), width + 1, 1))
        np.add.at(products, inverse, weight[:, None, None] * design[:, :, None] * design[:, None])
        np.add.at(moments, inverse, (weight * misses)[:, None, None] * design[:, :, None])
        all_products = products.sum(axis=0) + np.diag([_RIDGE_OF_CONSTANT, *[ridge] * width])
        constant, *slopes = np.linalg.solve(all_products, moments.sum(axis=0))[:, 0]
        coefficients = np.array([constant - (slopes / spread) @ centre, *(slopes / spread)])
        of_others = np.linalg.solve(all_products - products, moments.sum(axis=0) - moments)[..., 0]
        return cls(features.min(axis=0), features.max(axis=0), coefficients), np.vecdot(design, of_others[inverse])

    def __call__(self, features: Array) -> Array:
        return self.coefficients[0] + features.clip(self.lowest, self.highest) @ self.coefficients[1:]

    @classmethod
    def restore(cls, saved: Json, width: int) -> Correction:
        lowest, highest = (read_numbers(saved, key, (width,)) for key in ("lowest", "highest"))
        return cls(lowest, highest, read_numbers(saved, "coefficients", (width + 1,)))
