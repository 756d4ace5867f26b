"""Each objective's derivatives against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import problem

from calibrant.backend.process import computing
from calibrant.softmax.calibrators import CALIBRATOR_OF
from calibrant.softmax.fit.data import FitSettings
from calibrant.softmax.fit.mixture import MixtureObjective, likelihood_tiles
from calibrant.softmax.fit.objective import FeatureMaker, LinearObjective
from calibrant.softmax.fit.temperature import TemperatureObjective, fit_temperature, gap_tiles
from calibrant.softmax.fitting import ClassReader
from calibrant.softmax.methods.linear import LinearMethod
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.model.linear import LinearMap
from calibrant.softmax.spatial.objective import SpatialObjective
from calibrant.softmax.spatial.pairs import pair_tiles

LOGITS, LABELS = problem((3, 3, 8, 8), scale=1.5)
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, LABELS.shape)
STEP = 2e-3


@pytest.fixture(scope="module")
def data():
    reader = ClassReader("logits", -100, "cpu", "1GB", None, None)
    with reader.open(LOGITS, LABELS, None, WEIGHT) as dataset, computing():
        return reader.survey(dataset, LABELS.size, with_context=True)


def check_derivatives(objective, x, *, hessian_too=True):
    rows = np.arange(len(x))
    _, gradient, hessian = objective(x, rows, True)
    for index, step in enumerate(STEP * np.eye(x.shape[1])):
        up, down = objective(x + step, rows, False), objective(x - step, rows, False)
        np.testing.assert_allclose((up.loss - down.loss) / (2 * STEP), gradient[:, index], atol=3e-4, rtol=2e-3)
        if hessian_too:
            change = (up.gradient - down.gradient) / (2 * STEP)
            np.testing.assert_allclose(change, hessian[:, index], atol=3e-4, rtol=1e-2)


@pytest.mark.parametrize(
    "method", [one for one in CALIBRATOR_OF if isinstance(one, LinearMethod)], ids=lambda m: m.title
)
@pytest.mark.parametrize("penalty", [None, 0.3])
def test_linear_objectives(data, method, penalty):
    prior, (experts, *shape) = (
        method.prior(data, FitSettings(lambda_reg=penalty, mu_reg=penalty)),
        method.model.shape(3),
    )
    model = LinearMap(classes=3, encoding=Encoding(), model=method.model, parameters=prior.start[None])
    source = data.held(FeatureMaker(model)(data.survey.sample))
    objective = LinearObjective(
        method.model, tuple(shape), np.arange(experts), source, data.survey.weight, prior.penalty
    )
    x = prior.start.ravel() + np.random.default_rng(1).uniform(0.05, 0.15, (experts, prior.start.size))
    check_derivatives(objective, x)


def test_the_temperature_objective(data):
    source = data.held(gap_tiles(Encoding(), None, data.survey.sample))
    check_derivatives(TemperatureObjective(source, data.survey.weight, 0.3), np.array([[0.4]]), hessian_too=False)
    # Its Hessian is made to be positive everywhere, and is exact at the optimum.
    optimum = fit_temperature(data, FitSettings(lambda_reg=0)).map.log_slope
    check_derivatives(TemperatureObjective(source, data.survey.weight, 0), np.array([[optimum]]))


def test_the_mixture_objective(data):
    source = data.held(likelihood_tiles(fit_temperature(data, FitSettings()).map, data.survey.sample))
    check_derivatives(MixtureObjective(source, data.survey.weight), np.array([[0.6, 0.3, 0.2]]))


@pytest.mark.parametrize("classes", [3, 30])
@pytest.mark.parametrize("penalty", [None, 0.3])
def test_the_spatial_objective(classes, penalty):
    reader = ClassReader("logits", -100, "cpu", "1GB", None, None)
    with reader.open(*problem((3, classes, 8, 8), scale=1.5), None, WEIGHT) as dataset, computing():
        data = reader.survey(dataset, LABELS.size, with_context=True)
    source = data.held(pair_tiles(data.survey.sample, data.neighbourhood)[0])
    objective = SpatialObjective(source, data.survey, FitSettings(lambda_reg=penalty, mu_reg=penalty))
    x, *directions = 0.05 * np.random.default_rng(0).normal(size=(6, 1, objective.size))
    for direction in directions:
        up, down = (objective(x + sign * 0.05 * direction, None, False).loss for sign in (1, -1))
        assert (up - down) / 0.1 == pytest.approx(np.vdot(objective(x, None, False).gradient, direction), abs=2e-4)


def test_a_fit_does_not_depend_on_the_fits_before_it(data):
    cold, methods = replace(data, warm_start=None), [one for one in CALIBRATOR_OF if not one.reads_neighbours]
    first = [method.fit(cold, FitSettings()).nll for method in methods]
    again = [method.fit(cold, FitSettings()).nll for method in reversed(methods)]
    assert first == again[::-1]
    assert cold.warm_start is None
