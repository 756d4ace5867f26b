"""What the softmax calibrators do for their users: check settings, fit, transform, save."""

import contextlib
import math
import typing
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

from calibrant.backend.arrays import Array
from calibrant.backend.process import computing
from calibrant.core.errors import about, check_choice, check_number
from calibrant.core.limits import DEFAULT_MEMORY, MAX_CLASSES, MAX_PARAMETERS
from calibrant.core.saving import Json, read_names, read_numbers
from calibrant.engine.dataset import Dataset, DatasetInfo
from calibrant.export.opening import torch_module
from calibrant.fitted.estimator import Estimator
from calibrant.fitted.prevalence import named_prevalence, read_prevalence, saved_prevalence
from calibrant.fitted.transforming import check_readable_twice, top_classes, transform_input
from calibrant.softmax.fit.data import FitData, FitSettings
from calibrant.softmax.fitting import ClassReader, FitResult, class_names_of, fit_method, fold_maps
from calibrant.softmax.methods.method import Method
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.encoding import INPUT_TYPES, Encoding
from calibrant.softmax.model.linear import LinearMap
from calibrant.softmax.model.reweighted import LEAST_FACTOR, as_learnt, at_prevalence, reweighted
from calibrant.solvers.adam import Patience

_MAX_ITER = {"auto": 100, "adam": 200, "lbfgs": 100}


@dataclass(kw_only=True, repr=False, eq=False)
class SoftmaxCalibrator(Estimator[SoftmaxMap]):
    """Calibrates predictions of shape `(B, C, *spatial)` against class indices of shape `(B, *spatial)`.

    Args:
        input_type: "logits" or "probs".
        ignore_index: The label of voxels that do not count.
        device: "cpu", "cuda", or None for CUDA where it is available.
        optimizer: "auto" runs to the optimum by the fastest route, and becomes Adam if `lr` or a patience is
            given. "adam" is full-batch Adam, and "lbfgs" is L-BFGS.
        lr: Adam's rate (0.1, or 0.01 with experts), or the first step length of L-BFGS (1.0).
        max_iter: 200 for Adam, and otherwise 100.
        patience: Stop Adam after this many steps without a better validation NLL.
        min_delta: The improvement that resets a patience.
        lr_patience: Multiply Adam's rate by `lr_factor` after this many steps without improvement.
        lambda_reg: The penalty on the weights. Unset, a prior that fades as data grows; 0 removes it.
    """

    input_type: str = "logits"
    ignore_index: int = -100
    device: Any = None
    optimizer: str = "auto"
    lr: float | None = None
    max_iter: int | None = None
    patience: int | None = None
    min_delta: float = 0.0
    lr_patience: int | None = None
    lr_factor: float = 0.1
    lambda_reg: float | None = None

    _map_type = SoftmaxMap
    # Its method; or its methods, of which the setting `preserve` chooses one by what it keeps.
    _methods: ClassVar[tuple[Method, ...]]

    def fit(
        self,
        predictions: Any,
        targets: Any = None,
        mask: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        images: Any = None,
        val_predictions: Any = None,
        val_targets: Any = None,
        val_mask: Any = None,
        memory: int | str = DEFAULT_MEMORY,
        client: Any = None,
    ) -> Self:
        """Fit on data that the model was not trained on.

        Args:
            predictions: An array, tensor or data frame, or any iterable of batches or `Case`s.
            targets: Class indices, unless the iterable holds them.
            mask: Voxels where it is false do not count.
            sample_weight: For each voxel, or each row or case. A weight of 2 is like two copies.
            groups: For each row or case; `AutoCalibrator` keeps a group in one fold.
            images: What the network saw, `(B, channels, *spatial)`, unless the cases hold it. Only a network reads it.
            val_predictions: With `val_targets` and `val_mask`, the data that early stopping watches.
            memory: How much of a stream to keep in memory; the rest is spooled to disk.
            client: A `dask.distributed.Client` whose workers do the passes.
        """
        self._check_settings()
        self._check_validation(val_predictions, val_targets, val_mask)
        names = class_names_of(predictions, targets)
        reader = ClassReader(self.input_type, self.ignore_index, self.device, memory, client, names)
        with contextlib.ExitStack() as stack:
            dataset = stack.enter_context(reader.open(predictions, targets, mask, sample_weight, groups, images))
            stack.enter_context(computing())
            data = self._survey(reader, dataset)
            if val_predictions is not None:
                with about("validation data"):
                    validation = stack.enter_context(reader.open(val_predictions, val_targets, val_mask))
                    reader.check_validation(validation, data.classes)
                data = replace(data, validation=validation)
            fit_surveyed(self, data, dataset, names, getattr(predictions, "hints", None))
        self._warn_of_fit()
        return self

    def transform(self, predictions: Any, mask: Any = None, *, images: Any = None) -> Any:
        """Calibrated probabilities in float32, of the kind and shape that went in. Masked voxels are zero.

        A list of cases gives a list, and any other stream gives an iterator.
        """
        return transform_input(self._map, predictions, mask, self.device, images=images)

    def predict_proba(self, predictions: Any, mask: Any = None, *, images: Any = None) -> Any:
        """The same as `transform`."""
        return self.transform(predictions, mask, images=images)

    def predict(self, predictions: Any, mask: Any = None, *, images: Any = None) -> Any:
        """The index of the most probable class, in the shape of the targets. Masked voxels are zero."""
        return top_classes(self._map, predictions, mask, self.device, images)

    def decision_function(self, predictions: Any, mask: Any = None, *, images: Any = None) -> Any:
        """Calibrated logits, whose softmax is `transform`."""
        return transform_input(self._map, predictions, mask, self.device, self._map.kept_logits, images=images)

    def fit_transform(self, predictions: Any, targets: Any = None, mask: Any = None, *args: Any, **options: Any) -> Any:
        """`fit`, then `transform` the same predictions."""
        check_readable_twice(predictions)
        self.fit(predictions, targets, mask, *args, **options)
        return self.transform(predictions, mask, images=options.get("images"))

    def to_torch(self, spacing: Sequence[float] | None = None) -> Any:
        """`transform` as a `torch.nn.Module` that can be traced and exported. `spacing` is that of its inputs."""
        return torch_module(self._map, spacing)

    def with_prevalence(self, prevalence: Any, old_prevalence: Any = None) -> Self:
        """A copy for a population in which classes are more or less common. It does not keep the top class.

        Args:
            prevalence: The new shares: a list for all classes, or a dict for some, by name or position. The others
                then share the rest as they did before. With two classes, a number is the share of the second.
            old_prevalence: The shares in the fitting data, in the same form. Unset, `prevalence_`.
        """
        return self._with_map(at_prevalence(self._map, prevalence, old_prevalence))

    @property
    def prevalence_(self) -> dict[str, float] | None:
        """Each class's share of the labels, for which it is calibrated. None for a file that does not hold them."""
        return named_prevalence(self._map)

    @property
    def n_classes_(self) -> int:
        return self._map.classes

    @property
    def class_names_(self) -> tuple[str, ...] | None:
        """From the columns of a data frame, from a data set's own description, or from text targets."""
        return self._map.names

    @property
    def _learnt(self) -> SoftmaxMap:
        """The map as it was fitted, whatever the prevalence has become since."""
        return as_learnt(self._map)

    @property
    def result_(self) -> FitResult:
        self._check_fitted()
        return self._result

    @property
    def _has_patience(self) -> bool:
        return self.patience is not None or self.lr_patience is not None

    def _survey(self, reader: ClassReader, dataset: Dataset, *, in_folds: bool = False) -> FitData:
        method, info = method_of(self), dataset.info()
        self._check_data(method, info)
        size = method.sample_size(info.classes)
        return reader.survey(dataset, size, with_context=method.reads_neighbours, in_folds=in_folds)

    def _fit_in_folds(self, dataset: Dataset, names: tuple[str, ...] | None, memory: int) -> list[SoftmaxMap]:
        self._check_validation(None, None, None)
        data = self._survey(ClassReader(self.input_type, self.ignore_index), dataset, in_folds=True)
        fit_surveyed(self, data, dataset, names)._warn_of_fit()
        return self._fit_folds(data)

    def _fit_folds(self, data: FitData) -> list[SoftmaxMap]:
        return fold_maps(method_of(self), self._fit_settings(), data)

    def _warn_of_fit(self) -> None:
        """For what only a user who has asked for this very method needs to hear."""

    def _check_settings(self) -> None:
        check_input_settings(self.input_type, self.ignore_index)
        check_choice("optimizer", self.optimizer, _MAX_ITER)
        check_number("lr", self.lr, strict=True, optional=True)
        for name in ("max_iter", "patience", "lr_patience"):
            check_number(name, getattr(self, name), 1, whole=True, optional=True)
        check_number("min_delta", self.min_delta)
        check_number("lr_factor", self.lr_factor, 0, 1, strict=True)
        check_number("lambda_reg", self.lambda_reg, optional=True)
        if self._has_patience and self.optimizer == "lbfgs":
            raise ValueError("patience and lr_patience work only with Adam, but optimizer is 'lbfgs'.")

    def _check_validation(self, predictions: Any, targets: Any, mask: Any) -> None:
        if predictions is None:
            if targets is not None or mask is not None:
                raise ValueError("val_targets and val_mask need val_predictions.")
            if self._has_patience:
                raise ValueError(
                    "patience and lr_patience watch validation data: pass val_predictions and val_targets to fit."
                )
        elif self.optimizer == "lbfgs":
            raise ValueError("val_predictions is for early stopping with Adam, but optimizer is 'lbfgs'.")
        elif not self._has_patience:
            raise ValueError("val_predictions is only for early stopping: set patience or lr_patience.")

    def _check_data(self, method: Method, info: DatasetInfo) -> None:
        if method.reads_neighbours and not info.axes:
            raise ValueError(
                f"{type(self).__name__} needs predictions with spatial axes. For rows, use another method."
            )
        if (count := method.parameter_count(info.classes)) > MAX_PARAMETERS:
            raise ValueError(
                f"{type(self).__name__} needs {count:,} parameters for {info.classes:,} classes, past the limit of "
                f"{MAX_PARAMETERS:,}. Use TemperatureScaling or VectorScaling."
            )

    def _fit_settings(self) -> FitSettings:
        asks_for_adam = self.optimizer == "auto" and (self.lr is not None or self._has_patience)
        optimizer, patience = "adam" if asks_for_adam else self.optimizer, None
        if self._has_patience:
            independent = getattr(self, "independent_experts", False)
            patience = Patience(self.patience, self.lr_patience, self.lr_factor, self.min_delta, independent)
        lr = self.lr or (method_of(self).adam_rate if optimizer == "adam" else 1.0)
        return FitSettings(optimizer, lr, self.max_iter or _MAX_ITER[optimizer], patience, self.lambda_reg)

    def _saved(self) -> Json:
        about_fit = {"result": asdict(self._result), "fingerprint": self._map.fingerprint}
        return self._map.saved() | about_fit | saved_prevalence(self._map)

    def _restore(self, saved: Json) -> SoftmaxMap:
        classes = saved["classes"]
        check_number("classes", classes, 2, MAX_CLASSES, whole=True)
        fitted = method_of(self).restore(saved, classes, Encoding.restore(saved, self.input_type))
        names = None if saved["class_names"] is None else read_names(saved, "class_names", classes)
        self._result: FitResult = FitResult(**saved["result"])
        fitted = replace(fitted, names=names, fingerprint=tuple(map(str, saved["fingerprint"])))
        if "class_factors" in saved:
            fitted = reweighted(fitted, read_numbers(saved, "class_factors", (classes,), LEAST_FACTOR))
        return replace(fitted, prevalence=read_prevalence(saved, classes))


@dataclass(kw_only=True, repr=False, eq=False)
class LinearCalibrator(SoftmaxCalibrator):
    """A calibrator whose method has weights and biases.

    Args:
        mu_reg: The penalty on the biases. Unset, a prior that fades as data grows; 0 removes it.
        prior_strength: Multiplies the default prior.
    """

    mu_reg: float | None = None
    prior_strength: float = 1.0

    @property
    def weights_(self) -> Array:
        """The fitted weights, `(rows, features)` with the bias last, after an axis of experts if there are any."""
        fitted = typing.cast(LinearMap, self._learnt)
        return (fitted.parameters if fitted.model.experts else fitted.parameters[0]).copy()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_number("mu_reg", self.mu_reg, optional=True)
        check_number("prior_strength", self.prior_strength, strict=True)

    def _fit_settings(self) -> FitSettings:
        return replace(super()._fit_settings(), mu_reg=self.mu_reg, prior_strength=self.prior_strength)


def check_input_settings(input_type: str, ignore_index: int) -> None:
    check_choice("input_type", input_type, INPUT_TYPES)
    check_number("ignore_index", ignore_index, -math.inf, whole=True, optional=True)


def method_of(calibrator: SoftmaxCalibrator) -> Method:
    if len(calibrator._methods) == 1:
        return calibrator._methods[0]
    by_keeps, preserve = {method.keeps: method for method in calibrator._methods}, calibrator.get_params()["preserve"]
    check_choice("preserve", preserve, by_keeps)
    return by_keeps[preserve]


def fit_surveyed[Calibrator: SoftmaxCalibrator](
    calibrator: Calibrator, data: FitData, dataset: Dataset, names: tuple[str, ...] | None, hints: Json | None = None
) -> Calibrator:
    """The rest of `fit`, for data that has been surveyed."""
    fitted, calibrator._result = fit_method(method_of(calibrator), calibrator._fit_settings(), data, dataset, names)
    return calibrator._commit(fitted, hints)


def maps_of_folds(calibrator: SoftmaxCalibrator, data: FitData) -> list[SoftmaxMap]:
    return calibrator._fit_folds(data)
