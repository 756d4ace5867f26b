"""The best decision threshold for each label, found by trying every cut."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing, warn
from calibrant.inputs.checks import check_unit_range
from calibrant.labels.reading import LabelReader, read_table
from calibrant.labels.reading import label_names as settle_names
from calibrant.labels.table import default_names
from calibrant.metrics.rules import Rule, rules_of
from calibrant.metrics.runs import Runs, sorted_runs


def best_cut(runs: Runs, rule: Rule, spare: float = 0) -> tuple[float, float]:
    """The scores just below and just above the best cut; NaN on a side that has none.

    A best cut lies just under a positive or above everything, since moving it up past negatives only helps.
    """
    hits, weight = np.concat([[0], runs.positives[::-1].cumsum()])[::-1], runs.weight
    places, positives = np.concat([runs.start, [len(runs.ordered)]]), float(hits[0])
    alarms = weight - runs.weight_before(places) - hits
    place = places[rule.merit(hits, alarms, positives, weight - positives, spare).argmax()]
    return runs.ordered[place - 1] if place else np.nan, runs.ordered[place] if place < len(runs.ordered) else np.nan


def between(cuts: Array) -> Array:
    """For (L, 2) probabilities around cuts, thresholds that only the upper ones reach, in their own dtype."""
    below, above = cuts.T
    above = np.where(np.isnan(above), np.maximum(np.nextafter(below, np.inf), 1), above)
    middle = (np.nan_to_num(below) + above) / 2
    return np.where(middle <= below, above, middle)


def tune_thresholds(
    probs: Any,
    targets: Any,
    metric: Any = "f1",
    *,
    sample_weight: Any = None,
    label_names: Sequence[str] | None = None,
    ignore_index: int = -100,
) -> dict[str, float]:
    """For each label, the threshold at which `probs >= threshold` scores best. A label with one class gets 0.5.

    Args:
        metric: "f1", another F-score such as "f2", "youden", `(cost of a false positive, of a false negative)`,
            or an operating point such as "sensitivity=0.9". A dict gives labels their own; the others get "f1".

    >>> tune_thresholds([0.125, 0.25, 0.5, 0.75], [0, 0, 1, 1])
    {'label_0': 0.375}
    """
    names = settle_names(probs, targets, label_names)
    table = read_table(probs, targets, LabelReader(ignore_index, names, ("probs", "targets")), sample_weight)
    check_unit_range(float(table.scores.min()), float(table.scores.max()), "probs")
    names = names or default_names(len(table))
    rules = rules_of(metric, names)

    def cut(label: int) -> tuple[float, float]:
        scores, positive, weight = table.cells(label)
        if (rule := rules[label]) is None:
            return 0.5, 0.5
        mixed = 0 < np.count_nonzero(positive) < len(positive)
        return best_cut(sorted_runs(scores, positive, weight), rule) if mixed else (np.nan, np.nan)

    thresholds = between(np.array(table.for_each_label(cut), table.scores.dtype))
    if (skipped := np.isnan(thresholds)).any():
        warn(f"These labels have only one class, and keep the threshold 0.5: {listing(np.array(names)[skipped], 50)}.")
    return dict(zip(names, np.where(skipped, 0.5, thresholds).tolist(), strict=True))
