"""Tell the cases that are unlike those of the fit, and say in what way."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.saving import Json, read_numbers
from calibrant.review.conformal import Bounds, cases_needed
from calibrant.review.table import Table

# The share of familiar cases that pass, where there are enough fitting cases to know.
_PASSING = 0.95
_LEAST_CUT = 3.0
_MOST_FOLDS = 50
# The median distance of a normal variable from its centre is its deviation over this.
_NORMAL = 1.4826
# Where most cases lack a structure, that median is zero. This share of the deviation then stands in.
_OF_DEVIATION = 0.7
# Smaller differences mean nothing. The sizes of the image and its voxels, which come last, must differ by far more.
_LEAST_SPREAD, _LEAST_SPREADS_OF_SIZES = 0.02, (0.15, 0.3)
_LEAST_LOSS = 1e-3
# For each kind of measure, what a low and a high value mean.
_OF_CLASSES = (
    ("{} takes up far less of the image than usual", "{} takes up far more of the image than usual"),
    ("the outline of {} is far surer than usual", "the outline of {} is far more doubtful than usual"),
)
_OF_CASES = (
    ("the network is far surer than usual overall", "the network is far less sure than usual overall"),
    ("it has fewer axes than usual", "it has more axes than usual"),
    ("the image is far smaller than usual", "the image is far larger than usual"),
    ("its voxels are far smaller than usual", "its voxels are far larger than usual"),
)
_OF_GEOMETRY = 3


@dataclass(frozen=True, eq=False)
class Usual:
    """A case is unusual if any of its measures is more than `cut` spreads from its centre."""

    centres: Array
    spreads: Array
    cut: float

    @classmethod
    def fit(cls, table: Table, sizes: Array) -> Usual:
        units = table.units
        measures, folds, distances = _measures(table, sizes), units % _MOST_FOLDS, np.zeros(len(units))
        for fold in np.unique(folds).tolist():
            centres, spreads = _centres_and_spreads(measures[folds != fold])
            distances[folds == fold] = (abs(measures[folds == fold] - centres) / spreads).max(axis=1)
        threshold = _estimate_threshold(Bounds.of(distances, units))
        return cls(*_centres_and_spreads(measures), max(threshold, _LEAST_CUT))

    def reasons(self, table: Table, sizes: Array, names: Sequence[str]) -> list[str]:
        """For each case; empty for a familiar one."""
        words = [[text.format(name) for text in pair] for pair in _OF_CLASSES for name in names]
        words += map(list, _OF_CASES)
        distances = (_measures(table, sizes) - self.centres) / self.spreads
        # Of the measures that are far out, the plainest is named: the image's geometry, or else a structure's share.
        plainness = np.zeros(len(words))
        plainness[: len(names)], plainness[-_OF_GEOMETRY:] = 1, 2
        is_far = abs(distances) > self.cut
        is_plainest = is_far * plainness == (is_far * plainness).max(axis=1, keepdims=True)
        farthest = (abs(distances) * is_plainest).argmax(axis=1)
        found = zip(farthest.tolist(), distances[np.arange(len(distances)), farthest].tolist(), strict=True)
        return [words[measure][distance > 0] if abs(distance) > self.cut else "" for measure, distance in found]

    @classmethod
    def restore(cls, saved: Json, classes: int) -> Usual:
        shape = (len(_OF_CLASSES) * classes + len(_OF_CASES),)
        spreads, cut = read_numbers(saved, "spreads", shape, 1e-30), read_numbers(saved, "cut", (), 0)
        return cls(read_numbers(saved, "centres", shape), spreads, float(cut))


def _estimate_threshold(distances: Bounds) -> float:
    """Return the distance that a fraction `_PASSING` of in-distribution cases stay below."""
    if distances.count >= cases_needed(_PASSING):
        return float(distances.at(_PASSING))
    # A new case exceeds the largest of n distances with probability 1 / (n + 1). Extrapolate an exponential tail.
    upper_half = distances.scores[(distances.count - 1) // 2 :]
    tail_scale = np.mean(upper_half[1:] - upper_half[0])
    return float(upper_half[-1] - tail_scale * np.log((1 - _PASSING) * (distances.count + 1)))


def _measures(table: Table, sizes: Array) -> Array:
    predicted, dimensions = table.predicted, [geometry.dimensions for geometry in table.geometries]
    voxels = np.maximum(predicted.voxels, 1)
    shares, losses = (predicted.mass + 1) / voxels[:, None], 1 + _LEAST_LOSS - predicted.soft_dice.clip(0, 1)
    of_cases = [predicted.log_doubt / voxels, dimensions, np.log(voxels * sizes), np.log(sizes)]
    return np.column_stack([np.log(shares), np.log(losses), *of_cases])


def _centres_and_spreads(measures: Array) -> tuple[Array, Array]:
    centres = np.median(measures, axis=0)
    spreads = np.maximum(_NORMAL * np.median(abs(measures - centres), axis=0), _OF_DEVIATION * measures.std(axis=0))
    others = len(centres) - len(_LEAST_SPREADS_OF_SIZES)
    return centres, np.maximum(spreads, [*[_LEAST_SPREAD] * others, *_LEAST_SPREADS_OF_SIZES])
