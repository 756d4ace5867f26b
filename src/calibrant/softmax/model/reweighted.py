"""A map for another prevalence: each class's probability times a factor, brought to a sum of 1 again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, beside, namespace
from calibrant.core.saving import Json
from calibrant.engine.pieces import Piece
from calibrant.fitted.prevalence import old_and_new
from calibrant.softmax.model.base import SoftmaxMap

# The largest factor is 1, and the sum over the classes must not underflow float32.
LEAST_FACTOR = 1e-30


@dataclass(frozen=True, eq=False, kw_only=True)
class ReweightedMap(SoftmaxMap):
    base: SoftmaxMap
    factors: Array  # float32

    BUFFERS = ("base", "factors")

    @property
    def image_channels(self) -> int:
        return self.base.image_channels

    @property
    def halo_numbers(self) -> int | None:
        return self.base.halo_numbers

    @property
    def tile_numbers(self) -> int:
        return self.base.tile_numbers

    def check_dimensions(self, spatial_shape: Sequence[int]) -> None:
        self.base.check_dimensions(spatial_shape)

    def read_around(self, piece: Piece) -> Callable[[Piece], Array | None]:
        return self.base.read_around(piece)

    def forward(self, predictions: Array, spacing: Sequence[float] | None, *image: Array) -> Array:
        probs = self.base.forward(predictions, spacing, *image).reshape(self.classes, -1)
        return self._weighted(probs).reshape(predictions.shape)

    def probabilities(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        return self._weighted(self.base.probabilities(values, context))

    def logits(self, values: Array, context: Array | None) -> Array:
        return self.base.kept_logits(values, context) + namespace(values).log(beside(self.factors, values))[:, None]

    def saved(self) -> Json:
        return self.base.saved() | {"class_factors": self.factors}

    def _weighted(self, probs: Array) -> Array:
        probs = probs * beside(self.factors, probs)[:, None]
        return probs / probs.sum(0)


def as_learnt(fitted: SoftmaxMap) -> SoftmaxMap:
    return fitted.base if isinstance(fitted, ReweightedMap) else fitted


def reweighted(fitted: SoftmaxMap, factors: Array) -> SoftmaxMap:
    """The factors come on top of any that it has."""
    if isinstance(fitted, ReweightedMap):
        factors = factors * fitted.factors
    return ReweightedMap(
        classes=fitted.classes,
        names=fitted.names,
        fingerprint=fitted.fingerprint,
        hints=fitted.hints,
        encoding=fitted.encoding,
        base=replace(as_learnt(fitted), fingerprint=(), hints={}),
        factors=np.maximum(factors / factors.max(), 2 * LEAST_FACTOR).astype(np.float32),
    )


def at_prevalence(fitted: SoftmaxMap, prevalence: Any, old: Any) -> SoftmaxMap:
    before, after = old_and_new(fitted, prevalence, old)
    factors = np.divide(after, before, out=np.ones(fitted.classes), where=before > 0)
    return replace(reweighted(fitted, factors), prevalence=after)
