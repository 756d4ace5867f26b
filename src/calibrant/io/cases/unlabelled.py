"""Files of cases that have no labels, read as those were that the calibrator was fitted on."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.atomic import StrPath
from calibrant.core.errors import about, check_number, listing, warn
from calibrant.core.limits import check_case_size
from calibrant.core.progress import track
from calibrant.engine.mapped import unmapped
from calibrant.fitted.maps import TileMap
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.cases import StackedCases
from calibrant.inputs.checks import check_same_input_type
from calibrant.io.cases import settling
from calibrant.io.cases.folders import find_predictions, partners
from calibrant.io.cases.images import check_image, find_images, image_on_grid
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.nnunet import segmentation_beside
from calibrant.io.cases.placement import Placement, are_crops, is_same_view, place, under_each_order
from calibrant.io.cases.reading import open_members, usual_keys
from calibrant.io.formats.array_file import ArrayFile
from calibrant.io.formats.opening import MASK_KEYS, open_array

# People round a header's spacing when they type it.
_SAME_SPACING = 0.05


@dataclass(frozen=True)
class Reading:
    """The user's options for reading, as `apply_cases` describes them."""

    batch: bool | None = None
    class_axis: settling.ClassAxis = None
    reverse_axes: bool | None = None
    check_axes: bool = True
    key: str | None = None
    input_type: str | None = None
    upsample: int | None = None
    spacing: Sequence[float] | None = None
    members: Sequence[StrPath] = ()
    # What the caller calls the images, for messages.
    images_option: str = "like=FOLDER"


class LoadedCase(NamedTuple):
    batch: Batch
    placement: Placement
    mask: Array | None

    def on_grid(self, values: Array) -> Array:
        """A (B, channels, *spatial) result for the batch, with zeros where there were no predictions."""
        values, placement = self.batch.as_given(values), self.placement
        if placement.size == placement.grid:
            return values
        whole: Array = np.zeros((*values.shape[:2], *placement.grid), values.dtype)
        whole[(..., *placement.target)] = values
        return whole


@dataclass(frozen=True)
class NewCase:
    """One file of predictions, with what belongs to it.

    Attributes:
        relative: Its path within its folder.
        image: Gives its grid and geometry.
        channels: The images that the calibrator reads.
    """

    name: str
    relative: Path
    predictions: ArrayFile
    mask: ArrayFile | None
    image: ArrayFile | None
    channels: tuple[ArrayFile, ...]
    members: tuple[ArrayFile, ...]
    layout: FileLayout
    placement: Placement
    spacing: Sequence[float] | None

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in (self.predictions, self.mask, self.image, *self.channels, *self.members) if file]

    @property
    def count(self) -> int:
        """Of the cases in the file."""
        return self.layout.shape_of(self.predictions)[0]

    @property
    def largest_bytes(self) -> int:
        return max(self.predictions.nbytes, 4 * self.layout.classes * math.prod(self.placement.grid))

    def load(self, position: int, dtype: Any = None) -> LoadedCase:
        """Given a `dtype`, its predictions may be written to."""
        file, placement, layout = self.predictions, self.placement, self.layout
        scores = layout.predictions(file, dtype, self.members)
        if layout.nnunet:
            placement = placement.cropped(layout.nnunet.predicted_box(scores[0]))
        mask = layout.mask(self.mask, (len(scores), *placement.grid)) if self.mask else None
        image = image_on_grid(self.channels, layout, (len(scores), *placement.grid)) if self.channels else None
        cases = StackedCases(
            placement.scores(scores),
            mask=None if mask is None else mask[(..., *placement.target)],
            spacing=self.spacing or placement.spacing(layout, file, self.image),
            size=placement.size,
            image=None if image is None else image[(..., *placement.target)],
            name=str(file.path),
        )
        batch = BatchReader(layout.per_label, labelled=False).batch(cases, position)
        return LoadedCase(unmapped(batch), placement, mask)

    def names(self) -> list[str]:
        """Of each case in the file."""
        return [f"{self.name}[{row}]" for row in range(self.count)] if self.layout.batch else [self.name]

    def as_image(self, channels: Array, image: ArrayFile) -> Array:
        """(C, *grid) with the image's own axes, and the channels where its format has them."""
        values = np.empty((*image.shape, len(channels)), channels.dtype, order="F" if image.x_first else "C")
        for index, channel in enumerate(channels):
            view = self.layout.turned(values[..., index], image)
            view[...] = channel.reshape(view.shape)
        if len(channels) == 1:
            return values[..., 0]
        if not image.x_first:
            return np.moveaxis(values, -1, 0)
        # Viewers take the third axis for depth.
        return values[:, :, None] if len(image.shape) == 2 else values


@dataclass(frozen=True)
class NewCases:
    cases: list[NewCase]
    layout: FileLayout
    sources: list[Path]

    @property
    def alone(self) -> bool:
        """Whether files were named, and no folder."""
        return not any(source.is_dir() for source in self.sources)

    @property
    def description(self) -> str:
        first, count = self.cases[0], len(self.cases)
        text = f"{count:,} file{'s' if count > 1 else ''}: {self.layout.describe(first.predictions)}"
        text += f", the mean of {1 + len(first.members)} members" if first.members else ""
        return text + (f", to be enlarged (the first to {first.placement.grid})" if first.placement.is_resized else "")


def find_new_cases(
    fitted: TileMap,
    predictions: StrPath | Sequence[StrPath],
    mask: StrPath | None,
    like: StrPath | None,
    images: StrPath | None,
    reading: Reading,
) -> NewCases:
    """Check every header. `like` gives the size and the geometry, and `images` what a network reads."""
    hints, upsample = fitted.hints, reading.upsample
    check_number("upsample", upsample, 1, whole=True, optional=True)
    if like is not None and upsample not in (None, 1):
        raise ValueError(f"{reading.images_option} sets the size, so upsample=FACTOR does not apply.")
    given = [predictions] if isinstance(predictions, str | os.PathLike) else predictions
    found = {source: find_predictions(source) for source in (Path(one).absolute() for one in given)}
    paths = [(source, name, path) for source, cases in found.items() for name, path in cases.items()]
    checked = track(paths, "Checking headers", len(paths))
    files = [open_array(path, reading.key, usual_keys(hints)) for _, _, path in checked]
    names, masks = [name for _, name, _ in paths], _masks(found, mask)
    if reading.members and len(set(names)) < len(names):
        raise ValueError(
            "Several cases have one name, so members cannot be paired with them. Take each folder by itself."
        )
    members = open_members(dict(zip(names, files, strict=True)), reading.members, reading.key, hints, fitting=False)
    alone = not any(source.is_dir() for source in found)
    with about(files[0].path):
        layout = _layout(fitted, files, reading, alone=alone)
    if fitted.image_channels and images is None:
        raise ValueError("The calibrator was fitted with images, so it needs them too. Pass images=FOLDER.")
    if like is None and not reading.check_axes:
        raise ValueError(f"check_axes=False applies beside {reading.images_option} only.")
    axes = layout.batch + len(layout.shape_of(files[0])) - 2
    grids = [one[0] for one in _images(found, like, axes)]
    if grids and not (layout.batch and like == images and fitted.image_channels):
        layout, placements = _on_images(layout, files, grids, reading, hints)
    else:
        grids, layout = [], _with_order_of_masks(layout, files[0], masks[0], reading, hints)
        placements = [_enlarged(layout, file, reading, hints) for file in files]
    channels = _images(found, images if fitted.image_channels else None, axes)
    cases = []
    for index, (source, name, path) in enumerate(paths):
        relative = path.relative_to(source if source.is_dir() else source.parent)
        own = files[index], masks[index], grids[index] if grids else None, channels[index] if channels else ()
        cases.append(
            NewCase(
                name,
                relative,
                *own,
                members[index] if reading.members else (),
                layout,
                placements[index],
                reading.spacing,
            )
        )
        with about(path):
            _check_sizes(cases[-1], reading)
    _check_order_of_spacing(cases[0])
    return NewCases(cases, layout, list(found))


def _check_order_of_spacing(case: NewCase) -> None:
    given, own = case.spacing, case.placement.spacing(case.layout, case.predictions, case.image)
    if not (given and own and len(given) == len(own)):
        return
    if np.allclose(sorted(given), sorted(own), _SAME_SPACING) and not np.allclose(given, own, _SAME_SPACING):
        warn(
            f"The spacing goes by the axes of the predictions. By its header, {case.name} has "
            f"{listing(f'{step:g}' for step in own)} there, which is the given one in another order."
        )


def _check_sizes(case: NewCase, reading: Reading) -> None:
    shape = (case.count, *case.placement.grid)
    check_case_size(4 * case.layout.classes * math.prod(shape), in_memory=True)
    beside = segmentation_beside(case.predictions.path) if case.layout.nnunet and case.channels else None
    like = open_array(beside) if beside else case.image or case.predictions
    check_image(case.channels, case.layout, shape, like, reading.check_axes)
    try:
        case.layout.check_mask(case.mask, shape)
    except ValueError as error:
        raise ValueError(
            f"{error} For predictions that are cropped or smaller, {reading.images_option} gives the full size."
        ) from None


def _masks(found: dict[Path, dict[str, Path]], folder: StrPath | None) -> list[ArrayFile | None]:
    if folder is None:
        return [None for cases in found.values() for _ in cases]
    paths = (path for cases in found.values() for path in partners(cases, Path(folder).absolute(), "masks").values())
    return [open_array(path, None, MASK_KEYS) for path in paths]


def _images(found: dict[Path, dict[str, Path]], folder: StrPath | None, axes: int) -> list[tuple[ArrayFile, ...]]:
    return [] if folder is None else [one for cases in found.values() for one in find_images(cases, Path(folder), axes)]


def _layout(fitted: TileMap, files: Sequence[ArrayFile], reading: Reading, *, alone: bool) -> FileLayout:
    layouts = settling.possible_layouts(files[0], reading.batch, reading.class_axis, fitted.hints, alone=alone)
    layout = settling.by_calibrator(files[0], layouts, fitted.classes, fitted.hints, per_label=fitted.per_label)
    found = settling.stated_input_type(files, reading.input_type)
    # Softmax calibrators look at every voxel for this. Sigmoids have no sum to go by, so the first case must tell.
    if found is None and fitted.per_label and fitted.input_type != "scores":
        found = settling.input_type_by_values(files[0], layout)
    check_same_input_type(found, fitted.input_type)
    assumed_units = tuple(fitted.hints.get("assumed_units") or ()) or None
    return replace(layout, input_type=fitted.input_type, assumed_units=assumed_units)


def _known_order(file: ArrayFile, image: ArrayFile, given: bool | None, hints: Mapping[str, Any]) -> bool | None:
    """Whether the axes are the reverse of the image's: as given, or as they were for labels of its format."""
    as_fitted = hints.get("reverse_axes", {}) if hints.get("format") == file.format else {}
    return as_fitted.get(image.format) if given is None else given


def _with_order_of_masks(
    layout: FileLayout, file: ArrayFile, mask: ArrayFile | None, reading: Reading, hints: Mapping[str, Any]
) -> FileLayout:
    reverse_axes = reading.reverse_axes
    if reverse_axes is not None and (mask is None or layout.nnunet):
        raise ValueError(
            f"reverse_axes=True applies beside a mask or {reading.images_option} only, and not to nnU-Net's files."
        )
    if mask is None or not _known_order(file, mask, reverse_axes, hints):
        return layout
    return replace(layout, reversed_formats=frozenset([mask.format]))


def _enlarged(layout: FileLayout, file: ArrayFile, reading: Reading, hints: Mapping[str, Any]) -> Placement:
    if (factor := reading.upsample or hints.get("upsample") or 1) is True:
        raise ValueError(
            f"The calibrator was fitted on resized predictions. Pass {reading.images_option} for the size of the "
            "images there, upsample=FACTOR, or upsample=1 to keep their size."
        )
    with about(file.path):
        spatial = layout.shape_of(file)[2:]
        if factor > 1 and (layout.nnunet or not spatial):
            raise ValueError(
                "upsample=FACTOR does not apply to rows, nor to nnU-Net's files, which have their full size."
            )
    return Placement.whole(spatial, tuple(size * factor if size > 1 else 1 for size in spatial))


def _on_images(
    layout: FileLayout,
    files: Sequence[ArrayFile],
    images: Sequence[ArrayFile],
    reading: Reading,
    hints: Mapping[str, Any],
) -> tuple[FileLayout, list[Placement]]:
    """No labels can show a wrong order of the axes here, so it must be known, or be the only one that fits."""
    upsample, reverse_axes, check_axes = reading.upsample, reading.reverse_axes, reading.check_axes
    if (layout.batch and layout.shape_of(files[0])[0] > 1) or (layout.nnunet and reverse_axes is not None):
        raise ValueError(
            f"{reading.images_option} does not apply to a batch, nor reverse_axes=True to nnU-Net's files."
        )
    known = False if layout.nnunet else _known_order(files[0], images[0], reverse_axes, hints)
    is_crop = upsample == 1 or (check_axes and are_crops(files, images))

    def placed(turned: FileLayout, file: ArrayFile, image: ArrayFile) -> Placement:
        with about(file.path):
            resize = hints.get("upsample") is True or is_same_view(turned, file, image) or None
            # Unlike labels, an image has no channel for each label.
            plain = replace(turned, per_label=False)
            return place(plain, file, image, False if is_crop else resize, use_affines=check_axes)

    def read(order: frozenset[str]) -> tuple[FileLayout, Iterable[Placement]]:
        turned = replace(layout, reversed_formats=order)
        return turned, map(functools.partial(placed, turned), files, images, strict=True)

    readings = under_each_order(settling.axis_orders(files[0], images[0], known), read)
    if len(readings) > 1 and images[0].x_first:
        raise ValueError(
            f"{files[0].path} fits {images[0].path} both as (X, Y, Z), nibabel's order, and as (Z, Y, X), SimpleITK's. "
            "Pass reverse_axes=False or reverse_axes=True."
        )
    return readings[0]
