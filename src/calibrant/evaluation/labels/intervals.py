"""Each label's intervals. The jackknife has no variance if all positives were found, so proportions get Wilson's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.evaluation.labels.lines import Lines
from calibrant.evaluation.metrics import METRICS, Metric, label_values, mean_of_defined, overall_values
from calibrant.evaluation.sums import ALONE, LabelSums
from calibrant.evaluation.uncertainty.binning import BinnedGaps
from calibrant.evaluation.uncertainty.jackknife import (
    Estimate,
    build_estimate,
    build_jackknife_sums,
    compute_differences,
)
from calibrant.evaluation.units import pooled
from calibrant.metrics.intervals import Interval, effective_count, quantile_for, wilson

_REGRESSION_METRICS = ("slope", "intercept")


class Ends(NamedTuple):
    """By label."""

    value: Array
    low: Array
    high: Array


class Figures(NamedTuple):
    """One stage's metrics. `errors` are each label's standard errors."""

    estimates: dict[str, Estimate]  # of the overall metrics
    overall: dict[str, Interval]
    ends: dict[str, Ends]
    errors: dict[str, Array]
    trial_counts: dict[str, Array]  # by label, for the metrics that are proportions


def figures_of(sums: LabelSums, lines: Lines, gaps: BinnedGaps, *, are_independent: bool) -> Figures:
    """`sums` has the one stage `ALONE`."""
    label_estimates, estimates = _build_estimates(sums, gaps)
    errors = {name: estimate.standard_error for name, estimate in label_estimates.items()}
    for name, least in lines.errors.items():
        errors[name] = least if are_independent else np.maximum(errors[name], least)
    ends = _label_ends(sums, label_estimates, errors, are_independent=are_independent)
    overall = {
        name: _overall_interval(name, estimate.compute_interval(), ends.get(name))
        for name, estimate in estimates.items()
    }
    overall["micro_f1"] = _compute_micro_f1_interval(sums, estimates["micro_f1"])
    total = pooled(sums)
    trial_counts = {
        name: metric.share(total.stages[ALONE], total)[1][0] / gaps.mean_weight
        for name, metric in METRICS["multilabel"].items()
        if metric.share and metric.bounds == (0, 1)
    }
    return Figures(estimates, overall, ends, errors, trial_counts)


def compute_changes(
    after: Figures, before: Figures, level: float, *, decisions_differ: bool, is_cross_fitted: bool
) -> dict[str, Interval]:
    """Return the paired intervals of `after` minus `before`."""
    changes = compute_differences(after.estimates, before.estimates, level, is_cross_fitted=is_cross_fitted)
    if not decisions_differ:
        return changes
    # With few trials, a sample often has none on which the two stages disagree, and so no variance. The margin is at
    # least Wilson's upper bound for a count of 0.
    for name, after_counts in after.trial_counts.items():
        trial_counts = np.minimum(after_counts, before.trial_counts[name])
        margins = 1 / (1 + trial_counts / quantile_for(level) ** 2)
        changes[name] = changes[name].widen_to(math.hypot(*margins) / len(margins))
    return changes


def _compute_micro_f1_interval(sums: LabelSums, estimate: Estimate) -> Interval:
    """Return Wilson's interval for the pooled cells, of which those in one row are not independent."""
    unit_count = len(sums.weight)
    quantile = math.nan if unit_count < 2 else quantile_for(units=unit_count)
    low, high = _of_share(METRICS["multilabel"]["micro_f1"], sums, pooled(sums), estimate.standard_error, quantile)
    return Interval(float(estimate.value), float(low[0]), float(high[0]))


def _build_estimates(sums: LabelSums, gaps: BinnedGaps) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
    """Return the estimates of each label's metrics, and those of the overall metrics."""
    jackknife_sums = build_jackknife_sums(sums)
    values_by_label = label_values(jackknife_sums, ALONE)
    ece_bias = gaps.compute_max_bias().sum(axis=-1) / sums.weight.sum(axis=0)

    def build_all(values: Mapping[str, Array], weights: Array, biases: Mapping[str, Array]) -> dict[str, Estimate]:
        metrics = METRICS["multilabel"]
        return {
            name: build_estimate(metrics[name], values[name], weights, gaps.mean_weight, biases.get(name, 0.0))
            for name in values
        }

    label_estimates = build_all(values_by_label, sums.weight, {"ece": ece_bias})
    values = overall_values(jackknife_sums, ALONE, values_by_label)
    return label_estimates, build_all(values, sums.weight.sum(axis=1), {"ece": mean_of_defined(ece_bias)})


def _label_ends(
    sums: LabelSums, estimates: Mapping[str, Estimate], errors: Mapping[str, Array], *, are_independent: bool
) -> dict[str, Ends]:
    units, total = len(sums.weight), pooled(sums)
    quantile = math.nan if units < 2 else quantile_for(units=math.inf if are_independent else units)
    ends = {}
    for name, estimate in estimates.items():
        metric = METRICS["multilabel"][name]
        value = estimate.value
        if metric.share:
            low, high = _of_share(metric, sums, total, None if are_independent else errors[name], quantile)
        elif name in _REGRESSION_METRICS:
            low, high = value - quantile * errors[name], value + quantile * errors[name]
        else:
            low, high = estimate.compute_bounds()
        is_known = np.isfinite(value)
        ends[name] = Ends(value, *(np.where(is_known, end, np.nan).clip(*metric.bounds) for end in (low, high)))
    return ends


def _overall_interval(name: str, interval: Interval, ends: Ends | None) -> Interval:
    """One label's interval is also the overall one. A mean of shares is as wide as its labels' intervals add up to."""
    metric, value = METRICS["multilabel"][name], interval.estimate
    if ends is not None and len(ends.value) == 1:
        return Interval(value, float(ends.low[0]), float(ends.high[0]))
    if ends is not None and metric.share and not metric.overall:
        count = max(int(np.isfinite(ends.value).sum()), 1)
        down, up = (math.sqrt(np.nansum((end - ends.value) ** 2)) / count for end in (ends.low, ends.high))
        interval = Interval(value, min(value - down, interval.low), max(value + up, interval.high))
    return interval.within(*metric.bounds)


def _of_share(metric: Metric, sums: LabelSums, total: LabelSums, errors: Array | None, quantile: float) -> list[Array]:
    assert metric.share
    met, trials = metric.share(total.stages[ALONE], total)
    share = met / trials

    def ends_for(count: Array) -> list[Array]:
        return [metric.of_share(end, total.stages[ALONE], total) for end in wilson(share, count, quantile)]

    low, high = ends_for(trials)
    if errors is not None:
        share_low, share_high = wilson(share, trials, quantile)
        units = np.count_nonzero(metric.share(sums.stages[ALONE], sums)[1], axis=0)
        # The errors are those of the metric, which stretches the share by this much.
        stretch = (high - low) / (share_high - share_low)
        low, high = ends_for(effective_count(share, errors / stretch, trials, units))
    return [low[0], high[0]]
