"""Full-batch Adam with lower bounds, early stopping and rate decay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.solvers.objective import Objective, Solution
from calibrant.solvers.stopping import EarlyStopping

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class Patience:
    """After how many steps without a better validation loss to stop, and to lower the rate."""

    stop: int | None
    decay: int | None
    lr_factor: float
    min_delta: float
    independent: bool  # whether each problem watches its own loss


class Validation(NamedTuple):
    """`losses` gives each problem's summed loss and weight on held-out data."""

    losses: Callable[[Array], tuple[Array, Array]]
    patience: Patience


class _Watch:
    """Follows the validation loss of some problems together."""

    def __init__(self, rows: Array, patience: Patience, never: int) -> None:
        self.rows = rows
        self.stop = EarlyStopping(patience.stop or never, patience.min_delta, "min")
        self.decay = EarlyStopping(patience.decay or never, patience.min_delta, "min")


def adam(
    objective: Objective, start: Array, lower: Array | None, lr: float, max_iter: int, validation: Validation | None
) -> Solution:
    """Return the best state seen, the start included: by validation loss where there is one, else by the objective.

    Adam cannot tell whether it has converged, so `converged` is false throughout.
    """
    x, best, count = start.copy(), start.copy(), len(start)
    best_loss, rate, running = np.full(count, np.inf), np.full(count, float(lr)), np.ones(count, bool)
    mean, square = np.zeros_like(x), np.zeros_like(x)
    watches: list[_Watch] = []
    for iteration in range(max_iter + 1):
        rows = np.flatnonzero(running)
        loss = np.full(count, np.inf)
        loss[rows], gradient, _ = objective(x[rows], rows, False)
        if not np.isfinite(loss[rows]).all():
            raise ValueError(f"Adam reached a non-finite loss at step {iteration}. Lower lr, which is {lr}.")
        improved = loss < best_loss
        if validation:
            sums, weights = validation.losses(x)
            if not iteration:
                sets = np.flatnonzero(weights > 0)[:, None] if validation.patience.independent else [rows]
                watches = [_Watch(members, validation.patience, max_iter + 2) for members in sets]
            for watch in (watch for watch in watches if not watch.stop.should_stop):
                score = sums[watch.rows].sum() / weights[watch.rows].sum()
                improved[watch.rows] = watch.stop.update(score)
                running[watch.rows] = not watch.stop.should_stop
                watch.decay.update(score)
                if watch.decay.should_stop:
                    rate[watch.rows] *= validation.patience.lr_factor
                    watch.decay.waited = 0
        best[improved], best_loss[improved] = x[improved], loss[improved]
        if not running.any() or iteration == max_iter:
            break
        mean[rows] += (1 - _BETA1) * (gradient - mean[rows])
        square[rows] += (1 - _BETA2) * (gradient**2 - square[rows])
        size = np.sqrt(square / (1 - _BETA2 ** (iteration + 1))) + _EPSILON
        x -= (rate * running / (1 - _BETA1 ** (iteration + 1)))[:, None] * mean / size
        if lower is not None:
            np.maximum(x, lower, out=x)
    return Solution(best, best_loss, np.zeros(count, bool), iteration, stopped_early=not running.all())
