"""The features of a pair of classes in a voxel, its top class and a rival, and the weights that they get.

A rival's logit, less that of the top class, is the weighted sum of these features, in this order:

- `NEAR`: the rival's own neighbourhood;
- `GAP`: its tempered logit less the top one, and `RATIO`: the exponential of that;
- `OF_TOP`: the means of the top class, and `BIAS`: one;
- `MATRIX`, with few classes only: the gap of every class.

Saved files hold weights in this order, so the features and their constants are part of the format.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.shortcuts import positive_part
from calibrant.core.saving import Json, read_float32
from calibrant.softmax.spatial.neighbourhood import MEANS, WIDTHS

NEAR = slice(0, MEANS + WIDTHS + 1)
GAP, RATIO = NEAR.stop, NEAR.stop + 1
OF_TOP = slice(RATIO + 1, RATIO + 1 + MEANS)
BIAS = OF_TOP.stop
MATRIX = slice(BIAS + 1, None)
# Up to this many classes, there is a matrix, and each pair has weights of its own.
FEW_CLASSES = 24
# A class is common in a neighbourhood where the log of its mean probability is above this.
LOG_COMMON = -2.0


def feature_count(classes: int) -> int:
    return MATRIX.start + (classes if classes <= FEW_CLASSES else 0)


def near_features(means: Sequence[Array], log_floor: Array) -> list[Array]:
    """The means, how common the class is at each width, and how much it grows from the first width to the second."""
    common = [positive_part(mean + (log_floor - LOG_COMMON)) for mean in means[:WIDTHS]]
    return [*means, *common, positive_part(means[WIDTHS + 1] - means[WIDTHS])]


@dataclass(frozen=True, eq=False)
class PairWeights:
    """The weights of top class t and rival j are `by_top[t] + by_rival[j] + by_pair[t, j]`, one for each feature."""

    by_top: Array
    by_rival: Array
    by_pair: Array | None

    BUFFERS = ("by_top", "by_rival", "by_pair")

    @property
    def has_matrix(self) -> bool:
        return self.by_pair is not None

    def of(self, top: Any, rival: Any) -> Array:
        """Each may be a class, an array of classes, or a slice for all."""
        weights = self.by_top[top] + self.by_rival[rival]
        return weights if self.by_pair is None else weights + self.by_pair[top, rival]

    def of_all_pairs(self) -> Array:
        """By (top class, rival, feature)."""
        classes = np.arange(len(self.by_top))
        return self.of(classes[:, None], classes)

    def sum_in_graph(self, top: Array, features: Sequence[Array], first: int) -> Array:
        """For tensors, every rival's weighted sum of some features, of which the `first` is named."""

        def term(index: int, feature: Array) -> Array:
            by_rival = self.by_rival[:, index, None]
            if self.by_pair is None:
                return (self.by_top[:, index].index_select(0, top) + by_rival).mul_(feature)
            return (self.by_pair[..., index].T + self.by_top[:, index] + by_rival).index_select(1, top).mul_(feature)

        return functools.reduce(operator.iadd, (term(index, feature) for index, feature in enumerate(features, first)))

    def saved(self) -> Json:
        return {"by_top": self.by_top, "by_rival": self.by_rival, "by_pair": self.by_pair}

    @classmethod
    def restore(cls, saved: Json, classes: int) -> PairWeights:
        has_pairs = saved["by_pair"] is not None
        shape = (classes, MATRIX.start + (classes if has_pairs else 0))
        by_top, by_rival = (read_float32(saved, key, shape) for key in ("by_top", "by_rival"))
        return cls(by_top, by_rival, read_float32(saved, "by_pair", (classes, *shape)) if has_pairs else None)
