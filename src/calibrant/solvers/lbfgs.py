"""L-BFGS with lower bounds and a strong-Wolfe line search, for problems too large for a dense Hessian."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.solvers.line_search import line_search
from calibrant.solvers.objective import Derivatives, Objective, Solution, Tolerance

_HISTORY_NUMBERS = 200_000
_CALM_STEPS = 2


@dataclass(frozen=True)
class Preconditioner:
    """A Hessian estimate made of blocks `diag(diagonal) + outer(common, common)`; (problems, blocks, size)."""

    diagonal: Array
    common: Array

    def __getitem__(self, rows: Array) -> Preconditioner:
        return Preconditioner(self.diagonal[rows], self.common[rows])

    def solve(self, vector: Array, free: Array | None) -> Array:
        """Apply the inverse of the part that belongs to the free variables (Sherman and Morrison)."""
        inverse = (1 if free is None else free.reshape(self.diagonal.shape)) / self.diagonal
        scaled, common = vector.reshape(inverse.shape) * inverse, self.common * inverse
        common *= (np.vecdot(self.common, scaled) / (1 + np.vecdot(self.common, common)))[..., None]
        scaled -= common
        return scaled.reshape(vector.shape)


def lbfgs(
    objective: Objective,
    start: Array,
    lower: Array | None,
    tolerance: Tolerance,
    max_iter: int,
    preconditioner_at: Callable[[Array, Array], Preconditioner],
    *,
    lr: float = 1.0,
) -> Solution:
    """Minimise each row's problem. `lr` is the length at which each line search starts."""
    result, rows = start.copy(), np.arange(len(start))
    x, here = start, objective(start, rows, False)
    loss, converged, calm = here.loss.copy(), np.zeros(len(x), bool), np.zeros(len(x), int)
    history: list[tuple[Array, Array, Array]] = []
    depth = int(np.clip(_HISTORY_NUMBERS // start.size, 6, 30))
    preconditioner = preconditioner_at(x, rows)
    for iteration in range(max_iter + 1):
        if iteration and iteration % 10 == 0:
            preconditioner = preconditioner_at(x, rows)
        free = None if lower is None else (x > lower) | (here.gradient < 0)
        step = _direction(here.gradient, free, history, preconditioner)
        if lower is not None:
            step *= (x > lower) | (step > 0)
        gain = -np.vecdot(here.gradient, step) / 2
        # One small estimate can be a poor model's fault.
        calm = np.where(gain <= tolerance.at(here.loss), calm + 1, 0)
        done = (calm >= _CALM_STEPS) | (gain <= 1e-3 * tolerance.at(here.loss))
        converged[rows[done]] = True
        if done.all() or iteration == max_iter:
            break
        step *= np.where(done, 0, lr)[:, None]
        new, there, moved = line_search(objective, rows, x, here, step, lower, wolfe=True)
        converged[rows[~moved & ~done]] = tolerance.within_noise(gain, here.loss)[~moved & ~done]
        shift, change = new - x, there.gradient - here.gradient
        if lower is not None:
            change *= shift != 0
        seen = np.vecdot(shift, change)
        history = [*history[1 - depth :], (shift, change, np.where(seen > 1e-300, 1 / seen, 0))]
        x, here = new, there
        result[rows], loss[rows] = x, here.loss
        if not moved.all():
            rows, x, calm, preconditioner = rows[moved], x[moved], calm[moved], preconditioner[moved]
            here = Derivatives(here.loss[moved], here.gradient[moved])
            history = [(s[moved], y[moved], rho[moved]) for s, y, rho in history]
            if not len(rows):
                break
    return Solution(result, loss, converged & np.isfinite(loss), iteration)


def _direction(
    gradient: Array, free: Array | None, history: list[tuple[Array, Array, Array]], preconditioner: Preconditioner
) -> Array:
    """The two-loop recursion."""
    vector = -gradient if free is None else -gradient * free
    amounts = []
    for shift, change, rho in reversed(history):
        amounts.append(rho * np.vecdot(shift, vector))
        vector -= amounts[-1][:, None] * change
    vector = preconditioner.solve(vector, free)
    if history:
        _, change, rho = history[-1]
        size = rho * np.vecdot(change, preconditioner.solve(change, free))
        vector /= np.where(size > 0, size, 1)[:, None]
    for (shift, change, rho), amount in zip(history, reversed(amounts), strict=True):
        vector += (amount - rho * np.vecdot(change, vector))[:, None] * shift
    return vector if free is None else vector * free
