"""`.nrrd`, `.mha` and `.gipl`, through SimpleITK. Axes are put in NIfTI's order: (X, Y, Z, channels)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import import_extra
from calibrant.core.limits import check_case_size
from calibrant.inputs.spacing.units import Spacing, parse_length_units
from calibrant.io.formats.array_file import ArrayFile
from calibrant.io.formats.nrrd_units import add_space_units, is_nrrd, read_unit_names

# ITK's first two axes point left and back, and NIfTI's right and front.
_TO_NIFTI = np.diag([-1.0, -1.0, 1.0, 1.0])
# ITK's name for the DistanceUnits field of a .mha header.
_METAIMAGE_UNIT_KEY = "ITK_VoxelUnits"


@dataclass(frozen=True, eq=False)
class ItkFile(ArrayFile):
    dimensions: int  # any further axis holds each voxel's channels
    matrix: Array
    unit_names: tuple[str, ...]  # of each spatial axis, as the header spells them

    format = "itk"
    x_first = True

    @property
    def header_affine(self) -> Array:
        return self.matrix

    @property
    def stated_units(self) -> Spacing | None:
        return parse_length_units(self.unit_names)

    @property
    def spacing(self) -> Spacing:
        affine: Array = self.affine
        return tuple(np.linalg.norm(affine[:3, : min(self.dimensions, 3)], axis=0).tolist())

    def as_grid(self) -> ArrayFile:
        return replace(self, shape=self.shape[: min(self.dimensions, 3)])

    def write(self, target: Path, values: Array, affine: Array | None = None) -> None:
        count = min(self.dimensions, 3)
        matrix = _TO_NIFTI @ (self.matrix if affine is None else self._convert_to_header_unit(affine))
        if values.ndim > count:
            values = values.reshape(*values.shape[:count], -1)
        spacing = np.linalg.norm(matrix[:count, :count], axis=0)
        with _itk() as itk:
            image = itk.GetImageFromArray(_reversed_in_space(values, count), isVector=values.ndim > count)
            image.SetSpacing(spacing.tolist())
            image.SetOrigin(matrix[:count, 3].tolist())
            image.SetDirection((matrix[:count, :count] / spacing).ravel().tolist())
            if self.unit_names and not is_nrrd(target):
                image.SetMetaData(_METAIMAGE_UNIT_KEY, self.unit_names[0])
            itk.WriteImage(image, str(target), useCompression=True, compressionLevel=1)
        if self.unit_names and is_nrrd(target):
            add_space_units(target, self.unit_names)

    def _load(self, dtype: Any) -> Array:
        self._check_memory(dtype)
        with _itk() as itk:
            values = itk.GetArrayFromImage(itk.ReadImage(str(self.path)))
        return _reversed_in_space(values, self.dimensions).astype(dtype or self.dtype, copy=False)


def open_itk(path: Path) -> ItkFile:
    with _itk() as itk:
        header = itk.ImageFileReader()
        header.SetFileName(str(path))
        header.ReadImageInformation()
        dtype = itk.GetArrayViewFromImage(itk.Image([1, 1], header.GetPixelID())).dtype
    dimensions, channels = header.GetDimension(), header.GetNumberOfComponents()
    count, matrix = min(dimensions, 3), np.eye(4)
    directions = np.reshape(header.GetDirection(), (dimensions, dimensions))
    matrix[:count, :count] = directions[:count, :count] * header.GetSpacing()[:count]
    matrix[:count, 3] = header.GetOrigin()[:count]
    shape = header.GetSize() if channels == 1 else (*header.GetSize(), channels)
    itk_file = ItkFile(path, shape, dtype, dimensions, _TO_NIFTI @ matrix, _read_unit_names(path, header, count))
    check_case_size(itk_file.nbytes, in_memory=True)
    return itk_file


def _read_unit_names(path: Path, header: Any, axis_count: int) -> tuple[str, ...]:
    """Return the length unit of each of `axis_count` axes, or nothing unless the header states one for each."""
    if is_nrrd(path):
        names = read_unit_names(path)
    else:
        names = (
            [header.GetMetaData(_METAIMAGE_UNIT_KEY)] * axis_count if header.HasMetaDataKey(_METAIMAGE_UNIT_KEY) else []
        )
    # An axis of channels or of time has another unit, or none.
    length_names = tuple(name for name in names if parse_length_units([name]))
    return length_names if len(length_names) == axis_count else ()


@contextmanager
def _itk() -> Iterator[Any]:
    try:
        yield import_extra("SimpleITK", "images")
    except RuntimeError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error


def _reversed_in_space(values: Array, dimensions: int) -> Array:
    return values.transpose(*reversed(range(dimensions)), *range(dimensions, values.ndim))
