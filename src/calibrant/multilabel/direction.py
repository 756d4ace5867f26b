"""Catch scores that point the wrong way, of which an increasing map can only make a constant."""

import statistics
from collections.abc import Sequence

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing, warn
from calibrant.labels.table import LabelTable, default_names
from calibrant.metrics.influence import auc_influence, places_of
from calibrant.metrics.intervals import quantile_for
from calibrant.metrics.runs import area_under_roc

# An AUC is clearly below 0.5 if it is below this, and this many standard errors below 0.5.
_LOW_AUC = 0.45
_STANDARD_ERRORS = 3.0
_MAX_FALSE_WARNING_RATE = 0.01
_TEST_LEVEL = 0.99
# With fewer groups, such as two sites, Student's t would leave no power against even a strong signal.
_MIN_GROUP_COUNT = 5
_PROBED_ROWS = 2000
LIKELY_CAUSE = (
    "The scores are probably those of the other class, or the targets are coded the other way round. "
    "Use the other column or 1 - p, or recode the targets."
)


def check_direction(table: LabelTable, names: Sequence[str] | None) -> None:
    """Refuse a table whose macro AUC is clearly below 0.5, and warn of single labels whose AUC is."""
    if not _may_be_reversed(table):
        return
    aucs, variances = np.array(table.for_each_label(lambda label: _auc_and_variance(table, label))).T
    scored = np.flatnonzero(~np.isnan(aucs))
    if not len(scored):
        return
    aucs = aucs[scored]
    variances = variances[scored]
    if is_clearly_low(aucs.mean(), variances.mean() / len(scored)):
        which = "macro AUC" if len(table) > 1 else "AUC"
        raise ValueError(f"The {which} is {aucs.mean():.3f}, clearly below 0.5. {LIKELY_CAUSE}")
    # Bonferroni's correction limits the rate of false warnings for the whole table.
    normal = statistics.NormalDist()
    z_score = max(-normal.inv_cdf(_MAX_FALSE_WARNING_RATE / len(scored)), _STANDARD_ERRORS)
    if (reversed_labels := scored[is_clearly_low(aucs, variances, z_score)]).size:
        named = listing(np.array(names or default_names(len(table)))[reversed_labels])
        warn(f"These labels have an AUC clearly below 0.5: {named}. {LIKELY_CAUSE}")


def is_clearly_low(auc: Array, variance: Array, z_score: float = _STANDARD_ERRORS) -> Array:
    """`variance` is that of the AUC of random scores."""
    return (auc < _LOW_AUC) & (0.5 - auc > z_score * np.sqrt(variance))


def _may_be_reversed(table: LabelTable) -> bool:
    """Means over some rows are far cheaper than an AUC, and usually show that there is nothing to look for."""
    some = table if table.binned else table.part(columns=slice(None, None, max(table.size // _PROBED_ROWS, 1)))
    weights = some.weights()
    positives = weights * (some.targets == 1)
    mean_of_all, mean_of_positives = (np.vecdot(one, some.scores) / one.sum(axis=1) for one in (weights, positives))
    return bool((mean_of_positives < mean_of_all).any() or np.isnan(mean_of_positives).all())


def _auc_and_variance(table: LabelTable, label: int) -> tuple[float, float]:
    scores, is_positive, weight = table.cells(label)
    auc = area_under_roc(scores, is_positive, weight)
    # Only a low AUC can lead to a claim, so the others do not need the slower variance for groups.
    group_ids = table.units_of(label) if table.units is not None and auc < 0.5 else None
    return auc, estimate_null_variance(scores, is_positive, weight, group_ids)


def estimate_null_variance(scores: Array, is_positive: Array, weight: Array | None, group_ids: Array | None) -> float:
    """Return the variance of the AUC of uninformative scores, allowing for correlation within `group_ids`."""
    weights = np.ones(len(scores)) if weight is None else weight
    positive_weight = weights[is_positive].sum(dtype=np.float64)
    negative_weight = weights[~is_positive].sum(dtype=np.float64)
    variance = variance_by_chance(positive_weight, negative_weight)
    if group_ids is None or not (positive_weight and negative_weight):
        return variance
    distinct_ids, group_indices = np.unique(group_ids, return_inverse=True)
    if len(distinct_ids) == len(scores):
        return variance
    influence = auc_influence(places_of(scores, is_positive.view(np.int8), weight))[1]
    group_influence = np.bincount(group_indices, weights * influence)
    group_count = min(len(np.unique(group_indices[is_member])) for is_member in (is_positive, ~is_positive))
    # The variance is itself estimated from `group_count` groups, which Student's t accounts for.
    inflation = (quantile_for(_TEST_LEVEL, max(group_count, _MIN_GROUP_COUNT)) / quantile_for(_TEST_LEVEL)) ** 2
    # One group for each observation is the worst case.
    max_variance = max(variance_by_chance(group_count, group_count), variance)
    return float(np.clip(inflation * (group_influence @ group_influence), variance, max_variance))


def variance_by_chance(positives: float, negatives: float) -> float:
    """That of the AUC of random scores."""
    return (positives + negatives + 1) / (12 * positives * negatives)
