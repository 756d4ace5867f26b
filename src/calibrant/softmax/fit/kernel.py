"""Softmax cross-entropy of a linear map on one tile: loss, gradient and curvature."""

from dataclasses import dataclass

from calibrant.backend.arrays import Array, cast, device_of, namespace
from calibrant.backend.operations import inner, pick, positions, total, total_weight
from calibrant.engine.pieces import tile_numbers
from calibrant.softmax.model.linear import Features, LinearModel

# Adding and removing this turns far smaller numbers into zero, before they become slow denormals.
_FLUSH = 1e-12
# Its square still fits in float32.
_LARGEST_ROOT = 1e15


@dataclass(frozen=True, eq=False)
class FeatureTile:
    """The voxels of one expert in one tile, ready for every pass of a fit."""

    model: LinearModel
    expert: int
    features: Features
    truth: Array  # the flat index of each voxel's true class
    weight: Array | None
    blocked: Array | None  # added to the outputs, to leave classes out

    @property
    def first(self) -> int:
        """The first output that has weights."""
        return int(self.model.anchored)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (*self.features, self.truth, self.weight, self.blocked) if a is not None)


def _exponentials(tile: FeatureTile, weights: Array) -> tuple[Array, Array]:
    """exp of the outputs less their maximum, and that difference at the true class."""
    values = tile.model.outputs(tile.features, weights)
    xp = namespace(values)
    if tile.blocked is not None:
        values += tile.blocked
    values -= xp.max(values, axis=0)
    at_truth = pick(values, tile.truth)
    xp.exp(values, out=values)
    values += _FLUSH
    values -= _FLUSH
    return values, at_truth


def loss_and_weight(tile: FeatureTile, weights: Array) -> tuple[Array, Array]:
    values, at_truth = _exponentials(tile, weights)
    losses = namespace(values).log(values.sum(0)) - at_truth
    return total(losses, tile.weight), total_weight(tile.weight, len(losses))


def derivatives(tile: FeatureTile, weights: Array, hessian: bool) -> tuple[Array, Array, Array | None]:
    """The summed loss, its gradient in the shape of `weights`, and the Hessian if it is wanted."""
    values, at_truth = _exponentials(tile, weights)
    xp = namespace(values)
    second = _hessian(tile, values / values.sum(0)) if hessian else None
    # Summing the other classes apart keeps 1 - p exact on confident voxels.
    flat, true = values.reshape(-1), xp.exp(at_truth)
    flat[tile.truth] = 0
    others = values.sum(0)
    loss = true - 1
    loss += others
    xp.log1p(loss, out=loss)
    loss -= at_truth
    true += others
    flat[tile.truth] = -others
    residual = values[tile.first :]
    residual *= (1 if tile.weight is None else tile.weight) / true
    return total(loss, tile.weight), _moment(tile.features, residual), second


def _moment(features: Features, factor: Array) -> Array:
    """The sum over voxels of each row's factor times each of its features."""
    moment = inner(factor, features.shared)
    if features.own is not None:
        moment = namespace(factor).concat([inner(features.own, factor[:, None])[..., 0], moment], axis=1)
    return cast(moment, "float64")


def _variances(probs: Array) -> Array:
    """p (1 - p). float32 loses it on confident voxels, unless 1 - p is the sum of the other classes."""
    small = probs * (probs <= 0.5)
    return small * (1 - small) + (probs - small) * small.sum(0)


def _hessian(tile: FeatureTile, probs: Array) -> Array:
    xp, own, shared = namespace(probs), tile.features.own, tile.features.shared
    rows, voxels = len(probs) - tile.first, probs.shape[1]
    width = sum(array.shape[-2] for array in tile.features if array is not None)
    weight = 1 if tile.weight is None else tile.weight
    spread = (_variances(probs) * weight)[tile.first :]
    step = max(tile_numbers(device_of(probs)) // (rows * width), 256)
    result = 0
    for start in range(0, voxels, step):
        part = slice(start, start + step)
        p = probs[:, part]
        features = xp.broadcast_to(shared[:, part], (rows, len(shared), p.shape[1]))
        if own is not None:
            features = xp.concat([own[..., part], features], axis=1)
        w = None if tile.weight is None else tile.weight[part]
        block = _hessian_part(features, p, w, spread[:, part])
        result = result + cast(block, "float64")
    return result


def _hessian_part(features: Array, probs: Array, weight: Array | None, spread: Array) -> Array:
    xp, (rows, width, voxels) = namespace(probs), features.shape
    factor = probs[len(probs) - rows :]
    scaled = features * (factor if weight is None else factor * xp.sqrt(weight))[:, None]
    flat = scaled.reshape(rows * width, voxels)
    result = -inner(flat, flat) if rows > 1 else xp.empty((width, width), dtype=flat.dtype, device=flat.device)
    xp.multiply(features, spread[:, None], out=scaled)
    index = positions(rows, probs)
    result.reshape(rows, width, rows, width)[index, :, index, :] = inner(scaled, features)
    return result


def curvature_moments(tile: FeatureTile, weights: Array) -> tuple[Array, Array, Array]:
    """Each row's total curvature, and the curvature-weighted sums of its features and of their squares."""
    values, _ = _exponentials(tile, weights)
    reach = tile.model.link.reach(values / values.sum(0))[tile.first :]
    spread = reach * abs(1 - reach) * (1 if tile.weight is None else tile.weight)
    squares = Features(*(None if a is None else a.clip(-_LARGEST_ROOT, _LARGEST_ROOT) ** 2 for a in tile.features))
    return total(spread), _moment(tile.features, spread), _moment(squares, spread)
