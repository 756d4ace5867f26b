"""A table in memory, with its columns by name."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.backend.arrays import Array
from calibrant.core.atomic import StrPath
from calibrant.core.errors import about, listing
from calibrant.core.progress import LOG, track
from calibrant.engine.threads import run_all
from calibrant.inputs.names import plain_name
from calibrant.io.cases.settling import stated_input_type
from calibrant.io.formats import suffixes, table_files
from calibrant.io.formats.array_file import ArrayFile
from calibrant.io.formats.opening import LABEL_KEYS, open_array
from calibrant.io.tables.columns import Column

_ANNOUNCED_BYTES = 50 * 10**6
_COLUMNS_AT_ONCE = 16
_THOUSANDS = r"^\s*-?[1-9]\d{0,2},\d{3}\s*$"


class Table:
    """`is_named` is false for an array's columns, which are only numbered. `place` words where a row is."""

    input_type: str | None = None  # what an array's key says of it

    def __init__(
        self, path: StrPath, cells: pa.Table, place: Callable[[int], str] | None = None, *, is_named: bool = True
    ) -> None:
        self.path, self.size, self.is_named, self.place = Path(path), len(cells), is_named, place
        self.columns = list(map(Column, cells.column_names, cells.columns, strict=True))
        if repeated := [name for name, count in Counter(cells.column_names).items() if name and count > 1]:
            raise ValueError(f"{path}: the header has more than one column called {listing(repeated)}.")
        if not self.size:
            raise ValueError(f"{path}: it has a header, but no row.")
        self._exact = {column.name: column for column in self.columns}
        self._plain = {plain_name(column.name): column for column in self.columns}

    def get(self, name: str) -> Column | None:
        """An unnamed column is called index."""
        plain = plain_name(name)
        return self._exact.get(name) or self._plain.get(plain) or (self._exact.get("") if plain == "index" else None)

    def find(self, names: Sequence[str], option: str) -> list[Column]:
        """The columns that an option names."""
        names = [names] if isinstance(names, str) else names
        if missing := [name for name in names if not self.get(name)]:
            raise ValueError(f"{self.path} has no column {missing[0]!r} for {option}. It has {names_of(self.columns)}.")
        found = [column for name in names if (column := self.get(name))]
        if len(set(found)) < len(found):
            raise ValueError(f"{option} names a column of {self.path} twice: {listing(names)}.")
        return found

    def scores(self, columns: Sequence[Column]) -> list[Array]:
        """Numbers that are finite or -inf, written with one decimal mark."""
        starts = range(0, len(columns), _COLUMNS_AT_ONCE)
        for start in track(starts, "Reading numbers", len(starts)):
            run_all(lambda column: column.numbers, columns[start : start + _COLUMNS_AT_ONCE])
        for column in columns:
            if not (is_valid := column.numbers < np.inf).all():
                raise self.cell_error(column, int(is_valid.argmin()), "a finite score or -inf")
        self._check_one_notation([column for column in columns if column.plain_numbers is None], columns)
        return [column.numbers for column in columns]

    def cell_error(self, column: Column, row: int, wanted: str) -> ValueError:
        found = repr(text) if (text := column.texts[row].as_py()) else "an empty cell"
        place = self.place(row) if self.place else f"in row {row + 1}"
        return ValueError(f"{self.path}: column {column.name!r} has {found} {place}, where {wanted} is needed.")

    def _check_one_notation(self, spelled: Sequence[Column], columns: Sequence[Column]) -> None:
        for column in spelled:
            is_percent = pc.ends_with(column.texts, "%").to_numpy()
            if is_percent.any() and (unmarked := ~is_percent & (column.numbers > 1)).any():
                raise self.cell_error(column, int(unmarked.argmax()), "a % sign, as in its other cells,")
        commas = {column: pc.match_substring(column.texts, ",") for column in spelled}
        commas = {column: found for column, found in commas.items() if pc.any(found).as_py()}
        if not commas:
            return
        has_points = any(pc.any(pc.match_substring(column.texts, ".")).as_py() for column in columns)
        cells = (column.texts.filter(found) for column, found in commas.items())
        if has_points or all(pc.all(pc.match_substring_regex(some, _THOUSANDS)).as_py() for some in cells):
            column, found = next(iter(commas.items()))
            wanted = "one decimal mark for the whole file, and no thousands separator,"
            raise self.cell_error(column, pc.index(found, True).as_py(), wanted)


def names_of(columns: Sequence[Column], most: int = 20) -> str:
    return listing((column.name or "index" for column in columns), most) or "none"


class TableOpener:
    """Opens tables, and NumPy files of rows. An option that applies to none of a run's `paths` is refused."""

    def __init__(
        self, paths: Sequence[StrPath], delimiter: str | None = None, sheet: str | None = None, key: str | None = None
    ) -> None:
        self._delimiter, self._sheet, self._key = delimiter, sheet, key
        if delimiter is not None and not (any(map(suffixes.is_text, paths)) and len(delimiter.encode()) == 1):
            raise ValueError("delimiter=CHARACTER must be one character, and applies to text tables only.")
        if sheet is not None and not any(map(suffixes.is_workbook, paths)):
            raise ValueError("sheet=NAME applies to .xlsx files only.")
        if key is not None and suffixes.is_table(paths[0]):
            raise ValueError("key=NAME does not apply to tables.")

    def open(self, path: StrPath, *, are_labels: bool = False) -> Table:
        path = Path(path)
        if path.stat().st_size > _ANNOUNCED_BYTES:
            LOG.info(f"Reading {path} ({path.stat().st_size / 1e6:,.0f} MB).")
        if suffixes.split_name(path)[1] in suffixes.NUMPY:
            if are_labels:
                return _from_array(open_array(path, None, LABEL_KEYS))
            table = _from_array(file := open_array(path, self._key))
            with about(path):
                table.input_type = stated_input_type([file], None)
            return table
        if not suffixes.is_table(path):
            raise ValueError(f"{path}: a table's name must end with .csv or .tsv (perhaps .gz), .parquet or .xlsx.")
        with about(path):
            cells = table_files.read_cells(path, self._delimiter, self._sheet)
        return Table(path, cells, functools.partial(table_files.place_of_row, path, self._delimiter, self._sheet))


def _from_array(file: ArrayFile) -> Table:
    if len(file.shape) > 2:
        raise ValueError(
            f"{file.path} has shape {file.shape}, but beside a table it must have rows and columns only. "
            "To pool several models' segmentations, give fit each further one with --member."
        )
    columns = file.load(np.float64).reshape(file.shape[0], -1).T
    return Table(file.path, pa.table(list(columns), list(map(str, range(len(columns))))), is_named=False)
