"""Check the scores and targets of yes/no labels, and bring them into a table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_array, beside, cast, exact_float, is_float, namespace, to_numpy
from calibrant.backend.operations import gather
from calibrant.core.errors import listing
from calibrant.core.limits import check_classes
from calibrant.engine.folds import case_units
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, Piece, blocks
from calibrant.engine.threads import run_all
from calibrant.engine.tiles import Tile, differs, read_counted, read_raters
from calibrant.inputs import frames
from calibrant.inputs.batches import BatchReader, group_codes
from calibrant.inputs.binary import are_two_classes, as_one_column
from calibrant.inputs.checks import as_mask, counted_positions
from calibrant.inputs.raters import Raters, Shares, first_target
from calibrant.inputs.targets.text import parse_targets
from calibrant.labels.shares import share_of_yes, with_shares
from calibrant.labels.table import LabelTable, concatenate

# -inf is stored as the lowest float32, so that arithmetic on a table stays finite.
MIN_SCORE = float(np.finfo(np.float32).min)
# A logit or raw score below this has probability 0. It covers the lowest float32 and bfloat16.
MASKED_SCORE = -1e38


@dataclass(frozen=True)
class LabelReader:
    """Checks scores and targets, and brings them into a table."""

    ignore_index: int | None = None
    names: tuple[str, ...] | None = None
    arguments: tuple[str, str] = ("predictions", "targets")
    units: Callable[[Piece], Array] | None = None

    def __call__(self, pieces: Sequence[Piece]) -> LabelTable:
        return filled(concatenate([self._read(piece) for piece in pieces]), self)

    def _read(self, piece: Piece) -> LabelTable:
        kept, weight = read_counted(piece)
        scores = piece.flat(piece.batch.predictions)
        units = None if self.units is None else beside(self.units(piece), scores)
        tile = Tile(scores, piece.flat(piece.batch.targets), weight, units)
        if kept is not None:
            tile = tile.take(kept)
        own = piece.batch.ignore_index
        reader = self if own is None else replace(self, ignore_index=own)
        weight = None if tile.weight is None else tile.weight[None]
        table = LabelTable(cast(tile.values, exact_float(tile.values)), tile.targets, weight, tile.units)
        if piece.batch.has_shares:
            return with_shares(table, tile.targets)
        if not piece.batch.raters:
            return replace(table, targets=cast(reader.codes(tile.targets), "int8"))
        targets, is_given = (
            one if kept is None else gather(one, kept) for one in read_raters(piece, self.ignore_index)
        )
        given = namespace(targets).where(is_given, cast(targets, "float32"), math.nan)
        return with_shares(table, share_of_yes([cast(reader.codes(one), "int8") for one in given]))

    def codes(self, targets: Array, first_label: int = 0) -> Array:
        """(L, n) targets as 0, 1 and MISSING."""
        xp = namespace(targets)
        if 0 in targets.shape:
            return targets
        if not is_float(targets) and self.ignore_index not in (0, 1) and targets.min() >= 0 and targets.max() <= 1:
            return targets
        ones = targets == 1
        known = ones | (targets == 0)
        if self.ignore_index in (0, 1):
            known &= targets != self.ignore_index
        if bool(known.all()):
            return ones
        bad = ~known & (targets == targets) & (self.ignore_index is None or differs(targets, self.ignore_index))
        if bool(bad.any()):
            label, column = (int(index[0]) for index in xp.nonzero(bad))
            value = float(targets[label, column])
            hint = f"If {value:g} marks an unknown target, pass ignore_index={value:g}; if it is a class, recode it."
            if value % 1 > 0:
                hint = f"Are {self.arguments[1]} and {self.arguments[0]} swapped?"
            name = self.name(first_label + label)
            raise ValueError(f"{self.arguments[1]} must be 0, 1 or missing, but label {name!r} has {value:g}. {hint}")
        return cast(ones & known, "int8") - cast(~known, "int8")

    def name(self, label: int) -> str:
        return self.names[label] if self.names else f"label_{label}"


def filled(table: LabelTable, reader: LabelReader) -> LabelTable:
    """Check the scores of the cells that count, and overwrite the others in a copy."""
    if not table.size:
        return table
    xp, scores = namespace(table.scores), table.scores
    if int(table.targets.min()) < 0:
        counts = table.targets >= 0
        first = xp.argmax(cast(counts, "uint8"), axis=1)
        other = scores[xp.arange(len(scores), device=scores.device), first]
        scores = xp.where(counts, scores, xp.where(xp.any(counts, axis=1), other, 0.5)[:, None])
    lowest = float(scores.min())
    if math.isnan(lowest) or float(scores.max()) == math.inf:
        label, column = (int(index[0]) for index in xp.nonzero(~(scores < math.inf)))
        value = float(scores[label, column])
        raise ValueError(f"{reader.arguments[0]} must be finite or -inf, but label {reader.name(label)!r} has {value}.")
    return replace(table, scores=scores.clip(MIN_SCORE, None) if lowest < MIN_SCORE else scores)


def score_rows(values: Any, names: Sequence[str] | None, argument: str) -> Array:
    """(N,), (N, L), (B, L, *spatial) or named columns as a NumPy (L, n) array, without a copy if it can be."""
    if frames.is_frame(values):
        return frames.read_columns(values, frames.score_columns(values, names, argument), argument)
    return _array_rows(values, argument)


def target_rows(values: Any, names: Sequence[str] | None, argument: str) -> Array:
    """The same for targets."""
    if frames.is_frame(values):
        return frames.read_columns(values, frames.target_columns(values, names, argument), argument, parse_text=True)
    return _array_rows(parse_targets(values, argument), argument)


def _array_rows(values: Any, argument: str) -> Array:
    array = to_numpy(as_array(values, argument))
    if not array.ndim:
        raise ValueError(f"{argument} must have shape (N,), (N, L) or (B, L, *spatial), but is a single number.")
    return array[None] if array.ndim == 1 else np.moveaxis(array, 1, 0).reshape(array.shape[1], -1 if array.size else 0)


def label_names(scores: Any, targets: Any, given: Sequence[Any] | None = None) -> tuple[str, ...] | None:
    """The names that the caller gave, or else those of the columns: the targets' where both have them."""
    if given is not None:
        names = tuple(map(str, given))
        if len(set(names)) != len(names):
            raise ValueError(f"label_names must be distinct, but are {listing(names)}.")
        return names
    targets = first_target(targets)
    if (frames.is_frame(scores) and not are_two_classes(scores, targets)) or frames.is_frame(targets):
        return frames.names_of_labels(scores, targets)
    name = frames.series_name(targets)
    return None if name is None else (name,)


def read_table(
    scores: Any, targets: Any, reader: LabelReader, weight: Any = None, groups: Any = None, mask: Any = None
) -> LabelTable:
    """One table for arrays or data frames that are in memory."""
    if targets is None:
        raise ValueError(f"{reader.arguments[1]} is missing.")
    for other in (targets, weight, groups):
        frames.check_same_rows(scores, other)
    if isinstance(scores, list | tuple) and getattr(next(iter(scores), None), "ndim", 0) > 1:
        raise ValueError(f"{reader.arguments[0]} is a list of batches or cases. Concatenate or stack them first.")
    if are_two_classes(scores, targets):
        scores = as_one_column(scores, None, reader.arguments[0])
    if is_soft := isinstance(targets, Raters | Shares):
        scores, targets, _ = frames.as_arrays(scores, targets, reader.names, per_label=True)
    if not frames.is_frame(scores) and (is_soft or mask is not None or as_array(scores, reader.arguments[0]).ndim > 2):
        batch = BatchReader(per_label=True, groups=group_codes(groups)).batch((scores, targets, mask, weight))
        units = case_units if is_soft or groups is not None else None
        table = replace(reader, units=units)([Piece(batch, tuple(slice(0, size) for size in batch.shape), None)])
    else:
        table = _read_rows(scores, targets, reader, weight, groups, mask)
    if not table.size or not len(table):
        raise ValueError(f"{reader.arguments[0]} has no row that counts.")
    if reader.names and len(reader.names) != len(table):
        raise ValueError(
            f"There are {len(reader.names)} label names, but {reader.arguments[0]} has {len(table)} labels."
        )
    return table


def _read_rows(scores: Any, targets: Any, reader: LabelReader, weight: Any, groups: Any, mask: Any) -> LabelTable:
    own = [frames.column_names(values) if frames.is_frame(values) else None for values in (scores, targets)]
    names = reader.names if own[0] is None or frames.has_columns(scores, reader.names or ()) else own[0]
    # One column against one column needs no matching of names.
    single = own[1] is not None and len(own[1]) == 1 and len(names or ()) == 1
    by_name = own[0] is not None or set(names or ()) <= set(own[1] or ())
    values = score_rows(scores, names, reader.arguments[0])
    truth = target_rows(targets, None if single or not by_name else names, reader.arguments[1])
    if values.shape != truth.shape:
        raise ValueError(
            f"{reader.arguments[0]} has {values.shape[1]:,} rows of {len(values)} labels, "
            f"but {reader.arguments[1]} has {truth.shape[1]:,} rows of {len(truth)}."
        )
    check_classes(len(values))
    columns = {"sample_weight": weight, "mask": mask, "groups": group_codes(groups)}
    for name, column in columns.items():
        if column is not None:
            columns[name] = column = to_numpy(as_array(column, name))
            if column.shape != values.shape[1:]:
                raise ValueError(f"{name} has shape {column.shape}, but there are {values.shape[1]:,} rows.")
    weight, mask, units = columns.values()
    weight = None if weight is None else weight.astype(np.float64)
    kept = counted_positions(None if mask is None else as_mask(mask), weight)
    if kept is not None:
        values, truth, weight, units = (None if a is None else a[..., kept] for a in (values, truth, weight, units))

    dtype = exact_float(values)
    ready = values.dtype == dtype and values.flags.c_contiguous
    table = LabelTable(values if ready else np.empty(values.shape, dtype), np.empty(values.shape, np.int8))

    def copy(index: tuple[slice, ...]) -> None:
        key = index if truth.flags.c_contiguous else index[::-1]
        table.targets[key] = reader.codes(truth[key], key[0].start)
        if not ready:
            table.scores[key] = values[key]

    # Blocks that fit the cache make a transposition several times faster.
    run_all(copy, blocks(truth.shape if truth.flags.c_contiguous else truth.shape[::-1], SMALL_TILE_NUMBERS))
    return filled(replace(table, weight=None if weight is None else weight[None], units=units), reader)
