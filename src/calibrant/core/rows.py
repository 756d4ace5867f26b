"""Results as lists of rows, each a dict of plain values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from calibrant.core.saving import Json, plain


def table_rows(columns: Mapping[str, Any]) -> list[Json]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(plain, columns.values()), strict=True)]


def without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_frame(rows: Sequence[Json], backend: Any) -> Any:
    import narwhals

    return narwhals.from_dict({key: [row[key] for row in rows] for key in rows[0]}, backend=backend).to_native()
