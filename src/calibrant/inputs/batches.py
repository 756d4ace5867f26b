"""Batches: the one checked form that every input is brought to."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_array, is_tensor, namespace, to_numpy
from calibrant.core.errors import about, check_number
from calibrant.core.limits import check_classes
from calibrant.inputs.cases import Case, StackedCases
from calibrant.inputs.checks import noun_for
from calibrant.inputs.frames import is_frame
from calibrant.inputs.images import as_image, standardised
from calibrant.inputs.raters import Raters, Shares, each_target, first_target, side_by_side
from calibrant.inputs.spacing.tensors import read_tensor_spacings
from calibrant.inputs.spacing.units import Spacing
from calibrant.inputs.targets.text import parse_targets

BATCH_ARRAYS = ("predictions", "targets", "mask", "weight")


def count_dimensions(spatial_shape: Sequence[int]) -> int:
    """Return the number of axes of `spatial_shape` that are longer than one voxel."""
    return sum(1 for size in spatial_shape if size > 1)


@dataclass(frozen=True, eq=False)
class Batch:
    """Arrays shaped (B, channels, *spatial); `mask`, `weight` and class indices have one channel."""

    predictions: Array
    targets: Array | None
    mask: Array | None
    weight: Array | None
    shape: tuple[int, ...]  # (B, *spatial), after any upsampling
    first: int = 0  # how many rows or cases came before
    groups: Array | None = None
    spacing: Spacing | None = None  # in millimetres
    case_spacings: tuple[Spacing | None, ...] | None = None  # replaces `spacing` if its cases differ
    name: str | None = None
    case_names: tuple[str | None, ...] | None = None  # if it was stacked from cases that had their own
    ignore_index: int | None = None
    # Whether the spatial axes of the arrays and of `shape`, but not of `spacing`, have been reversed.
    turned: bool = False
    image: Array | None = None  # standardised
    # With several raters, the targets have the channels of each in turn. Shares have those of the predictions.
    raters: int = 0
    has_shares: bool = False
    outside_counts: Array | None = None  # (B, classes) labelled voxels outside the crop, in NumPy

    @property
    def arrays(self) -> dict[str, Array]:
        """Those that it has, by name."""
        return {name: array for name in (*BATCH_ARRAYS, "image") if (array := getattr(self, name)) is not None}

    @property
    def has_soft_targets(self) -> bool:
        return bool(self.raters) or self.has_shares

    def as_targets(self, array: Array, axis: int) -> Any:
        """Part of its targets, with the channels on `axis`, as a caller would pass them."""
        if self.raters:
            return Raters(np.split(array, self.raters, axis))
        return Shares(array) if self.has_shares else array

    def as_given(self, array: Array) -> Array:
        """A (B, channels, *spatial) array with its axes in the caller's order."""
        return array.transpose(0, 1, *range(array.ndim - 1, 1, -1)) if self.turned else array

    def in_memory_order(self) -> Batch:
        """Reverse the axes of arrays in Fortran order, as NIfTI's are, so that blocks are contiguous."""
        strides: Sequence[int] = self.predictions.strides[2:] if isinstance(self.predictions, np.ndarray) else ()
        arrays = self.arrays
        if len(strides) < 2 or abs(strides[0]) >= abs(strides[-1]) or any(map(is_tensor, arrays.values())):
            return self
        turned = replace(self, turned=True, shape=(self.shape[0], *self.shape[:0:-1]))
        return replace(turned, **{name: turned.as_given(array) for name, array in arrays.items()})

    def steps(self, spacing: Sequence[float]) -> Array:
        """A spacing in the caller's order of axes, in the order of the arrays."""
        return np.array(spacing[::-1] if self.turned else spacing, float)

    @property
    def classes(self) -> int:
        return int(self.predictions.shape[1])

    @property
    def dimensions(self) -> int:
        """How many spatial axes are longer than one voxel."""
        return count_dimensions(self.shape[1:])

    @property
    def noun(self) -> str:
        return noun_for(len(self.shape) - 1)

    def get_spacing(self, case_index: int) -> Spacing | None:
        return self.spacing if self.case_spacings is None else self.case_spacings[case_index]

    def get_known_spacings(self) -> tuple[Spacing, ...]:
        """Return the spacing of each case that has one."""
        if self.case_spacings is None:
            return (self.spacing,) * self.shape[0] if self.spacing else ()
        return tuple(spacing for spacing in self.case_spacings if spacing)

    def get_outside_counts(self, index: Sequence[slice]) -> Array | None:
        """Return `outside_counts` for the cases of block `index`. Only a case's first block has them."""
        if self.outside_counts is None or any(part.start for part in index[1:]):
            return None
        return self.outside_counts[index[0]]

    def units(self, rows: slice) -> Array:
        """For some rows or cases, the code of the independent unit that each belongs to."""
        return np.arange(rows.start, rows.stop) + self.first if self.groups is None else self.groups[rows]


@dataclass(frozen=True)
class BatchReader:
    """Checks the items of a stream, and makes batches of them."""

    per_label: bool = False
    labelled: bool = True
    groups: Array | None = None  # codes, for every row or case of the whole input

    def batch(self, item: Any, first: int = 0) -> Batch:
        """Check one item of a stream: a Case, an array, or (predictions, targets[, mask[, weight]])."""
        if isinstance(item, Case):
            with about(item.name):
                batch = self._from_case(item)
        elif isinstance(item, Mapping):
            raise ValueError(
                f"Each item must be (predictions, targets[, mask]) or a Case, but one is a dict with keys {list(item)}."
            )
        elif isinstance(item, tuple | list) and any(map(is_frame, item)):
            raise ValueError(
                "A data frame cannot be matched by name here. For a stream, concatenate the frames or pass their "
                "arrays. For classes, targets is one column; a frame of yes/no targets needs PerLabelCalibration."
            )
        elif isinstance(item, tuple | list) and not 1 <= len(item) <= 4:
            raise ValueError(
                f"Each item must be (predictions, targets[, mask]) or a Case, but one has {len(item)} parts."
            )
        else:
            arrays = item if isinstance(item, tuple | list) else (item,)
            batch = _add_tensor_spacing(self._from_arrays(*arrays), arrays[:2])
        batch = batch.in_memory_order()
        if batch.image is not None:
            batch = replace(batch, image=standardised(batch.image))
        if self.groups is None:
            return replace(batch, first=first)
        if len(self.groups) < first + batch.shape[0]:
            raise ValueError(f"groups has {len(self.groups)} entries, but there are more rows or cases than that.")
        return replace(batch, first=first, groups=self.groups[first : first + batch.shape[0]])

    def batches(self, items: Iterable[Any]) -> Iterator[Batch]:
        seen = 0
        for item in items:
            batch = self.batch(item, seen)
            seen += batch.shape[0]
            yield batch
        self.check_count(seen)

    def check_count(self, count: int) -> None:
        if self.groups is not None and len(self.groups) != count:
            raise ValueError(f"groups has {len(self.groups)} entries, but there are {count} rows or cases.")

    def _from_case(self, case: Case) -> Batch:
        index = ... if isinstance(case, StackedCases) else None

        def stacked(name: str, value: Any) -> Array:
            return None if value is None else as_array(value, name)[index]

        predictions, mask, weight = (stacked(name, getattr(case, name)) for name in ("predictions", "mask", "weight"))
        targets = each_target(functools.partial(stacked, "targets"), case.targets)
        batch = self._from_arrays(predictions, targets, mask, weight, case.size)
        check_number("spacing_unit", case.spacing_unit, strict=True)
        if case.spacing is None:
            batch = _add_tensor_spacing(batch, (case.predictions, case.targets, case.image))
        else:
            batch = replace(batch, spacing=_convert_spacing(case.spacing, case.spacing_unit, len(batch.shape) - 1))
        groups = None if case.group is None else np.full(batch.shape[0], _group_code(case.group))
        name = None if case.name is None else str(case.name)
        own: dict[str, Any] = {"ignore_index": case.ignore_index}
        if case.image is not None:
            own["image"] = as_image(stacked("image", case.image), batch.shape)
        if case.outside_counts is not None:
            own["outside_counts"] = _check_outside_counts(stacked("outside_counts", case.outside_counts), batch)
        return replace(batch, groups=groups, name=name, **own)

    def _from_arrays(
        self, predictions: Any, targets: Any = None, mask: Any = None, weight: Any = None, size: Any = None
    ) -> Batch:
        predictions = as_array(predictions, "predictions")
        if self.per_label and predictions.ndim == 1:
            predictions = predictions[:, None]
        given = tuple(predictions.shape)
        if len(given) < 2:
            raise ValueError(
                f"predictions must have shape (B, C, *spatial), but has {given}. "
                "In a stream, make two channels of one score a row with two_channel_from_binary(scores[:, None])."
            )
        if given[1] < (1 if self.per_label else 2):
            raise ValueError(
                f"predictions has shape {given}, but needs at least 2 classes on axis 1. "
                "Make two channels of a binary model's one with two_channel_from_binary."
            )
        check_classes(given[1])
        shape = (given[0], *(given[2:] if size is None else map(int, size)))
        if len(shape) != len(given) - 1:
            raise ValueError(f"size is {tuple(size)}, but predictions has {len(given) - 2} spatial axes.")
        if self.labelled and targets is None:
            raise ValueError("targets is missing: pass them after predictions, or in each batch or Case.")
        if weight is not None and (weight := as_array(weight, "sample_weight")).shape == shape[:1]:
            weight = namespace(weight).broadcast_to(weight.reshape((-1,) + (1,) * (len(shape) - 1)), shape)
        targets = targets if self.labelled else None
        channels = given[1] if self.per_label or isinstance(targets, Shares) else 1
        checked = each_target(
            lambda one: _with_channels(parse_targets(one), "targets", shape, channels, given), targets
        )
        return Batch(
            predictions,
            side_by_side(checked) if isinstance(checked, Raters) else first_target(checked),
            _with_channels(mask, "mask", shape, 1, given),
            _with_channels(weight, "sample_weight", shape, 1, given),
            shape,
            raters=len(checked.targets) if isinstance(checked, Raters) else 0,
            has_shares=isinstance(checked, Shares),
        )


def _with_channels(value: Any, name: str, shape: tuple[int, ...], channels: int, given: tuple[int, ...]) -> Array:
    if value is None:
        return None
    array, full = as_array(value, name), (shape[0], channels, *shape[1:])
    if channels == 1 and tuple(array.shape) == shape:
        return array[:, None]
    if tuple(array.shape) == full:
        return array
    hint = ""
    if name == "targets" and tuple(array.shape) == given:
        hint = (
            " Pass class indices (argmax of one-hot targets) or, for soft targets, Shares(targets); "
            "or use PerLabelCalibration for independent labels."
        )
    elif tuple(array.shape) == given[:-1]:
        hint = " The class axis must be axis 1, not the last."
    elif tuple(array.shape) == given[1:]:
        hint = " If this is one case, add a batch axis to both, or pass Case(predictions, targets)."
    wanted = shape if channels == 1 else full
    raise ValueError(f"{name} has shape {tuple(array.shape)}, but predictions of shape {given} needs {wanted}.{hint}")


def _convert_spacing(values: Sequence[float], spacing_unit: float, axis_count: int) -> Spacing:
    """Return `values` in millimetres."""
    spacing = tuple(map(float, values))
    if len(spacing) != axis_count or not all(0 < step < np.inf for step in spacing):
        raise ValueError(f"spacing needs a positive number for each of {axis_count} axes, but is {spacing}.")
    return tuple(step * spacing_unit for step in spacing)


def _add_tensor_spacing(batch: Batch, arrays: Sequence[Any]) -> Batch:
    """Set the spacing from the first `MetaTensor` that has one. `arrays` starts with the predictions."""
    if tuple(batch.predictions.shape[2:]) != batch.shape[1:]:
        # Upsampled predictions take the spacing of the targets or the image, which lie on the full grid.
        arrays = [*arrays[1:], arrays[0]]
    for array in arrays:
        spacings = read_tensor_spacings(first_target(array), batch.shape)
        if spacings:
            is_uniform = len(set(spacings)) == 1
            return replace(batch, spacing=spacings[0]) if is_uniform else replace(batch, case_spacings=spacings)
    return batch


def _check_outside_counts(values: Array, batch: Batch) -> Array:
    counts = to_numpy(values).astype(np.int64)
    if counts.shape != (batch.shape[0], batch.classes) or (counts < 0).any():
        raise ValueError(
            f"outside_counts must have a non-negative count for each of {batch.classes} classes, got {counts.tolist()}."
        )
    return counts


def _group_code(group: object) -> int:
    # Workers must agree on it without talking, and it must not meet the position of an ungrouped case.
    return -1 - int.from_bytes(hashlib.blake2b(str(group).encode(), digest_size=7).digest())


def group_codes(groups: Any) -> Array | None:
    """Number the distinct groups."""
    if groups is None:
        return None
    values = to_numpy(groups)
    if values.ndim != 1:
        raise ValueError(f"groups must have one entry for each row or case, but has shape {values.shape}.")
    return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]
