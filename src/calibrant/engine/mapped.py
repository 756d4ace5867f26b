"""Arrays in files, which take no memory between passes."""

import math
import mmap
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.inputs.batches import Batch


@dataclass(frozen=True)
class OnDisk:
    """An array in a file, mapped anew for each block so that its pages do not pile up in this process."""

    file: str | IO[bytes]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def __getitem__(self, index: Any) -> Array:
        if isinstance(self.file, str):
            with open(self.file, "rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            pages = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, pages, self.offset, self.strides)[index]


def place_on_disk(array: Array) -> OnDisk | None:
    """Where a view of a read-only memory map lies in its file. NumPy keeps only the offset of the whole map."""
    if not (isinstance(array, np.memmap) and array.filename and array.mode == "r"):
        return None
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return OnDisk(str(array.filename), offset, array.shape, array.strides, array.dtype)


def unmapped(batch: Batch) -> Batch:
    """The batch with its memory maps replaced by their places on disk."""
    arrays: dict[str, Any] = {name: place_on_disk(array) or array for name, array in batch.arrays.items()}
    return replace(batch, **arrays)
