"""Open and write a table of any format, as Arrow columns."""

import csv
import io
import itertools
import re
import zipfile
from pathlib import Path

import pyarrow as pa

from calibrant.core.errors import listing
from calibrant.core.limits import check_table_size
from calibrant.io.formats import text
from calibrant.io.formats.suffixes import is_parquet, is_workbook


def read_cells(path: Path, delimiter: str | None, sheet: str | None) -> pa.Table:
    return _read_parquet(path) if is_parquet(path) else text.parse(*_as_text(path, delimiter, sheet))


def place_of_row(path: Path, delimiter: str | None, sheet: str | None, row: int) -> str:
    """Where a user finds a row. It reads the file again, so that no text is kept for the sake of a message."""
    if is_parquet(path):
        return f"in row {row + 1}"
    line, _ = next(itertools.islice(text.data_rows(*_as_text(path, delimiter, sheet)), row, None))
    return f"on line {line}"


def write_cells(table: pa.Table, target: Path) -> None:
    try:
        if is_parquet(target):
            from pyarrow import parquet

            parquet.write_table(table.rename_columns([name or "index" for name in table.column_names]), target)
        else:
            text.write_text(table, target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"a column cannot be written in this format ({error}). Write .parquet.") from error


def _as_text(path: Path, delimiter: str | None, sheet: str | None) -> tuple[bytes, str | None]:
    return (_sheet_as_csv(path, sheet), ",") if is_workbook(path) else (text.read_utf8(path), delimiter)


def _read_parquet(path: Path) -> pa.Table:
    from pyarrow import parquet

    try:
        with path.open("rb") as raw:
            file = parquet.ParquetFile(raw)
            check_table_size(path.stat().st_size, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read()
    except pa.ArrowException as error:
        raise ValueError(f"the file is truncated or damaged, or not Parquet ({error}).") from error
    # pandas stores an index of evenly spaced integers only as a description.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None and index["name"] not in table.column_names:
            ids = range(index["start"], index["stop"], index["step"])
            table = table.add_column(0, str(index["name"]), pa.array(ids)) if len(ids) == len(table) else table
    return table.rename_columns([re.sub(r"^__index_level_0__$", "", name) for name in table.column_names])


def _sheet_as_csv(path: Path, sheet: str | None) -> bytes:
    """A sheet has titles and blank rows just as text has, so it takes the same way."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_table_size(sum(member.file_size for member in archive.infolist()))
        book = CalamineWorkbook.from_path(path)
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).height]
        chosen = [name for name in filled if sheet in (None, name)]
        if len(chosen) != 1:
            raise ValueError(f"its sheets with cells are {listing(filled) or 'none'}. Choose one with sheet=NAME.")
        rows = book.get_sheet_by_name(chosen[0]).to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"the file is damaged, or not a workbook ({error}).") from error
    # Every number in a workbook is a float, ids included.
    rows = [[int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row] for row in rows]
    used = [column for column in zip(*rows, strict=True) if any(cell != "" for cell in column)]
    csv.writer(written := io.StringIO()).writerows(zip(*used, strict=True))
    return written.getvalue().encode()
