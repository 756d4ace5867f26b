"""From the numbers in a file of labels to classes, or to yes and no."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing
from calibrant.engine.tiles import differs
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.placement import Box
from calibrant.io.formats.array_file import WHITE, ArrayFile, Shape

NO_LABEL = -100
_WHITE_MASKS_SEEN = 8


@dataclass(frozen=True)
class LabelCoding:
    """How a set of label files is read.

    Attributes:
        ignored: Values that the caller has called unlabelled.
        threshold: Values above it mean yes, in masks that have grey edges.
        black_and_white: Whether the masks have only 0 and 255, so that 255, unless ignored, is the foreground.
    """

    layout: FileLayout
    ignored: frozenset[int] = frozenset()
    reduce_zero_label: bool = False
    threshold: float | None = None
    black_and_white: bool = False

    def __post_init__(self) -> None:
        layout = self.layout
        if self.reduce_zero_label and (layout.labels_have_channels or layout.nnunet or self.threshold is not None):
            raise ValueError("reduce_zero_label=True applies to plain class indices only.")
        if self.reduce_zero_label and (unclear := self.ignored & set(range(layout.classes + 1))):
            raise ValueError(
                f"ignore_index={min(unclear)} could be meant before or after reduce_zero_label=True. Leave one out."
            )
        if self.threshold is not None and not is_yes_or_no(layout):
            raise ValueError(f"label_threshold=VALUE applies to yes/no masks, but there are {layout.classes} classes.")

    @property
    def white_is_one(self) -> bool:
        return self.black_and_white and WHITE not in self.ignored

    def read(self, file: ArrayFile, shape: Shape) -> tuple[Array, int | None]:
        """The labels as (B, *spatial) = `shape`, or with channels; and the value that marks unlabelled voxels."""
        layout = self.layout
        labels = layout.turned(file.load_labels(2 if is_yes_or_no(layout) else layout.classes), file)
        if layout.labels_have_channels:
            stored = layout.restore(np.broadcast_to(0, (shape[0], layout.channels, *shape[1:]))).shape
            labels = layout.arrange(labels.reshape(stored))
        else:
            labels = labels.reshape(shape)
        labels, own = self._recoded(labels, file)
        if layout.one_hot:
            return self._from_one_hot(labels)
        ignored = sorted({*self.ignored, *([] if own is None else [own])})
        if len(ignored) > 1:
            labels = np.where(np.isin(labels, ignored), np.int32(ignored[0]), labels)
        return labels, next(iter(ignored), None)

    def in_regions(self, labels: Array, ignore: int | None) -> Array:
        """nnU-Net's labels (B, *spatial) as a yes/no map for each region."""
        regions = self.layout.regions or ()
        known = [0, *{label for region in regions for label in region}]
        if (unknown := ~np.isin(labels, known if ignore is None else [*known, ignore])).any():
            value = f"{labels[unknown][0]:g}"
            raise ValueError(
                f"it has the label {value}, but the regions in dataset.json have only {listing(sorted(known))}. "
                f"If {value} marks unlabelled voxels, pass ignore_index={value}."
            )
        return np.stack([np.isin(labels, region) for region in regions], axis=1)

    def _recoded(self, labels: Array, file: ArrayFile) -> tuple[Array, int | None]:
        """And the value that this kind of file uses for unlabelled voxels."""
        if self.threshold is not None:
            is_ignored = np.isin(labels, list(self.ignored))
            return np.where(is_ignored, np.int8(NO_LABEL), labels > self.threshold), NO_LABEL
        if self.reduce_zero_label:
            is_unlabelled = np.isin(labels, [0, WHITE, *self.ignored])
            return np.where(is_unlabelled, NO_LABEL, labels.astype(np.int32) - 1), NO_LABEL
        if is_yes_or_no(self.layout) and (self.white_is_one or labels.max() == WHITE):
            self._check_no_grey(labels)
        if self.white_is_one:
            return np.where(differs(labels, WHITE), labels, np.uint8(1)), None
        if self.layout.nnunet:
            return labels, self.layout.nnunet.ignore
        return labels, WHITE if file.white and self.layout.classes <= WHITE else None

    def _check_no_grey(self, labels: Array) -> None:
        allowed = [0, WHITE, *self.ignored] if self.white_is_one else [0, 1, WHITE, *self.ignored]
        if (grey := ~np.isin(labels, allowed)).any():
            value = f"{labels[grey].max():g}"
            raise ValueError(
                f"beside masks of 0 and 255, it has the value {value}. If its edges are grey, pass "
                f"label_threshold=127. If {value} marks unlabelled pixels, pass ignore_index={value}. If all but 0 is "
                "foreground, pass label_threshold=0."
            )

    def _from_one_hot(self, labels: Array) -> tuple[Array, int | None]:
        if not ((labels.sum(axis=1) == 1) & (labels.max(axis=1) == 1)).all():
            raise ValueError("the labels are not one-hot. For independent labels, pass per_label=True.")
        return labels.argmax(axis=1), min(self.ignored, default=None)


def is_yes_or_no(layout: FileLayout) -> bool:
    return not layout.regions and (layout.classes <= 2 or layout.labels_have_channels)


def are_black_and_white(files: Iterable[ArrayFile]) -> bool:
    """Whether binary masks use 255 for the foreground, and not for unlabelled pixels beside a class 1."""
    white = 0
    for file in files:
        values = file.load_labels(2)
        if (values == 1).any():
            return False
        if (white := white + (values.max() == WHITE)) == _WHITE_MASKS_SEEN:
            break
    return bool(white)


def find_outside_foreground(labels: Array, mask: Array | None, crop: Box, ignore_index: int | None) -> Array:
    """Return where `labels`, (B, *grid) or (B, labels, *grid), has valid foreground outside `crop`."""
    is_outside = (labels > 0) & differs(labels, NO_LABEL if ignore_index is None else ignore_index)
    is_outside[(..., *crop)] = False
    if mask is not None:
        is_outside &= (mask if mask.ndim == labels.ndim else mask[:, None]) != 0
    return is_outside


def count_by_class(labels: Array, is_outside: Array, layout: FileLayout) -> Array:
    """Return the (B, classes) counts of the voxels that `is_outside` selects."""
    if layout.per_label and layout.labels_have_channels:
        return is_outside.sum(axis=tuple(range(2, is_outside.ndim)))
    first_label = 1 if layout.per_label else 0
    label_sets = layout.regions or [(first_label + index,) for index in range(layout.classes)]
    values_by_case = (case_labels[selected] for case_labels, selected in zip(labels, is_outside, strict=True))
    return np.array([[np.isin(values, label_set).sum() for label_set in label_sets] for values in values_by_case])
