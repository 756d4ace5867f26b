"""Fit a linear model: its experts are separate problems, which are solved in groups that share their passes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.dataset import Dataset
from calibrant.softmax.fit.data import FitData, FitSettings, MethodFit
from calibrant.softmax.fit.minimising import DENSE_LIMIT, Minimiser, Objectives, check_finite_fit
from calibrant.softmax.fit.objective import FeatureMaker, LinearObjective
from calibrant.softmax.fit.penalty import Penalty
from calibrant.softmax.model.linear import LinearMap, LinearModel

# A prior makes a problem easy for L-BFGS. Past this many parameters, Hessians then pay only where they save passes.
_ALWAYS_DENSE = 130
# With experts they do so only if the sample is less than this share of the data.
_SMALL_SHARE = 0.25
# A group of experts keeps the solver's state to about this many numbers.
_STATE_NUMBERS = 3_000_000
_HESSIAN_COPIES, _LBFGS_VECTORS = 3, 30


@dataclass(frozen=True, eq=False)
class LinearPrior:
    """What holds the parameters, the same for every expert. Arrays are (rows, features).

    Attributes:
        restraint: Keeps the fit on the sample from running away, where `penalty` does not.
        is_default: Whether `penalty` has the default prior on the weights, as against an explicit one.
    """

    start: Array
    lower: Array | None
    penalty: Penalty
    restraint: Penalty
    is_default: bool


def fit_linear(unfitted: LinearMap, prior: LinearPrior, data: FitData, settings: FitSettings) -> MethodFit[LinearMap]:
    """Find the parameters of a map that has all else. `data` has a warm start."""
    assert data.warm_start is not None
    model, size = unfitted.model, prior.start.size
    experts = np.arange(model.shape(data.classes)[0])
    minimiser = Minimiser(
        settings,
        size,
        None if prior.lower is None else prior.lower.ravel(),
        data.rough,
        _prefers_hessians(model, prior, data),
        min(data.warm_start.nll, 1.0) / len(experts),
    )
    # Only a prior can hold the parameters of a class that is left out.
    absent = data.survey.absent if prior.is_default and data.survey.absent.any() else None
    maker = FeatureMaker(unfitted, absent)
    of_sample = maker(data.survey.sample)

    solutions, nll = [], 0.0
    for group in np.array_split(experts, _group_count(minimiser, len(experts))):
        members = set(group.tolist())
        source = data.held([tile for tile in of_sample if tile.expert in members])
        on_sample = LinearObjective(model, prior.start.shape, group, source, data.survey.weight, prior.penalty)
        objectives = _objectives(on_sample, replace(maker, only=members), unfitted, prior, data)
        solution = minimiser.minimise(objectives, np.tile(prior.start.ravel(), (len(group), 1)))
        nll += float(solution.loss.sum()) - on_sample.penalties(solution.x)
        solutions.append(replace(solution, hessian=None))

    parameters = np.concat([solution.x for solution in solutions]).reshape(-1, *prior.start.shape)
    check_finite_fit(model.link.weights(parameters), nll)
    return MethodFit(
        replace(unfitted, parameters=parameters),
        nll,
        absent is None,
        all(solution.converged.all() for solution in solutions),
        max(solution.iterations for solution in solutions),
        any(solution.stopped_early for solution in solutions),
        data.warm_start.worse_than_chance,
    )


def _prefers_hessians(model: LinearModel, prior: LinearPrior, data: FitData) -> bool:
    saves_passes = data.dataset is not None and (not model.experts or data.survey.share < _SMALL_SHARE)
    size: int = prior.start.size
    return size <= (DENSE_LIMIT if saves_passes or not prior.is_default else _ALWAYS_DENSE)


def _group_count(minimiser: Minimiser, experts: int) -> int:
    if minimiser.settings.optimizer == "adam":
        # Early stopping may watch all experts together.
        return 1
    size = minimiser.size
    state = size * (_HESSIAN_COPIES * size if minimiser.prefers_hessians else _LBFGS_VECTORS)
    return min(math.ceil(experts * state / _STATE_NUMBERS), experts)


def _objectives(
    on_sample: LinearObjective, maker: FeatureMaker, unfitted: LinearMap, prior: LinearPrior, data: FitData
) -> Objectives:
    def over(dataset: Dataset | None, prepare: FeatureMaker) -> LinearObjective | None:
        if dataset is None:
            return None
        return replace(on_sample, source=data.streamed(dataset, prepare, unfitted.tile_numbers))

    sample_helps = data.survey.sample.size >= math.prod(unfitted.model.shape(data.classes))
    return Objectives(
        on_sample,
        over(data.dataset, maker),
        replace(on_sample, penalty=[*prior.penalty, *prior.restraint]) if sample_helps else None,
        over(data.validation, replace(maker, absent=None)),
    )
