"""The maps that have one temperature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace
from calibrant.backend.operations import top_class
from calibrant.backend.shortcuts import lower_bound, spare, upper_bound
from calibrant.backend.softmax import finite_log, keep_top, normalised_exp, shifted
from calibrant.core.saving import Json
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.bounds import MASKED_MARGIN


@dataclass(frozen=True, eq=False, kw_only=True)
class TemperatureMap(SoftmaxMap):
    """`softmax(z / T)`. `log_slope` is `-log T`."""

    log_slope: float
    keeps: str | None = "order"
    slope: float = field(init=False)

    BUFFERS: ClassVar[tuple[str, ...]] = ("encoding", "slope")

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", math.exp(self.log_slope))

    @property
    def temperature(self) -> float:
        return math.exp(-self.log_slope)

    def logits(self, values: Array, context: Array | None) -> Array:
        gaps = self._gaps(values)
        return namespace(gaps).multiply(gaps, self.slope, out=spare(gaps))

    def saved(self) -> Json:
        return {**super().saved(), "parameters": [[[self.log_slope]]]}

    def _gaps(self, values: Array) -> Array:
        return shifted(self.encoding.logits(values, monotone=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureMap(TemperatureMap):
    """A mixture of the tempered, the raw and the uniform distribution, with these three `shares`."""

    shares: Array
    weights: Array = field(init=False)

    BUFFERS = ("encoding", "slope", "weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weights", self.shares.astype(np.float32))

    def forward(self, predictions: Array, spacing: Sequence[float] | None) -> Array:
        return self.probabilities(predictions.reshape(self.classes, -1), None).reshape(predictions.shape)

    def probabilities(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        return keep_top(self._mixed(values), top_class(values))

    def logits(self, values: Array, context: Array | None) -> Array:
        return cast(finite_log(self._mixed(values)), "float32")

    def kept_logits(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        return keep_top(self.logits(values, context), top_class(values))

    def saved(self) -> Json:
        return {**super().saved(), "shares": self.shares}

    def _mixed(self, values: Array) -> Array:
        gaps, weights = self._gaps(values), beside(self.weights, values)
        scaled = gaps * self.slope
        uniform = compute_uniform_probabilities(scaled)
        mixed = normalised_exp(scaled, monotone=True)
        raw = normalised_exp(gaps, monotone=True)
        mixed *= weights[0]
        raw *= weights[1]
        mixed += raw
        mixed += weights[2] * uniform
        return mixed.clip(0, 1) if upper_bound(mixed) > 1 else mixed


def compute_uniform_probabilities(scaled_logits: Array) -> Array:
    """Return the uniform distribution over the unmasked classes, for temperature-scaled logits whose maximum is 0."""
    if lower_bound(scaled_logits) >= -MASKED_MARGIN:
        return np.float32(1 / len(scaled_logits))
    is_unmasked = cast(scaled_logits >= -MASKED_MARGIN, "float32")
    return is_unmasked / is_unmasked.sum(0)
