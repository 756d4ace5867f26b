"""Corrections to the interval of a gain that was measured by cross-validation, over a selected model."""

from dataclasses import replace

from calibrant.metrics.intervals import Interval, compute_joint_level, quantile_for

# An AUC does not depend on the calibration, so refitting adds less variance to it than to a loss. Set by simulation.
AUC_REFIT_FACTOR = 1.25


def scale_margins(gain: Interval, factor: float, min_margin: float = 0.0) -> Interval:
    """Multiply the distance to each bound, or `min_margin` if that is larger, by `factor`. NaN bounds stay NaN."""
    lower_margin = max(gain.estimate - gain.low, min_margin)
    upper_margin = max(gain.high - gain.estimate, min_margin)
    return Interval(gain.estimate, gain.estimate - factor * lower_margin, gain.estimate + factor * upper_margin)


def widen_upper_bound(gain: Interval, model_count: int) -> Interval:
    """Adjust the interval of a gain over the best of `model_count` models, which was selected on the same rows.

    Selection overrates that model, which only lowers the gain. So only the upper bound gets Bonferroni's correction.
    """
    return replace(gain, high=gain.estimate + compute_selection_factor(model_count) * (gain.high - gain.estimate))


def compute_selection_factor(candidate_count: int) -> float:
    """Return the ratio of the margin that holds jointly for `candidate_count` intervals to that of a single one."""
    return quantile_for(compute_joint_level(candidate_count)) / quantile_for()
