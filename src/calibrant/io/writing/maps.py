"""Write a case's maps for a viewer, in the format and geometry of its image, or else of its predictions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.fitted.maps import TileMap
from calibrant.io.cases.nnunet import segmentation_beside
from calibrant.io.cases.unlabelled import LoadedCase, NewCase
from calibrant.io.formats.array_file import ArrayFile
from calibrant.io.formats.numpy_files import NumpyFile
from calibrant.io.formats.opening import open_array
from calibrant.io.formats.suffixes import split_name
from calibrant.io.writing.record import Record, remove_if_recorded
from calibrant.io.writing.voxel_maps import Maps
from calibrant.review.sums import Summer
from calibrant.review.table import Table

_LONGEST_NAME = 40


class WrittenMaps(NamedTuple):
    """One file's sums; and for each of its cases, its classes and its doubt with the axes that they were written in."""

    table: Table
    classes: Array
    doubt: Array


@dataclass(frozen=True, eq=False)
class MapWriter:
    """Each case gets a folder within `folder`.

    Attributes:
        structures: The classes but for the background.
        mask_bins: For those of them that have a sensitive mask, its lowest bin.
    """

    fitted: TileMap
    device: Any
    structures: Sequence[int]
    mask_bins: dict[int, float]
    folder: Path
    record: Record

    def files_of(self, case: NewCase) -> list[Path]:
        stems = [*self._segmentation_stems(case), "uncertainty", *map(self._mask_stem, self.mask_bins)]
        suffix = _suffix(template_of(case) or case.predictions)
        return [self.folder / case.name / (stem + suffix) for stem in stems]

    def write(self, case: NewCase) -> WrittenMaps:
        loaded, template = case.load(0), template_of(case)
        maps = Maps(self.fitted, loaded.batch, self.mask_bins)
        table = Summer([self.fitted], watch=maps.fill).of_batches([loaded.batch], self.device)
        for target, values in zip(self.files_of(case), self._iterate_maps(case, loaded, maps), strict=True):
            with self.record.writing(target, case.paths) as partial:
                _write(case, template, partial, _arranged(case, template, values))
        # A mask of an earlier run would pass for one of this run.
        for row in set(range(self.fitted.classes)) - set(self.mask_bins):
            remove_if_recorded(self.folder / case.name / (self._mask_stem(row) + _suffix(template or case.predictions)))
        shown = (_arranged(case, template, loaded.on_grid(values)) for values in (self._classes(maps), maps.doubt))
        keys = [replace(key, name=name) for key, name in zip(table.keys, case.names(), strict=True)]
        return WrittenMaps(replace(table, keys=keys), *shown)

    def _segmentation_stems(self, case: NewCase) -> list[str]:
        if self.fitted.per_label and self.fitted.classes > 1 and not case.layout.regions:
            return [f"segmentation_{self._name(row)}" for row in self.structures]
        return ["segmentation"]

    def _mask_stem(self, row: int) -> str:
        return f"sensitive_{self._name(row)}"

    def _name(self, row: int) -> str:
        """The number keeps apart names that differ only in what a file's name cannot hold."""
        if self.fitted.names is None:
            return str(row)
        return f"{row}_" + re.sub(r"[^\w-]+", "_", self.fitted.names[row])[:_LONGEST_NAME]

    def _iterate_maps(self, case: NewCase, loaded: LoadedCase, maps: Maps) -> Iterator[Array]:
        """Yield each map on the full grid, in the order of `files_of`."""
        yield from map(loaded.on_grid, self._iterate_segmentations(case, maps))
        yield loaded.on_grid(maps.doubt)
        for class_index, sensitive_mask in maps.masks.items():
            values = loaded.on_grid(sensitive_mask)
            if self.mask_bins[class_index] == 0:
                # A threshold of 0 also selects the voxels outside the crop.
                values[:, 0] = True if loaded.mask is None else loaded.mask != 0
            yield values

    def _iterate_segmentations(self, case: NewCase, maps: Maps) -> Iterator[Array]:
        if case.layout.nnunet and case.layout.regions:
            yield case.layout.nnunet.segmentation(maps.segmentation[0]).reshape(maps.doubt.shape)
        elif self.fitted.per_label:
            yield from (maps.segmentation[:, row, None] for row in self.structures)
        else:
            yield maps.segmentation > 0 if case.layout.channels == 1 else maps.segmentation

    def _classes(self, maps: Maps) -> Array:
        """For pictures: each voxel's structure plus one, or zero. Of overlapping labels, the last one shows."""
        classes = np.zeros(maps.doubt.shape, np.min_scalar_type(self.fitted.classes))
        if not self.fitted.per_label:
            numbers = np.zeros(self.fitted.classes, classes.dtype)
            numbers[self.structures] = np.add(self.structures, 1)
            return numbers[maps.segmentation]
        for row in self.structures:
            classes[maps.segmentation[:, row, None]] = row + 1
        return classes


def template_of(case: NewCase) -> ArrayFile | None:
    """The image whose axes the maps take, if there is any."""
    beside = segmentation_beside(case.predictions.path) if case.layout.nnunet and not case.image else None
    return open_array(beside) if beside else case.image


def _suffix(file: ArrayFile) -> str:
    return {"numpy": ".npy", "png": ".png"}.get(file.format, split_name(file.path)[1])


def _arranged(case: NewCase, image: ArrayFile | None, values: Array) -> Array:
    """(B, 1, *grid) as (B, *axes of the file)."""
    on_grid = values[:, 0]
    return on_grid if image is None else case.as_image(on_grid, image)[None]


def _write(case: NewCase, image: ArrayFile | None, target: Path, values: Array) -> None:
    file, affine = image or case.predictions, None
    if image is None and case.placement.is_resized and file.affine is not None:
        affine = case.placement.resized_affine(file.affine)
    values = values if case.layout.batch and image is None else values[0]
    if values.dtype == bool:
        # A picture shows a 1 as black, but a probability of 1 as white.
        values = values.astype(np.float32) if file.format == "png" else values.view(np.uint8)
    dtype = np.dtype(np.uint8) if file.format == "png" and values.dtype.kind == "f" else values.dtype
    file = replace(file, member=None) if isinstance(file, NumpyFile) else replace(file, dtype=dtype)
    file.write(target, values, affine)
