"""Take an objective to its optimum in few passes: first on the sample, then on all the data."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.softmax.fit.data import FitSettings
from calibrant.solvers.adam import Validation, adam
from calibrant.solvers.lbfgs import Preconditioner, lbfgs
from calibrant.solvers.newton import bounded_step, newton
from calibrant.solvers.objective import Derivatives, Solution, Tolerance

# The most parameters of one expert that get a dense Hessian.
DENSE_LIMIT = 700
# A Hessian costs one more gradient for every so many parameters.
_PARAMETERS_PER_GRADIENT = 24
# Newton's last step is not checked if it promises up to this many times the tolerance. The sample's Hessian is
# less exact for more parameters.
_LEAP_FOR_FEW, _LEAP_FOR_MANY = 40, 5
# The gain that may be left, relative to the loss.
_ON_SMALL_DATA, _ON_SMALL_DATA_FOR_MANY = 1e-9, 1e-7
_AFTER_PASSES = 2e-6
_IN_CROSS_VALIDATION = 1e-5
_ON_SAMPLE_FOR_MANY = 1e-4
_LEAST_FOR_LBFGS = 1e-7
ADAM_TOLERANCE = 1e-3
# Starting from the sample's Hessian, an exact one is worth this many more steps' wait.
_EXTRA_WAIT = 3


class FitObjective(Protocol):
    """A penalised mean NLL, with a row of parameters for each expert."""

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives: ...

    def losses(self, x: Array) -> tuple[Array, Array]:
        """Each expert's share of the unpenalised loss, and of the weight."""

    def preconditioner(self, x: Array, rows: Array) -> Preconditioner: ...


@dataclass(frozen=True)
class Objectives:
    """One objective over each kind of data."""

    sample: FitObjective
    whole: FitObjective | None  # None where the sample is all there is
    # On the sample, with a penalty that keeps it from running away. None where the sample is too small to help.
    first_guess: FitObjective | None
    validation: FitObjective | None


@dataclass(frozen=True, eq=False)
class Minimiser:
    """Chooses the solver and its tolerance for each step.

    Attributes:
        size: The parameters of one expert, whose bounds are `lower`.
        prefers_hessians: Whether Newton's method is likely to be quicker than L-BFGS.
        usual_loss: An expert with few voxels needs no more precision than one with this much loss.
    """

    settings: FitSettings
    size: int
    lower: Array | None
    rough: bool
    prefers_hessians: bool = True
    usual_loss: float = 0.0

    def minimise(self, objectives: Objectives, start: Array) -> Solution:
        if self.settings.optimizer == "adam":
            return self._by_adam(objectives, start)
        if objectives.whole is None:
            exact = _ON_SMALL_DATA if self._is_small else _ON_SMALL_DATA_FOR_MANY
            return self._descend(objectives.sample, start, _IN_CROSS_VALIDATION if self.rough else exact)
        if objectives.first_guess is None or self.settings.optimizer == "lbfgs":
            return self._descend(objectives.whole, start, _AFTER_PASSES, objectives.sample)
        guess = self._descend(objectives.first_guess, start, _AFTER_PASSES if self._is_small else _ON_SAMPLE_FOR_MANY)
        hessian = self._hessian_at(guess, objectives.first_guess)
        finished = self._descend(objectives.whole, guess.x, _AFTER_PASSES, objectives.sample, hessian)
        return replace(finished, iterations=guess.iterations + finished.iterations)

    @property
    def _is_small(self) -> bool:
        return self.size < _PARAMETERS_PER_GRADIENT

    @property
    def _may_use_newton(self) -> bool:
        return self.settings.optimizer == "auto" and self.size <= DENSE_LIMIT

    def _tolerance(self, relative: float) -> Tolerance:
        leap = _LEAP_FOR_FEW if self.size <= _PARAMETERS_PER_GRADIENT else _LEAP_FOR_MANY
        return Tolerance(relative, 1e-15 + relative * self.usual_loss / 4, leap)

    def _descend(
        self,
        objective: FitObjective,
        start: Array,
        relative: float,
        cheaper: FitObjective | None = None,
        hessian: Array | None = None,
    ) -> Solution:
        """By Newton's method, or by L-BFGS and then by Newton's if that falls short. `cheaper` preconditions."""
        lower, max_iter = self.lower, self.settings.max_iter
        if not (self._may_use_newton and self.prefers_hessians):
            tolerance = self._tolerance(max(relative / 10, _LEAST_FOR_LBFGS))
            preconditioner = (cheaper or objective).preconditioner
            solution = lbfgs(objective, start, lower, tolerance, max_iter, preconditioner, lr=self.settings.lr)
            if solution.converged.all() or not self._may_use_newton or self.rough:
                return solution
            start = solution.x
        period = 1 + self.size // _PARAMETERS_PER_GRADIENT + (0 if hessian is None else _EXTRA_WAIT)
        return newton(objective, start, lower, self._tolerance(relative), max_iter, hessian=hessian, exact_every=period)

    def _hessian_at(self, guess: Solution, objective: FitObjective) -> Array | None:
        if self.size == 1:
            # The exact one costs next to nothing.
            return None
        if self._is_small or not (self._may_use_newton and self.prefers_hessians):
            return guess.hessian
        # BFGS updates have blurred the solver's own.
        return objective(guess.x, np.arange(len(guess.x)), True).hessian

    def _by_adam(self, objectives: Objectives, start: Array) -> Solution:
        whole, settings, validation = objectives.whole or objectives.sample, self.settings, None
        if settings.patience and objectives.validation:
            validation = Validation(objectives.validation.losses, settings.patience)
        solution = adam(whole, start, self.lower, settings.lr, settings.max_iter, validation)
        gain = self._remaining_gain(solution.x, objectives.sample, whole)
        return replace(solution, converged=gain <= self._tolerance(ADAM_TOLERANCE).at(solution.loss))

    def _remaining_gain(self, x: Array, sample: FitObjective, whole: FitObjective) -> Array:
        rows, lower = np.arange(len(x)), self.lower
        gradient = whole(x, rows, False).gradient
        if self.size <= DENSE_LIMIT:
            return bounded_step(sample(x, rows, True).hessian, gradient, None if lower is None else lower - x)[1]
        free = None if lower is None else (x > lower) | (gradient < 0)
        return np.vecdot(gradient, sample.preconditioner(x, rows).solve(gradient, free)) / 2


def check_finite_fit(weights: Array, loss: float) -> None:
    if not (abs(weights).max() <= np.finfo(np.float32).max and math.isfinite(loss)):
        raise ValueError("The fit reached a non-finite loss or parameter. Check the scale of predictions and of lr.")
