"""The sums that every metric is made from. Each array's first axis has the cases, or buckets of rows.

A pass has a stage for the raw predictions, unless they are raw scores, and one for each calibrator. An evaluation takes
two of them, as "before" and "after".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from calibrant.backend.arrays import Array

# The name of a stage whose intervals are computed separately.
ALONE = "alone"


class ClassStage(NamedTuple):
    """For one class a voxel. A gap is the summed probability less the weight of the voxels where it came true."""

    scores: dict[str, Array]  # of each metric that is a mean over voxels
    top_weight: Array  # by (band of distance, foreground, bin of the top class's probability)
    top_gap: Array
    top_correct: Array
    correct: Array  # by class, like the next two
    chosen: Array
    true: Array
    class_gap: Array  # by (class, bin)
    # Of each metric that is first computed for each case. They are filled in once the cases are whole.
    of_cases: dict[str, Array]
    changed: Array | None = None  # from the raw top class
    outside: Array | None = None  # by class: labelled voxels outside the predictions' crop

    @property
    def true_volume(self) -> Array:
        """By class: `true`, plus the labelled voxels outside the crop."""
        return self.true if self.outside is None else self.true + self.outside

    @property
    def volume_gap(self) -> Array:
        """By class: the summed probability minus `true_volume`."""
        gap = self.class_gap.sum(axis=-1)
        return gap if self.outside is None else gap - self.outside


class LabelStage(NamedTuple):
    """For yes/no labels. Each array is by label."""

    scores: dict[str, Array]
    gap: Array  # and by bin
    hits: Array
    chosen: Array


class ClassSums(NamedTuple):
    weight: Array
    stages: dict[str, ClassStage]
    cases: Array | None = None


class LabelSums(NamedTuple):
    weight: Array
    stages: dict[str, LabelStage]
    positives: Array
    outside: Array | None = None  # positives outside the predictions' crop

    @property
    def true_volume(self) -> Array:
        """By label: `positives`, plus those outside the crop."""
        return self.positives if self.outside is None else self.positives + self.outside


def map_sums[Sums](function: Callable[..., Array], first: Sums, *others: Sums) -> Sums:
    """Apply `function` to each array of some sums, with the matching arrays of `others`."""
    result: Any = None
    if isinstance(first, dict):
        result = {key: map_sums(function, *(sums[key] for sums in (first, *others))) for key in first}  # type: ignore[index]
    elif isinstance(first, tuple):
        result = type(first)(*(map_sums(function, *parts) for parts in zip(first, *others, strict=True)))
    elif first is not None:
        result = function(first, *others)
    return result  # type: ignore[no-any-return]
