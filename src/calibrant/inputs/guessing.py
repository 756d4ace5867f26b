"""Without a calibrator to say so, tell from the first item what kind of predictions and targets an input has."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_array, to_numpy
from calibrant.core.errors import about
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.cases import Case, LazyCases, StackedCases
from calibrant.inputs.checks import ROW_PROBES, could_be_classes, input_type_of, noun_for
from calibrant.inputs.raters import SHARES_SLACK, Shares, first_target
from calibrant.inputs.streams import predictions_of
from calibrant.inputs.targets.text import parse_targets

# This many voxels along each axis show what kind of predictions a case has.
_AXIS_PROBES = 16


def peek(items: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """The first item, and all of them still. Files describe themselves, so none is read."""
    if isinstance(items, LazyCases) and items.input_type:
        return None, items
    rest: Iterator[Any] = iter(items)
    if (first := next(rest, None)) is None:
        raise ValueError("predictions is empty: there is no batch or case. Was a generator already used up?")
    return first, items if isinstance(items, list | tuple | LazyCases) else itertools.chain([first], rest)


def noun_of(first: Any) -> str:
    """For what `peek` gives."""
    if first is None:
        return "voxel"
    has_batch_axis = isinstance(first, StackedCases) or not isinstance(first, Case)
    return noun_for(max(np.ndim(predictions_of(first)) - 1 - has_batch_axis, 0))


def has_labels(item: Any) -> bool:
    """Whether the targets have a cell for each prediction, as yes/no labels do."""
    if isinstance(item, Case):
        predictions, targets, class_axis = item.predictions, item.targets, int(isinstance(item, StackedCases))
    elif isinstance(item, tuple | list) and len(item) >= 2:
        predictions, targets, class_axis = item[0], item[1], 1
    else:
        return False
    if targets is None:
        return False
    if isinstance(targets, Shares):
        return not _sum_to_one(to_numpy(as_array(targets.values, "targets")), class_axis)
    given = tuple(as_array(predictions, "predictions").shape)
    wanted = tuple(as_array(parse_targets(first_target(targets)), "targets").shape)
    has_one_channel = len(given) <= class_axis or given[class_axis] == 1
    return given == wanted or (has_one_channel and math.prod(given) == math.prod(wanted))


def _sum_to_one(shares: Array, axis: int) -> bool:
    has_classes = shares.ndim > axis and shares.shape[axis] > 1
    if not has_classes:
        return False
    # Zeros, like NaN, mark a voxel without a label.
    sums = shares.sum(axis)
    return not ((abs(sums - 1) > SHARES_SLACK) & (sums != 0)).any()


def has_one_hot_classes(item: Any, input_type: str) -> bool:
    """For an item whose targets have a cell for each prediction."""
    batch = BatchReader(per_label=True).batch(item)
    if batch.classes < 2 or batch.targets is None or batch.has_soft_targets:
        return False
    # Yes/no labels nearly always show in the first rows already.
    is_one_hot = all(bool((targets.sum(1) == 1).all()) for targets in (batch.targets[:ROW_PROBES], batch.targets))
    return is_one_hot and could_be_classes(_probes(batch), input_type)


def guess_input_type(item: Any, *, per_label: bool) -> str:
    values = _probes(BatchReader(per_label).batch(item))
    with about("predictions"):
        return input_type_of(values, per_label=per_label)


def _probes(batch: Batch) -> Array:
    """(classes, n) predictions from all over a batch."""
    probes = ROW_PROBES if len(batch.shape) == 1 else _AXIS_PROBES
    rows, _, *spatial = (slice(None, None, max(size // probes, 1)) for size in batch.predictions.shape)
    lattice = (rows, slice(None), *spatial)
    values: Array = to_numpy(batch.predictions[lattice])
    if batch.mask is not None and batch.predictions.shape[2:] == batch.shape[1:]:
        values = np.where(to_numpy(batch.mask[lattice]), values, np.nan)
    return np.moveaxis(values, 1, 0).reshape(batch.classes, -1)
