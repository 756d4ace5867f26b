"""Each label's threshold: the best cut of the fitting rows, made to hold on new ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import logit, sigmoid
from calibrant.core.errors import RareLabelWarning, listing, warn
from calibrant.labels.table import LabelTable
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.metrics.intervals import Interval, share_interval
from calibrant.metrics.rules import Rule
from calibrant.metrics.runs import Runs, auc_of_runs
from calibrant.metrics.thresholds import best_cut, between
from calibrant.multilabel.direction import estimate_null_variance, variance_by_chance
from calibrant.multilabel.maps import PerLabelMap
from calibrant.multilabel.thresholds.tuning import NEVER, Histogram, Tuning, counts_on_grid, expected_f_threshold

# With this many positives, the exact cut and the one that the probabilities expect count equally.
_POSITIVES_TO_TRUST = 100
# A label has a signal if its AUC is this many standard errors above 0.5. A handful of positives cannot get that far,
# so a high AUC also counts.
_STANDARD_ERRORS, _HIGH_AUC = 2.5, 0.8
_MOST_NAMED = 50
_ROWS_OF = {"sensitivity": "positives", "specificity": "negatives", "precision": "positives"}


class Cut(NamedTuple):
    rule: Rule
    scores: tuple[float, float]  # just below and just above it
    positives: float
    evidence: float  # how many rows or groups its operating point rests on
    has_signal: bool
    reached: Interval | None

    @property
    def is_useless(self) -> bool:
        """Without a signal, an F-score is best if every row is flagged, and Youden's index follows the noise."""
        return self.rule.kind in ("f", "youden") and not self.has_signal


def cut_of(runs: Runs, rule: Rule, cells: tuple[Array, Array, Array | None], units: Array | None) -> Cut:
    """An operating point has a row or group to spare, so that it holds on average for new ones."""
    positives = float(runs.positives.sum())
    negatives, is_of_negatives = runs.weight - positives, rule.kind == "specificity"
    weight = negatives if is_of_negatives else positives
    evidence = weight
    if units is not None and rule.is_operating_point:
        evidence = len(np.unique(units[cells[1] != is_of_negatives]))
    around = best_cut(runs, rule, spare=weight / evidence)
    reached = _reached(rule, around[1], *cells, units) if rule.is_operating_point else None
    return Cut(rule, around, positives, evidence, _has_signal(runs, cells, units), reached)


def _has_signal(runs: Runs, cells: tuple[Array, Array, Array | None], units: Array | None) -> bool:
    auc = auc_of_runs(runs)
    if auc > _HIGH_AUC:
        return True
    positives = float(runs.positives.sum())
    variance = (
        variance_by_chance(positives, runs.weight - positives)
        if units is None
        else estimate_null_variance(*cells, units)
    )
    return auc > 0.5 + _STANDARD_ERRORS * math.sqrt(variance)


def with_tuned_thresholds(
    fitted: PerLabelMap, rules: Sequence[Rule | None], cuts: Mapping[int, Cut], table: LabelTable
) -> PerLabelMap:
    """`table` may be a histogram of the cells that the cuts were found on."""
    around = np.full((fitted.classes, 2), np.nan)
    for label, cut in cuts.items():
        around[label] = cut.scores
    # Every map is increasing, so the best cut of the scores is the best cut of the probabilities.
    exact = between(np.where(np.isnan(around), np.nan, fitted.probabilities(np.nan_to_num(around, nan=0.5), None)))
    thresholds = np.where(np.isnan(around[:, 1]), NEVER, exact)
    thresholds[np.isnan(exact)] = 0.5
    counts = counts_on_grid(logit(fitted.probabilities(table.scores, None)), table.weights())

    of_f_scores = [label for label, cut in cuts.items() if cut.rule.kind == "f"]
    if of_f_scores:
        own = [cuts[label] for label in of_f_scores]
        expected = expected_f_threshold(counts[of_f_scores], np.array([cut.rule.value for cut in own]))
        # The exact cut follows a few positives too closely, and the expected one relies on the map's shape.
        trust = np.array([cut.positives / (cut.positives + _POSITIVES_TO_TRUST) for cut in own])
        found = np.clip(exact[of_f_scores], SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
        thresholds[of_f_scores] = sigmoid(trust * logit(found) + (1 - trust) * logit(expected))
    thresholds[[label for label, cut in cuts.items() if cut.is_useless]] = NEVER
    _warn_of(fitted.shown_names, rules, cuts)

    def tuning(label: int, cut: Cut) -> Tuning:
        follows_prevalence = cut.rule.kind in ("f", "precision")
        return Tuning(cut.rule, cut.reached, Histogram.trimmed(counts[label]) if follows_prevalence else None)

    return replace(fitted, thresholds=thresholds, tunings={label: tuning(label, cut) for label, cut in cuts.items()})


def _reached(
    rule: Rule, lowest: float, scores: Array, is_positive: Array, weight: Array | None, units: Array | None
) -> Interval | None:
    is_flagged = scores >= lowest
    among = {"sensitivity": is_positive, "specificity": ~is_positive, "precision": is_flagged}[rule.kind]
    if not among.any():
        return None
    weight, units = (None if values is None else values[among] for values in (weight, units))
    is_correct = (is_flagged == is_positive)[among]
    interval = share_interval(is_correct, weight, units)
    unit_count = len(is_correct) if units is None else len(np.unique(units))
    if rule.kind != "precision" and unit_count == len(is_correct):
        return interval
    # A precision cut is selected where few errors happen to lie, and a few groups with errors understate the variance.
    # The lower bound therefore allows for a further row or group that is all wrong.
    weight = np.ones(len(is_correct)) if weight is None else weight
    padded_weight = np.append(weight, weight.sum() / unit_count)
    padded_units = None if units is None else np.append(units, units.max() + 1)
    padded = share_interval(np.append(is_correct, False), padded_weight, padded_units)
    return replace(interval, low=min(interval.low, padded.low))


def _warn_of(names: Sequence[str], rules: Sequence[Rule | None], cuts: Mapping[int, Cut]) -> None:
    labels_of: dict[str, list[str]] = {}
    for label, rule in enumerate(rules):
        if rule and (trouble := _trouble(rule, cuts.get(label))):
            labels_of.setdefault(trouble, []).append(names[label])
    for trouble, labels in labels_of.items():
        warn(f"{trouble}: {listing(labels, _MOST_NAMED)}.", RareLabelWarning)


def _trouble(rule: Rule, cut: Cut | None) -> str | None:
    """A label with one class has no cut."""
    if cut and cut.is_useless:
        return "The scores of these labels show no signal, or too few positives to show one, so they flag nothing"
    if not rule.is_operating_point:
        return None
    wanted = f"a {rule.kind} of {rule.value:g}"
    if cut is None:
        return f"These labels have only one class, so they keep the threshold 0.5 and not {wanted}"
    if cut.evidence < rule.rows_needed:
        needed = f"{rule.rows_needed} {_ROWS_OF[rule.kind]}, or groups that have any,"
        outcome = "flag nothing" if rule.kind == "precision" else "may well miss it on new rows"
        return f"It takes {needed} to set {wanted}. These labels have fewer, and {outcome}"
    if math.isnan(cut.scores[1]):
        return f"No cut finds enough positives at {wanted} to expect it of new rows, so these labels flag nothing"
    return None
