"""Exclude masked cells and isolated gross errors from a fit, so that no single row determines its result."""

from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import LOG_ZERO, logit, sigmoid
from calibrant.labels.histograms import Ranges, ranges_of
from calibrant.labels.reading import MASKED_SCORE, LabelReader, filled
from calibrant.labels.table import MISSING, LabelTable
from calibrant.multilabel.logistic import ROUGH, Logistic
from calibrant.multilabel.scale import Scale

# For each label and class. More errors than this in one tail are evidence of a heavy tail, which the fit must follow.
_MAX_OUTLIERS = 3
# A candidate's gap to the first non-candidate of its class, relative to that cell's distance from the class median.
_MIN_RELATIVE_GAP = 0.75
_MAX_P_VALUE = 0.002
# Finite scores below the mask threshold are ordinary scores if their positives exceed this fraction of all cells.
_MAX_MASKED_ERROR_RATE = 0.01
_MAX_ITER = 30


@dataclass(frozen=True, eq=False)
class CellFilter:
    """Per-label score limits of shape (L, 1). Cells beyond them are excluded."""

    min_score: Array
    min_positive_score: Array
    max_negative_score: Array

    def find_excluded(self, table: LabelTable) -> Array:
        is_masked = (table.targets >= 0) & (table.scores < self.min_score)
        is_low_positive = (table.targets == 1) & (table.scores < self.min_positive_score)
        is_high_negative = (table.targets == 0) & (table.scores > self.max_negative_score)
        return is_masked | is_low_positive | is_high_negative


def exclude_cells(table: LabelTable, ranges: Ranges, is_excluded: Array) -> tuple[LabelTable, Ranges]:
    """Return a copy of `table` whose excluded cells are missing, and the ranges of the remaining cells."""
    remaining = filled(replace(table, targets=np.where(is_excluded, np.int8(MISSING), table.targets)), LabelReader())
    narrowed = ranges_of(remaining)
    assert narrowed is not None
    # Evenly spaced cells of a histogram are not a sample of the scores, so the original probes are reused.
    return remaining, replace(narrowed, probes=ranges.probes)


def fit_cell_filter(table: LabelTable, ranges: Ranges, input_type: str) -> CellFilter | None:
    """Return the filter for the masked cells and outliers of `table`, which may be a histogram; None if it has none."""
    min_score = _find_mask_threshold(table, ranges)
    is_masked = table.scores < min_score
    if is_masked.any():
        table, ranges = exclude_cells(table, ranges, is_masked)
    is_outlier = _find_candidates(table, input_type)
    labels = np.flatnonzero(is_outlier.any(axis=1))
    if len(labels):
        is_outlier[labels] = _test_candidates(table.part(labels), ranges.select(labels), is_outlier[labels], input_type)
    if not (is_masked.any() or is_outlier.any()):
        return None
    min_positive_score = _find_lower_limit(table.scores, table.targets == 1, is_outlier)
    max_negative_score = -_find_lower_limit(-table.scores, table.targets == 0, is_outlier)
    return CellFilter(min_score, min_positive_score, max_negative_score)


def _find_mask_threshold(table: LabelTable, ranges: Ranges) -> Array:
    threshold = ranges.compute_mask_threshold()[:, None]
    if (ranges.low >= LOG_ZERO).all():
        return threshold
    weights = table.weights()
    is_error = (table.targets == 1) & (table.scores < threshold) & (table.scores > MASKED_SCORE)
    max_error_weight = np.maximum(_MAX_MASKED_ERROR_RATE * weights.sum(axis=1), _MAX_OUTLIERS)
    threshold[np.vecdot(weights, is_error) > max_error_weight] = MASKED_SCORE
    return threshold


def _find_candidates(table: LabelTable, input_type: str) -> Array:
    """Flag cells that are isolated from their class and lie in the outer quartile of the other class."""
    is_candidate = np.zeros(table.scores.shape, bool)
    positives = _SortedClass.from_table(table, 1)
    negatives = _SortedClass.from_table(table, 0)
    for target, sign, same, other in ((1, 1, positives, negatives), (0, -1, negatives, positives)):
        # After multiplication by `sign`, the errors of either class are its lowest values.
        extreme, reference, median, quartile = (
            sign * _to_linear_scale(scores, input_type)
            for scores in (
                same.take_rank(np.zeros_like(same.counts), sign),
                same.take_rank(np.minimum(same.counts // 2, _MAX_OUTLIERS), sign),
                same.take_rank(same.counts // 2, sign),
                other.take_rank(other.counts // 4, sign),
            )
        )
        limit = np.minimum(reference - _MIN_RELATIVE_GAP * (median - reference), quartile)
        labels = np.flatnonzero((extreme <= limit) & (extreme < reference))
        if not len(labels):
            continue
        subset = table.part(labels)
        values = sign * _to_linear_scale(subset.scores, input_type)
        is_beyond_limit = (values <= limit[labels, None]) & (values < reference[labels, None])
        is_candidate[labels] |= is_beyond_limit & (subset.targets == target) & (subset.weights() <= _MAX_OUTLIERS)
    return is_candidate


@dataclass(frozen=True, eq=False)
class _SortedClass:
    scores: Array  # (L, n): one class's scores in ascending order, then infinity
    counts: Array

    @classmethod
    def from_table(cls, table: LabelTable, target: int) -> _SortedClass:
        is_member = table.targets == target
        scores = np.where(is_member, table.scores, np.inf)
        scores.sort(axis=1)
        return cls(scores, np.count_nonzero(is_member, axis=1))

    def take_rank(self, ranks: Array, sign: int) -> Array:
        """Return each label's score at `ranks`, counted from the top if `sign` is -1; NaN if the class is empty."""
        columns = ranks if sign == 1 else self.counts - 1 - ranks
        return np.where(self.counts > 0, self.scores[np.arange(len(ranks)), columns], np.nan)


def _to_linear_scale(scores: Array, input_type: str) -> Array:
    scores = scores.astype(np.float64)
    return logit(scores).clip(LOG_ZERO, -LOG_ZERO) if input_type == "probs" else scores


def _test_candidates(table: LabelTable, ranges: Ranges, is_candidate: Array, input_type: str) -> Array:
    """Flag the candidates that are implausible under Platt scaling fitted without them.

    The p-value is the expected number of cells with the candidate's target and a score at least as extreme.
    """
    remaining, remaining_ranges = exclude_cells(table, ranges, is_candidate)
    scale = Scale.fit(input_type, remaining_ranges)
    family = Logistic(False, False, scale, scale.compute_spread(remaining_ranges), _MAX_ITER)
    theta = family.solve(remaining, *family.create_vague_prior(), ROUGH).theta
    logits = theta[:, :1] * scale(table.scores.astype(np.float64)) + theta[:, 1:]
    weights = table.weights()
    is_outlier = np.zeros_like(is_candidate)
    for label, column in np.argwhere(is_candidate).tolist():
        target_logits = logits[label] if table.targets[label, column] else -logits[label]
        is_as_extreme = target_logits <= target_logits[column]
        p_value = np.vecdot(weights[label, is_as_extreme], sigmoid(target_logits[is_as_extreme]))
        is_outlier[label, column] = p_value < _MAX_P_VALUE
    return is_outlier


def _find_lower_limit(scores: Array, is_member: Array, is_outlier: Array) -> Array:
    """Return the midpoint between one class's highest outlier and its lowest inlier, or -inf without outliers."""
    highest_outlier = np.where(is_member & is_outlier, scores, -np.inf).max(axis=1, keepdims=True)
    lowest_inlier = np.where(is_member & ~is_outlier, scores, np.inf).min(axis=1, keepdims=True)
    midpoint = highest_outlier.astype(np.float64) / 2 + lowest_inlier / 2
    return np.where(np.isfinite(highest_outlier), midpoint, -np.inf)
