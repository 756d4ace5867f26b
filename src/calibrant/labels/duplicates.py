"""Merge exact duplicates of rows, as oversampling creates them, so that each counts as one observation."""

from dataclasses import replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.duplicates import group_duplicate_rows, is_discrete
from calibrant.labels.table import LabelTable

_SAMPLE_ROWS = 4096
_SAMPLE_LABELS = 16
# Fewer repeated rows than this are ties from rounding, or too few to affect a fit.
_MIN_REPEAT_FRACTION = 0.1


def merge_duplicates(table: LabelTable) -> LabelTable:
    """Return `table` with each set of identical rows as one weighted row, and with a typical row weight of at most 1.

    Relative weights are preserved, so a weight of 2 is equivalent to two copies. Discrete scores, histograms and soft
    targets are returned unchanged, since their repeats are independent observations.
    """
    if table.binned or (table.weight is not None and len(table.weight) > 1):
        return table
    sample = table.part(slice(None, None, -(-len(table) // _SAMPLE_LABELS)))
    if table.size > _SAMPLE_ROWS:
        sample = sample.part(columns=np.random.default_rng(0).choice(table.size, _SAMPLE_ROWS, replace=False))
    # A mask value would absorb the other labels' scores in the sum.
    score_sums = np.arcsinh(sample.scores).sum(axis=0, dtype=np.float64)
    has_repeats = len(np.unique(score_sums)) < (1 - _MIN_REPEAT_FRACTION) * sample.size
    if table.weight is None and not has_repeats:
        return table
    if is_discrete(sample.scores, sample.targets):
        return table
    if has_repeats:
        table = _merge_identical_rows(table)
    if table.weight is None:
        return table
    labelled_weights = table.weight[0, table.targets.max(axis=0) >= 0]
    return replace(table, weight=table.weight / estimate_copy_count(labelled_weights))


def estimate_copy_count(weights: Array) -> float:
    """Return the geometric mean of positive `weights`, or 1 if that is larger. A few large weights barely affect it."""
    return max(float(np.exp(np.log(weights).sum() / max(len(weights), 1))), 1)


def _merge_identical_rows(table: LabelTable) -> LabelTable:
    group_ids = table.units
    if group_ids is not None and len(np.unique(group_ids)) == table.size:
        group_ids = None
    # Equal rows of different groups are independent observations.
    row_keys = table.targets if group_ids is None else np.vstack([table.targets, group_ids])
    row_ids = group_duplicate_rows(table.scores, row_keys)
    if row_ids is None:
        return table
    first_rows = np.unique(row_ids, return_index=True)[1]
    weight = np.bincount(row_ids, None if table.weight is None else table.weight[0]).astype(np.float64)
    return LabelTable(
        scores=table.scores.take(first_rows, axis=1),
        targets=table.targets.take(first_rows, axis=1),
        weight=weight[None],
        units=None if group_ids is None else group_ids[first_rows],
    )
