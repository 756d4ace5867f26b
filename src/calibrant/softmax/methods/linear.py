"""Methods that are a penalised linear map: from their description to a prior and a fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.saving import Json, read_numbers
from calibrant.softmax.fit.data import FitData, FitSettings, MethodFit
from calibrant.softmax.fit.linear import LinearPrior, fit_linear
from calibrant.softmax.fit.minimising import DENSE_LIMIT
from calibrant.softmax.fit.penalty import Quadratic, View
from calibrant.softmax.fit.temperature import with_warm_start
from calibrant.softmax.methods.method import Method
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.bounds import InputBounds
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.model.linear import LinearMap, LinearModel

_LEAST_SAMPLE = 20_000
_VOXELS_PER_PARAMETER, _VOXELS_PER_PARAMETER_FOR_LBFGS = 60, 10
# With more parameters than this, the centre of the prior has a say in the result.
_FEW_PARAMETERS = 20
_RESTRAINT = 0.03
# A weight that holds the order is never quite zero, so that it makes no ties.
_LEAST_SLOPE = 2e-5
_LARGEST_PARAMETER = 1e30


def off_diagonal(identity: Array, classes: int) -> Array:
    """The share of `lambda_reg` that each weight bears: here, that of a mean over a matrix's off-diagonal."""
    return (identity == 0) / (classes * (classes - 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMethod(Method):
    """A method that `keeps` something has no negative parameter.

    Attributes:
        penalised: Which weights `lambda_reg` applies to, and how much. The last column is ignored.
        view: The view of the parameters in which it does.
    """

    model: LinearModel
    penalised: Callable[[Array, int], Array] = off_diagonal
    view: View = field(default_factory=View)

    has_weights = True

    @property
    def adam_rate(self) -> float:
        return 0.01 if self.model.experts else 0.1

    def parameter_count(self, classes: int) -> int:
        return math.prod(self.model.shape(classes))

    def sample_size(self, classes: int) -> int:
        _, rows, width = self.model.shape(classes)
        each = _VOXELS_PER_PARAMETER if rows * width <= DENSE_LIMIT else _VOXELS_PER_PARAMETER_FOR_LBFGS
        return max(_LEAST_SAMPLE, each * self.parameter_count(classes))

    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]:
        centre_matters = settings.lambda_reg is None and self.parameter_count(data.classes) > _FEW_PARAMETERS
        data = with_warm_start(data, of_all_data=centre_matters)
        prior = self.prior(data, settings)
        unfitted = self._create_map(data.classes, data.survey.encoding, prior.start[None], data.survey.bounds)
        return fit_linear(unfitted, prior, data, settings)

    def prior(self, data: FitData, settings: FitSettings) -> LinearPrior:
        assert data.warm_start is not None
        classes, survey, temperature = data.classes, data.survey, data.warm_start.temperature
        identity = self.model.identity(classes)
        columns = np.arange(identity.shape[1])
        is_bias = columns == columns[-1]
        precision = np.where(is_bias | (identity != 0), classes, classes * (classes - 1))
        # Logits are too large by the temperature.
        precision = precision * np.where(is_bias, 1, temperature) ** 2
        precision *= survey.caution * settings.prior_strength / survey.observations
        centre, penalty = identity / temperature, []

        is_unset = np.where(is_bias, settings.mu_reg is None, settings.lambda_reg is None)
        if is_unset.any():
            penalty.append(Quadratic(centre, precision * is_unset))
        explicit = self.penalised(identity, classes) * (settings.lambda_reg or 0)
        explicit[:, -1] = (settings.mu_reg or 0) / classes
        if explicit.any():
            penalty.append(Quadratic(identity, explicit / self.model.shape(classes)[0], self.view))
        return LinearPrior(
            start=identity if settings.optimizer == "adam" else centre,
            lower=_LEAST_SLOPE * identity / max(temperature, 1) if self.keeps else None,
            penalty=penalty,
            restraint=[Quadratic(centre, precision * _RESTRAINT)],
            is_default=settings.lambda_reg is None,
        )

    def restore(self, saved: Json, classes: int, encoding: Encoding) -> SoftmaxMap:
        parameters = read_numbers(saved, "parameters", self.model.shape(classes), 0 if self.keeps else -np.inf)
        if abs(parameters).max() > _LARGEST_PARAMETER:
            raise ValueError("parameters do not fit in float32")
        bounds = InputBounds.from_dict(saved["input_bounds"], classes) if "input_bounds" in saved else None
        return self._create_map(classes, encoding, parameters, bounds)

    def _create_map(self, classes: int, encoding: Encoding, parameters: Array, bounds: InputBounds | None) -> LinearMap:
        return LinearMap(
            classes=classes,
            keeps=self.keeps,
            encoding=encoding,
            model=self.model,
            parameters=parameters,
            fitted_bounds=bounds,
        )
