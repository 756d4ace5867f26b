"""The stated limits, which are checked before memory is taken."""

import re

from calibrant.core.memory import get_available_memory

MAX_CLASSES = 65_536
MAX_COLUMNS = 2 * MAX_CLASSES
MAX_PARAMETERS = 50_000_000
MAX_CASE_BYTES = 256 * 10**9
MAX_MODELS = 1_000
MAX_SUBGROUPS = 1_000
MAX_BINS = 1_000_000
DEFAULT_MEMORY = "512MB"
# The most memory that work on a table takes. Joining ids costs by the row, and Arrow's buffers by the column.
_PER_BYTE, _PER_CELL, _PER_ROW, _PER_COLUMN, _PER_TABLE = 6, 32, 200, 25_000, 10**8
_ALWAYS_FREE = 2 * 10**8


def check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(
            f"predictions has {count:,} classes or labels, past the limit of {MAX_CLASSES:,}. "
            "The class axis must be axis 1 of a batch, and axis 0 of a case."
        )


def check_case_size(size: int, *, in_memory: bool) -> None:
    """Refuse a case that is past the limit or, if it has to be unpacked, past the free memory."""
    if size > MAX_CASE_BYTES:
        raise ValueError(f"it unpacks to {size / 1e9:,.0f} GB, past the limit of {MAX_CASE_BYTES // 10**9} GB a case.")
    if in_memory:
        _check_free_memory(size, f"it unpacks to {size / 1e9:,.1f} GB")


def table_memory(size: int, rows: int, columns: int) -> int:
    """`size` is that of the unpacked file."""
    return _PER_TABLE + _PER_BYTE * size + _PER_CELL * rows * columns + _PER_ROW * rows + _PER_COLUMN * columns


def check_table_size(size: int, rows: int = 0, columns: int = 0) -> None:
    needed = table_memory(size, rows, columns)
    _check_free_memory(needed, f"it holds {size / 1e9:,.1f} GB or more and would need {needed / 1e9:,.1f} GB")


def _check_free_memory(needed: int, reason: str) -> None:
    if needed <= _ALWAYS_FREE:
        return
    available_bytes = get_available_memory()
    if needed > available_bytes:
        raise ValueError(f"{reason}, but only {available_bytes / 1e9:,.1f} GB of memory is free.")


def memory_bytes(memory: int | float | str) -> int:
    """Read a memory budget such as 2e9, "2GB" or "512 MiB"."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *([kmgt]?)(i?)b?", str(memory).strip().lower())
    if not match:
        raise ValueError(f'memory must be a number of bytes or a size such as "2GB", but is {memory!r}.')
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
