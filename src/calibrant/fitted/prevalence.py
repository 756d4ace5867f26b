"""The share of each class or label for which a map is calibrated, and the shares that a user asks for instead."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number, listing, warn
from calibrant.core.rows import without_nan
from calibrant.core.saving import Json
from calibrant.fitted.maps import TileMap

# Shares that were typed with two decimals, such as 0.33 three times, miss 1 by this.
_SUM_SLACK = 0.011
_LOST_PROMISES = {"order": "the top class", "argmax": "the top class", "decision": "the side of 0.5"}


def saved_prevalence(fitted: TileMap) -> Json:
    return {} if fitted.prevalence is None else {"prevalence": without_nan(fitted.prevalence.tolist())}


def read_prevalence(saved: Json, count: int) -> Array | None:
    if "prevalence" not in saved:
        return None
    # A label of a version 1 file has none until it is given one.
    shares = np.array(saved["prevalence"], np.float64)
    if shares.shape != (count,) or ((shares < 0) | (shares > 1)).any():
        raise ValueError(f"prevalence must be {count} shares")
    return shares


def named_prevalence(fitted: TileMap) -> dict[str, float] | None:
    if fitted.prevalence is None:
        return None
    shares = zip(fitted.shown_names, fitted.prevalence.tolist(), strict=True)
    return {name: share for name, share in shares if not np.isnan(share)}


def by_position(fitted: TileMap, given: Any, argument: str) -> dict[int, Any]:
    """Values that were given as a dict by name or position, or as a list for all classes or labels."""
    names, kind = fitted.shown_names, "labels" if fitted.per_label else "classes"
    if not (isinstance(given, Mapping) or hasattr(given, "iloc")):
        if np.shape(given) != (len(names),):
            raise ValueError(
                f"{argument} needs a number for each of the {kind} {listing(names)}, or else names beside its numbers."
            )
        return dict(enumerate(np.asarray(given).tolist()))
    positions = {str(position): position for position in range(len(names))}
    positions |= {name: position for position, name in enumerate(names)}
    if unknown := [key for key in given.keys() if str(key) not in positions]:  # noqa: SIM118
        raise ValueError(f"{argument} has the {kind} {listing(unknown)}, but there are only {listing(names)}.")
    return {positions[str(key)]: value for key, value in given.items()}


def old_and_new(fitted: TileMap, prevalence: Any, old: Any) -> tuple[Array, Array]:
    """The shares before and after. Those of a label that is left alone are equal, and NaN if they are unknown."""
    unknown = np.full(fitted.classes, np.nan)
    before = unknown if fitted.prevalence is None else fitted.prevalence
    if old is not None:
        before = _updated(fitted, before, old, "old_prevalence")
    if not fitted.per_label and np.isnan(before).any():
        raise _lacks_old_shares(fitted.shown_names)
    after = _updated(fitted, before, prevalence, "prevalence")
    names, is_moved = np.array(fitted.shown_names), (after != before) & ~np.isnan(after)
    if (is_unknown := is_moved & np.isnan(before)).any():
        raise _lacks_old_shares(names[is_unknown])
    if (is_lone := is_moved & (after > 0) & np.isin(before, (0, 1))).any():
        raise ValueError(
            f"The fitting data had no {listing(names[is_lone])}, or nothing else, so it cannot show how another "
            "prevalence changes those probabilities."
        )
    if fitted.keeps:
        warn(f"At another prevalence, the calibrator no longer keeps {_LOST_PROMISES[fitted.keeps]}.")
    return before, after


def _lacks_old_shares(names: Any) -> ValueError:
    return ValueError(
        f"This calibrator was saved without the prevalence of its fitting data. Give that of {listing(names)} too, "
        "with old_prevalence=SHARES, or fit it again."
    )


def _updated(fitted: TileMap, shares: Array, given: Any, argument: str) -> Array:
    is_binary = fitted.classes == (1 if fitted.per_label else 2)
    if is_binary and not isinstance(given, Mapping) and np.ndim(given) == 0:
        given = {fitted.shown_names[-1]: given}
    values, shares = by_position(fitted, given, argument), shares.copy()
    for position, value in values.items():
        check_number(f"The {argument} of {fitted.shown_names[position]!r}", value, 0, 1, strict=True)
        shares[position] = value
    if fitted.per_label:
        return shares
    others = np.delete(np.arange(fitted.classes), list(values))
    total, has_others = sum(values.values()), shares[others].sum() != 0
    if total >= 1 if has_others else abs(total - 1) > _SUM_SLACK:
        raise ValueError(f"The shares of all classes must sum to 1, but those in {argument} sum to {total:g}.")
    if has_others:
        shares[others] = (1 - total) * (shares[others] / shares[others].sum() if len(others) > 1 else 1)
    return shares / shares.sum()
