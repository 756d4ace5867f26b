"""Keep a stream's batches for further passes: in memory up to a budget, and on disk beyond it."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from calibrant.backend.arrays import Array, is_tensor, to_numpy
from calibrant.backend.devices import device_memory
from calibrant.engine.mapped import OnDisk, place_on_disk
from calibrant.engine.pieces import TILE_NUMBERS, blocks
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.cases import LazyCases


def copied(batch: Batch) -> Batch:
    """Return a copy of `batch`. Read-only arrays are copied too: their source can still overwrite the buffer."""

    def copy_array(array: Array) -> Array:
        return array.clone() if is_tensor(array) else np.array(array, order="C")

    return replace(batch, **{name: copy_array(array) for name, array in batch.arrays.items()})


def may_reuse_buffers(items: Iterable[Any]) -> bool:
    """Whether `items` is a user's iterable, which may overwrite one item's arrays to produce the next."""
    return not isinstance(items, list | tuple | LazyCases)


def read_stable_batches(items: Iterable[Any], reader: BatchReader) -> Iterator[Batch]:
    """Return batches that stay valid while later items are read."""
    batches = reader.batches(items)
    return map(copied, batches) if may_reuse_buffers(items) else batches


class Spool:
    """What is over the budget goes to a temporary file without a name, which is gone even after a kill."""

    def __init__(self, budget: int) -> None:
        self.room = budget
        self._device_room: int | None = None
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def keep(self, batch: Batch, *, own: bool = False) -> Batch:
        """The same batch, safe to hold. `own` says that nobody writes to its arrays or their files."""
        return replace(batch, **{name: self._keep(array, own) for name, array in batch.arrays.items()})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _keep(self, array: Array, own: bool) -> Array:
        if 0 in array.shape:
            return array
        if own and (on_disk := place_on_disk(array)):
            return on_disk
        if is_tensor(array) and array.is_cuda and self._fits_on_device(array):
            return array.clone()
        array = to_numpy(array)
        if array.dtype.kind in "iu" and array.itemsize > 1 and array.min() >= -128 and array.max() < 128:
            array, own = array.astype(np.int8), True
        with self._lock:
            if array.nbytes > self.room:
                return self._write(array)
            self.room -= array.nbytes
        return array if own else np.array(array, order="C")

    def _fits_on_device(self, tensor: Array) -> bool:
        """One budget is set and counted down. A share of what is free each time would fill the card."""
        with self._lock:
            if self._device_room is None:
                self._device_room = device_memory(tensor.device)
            if tensor.nbytes > self._device_room:
                return False
            self._device_room -= tensor.nbytes
            return True

    def _write(self, array: Array) -> OnDisk:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="calibrant-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(-(-self._file.tell() // 64) * 64)
        try:
            for index in blocks(array.shape, 4 * TILE_NUMBERS):
                self._file.write(np.ascontiguousarray(array[index]).data)
            self._file.flush()
        except OSError as error:
            advice = "while spooling data; point TMPDIR at a larger disk, or raise the memory budget"
            raise OSError(error.errno, f"{error.strerror} {advice}", tempfile.gettempdir()) from error
        strides = np.cumprod((array.itemsize, *array.shape[:0:-1]))[::-1]
        return OnDisk(self._file, offset, array.shape, tuple(map(int, strides)), array.dtype)
