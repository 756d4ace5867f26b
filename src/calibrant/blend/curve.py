"""From the blended rank to a probability: through a reference model, or through the labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves, Knots
from calibrant.backend.tails import logit
from calibrant.engine.folds import FOLDS
from calibrant.labels.histograms import Ranges, condensed, ranges_of
from calibrant.labels.table import LabelTable
from calibrant.metrics.runs import sorted_runs
from calibrant.multilabel.choice import fold_losses
from calibrant.multilabel.fitting import CHOICE_BINS, FIT_BINS
from calibrant.multilabel.isotonic import isotonic_knots
from calibrant.multilabel.logistic import Logistic
from calibrant.multilabel.scale import Scale

_STEPS_PER_BIN = 32


def default_bins(rows: int) -> int:
    return max(1, round(1000 * (rows / 100_000) ** 0.5))


def reference_knots(blended: Array, reference: Array, n_bins: int) -> Knots:
    """The reference's mean in bins of equal count, made non-decreasing, as logits at the bins' mean ranks."""
    from scipy.optimize import isotonic_regression

    n_bins = min(n_bins, len(blended))
    # Bins are made of much finer, equal steps, which needs no sort.
    step = (blended * min(n_bins * _STEPS_PER_BIN, 1 << 22)).astype(np.intp)
    sums = [np.bincount(step, values) for values in (None, blended, reference)]
    owner = (np.cumsum(sums[0]) - sums[0]) * n_bins // len(blended)
    counts, ranks, means = (np.bincount(owner, values) for values in sums)
    filled = counts > 0
    fitted = isotonic_regression(means[filled] / counts[filled], weights=counts[filled]).x
    x, kept = np.unique(ranks[filled] / counts[filled], return_index=True)
    # A bin of exact zeros says "below what the reference resolves", not "impossible".
    least = min(0.5 / len(blended), *fitted[fitted > 0][:1], *(1 - fitted[fitted < 1][-1:]))
    return x, np.maximum.accumulate(logit(np.clip(fitted, least / 2, 1 - max(least / 2, 1e-15))))[kept]


def label_knots(table: LabelTable, references: Sequence[Knots] | None) -> list[Knots]:
    """Isotonic regression on the rank or Platt on the reference's curve, whichever cross-validates better."""
    count = len(table)
    as_is = Scale("logits", np.zeros(count), np.ones(count))
    usable = (table.targets == 0).any(axis=1) & (table.targets == 1).any(axis=1)

    def isotonic(label: int) -> Knots:
        if table.targets[label].max() < 0:
            return np.zeros(1), np.zeros(1)
        return isotonic_knots(sorted_runs(*table.cells(label)), lambda ranks: ranks)

    if references is None:
        return table.for_each_label(isotonic)
    curved = replace(table, scores=Curves(references)(table.scores))
    ranges = _ranges(curved)
    family = Logistic(False, False, as_is, ranges.bulk(of_logits=False)[1], 100)
    fit = family.fit(condensed(curved, ranges, FIT_BINS), usable)
    platt = fold_losses(
        condensed(curved, ranges, CHOICE_BINS, FOLDS), as_is, {"platt": (family, fit)}, usable, keeps_decision=False
    )
    ranked = fold_losses(
        condensed(table, _ranges(table), 2 * CHOICE_BINS, FOLDS), as_is, {}, usable, keeps_decision=False
    )
    smooth = fit.converged & (platt["platt"].sum(axis=1) <= ranked["isotonic"].sum(axis=1))

    def chosen(label: int) -> Knots:
        (x, y), (slope, intercept) = references[label], fit.theta[label]
        return (x, y) if not usable[label] else (x, slope * y + intercept) if smooth[label] else isotonic(label)

    return table.for_each_label(chosen)


def _ranges(table: LabelTable) -> Ranges:
    ranges = ranges_of(table)
    assert ranges is not None
    return ranges
