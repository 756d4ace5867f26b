"""The methods that have one temperature, or none."""

import numpy as np

from calibrant.backend.tails import LOG_ZERO
from calibrant.core.saving import Json, read_numbers
from calibrant.softmax.fit.data import FitData, FitSettings, MethodFit
from calibrant.softmax.fit.mixture import fit_mixture
from calibrant.softmax.fit.temperature import FARTHEST, fit_temperature
from calibrant.softmax.methods.method import Method
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.model.tempered import MixtureMap, TemperatureMap

_SAMPLE_NUMBERS = 200_000
_SAMPLE_RANGE = (4_000, 16_000)
# Past this, the temperature is zero in float32.
_STEEPEST = 80
# The lowest floor there is, so that zeros stay zeros.
_LOWEST_KNEE = LOG_ZERO + 3


class Temperature(Method):
    def parameter_count(self, classes: int) -> int:
        return 1

    def sample_size(self, classes: int) -> int:
        return int(np.clip(_SAMPLE_NUMBERS // classes, *_SAMPLE_RANGE))

    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]:
        return fit_temperature(data, settings)

    def restore(self, saved: Json, classes: int, encoding: Encoding) -> SoftmaxMap:
        return TemperatureMap(classes=classes, encoding=encoding, log_slope=_read_log_slope(saved))


class Mixture(Temperature):
    def parameter_count(self, classes: int) -> int:
        return 3

    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]:
        return fit_mixture(data, settings)

    def restore(self, saved: Json, classes: int, encoding: Encoding) -> SoftmaxMap:
        shares = read_numbers(saved, "shares", (3,), 0)
        if abs(shares.sum() - 1) > 1e-9:
            raise ValueError("shares must sum to 1")
        return MixtureMap(classes=classes, encoding=encoding, log_slope=_read_log_slope(saved), shares=shares)


class TemperatureOfOne(Temperature):
    def parameter_count(self, classes: int) -> int:
        return 0

    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]:
        encoding = Encoding(None if data.survey.encoding.knee is None else _LOWEST_KNEE)
        identity = TemperatureMap(classes=data.classes, encoding=encoding, log_slope=0.0)
        return MethodFit(identity, data.survey.nll, is_nll_exact=not data.survey.outlier_weight)


def _read_log_slope(saved: Json) -> float:
    log_slope = float(read_numbers(saved, "parameters", (1, 1, 1), -FARTHEST).item())
    if log_slope > _STEEPEST:
        raise ValueError("the temperature is zero in float32")
    return log_slope


UNCHANGED = TemperatureOfOne("unchanged", keeps="order")
TEMPERATURE = Temperature("ts", keeps="order")
ENSEMBLE_TEMPERATURE = Mixture("ets", keeps="order")
