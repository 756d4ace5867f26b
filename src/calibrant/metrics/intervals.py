"""An estimate with its interval."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array

DEFAULT_LEVEL = 0.95
# From here on, Student's t is as good as the normal distribution, which needs no SciPy.
_MANY_UNITS = 1000
_NO_SPREAD = 1e-12


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def within(self, least: float, most: float) -> Interval:
        return Interval(self.estimate, *np.clip([self.low, self.high], least, most).tolist())

    def widen_to(self, margin: float) -> Interval:
        """Return an interval that extends at least `margin` on both sides. Undefined bounds stay NaN."""
        return Interval(self.estimate, min(self.low, self.estimate - margin), max(self.high, self.estimate + margin))


UNKNOWN = Interval(math.nan, math.nan, math.nan)


def compute_joint_level(interval_count: int) -> float:
    """Return the level at which `interval_count` intervals all hold with a probability of 95% (Bonferroni)."""
    return 1 - (1 - DEFAULT_LEVEL) / max(interval_count, 1)


def quantile_for(level: float = DEFAULT_LEVEL, units: float = math.inf) -> float:
    """How many standard errors an interval reaches, if they were estimated from so many independent units."""
    if units >= _MANY_UNITS:
        return statistics.NormalDist().inv_cdf((1 + level) / 2)
    from scipy.special import stdtrit

    return float(stdtrit(units - 1, (1 + level) / 2))


def around(estimate: float, error: float, level: float = DEFAULT_LEVEL, units: float = math.inf) -> Interval:
    quantile = quantile_for(level, units)
    return Interval(float(estimate), float(estimate - quantile * error), float(estimate + quantile * error))


def wilson(share: Array, count: Array, quantile: Array) -> tuple[Array, Array]:
    """The ends of Wilson's interval for a share of `count` independent trials. It has a width at 0 and at 1 too."""
    pull = quantile**2 / count
    centre, half = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    return np.maximum((centre - half) / (1 + pull), 0), np.minimum((centre + half) / (1 + pull), 1)


def effective_count(share: Array, error: Array, count: Array, units: Array) -> Array:
    """How many independent trials `count` trials in so many `units` are worth, given the share's standard error.

    A share of 0 or 1 has no variance, and a single unit has no `error`, so each unit then counts as one trial.
    """
    variance = share * (1 - share)
    has_variance = (variance > _NO_SPREAD) & ~np.isnan(error)
    return np.minimum(np.maximum(count, units), np.where(has_variance, variance / error**2, units))


def share_interval(is_met: Array, weight: Array | None, units: Array | None) -> Interval:
    """The 95% interval of the share of some cells, of which those of one unit may err together."""
    weight = np.ones(len(is_met)) if weight is None else weight.astype(np.float64)
    count, quantile = weight.sum(), quantile_for()
    share = np.vecdot(weight, is_met) / count
    if units is not None and len(units):
        misses = np.bincount(np.unique(units, return_inverse=True)[1], weight * (is_met - share))
        error = np.sqrt(misses @ misses * len(misses) / max(len(misses) - 1, 1)) / count
        count = effective_count(share, error, count, len(misses)) if len(misses) > 1 else 1
    return Interval(float(share), *map(float, wilson(share, count, quantile)))
