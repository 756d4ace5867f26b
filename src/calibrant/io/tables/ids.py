"""Line up the rows of two tables: by id wherever there is one, and by position as the last resort."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing, warn
from calibrant.inputs.names import SCORE_WORDS
from calibrant.io.tables.columns import Column
from calibrant.io.tables.table import Table, names_of

_BY_POSITION = "Name the id with id=COLUMN, or pass id=none if their rows are in the same order."


@dataclass(frozen=True, eq=False)
class Join:
    """The id columns of the left and the right table, and for each left row its row on the right."""

    left: Sequence[Column]
    right: Sequence[Column]
    rows: Array | slice


def join(left: Table, right: Table, id: str | Sequence[str] | None) -> Join:
    """`right` may have more rows."""
    if id == "none" or (id is None and not (left.is_named and right.is_named)):
        return _by_position(left, right)
    if id is not None:
        names = [name.strip() for name in id.split(",")] if isinstance(id, str) and not left.get(id) else id
        return _by_id(left, right, left.find(names, "id"), right.find(names, "id"))
    own, others = possible_ids(left), possible_ids(right)
    if left is right:
        ids = [column for column in own if column.is_named_id or not column.is_numeric][:1]
        return Join(ids, ids, slice(None))
    if pairs := _id_pairs(left, right, own, others):
        first, *rest = (_by_id(left, right, [column], [other]) for column, other in pairs)
        rows = np.arange(right.size)
        if any((rows[first.rows] != rows[other.rows]).any() for other in rest):
            raise ValueError(
                f"The columns {names_of([column for column, _ in pairs])} pair the rows of {left.path} and "
                f"{right.path} differently. Choose with id=COLUMN."
            )
        return first
    _check_no_identity(left, right, own, others)
    return _by_position(left, right)


def with_all_rows(left: Table, right: Table, id: str | Sequence[str] | None) -> Table:
    """`right` with an empty row for each id of `left` that it lacks, if one column holds the ids and any are there."""
    names = [column.name for column in left.columns if column.is_named_id] if id is None else [id]
    pairs = [(a, b) for name in names if isinstance(name, str) and (a := left.get(name)) and (b := right.get(name))]
    if len(pairs) != 1:
        return right
    ((own, other),) = pairs
    missing = own.texts.filter(pc.invert(pc.is_in(own.texts, other.texts)))
    if len(missing) in (0, left.size):
        return right
    if not pc.all(pc.is_in(other.texts, own.texts)).as_py():
        warn(
            f"{right.path} lacks {len(missing):,} ids of {left.path}, such as {listing(missing[:3])}, and has others. "
            "Those rows count as not rated. Are they spelled alike?"
        )
    columns = [
        pa.chunked_array(other.texts.chunks + missing.chunks)
        if column is other
        else pa.chunked_array([*column.cells.chunks, pa.nulls(len(missing), column.cells.type)])
        for column in right.columns
    ]
    return Table(right.path, pa.table(columns, [column.name for column in right.columns]), right.place)


def possible_ids(table: Table) -> list[Column]:
    """Columns named like an id, then text or whole numbers that hardly repeat, then a saved index."""
    whole = [column for column in table.columns if not (column.is_fractional or SCORE_WORDS & set(column.words))]
    named = [column for column in table.columns if column.is_named_id]
    others = [c for c in whole if not (c.is_named_id or c.is_index or c.is_binary or c.is_fold) and c.hardly_repeats]
    return named + others + [column for column in whole if column.is_index and column.hardly_repeats]


def joined_texts(columns: Sequence[Column]) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(column.texts for column in columns), " | ")


def _id_pairs(left: Table, right: Table, own: list[Column], others: list[Column]) -> list[tuple[Column, Column]]:
    """The pairs of columns that could identify the rows. A row counter does only if it agrees with their order."""
    pairs = [(a, b) for a, b in itertools.product(own, others) if not (_counts_rows(a) or _counts_rows(b))]
    shared = [(a, b) for a in own if not a.is_index and (b := right.get(a.name)) and not b.is_binary]
    # The saved index of some rows, or of shuffled ones, points into the index of all.
    indexes = [(a, b) for a, b in itertools.product(own, others) if a.is_index and b.is_index and not _counts_rows(a)]
    if shared := shared or indexes:
        # A patient's id repeats where an image's does not.
        return (
            shared if len(shared) == 1 else [(a, b) for a, b in shared if len(a.texts.unique()) == left.size] or shared
        )
    if contained := [(a, b) for a, b in pairs if pc.all(pc.is_in(a.texts, b.texts)).as_py()]:
        return contained
    counted = ((a, b) for a, b in itertools.product(own, others) if not (_counts_rows(a) and _counts_rows(b)))
    return [(a, b) for a, b in counted if a.texts.equals(b.texts[: left.size])]


def _counts_rows(column: Column) -> bool:
    return bool(column.is_index and column.numbers[0] in (0, 1) and (np.diff(column.numbers) == 1).all())


def _by_id(left: Table, right: Table, own: Sequence[Column], others: Sequence[Column]) -> Join:
    ids, other_ids = joined_texts(own), joined_texts(others)
    if left is right or (ids.equals(other_ids) and len(ids.unique()) == len(ids)):
        return Join(own, others, slice(None))
    for table, columns in ((left, own), (right, others)):
        for column in columns:
            if (row := pc.index(column.texts, "").as_py()) >= 0:
                raise table.cell_error(column, row, "an id")
    codes = pc.dictionary_encode(pa.chunked_array(other_ids.chunks + ids.chunks)).combine_chunks().indices.to_numpy()
    for table, columns, texts, part in (
        (left, own, ids, codes[right.size :]),
        (right, others, other_ids, codes[: right.size]),
    ):
        if (repeated := np.bincount(part)[part] > 1).any():
            raise ValueError(
                f"{table.path} has duplicate ids in {names_of(columns)}: "
                f"{listing(texts.filter(repeated).unique(), 5)}. If several columns make the id, pass id=FIRST,SECOND."
            )
    # Codes count up as ids first appear, so those of the right table are its row numbers.
    rows = codes[right.size :]
    if len(missing := ids.filter(rows >= right.size)):
        raise ValueError(
            f"{len(missing):,} ids of {left.path} are not in {right.path}: {listing(missing[:5])}. They are compared "
            f"as text; those there look like {listing(other_ids[:3])}. To join by another column, pass id=COLUMN."
        )
    return Join(own, others, rows)


def _by_position(left: Table, right: Table) -> Join:
    if left.size != right.size:
        raise ValueError(
            f"{left.path} has {left.size:,} rows and {right.path} has {right.size:,}, "
            "and they share no id column to join by. Name one with id=COLUMN."
        )
    return Join((), (), slice(None))


def _check_no_identity(left: Table, right: Table, own: list[Column], others: list[Column]) -> None:
    """Any sign that the rows have an identity rules out their position."""
    for table, other, found in ((left, right, own), (right, left, others)):
        for column in (column for column in found if not _counts_rows(column)):
            if column.is_named_id or column.is_index or (table is left and not column.is_numeric):
                raise ValueError(
                    f"{table.path} has the id column {names_of([column])}, but {other.path} has none with those ids. "
                    + _BY_POSITION
                )
    for column in left.columns if left.size == right.size else ():
        twin = right.get(column.name)
        is_key = twin and len(column.probe) and not (column.is_fractional or column.is_index or twin.is_binary)
        if twin and is_key and not column.texts.equals(twin.texts):
            raise ValueError(f"{left.path} and {right.path} differ in their column {column.name!r}. {_BY_POSITION}")
