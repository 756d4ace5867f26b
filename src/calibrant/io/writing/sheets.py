"""CSV files that are made to be opened in a spreadsheet."""

import csv
import io
from collections.abc import Sequence

from calibrant.core.saving import Json

# A spreadsheet runs a cell that starts with one of these, even if it is quoted.
_FORMULA_STARTS = ("=", "+", "-", "@")
_DIGITS = 6


def sheet_bytes(rows: Sequence[Json]) -> bytes:
    """Excel needs a byte order mark to read UTF-8, and other programs trip on one, so ASCII has none."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([list(rows[0]), *(map(_as_cell, row.values()) for row in rows)])
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "replace")


def _as_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return round(value, _DIGITS) if isinstance(value, float) else value
