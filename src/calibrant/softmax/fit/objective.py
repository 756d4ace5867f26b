"""The penalised mean NLL of a linear model as solvers see it, over any source of tiles."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, contiguous, to_numpy
from calibrant.backend.operations import flat_index
from calibrant.engine.threads import add
from calibrant.engine.tiles import Tile
from calibrant.softmax.fit import kernel
from calibrant.softmax.fit.data import Source
from calibrant.softmax.fit.kernel import FeatureTile
from calibrant.softmax.fit.penalty import Penalty
from calibrant.softmax.model.linear import LinearMap, LinearModel
from calibrant.solvers.lbfgs import Preconditioner
from calibrant.solvers.objective import Derivatives

# Added to a logit, this leaves its class out.
BLOCKED_LOGIT = -1e30
# A row that seems flat may not stay so, and is lent this share of the others' curvature.
_LENT = 1e-3


@dataclass(frozen=True, eq=False)
class FeatureMaker:
    """Splits a tile between the experts, or `only` some of them, and computes their features."""

    fitted: LinearMap  # its parameters are not read
    absent: Array | None = None  # for each class, whether to leave it out
    only: Collection[int] | None = None

    def __call__(self, tile: Tile) -> list[FeatureTile]:
        model = self.fitted.model
        tile = Tile(contiguous(tile.values) if model.experts else tile.values, tile.targets, tile.weight)
        return [self._of_run(tile.take(voxels), expert) for expert, voxels in model.runs(tile, self.only)]

    def _of_run(self, tile: Tile, expert: int) -> FeatureTile:
        model = self.fitted.model
        order = model.order(tile.values, expert)
        logits, excess = self.fitted.compute_bounded_logits(tile.values)
        blocked = None if self.absent is None else blocking(self.absent, logits)
        if excess is not None and bool(excess.any()):
            blocked = add(blocked, cast(excess < 0, "float32") * BLOCKED_LOGIT)
        if blocked is not None:
            blocked = order.arrange(blocked)
        features = model.features(order.arrange(logits))
        return FeatureTile(model, expert, features, flat_index(order.rows_of(tile.targets)), tile.weight, blocked)


def blocking(absent: Array, logits: Array) -> Array:
    """What to add to a tile of logits to leave the absent classes out."""
    return beside(absent[:, None] * BLOCKED_LOGIT, logits, np.float32)


def _for_experts(
    function: Callable[[FeatureTile, Array], Any], slots: dict[int, int], weights: Array, tiles: Sequence[FeatureTile]
) -> dict[int, Any]:
    """Run a kernel function on the tiles of the experts that have a slot in `weights`."""
    sums: dict[int, Any] = {}
    weights = beside(weights, tiles[0].truth) if tiles else weights
    for tile in tiles:
        if (slot := slots.get(tile.expert)) is not None:
            sums[slot] = add(sums.get(slot), function(tile, weights[slot]))
    return sums


@dataclass(frozen=True, eq=False)
class LinearObjective:
    """Row i of the solver's parameters belongs to `experts[i]`, and has this `shape`. `weight` is that of the data."""

    model: LinearModel
    shape: tuple[int, int]
    experts: Array
    source: Source
    weight: float
    penalty: Penalty = ()

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives:
        theta, link, size = x.reshape(-1, *self.shape), self.model.link, x.shape[1]
        derivatives = functools.partial(kernel.derivatives, hessian=hessian)
        if hessian:
            loss, slope, second = self._means(derivatives, theta, rows, [(), self.shape, (size, size)])
            curvature = link.hessian(theta, second)
        else:
            (loss, slope), curvature = self._means(derivatives, theta, rows, [(), self.shape]), None
        gradient = link.gradient(slope)
        for term in self.penalty:
            value, pull = term(theta)
            loss += value
            gradient = gradient + pull
            if curvature is not None:
                curvature += term.hessian()
        return Derivatives(loss, gradient.reshape(x.shape), curvature)

    def losses(self, x: Array) -> tuple[Array, Array]:
        loss, weight = self._means(kernel.loss_and_weight, x.reshape(-1, *self.shape), np.arange(len(x)), [(), ()])
        return loss, weight

    def penalties(self, x: Array) -> float:
        return float(sum(term(x.reshape(-1, *self.shape))[0].sum() for term in self.penalty))

    def preconditioner(self, x: Array, rows: Array) -> Preconditioner:
        """For each row of weights, the features' variances and their common mean, weighted by curvature."""
        theta, shapes = x.reshape(-1, *self.shape), [self.shape[:1], self.shape, self.shape]
        mass, first, second = self._means(kernel.curvature_moments, theta, rows, shapes)
        for moment in (mass, first, second):
            moment += _LENT * moment.mean(axis=1, keepdims=True)
        common = first / np.sqrt(mass + 1e-30)[..., None]
        diagonal = np.maximum(second - common**2, _LENT * second) + 1e-12 / self.weight
        return Preconditioner(diagonal + sum(term.diagonal() for term in self.penalty), common)

    def _means(self, function: Any, theta: Array, rows: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        """For each expert, the means over the data of the first results of a kernel function, which have `shapes`."""
        slots = {expert: slot for slot, expert in enumerate(self.experts[rows].tolist())}
        weights = self.model.link.weights(theta).astype(np.float32)
        results = [np.zeros((len(rows), *shape)) for shape in shapes]
        for slot, sums in (self.source(functools.partial(_for_experts, function, slots, weights)) or {}).items():
            for result, value in zip(results, sums, strict=False):
                result[slot] = to_numpy(value)
        for result in results:
            result /= self.weight
        return results
