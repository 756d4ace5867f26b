"""Results as plain text."""

import math
from collections.abc import Mapping, Sequence

_FEWEST_DIGITS, _MOST_DIGITS = 4, 8


def cell(value: object, digits: int = 5) -> str:
    """A value as tables show it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, float):
        return f"{value:z.{digits}f}" if abs(value) < 100 else f"{value:,.0f}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    # Names come from files, and must not steer a terminal.
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def digits_for(value: float) -> int:
    """Four decimals, or more where a small value would otherwise show fewer than three digits of its own.

    >>> digits_for(0.5), digits_for(0.0064), digits_for(0.00012)
    (4, 5, 6)
    """
    if not 0 < value < 1:
        return _FEWEST_DIGITS
    return min(max(_FEWEST_DIGITS, 2 - math.floor(math.log10(value))), _MOST_DIGITS)


def span(low: float, high: float, digits: int = 5) -> str:
    return "-" if math.isnan(low) else f"{cell(low, digits)} to {cell(high, digits)}"


def text_table(rows: Sequence[Mapping[str, object]], most: int | None = None) -> str:
    """Align rows that share their keys: numbers to the right, text to the left."""
    shown, columns = rows[:most], []
    for key in rows[0]:
        texts = [cell(key), *(cell(row[key]) for row in shown)]
        align = str.ljust if any(isinstance(row[key], str) for row in shown) else str.rjust
        columns.append([align(text, max(map(len, texts))) for text in texts])
    lines = ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
    if len(shown) < len(rows):
        lines.append(f"... and {len(rows) - len(shown):,} more")
    return "\n".join(lines)
