"""`.npy` and `.npz`."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing
from calibrant.core.limits import check_case_size
from calibrant.io.formats.array_file import MAP_BYTES, ArrayFile, fill


@dataclass(frozen=True, eq=False)
class NumpyFile(ArrayFile):
    fortran: bool = False
    member: str | None = None
    offset: int | None = None  # where the numbers start in the file, unless they are compressed

    format = "numpy"

    @property
    def key(self) -> str | None:
        return self.member

    def write(self, target: Path, values: Array, affine: Array | None = None) -> None:
        if self.member is None:
            with target.open("wb") as file:
                np.lib.format.write_array(file, values)
            return
        # Level 1 is several times quicker than NumPy's own level, and hardly larger on probabilities.
        method = zipfile.ZIP_DEFLATED if self.offset is None else zipfile.ZIP_STORED
        with (
            zipfile.ZipFile(target, "w", method, compresslevel=1) as archive,
            archive.open("probabilities.npy", "w", force_zip64=True) as member,
        ):
            np.lib.format.write_array(member, values)

    def _load(self, dtype: Any) -> Array:
        order: Any = "F" if self.fortran else "C"
        if dtype is None and self.offset is not None and self.nbytes > MAP_BYTES:
            return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)
        self._check_memory(dtype)
        flat = np.empty(math.prod(self.shape), dtype or self.dtype)
        with _opened(self.path, self.member) as file:
            _header(file)
            fill(flat, file, self.dtype)
        return flat.reshape(self.shape, order=order)


def open_numpy(path: Path, key: str | None, usual_keys: Sequence[str], option: str) -> NumpyFile:
    """From an `.npz`, take `key`, or else the first of `usual_keys` or the only array."""
    size = path.stat().st_size
    start: int | None = 0
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
        wanted = [key] if key else list(members) if len(members) == 1 else usual_keys
        key = next((one for one in wanted if one in members), None)
        if key is None:
            raise ValueError(
                f"it has the arrays {listing(members) or 'none'}, and not {listing(wanted, 3)}. "
                f"Choose one with {option}=NAME."
            )
        size, start = members[key].file_size, _start_of(path, members[key])
    with _opened(path, key) as file:
        shape, fortran, dtype = _header(file)
        found = NumpyFile(path, shape, dtype, fortran, key, None if start is None else start + file.tell())
        check_case_size(found.nbytes, in_memory=start is None)
        if size < file.tell() + found.nbytes and not dtype.hasobject:
            raise EOFError(f"its header promises {found.nbytes:,} bytes, but there are {size - file.tell():,}")
    return found


def _start_of(path: Path, member: zipfile.ZipInfo) -> int | None:
    """Where an uncompressed member begins, so that it can be mapped."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as raw:
        # A member's local header is 30 bytes, which end with the lengths of the two fields that follow.
        return int(raw.seek(member.header_offset + 26) + 4 + sum(struct.unpack("<HH", raw.read(4))))


@contextmanager
def _opened(path: Path, key: str | None) -> Iterator[IO[bytes]]:
    if key is None:
        with path.open("rb") as file:
            yield file
    else:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as member:
            yield member


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, Any]:
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        return np.lib.format.read_array_header_1_0(file) if old else np.lib.format.read_array_header_2_0(file)
    except ValueError as error:
        raise EOFError("it has no NumPy header") from error
