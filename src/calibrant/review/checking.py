"""Given labels, count the coverage of each interval, bound and mask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing
from calibrant.core.saving import Json
from calibrant.review.conformal import Bounds
from calibrant.review.dice import true_case_dice
from calibrant.review.masks import sensitivity_index
from calibrant.review.promises import Promises
from calibrant.review.table import LabelledTable

# The probability that any guarantee is reported as violated on in-distribution cases.
_FALSE_ALARM_RATE = 0.01
_CASE_DICE = "Dice bound of the case"


class _Guarantee(NamedTuple):
    """`margins` is (cases, classes): not negative where the bound held, and NaN where there was none."""

    margins: Array
    bounds: Sequence[Bounds]  # for each class, the fitting scores that the bound came from


def check_promises(
    promises: Promises,
    table: LabelledTable,
    names: Sequence[str] | None,
    background: int | None,
    level: float,
    sensitivity: float,
) -> tuple[list[Json], str]:
    """Return a row for each guarantee and structure, and a summary.

    Out-of-distribution cases count with the bounds that they would have had, so that a shift shows as low coverage.
    """
    classes = [index for index in range(len(promises.structures)) if index != background]
    guarantees = _compute_margins(promises, table, classes, background, level, sensitivity)
    pooled_rows = [_build_row(name, "all", guarantee.margins) for name, guarantee in guarantees.items()]
    class_rows = [
        _build_row(name, names[class_index] if names else str(class_index), guarantee.margins[:, column])
        for name, guarantee in guarantees.items()
        if name != _CASE_DICE
        for column, class_index in enumerate(classes)
    ]
    checked_rows = [row for row in pooled_rows if row["checked"]]
    coverages = [f"{row['promise']} {row['held']:.1%} of {row['checked']:,}" for row in checked_rows]
    text = promises.too_few(level) or (
        f"How often the reviewer's promises held, at a level of {level:g} and a sensitivity of {sensitivity:g}: "
        f"{'; '.join(coverages)}. {_format_verdict(checked_rows, guarantees, table.units, level)}"
    )
    unusual_count = sum(map(bool, promises.reasons(table, names)))
    return pooled_rows + class_rows, f"{text} Unusual cases: {unusual_count:,} of {len(table.keys):,}."


def _compute_margins(
    promises: Promises,
    table: LabelledTable,
    classes: Sequence[int],
    background: int | None,
    level: float,
    sensitivity: float,
) -> dict[str, _Guarantee]:
    estimates = promises.estimates(table, level, background)
    target_sums = table.truth
    is_predicted = table.predicted.drawn > 0
    true_volumes = np.where(target_sums.labelled > 0, target_sums.true, np.nan)
    volume_margins = np.minimum(true_volumes - estimates.volumes.low, estimates.volumes.high - true_volumes)
    dice_margins = np.where(is_predicted, target_sums.dice - estimates.dice_low, np.nan)
    highest_bins = np.where(target_sums.true > 0, table.highest_bins[..., sensitivity_index(sensitivity)], np.nan)
    mask_margins = highest_bins - promises.mask_bins(sensitivity, level)
    background_index = -1 if background is None else background
    case_margins = true_case_dice(target_sums.dice)[:, background_index] - estimates.case_dice_low
    case_margins[~is_predicted[:, classes].any(axis=1)] = np.nan
    structures = [promises.structures[index] for index in classes]
    return {
        "volume interval": _Guarantee(
            volume_margins[:, classes], [structure.volume.errors for structure in structures]
        ),
        "Dice bound": _Guarantee(dice_margins[:, classes], [structure.dice.shortfalls for structure in structures]),
        "sensitive mask": _Guarantee(mask_margins[:, classes], [structure.masks for structure in structures]),
        _CASE_DICE: _Guarantee(case_margins[:, None], [promises.shortfalls[background_index]]),
    }


def _format_verdict(rows: Sequence[Json], guarantees: dict[str, _Guarantee], group_ids: Array, level: float) -> str:
    if not rows:
        return "No case has a bound to check."
    # Bonferroni's correction.
    alpha = _FALSE_ALARM_RATE / len(rows)
    limits = {
        row["promise"]: _compute_min_coverage(guarantees[row["promise"]], group_ids, level, alpha) for row in rows
    }
    violated = [row["promise"] for row in rows if row["held"] < limits[row["promise"]]]
    if violated:
        return f"Even allowing for chance, these do not hold here: {listing(violated)}. Fit on cases like these."
    min_coverage = min(limits.values())
    return (
        f"At this sample size, coverage as low as {min_coverage:.0%} could be chance, so no violation is significant."
    )


def _compute_min_coverage(guarantee: _Guarantee, group_ids: Array, level: float, alpha: float) -> float:
    """Return the `alpha` quantile of the pooled coverage if the classes all fail together, which is the worst case."""
    is_checked = ~np.isnan(guarantee.margins)
    quantiles = [
        _compute_coverage_quantile(bounds, len(np.unique(group_ids[case_mask])), level, alpha) if case_mask.any() else 0
        for bounds, case_mask in zip(guarantee.bounds, is_checked.T, strict=True)
    ]
    return float(np.average(quantiles, weights=is_checked.sum(axis=0)))


def _compute_coverage_quantile(bounds: Bounds, group_count: int, level: float, alpha: float) -> float:
    """The number of new groups that a split conformal bound covers has a beta-binomial distribution."""
    from scipy.special import betaln

    rank = bounds.get_rank(level)
    covered = np.arange(group_count + 1)
    missed = group_count - covered
    log_weights = betaln(covered + rank, missed + bounds.count + 1 - rank) - betaln(covered + 1, missed + 1)
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
    return int(cumulative.searchsorted(alpha * cumulative[-1])) / group_count


def _build_row(promise: str, class_name: str, margins: Array) -> Json:
    checked = margins[~np.isnan(margins)]
    held = float(np.mean(checked >= 0)) if checked.size else None
    return {"promise": promise, "class": class_name, "checked": checked.size, "held": held}
