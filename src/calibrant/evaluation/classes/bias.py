"""Bounds for the bias of the class metrics that sum absolute values."""

import math

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.evaluation.metrics import mean_of_defined
from calibrant.evaluation.sums import ClassStage
from calibrant.evaluation.uncertainty.binning import BinnedGaps, compute_absolute_value_bias
from calibrant.metrics.intervals import quantile_for


def get_top_class_gaps(stage: ClassStage, mean_weight: float, region: slice = slice(None)) -> BinnedGaps:
    """Return the bins of the top class's confidence. `region` indexes the axis (background, foreground)."""
    unit_gaps = stage.top_gap[:, :, region].sum(axis=(1, 2))
    weights = stage.top_weight[:, :, region].sum(axis=(0, 1, 2))
    positives = stage.top_correct[:, :, region].sum(axis=(0, 1, 2))
    return BinnedGaps(unit_gaps, weights, positives, mean_weight)


def compute_pooled_biases(stage: ClassStage, class_gaps: BinnedGaps) -> dict[str, float]:
    """Return the bounds for the metrics that pool all units. `stage` has an entry for each unit."""
    top_gaps = get_top_class_gaps(stage, class_gaps.mean_weight)
    top_bias = top_gaps.compute_max_bias()
    total_weight = top_gaps.weights.sum()
    foreground_gaps = get_top_class_gaps(stage, class_gaps.mean_weight, slice(1, None))
    return {
        "ece": top_bias.sum() / total_weight,
        "ace": mean_of_defined(top_bias / np.where(top_gaps.weights > 0, top_gaps.weights, np.nan)),
        "classwise_ece": class_gaps.compute_max_bias().sum(axis=-1).mean() / total_weight,
        "foreground_ece": foreground_gaps.compute_max_bias().sum() / foreground_gaps.weights.sum(),
    }


def compute_ace_error_effect(stage: ClassStage, mean_weight: float) -> float:
    """Return the effect of one unseen error on the ACE, in which a nearly empty bin counts as much as a full one."""
    counts = stage.top_weight.sum(axis=(0, 1, 2)) / mean_weight
    # As in Wilson's interval, the pseudo-count keeps each bin's upper bound below 1.
    effects = 1 / (counts[counts > 0] + quantile_for() ** 2)
    return math.hypot(*effects) / len(effects)


def compute_per_case_biases(stage: ClassStage, foreground: Array, mean_weight: float) -> dict[str, float]:
    """Return the bounds for the metrics that take absolute values within each case. `stage` has an entry for each.

    A single case has no sample variance, so its noise is that of independent voxels.
    """
    gaps = stage.top_gap.sum(axis=(1, 2))
    weights = stage.top_weight.sum(axis=(1, 2))
    correct = stage.top_correct.sum(axis=(1, 2))
    bin_bias = BinnedGaps(gaps[None], weights, correct, mean_weight).compute_max_bias()
    volumes = stage.true_volume[:, foreground]
    volume_gaps = stage.volume_gap[:, foreground]
    expected_errors = (weights - correct - gaps).sum(axis=-1, keepdims=True)
    # p * (1 - p) is at most p, and at most 1 minus the top class's probability.
    volume_variance = mean_weight * np.minimum(volumes + volume_gaps, expected_errors)
    return {
        "case_mean_ece": (bin_bias.sum(axis=-1) / weights.sum(axis=-1)).mean(),
        "volume_error": compute_absolute_value_bias(volume_gaps, volume_variance).sum() / volumes.sum(),
    }
