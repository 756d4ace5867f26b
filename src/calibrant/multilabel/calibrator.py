"""`PerLabelCalibration`: what users call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from calibrant.backend.arrays import as_array
from calibrant.backend.process import computing
from calibrant.core.errors import check_choice, check_number
from calibrant.core.limits import DEFAULT_MEMORY, memory_bytes
from calibrant.core.saving import Json
from calibrant.engine.dataset import Dataset
from calibrant.engine.opening import open_dataset
from calibrant.export.opening import torch_module
from calibrant.fitted.estimator import Estimator
from calibrant.fitted.prevalence import named_prevalence
from calibrant.fitted.transforming import check_readable_twice, transform_input
from calibrant.inputs import frames
from calibrant.inputs.batches import BatchReader, group_codes
from calibrant.inputs.binary import (
    are_two_classes,
    as_one_column,
    is_two_columns,
    like_two_columns,
)
from calibrant.inputs.cases import Case
from calibrant.inputs.checks import check_label_range
from calibrant.inputs.streams import as_items, is_stream
from calibrant.labels.duplicates import merge_duplicates
from calibrant.labels.reading import LabelReader, label_names
from calibrant.labels.table import default_names
from calibrant.metrics.intervals import Interval
from calibrant.metrics.rules import check_rules, rules_of
from calibrant.multilabel.cells import Cells, cells_of_dataset, cells_of_rows
from calibrant.multilabel.fitting import LabelSettings, fit_labels, fold_maps
from calibrant.multilabel.maps import PerLabelMap
from calibrant.multilabel.scale import INPUT_TYPES
from calibrant.multilabel.thresholds.adjusting import at_prevalence, with_own_thresholds

PER_LABEL_METHODS = ("platt", "beta", "isotonic", "auto")


@dataclass(repr=False, eq=False)
class PerLabelCalibration(Estimator[PerLabelMap]):
    """One strictly increasing map for each yes/no label, and a threshold tuned after it.

    No such map changes a label's AUC. The gains are in NLL, Brier score and decisions at a fixed threshold.

    Args:
        method: "platt", "beta", "isotonic", or "auto" to choose for each label by cross-validation.
        input_type: "probs", "logits", or "scores" on any scale.
        threshold_metric: "f1" or another F-score, "youden", two costs, or an operating point: "sensitivity=0.9",
            "specificity=0.95" or "precision=0.8". A dict gives labels their own. None leaves a threshold at 0.5.
        preserve: "decision" keeps every cell on its side of 0.5. "auto" does so for input with spatial axes.
        ignore_index: A target that marks a missing cell, as NaN does.
        max_iter: Newton steps for Platt and beta. A label that has not converged by then gets isotonic.
        device: Where input with spatial axes, streams and tensors are worked on.

    >>> scores, targets = [-1e8, 1e8] * 2000, [0, 1, 0, 1, 0, 1, 1, 0] * 500
    >>> PerLabelCalibration(input_type="scores").fit(scores, targets).transform([-1e8, 1e8]).round(3).tolist()
    [0.25, 0.75]
    """

    method: str = "platt"
    input_type: str = "probs"
    threshold_metric: Any = "f1"
    preserve: str | None = "auto"
    ignore_index: int = -100
    max_iter: int = 100
    device: Any = None

    _map_type = PerLabelMap

    def fit(
        self,
        predictions: Any,
        targets: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        mask: Any = None,
        *,
        memory: int | str = DEFAULT_MEMORY,
        client: Any = None,
    ) -> Self:
        """Fit on out-of-fold scores: `(N,)`, `(N, L)`, `(B, L, *spatial)`, a data frame, or a stream.

        `groups` keeps rows together in the folds of "auto". `memory` and `client` are as for the other calibrators.
        """
        self._check_settings()
        if are_two_classes(predictions, targets):
            predictions = as_one_column(predictions, self.input_type)
        names = label_names(predictions, targets) or getattr(predictions, "class_names", None)
        reader = LabelReader(self.ignore_index, names)
        with computing():
            if _is_table(predictions) and client is None:
                cells = cells_of_rows(predictions, targets, reader, sample_weight, groups, mask)
            elif frames.is_frame(predictions):
                raise ValueError("A data frame is fitted in this process: leave out client.")
            else:
                items = as_items(predictions, targets, mask, sample_weight, self.ignore_index)
                batches = BatchReader(per_label=True, groups=group_codes(groups))
                with open_dataset(items, batches, self.device, memory, client) as data:
                    cells = cells_of_dataset(data, reader, memory_bytes(memory), in_folds=self.method == "auto")
            return self._commit(self._fit_cells(cells, names), getattr(predictions, "hints", None))

    def transform(self, predictions: Any, mask: Any = None) -> Any:
        """Calibrated probabilities, of the kind and shape that went in. Masked cells are zero.

        They are float64, so that no two scores round to a tie; with spatial axes, float32 unless float64 went in.
        """
        if self._is_of_two_classes(predictions):
            return like_two_columns(
                predictions, self.transform(as_one_column(predictions, self.input_type_), mask), mask
            )
        return transform_input(self._map, predictions, mask, self.device)

    def predict_proba(self, predictions: Any, mask: Any = None) -> Any:
        """The same as `transform`."""
        return self.transform(predictions, mask)

    def predict(self, predictions: Any, mask: Any = None) -> Any:
        """1 where the calibrated probability reaches the label's threshold (with "decision": exceeds 0.5), else 0."""
        if self._is_of_two_classes(predictions):
            predictions = as_one_column(predictions, self.input_type_)
        return transform_input(self._map, predictions, mask, self.device, self._map.predict, "int8")

    def fit_transform(self, predictions: Any, targets: Any = None, *args: Any, mask: Any = None, **options: Any) -> Any:
        """`fit`, then `transform` the same predictions."""
        check_readable_twice(predictions)
        return self.fit(predictions, targets, *args, mask=mask, **options).transform(predictions, mask)  # type: ignore[misc]

    def to_torch(self, spacing: Sequence[float] | None = None) -> Any:
        """`transform` as a `torch.nn.Module` that gives float32, and can be traced and exported."""
        return torch_module(self._map, spacing)

    @property
    def label_names_(self) -> tuple[str, ...]:
        return self._map.shown_names

    @property
    def label_methods_(self) -> dict[str, str]:
        """For each label "platt", "beta", "isotonic" or "skipped"; with `method="auto"` also "unchanged"."""
        return dict(zip(self.label_names_, self._map.methods, strict=True))

    @property
    def thresholds_(self) -> dict[str, float]:
        return self._map.named_thresholds()

    @property
    def operating_points_(self) -> dict[str, Interval]:
        """For each label with an operating point, the share that it reached on the fitting rows, with its interval."""
        return self._map.operating_points()

    @property
    def prevalence_(self) -> dict[str, float] | None:
        """Each label's share of positives, for which it is calibrated. None for a file that does not hold them."""
        return named_prevalence(self._map)

    def with_thresholds(self, thresholds: Any) -> Self:
        """A copy with other thresholds on the calibrated probability: a dict by label, or one number for all."""
        return self._with_map(with_own_thresholds(self._map, thresholds))

    def with_prevalence(self, prevalence: Any, old_prevalence: Any = None) -> Self:
        """A copy for a population in which labels are more or less common. It does not keep the side of 0.5.

        Thresholds for a sensitivity, a specificity or Youden's index, and your own, flag the same rows as before.
        Those for an F-score, a precision or costs move to where they suit the new population.

        Args:
            prevalence: The new share of positives: a dict by label, a list for all, or a number for a lone label.
            old_prevalence: The shares in the fitting data, in the same form. Unset, `prevalence_`.
        """
        return self._with_map(at_prevalence(self._map, prevalence, old_prevalence))

    def _is_of_two_classes(self, predictions: Any) -> bool:
        return self._map.classes == 1 and is_two_columns(predictions)

    def _fit_cells(self, cells: Cells, names: tuple[str, ...] | None) -> PerLabelMap:
        low, high = float(cells.ranges.low.min()), float(cells.ranges.high.max())
        check_label_range(cells.table.scores.size, low, high, self.input_type).finish(self.input_type, "row")
        table = cells.table if cells.case_count else merge_duplicates(cells.table)
        fitted = fit_labels(table, cells.ranges, self._settings(cells, names), names)
        return replace(fitted, fingerprint=cells.fingerprint.saved())

    def _fit_in_folds(self, dataset: Dataset, names: tuple[str, ...] | None, memory: int) -> list[PerLabelMap]:
        cells = cells_of_dataset(dataset, LabelReader(self.ignore_index, names), memory, in_folds=True)
        self._commit(self._fit_cells(cells, names))
        return fold_maps(cells.table, cells.ranges, self._settings(cells, names))

    def _check_settings(self) -> None:
        check_choice("method", self.method, PER_LABEL_METHODS)
        check_choice("input_type", self.input_type, INPUT_TYPES)
        check_choice("preserve", self.preserve, ("auto", "decision", None))
        check_number("ignore_index", self.ignore_index, -math.inf, whole=True, optional=True)
        check_number("max_iter", self.max_iter, 1, whole=True)
        check_rules(self.threshold_metric)
        if self.input_type == "scores" and (self.method == "beta" or self.preserve == "decision"):
            setting = "method='beta'" if self.method == "beta" else "preserve='decision'"
            raise ValueError(f"{setting} needs probabilities or logits, but input_type is 'scores'.")

    def _settings(self, cells: Cells, names: tuple[str, ...] | None) -> LabelSettings:
        is_segmentation = cells.case_count > 0 and self.input_type != "scores"
        keeps_decision = self.preserve == "decision" or (self.preserve == "auto" and is_segmentation)
        rules = rules_of(self.threshold_metric, names or default_names(len(cells.table)), "threshold_metric")
        if keeps_decision:
            if any(rule and rule.is_operating_point for rule in rules):
                raise ValueError("An operating point moves the threshold away from 0.5, so it needs preserve=None.")
            rules = [None] * len(rules)
        return LabelSettings(self.method, self.input_type, rules, self.max_iter, keeps_decision, cells.case_count)

    def _restore(self, saved: Json) -> PerLabelMap:
        return PerLabelMap.restore(saved, self.input_type)


def _is_table(predictions: Any) -> bool:
    if frames.is_frame(predictions):
        return True
    return (
        not isinstance(predictions, Case)
        and not is_stream(predictions)
        and as_array(predictions, "predictions").ndim <= 2
    )
