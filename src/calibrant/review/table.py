"""The few sums of each case's calibrated probabilities from which everything in a review is made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.folds import CaseKey
from calibrant.engine.threads import add
from calibrant.inputs.checks import InputCheck
from calibrant.review.masks import highest_bins


class Predicted(NamedTuple):
    """What needs no labels. All but the first two are by class."""

    voxels: Array
    log_doubt: Array
    drawn: Array  # the voxels of the segmentation
    mass: Array  # the sum of the probabilities
    overlap: Array  # the same within the segmentation
    variance: Array  # the sum of p (1 - p)

    @property
    def soft_dice(self) -> Array:
        """The Dice that the segmentation would have if the probabilities were exact."""
        return 2 * self.overlap / np.maximum(self.drawn + self.mass, 1)


class Truth(NamedTuple):
    """What labels show, by class."""

    labelled: Array
    true: Array
    hits: Array
    drawn: Array  # among the labelled voxels
    unlabelled_mass: Array

    @property
    def dice(self) -> Array:
        """NaN where a structure is neither present nor drawn."""
        sizes = self.drawn + self.true
        return 2 * self.hits / np.where(sizes > 0, sizes, np.nan)


class Geometry(NamedTuple):
    """Axes of length one do not count: a single slice has an area, whatever thickness its header gives."""

    dimensions: int
    spacing: tuple[float, ...] | None  # in millimetres


@dataclass(frozen=True, eq=False)
class CaseSums:
    """Of one case, or of a part of it. Parts add up to the whole.

    Attributes:
        size: How many voxels the case has, of which these sums have `read` some.
        histograms: For each class, of its probability in its true voxels. Those of thousands of cases would fill the
            memory, so a whole case has their `highest_bins` instead.
    """

    geometry: Geometry
    size: int
    read: int
    check: InputCheck
    predicted: Predicted
    truth: Truth | None = None
    histograms: Array | None = None
    highest_bins: Array | None = None

    def __add__(self, other: CaseSums) -> CaseSums:
        names = ("read", "check", "predicted", "truth", "histograms")
        return replace(self, **{name: add(getattr(self, name), getattr(other, name)) for name in names}).condensed()

    def condensed(self) -> CaseSums:
        if self.histograms is None or self.read < self.size:
            return self
        return replace(self, histograms=None, highest_bins=highest_bins(self.histograms))


@dataclass(frozen=True, eq=False)
class Table:
    """The sums of whole cases. Each array has the cases on its first axis."""

    keys: list[CaseKey]
    geometries: list[Geometry]
    predicted: Predicted

    @staticmethod
    def of(by_case: dict[CaseKey, CaseSums]) -> Table:
        keys = sorted(by_case)
        cases = [by_case[key] for key in keys]
        predicted = Predicted(*map(np.array, zip(*(case.predicted for case in cases), strict=True)))
        return Table(keys, [case.geometry for case in cases], predicted)

    @staticmethod
    def joined(tables: Sequence[Table]) -> Table:
        predicted = Predicted(*map(np.concat, zip(*(table.predicted for table in tables), strict=True)))
        keys = [key for table in tables for key in table.keys]
        return Table(keys, [geometry for table in tables for geometry in table.geometries], predicted)

    @property
    def units(self) -> Array:
        """Each case's group, counted from zero."""
        return np.unique([key.unit for key in self.keys], return_inverse=True)[1]


@dataclass(frozen=True, eq=False)
class LabelledTable(Table):
    truth: Truth
    highest_bins: Array

    @staticmethod
    def of(by_case: dict[CaseKey, CaseSums]) -> LabelledTable:
        """Cases without any labelled voxel are left out."""
        truths = {key: case.truth for key, case in by_case.items() if case.truth and case.truth.labelled.any()}
        table = Table.of({key: by_case[key] for key in truths})
        truth = Truth(*map(np.array, zip(*(truths[key] for key in table.keys), strict=True)))
        bins = np.array([by_case[key].highest_bins for key in table.keys])
        return LabelledTable(table.keys, table.geometries, table.predicted, truth, bins)


def structure_names(names: Sequence[str] | None, classes: int) -> Sequence[str]:
    """As sentences call them."""
    return names or [f"class {row}" for row in range(classes)]
