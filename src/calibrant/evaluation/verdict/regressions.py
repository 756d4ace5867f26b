"""The main metrics that calibration made clearly worse."""

from collections.abc import Callable, Mapping

from calibrant.evaluation.result import Evaluation
from calibrant.metrics.intervals import Interval, compute_joint_level

_WATCHED_METRICS = ("nll", "brier", "ece", "accuracy", "dice", "volume_error", "auc", "f1")


def find_worse_metrics(
    result: Evaluation, compute_changes: Callable[[float], Mapping[str, Interval]], comparison_count: int = 1
) -> list[str]:
    """Return the metrics that got worse. With several comparisons, the claims hold jointly over all of them.

    Args:
        compute_changes: Returns the intervals of `result.change` at another level.
        comparison_count: How many such lists are reported together.
    """
    changes = result.change or {}

    def is_worse(name: str, change: Interval) -> bool:
        return result.is_clear(name, change) and result.metric(name).loss(change.estimate) > 0

    watched = [name for name in changes if name in _WATCHED_METRICS]
    candidates = [name for name in watched if is_worse(name, changes[name])]
    # A single evaluation must agree with the intervals that it prints.
    if comparison_count == 1 or not candidates:
        return candidates
    joint_changes = compute_changes(compute_joint_level(len(watched) * comparison_count))
    return [name for name in candidates if is_worse(name, joint_changes[name])]
