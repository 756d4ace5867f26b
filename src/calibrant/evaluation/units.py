"""Sums kept apart for each independent unit, so that the jackknife costs no further pass."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, cast, to_numpy
from calibrant.backend.operations import positions, tally, total
from calibrant.engine.folds import CaseKey, case_keys, case_units
from calibrant.engine.pieces import Piece
from calibrant.evaluation.sums import ClassSums, LabelSums, map_sums

_STATE_NUMBERS = 1 << 21


def bucket_count(numbers_each: int) -> int:
    return int(np.clip(_STATE_NUMBERS // numbers_each, 20, 1000))


def row_buckets(units: Array, count: int) -> Array:
    """Rows or their groups, dealt to `count` buckets that are as independent as they are."""
    return (units + (units // count & 0x7FFFFFFF) * 2654435769 // 65536) % count


def case_positions(piece: Piece) -> Array:
    """Which of the piece's cases each voxel belongs to."""
    return np.repeat(np.arange(piece.shape[0]), math.prod(piece.shape[1:]))


@dataclass(frozen=True, eq=False)
class Tallier:
    """Adds up the voxels of a tile for each unit; `units` is None where they all belong to one."""

    units: Array | None
    count: int
    weight: Array | None

    def __call__(
        self, values: Array | None = None, index: Array | None = None, size: int = 1, voxels: Array | None = None
    ) -> Array:
        """(units, size) weighted sums of `values`, or of ones, at `index`. They are those of `voxels`, or all."""
        weight, units = (a if a is None or voxels is None else a[voxels] for a in (self.weight, self.units))
        if weight is not None:
            values = weight if values is None else values * weight
        if units is not None:
            index = units * size if index is None else units * size + index
        if index is None:
            return to_numpy(total(values)).reshape(1, 1).astype(np.float64)
        sums = tally(index.reshape(-1), self.count * size, None if values is None else values.reshape(-1))
        return to_numpy(sums).reshape(self.count, size).astype(np.float64)

    def by_row(self, rows: int) -> Callable[[Array], Array]:
        """For (rows, n) tiles: a function that adds up each row, and has worked out its index only once."""
        if self.units is None:
            return lambda values: to_numpy(total(cast(values, "float64"), self.weight))[None]
        index = cast(self.units + self.count * positions(rows, self.units)[:, None], "int64").reshape(-1)

        def sums(values: Array) -> Array:
            weighted = values if self.weight is None else values * self.weight
            return to_numpy(tally(index, rows * self.count, weighted.reshape(-1))).reshape(rows, self.count).T

        return sums


type UnitSums = ClassSums | LabelSums


class TalliedPieces(NamedTuple):
    """Pieces that are tallied together: all those of rows, or one of cases."""

    pieces: Sequence[Piece]
    units: Callable[[Piece], Array] | None  # None for one unit
    unit_count: int
    keys: list[CaseKey] | None  # None for rows

    def tallier(self, units: Array | None, weight: Array | None) -> Tallier:
        return Tallier(units if self.keys else row_buckets(units, self.unit_count), self.unit_count, weight)

    def groups_among(self, units: Array) -> list[Array] | None:
        """For rows that have groups, the distinct ones. Buckets cannot tell how many there are."""
        return None if self.keys or self.pieces[0].batch.groups is None else [np.unique(to_numpy(units))]

    def keyed[Sums: UnitSums](self, sums: Sums) -> dict[CaseKey | None, Sums]:
        """The sums of each case by its key. Buckets of rows stay together, under None."""
        if self.keys is None:
            return {None: sums}
        filled = np.flatnonzero(sums.weight.sum(axis=1) > 0).tolist()
        return {self.keys[row]: _entries(sums, slice(row, row + 1)) for row in filled}


def tallied_together(pieces: Sequence[Piece], fold: int, buckets: int) -> Iterator[TalliedPieces]:
    if rows := [piece for piece in pieces if len(piece.shape) == 1]:
        yield TalliedPieces(rows, case_units, buckets, None)
    for piece in pieces:
        if len(piece.shape) > 1:
            cases = piece.shape[0]
            yield TalliedPieces([piece], case_positions if cases > 1 else None, cases, case_keys(piece, fold))


def stacked[Sums: UnitSums](by_case: Mapping[Any, Sums]) -> tuple[list[CaseKey], Sums]:
    """The cases in order (none for rows), and the sums of all cases or buckets."""
    if None in by_case:
        if len(by_case) > 1:
            raise ValueError("Rows and cases with spatial axes cannot be evaluated together.")
        return [], _entries(by_case[None], by_case[None].weight.sum(axis=1) > 0)
    keys = sorted(by_case)
    return keys, map_sums(lambda *arrays: np.concat(arrays), *(by_case[key] for key in keys))


def by_group[Sums: UnitSums](keys: Sequence[CaseKey], sums: Sums) -> Sums:
    groups, inverse = np.unique([key.unit for key in keys], return_inverse=True)

    def merged(values: Array) -> Array:
        result = np.zeros((len(groups), *values.shape[1:]))
        np.add.at(result, inverse, values)
        return result

    return sums if len(groups) == len(keys) else map_sums(merged, sums)


def select_cases[Sums: UnitSums](keys: Sequence[CaseKey], sums: Sums, mask: Array) -> Sums:
    """Return the sums, by group, of the cases that the boolean `mask` selects."""
    return by_group(list(itertools.compress(keys, mask)), _entries(sums, mask))


def unit_name(keys: Sequence[CaseKey]) -> str:
    if not keys:
        return "row"
    return "case" if len({key.unit for key in keys}) == len(keys) else "group"


def pooled[Sums: UnitSums](sums: Sums) -> Sums:
    return map_sums(lambda values: values.sum(axis=0, keepdims=True), sums)


def _entries[Sums: UnitSums](sums: Sums, index: Any) -> Sums:
    return map_sums(lambda values: values[index], sums)
