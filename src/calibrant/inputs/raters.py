"""Targets that are not one label for each voxel: those of several raters, and shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, to_numpy

# Marks what a rater has not labelled, whatever `ignore_index` is.
UNRATED = -100
# How far the shares of a voxel's classes may be from a sum of 1, as rounded ones are.
SHARES_SLACK = 0.03


@dataclass(frozen=True, eq=False)
class Raters:
    """In place of targets: those of each rater, or None for one who has labelled none of these.

    Each voxel counts once in all, in equal shares for the raters who have labelled it.

    >>> from calibrant import negative_log_likelihood
    >>> round(negative_log_likelihood([[0.5, 0.25, 0.25]], Raters([[0], [1]])), 3)  # (log 2 + log 4) / 2
    1.04
    """

    targets: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.targets, list | tuple) or all(one is None for one in self.targets):
            raise ValueError("Raters takes a list that has each rater's targets.")


@dataclass(frozen=True, eq=False)
class Shares:
    """In place of targets: soft ones, in the shape of the predictions. NaN marks what has no label.

    For one class of several they sum to 1 over the classes. For yes/no labels, each is the share of yes.
    """

    values: Any


def each_target(function: Callable[[Any], Any], targets: Any) -> Any:
    """Apply `function` to plain targets, to each rater's, or to shares."""
    if isinstance(targets, Raters):
        return Raters([None if one is None else function(one) for one in targets.targets])
    return Shares(function(targets.values)) if isinstance(targets, Shares) else function(targets)


def first_target(targets: Any) -> Any:
    """Plain targets with the shape and the names that all have."""
    if isinstance(targets, Raters):
        return next(one for one in targets.targets if one is not None)
    return targets.values if isinstance(targets, Shares) else targets


def side_by_side(raters: Raters) -> Array:
    """From each rater's (B, channels, *spatial) array, one that has all their channels."""
    given = [None if one is None else to_numpy(one) for one in raters.targets]
    arrays = [one for one in given if one is not None]
    dtype = np.result_type(np.int8, *arrays)
    return np.concat(
        [np.full(arrays[0].shape, UNRATED, dtype) if one is None else one for one in given], axis=1, dtype=dtype
    )
