"""What a review returns: the queue of cases, and the table of their structures."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.core.errors import listing
from calibrant.core.rows import as_frame, table_rows, without_nan
from calibrant.core.saving import Json
from calibrant.core.text import cell, text_table
from calibrant.review.conformal import cases_needed
from calibrant.review.promises import Estimates, Promises
from calibrant.review.table import Table, structure_names

_PRINTED_ROWS = 15
_MOST_NAMED = 50
# By the number of axes: the unit, and how many square or cubic millimetres it has.
_UNITS = {2: ("mm2", 1), 3: ("mL", 1000)}


@dataclass(frozen=True, eq=False, repr=False)
class Review:
    """Cases in the order in which to check them. `print` it, or use `rows`, `to_dict`, `to_json` or `to_frame`.

    Attributes:
        level: The share of familiar cases in which each interval and bound holds.
        tables: "per_case" and "per_structure", each with the lowest expected Dice first.
        remarks: What the figures do not cover.
    """

    level: float
    tables: dict[str, list[Json]]
    remarks: list[str]

    @property
    def sentence(self) -> str:
        cases, units = self.rows(), sorted({row["unit"] for row in self.rows("per_structure")})
        sizes = "voxels, since no spacing is known" if units == ["voxels"] else " or ".join(units)
        text = f"{len(cases):,} case{'' if len(cases) == 1 else 's'}, with sizes in {sizes}."
        if all(row["volume_low"] is None for row in self.rows("per_structure")):
            return text
        return f"{text} Each interval and bound holds in about {100 * self.level:g}% of cases like those of the fit."

    def rows(self, table: str = "per_case") -> list[Json]:
        """A table as a list of dicts, with None where there is no bound."""
        if table not in self.tables:
            raise ValueError(f"A review has no {table!r} table, only {list(self.tables)}.")
        return self.tables[table]

    def to_dict(self) -> Json:
        return {"level": self.level, "sentence": self.sentence, "remarks": self.remarks, **self.tables}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def to_frame(self, table: str = "per_case", backend: str = "pandas") -> Any:
        """One table as a data frame of "pandas", "polars" or "pyarrow"."""
        return as_frame(self.rows(table), backend)

    def __str__(self) -> str:
        rows = [
            {"case": row["case"], "expected Dice": row["dice"], "at least": row["dice_low"], "unusual": row["reason"]}
            for row in self.rows()
        ]
        return "\n".join([text_table(rows, _PRINTED_ROWS), "", self.sentence, *map(cell, self.remarks)])

    def __repr__(self) -> str:
        return str(self)


def review_of(
    promises: Promises,
    table: Table,
    names: Sequence[str] | None,
    level: float,
    background: int | None,
) -> Review:
    reasons = promises.reasons(table, names)
    is_unusual = list(map(bool, reasons))
    estimates = promises.estimates(table, level, background)
    # Conformal bounds assume that a case is exchangeable with the fitting cases.
    reported = estimates.drop_bounds(is_unusual)
    cases = [key.name for key in table.keys]
    per_case = {"case": cases, "dice": reported.case_dice, "dice_low": reported.case_dice_low}
    per_case |= {"unusual": is_unusual, "reason": reasons}

    classes = [row for row in range(len(promises.structures)) if row != background]
    units, factors = zip(*(_unit_of(geometry.spacing) for geometry in table.geometries), strict=True)
    estimate, low, high, drawn = (
        (voxels[:, classes] * np.array(factors)[:, None]).ravel()
        for voxels in (*reported.volumes, table.predicted.drawn)
    )
    per_structure = {
        "case": np.repeat(np.array(cases, object), len(classes)),
        "class": [names[row] if names else row for row in classes] * len(cases),
        "volume": estimate,
        "volume_low": low,
        "volume_high": high,
        "volume_drawn": drawn,
        "unit": np.repeat(units, len(classes)),
        "dice": reported.dice[:, classes].ravel(),
        "dice_low": reported.dice_low[:, classes].ravel(),
        "unusual": np.repeat(is_unusual, len(classes)),
    }
    tables = {
        title: sorted(without_nan(table_rows(columns)), key=lambda row: row["dice"])
        for title, columns in (("per_case", per_case), ("per_structure", per_structure))
    }
    remarks = [
        promises.too_few(level) or _rare_structures(promises, estimates, classes, names, level),
        unusual_remark([(row["case"], row["reason"]) for row in tables["per_case"] if row["unusual"]]),
        _left_out(background, names),
    ]
    return Review(level, tables, list(filter(None, remarks)))


def _left_out(background: int | None, names: Sequence[str] | None) -> str:
    if background is None or (names and names[background].lower() == "background"):
        return ""
    name = names[background] if names else f"Class {background}"
    return f"{name} is taken for the background and left out. To review it too, pass background=None (--background -1)."


def unusual_remark(cases: Sequence[tuple[str, str]]) -> str:
    """From the names of unusual cases, each with its reason."""
    if not cases:
        return ""
    by_reason = defaultdict(list)
    for name, reason in cases:
        by_reason[reason].append(name)
    named = "; ".join(f"{listing(names, _MOST_NAMED)} ({reason})" for reason, names in by_reason.items())
    count = "1 case is" if len(cases) == 1 else f"{len(cases):,} cases are"
    return (
        f"{count} unlike those of the fit (out of distribution), so no interval, bound or mask is guaranteed: {named}."
    )


def _rare_structures(
    promises: Promises, found: Estimates, classes: Sequence[int], names: Sequence[str] | None, level: float
) -> str:
    are_missing = {
        "volume interval": np.isnan(found.volumes.low).any(axis=0),
        "Dice bound": np.isnan(found.dice_low).any(axis=0),
        "sensitive mask": [structure.count < cases_needed(level) for structure in promises.structures],
    }
    names, parts = structure_names(names, len(promises.structures)), []
    for what, is_missing in are_missing.items():
        if rare := [names[row] for row in classes if is_missing[row]]:
            parts.append(f"no {what} for {listing(rare)}")
    if not parts:
        return ""
    return (
        f"A level of {level:g} needs {cases_needed(level)} fitting cases that have the structure, "
        f"so there is {'; and '.join(parts)}."
    )


def _unit_of(spacing: tuple[float, ...] | None) -> tuple[str, float]:
    """The unit of a case's sizes, and its voxel in that unit."""
    if spacing is None or len(spacing) not in _UNITS:
        return "voxels", 1.0
    unit, size = _UNITS[len(spacing)]
    return unit, math.prod(spacing) / size
