"""Fit the shares of the tempered, the raw and the uniform distribution, once the temperature is known."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace, to_numpy
from calibrant.backend.operations import at_rows, inner, total, total_weight
from calibrant.backend.softmax import cross_entropy, shifted
from calibrant.engine.threads import add
from calibrant.engine.tiles import Tile
from calibrant.softmax.fit.data import FitData, FitSettings, LossSums, MethodFit, Source
from calibrant.softmax.fit.minimising import ADAM_TOLERANCE
from calibrant.softmax.fit.temperature import fit_temperature
from calibrant.softmax.model.tempered import MixtureMap, TemperatureMap, compute_uniform_probabilities
from calibrant.solvers.adam import Validation, adam
from calibrant.solvers.newton import bounded_step, newton
from calibrant.solvers.objective import Derivatives, Solution, Tolerance

# Keeps a voxel's likelihood, and its inverse squared, inside float32.
_SMALLEST = 1e-15
_LOWER = np.array([1e-6, 0, 0])
_NEWTON_START, _ADAM_START = np.array([[0.9, 0.09, 0.01]]), np.array([[1.0, 0, 0]])
_ON_SAMPLE, _ON_ALL_DATA = Tolerance(1e-8, 1e-12, 40), Tolerance(2e-6, 1e-12, 40)
# The shares lie between 0 and 1, so Adam needs a smaller step for them than for the temperature.
_ADAM_SLOWDOWN = 10


@dataclass(frozen=True, eq=False)
class LikelihoodTile:
    values: Array  # (3, n): each part's probability of the true class
    weight: Array | None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.values, self.weight) if array is not None)


def likelihood_tiles(tempered: TemperatureMap, tile: Tile) -> list[LikelihoodTile]:
    if not tile.size:
        return []
    xp, gaps = namespace(tile.values), shifted(tempered.encoding.logits(tile.values))
    uniform = compute_uniform_probabilities(gaps * tempered.slope)
    scaled, raw = (xp.exp(-cross_entropy(part, tile.targets)) + _SMALLEST for part in (gaps * tempered.slope, gaps))
    uniform = at_rows(uniform, tile.targets) if uniform.ndim else xp.full_like(raw, uniform)
    return [LikelihoodTile(xp.stack([scaled, raw, uniform]), tile.weight)]


def _sums(shares: Array, hessian: bool, tiles: Sequence[LikelihoodTile]) -> LossSums | None:
    sums = None
    for tile in tiles:
        mixed = beside(shares, tile.values, np.float32) @ tile.values
        ratios = tile.values / mixed
        weighted = ratios if tile.weight is None else ratios * tile.weight
        second = cast(inner(weighted, ratios), "float64") if hessian else None
        loss = -total(namespace(mixed).log(mixed), tile.weight)
        sums = add(sums, LossSums(total_weight(tile.weight, len(mixed)), loss, -total(weighted), second))
    return sums


@dataclass(frozen=True, eq=False)
class MixtureObjective:
    """The NLL plus the shares' sum less 1, whose optimum lies on the simplex without being told to."""

    source: Source
    weight: float

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives:
        sums: LossSums = self.source(functools.partial(_sums, x[0], hessian))
        loss, gradient = (to_numpy(one)[None] / self.weight for one in (sums.loss, sums.gradient))
        curvature = to_numpy(sums.hessian)[None] / self.weight if hessian else None
        return Derivatives(loss + x.sum() - 1, gradient + 1, curvature)

    def losses(self, x: Array) -> tuple[Array, Array]:
        sums: LossSums = self.source(functools.partial(_sums, x[0] / x.sum(), False))
        return to_numpy(sums.loss)[None], to_numpy(sums.weight)[None]


def fit_mixture(data: FitData, settings: FitSettings) -> MethodFit[MixtureMap]:
    first, weight = fit_temperature(data, settings), data.survey.weight
    prepare = functools.partial(likelihood_tiles, first.map)
    on_sample = MixtureObjective(data.held(prepare(data.survey.sample)), weight)
    whole, validation = (
        None if dataset is None else MixtureObjective(data.streamed(dataset, prepare), weight)
        for dataset in (data.dataset, data.validation)
    )
    if settings.optimizer == "adam":
        solution = _by_adam(whole or on_sample, validation, settings)
    else:
        solution = newton(on_sample, _NEWTON_START, _LOWER, _ON_SAMPLE, settings.max_iter)
        if whole is not None:
            # The sample may lack the few voxels that only the uniform part explains.
            start = np.maximum(solution.x, [0, 0, 1 / weight])
            solution = newton(whole, start, _LOWER, _ON_ALL_DATA, settings.max_iter)
    mass = solution.x.sum()
    fitted = MixtureMap(
        classes=data.classes, encoding=first.map.encoding, log_slope=first.map.log_slope, shares=solution.x[0] / mass
    )
    return MethodFit(
        fitted,
        float(solution.loss[0] - mass + 1 + np.log(mass)),
        converged=first.converged and bool(solution.converged[0]),
        iterations=first.iterations + solution.iterations,
        stopped_early=first.stopped_early or solution.stopped_early,
        worse_than_chance=first.worse_than_chance,
    )


def _by_adam(objective: MixtureObjective, held_out: MixtureObjective | None, settings: FitSettings) -> Solution:
    validation = Validation(held_out.losses, settings.patience) if held_out and settings.patience else None
    solution = adam(objective, _ADAM_START, _LOWER, settings.lr / _ADAM_SLOWDOWN, settings.max_iter, validation)
    x = solution.x / solution.x.sum()
    loss, gradient, hessian = objective(x, None, True)
    _, gain = bounded_step(hessian, gradient, _LOWER - x)
    return replace(solution, x=x, loss=loss, converged=gain <= ADAM_TOLERANCE * loss)
