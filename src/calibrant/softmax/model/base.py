"""What all softmax maps share: the softmax of their logits, and keeping the top class exactly."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array, is_tensor, namespace
from calibrant.backend.operations import gather, top_class, where_true
from calibrant.backend.shortcuts import row_numbers, spare
from calibrant.backend.softmax import cross_entropy, keep_top, normalised_exp, shifted
from calibrant.core.saving import Json
from calibrant.engine.tiles import Tile
from calibrant.fitted.maps import TileMap
from calibrant.softmax.model.encoding import Encoding

# Only a logit this close to the top one can overtake it by rounding.
_CLOSE = 4e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class SoftmaxMap(TileMap):
    encoding: Encoding

    per_label = False

    @abstractmethod
    def logits(self, values: Array, context: Array | None) -> Array:
        """The calibrated logits, as a new array. Where the top class is kept, the largest is zero."""

    def tile_logits(self, values: Array, context: Array | None) -> Array:
        """The same, by a route that may look at the values."""
        return self.logits(values, context)

    @property
    def input_type(self) -> str:
        return self.encoding.input_type

    def forward(self, predictions: Array, spacing: Sequence[float] | None) -> Array:
        values = predictions.reshape(self.classes, -1)
        return self._softmax(self.logits(values, None), values, None).reshape(predictions.shape)

    def probabilities(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        return without_overflow(self._softmax(self.tile_logits(values, context), values, out))

    def kept_logits(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        """Logits that keep exactly what the probabilities keep."""
        logits = self.tile_logits(values, context)
        return self._keeping_top(logits, values, lambda same: same) if self.keeps else logits

    def decisions(self, probs: Array) -> Array:
        return row_numbers(probs) == top_class(probs)

    def losses(self, tile: Tile) -> Array:
        """Each voxel's negative log-likelihood."""
        return cross_entropy(shifted(self.tile_logits(tile.values, tile.context)), tile.targets)

    def saved(self) -> Json:
        return {"classes": self.classes, "class_names": self.names, "log_floor": self.encoding.knee}

    def _softmax(self, logits: Array, values: Array, out: Array | None) -> Array:
        if self.keeps:
            monotone = self.keeps == "order"
            return self._keeping_top(logits, values, functools.partial(normalised_exp, out=out, monotone=monotone))
        xp = namespace(logits)
        return normalised_exp(xp.subtract(logits, xp.max(logits, axis=0), out=spare(logits)), out)

    def _keeping_top(self, logits: Array, values: Array, finish: Callable[[Array], Array]) -> Array:
        """`finish(logits)` with the top class of `values`. `finish` may overwrite both."""
        if is_tensor(logits):
            return keep_top(finish(logits), top_class(values))
        is_near = logits > -_CLOSE
        if np.count_nonzero(is_near) == logits.shape[1]:
            return finish(logits)
        crowded = where_true(is_near.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(self.classes)) > 1)
        top = top_class(gather(values, crowded))
        result = finish(logits)
        result[:, crowded] = keep_top(gather(result, crowded), top)
        return result


def without_overflow(probs: Array) -> Array:
    if math.isnan(float(probs[0].min())):
        raise ValueError("predictions are so large that the calibrated logits overflow float32.")
    return probs
