"""`AutoCalibrator`: what users call."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from calibrant.backend.arrays import beside, to_numpy
from calibrant.backend.process import computing
from calibrant.core.errors import check_choice
from calibrant.core.limits import DEFAULT_MEMORY
from calibrant.core.saving import Json
from calibrant.core.text import text_table
from calibrant.engine.dataset import Dataset
from calibrant.engine.duplicates import group_duplicate_rows
from calibrant.fitted.estimator import Estimator, document_of, fitted_map, from_document
from calibrant.selection.search import PRESERVE_CHOICES, Score, candidates, select_method, with_network
from calibrant.softmax.calibrators import SOFTMAX_CALIBRATORS, NeuralScaling, calibrator_for
from calibrant.softmax.estimator import SoftmaxCalibrator, check_input_settings, fit_surveyed, maps_of_folds, method_of
from calibrant.softmax.fit.data import FitData
from calibrant.softmax.fitting import ClassReader, FitResult, class_names_of
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.neural.method import check_ready_for_network
from calibrant.softmax.spatial.method import SPATIAL

_SAMPLE = 50_000


@dataclass(kw_only=True, repr=False, eq=False)
class AutoCalibrator(Estimator[SoftmaxMap]):
    """Cross-validates every method that `preserve` allows, "unchanged" among them, and fits the simplest one
    within a standard error of the best. Folds go by case or by `groups`; with one or two cases, by spatial blocks.
    Given images, it also tries `NeuralScaling`, which needs torch.

    Args:
        input_type: "logits" or "probs".
        ignore_index: The label of voxels that do not count.
        device: "cpu", "cuda", or None for CUDA where it is available.
        preserve: "argmax" keeps each voxel's top class, "order" the order of all its classes, None nothing.
            "auto" is "argmax" with spatial axes. For rows, it keeps the top class unless cross-validation shows a clear
            and large gain without that constraint; `summary()` says which.
    """

    input_type: str = "logits"
    ignore_index: int = -100
    device: Any = None
    preserve: str | None = "auto"

    _map_type = SoftmaxMap

    # These need only the fitted map and the device, so they are those of any other calibrator of classes.
    transform = SoftmaxCalibrator.transform
    predict_proba = SoftmaxCalibrator.predict_proba
    predict = SoftmaxCalibrator.predict
    decision_function = SoftmaxCalibrator.decision_function
    fit_transform = SoftmaxCalibrator.fit_transform
    to_torch = SoftmaxCalibrator.to_torch
    with_prevalence = SoftmaxCalibrator.with_prevalence
    prevalence_ = SoftmaxCalibrator.prevalence_
    n_classes_ = SoftmaxCalibrator.n_classes_
    class_names_ = SoftmaxCalibrator.class_names_

    def fit(
        self,
        predictions: Any,
        targets: Any = None,
        mask: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        images: Any = None,
        memory: int | str = DEFAULT_MEMORY,
        client: Any = None,
    ) -> Self:
        """Fit on data that the model was not trained on. See `TemperatureScaling.fit` for these arguments."""
        self._check_settings()
        names = class_names_of(predictions, targets)
        reader = ClassReader(self.input_type, self.ignore_index, self.device, memory, client, names)
        with reader.open(predictions, targets, mask, sample_weight, groups, images) as dataset, computing():
            self._choose(reader, dataset)
        return self._commit(fitted_map(self._best), getattr(predictions, "hints", None))

    @property
    def best_(self) -> SoftmaxCalibrator:
        """The winner, fitted without holding any data out."""
        self._check_fitted()
        return self._best

    @property
    def scores_(self) -> list[Json]:
        """A row for each candidate: method, parameters, prior_strength, nll, error and note."""
        self._check_fitted()
        return [asdict(score) for score in self._scores]

    @property
    def result_(self) -> FitResult:
        return self.best_.result_

    def summary(self) -> str:
        """`scores_` as a table, why the winner was chosen, and what else there is to know about the choice."""
        winner = method_of(self.best_).title
        lowest = min((score.nll for score in self._scores if score.nll is not None), default=0.0)
        rows = [
            {
                "method": score.method,
                "parameters": score.parameters,
                "held-out NLL": score.nll,
                "above the best by": None
                if score.nll in (None, lowest)
                else f"{score.nll - lowest:.5f} ± {score.error:.5f}",
                "note": "chosen" if score.method == winner else score.note,
            }
            for score in self._scores
        ]
        reason = next(score.note for score in self._scores if score.method == winner)
        return "\n".join([text_table(rows), "", f"{winner} was {reason}.", *self._remarks])

    def _choose(self, reader: ClassReader, dataset: Dataset) -> FitData:
        info = dataset.info()
        preserve = "argmax" if self.preserve == "auto" and info.axes else self.preserve
        with_context = info.axes > 0 and SPATIAL in candidates(preserve, info)
        has_images = with_context and any(info.image_channels)
        if has_images:
            check_ready_for_network(info)
        size = SPATIAL.sample_size(info.classes) if with_context else _SAMPLE
        data = reader.survey(dataset, size, with_context=with_context, in_folds=True, choosing=True)
        if not (info.axes or info.groups):
            data = _group_duplicates(data)
        method, strength, scores, remarks = select_method(data, preserve)
        if any(info.image_channels) and not has_images:
            remarks.append("The images were not used, since a network cannot keep the order of all classes.")
        settings: dict[str, Any] = {
            "input_type": self.input_type,
            "ignore_index": self.ignore_index,
            "device": self.device,
        }
        best: SoftmaxCalibrator | None = None
        if has_images:
            neural = fit_surveyed(NeuralScaling(preserve=preserve, **settings), data, dataset, reader.names)
            scores, has_won = with_network(scores, neural)
            best = neural if has_won else None
        if best is None:
            plain = calibrator_for(method, **settings, **({"prior_strength": strength} if method.has_weights else {}))
            best = fit_surveyed(plain, data, dataset, reader.names)
        self._best, self._scores, self._remarks = best, scores, remarks
        return data

    def _fit_in_folds(self, dataset: Dataset, names: tuple[str, ...] | None, memory: int) -> list[SoftmaxMap]:
        data = self._choose(ClassReader(self.input_type, self.ignore_index, names=names), dataset)
        maps = maps_of_folds(self._best, data)
        self._commit(fitted_map(self._best))
        return maps

    def _with_map(self, fitted: SoftmaxMap) -> Self:
        changed = super()._with_map(fitted)
        changed._best = self._best._with_map(fitted)
        return changed

    def _check_settings(self) -> None:
        check_input_settings(self.input_type, self.ignore_index)
        check_choice("preserve", self.preserve, PRESERVE_CHOICES)

    def _saved(self) -> Json:
        return {"best": document_of(self._best), "scores": self.scores_, "remarks": self._remarks}

    def _restore(self, saved: Json) -> SoftmaxMap:
        best: SoftmaxCalibrator = from_document(saved["best"], SOFTMAX_CALIBRATORS, self.device)
        self._best, self._scores = best, [Score.from_dict(row) for row in saved["scores"]]
        self._remarks = list(map(str, saved["remarks"]))
        was_scored = method_of(best).title in (score.method for score in self._scores)
        if best.input_type != self.input_type or not was_scored:
            raise ValueError("its chosen method does not fit its settings")
        return fitted_map(best)


def _group_duplicates(data: FitData) -> FitData:
    """Make exact copies of a row one unit in cross-validation."""
    sample = data.survey.sample
    group_ids = group_duplicate_rows(to_numpy(sample.values), to_numpy(sample.targets))
    if group_ids is None:
        return data
    grouped_sample = replace(sample, units=beside(group_ids, sample.values))
    return replace(data, survey=replace(data.survey, sample=grouped_sample))
