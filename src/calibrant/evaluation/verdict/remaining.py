"""Miscalibration that is both beyond noise and large enough to matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.metrics.intervals import quantile_for

# The chance that calibrated probabilities give any finding of one kind, over all classes, labels and sub-groups.
_FALSE_ALARMS = 0.005
# Odds, a count of mistakes or a slope must be off by this factor.
_FACTOR = 1.25
_FEWEST_UNITS = 3


@dataclass(frozen=True)
class Finding:
    """One way in which probabilities are off.

    Attributes:
        kind: "level" if a class or label is expected too often or too seldom, "confidence" if the top class is wrong
            more or less often than its probability says, and "slope" if a label's logits are too extreme or too mild.
        name: Of the class or label. None for all together.
        expected: The count that the probabilities expect, or the slope of 1.
        observed: The count or the slope that the data shows.
        total: How many rows, voxels or cells the count is out of.
    """

    kind: str
    name: str | None
    expected: float
    observed: float
    total: float = 0.0

    @property
    def size(self) -> float:
        """The factor by which it is off."""
        return factor_between(self.expected, self.observed, self.total if self.kind == "level" else math.inf)


def factor_between(first: float, second: float, total: float) -> float:
    """The larger count over the smaller. If they are over half of `total`, it is that of what they leave."""
    if first + second > total:
        first, second = total - first, total - second
    return max(first, second) / max(min(first, second), 1e-12)


def miscounts(
    kind: str,
    names: Sequence[str | None],
    observed: Array,
    expected: Array,
    total: Array,
    *,
    are_cases: bool,
    subgroup_count: int,
) -> list[Finding]:
    """The counts are by (unit, name). Under calibration their differences are noise, whatever the model."""
    units = len(observed)
    if units < _FEWEST_UNITS:
        return []
    seen, due, trials = observed.sum(axis=0), expected.sum(axis=0), np.broadcast_to(total, observed.shape).sum(axis=0)
    # A few units can agree by luck, so the variance is at least that of independent events.
    variance = np.maximum(units * (observed - expected).var(axis=0, ddof=1), due * (1 - due / trials))
    if are_cases:
        variance = np.maximum(variance, _variance_of_whole_structures(observed, due, trials / units))
    is_clear = abs(seen - due) > _quantile(len(names) * subgroup_count, units) * np.sqrt(variance)
    found = (
        Finding(kind, names[at], float(due[at]), float(seen[at]), float(trials[at]))
        for at in np.flatnonzero(is_clear).tolist()
    )
    return [finding for finding in found if finding.size > _FACTOR]


def _variance_of_whole_structures(observed: Array, due: Array, case_size: Array) -> Array:
    """A rare structure is there as a whole or not at all, and cases that all lack it show no spread.

    Its voxels then count as one event. If no case has it, it could be as large as a case.
    """
    seen = observed.sum(axis=0)
    usual_size = np.where(seen > 0, (observed**2).sum(axis=0) / seen, case_size)
    share_without = (observed == 0).mean(axis=0)
    return due * usual_size * share_without


def wrong_slopes(
    names: Sequence[str | None], slopes: Array, errors: Array, units: int, subgroup_count: int
) -> list[Finding]:
    if units < _FEWEST_UNITS:
        return []
    # A slope's error grows with the slope, so that of a flat one would be too small.
    errors = errors * np.maximum(1 / np.maximum(slopes, 1 / _FACTOR), 1)
    is_clear = abs(slopes - 1) > _quantile(len(names) * subgroup_count, units) * errors
    found = (Finding("slope", names[at], 1.0, float(slopes[at])) for at in np.flatnonzero(is_clear).tolist())
    return [finding for finding in found if finding.size > _FACTOR]


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    """Those of all classes or labels together come first, and then the largest."""
    return sorted(findings, key=lambda finding: (finding.name is not None, -finding.size))


def _quantile(tests: int, units: int) -> float:
    return quantile_for(1 - _FALSE_ALARMS / tests, units)
