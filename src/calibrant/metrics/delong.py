"""`auc_interval` and `compare_auc`: what users call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from calibrant.backend.process import computing
from calibrant.core.errors import check_number
from calibrant.inputs import frames
from calibrant.labels.reading import LabelReader, read_table
from calibrant.labels.reading import label_names as settle_names
from calibrant.metrics.auc import ARGUMENTS, scored_labels
from calibrant.metrics.intervals import Interval
from calibrant.metrics.ranking import Intervals, ranking_intervals


@dataclass(frozen=True)
class AUCInterval(Interval):
    """The macro AUC with its interval, and the same for each label."""

    per_label: dict[str, Interval]


@dataclass(frozen=True)
class AUCComparison(AUCInterval):
    """The first model's AUC less the second's. `p_value` is two-sided."""

    p_value: float


def auc_interval(
    y_true: Any, y_pred: Any, groups: Any = None, *, label_names: Sequence[str] | None = None, level: float = 0.95
) -> AUCInterval:
    """DeLong's interval. With `groups`, whole groups count as the independent units.

    Where labels have few positives, it is widened to a score interval.
    """
    found, per_label = _from_arguments(y_true, [y_pred], groups, label_names, level)
    clipped = {name: one.within(0, 1) for name, one in per_label.items()}
    return AUCInterval(**vars(found.macro.within(0, 1)), per_label=clipped)


def compare_auc(
    y_true: Any,
    y_pred_a: Any,
    y_pred_b: Any,
    groups: Any = None,
    *,
    label_names: Sequence[str] | None = None,
    level: float = 0.95,
) -> AUCComparison:
    """The paired difference in AUC between two models on the same rows."""
    found, per_label = _from_arguments(y_true, [y_pred_a, y_pred_b], groups, label_names, level)
    return AUCComparison(**vars(found.macro), per_label=per_label, p_value=found.p_value)


def _from_arguments(
    y_true: Any, models: Sequence[Any], groups: Any, label_names: Sequence[str] | None, level: float
) -> tuple[Intervals, dict[str, Interval]]:
    check_number("level", level, 0, 1, strict=True)
    names = settle_names(models[0], y_true, label_names)
    frames.check_same_rows(models[0], models[-1])
    tables = [read_table(y_pred, y_true, LabelReader(-100, names, ARGUMENTS), groups=groups) for y_pred in models]
    with computing():
        found = ranking_intervals(tables, level=level)["auc"]
    kept = scored_labels([interval.estimate for interval in found.per_label], names)
    return found, {name: found.per_label[label] for name, label in kept.items()}
