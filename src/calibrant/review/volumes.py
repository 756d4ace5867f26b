"""A structure's volume with its interval.

Both are worked out on square roots. Errors grow with size, so on that scale one width suits large and small structures,
and unlike a logarithm it has room for those that are absent.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.saving import Json, read_numbers
from calibrant.review.conformal import Bounds, Correction, cases_needed
from calibrant.review.table import Predicted, Truth

VERSION_3_KEYS = ("errors_where_empty", "max_root")
_RIDGE = 10.0
_FEATURES = 3
_LEAST_VARIANCE = 1e-3


class Volumes(NamedTuple):
    """In each case's own voxels. The ends are NaN where there are too few fitting cases."""

    estimate: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class VolumeModel:
    """Of one structure. `sizes` is always each case's voxel size over the usual one.

    Attributes:
        errors_where_seen: Of the cases in which it is present or drawn. The others are easy, and where they are many,
            they would make the intervals of a drawn structure far too narrow.
        errors_where_empty: Of the cases in which none of it is predicted, which includes complete misses.
        max_root: The largest true volume, on the root scale. It bounds empty predictions if the fit had too few.
            Files of format version 2 have neither this nor `errors_where_empty`.
    """

    correction: Correction
    errors: Bounds
    errors_where_seen: Bounds
    errors_where_empty: Bounds | None = None
    max_root: float | None = None

    @classmethod
    def fit(cls, predicted: Predicted, truth: Truth, sizes: Array, units: Array) -> VolumeModel:
        start, features, spread = _first_estimate(predicted, sizes)
        # Unlabelled voxels may or may not be part of the structure, so the interval must hold either way.
        least, most = _root(truth.true * sizes), _root((truth.true + truth.unlabelled_mass) * sizes)
        correction, held_out = Correction.fit(features, (least + most) / 2 - start, units, _RIDGE, spread**-2)
        errors = np.maximum(most - (start + held_out), start + held_out - least) / spread
        is_seen = (truth.true > 0) | (predicted.drawn > 0)
        is_empty = predicted.drawn == 0
        return cls(
            correction,
            errors=Bounds.of(errors, units),
            errors_where_seen=Bounds.of(errors[is_seen], units[is_seen]),
            errors_where_empty=Bounds.of(errors[is_empty], units[is_empty]),
            max_root=float(most.max(initial=1)),
        )

    def volumes(self, predicted: Predicted, sizes: Array, level: float) -> Volumes:
        start, features, spread = _first_estimate(predicted, sizes)
        is_empty = predicted.drawn == 0
        error = np.full(len(start), self.errors.at(level))
        error[~is_empty] = np.maximum(error[~is_empty], self.errors_where_seen.at(level))
        if self.errors_where_empty is not None:
            error[is_empty] = np.maximum(error[is_empty], np.nan_to_num(self.errors_where_empty.at(level)))
        centre = start + self.correction(features)
        low = centre - spread * error
        high = centre + spread * error
        if self.errors_where_empty is not None and self.errors_where_empty.count < cases_needed(level):
            # The fit cannot show how often an empty prediction is a miss, so allow any in-distribution volume.
            low[is_empty] = np.minimum(low[is_empty], 0)
            high[is_empty] = np.maximum(high[is_empty], self.max_root or 0)
        roots = (centre, low, high)
        return Volumes(*(np.minimum((root.clip(1, None) ** 2 - 1) / sizes, predicted.voxels) for root in roots))

    @classmethod
    def restore(cls, saved: Json) -> VolumeModel:
        model = cls(
            Correction.restore(saved["correction"], _FEATURES),
            errors=Bounds.restore(saved["errors"], least=0),
            errors_where_seen=Bounds.restore(saved["errors_where_seen"], least=0),
        )
        if saved.keys().isdisjoint(VERSION_3_KEYS):
            return model
        return replace(
            model,
            errors_where_empty=Bounds.restore(saved["errors_where_empty"], least=0),
            max_root=float(read_numbers(saved, "max_root", (), 1)),
        )


def _root(volume: Array) -> Array:
    return np.sqrt(volume + 1)


def _first_estimate(predicted: Predicted, sizes: Array) -> tuple[Array, Array, Array]:
    """The summed probability, the features that correct it, and what its error is taken to be in proportion to."""
    mass, drawn, variance = (sizes * one for one in (predicted.mass, predicted.drawn, predicted.variance))
    start = _root(mass)
    features = np.column_stack([start, np.log((variance + 1) / (mass + 2)), _root(drawn) - start])
    return start, features, np.sqrt(_root(mass + variance) - start + _LEAST_VARIANCE)
