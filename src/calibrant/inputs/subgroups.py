"""Which rows or cases belong to each site or other sub-group."""

import re
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, to_numpy
from calibrant.core.limits import MAX_SUBGROUPS

_MISSING = "(missing)"


def subgroups_of(by: Any, count: int) -> dict[str, Array]:
    """The positions of each distinct value, in rising order. Missing values are one further sub-group."""
    values = to_numpy(by)
    if values.shape != (count,):
        raise ValueError(f"by needs one entry for each of the {count:,} rows or cases, but has shape {values.shape}.")
    if values.dtype == object:
        values = np.array([_name_of(value) for value in values.tolist()])
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > MAX_SUBGROUPS:
        raise ValueError(
            f"by has {len(distinct):,} distinct values, past the limit of {MAX_SUBGROUPS:,}. It is for a site or "
            "another category, so cut a number such as age into bands first."
        )
    if distinct.dtype.kind == "M":
        distinct = np.where(np.isnat(distinct), "", np.datetime_as_string(distinct, "auto"))
    names = np.array([_name_of(value) for value in distinct.tolist()])
    return {name: np.flatnonzero((names == name)[codes]) for name in sorted(set(names.tolist()), key=_natural_order)}


def _name_of(value: Any) -> str:
    is_missing = value is None or (str(value) == "" if isinstance(value, str) else str(value) in ("nan", "<NA>", "NaT"))
    # Whole numbers become floats in a column that has a missing value.
    return _MISSING if is_missing else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _natural_order(name: str) -> tuple[bool, list[Any]]:
    """So that "(5, 10]" comes before "(10, 20]"."""
    parts = re.split(r"(\d+(?:\.\d+)?)", name)
    return name == _MISSING, [float(part) if place % 2 else part for place, part in enumerate(parts)]
