"""A whole input, over which a function of tiles can be summed, once or many times."""

import contextlib
import functools
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from calibrant.backend.arrays import Device
from calibrant.backend.devices import device_memory, full_precision
from calibrant.backend.process import computing
from calibrant.core.errors import about
from calibrant.core.memory import get_available_memory
from calibrant.core.progress import track
from calibrant.engine.mapped import unmapped
from calibrant.engine.pieces import TILE_NUMBERS, Piece, cut
from calibrant.engine.spool import Spool, copied, may_reuse_buffers
from calibrant.engine.threads import run_all, sum_over
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.cases import LazyCases

_CACHE_BYTES = 64 * 10**6
# On files this small, threads only wait for each other.
TINY_BYTES = 100_000
_READ_AHEAD_BYTES = 256 * 10**6
_MAX_MEMORY_MAP_COPY_BYTES = 16 * 10**6
# The rest of the available memory is for the tile cache and the computation.
_MAX_SPOOL_MEMORY_FRACTION = 0.5


@dataclass(frozen=True)
class Tiling:
    """How pieces become the tiles that a pass works on.

    With `cache`, `prepare` returns a list of objects that have `nbytes`, which later passes reuse as far as
    memory allows.
    """

    prepare: Callable[[Sequence[Piece]], Any]
    numbers: int = TILE_NUMBERS
    compact: bool = False
    cache: bool = False
    key: bytes = field(default_factory=lambda: os.urandom(8))


@dataclass(frozen=True)
class DatasetInfo:
    """What the headers of a dataset say."""

    classes: int
    axes: int  # spatial ones; the fewest, if batches differ
    voxels: int
    cases: int
    spacings: tuple[tuple[float, ...], ...]
    ungrouped: int  # rows or cases
    groups: frozenset[int]
    dimensions: frozenset[int]
    image_channels: frozenset[int]  # 0 for no image
    votes: int  # the most labels that a voxel can have

    @property
    def units(self) -> int:
        return self.ungrouped + len(self.groups)

    def __add__(self, other: DatasetInfo) -> DatasetInfo:
        _check_same_classes(self.classes, other.classes)
        return DatasetInfo(
            self.classes,
            min(self.axes, other.axes),
            self.voxels + other.voxels,
            self.cases + other.cases,
            self.spacings + other.spacings,
            self.ungrouped + other.ungrouped,
            self.groups | other.groups,
            self.dimensions | other.dimensions,
            self.image_channels | other.image_channels,
            max(self.votes, other.votes),
        )


class Dataset:
    """What fits and metrics need of their data, wherever it is."""

    passes = 0

    def info(self) -> DatasetInfo:
        raise NotImplementedError

    def sum(self, tiling: Tiling, function: Callable[[Any], Any]) -> Any:
        """Apply `function` to each tile of `tiling` and add the results."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalDataset(Dataset):
    """Data in this process. With `memory=None` nothing is kept, and a stream can be summed only once."""

    def __init__(
        self,
        items: Iterable[Any],
        reader: BatchReader,
        device: Device,
        memory: int | None,
        only: Sequence[int] | None = None,
    ) -> None:
        self.device = device
        if memory and not isinstance(items, list | tuple):
            memory = min(memory, int(_MAX_SPOOL_MEMORY_FRACTION * get_available_memory()))
        self._spool = Spool(memory or 0)
        self._lock = threading.Lock()
        self._tiling_key = b""
        self._tasks: list[list[Piece]] = []
        self._cache: dict[int, Any] = {}
        self._cache_room = 0
        self._batches: Iterable[Batch] = _consistent(self._load(items, reader, memory is not None, only))
        if memory is not None or isinstance(items, list | tuple):
            try:
                self._batches = list(self._batches)
            except BaseException:
                self.close()
                raise
        if isinstance(items, list | tuple):
            # The caller holds this data, so the cache may take a small share of its size.
            self._spool.room = sum(batch.predictions.nbytes for batch in self._batches) // 8

    def info(self) -> DatasetInfo:
        batches = list(self._batches)
        return DatasetInfo(
            batches[0].classes,
            min(len(batch.shape) for batch in batches) - 1,
            sum(math.prod(batch.shape) for batch in batches),
            sum(batch.shape[0] for batch in batches),
            tuple(spacing for batch in batches for spacing in batch.get_known_spacings()),
            sum(batch.shape[0] for batch in batches if batch.groups is None),
            frozenset(code for batch in batches if batch.groups is not None for code in batch.groups.tolist()),
            frozenset(batch.dimensions for batch in batches),
            frozenset(0 if batch.image is None else batch.image.shape[1] for batch in batches),
            max(max(batch.classes, 2) if batch.has_shares else batch.raters or 1 for batch in batches),
        )

    def sum(self, tiling: Tiling, function: Callable[[Any], Any]) -> Any:
        self.passes += 1
        tasks: Iterable[list[Piece]] = cut(self._batches, self.device, tiling.numbers, compact=tiling.compact)
        if tiling.cache:
            if tiling.key != self._tiling_key:
                on_gpu = self.device is not None and self.device.type == "cuda"
                self._tiling_key, self._tasks, self._cache = tiling.key, list(tasks), {}
                self._cache_room = device_memory(self.device) if on_gpu else _CACHE_BYTES + self._spool.room // 2
            tasks = self._tasks
        if isinstance(self._batches, list):
            tasks = list(tasks)
            tasks = track(tasks, f"Pass {self.passes}", len(tasks))

        def run(numbered: tuple[int, list[Piece]]) -> Any:
            # Entered for each task, so that a user's generator runs between tasks with its own autocast and TF32.
            with full_precision(self.device):
                return naming_cases(lambda pieces: function(self._prepared(tiling, numbered[0], pieces)), numbered[1])

        return sum_over(enumerate(tasks), run, _get_max_threads(self.device))

    def close(self) -> None:
        self._batches, self._tasks, self._cache = [], [], {}
        self._spool.close()

    def _prepared(self, tiling: Tiling, number: int, pieces: list[Piece]) -> Any:
        if not tiling.cache:
            return tiling.prepare(pieces)
        if number in self._cache:
            return self._cache[number]
        tiles = tiling.prepare(pieces)
        size = sum(tile.nbytes for tile in tiles)
        with self._lock:
            if size <= self._cache_room:
                self._cache[number] = tiles
                self._cache_room -= size
        return tiles

    def _load(
        self, items: Iterable[Any], reader: BatchReader, keep: bool, only: Sequence[int] | None
    ) -> Iterable[Batch]:
        if isinstance(items, LazyCases) and not items.batched:
            reader.check_count(len(items))

            def read(index: int) -> Batch:
                batch = reader.batch(items.read(index), index)
                return self._spool.keep(batch, own=True) if keep else unmapped(batch)

            indices = range(len(items)) if only is None else only
            step = int(np.clip(_READ_AHEAD_BYTES // (items.largest_bytes + 1), 2 if keep else 1, 32))
            threads = 1 if items.largest_bytes < TINY_BYTES else step
            groups = [indices[start : start + step] for start in range(0, len(indices), step)]
            return itertools.chain.from_iterable(
                run_all(read, group, threads) for group in track(groups, "Reading", len(groups))
            )
        if isinstance(items, list | tuple):
            return items if items and isinstance(items[0], Batch) else reader.batches(items)
        batches = reader.batches(items)
        if may_reuse_buffers(items):
            return map(self._spool.keep if keep else self._copy_for_one_pass, batches)
        return map(functools.partial(self._spool.keep, own=True), batches) if keep else batches

    def _copy_for_one_pass(self, batch: Batch) -> Batch:
        """Copy `batch` in memory, or to the spool's file if it has a memory map that may not fit in memory."""
        memory_maps = [array for array in batch.arrays.values() if isinstance(array, np.memmap)]
        if any(array.nbytes > _MAX_MEMORY_MAP_COPY_BYTES for array in memory_maps):
            return self._spool.keep(batch)
        return copied(batch)


@contextlib.contextmanager
def on_device(device: Device) -> Iterator[int]:
    """Set up for tile functions, and give the most threads to use: torch brings its own."""
    with computing(), full_precision(device):
        yield _get_max_threads(device)


def _get_max_threads(device: Device) -> int:
    return sys.maxsize if device is None else 1


def naming_cases(function: Callable[[list[Piece]], Any], pieces: list[Piece]) -> Any:
    """Run `function`, and if it rejects the data, say which case is at fault."""
    try:
        return function(pieces)
    except ValueError:
        for piece in pieces:
            if piece.batch.name is not None:
                with about(piece.batch.name):
                    function([piece])
        raise


def _check_same_classes(first: int, other: int) -> None:
    if first != other:
        raise ValueError(f"predictions has {other} classes or labels, but earlier ones have {first}.")


def _consistent(batches: Iterable[Batch]) -> Iterator[Batch]:
    batches = iter(batches)
    head = list(itertools.islice(batches, 1))
    if not head:
        raise ValueError("predictions is empty: there is no batch or case. Was a generator already used up?")
    classes = head[0].classes
    yield head.pop()
    for batch in batches:
        with about(batch.name):
            _check_same_classes(classes, batch.classes)
        yield batch
