"""Calibrate every row or case by a fit that did not see it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, is_tensor, move, to_numpy
from calibrant.blend.inputs import read_labelled, read_models
from calibrant.blend.truth import NO_TARGET, Truth
from calibrant.core.errors import RareLabelWarning, check_number, suppress_warnings
from calibrant.core.progress import track
from calibrant.engine.duplicates import group_duplicate_rows
from calibrant.engine.spool import read_stable_batches
from calibrant.fitted.estimator import check_not_adjusted, fitted_map, is_blend, is_per_label
from calibrant.inputs import frames
from calibrant.inputs.batches import BATCH_ARRAYS, Batch, BatchReader, group_codes
from calibrant.inputs.binary import (
    are_two_classes,
    as_one_column,
    as_two_columns,
    is_one_column,
    like_two_columns,
)
from calibrant.inputs.cases import Case, LazyCases
from calibrant.inputs.streams import as_items, is_stream


class _NamedItems(list[Any]):
    class_names: tuple[str, ...] | None = None


class _Some(LazyCases):
    def __init__(self, cases: LazyCases, chosen: Sequence[int]) -> None:
        self._cases, self._chosen, self.largest_bytes = cases, chosen, cases.largest_bytes
        self.class_names = cases.class_names

    def __len__(self) -> int:
        return len(self._chosen)

    def read(self, index: int) -> Case:
        return self._cases.read(self._chosen[index])


class Splittable:
    """An input from which rows or cases can be chosen. A stream that is not of files is read into memory."""

    def __init__(self, items: Any, groups: Any, *, per_label: bool) -> None:
        self.rows: tuple[Array, ...] | None = None
        own: Sequence[Any] = ()
        if isinstance(items, LazyCases) and not items.batched:
            self.cases: Sequence[Case] = items
            own = items.groups or ()
        else:
            kept = list(read_stable_batches(items, BatchReader(per_label)))
            own = [unit for batch in kept for unit in batch.units(slice(0, batch.shape[0])).tolist()]
            if all(len(batch.shape) == 1 for batch in kept):
                self._first = kept[0]
                if len({(batch.raters, batch.has_shares) for batch in kept}) > 1:
                    raise ValueError("For cross-fitting, all batches need the same raters. Give a missing one as None.")
                columns = ([getattr(batch, name) for batch in kept] for name in BATCH_ARRAYS)
                self.rows = tuple(
                    None if arrays[0] is None else np.concat([to_numpy(a) for a in arrays]) for arrays in columns
                )
            else:
                self.cases = [_case_of(batch, index) for batch in kept for index in range(batch.shape[0])]
        count = len(self.cases if self.rows is None else self.rows[0])
        if self.rows is not None and groups is None and len(set(own)) == count:
            groups = group_duplicate_rows(self.rows[0].T, self.rows[1].T)
        self.groups: Array = group_codes((own or np.arange(count)) if groups is None else groups)
        BatchReader(groups=self.groups).check_count(count)

    def take(self, positions: Array) -> Any:
        if self.rows is not None:
            predictions, targets, *others = (None if array is None else array[positions] for array in self.rows)
            return [(predictions, self._first.as_targets(targets, 1), *others)]
        if isinstance(self.cases, LazyCases):
            return _Some(self.cases, positions.tolist())
        return [self.cases[position] for position in positions]

    def fit(self, calibrator: Any, positions: Array, names: tuple[str, ...] | None, **options: Any) -> Any:
        """A fresh copy of `calibrator`, fitted on some rows or cases."""
        items = _named(self.take(positions), names)
        with _quietly():
            return replace(calibrator).fit(items, groups=self.groups[positions], **options)


def splits(groups: Array, count: int) -> Iterator[tuple[Array, Array]]:
    """The positions of each fold, and of all the others."""
    check_number("folds", count, 2, whole=True)
    if (units := int(groups.max()) + 1) < 2:
        raise ValueError("Cross-fitting needs at least two rows, cases or groups, but there is one.")
    fold_of = (np.random.default_rng(0).permutation(units) % count)[groups]
    for fold in track(range(min(count, units)), "Cross-fitting", min(count, units)):
        yield np.flatnonzero(fold_of == fold), np.flatnonzero(fold_of != fold)


def _quietly() -> AbstractContextManager[Any]:
    """A rare class that one fold lacks, or has too little of, is expected and is handled."""
    return suppress_warnings(RareLabelWarning)


def _cross_fit_blend(blend: Any, predictions: Any, targets: Any, groups: Any, count: int) -> Any:
    models = read_models(predictions)
    _, table, fields = read_labelled(models, targets, groups, blend.ignore_index)
    codes = np.arange(table.size) if table.units is None else table.units
    known, probs = Truth(table, fields["one_of_k"]).as_given(), np.empty(table.targets.shape)

    def of_rows(rows: Array) -> dict[str, Any]:
        labels, own = fields["names"], models.rows(rows).scores
        by_model = (scores.T if labels is None else dict(zip(labels, scores, strict=True)) for scores in own)
        return dict(zip(models.names, by_model, strict=True))

    for held, rest in splits(codes, count):
        with _quietly():
            fitted = replace(blend, ignore_index=NO_TARGET).fit(of_rows(rest), known[rest], codes[rest])
        probs[:, held] = fitted_map(fitted).forward(models.rows(held))
    return models.like_input(probs)


def _named(items: Any, names: tuple[str, ...] | None) -> Any:
    """A fit needs the names of the labels if they have rules of their own."""
    items = items if isinstance(items, LazyCases) else _NamedItems(items)
    items.class_names = names or items.class_names
    return items


def _case_of(batch: Batch, index: int) -> Case:
    arrays = {name: batch.as_given(array)[index] for name, array in batch.arrays.items()}
    arrays["targets"] = batch.as_targets(arrays["targets"], 0)
    if batch.outside_counts is not None:
        arrays["outside_counts"] = batch.outside_counts[index]
    name, size = batch.name or f"case_{batch.first + index}", batch.shape[:0:-1] if batch.turned else batch.shape[1:]
    return Case(**arrays, spacing=batch.get_spacing(index), name=name, size=size, ignore_index=batch.ignore_index)


def cross_fit(
    calibrator: Any,
    predictions: Any,
    targets: Any = None,
    mask: Any = None,
    groups: Any = None,
    *,
    images: Any = None,
    folds: int = 5,
) -> Any:
    """Calibrated probabilities for the very data that is used for fitting, without self-grading.

    The data is split into `folds` by row, case or group. Each fold is transformed by a fresh copy of `calibrator`,
    fitted on the others. Arrays and data frames come back as such, and a stream as a list of cases' arrays.
    """
    check_not_adjusted(calibrator)
    if is_blend(calibrator):
        if mask is not None or images is not None:
            raise ValueError("A blend takes no mask and no images. Give a row that must not count a missing target.")
        return _cross_fit_blend(calibrator, predictions, targets, groups, folds)
    per_label, original = is_per_label(calibrator), predictions
    if per_label and are_two_classes(predictions, targets):
        scores = as_one_column(predictions, calibrator.input_type)
        return like_two_columns(predictions, cross_fit(calibrator, scores, targets, mask, groups, folds=folds), mask)
    predictions, targets, names = frames.as_arrays(predictions, targets, None, per_label=per_label)
    if not per_label:
        predictions = as_two_columns(predictions, calibrator.input_type)
    items = as_items(predictions, targets, mask, ignore_index=calibrator.ignore_index, images=images)
    data = Splittable(items, groups, per_label=per_label)
    parts, places = [], []
    for held, rest in splits(data.groups, folds):
        parts += list(data.fit(calibrator, rest, names).transform(data.take(held)))
        places.append(held)
    order = np.argsort(np.concat(places))
    if data.rows is None and is_stream(predictions):
        return [parts[position] for position in order]
    arrays = [to_numpy(part) for part in parts]
    result = (np.stack(arrays) if data.rows is None else np.concat(arrays))[order]
    if frames.is_frame(original):
        return frames.with_columns(original, frames.column_names(original), result.T)
    result = result[:, -1] if is_one_column(original) else result
    return move(result, original.device) if is_tensor(original) else frames.like_series(original, result)
