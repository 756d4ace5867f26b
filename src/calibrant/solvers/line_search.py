"""A line search for each problem, with all their trials in one call of the objective."""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.solvers.objective import Derivatives, Objective

_SUFFICIENT = 1e-4
_FLATTER = 0.9
# Tiles are summed in float32.
_NOISE = 2e-7
_MOST_TRIALS = 20


def line_search(
    objective: Objective,
    rows: Array,
    x: Array,
    here: Derivatives,
    step: Array,
    lower: Array | None,
    *,
    hessian: bool = False,
    wolfe: bool = False,
) -> tuple[Array, Derivatives, Array]:
    """Return the new points, the objective there, and which problems moved.

    A step must lower the loss enough and, with `wolfe`, flatten the slope (the strong Wolfe conditions).
    Trials are projected onto the bounds.
    """
    count = len(rows)
    length = np.ones(count)
    best: list[Array] = []
    todo: Array = slice(None)
    for _ in range(_MOST_TRIALS):
        origin, start = x[todo], here.loss[todo]
        trial = origin + length[todo, None] * step[todo]
        if lower is not None:
            np.maximum(trial, lower, out=trial)
        there = objective(trial, rows[todo], hessian)
        shift = trial - origin
        slope, end_slope = np.vecdot(here.gradient[todo], shift), np.vecdot(there.gradient, shift)
        lower_loss = there.loss <= start + _SUFFICIENT * slope + _NOISE * abs(start)
        # Near the optimum, rounding hides a gain in the loss long before it hides one in the slope.
        flat = (abs(end_slope) <= -slope / 2) & (there.loss <= start + 10 * _NOISE * abs(start))
        good = (slope < 0) & (lower_loss | flat) & np.isfinite(end_slope)
        done = good & (abs(end_slope) <= -_FLATTER * slope) if wolfe else good
        if not best:
            if done.all():
                return trial, there, done
            todo, moved, short, long = np.arange(count), np.zeros(count, bool), np.zeros(count), np.full(count, np.inf)
            best = [x.copy(), here.loss.copy(), here.gradient.copy(), there.hessian]
        better = good & (done | (there.loss < best[1][todo]))
        for kept, new in zip(best, (trial, *there), strict=True):
            if kept is not None:
                kept[todo[better]] = new[better]
        moved[todo[better]] = True

        too_short = good & (end_slope < 0)
        short[todo[too_short]], long[todo[~too_short]] = length[todo[too_short]], length[todo[~too_short]]
        parabola = np.nan_to_num(-slope / (2 * (there.loss - start - slope)))
        inside = np.where(short[todo] > 0, (short + long)[todo] / 2, length[todo] * np.clip(parabola, 0.05, 0.6))
        length[todo] = np.where(np.isfinite(long[todo]), inside, 4 * length[todo])
        # A step this small cannot show a gain above the noise.
        hopeless = ~too_short & (abs(slope) <= _NOISE * abs(start))
        todo = todo[~(done | hopeless)]
        if not len(todo):
            break
    return best[0], Derivatives(*best[1:]), moved
