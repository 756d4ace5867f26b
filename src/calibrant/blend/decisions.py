"""Find the thresholds inside a user's metric, so that `predict` makes the decisions that the verdict scores."""

from collections.abc import Callable

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.metrics import BlendMetric
from calibrant.blend.truth import Truth

_MAX_PROBE_ROWS = 2000
_EPSILON = 1e-6
_BISECTION_STEPS = 34
_DECIMALS = 9


def find_metric_thresholds(metric: BlendMetric, target_set: Truth) -> Array | None:
    """Return each label's threshold if `metric` depends only on `probabilities >= threshold`, and else None."""
    first_positive_rows = (target_set.targets == 1).argmax(axis=1)
    probe_rows = np.union1d(np.arange(min(target_set.table.size, _MAX_PROBE_ROWS)), first_positive_rows)
    probe = target_set.rows(probe_rows)
    is_positive = probe.targets == 1
    label_count = len(is_positive)

    def find_threshold(labels: slice) -> float | None:
        def compute_value(positive_probability: float) -> float:
            probs = is_positive.astype(np.float64)
            probs[labels] *= positive_probability
            return metric.value(probs, probe)

        return _find_step(compute_value)

    common_threshold = find_threshold(slice(None))
    if common_threshold is None:
        return None
    thresholds = np.full(label_count, common_threshold)
    if _matches_metric(thresholds, metric, probe):
        return thresholds
    for label in range(label_count):
        thresholds[label] = find_threshold(slice(label, label + 1)) or common_threshold
    return thresholds if _matches_metric(thresholds, metric, probe) else None


def _find_step(function: Callable[[float], float]) -> float | None:
    """Return where `function` first leaves its value at 0, or None unless it is flat near both 0 and 1."""
    value_at_zero = function(0)
    value_at_one = function(1)
    if function(_EPSILON) != value_at_zero or function(1 - _EPSILON) != value_at_one or value_at_zero == value_at_one:
        return None
    low = 0.0
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if function(middle) == value_at_zero:
            low = middle
        else:
            high = middle
    return round(high, _DECIMALS)


def _matches_metric(thresholds: Array, metric: BlendMetric, target_set: Truth) -> bool:
    probs = np.random.default_rng(0).random(target_set.targets.shape)
    decisions = (probs >= thresholds[:, None]).astype(np.float64)
    return metric.value(probs, target_set) == metric.value(decisions, target_set)
