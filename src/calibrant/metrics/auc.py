"""ROC-AUC for each label and over labels, at once or batch by batch."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from calibrant.core.errors import RareLabelWarning, check_choice, listing, warn
from calibrant.core.limits import DEFAULT_MEMORY, memory_bytes
from calibrant.engine.opening import open_dataset
from calibrant.inputs import frames
from calibrant.inputs.batches import BatchReader
from calibrant.inputs.streams import as_items, is_stream
from calibrant.labels.histograms import collect
from calibrant.labels.reading import LabelReader, read_table
from calibrant.labels.reading import label_names as settle_names
from calibrant.labels.table import LabelTable, concatenate, default_names
from calibrant.metrics.runs import area_under_roc

ARGUMENTS = ("y_pred", "y_true")
_AVERAGES = ("macro", "micro")


def multilabel_auc(
    y_true: Any,
    y_pred: Any = None,
    label_names: Sequence[str] | None = None,
    *,
    average: str = "macro",
    sample_weight: Any = None,
    ignore_index: int = -100,
) -> tuple[float, dict[str, float]]:
    """Return the average ROC-AUC and that of each label. Ties count half.

    A label with only one class is left out of both, and named in a warning.

    Args:
        y_true: Zeros and ones, `(N,)`, `(N, L)`, `(B, L, *spatial)` or a data frame; NaN is a missing target.
            Or, without `y_pred`, a stream of `(predictions, targets)` batches or of cases.
        y_pred: Scores on any scale, which are used as given.
        average: "macro" is the plain mean over labels, and "micro" the AUC of all cells together.

    >>> multilabel_auc([[0, 1], [1, 0], [1, 1]], [[0.1, 0.2], [0.8, 0.5], [0.7, 0.9]], ["cat", "dog"])
    (0.75, {'cat': 1.0, 'dog': 0.5})
    """
    check_choice("average", average, _AVERAGES)
    names = settle_names(y_pred, y_true, label_names) or getattr(y_true, "class_names", None)
    reader = LabelReader(ignore_index, names, ARGUMENTS)
    if y_pred is None and not frames.is_frame(y_true) and is_stream(y_true):
        items = as_items(y_true, weight=sample_weight, ignore_index=ignore_index)
        with open_dataset(items, BatchReader(per_label=True), "cpu", DEFAULT_MEMORY) as data:
            table, _ = collect(data, reader, memory_bytes(DEFAULT_MEMORY))
    elif y_pred is None:
        raise ValueError("y_pred is missing.")
    else:
        table = read_table(y_pred, y_true, reader, sample_weight)
    return _summary(table, names, average)


class MultilabelAUC:
    """Collects batches, and gives exactly the `multilabel_auc` of them all. It keeps 5 bytes for each float32 cell."""

    _tables: list[LabelTable]
    _names: tuple[str, ...] | None

    def __init__(self, label_names: Sequence[str] | None = None, *, ignore_index: int = -100) -> None:
        self.label_names, self.ignore_index = settle_names(None, None, label_names), ignore_index
        self.reset()

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Add a batch of arrays, tensors or data frames. It is copied, so its buffers can be reused."""
        if getattr(y_pred, "shape", (1,))[0] == 0:
            return
        names = self._names or settle_names(y_pred, y_true)
        table = read_table(y_pred, y_true, LabelReader(self.ignore_index, names, ARGUMENTS), sample_weight)
        self._add([LabelTable(table.scores.copy(), table.targets, table.weight)], names)

    def compute(self, average: str = "macro") -> tuple[float, dict[str, float]]:
        check_choice("average", average, _AVERAGES)
        if not self._tables:
            raise ValueError("MultilabelAUC has no data: call update first.")
        self._tables = [concatenate(self._tables)]
        return _summary(self._tables[0], self._names, average)

    def merge(self, other: MultilabelAUC) -> Self:
        """Add what another worker has collected."""
        if self._names and other._names and self._names != other._names:
            raise ValueError(f"The labels differ: {listing(self._names)} here, and {listing(other._names)} there.")
        self._add(list(other._tables), self._names or other._names)
        return self

    def reset(self) -> None:
        self._tables = []
        self._names = self.label_names

    def _add(self, tables: list[LabelTable], names: tuple[str, ...] | None) -> None:
        if self._tables and tables and len(tables[0]) != len(self._tables[0]):
            raise ValueError(f"y_pred has {len(tables[0])} labels, but earlier batches have {len(self._tables[0])}.")
        self._tables += tables
        self._names = names


def scored_labels(values: Sequence[float], names: Sequence[str] | None) -> dict[str, int]:
    """The labels that have an AUC, with their positions. The others are reported."""
    names = names or default_names(len(values))
    kept = {name: label for label, name in enumerate(names) if not math.isnan(values[label])}
    if not kept:
        raise ValueError("AUC is undefined: no label has both a positive and a negative target.")
    if len(kept) < len(names):
        left_out = listing((name for name in names if name not in kept), 50)
        warn(f"These labels have only one class, and are left out of the AUC: {left_out}.", RareLabelWarning)
    return kept


def _summary(table: LabelTable, names: Sequence[str] | None, average: str) -> tuple[float, dict[str, float]]:
    values = table.for_each_label(lambda label: area_under_roc(*table.cells(label)))
    per_label = {name: float(values[label]) for name, label in scored_labels(values, names).items()}
    if average == "macro":
        return math.fsum(per_label.values()) / len(per_label), per_label
    weight = None if table.weight is None else np.broadcast_to(table.weight, table.scores.shape).reshape(1, -1)
    pooled = LabelTable(table.scores.reshape(1, -1), table.targets.reshape(1, -1), weight)
    return area_under_roc(*pooled.cells(0)), per_label
