"""Detect masked logits, such as `-inf`, -1e4 or `finfo.min`, and give them probability 0."""

from collections.abc import Collection, Sequence

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.inputs.checks import ROW_PROBES, TOLERANCE

# Lower scores, `-inf` included, are clipped to this value. It is a mask on any scale.
MASK_SCORE = -1e30
# On the scale of logits, a score up to this value is a mask. -1e4 rounds to -9984 in bfloat16.
_MAX_MASKED_LOGIT = -5000.0
_MIN_UNMASKED_LOGIT = -500.0
_MAX_MEDIAN_ABS_LOGIT = 50.0
# Fewer true labels at a finite mask value than this count, or this fraction of all, are taken for label errors.
_MIN_FLOOR_COUNT = 5
_MIN_FLOOR_FRACTION = 0.005


def is_logit_scale(scores: Array) -> bool:
    """Return whether one model's (L, n) binary scores can be logits: signed, and small unless they are masked."""
    sample = scores[:, :: max(scores.shape[1] // ROW_PROBES, 1)]
    unmasked = sample[sample > _MAX_MASKED_LOGIT]
    if not unmasked.size:
        return False
    is_signed = _MIN_UNMASKED_LOGIT < unmasked.min() < -TOLERANCE
    return bool(is_signed and np.median(abs(unmasked)) <= _MAX_MEDIAN_ABS_LOGIT)


def get_mask_threshold(name: str, logit_models: Collection[str], *, one_of_k: bool) -> float:
    """Return the highest score of model `name` that is a mask. Multiclass scores are probabilities by now."""
    if one_of_k:
        return 0.0
    return _MAX_MASKED_LOGIT if name in logit_models else MASK_SCORE


def find_masked_cells(
    names: Sequence[str], scores: Sequence[Array], logit_models: Collection[str], *, one_of_k: bool
) -> Array | None:
    """Return an (L, n) mask of the cells that every model masks, or None if there is no such cell.

    If all models give probabilities, an exact 0 can be rounding or a count of tree votes, so it is no mask.
    """
    if one_of_k and not logit_models:
        return None
    is_masked = np.ones(scores[0].shape, bool)
    for name, model_scores in zip(names, scores, strict=True):
        threshold = np.float64(get_mask_threshold(name, logit_models, one_of_k=one_of_k))
        is_masked &= model_scores <= threshold
        if not is_masked.any():
            return None
    return is_masked


def is_finite_floor(scores: Sequence[Array], is_masked_target: Array, positive_count: int) -> bool:
    """Return whether many true labels lie at a finite mask value, which makes that value data and not a mask.

    `scores` are the models' inputs before any softmax. `is_masked_target` marks the true labels that all of them mask.
    """
    is_finite = np.all([model_scores[is_masked_target] > np.float64(MASK_SCORE) for model_scores in scores], axis=0)
    return bool(is_finite.sum() >= max(_MIN_FLOOR_COUNT, _MIN_FLOOR_FRACTION * positive_count))


def format_exclusion(excluded_count: int) -> str:
    noun = "true label" if excluded_count == 1 else "true labels"
    return (
        f"The fit and all figures of the verdict exclude {excluded_count:,} {noun} that every model masks. The blend "
        "gives such a label probability 0, so its NLL on all rows is infinite and its other metrics are worse."
    )


def zero_masked_cells(probs: Array, is_masked: Array | None, *, one_of_k: bool) -> Array:
    """Return (L, n) `probs` with 0 where `is_masked`, renormalized if the labels are classes."""
    if is_masked is None:
        return probs
    probs = np.where(is_masked, 0.0, probs)
    if one_of_k:
        rows = is_masked.any(axis=0)
        probs[:, rows] /= probs[:, rows].sum(axis=0)
    return probs
