"""Piecewise-linear curves."""

import numpy as np

from calibrant.backend.curves import Curves


def test_curves_equal_numpys_interpolation():
    rng = np.random.default_rng(0)
    knots = [
        (np.unique(rng.lognormal(0, spread, count)), np.sort(rng.random(count)))
        for spread, count in ((1, 1), (1, 2), (0.1, 50), (9, 900))
    ]
    values = np.stack([np.r_[rng.choice(x, 100), rng.lognormal(0, 5, 900)] for x, _ in knots])
    np.testing.assert_allclose(
        Curves(knots)(values), [np.interp(row, *pair) for row, pair in zip(values, knots, strict=True)], atol=1e-12
    )
