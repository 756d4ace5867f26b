"""What a blend is chosen and judged by: a metric of (L, n) probabilities, and the interval of a paired gain in it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.intervals import AUC_REFIT_FACTOR, scale_margins
from calibrant.blend.truth import HeldOut, Truth
from calibrant.core.errors import check_choice, ignore_library_warnings
from calibrant.metrics.calibration import log_losses
from calibrant.metrics.intervals import Interval, around, quantile_for
from calibrant.metrics.margins import compute_standard_error
from calibrant.metrics.ranking import ranking_intervals
from calibrant.metrics.runs import area_under_roc
from calibrant.multilabel.thresholds.tuning import best_f_threshold

# For the jackknife.
_BLOCKS = 20
# With fewer positives than this, targets are also resampled from the blend's probabilities, this many times.
_MAX_POSITIVES_TO_RESAMPLE = 2000
_RESAMPLE_COUNT = 20


class BlendMetric(ABC):
    title: str
    # 1 if higher is better, else -1.
    sign = 1
    is_safe_on_threads = True
    # Whether it derives thresholds from the probabilities, which must be calibrated for that.
    tunes_thresholds = False
    # Each row also trains the other folds' fits, which a standard error over rows does not count. That up to doubles
    # the variance of a gain over a similar baseline.
    refit_factor = math.sqrt(2)

    @abstractmethod
    def value(self, probs: Array, truth: Truth) -> float:
        """NaN where it is undefined."""

    def part(self, probs: HeldOut) -> Array:
        return probs.fair

    def compute_held_out_gains(self, probs: Array, others: list[Array], truth: Truth) -> list[Interval]:
        """Like `gains`, with intervals that allow for cross-validation and for rare, large losses."""
        min_margins = quantile_for() * self._resample_standard_errors(probs, others, truth)
        gains = zip(self.gains(probs, others, truth), min_margins.tolist(), strict=True)
        return [scale_margins(gain, self.refit_factor, min_margin) for gain, min_margin in gains]

    def _resample_standard_errors(self, probs: Array, others: list[Array], truth: Truth) -> Array:
        """Return the standard deviation of each gain over targets drawn from `probs`, or zeros for large data.

        A small sample often lacks the few rows on which one side is confidently wrong, and their variance with them.
        """
        if truth.rarer_counts.sum() >= _MAX_POSITIVES_TO_RESAMPLE:
            return np.zeros(len(others))
        rng = np.random.default_rng(0)
        samples = (truth.resample(probs, rng) for _ in range(_RESAMPLE_COUNT))
        values = np.array([[self.value(side, sample) for side in (probs, *others)] for sample in samples])
        values = values[np.isfinite(values).all(axis=1)]
        return (values[:, :1] - values[:, 1:]).std(axis=0, ddof=1) if len(values) > 1 else np.zeros(len(others))

    def gains(self, probs: Array, others: list[Array], truth: Truth) -> list[Interval]:
        """How much better `probs` is than each of the `others`. Unless a metric knows better, by a jackknife."""
        units = np.arange(truth.table.size) if truth.table.units is None else truth.table.units
        block = np.unique(units, return_inverse=True)[1] % _BLOCKS
        count = int(block.max()) + 1
        rests = [np.flatnonzero(block != left_out) for left_out in range(count)]

        def values(own: Array) -> Array:
            return np.array([self.value(own, truth), *(self.value(own[:, rest], truth.rows(rest)) for rest in rests)])

        own = values(probs)
        differences = [self.sign * (own - values(other)) for other in others]
        return [_around(whole, float(compute_standard_error(np.array(parts))), count) for whole, *parts in differences]


class MacroAuc(BlendMetric):
    title = "AUC"
    refit_factor = AUC_REFIT_FACTOR

    def _resample_standard_errors(self, probs: Array, others: list[Array], truth: Truth) -> Array:
        """Return zeros, since `ranking_intervals` already allows for few positives."""
        return np.zeros(len(others))

    def part(self, probs: HeldOut) -> Array:
        return probs.ordered

    def value(self, probs: Array, truth: Truth) -> float:
        table = truth.with_scores(probs)
        aucs = table.for_each_label(lambda label: area_under_roc(*table.cells(label)), truth.scored.tolist())
        return math.fsum(aucs) / len(aucs) if aucs else math.nan

    def gains(self, probs: Array, others: list[Array], truth: Truth) -> list[Interval]:
        return [
            ranking_intervals([truth.with_scores(probs), truth.with_scores(one)])["auc"].macro.within(-1, 1)
            for one in others
        ]


class MeanLoss(BlendMetric):
    """Over all cells or, for classes, over the rows."""

    sign = -1

    @abstractmethod
    def _of_rows(self, probs: Array, truth: Truth) -> Array: ...

    def value(self, probs: Array, truth: Truth) -> float:
        return float(self._of_rows(probs, truth).sum() / truth.counts.sum())

    def gains(self, probs: Array, others: list[Array], truth: Truth) -> list[Interval]:
        own, counts, units = self._of_rows(probs, truth), truth.counts, truth.table.units
        intervals = []
        for other in others:
            saved = self._of_rows(other, truth) - own
            gain = saved.sum() / counts.sum()
            misses = saved - gain * counts
            if units is not None:
                misses = np.bincount(np.unique(units, return_inverse=True)[1], misses)
            error = np.sqrt(misses @ misses * len(misses) / np.float64(len(misses) - 1)) / counts.sum()
            intervals.append(_around(gain, error, len(misses)))
        return intervals


class LogLoss(MeanLoss):
    title = "NLL"

    def _of_rows(self, probs: Array, truth: Truth) -> Array:
        counts = truth.targets == 1 if truth.one_of_k else truth.targets >= 0
        return (log_losses(abs(probs - (truth.targets == 0))) * counts).sum(axis=0)


class Brier(MeanLoss):
    title = "Brier"

    def _of_rows(self, probs: Array, truth: Truth) -> Array:
        return ((probs - truth.targets) ** 2 * (truth.targets >= 0)).sum(axis=0)


class MacroF1(BlendMetric):
    """Of the top classes, or at the thresholds that the probabilities expect to be best, which see no target."""

    title = "F1"
    tunes_thresholds = True
    # The jackknife of a thresholded score is conservative already.
    refit_factor = 1.0

    def value(self, probs: Array, truth: Truth) -> float:
        is_flagged = (probs == probs.max(axis=0)) if truth.one_of_k else probs > _expected_thresholds(probs)
        is_flagged, is_positive = (is_flagged & (truth.targets >= 0))[truth.scored], truth.targets[truth.scored] == 1
        scores = 2 * (is_flagged & is_positive).sum(axis=1) / (is_flagged.sum(axis=1) + is_positive.sum(axis=1))
        return float(scores.mean()) if len(scores) else math.nan


def _expected_thresholds(probs: Array) -> Array:
    return best_f_threshold(probs, np.ones_like(probs), 1.0)[:, None]


class OwnMetric(BlendMetric):
    """A function of `(targets, probabilities)`, shaped as scikit-learn's metrics take them."""

    is_safe_on_threads = False

    def __init__(self, function: Callable[[Array, Array], float], truth: Truth) -> None:
        self.function, self.title = function, name_of(function)
        # Right answers are better than wrong ones, which shows whether it is a score or a loss.
        is_positive, others = truth.targets == 1, len(truth.targets) - 1 if truth.one_of_k else 1
        right = np.where(is_positive, 0.9, 0.1 / others)
        wrong = np.roll(right, 1, axis=0) if truth.one_of_k else 1 - right
        if not (truth.targets >= 0).all(axis=0).any():
            raise ValueError("metric is a function, which gets only rows that lack no target, but there are none.")
        try:
            of_right, of_wrong = (self._call(probs, truth) for probs in (right, wrong))
        except ValueError as error:
            raise ValueError(
                f"metric gets the targets and then probabilities, and failed on those: {error}. "
                'For a metric of decisions, use metric="f1", or apply a threshold in your function.'
            ) from error
        if not abs(of_right - of_wrong) > 0:
            raise ValueError(
                f"metric gives {of_right:g} for right probabilities and {of_wrong:g} for wrong ones, "
                "so it cannot choose a blend."
            )
        self.sign = 1 if of_right > of_wrong else -1

    def value(self, probs: Array, truth: Truth) -> float:
        # It has worked on all rows, so a failure here is that of a fold which lacks a class.
        with ignore_library_warnings():
            try:
                return self._call(probs, truth)
            except ValueError, ZeroDivisionError:
                return math.nan

    def _call(self, probs: Array, truth: Truth) -> float:
        """Rows with a missing target are left out."""
        known = (truth.targets >= 0).all(axis=0)
        targets, probs = truth.as_given()[known], probs[:, known].T
        return float(
            self.function(targets[:, 0], probs[:, 0]) if probs.shape[1] == 1 else self.function(targets, probs)
        )


METRICS: dict[str, BlendMetric] = {"auc": MacroAuc(), "nll": LogLoss(), "brier": Brier(), "f1": MacroF1()}


def check_metric(metric: Any) -> None:
    if not callable(metric):
        check_choice("metric, unless it is a function,", metric, METRICS)


def metric_for(metric: Any, truth: Truth) -> BlendMetric:
    return OwnMetric(metric, truth) if callable(metric) else METRICS[metric]


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(getattr(function, "func", function), "__name__", "")
    return name if name.isidentifier() else "metric"


def _around(gain: float, error: float, units: int) -> Interval:
    return around(gain, error, units=units) if units > 1 else Interval(float(gain), math.nan, math.nan)
