"""The few cases that carry much of the loss, as cases with corrupt labels do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.folds import CaseKey
from calibrant.evaluation.verdict.remaining import Finding

# The median absolute deviation of fewer cases is too noisy.
_MIN_CASE_COUNT = 8
_MIN_Z_SCORE = 3.0
_MIN_RATIO_TO_MEDIAN = 2.5
_MAD_TO_STANDARD_DEVIATION = 1.4826
# More outliers than this fraction are a sub-population.
_MAX_CASE_FRACTION = 1 / 3
_MIN_LOSS_FRACTION = 0.2


@dataclass(frozen=True)
class Outliers:
    """Cases whose NLL is far above that of the others.

    Attributes:
        cases: Their names, by decreasing NLL.
        loss_fraction: Their fraction of the summed NLL.
        explain_miscalibration: Whether there are findings, none of which remains without these cases.
    """

    cases: tuple[str, ...]
    loss_fraction: float
    explain_miscalibration: bool


def find_outliers(
    keys: Sequence[CaseKey],
    losses: Array,
    weights: Array,
    findings: Sequence[Finding],
    check_subset: Callable[[Array], list[Finding]],
) -> Outliers | None:
    """Return the outliers if they carry much of the loss or explain the `findings`, and otherwise None.

    Args:
        losses: The summed NLL of each case.
        weights: The total weight of each case.
        check_subset: Returns the findings for the cases that a boolean mask selects.
    """
    if len(keys) < _MIN_CASE_COUNT:
        return None
    log_nlls = np.log(np.maximum(losses / weights, np.finfo(float).tiny))
    deviations = log_nlls - np.median(log_nlls)
    scale = _MAD_TO_STANDARD_DEVIATION * np.median(abs(deviations))
    is_outlier = deviations > max(_MIN_Z_SCORE * scale, np.log(_MIN_RATIO_TO_MEDIAN))
    if not 0 < is_outlier.mean() <= _MAX_CASE_FRACTION:
        return None
    loss_fraction = float(losses[is_outlier].sum() / losses.sum())
    explain_miscalibration = bool(findings) and not _get_signatures(findings) & _get_signatures(
        check_subset(~is_outlier)
    )
    if loss_fraction < _MIN_LOSS_FRACTION and not explain_miscalibration:
        return None
    ranking = np.argsort(-log_nlls, kind="stable")[: is_outlier.sum()]
    return Outliers(tuple(keys[index].name for index in ranking), loss_fraction, explain_miscalibration)


def _get_signatures(findings: Sequence[Finding]) -> set[tuple[str, str | None, bool]]:
    return {(finding.kind, finding.name, finding.observed > finding.expected) for finding in findings}
