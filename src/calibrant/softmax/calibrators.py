"""The softmax calibrators that users fit. `z` is a voxel's logits, `l` their log-softmax and `t` its top class."""

import typing
from dataclasses import dataclass, replace
from typing import Any

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number, warn
from calibrant.engine.dataset import DatasetInfo
from calibrant.softmax.estimator import LinearCalibrator, SoftmaxCalibrator
from calibrant.softmax.fit.data import FitData, FitSettings
from calibrant.softmax.fitting import fold_maps
from calibrant.softmax.methods import matrices, temperatures
from calibrant.softmax.methods.method import Method
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.tempered import MixtureMap, TemperatureMap
from calibrant.softmax.neural.maps import NeuralMap
from calibrant.softmax.neural.method import FREE_NEURAL, NEURAL, check_ready_for_network
from calibrant.softmax.neural.network import Network
from calibrant.softmax.spatial.maps import SpatialMap
from calibrant.softmax.spatial.method import FREE_SPATIAL, SPATIAL


class TemperatureScaling(SoftmaxCalibrator):
    """`softmax(z / T)`, which keeps the order of the classes. `lambda_reg` scales the prior on `log T`.

    >>> logits, labels = [[0, 10]] * 400, [1, 1, 1, 0] * 100
    >>> round(TemperatureScaling(lambda_reg=0).fit(logits, labels).temperature_, 2)  # 10 / ln 3
    9.1
    """

    _methods = (temperatures.TEMPERATURE,)

    @property
    def temperature_(self) -> float:
        return typing.cast(TemperatureMap, self._learnt).temperature


class EnsembleTemperatureScaling(SoftmaxCalibrator):
    """`w0 softmax(z / T) + w1 softmax(z) + w2 / C`: first `T`, then `w`. It keeps the order of the classes."""

    _methods = (temperatures.ENSEMBLE_TEMPERATURE,)

    @property
    def temperature_(self) -> float:
        return typing.cast(MixtureMap, self._learnt).temperature

    @property
    def weights_(self) -> Array:
        return typing.cast(MixtureMap, self._learnt).shares.copy()


class Unchanged(SoftmaxCalibrator):
    """The softmax of the logits, or the probabilities as they are."""

    _methods = (temperatures.UNCHANGED,)

    @property
    def temperature_(self) -> float:
        return typing.cast(TemperatureMap, self._learnt).temperature


class VectorScaling(LinearCalibrator):
    """`softmax(w * z + b)`."""

    _methods = (matrices.VECTOR,)


class MatrixScaling(LinearCalibrator):
    """`softmax(W z + b)`."""

    _methods = (matrices.MATRIX,)


class TranslationInvariantMatrixScaling(LinearCalibrator):
    """Matrix scaling with equal row sums, so that a constant added to `z` changes nothing."""

    _methods = (matrices.TRANSLATION_INVARIANT,)


class DirichletCalibration(LinearCalibrator):
    """`softmax(W l + b)`."""

    _methods = (matrices.DIRICHLET,)


@dataclass(kw_only=True, repr=False, eq=False)
class ClassConditionalMatrixScaling(LinearCalibrator):
    """`softmax(W_t l + b_t)`: one expert for each top class.

    Args:
        independent_experts: In early stopping, let each expert watch its own validation voxels.
    """

    independent_experts: bool = False

    _methods = (matrices.CLASS_CONDITIONAL,)


@dataclass(kw_only=True, repr=False, eq=False)
class ArgmaxPreservingMatrixScaling(LinearCalibrator):
    """The top class gets 0 and the others `-(B_t m + mu_t)`, for margins `m` and `B, mu >= 0`. It keeps that class."""

    independent_experts: bool = False

    _methods = (matrices.ARGMAX_PRESERVING,)


@dataclass(kw_only=True, repr=False, eq=False)
class OrderPreservingMatrixScaling(LinearCalibrator):
    """Sorted outputs `0, -cumsum(B_t g + mu_t)`, for gaps `g` in sorted `l` and `B, mu >= 0`. It keeps the order."""

    independent_experts: bool = False

    _methods = (matrices.ORDER_PRESERVING,)


@dataclass(kw_only=True, repr=False, eq=False)
class SpatialScaling(LinearCalibrator):
    """Each rival's logit is a weighted sum of its margin and of local means of the probabilities.

    Args:
        preserve: "argmax" keeps the top class. None lets the segmentation change.
    """

    preserve: str | None = "argmax"

    _methods = (SPATIAL, FREE_SPATIAL)

    @property
    def weights_(self) -> Array:
        """The weight of each (top class, rival, feature)."""
        return typing.cast(SpatialMap, self._learnt).weights.of_all_pairs()


@dataclass(kw_only=True, repr=False, eq=False)
class NeuralScaling(LinearCalibrator):
    """`SpatialScaling`, and on top a small network that reads the probabilities and, if given, the image.

    It needs torch. If the network does not beat its base on held-out cases, it is left out, with a warning.
    The settings of the optimiser and the prior are the base's.

    Args:
        preserve: "argmax" keeps the top class. None lets the segmentation change.
        steps: Of the network's training. Unset, up to 1,500, as the amount of data calls for.
        seed: For the held-out cases, the first weights and the crops.
    """

    preserve: str | None = "argmax"
    steps: int | None = None
    seed: int = 0

    _methods = (NEURAL, FREE_NEURAL)

    @property
    def weights_(self) -> Array:
        """The base's, as in `SpatialScaling`."""
        return typing.cast(NeuralMap, self._learnt).weights.of_all_pairs()

    @property
    def has_network_(self) -> bool:
        return typing.cast(NeuralMap, self._learnt).network is not None

    def summary(self) -> str:
        """How much the network gained, or why there is none."""
        verdict = typing.cast(NeuralMap, self._learnt).verdict
        return (
            f"{verdict[0].upper()}{verdict[1:]}."
            if self.has_network_
            else f"This is only the spatial model, since {verdict}."
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        check_number("steps", self.steps, 1, whole=True, optional=True)
        check_number("seed", self.seed, whole=True)

    def _check_data(self, method: Method, info: DatasetInfo) -> None:
        super()._check_data(method, info)
        check_ready_for_network(info)

    def _fit_settings(self) -> FitSettings:
        return replace(super()._fit_settings(), steps=self.steps, seed=self.seed, device=self.device)

    def _fit_folds(self, data: FitData) -> list[SoftmaxMap]:
        """The folds' errors do not hold for a network that was trained apart, so their mean takes its place."""
        if not self.has_network_:
            return fold_maps(SPATIAL if self.preserve else FREE_SPATIAL, self._fit_settings(), data)
        maps = super()._fit_folds(data)
        networks = [network for one in maps if (network := typing.cast(NeuralMap, one).network)]
        self._commit(replace(typing.cast(NeuralMap, self._learnt), network=Network.joined(networks)))
        return maps

    def _warn_of_fit(self) -> None:
        if not self.has_network_:
            warn(self.summary())


# A class in this table can be saved, named by --method, and chosen by AutoCalibrator.
SOFTMAX_CALIBRATORS: tuple[type[SoftmaxCalibrator], ...] = (
    Unchanged,
    TemperatureScaling,
    EnsembleTemperatureScaling,
    VectorScaling,
    MatrixScaling,
    TranslationInvariantMatrixScaling,
    DirichletCalibration,
    ClassConditionalMatrixScaling,
    ArgmaxPreservingMatrixScaling,
    OrderPreservingMatrixScaling,
    SpatialScaling,
    NeuralScaling,
)
CALIBRATOR_OF = {method: kind for kind in SOFTMAX_CALIBRATORS for method in kind._methods}


def calibrator_for(method: Method, **settings: Any) -> SoftmaxCalibrator:
    calibrator = CALIBRATOR_OF[method](**settings)
    return calibrator.set_params(preserve=method.keeps) if "preserve" in calibrator.get_params() else calibrator
