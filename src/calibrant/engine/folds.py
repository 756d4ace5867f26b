"""The independent units of the data (rows, cases, groups or blocks), and the folds that they are dealt to."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.dataset import DatasetInfo
from calibrant.engine.pieces import Piece

FOLDS = 5
_FEWEST_UNITS = 3
_BLOCKS = 64


@dataclass(frozen=True, order=True)
class CaseKey:
    fold: int  # in cross-fitting
    position: int
    unit: int
    name: str


def case_keys(piece: Piece, fold: int) -> list[CaseKey]:
    batch, rows = piece.batch, piece.index[0]
    positions = range(batch.first + rows.start, batch.first + rows.stop)
    names = batch.case_names[rows] if batch.case_names else [batch.name] * len(positions)
    cases = zip(positions, batch.units(rows).tolist(), names, strict=True)
    return [CaseKey(fold, position, unit, name or f"case_{position}") for position, unit, name in cases]


def case_units(piece: Piece) -> Array:
    """The unit of each of the piece's voxels, in NumPy."""
    return np.repeat(piece.batch.units(piece.index[0]), math.prod(piece.shape[1:]))


def block_units(piece: Piece, per_case: int) -> Array:
    """Units for data with too few cases: each case is cut into about `per_case` blocks."""
    spatial = piece.batch.shape[1:]
    cuts = [1] * len(spatial)
    while math.prod(cuts) < min(per_case, math.prod(spatial)):
        cuts[max(range(len(cuts)), key=lambda axis: spatial[axis] / cuts[axis])] += 1
    units = (np.arange(piece.index[0].start, piece.index[0].stop) + piece.batch.first) * (2 * per_case)
    for axis, (part, size, count) in enumerate(zip(piece.index[1:], spatial, cuts, strict=True)):
        units = units[..., None] + np.arange(part.start, part.stop) * count // size * math.prod(cuts[axis + 1 :])
    return units.ravel()


def fold_units(info: DatasetInfo, units: int | None = None) -> Callable[[Piece], Array]:
    """What folds are made of: rows, cases or groups, or blocks where there are too few of those.

    `units` is how many have any voxel that counts, if that is known.
    """
    if info.axes and (units or info.units) < _FEWEST_UNITS:
        return functools.partial(
            block_units, per_case=math.ceil(_BLOCKS * info.units / (info.cases * (units or info.units)))
        )
    return case_units


def is_held_out(folds: Array, fold: int) -> Array:
    """Which entries a fit for `fold` must not see. If it has them all, none, so that there is something to fit on."""
    return (folds == fold) & ~(folds == fold).all()


def fold_of(units: Array) -> Array:
    """Deal units to the folds by the golden ratio: evenly, and in step with no period in the data."""
    return ((units & 0x7FFFFFFF) * 2654435769 & 0xFFFFFFFF) * FOLDS >> 32
