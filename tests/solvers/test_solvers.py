"""The solvers against SciPy, and early stopping."""

import numpy as np
import pytest
from scipy.optimize import nnls

import calibrant as cb
from calibrant.backend.process import computing
from calibrant.solvers.lbfgs import Preconditioner, lbfgs
from calibrant.solvers.newton import newton
from calibrant.solvers.objective import Derivatives, Tolerance


@pytest.mark.parametrize("size", [3, 60])
@pytest.mark.parametrize("solver", ["newton", "bfgs", "lbfgs"])
def test_solvers_match_nonnegative_least_squares(solver, size):
    rng = np.random.default_rng(size)
    a, b = rng.normal(size=(5, 2 * size, size)) + 0.5, rng.normal(size=(5, 2 * size)) + 1

    def objective(x, rows, hessian):
        residual = (a[rows] @ x[..., None])[..., 0] - b[rows]
        return Derivatives(
            (residual**2).sum(1) / 2, (residual[:, None] @ a[rows])[:, 0], a[rows].swapaxes(1, 2) @ a[rows]
        )

    def metric(x, rows):
        return Preconditioner(np.ones((len(rows), 1, size)), np.zeros((len(rows), 1, size)))

    arguments = objective, np.ones((5, size)), np.zeros(size), Tolerance(1e-13), 500
    options = {"hessian": np.tile(np.eye(size), (5, 1, 1)), "exact_every": 999} if solver == "bfgs" else {}
    with computing():
        solution = lbfgs(*arguments, metric) if solver == "lbfgs" else newton(*arguments, **options)
    assert solution.converged.all()
    np.testing.assert_allclose(solution.x, [nnls(*pair)[0] for pair in zip(a, b, strict=True)], atol=1e-4)


def test_early_stopping_in_a_training_loop():
    stop = cb.EarlyStopping(patience=2, min_delta=0.1, mode="min")
    assert [stop.update(score) for score in (1.0, 0.95, float("nan"))] == [True, True, False]
    assert stop.should_stop
    assert (stop.best, stop.best_step) == (0.95, 1)
