"""Change a fitted map without data: other thresholds, or another prevalence."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves
from calibrant.backend.tails import logit, sigmoid
from calibrant.core.errors import check_number, listing, warn
from calibrant.fitted.prevalence import by_position, old_and_new
from calibrant.metrics.rules import Rule
from calibrant.multilabel.maps import PerLabelMap
from calibrant.multilabel.thresholds.tuning import NEVER, OWN, Tuning, expected_logit

# A threshold that flags nothing lies just above 1, in float32 if it came from `tune_thresholds`.
_HIGHEST_THRESHOLD = 1 + 1e-6


def with_own_thresholds(fitted: PerLabelMap, given: Any) -> PerLabelMap:
    if fitted.keeps:
        raise ValueError("This calibrator keeps the side of 0.5, so it has no thresholds. Fit with preserve=None.")
    if not isinstance(given, Mapping) and np.ndim(given) == 0:
        given = [given] * fitted.classes
    thresholds, tunings = fitted.thresholds.copy(), dict(fitted.tunings)
    for label, threshold in by_position(fitted, given, "thresholds").items():
        if not (isinstance(threshold, float) and 1 < threshold < _HIGHEST_THRESHOLD):
            check_number(f"The threshold of {fitted.shown_names[label]!r}", threshold, 0, 1)
        thresholds[label], tunings[label] = threshold, Tuning(Rule(OWN))
    return replace(fitted, thresholds=thresholds, tunings=tunings)


@np.errstate(all="ignore")
def at_prevalence(fitted: PerLabelMap, prevalence: Any, old: Any) -> PerLabelMap:
    before, after = old_and_new(fitted, prevalence, old)
    shifts = np.nan_to_num(logit(after) - logit(before))
    thresholds, tunings = fitted.thresholds.copy(), dict(fitted.tunings)
    for label in np.flatnonzero(shifts).tolist():
        # A tuned threshold from a file that does not say what for flags the same rows.
        tuning = tunings.get(label) or Tuning(Rule("costs" if thresholds[label] == 0.5 else OWN))
        moved, thresholds[label] = _retuned(tuning, thresholds[label], before[label], after[label], shifts[label])
        if label in tunings:
            tunings[label] = moved
    if (is_lost := (thresholds >= NEVER) & (fitted.thresholds < NEVER)).any():
        names = listing(np.array(fitted.shown_names)[is_lost])
        warn(f"At this prevalence no cut reaches the wanted precision, so these labels flag nothing: {names}.")
    return replace(_shifted(fitted, shifts), keeps=None, thresholds=thresholds, tunings=tunings, prevalence=after)


def _retuned(tuning: Tuning, threshold: float, before: float, after: float, shift: float) -> tuple[Tuning, float]:
    def moved(start: float, distance: float) -> float:
        if start >= NEVER or not distance:
            return start
        return float(sigmoid(logit(np.array([start])) + distance)[0]) if np.isfinite(distance) else NEVER

    if tuning.histogram is None:
        # Costs ask for a probability, whatever the prevalence. The other rules ask for the same rows.
        return tuning, moved(threshold, 0.0 if tuning.rule.kind == "costs" else shift)
    retuned = Tuning(tuning.rule, None, tuning.histogram.at_prevalence(before, after, shift))
    assert retuned.histogram
    was, now = (expected_logit(tuning.rule, one) for one in (tuning.histogram, retuned.histogram))
    if tuning.rule.kind == "precision" and (threshold >= NEVER or not np.isfinite(was)):
        # There is no earlier cut to move, so the probabilities alone decide.
        return retuned, moved(0.5, now)
    return retuned, moved(threshold, now - was)


def _shifted(fitted: PerLabelMap, shifts: Array) -> PerLabelMap:
    """With a number added to each label's logit."""
    coefficients, curves = fitted.coefficients.copy(), fitted.curves
    coefficients[:, 2] += shifts
    if curves is not None:
        own = zip(curves.knots, shifts[fitted.curved_rows], strict=True)
        curves = Curves([(x, y + shift) for (x, y), shift in own])
    passes_through = np.isin(fitted.methods, ("unchanged", "skipped"))
    methods = np.where(passes_through & (shifts != 0), "platt", fitted.methods)
    return replace(fitted, methods=tuple(methods.tolist()), coefficients=coefficients, curves=curves)
