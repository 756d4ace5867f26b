"""The targets of a blend, and the folds that their rows are dealt to."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.softmax import normalised_exp, shifted
from calibrant.backend.tails import sigmoid
from calibrant.engine.folds import FOLDS
from calibrant.labels.table import MISSING, LabelTable

# The default `ignore_index`.
NO_TARGET = -100


@dataclass(frozen=True, eq=False)
class Truth:
    """`table` has a row of targets for each label or, with `one_of_k`, for each class against the rest."""

    table: LabelTable
    one_of_k: bool

    @property
    def targets(self) -> Array:
        return self.table.targets

    @functools.cached_property
    def folds(self) -> Array:
        return self.table.folds()

    @functools.cached_property
    def fitted_rows(self) -> Array:
        """(folds + 1, n): the rows that each fold's fit sees, and then all of them."""
        return self.folds != np.arange(FOLDS + 1)[:, None]

    @property
    def base_rates(self) -> Array:
        """Smoothed, so that none is 0 or 1."""
        return ((self.targets == 1).sum(axis=1) + 1) / ((self.targets >= 0).sum(axis=1) + 2)

    @functools.cached_property
    def scored(self) -> Array:
        """The labels that have both classes."""
        return with_both_classes(self.targets)

    @functools.cached_property
    def rarer_counts(self) -> Array:
        """Each label's positives, or its negatives if those are fewer."""
        return np.minimum((self.targets == 1).sum(axis=1), (self.targets == 0).sum(axis=1))

    @property
    def counts(self) -> Array:
        """How many observations each row has: its known labels, or its one class."""
        return (self.targets[: 1 if self.one_of_k else None] >= 0).sum(axis=0)

    def as_given(self) -> Array:
        """As a fit takes them: (n,) classes or (n, L) labels, with `NO_TARGET` where one is missing."""
        if self.one_of_k:
            return np.where(self.targets[0] == MISSING, NO_TARGET, self.targets.argmax(axis=0))
        return np.where(self.targets == MISSING, NO_TARGET, self.targets.astype(np.int64)).T

    def without(self, fold: int) -> Truth:
        """That fold's targets are missing, unless no others would be left."""
        targets = np.where(self.fitted_rows[fold], self.targets, np.int8(MISSING))
        return self if targets.max() < 0 else replace(self, table=replace(self.table, targets=targets))

    def resample(self, probs: Array, rng: np.random.Generator) -> Truth:
        """Return a copy whose known targets are drawn from (L, n) `probs`."""
        if self.one_of_k:
            classes = (probs.cumsum(axis=0)[:-1] < rng.random(probs.shape[1])).sum(axis=0)
            is_positive = classes == np.arange(len(probs))[:, None]
        else:
            is_positive = rng.random(probs.shape) < probs
        targets = np.where(self.targets == MISSING, self.targets, is_positive)
        return replace(self, table=replace(self.table, targets=targets))

    def own_fold(self, by_fold: Array) -> Array:
        """From (folds, ..., n) scores, each row's from the fit that did not see it."""
        return np.take_along_axis(by_fold, self.folds.reshape((1,) * (by_fold.ndim - 1) + (-1,)), axis=0)[0]

    def with_scores(self, scores: Array) -> LabelTable:
        return replace(self.table, scores=scores)

    def rows(self, chosen: Array) -> Truth:
        return replace(self, table=self.table.part(columns=chosen))

    def probabilities(self, logits: Array) -> Array:
        logits = logits.astype(np.float64)
        return normalised_exp(shifted(logits)) if self.one_of_k else sigmoid(logits)


class HeldOut(NamedTuple):
    """(L, n) logits or probabilities, from weights that have not seen the row.

    Attributes:
        ordered: Under one calibration for all folds. That keeps the AUC, which one for each fold would lower.
        fair: Under a calibration that has not seen the row either, for every other metric.
    """

    ordered: Array
    fair: Array

    def probabilities(self, truth: Truth) -> HeldOut:
        ordered = truth.probabilities(self.ordered)
        return HeldOut(ordered, ordered if self.fair is self.ordered else truth.probabilities(self.fair))


def with_both_classes(targets: Array) -> Array:
    return np.flatnonzero((targets == 0).any(axis=1) & (targets == 1).any(axis=1))
