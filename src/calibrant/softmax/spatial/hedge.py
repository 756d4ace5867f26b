"""The hedge: simple probabilities that are mixed in, for when the network fails in a way that the fit has not seen."""

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace
from calibrant.backend.operations import at_rows, gather, tally, top_class, total
from calibrant.engine.tiles import Tile, weights_of
from calibrant.metrics.calibration import log_losses
from calibrant.softmax.spatial.neighbourhood import Neighbourhood

_LEAST_HEDGE, _MOST_HEDGE = 0.05, 0.75
# Factors for the classes need this many cases, and must lower the NLL of the tempered probabilities by this share.
_FEWEST_CASES, _LEAST_GAIN = 8, 0.2
_ROUNDS = 12
_LARGEST_FACTOR = 30.0


def hedge_for(cases: int) -> float:
    """Its share, which is larger with few cases."""
    return max(1 / (cases - 1 + 1 / _MOST_HEDGE), _LEAST_HEDGE)


def fit_factors(sample: Tile, around: Neighbourhood, cases: int) -> Array | None:
    """For a model that favours some classes by far, as class weights make it, the factors that undo that.

    Without them, the hedge would mix that fault back in.
    """
    if cases < _FEWEST_CASES:
        return None
    ratios, weight = np.exp(around.gaps(sample.values)), weights_of(sample)
    wanted, factors = tally(sample.targets, len(ratios), weight), np.ones(len(ratios), np.float32)
    for _ in range(_ROUNDS):
        found = factors * (ratios @ (weight / (factors @ ratios)))
        factors *= np.where(wanted > 0, wanted / (found + 1e-30), 1)
        factors = (factors / factors[wanted.argmax()]).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    plain, best = (
        total(log_losses(true_probabilities(ratios, sample.targets, one, None)), weight) for one in (None, factors)
    )
    return factors if best < (1 - _LEAST_GAIN) * plain else None


def with_factors(ratios: Array, factors: Array | None, top: Array | None) -> Array:
    """`ratios` are the tempered probabilities over the top one. Given `top`, no class passes that one."""
    if factors is None:
        return ratios
    factors = beside(factors, ratios)
    weighed = ratios * factors[:, None]
    return weighed if top is None else namespace(ratios).minimum(weighed, gather(factors, cast(top, "int64")))


def true_probabilities(ratios: Array, targets: Array, factors: Array | None, keeps: str | None) -> Array:
    """What the hedge gives each voxel's true class."""
    weighed = with_factors(ratios, factors, top_class(ratios) if keeps else None)
    return at_rows(weighed, targets) / weighed.sum(0)
