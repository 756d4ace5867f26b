"""Soft yes/no targets as weighted hard ones: a yes with the weight of its share, and a no with the rest."""

import math
from collections.abc import Sequence

from calibrant.backend.arrays import Array, cast, namespace
from calibrant.backend.operations import gather, where_true
from calibrant.labels.table import LabelTable


def share_of_yes(codes: Sequence[Array]) -> Array:
    """From each rater's codes. NaN where none has given one."""
    xp, stacked = namespace(codes[0]), namespace(codes[0]).stack(list(codes))
    given = cast((stacked >= 0).sum(0), "float32")
    return xp.where(given > 0, cast((stacked == 1).sum(0), "float32") / given.clip(1, None), math.nan)


def with_shares(table: LabelTable, shares: Array) -> LabelTable:
    """The table's scores with the (L, n) shares for targets. A column that is split keeps its unit."""
    xp, shares = namespace(shares), cast(shares, "float32")
    if bool((is_outside := (shares < 0) | (shares > 1)).any()):
        raise ValueError(f"Shares must lie in [0, 1], but one is {float(shares[is_outside][0]):g}.")
    is_given, is_split = shares == shares, (shares > 0) & (shares < 1)
    # Each cell is a yes if it has any share of that. The columns that also have a no come again.
    again = where_true(xp.any(is_split, axis=0))
    targets = xp.concat(
        [cast(shares > 0, "int8") - cast(~is_given, "int8"), cast(gather(is_split, again), "int8") - 1], axis=1
    )
    weight = xp.concat([xp.where(is_split, shares, 1.0), gather(xp.where(is_split, 1 - shares, 1.0), again)], axis=1)

    def repeated(array: Array) -> Array:
        return xp.concat([array, gather(array, again)], axis=-1)

    weight = weight if table.weight is None else weight * repeated(table.weight)
    return LabelTable(repeated(table.scores), targets, weight, None if table.units is None else repeated(table.units))
