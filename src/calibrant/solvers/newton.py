"""Newton's method with lower bounds, and BFGS updates between exact Hessians."""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.threads import run_all
from calibrant.solvers.line_search import line_search
from calibrant.solvers.objective import Derivatives, Objective, Solution, Tolerance

# Softmax is flat in some directions, and Hessians summed in float32 are good to about this, relative.
_DAMPINGS = (1e-6, 1e-4, 1e-2, 1.0, 1e3)
_SHORT = 0.05
_MOST_PIVOTS = 12
_BATCHED_SIZE = 48


def newton(
    objective: Objective,
    start: Array,
    lower: Array | None,
    tolerance: Tolerance,
    max_iter: int,
    *,
    hessian: Array | None = None,
    exact_every: int = 1,
) -> Solution:
    """Minimise each row's problem. Given an estimate of the `hessian`, start from that instead of the exact one."""
    x, rows = start.copy(), np.arange(len(start))
    loss, gradient, exact = objective(x, rows, hessian is None)
    curvature = exact if hessian is None else hessian.copy()
    converged = np.zeros(len(x), bool)
    for iteration in range(max_iter + 1):
        step, gain = bounded_step(curvature[rows], gradient[rows], None if lower is None else lower - x[rows])
        enough, short = tolerance.at(loss[rows]), abs(step).max(axis=1) <= _SHORT * (abs(x[rows]).max(axis=1) + 0.1)
        last = short & (gain <= tolerance.leap * enough)
        x[rows[last]] += step[last]
        loss[rows[last]] -= gain[last]
        done = last | (gain <= enough)
        converged[rows[done]] = True
        going = ~done & np.isfinite(gain)
        rows, step, gain = rows[going], step[going], gain[going]
        if not len(rows) or iteration == max_iter:
            break
        refresh = (iteration + 1) % exact_every == 0
        here = Derivatives(loss[rows], gradient[rows])
        new, there, moved = line_search(objective, rows, x[rows], here, step, lower, hessian=refresh)
        converged[rows[~moved]] = tolerance.within_noise(gain, here.loss)[~moved]
        updated = there.hessian if refresh else _bfgs(curvature[rows], new - x[rows], there.gradient - here.gradient)
        x[rows], loss[rows], gradient[rows] = new, there.loss, there.gradient
        rows = rows[moved]
        curvature[rows] = updated[moved]
        if not len(rows):
            break
    return Solution(
        x if lower is None else np.maximum(x, lower), loss, converged & np.isfinite(loss), iteration, curvature
    )


def bounded_step(hessian: Array, gradient: Array, least: Array | None) -> tuple[Array, Array]:
    """Minimise the quadratic model over steps of at least `least`. Returns the steps and their promised gains."""
    # Where curvature has underflowed, the gradient keeps the step finite.
    scale = (np.maximum(hessian.diagonal(axis1=1, axis2=2), 1e-6 * gradient**2) + 1e-30) ** -0.5
    matrix, slope = hessian * scale[:, :, None] * scale[:, None, :], gradient * scale
    step, gain = _damped_step(matrix, slope, None if least is None else least / scale, _DAMPINGS)
    return step * scale, gain


def _damped_step(matrix: Array, slope: Array, room: Array | None, dampings: tuple[float, ...]) -> tuple[Array, Array]:
    """For matrices with a unit diagonal. Problems that fail are tried again with the next damping."""
    size = slope.shape[1]
    matrix.reshape(len(matrix), size * size)[:, :: size + 1] = 1 + dampings[0]
    step, settled = _active_set(matrix, slope, room)
    gain = -np.vecdot(step, slope + _times(matrix, step) / 2)
    if (good := settled & (gain >= -1e-300)).all():
        return step, gain
    again = np.flatnonzero(~good & np.isfinite(gain))
    step[~good], gain[~good] = 0, np.nan
    if len(again) and len(dampings) > 1:
        own = None if room is None else room[again]
        step[again], gain[again] = _damped_step(matrix[again], slope[again], own, dampings[1:])
    return step, gain


def _active_set(matrix: Array, slope: Array, room: Array | None) -> tuple[Array, Array]:
    """The primal-dual active set method. It can cycle on a hard problem, which more damping cures."""
    held: Array = None if room is None else (room >= 0) & (slope > 0)
    if room is None or not held.any():
        step = _solve(matrix, -slope, None)
        if room is None or not (held := step < room).any():
            return step, True
    step, todo = np.zeros_like(slope), np.arange(len(slope))
    for _ in range(_MOST_PIVOTS):
        part = matrix if len(todo) == len(matrix) else matrix[todo]
        trial = np.where(held[todo], room[todo], 0)
        trial += _solve(part, -slope[todo] - _times(part, trial), ~held[todo])
        now = np.where(held[todo], slope[todo] + _times(part, trial) > 0, trial < room[todo])
        changed = (now != held[todo]).any(axis=1)
        step[todo], held[todo] = trial, now
        todo = todo[changed]
        if not len(todo):
            break
    settled = np.ones(len(slope), bool)
    settled[todo] = False
    return step, settled


def _solve(matrix: Array, right: Array, free: Array | None) -> Array:
    """Solve for the free variables, leaving the others at zero."""
    size = right.shape[1]
    if size == 1:
        return right / matrix[:, 0] * (True if free is None else free)
    if size <= _BATCHED_SIZE:
        if free is not None and not free.all():
            matrix, right = np.where(free[:, :, None] & free[:, None, :], matrix, np.eye(size)), right * free
        return np.linalg.solve(matrix, right[..., None])[..., 0]
    solution = np.zeros_like(right)

    def one(row: int) -> None:
        chosen = slice(None) if free is None else np.flatnonzero(free[row])
        solution[row, chosen] = np.linalg.solve(matrix[row][chosen][:, chosen], right[row, chosen])

    run_all(one, range(len(right)), 1 if size < 200 else len(right))
    return solution


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


def _bfgs(hessian: Array, step: Array, change: Array) -> Array:
    """Correct each Hessian along its last step, with Powell's damping to keep it positive."""
    image = _times(hessian, step)
    expected, seen = np.vecdot(step, image), np.vecdot(step, change)
    share = np.where(seen < 0.1 * expected, 0.9 * expected / (expected - seen), 1)[:, None]
    change = share * change + (1 - share) * image
    vectors = np.stack([change / np.sqrt(np.vecdot(step, change))[:, None], image / np.sqrt(expected)[:, None]], axis=2)
    vectors = np.nan_to_num(vectors, posinf=0, neginf=0)
    hessian += (vectors * [1, -1]) @ vectors.swapaxes(1, 2)
    return hessian
