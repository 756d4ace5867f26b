"""`.nii` and `.nii.gz`, as (X, Y, Z) or (X, Y, Z, channels)."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from calibrant.backend.arrays import Array
from calibrant.core.limits import check_case_size
from calibrant.inputs.spacing.units import Spacing, parse_nifti_units
from calibrant.io.formats.array_file import MAP_BYTES, ArrayFile, fill


@dataclass(frozen=True, eq=False)
class NiftiFile(ArrayFile):
    image: Any

    format = "nifti"
    x_first = True

    @property
    def header_affine(self) -> Array:
        return self.image.affine

    @property
    def stated_units(self) -> Spacing | None:
        # nibabel's get_xyzt_units fails on the undefined codes that some writers leave.
        return parse_nifti_units(int(self.image.header["xyzt_units"]))

    @property
    def spacing(self) -> Spacing:
        return tuple((float(step) or 1.0) * self.length_units[0] for step in np.abs(self.image.header.get_zooms()))

    def as_grid(self) -> ArrayFile:
        return replace(self, shape=self.shape[:3])

    def write(self, target: Path, values: Array, affine: Array | None = None) -> None:
        image = type(self.image)(values, None, self.image.header)
        image.set_data_dtype(values.dtype)
        if affine is not None:
            affine = self._convert_to_header_unit(affine)
            image.set_qform(affine, int(image.header["qform_code"]))
            image.set_sform(affine, int(image.header["sform_code"]) or "aligned")
        # The display range of logits or of a scan would show probabilities as flat.
        image.header["cal_min"] = image.header["cal_max"] = 0
        image.to_filename(target)

    def _load(self, dtype: Any) -> Array:
        proxy = self.image.dataobj
        if (proxy.slope, proxy.inter) != (1, 0):
            self._check_memory(np.float64)
            return np.asarray(proxy, dtype or np.float32)
        if dtype is None and self.path.suffix.lower() == ".nii" and self.nbytes > MAP_BYTES:
            return np.memmap(self.path, self.dtype, "r", proxy.offset, self.shape, "F")
        self._check_memory(dtype)
        flat = np.empty(math.prod(self.shape), dtype or self.dtype.newbyteorder("="))
        with ImageOpener(str(self.path)) as file:
            file.seek(proxy.offset)
            fill(flat, file, self.dtype)
            # Reading on to the end makes gzip check its checksum.
            file.read(1)
        return flat.reshape(self.shape, order="F")


def open_nifti(path: Path) -> NiftiFile:
    try:
        image: Any = nibabel.load(path)
    except (ImageFileError, HeaderDataError) as error:
        raise EOFError("it has no NIfTI header") from error
    found = NiftiFile(path, tuple(map(int, image.shape)), image.get_data_dtype(), image)
    packed, needed = path.suffix.lower() == ".gz", image.dataobj.offset + found.nbytes
    check_case_size(found.nbytes, in_memory=packed)
    if not packed and path.stat().st_size < needed:
        raise EOFError(f"its header promises {needed:,} bytes, but there are {path.stat().st_size:,}")
    if packed:
        with path.open("rb") as raw:
            raw.seek(-4, 2)
            doubtful = int.from_bytes(raw.read(4), "little") != needed % 2**32
        # A whole gzip stream ends with its size, unless it was written in parts, which only reading can show.
        if doubtful:
            found.load()
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    return NiftiFile(path, found.shape, np.dtype(np.float32), image) if is_scaled else found
