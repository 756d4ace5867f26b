"""What a threshold can be chosen for: a score to make as high as it can be, or an operating point to reach."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number, listing

OPERATING_POINTS = ("sensitivity", "specificity", "precision")
DEFAULT_METRIC = "f1"
# 0.9 * 10 must not ask for a tenth hit.
_ROUNDING = 1 - 1e-12


@dataclass(frozen=True)
class Rule:
    """`kind` is "f", "youden", "costs" or an operating point.

    `value` is the F-score's beta, the cost of a miss in false alarms, or the share that is wanted.
    """

    kind: str
    value: float = 1.0

    @property
    def is_operating_point(self) -> bool:
        return self.kind in OPERATING_POINTS

    @property
    def rows_needed(self) -> int:
        """The fewest rows that can show an operating point to hold for a further one."""
        return math.ceil(_ROUNDING * self.value / (1 - self.value)) if self.value < 1 else 1

    def merit(self, hits: Array, alarms: Array, positives: float, negatives: float, spare: float = 0) -> Array:
        """How good each cut is. An operating point must also hold if `spare` further rows go wrong."""
        if self.kind == "f":
            return hits / (self.value**2 * positives + hits + alarms)
        if self.kind == "youden":
            return hits / positives - alarms / negatives
        if self.kind == "costs":
            return self.value * hits - alarms
        if self.kind == "sensitivity":
            needed = min(self.value * (positives + spare), positives)
            return np.where(hits >= _ROUNDING * needed, -alarms, -np.inf)
        if self.kind == "specificity":
            needed = min(self.value * (negatives + spare), negatives)
            return np.where(negatives - alarms >= _ROUNDING * needed, hits, -np.inf)
        flagged = hits + alarms + (spare if self.value < 1 else 0)
        return np.where((hits >= _ROUNDING * self.value * flagged) | (hits == 0), hits, -np.inf)


def rule_of(metric: Any, argument: str = "metric") -> Rule:
    if isinstance(metric, tuple | list) and len(metric) == 2:
        for cost in metric:
            check_number(f"Each cost in {argument}", cost, strict=True)
        return Rule("costs", metric[1] / metric[0])
    text = metric.replace(" ", "").lower() if isinstance(metric, str) else ""
    if text == "youden":
        return Rule("youden")
    if re.fullmatch(r"f\d*\.?\d+", text) and (beta := float(text[1:])) > 0:
        return Rule("f", beta)
    kind, _, share = text.partition("=")
    if kind in OPERATING_POINTS and re.fullmatch(r"\d*\.?\d+", share) and 0 < float(share) <= 1:
        return Rule(kind, float(share))
    raise ValueError(
        f'{argument} must be "f1", another F-score such as "f2" or "f0.5", "youden", an operating point between 0 and '
        '1 such as "sensitivity=0.9", "specificity=0.95" or "precision=0.8", or the pair '
        f"(cost of a false positive, cost of a false negative), but is {metric!r}."
    )


def check_rules(threshold_metric: Any) -> None:
    for metric in threshold_metric.values() if isinstance(threshold_metric, Mapping) else [threshold_metric]:
        if metric is not None:
            rule_of(metric, "threshold_metric")


def rules_of(metric: Any, names: Sequence[str], argument: str = "metric") -> list[Rule | None]:
    """A rule for each label, from one metric or from a dict by label. None leaves a threshold at 0.5."""
    if not isinstance(metric, Mapping):
        return [None if metric is None else rule_of(metric, argument)] * len(names)
    given = {str(name): own for name, own in metric.items()}
    if unknown := sorted(given.keys() - set(names)):
        raise ValueError(f"{argument} has the labels {listing(unknown)}, but there are only {listing(names)}.")
    metrics = (given.get(name, DEFAULT_METRIC) for name in names)
    return [None if own is None else rule_of(own, argument) for own in metrics]
