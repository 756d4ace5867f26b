"""Cases whose files are read when they are needed."""

import copy
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import about, warn
from calibrant.core.progress import LOG
from calibrant.engine.tiles import differs
from calibrant.inputs.cases import Case, LazyCases, StackedCases
from calibrant.inputs.raters import UNRATED, Raters, each_target
from calibrant.io.cases.alignment import check_alignment
from calibrant.io.cases.images import image_on_grid
from calibrant.io.cases.labels import NO_LABEL, LabelCoding, count_by_class, find_outside_foreground
from calibrant.io.cases.placement import Box, Placement
from calibrant.io.formats.array_file import ArrayFile, Shape, infer_units
from calibrant.io.writing.outputs import label_digests

_CHECKED_IN_A_BATCH = 4


@dataclass(frozen=True)
class CaseFiles:
    name: str
    predictions: ArrayFile
    labels: ArrayFile
    mask: ArrayFile | None
    image: tuple[ArrayFile, ...] = ()
    members: tuple[ArrayFile, ...] = ()
    raters: tuple[ArrayFile | None, ...] = ()  # the further ones


class FileCases(LazyCases):
    def __init__(
        self,
        files: Sequence[CaseFiles],
        placements: Sequence[Placement],
        coding: LabelCoding,
        *,
        check_axes: bool,
        class_axis: int | None = None,
        names: tuple[str, ...] | None = None,
        groups: Sequence[str] | None = None,
        raters_in_white: Sequence[bool] = (),
    ) -> None:
        self.files, self.layout, self.class_names, self.groups = list(files), coding.layout, names, groups
        self.input_type, self.per_label, self.batched = self.layout.input_type, self.layout.per_label, self.layout.batch
        self.largest_bytes = max(case.predictions.nbytes for case in files)
        self._placements, self._coding, self._check_axes, self._class_axis = placements, coding, check_axes, class_axis
        self._raters_in_white = raters_in_white
        # For each case that has been read: its voxels, those outside the predictions, and the foreground among them.
        self._left_out: dict[int, tuple[int, int, int]] = {}

    @property
    def description(self) -> str:
        what = "file" if self.layout.batch else "case"
        words = [
            f"{len(self):,} {what}{'s' if len(self) > 1 else ''}: {self.layout.describe(self.files[0].predictions)}"
        ]
        flags = {
            "upsampled": any(placement.is_resized for placement in self._placements),
            "placed by their affines": any(placement.size != placement.grid for placement in self._placements),
            f"the mean of {1 + len(self.files[0].members)} members": self.files[0].members,
            f"{1 + len(self._raters_in_white)} raters": self._raters_in_white,
            "with images": self.files[0].image,
            "255 as the foreground": self._coding.white_is_one,
            f"in {len(set(self.groups or ())):,} groups": self.groups,
        }
        return ", ".join(words + [name for name, on in flags.items() if on])

    @property
    def paths(self) -> list[Path]:
        return [
            file.path
            for case in self.files
            for file in (case.predictions, case.labels, case.mask, *case.image, *case.members, *case.raters)
            if file
        ]

    @cached_property
    def hints(self) -> Mapping[str, Any]:
        first, strides = self.files[0], {one.stride if one.is_resized else 1 for one in self._placements}
        stride = strides.pop() if len(strides) == 1 else None
        geometry_file = infer_units(self.layout.open_geometry_file(first.predictions), first.labels)[0]
        return {
            "assumed_units": geometry_file.assumed_units,
            "channels": self.layout.channels,
            "axes": len(self._placements[0].grid),
            "format": first.predictions.format,
            "class_axis": self._class_axis,
            "upsample": None if stride == 1 else stride or True,
            "key": first.predictions.key,
            "reverse_axes": {} if self.layout.nnunet else {first.labels.format: bool(self.layout.reversed_formats)},
            "labels": label_digests([file.path for case in self.files for file in (case.labels, *case.raters) if file]),
        }

    def __len__(self) -> int:
        return len(self.files)

    def ignoring(self, ignore_index: int | None) -> FileCases:
        if ignore_index in (None, NO_LABEL, *self._coding.ignored):
            return self
        cases = copy.copy(self)
        cases._coding = replace(self._coding, ignored=self._coding.ignored | {ignore_index})  # type: ignore[arg-type]
        return cases

    def read(self, index: int) -> Case:
        case, layout, placement = self.files[index], self.layout, self._placements[index]
        scores = layout.predictions(case.predictions, members=case.members)
        if layout.nnunet:
            placement = placement.cropped(layout.nnunet.predicted_box(scores[0]))
        shape = (len(scores), *placement.grid)
        with about(case.labels.path):
            everywhere, ignore = self._coding.read(case.labels, shape)
        scores = placement.scores(scores) if placement.is_resized else _cut(scores, placement.source)
        labels = _cut(everywhere, placement.target)
        full_mask = layout.mask(case.mask, shape) if case.mask else None
        mask = None if full_mask is None else _cut(full_mask, placement.target)
        if self._check_axes and placement.grid:
            with about(case.predictions.path):
                self._check_alignment(scores, labels, ignore)
        outside = math.prod(shape) - len(scores) * math.prod(placement.size)
        missed = 0
        outside_counts = None
        if outside:
            is_missed = find_outside_foreground(everywhere, full_mask, placement.target, ignore)
            missed = int(np.count_nonzero(is_missed))
            outside_counts = count_by_class(everywhere, is_missed, layout) if missed else None
        self._note_left_out({index: (math.prod(shape), outside, missed)})
        if case.raters:
            others = [self._of_rater(case, rater, scores, shape, placement) for rater in range(len(case.raters))]
            labels, ignore = Raters([self._rated(case.labels, labels, ignore), *others]), NO_LABEL
        elif layout.regions:
            if ignore is not None:
                mask = differs(labels, ignore) if mask is None else differs(labels, ignore) & (mask != 0)
            with about(case.labels.path):
                labels, ignore = self._coding.in_regions(labels, ignore), NO_LABEL
        shared: dict[str, Any] = {
            "spacing": placement.spacing(layout, case.predictions, case.labels),
            "group": self.groups and self.groups[index],
            "size": placement.size,
            "ignore_index": ignore,
        }
        image = _cut(image_on_grid(case.image, layout, shape), placement.target) if case.image else None
        if layout.batch:
            return StackedCases(scores, labels, mask, image=image, outside_counts=outside_counts, **shared)
        shared["image"] = None if image is None else image[0]
        shared["outside_counts"] = None if outside_counts is None else outside_counts[0]
        return Case(
            scores[0],
            each_target(operator.itemgetter(0), labels),
            None if mask is None else mask[0],
            name=case.name,
            **shared,
        )

    def _of_rater(self, case: CaseFiles, rater: int, scores: Array, shape: Shape, placement: Placement) -> Array:
        """None if this rater lacks the case."""
        if (file := case.raters[rater]) is None:
            return None
        with about(file.path):
            labels, ignore = replace(self._coding, black_and_white=self._raters_in_white[rater]).read(file, shape)
            labels = _cut(labels, placement.target)
            if self._check_axes and placement.grid:
                self._check_alignment(scores, labels, ignore)
        return self._rated(file, labels, ignore)

    def _rated(self, file: ArrayFile, labels: Array, ignore: int | None) -> Array:
        """With the one mark for unlabelled voxels that all raters share."""
        is_labelled = differs(labels, UNRATED if ignore is None else ignore)
        if self.layout.regions:
            with about(file.path):
                labels = self._coding.in_regions(labels, ignore)
            is_labelled = is_labelled[:, None]
        return np.where(is_labelled, labels, np.int8(UNRATED))

    def report_left_out(self, client: Any) -> None:
        """Reading reports what lies outside the predictions. Where workers did that, they are asked."""
        unread = [index for index in range(len(self)) if index not in self._left_out]
        if unread and (self.layout.nnunet or any(one.size != one.grid for one in self._placements)):
            counts = client.gather(client.map(self._left_out_of, unread, pure=False))
            self._note_left_out(dict(zip(unread, counts, strict=True)))

    def _left_out_of(self, index: int) -> tuple[int, int, int]:
        self.read(index)
        return self._left_out[index]

    def _note_left_out(self, counts: dict[int, tuple[int, int, int]]) -> None:
        was_complete = len(self._left_out) == len(self)
        self._left_out.update(counts)
        if was_complete or len(self._left_out) < len(self):
            return
        voxels, outside, missed = map(sum, zip(*self._left_out.values(), strict=True))
        where = "nnU-Net's crop, where it only fills in background" if self.layout.nnunet else "the predictions"
        message = f"{outside / voxels:.1%} of the voxels lie outside {where}, and are left out."
        if missed:
            warn(f"{message} {missed:,} of them are labelled foreground, which Dice and volumes count as missed.")
        elif outside:
            LOG.info(f"{message} None of them is labelled foreground.")

    def _check_alignment(self, scores: Array, labels: Array, ignore: int | None) -> None:
        threshold = None
        if self.layout.per_label:
            threshold = 0.5 if self.layout.input_type == "probs" else 0.0
        for own, truth in zip(scores[:_CHECKED_IN_A_BATCH], labels, strict=False):
            check_alignment(own, (truth == 1).any(axis=0) if truth.ndim == own.ndim else truth, ignore, threshold)


def _cut(array: Array, box: Box) -> Array:
    """A copy, unless it is the whole, so that the rest can be freed."""
    part = array[(..., *box)]
    return array if part.shape == array.shape else np.array(part)
