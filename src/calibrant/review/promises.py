"""All that a reviewer learns beside its calibrator, and what that says of new cases."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number
from calibrant.core.saving import Json, read_numbers
from calibrant.review.conformal import Bounds, cases_needed
from calibrant.review.dice import CaseDice, DiceModel, fit_shortfalls, lower_bounds, true_case_dice
from calibrant.review.masks import SENSITIVITIES, fit_masks, sensitivity_index
from calibrant.review.table import LabelledTable, Predicted, Table, Truth, structure_names
from calibrant.review.unusual import Usual
from calibrant.review.volumes import VERSION_3_KEYS, VolumeModel, Volumes


@dataclass(frozen=True, eq=False)
class Structure:
    volume: VolumeModel
    dice: DiceModel
    masks: Bounds

    @property
    def count(self) -> int:
        """Of the fitting cases that have it, as far as any level asks."""
        return self.masks.count


class Estimates(NamedTuple):
    """By case, and the first three also by class. A bound is NaN where there are too few fitting cases."""

    volumes: Volumes
    dice: Array
    dice_low: Array
    case_dice: Array
    case_dice_low: Array

    def drop_bounds(self, case_mask: Array) -> Estimates:
        """Return a copy with NaN for every interval and bound of the cases that `case_mask` selects."""
        offset = np.where(case_mask, np.nan, 0)[:, None]
        volumes = self.volumes._replace(low=self.volumes.low + offset, high=self.volumes.high + offset)
        return self._replace(
            volumes=volumes, dice_low=self.dice_low + offset, case_dice_low=self.case_dice_low + offset[:, 0]
        )


@dataclass(frozen=True, eq=False)
class Promises:
    """It has no name of a case, and no voxel.

    Attributes:
        count: Of the fitting cases, or of their groups.
        spacing: The usual one of the fitting cases. Sizes are compared in voxels of that.
        shortfalls: Of a case's Dice, with each class in turn as the background, and then with none.
    """

    count: int
    spacing: tuple[float, ...] | None
    structures: tuple[Structure, ...]
    shortfalls: tuple[Bounds, ...]
    usual: Usual

    @classmethod
    def fit(cls, table: LabelledTable) -> Promises:
        """From sums that were made by cross-fitting."""
        spacing = _compute_median_spacing(table)
        sizes, units = _voxel_sizes(table, spacing), table.units
        structures, expected = [], np.ones(table.predicted.mass.shape)
        for row in range(expected.shape[1]):
            some = table.truth.labelled[:, row] > 0
            own = _of_class(table.predicted, row, some), Truth(*(sums[some, row] for sums in table.truth))
            dice, expected[some, row] = DiceModel.fit(*own, sizes[some], units[some])
            is_present = table.truth.true[:, row] > 0
            masks = fit_masks(table.highest_bins[is_present, row], units[is_present])
            structures.append(Structure(VolumeModel.fit(*own, sizes[some], units[some]), dice, masks))
        cases, shortfalls = CaseDice(expected, table.predicted.drawn > 0), []
        for background, true_dice in zip(
            [*range(len(structures)), None], true_case_dice(table.truth.dice).T, strict=True
        ):
            case_dice, is_drawn = cases.expected(background)
            shortfalls.append(fit_shortfalls(case_dice, true_dice, is_drawn, units))
        usual = Usual.fit(table, sizes)
        return cls(int(units.max()) + 1, spacing, tuple(structures), tuple(shortfalls), usual)

    def estimates(self, table: Table, level: float, background: int | None) -> Estimates:
        sizes, dice, volumes, dice_low = _voxel_sizes(table, self.spacing), self.dice(table), [], []
        for row, structure in enumerate(self.structures):
            own = _of_class(table.predicted, row, slice(None))
            # Where a rare structure is drawn, its few true cases cannot show how far off that may be.
            missing = np.where((own.drawn > 0) & (structure.count < cases_needed(level)), np.nan, 0)
            estimate, low, high = structure.volume.volumes(own, sizes, level)
            volumes.append((estimate, low + missing, high + missing))
            dice_low.append(lower_bounds(dice[:, row], own.drawn > 0, structure.dice.shortfalls, level) + missing)
        case_dice, is_drawn = CaseDice(dice, table.predicted.drawn > 0).expected(background)
        case_low = lower_bounds(case_dice, is_drawn, self.shortfalls[-1 if background is None else background], level)
        too_few = 0 if self.count >= cases_needed(level) else np.nan
        by_case = Volumes(*np.transpose(volumes, (1, 2, 0)))
        return Estimates(by_case, dice, np.transpose(dice_low) + too_few, case_dice, case_low + too_few)

    def mask_bins(self, sensitivity: float, level: float) -> Array:
        """For each class, the lowest bin of probabilities in its mask, or NaN."""
        index = sensitivity_index(sensitivity)
        return -np.array([structure.masks.at(level)[index] for structure in self.structures], float)

    def reasons(self, table: Table, names: Sequence[str] | None) -> list[str]:
        """For each case, why it is unusual; empty for a familiar one."""
        names = structure_names(names, len(self.structures))
        return self.usual.reasons(table, _voxel_sizes(table, self.spacing), names)

    def too_few(self, level: float) -> str:
        """Empty if there are enough fitting cases."""
        if self.count >= cases_needed(level):
            return ""
        highest = math.floor(100 * self.count / (self.count + 1)) / 100
        return (
            f"A level of {level:g} needs {cases_needed(level)} fitting cases or groups, but there were {self.count}, "
            f"so there are no intervals, bounds or sensitive masks. Fit on more, or review with level={highest:g}."
        )

    def saved(self) -> Json:
        return asdict(self, dict_factory=_drop_absent_fields)

    @classmethod
    def restore(cls, saved: Json, classes: int) -> Promises:
        check_number("count", saved["count"], 1, whole=True)
        if (len(saved["structures"]), len(saved["shortfalls"])) != (classes, classes + 1):
            raise ValueError(f"its reviewer is not of {classes} classes")
        spacing = None if saved["spacing"] is None else tuple(read_numbers(saved, "spacing", (None,), 1e-300).tolist())
        structures = tuple(
            Structure(
                VolumeModel.restore(one["volume"]),
                DiceModel.restore(one["dice"]),
                Bounds.restore(one["masks"], SENSITIVITIES.shape),
            )
            for one in saved["structures"]
        )
        shortfalls = tuple(map(Bounds.restore, saved["shortfalls"]))
        return cls(saved["count"], spacing, structures, shortfalls, Usual.restore(saved["usual"], classes))

    def dice(self, table: Table) -> Array:
        """The expected one, by case and class."""
        sizes, each = _voxel_sizes(table, self.spacing), enumerate(self.structures)
        return np.transpose(
            [one.dice.expected(_of_class(table.predicted, row, slice(None)), sizes) for row, one in each]
        )


def _drop_absent_fields(fields: Sequence[tuple[str, Any]]) -> Json:
    """A reviewer that was loaded from format version 2 is saved without the fields that it lacks."""
    return {key: value for key, value in fields if value is not None or key not in VERSION_3_KEYS}


def _compute_median_spacing(table: Table) -> tuple[float, ...] | None:
    """Return the median sorted spacing of the cases that have the most common number of axes."""
    spacings = [sorted(geometry.spacing) for geometry in table.geometries if geometry.spacing]
    if not spacings:
        return None
    axis_count = statistics.mode(map(len, spacings))
    return tuple(np.median([spacing for spacing in spacings if len(spacing) == axis_count], axis=0).tolist())


def _voxel_sizes(table: Table, usual: tuple[float, ...] | None) -> Array:
    """Each case's over the usual one, or 1 where either is unknown."""
    sizes = np.ones(len(table.keys))
    for case, (_, own) in enumerate(table.geometries):
        if usual and own and len(own) == len(usual):
            sizes[case] = math.prod(own) / math.prod(usual)
    return sizes


def _of_class(predicted: Predicted, row: int, cases: Array | slice) -> Predicted:
    return Predicted(*(sums[cases, row] if sums.ndim > 1 else sums[cases] for sums in predicted))
