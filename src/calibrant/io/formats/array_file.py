"""What every array format offers: its header first, its numbers on demand, and writing in kind."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from calibrant.backend.arrays import Array, cast
from calibrant.core.errors import about
from calibrant.core.limits import check_case_size
from calibrant.inputs.spacing.units import Spacing

Shape = tuple[int, ...]
# Smaller files are quicker to read than to map.
MAP_BYTES = 1 << 22
WHITE = 255
_CHUNK = 1 << 20
# In millimetres. Affines are stored in float32.
_SAME_AFFINE = 0.01
# The same tolerance as a fraction of a voxel, for voxels that are far smaller than a millimetre.
_SAME_AFFINE_VOXELS = 0.05
_MILLIMETRE_UNITS = (1.0, 1.0, 1.0)


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    with about(path):
        try:
            yield
        except FileNotFoundError, PermissionError:
            raise
        except (OSError, EOFError, SyntaxError, struct.error, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"the file is truncated or damaged, or not what its name says ({error}).") from error


@dataclass(frozen=True, eq=False)
class ArrayFile:
    path: Path
    shape: Shape
    dtype: Any
    # Millimetres per header unit on three axes, for a header that states no unit.
    assumed_units: Spacing | None = field(default=None, kw_only=True)

    format: ClassVar[str]
    # Whether the first axis is x, as in NIfTI. Pictures have it last, and NumPy files do not say.
    x_first: ClassVar[bool] = False

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    @property
    def class_axis(self) -> int | None:
        """Where the classes usually are; None if there can be only one channel."""
        return -1 if self.x_first else 0

    @property
    def key(self) -> str | None:
        """The array's name within the file."""
        return None

    @property
    def header_affine(self) -> Array | None:
        """`affine` in the header's unit."""
        return None

    @property
    def stated_units(self) -> Spacing | None:
        """Millimetres per header unit on three axes, or None if the header states no unit."""
        return None

    @property
    def length_units(self) -> Spacing:
        """Millimetres per header unit on three axes: as stated, or else as assumed."""
        return self.stated_units or self.assumed_units or _MILLIMETRE_UNITS

    @property
    def affine(self) -> Array | None:
        """From the first three indices to millimetres, to the right, the front and the top."""
        return None if self.header_affine is None else np.diag([*self.length_units, 1]) @ self.header_affine

    @property
    def has_geometry(self) -> bool:
        """Whether the affine is informative. Writers that know no geometry leave the identity."""
        affine = self.header_affine
        return affine is not None and bool(np.isfinite(affine).all()) and not np.allclose(abs(affine), np.eye(4))

    @property
    def spacing(self) -> Spacing | None:
        """The voxel size in millimetres along the first axes."""
        return None

    @property
    def white(self) -> int | None:
        """The value that means a probability of 1, if this is a grey picture."""
        return None

    def as_grid(self) -> ArrayFile:
        """This image's header without its channels or time points. It serves for geometry, and is not to be loaded."""
        return self

    def load(self, dtype: Any = None) -> Array:
        """The numbers, perhaps as a read-only memory map. Given a `dtype`, a new array of it."""
        with reading(self.path):
            return self._load(dtype)

    def load_labels(self, classes: int) -> Array:
        """The numbers as the labels of that many classes. Only a palette makes that a question."""
        return self.load()

    def load_channels(self, grid: Shape) -> Array:
        """The numbers of a scan or a photograph, as (channels, *grid)."""
        values = self.load()
        if not self.x_first and values.shape[1:] == grid:
            return values
        return np.moveaxis(values.reshape(*grid, -1), -1, 0)

    def write(self, target: Path, values: Array, affine: Array | None = None) -> None:
        """Write other values in this format, with this file's geometry or with another `affine` in millimetres."""
        raise NotImplementedError

    def _convert_to_header_unit(self, affine: Array) -> Array:
        return affine / np.reshape([*self.length_units, 1], (4, 1))

    def _load(self, dtype: Any) -> Array:
        raise NotImplementedError

    def _check_memory(self, dtype: Any) -> None:
        check_case_size(math.prod(self.shape) * np.dtype(dtype or self.dtype).itemsize, in_memory=True)


def infer_units(file: ArrayFile, other: ArrayFile) -> tuple[ArrayFile, ArrayFile]:
    """Return two files of one case. One that states no unit takes the other's, if its voxel size then matches better.

    nibabel, MONAI and nnU-Net copy an image's affine to their outputs, but not its unit.
    """
    return _infer_units_from(file, other), _infer_units_from(other, file)


def _infer_units_from(file: ArrayFile, reference: ArrayFile) -> ArrayFile:
    if file.stated_units or file.length_units == reference.length_units:
        return file
    if not (file.spacing and reference.spacing and (reference.stated_units or reference.assumed_units)):
        return file
    converted = replace(file, assumed_units=reference.length_units)
    return min(file, converted, key=lambda option: abs(np.log(_get_voxel_size(option) / _get_voxel_size(reference))))


def _get_voxel_size(file: ArrayFile) -> float:
    return (file.spacing or _MILLIMETRE_UNITS)[0]


def has_other_affine(file: ArrayFile, other: ArrayFile) -> bool:
    if not (file.has_geometry and other.has_geometry):
        return False
    affines: list[Array] = [array_file.affine for array_file in infer_units(file, other)]
    tolerance = min(_SAME_AFFINE, _SAME_AFFINE_VOXELS * np.linalg.norm(affines[0][:3, 0]))
    return not np.allclose(affines[0], affines[1], atol=tolerance)


def fill(flat: Array, file: Any, stored: Any) -> None:
    """Convert a stream as it is read, so that it is never in memory twice."""
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK]
        if len(data := file.read(len(part) * stored.itemsize)) < len(part) * stored.itemsize:
            raise EOFError("it ends early")
        values = np.frombuffer(data, stored)
        part[:] = cast(values, "float32") if flat.dtype == np.float32 else values
