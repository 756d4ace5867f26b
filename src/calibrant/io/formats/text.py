"""CSV and TSV as columns of text, so that ids and the cells that are not calibrated survive unchanged."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import clevercsv
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4 import UnicodeDammit

from calibrant.core.limits import MAX_COLUMNS, check_table_size
from calibrant.core.progress import LOG, track
from calibrant.engine.threads import run_all

_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)? ?%?|true|false|yes|no", re.IGNORECASE)
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r|\n)|.+")
_NO_SEPARATOR = "\x1f"
_HEAD_LINES, _SNIFFED_BYTES, _FEWEST_SNIFFED_LINES = 200, 20_000, 5
_BLOCK_BYTES = 1 << 22
# A block of a wide table needs this many rows to be worth its cost for each column.
_BLOCK_ROWS = 200
_WRITTEN_CELLS = 1 << 20


def read_utf8(path: Path) -> bytes:
    check_table_size(path.stat().st_size)
    data = _unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    if not data:
        return data
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup, decoded.original_encoding
    del data, decoded
    if text is None or "\0" in text:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252.")
    if not str(encoding).startswith("utf"):
        LOG.info(f"{path} is not UTF-8, and is read as {encoding}. If its ids are in another script, save it as UTF-8.")
    return text.encode()


def parse(data: bytes, delimiter: str | None) -> pa.Table:
    """The header's names over columns of text. Blank rows are left out, and empty cells are null."""
    head = _head(data)
    delimiter = delimiter or _sniffed(head)
    lines_read, names = _header(list(_rows(head, delimiter)), delimiter)
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has {len(names):,} columns, past the limit of {MAX_COLUMNS:,}.")
    check_table_size(len(data), data.count(b"\n") or data.count(b"\r"), len(names))
    body = pa.py_buffer(data)[len("".join(head[:lines_read]).encode()) :]
    block = max(_BLOCK_BYTES, _BLOCK_ROWS * max(map(len, head)))
    places = list(map(str, range(len(names))))
    try:
        reader = pyarrow.csv.open_csv(
            body,
            pyarrow.csv.ReadOptions(column_names=places, block_size=min(block, 1 << 30), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=b'"' in data,
                invalid_row_handler=lambda row: "error" if row.text.replace(delimiter, "").strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        table = pa.Table.from_batches(track(reader, "Reading", body.size // block + 1), reader.schema)
    except pa.ArrowInvalid as error:
        for line, cells in data_rows(data, delimiter):
            if len(cells) != len(names):
                raise ValueError(f"line {line} has {len(cells)} cells, but the header has {len(names)}.") from error
        raise ValueError(f"it cannot be read as a table: {error}") from error
    last_cell = table[-1][-1].as_py() if len(table) else None
    if "\n" in (last_cell or "") and not data[-_SNIFFED_BYTES:].rstrip().endswith(b'"'):
        raise ValueError(f"a quote in row {len(table)} is never closed, and swallows the rows after it.")
    return _without_blank_rows(table).rename_columns(names)


def data_rows(data: bytes, delimiter: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header, with its line number. This is slow, and serves messages."""
    delimiter = delimiter or _sniffed(_head(data))
    lines_read, _ = _header(list(_rows(_head(data), delimiter)), delimiter)
    lines = (line[0].decode() for line in _LINE.finditer(data))
    return (row for row in _rows(lines, delimiter) if row[0] > lines_read)


def write_text(table: pa.Table, target: Path) -> None:
    delimiter, header = "\t" if ".tsv" in target.name.lower() else ",", io.StringIO()
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(table.column_names)
    # Arrow quotes either all text or none.
    texts = (column.cast(pa.string()) for column in table.columns if not pa.types.is_primitive(column.type))
    quoted = any(pc.any(pc.match_substring_regex(cells, f'["\r\n,{delimiter}]')).as_py() for cells in texts)
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if quoted else "none"
    )
    step = max(_WRITTEN_CELLS // table.num_columns, _BLOCK_ROWS)

    def encoded(start: int) -> bytes:
        pyarrow.csv.write_csv(table.slice(start, step), sink := io.BytesIO(), options)
        return sink.getvalue()

    starts = range(0, len(table), 8 * step)
    with gzip.open(target, "wb", 3) if target.suffix.lower() == ".gz" else target.open("wb") as file:
        file.write(header.getvalue().encode())
        for start in track(starts, "Writing", len(starts)):
            file.writelines(run_all(encoded, range(start, min(start + starts.step, len(table)), step)))


def _unpacked(path: Path) -> bytes:
    """gzip does not record a large size, so the limit is checked against the ratio seen so far."""
    unpacked = io.BytesIO()
    try:
        with path.open("rb") as raw, gzip.open(raw) as file:
            while unpacked.write(file.read(_BLOCK_BYTES)):
                check_table_size(unpacked.tell() * path.stat().st_size // raw.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"the file is truncated or damaged ({error}).") from error
    return unpacked.getvalue()


def _head(data: bytes) -> list[str]:
    return [line[0].decode() for line in itertools.islice(_LINE.finditer(data), _HEAD_LINES)]


def _sniffed(head: list[str]) -> str:
    lines = [line.strip(" \r\n") for line in head if line.strip()]
    # One column of decimal commas looks like two, but for its header.
    if not lines or ("," not in lines[0] and all(map(_NUMBER.fullmatch, lines[1:]))):
        return _NO_SEPARATOR
    count = max(_SNIFFED_BYTES // max(map(len, lines)), _FEWEST_SNIFFED_LINES)
    dialect = clevercsv.Sniffer().sniff("\n".join(lines[:count]), delimiters=[",", ";", "\t", "|"])
    if dialect is None:
        raise ValueError("its separator is unclear. Pass delimiter=CHARACTER.")
    return dialect.delimiter or _NO_SEPARATOR


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter)
    try:
        for cells in reader:
            if any(cells := [cell.strip().strip("\ufeff\u200b") for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"a quote above line {reader.line_num} is never closed ({error}).") from error


def _header(rows: list[tuple[int, list[str]]], delimiter: str) -> tuple[int, list[str]]:
    """The header's line and names. It is the first full row, so only titles are passed over, and never data."""
    if not rows:
        raise ValueError("it is empty.")
    width = sorted(len(cells) for _, cells in rows)[len(rows) // 2]
    rows = list(itertools.dropwhile(lambda row: width > 1 and row[1][0] and not any(row[1][1:]), rows)) or rows
    above_numbers = list(itertools.takewhile(lambda row: not any(map(_NUMBER.fullmatch, row[1])), rows)) or rows[:1]
    line, names = next((row for row in above_numbers if sum(map(bool, row[1])) >= width - 1), above_numbers[-1])
    below = [cells for at, cells in rows if at > line]
    if not below:
        raise ValueError("it has a header, but no row.")
    if _is_data(names, below):
        raise ValueError(f"it has no header: line {line} holds numbers. Add a first line that names the columns.")
    if all(len(cells) == len(names) + 1 for cells in below):
        if not any(cells[-1] for cells in below):
            return line, [*names, ""]
        # R leaves out the name of its row names. With commas, the same would fit decimal commas.
        if delimiter != ",":
            return line, ["", *names]
    return line, names


def _is_data(names: list[str], below: list[list[str]]) -> bool:
    """Whole numbers can be names if they count from 0, or stand above fractions."""
    numbers = list(filter(_NUMBER.fullmatch, names))
    if len(numbers) < len(names):
        return any(re.search("[.,]", number) for number in numbers)
    if len(names) > 1 and names == list(map(str, range(len(names)))):
        return False
    above_fractions = all(any(re.search("[.,]", cell) for cell in column) for column in zip(*below, strict=False))
    return not (above_fractions and all(map(str.isdigit, names)) and max(map(int, names)) > 1)


def _without_blank_rows(table: pa.Table) -> pa.Table:
    blank = True
    for cells in table.itercolumns():
        blank = pc.and_(blank, pc.fill_null(pc.utf8_is_space(cells), True))
        if not pc.any(blank).as_py():
            return table
    return table.filter(pc.invert(blank))
