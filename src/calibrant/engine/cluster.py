"""A dataset on a Dask cluster: workers read and keep their own cases, and only parameters and sums travel."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from calibrant.backend.devices import choose_device
from calibrant.backend.process import undo_eager_trimming
from calibrant.core.errors import import_extra
from calibrant.core.progress import track
from calibrant.engine.dataset import Dataset, DatasetInfo, LocalDataset, Tiling
from calibrant.engine.spool import read_stable_batches
from calibrant.engine.threads import add, serial
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.cases import LazyCases

_WORKER_WAIT_SECONDS = 60


@dataclass
class _Shard:
    """One worker thread's cases. It travels as its recipe, so whoever takes over reads the cases again."""

    items: Iterable[Any]
    reader: BatchReader
    device: Any
    memory: int | None
    only: Sequence[int] | None
    _data: LocalDataset | None = field(default=None, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shard, (self.items, self.reader, self.device, self.memory, self.only)

    def call(self, method: Callable[[LocalDataset], Any]) -> Any:
        with self._lock, serial(), undo_eager_trimming():
            data = self._data or LocalDataset(
                self.items, self.reader, choose_device(self.device), self.memory, self.only
            )
            if self.memory is not None:
                self._data = data
            return method(data)


class ClusterDataset(Dataset):
    def __init__(self, client: Any, items: Iterable[Any], reader: BatchReader, device: Any, memory: int | None) -> None:
        distributed = import_extra("distributed", "dask")
        if not isinstance(client, distributed.Client):
            raise ValueError(f"client must be a dask.distributed Client, but is {client!r}.")
        client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        threads = client.nthreads()
        slots = [worker for turn in range(max(threads.values())) for worker in threads if turn < threads[worker]]
        is_lazy = isinstance(items, LazyCases) and not items.batched
        source: Any = items if is_lazy else list(read_stable_batches(items, reader))
        if not len(source):
            raise ValueError("predictions is empty: there is no batch or case.")
        self._client = client
        self._shards = []
        for number, worker in enumerate(slots[: len(source)]):
            only = range(number, len(source), len(slots))
            mine: Sequence[Batch] | LazyCases = (
                source if isinstance(source, LazyCases) else source[number :: len(slots)]
            )
            share = None if memory is None else memory // threads[worker]
            # A partial hides the recipe from Dask, which would search its arguments for tasks.
            recipe = functools.partial(_Shard, mine, reader, device, share, only)
            self._shards.append(client.submit(recipe, workers=[worker], allow_other_workers=True, pure=False))

    def info(self) -> DatasetInfo:
        info: DatasetInfo = self._add(LocalDataset.info, "Reading")
        return info

    def sum(self, tiling: Tiling, function: Callable[[Any], Any]) -> Any:
        self.passes += 1
        return self._add(functools.partial(LocalDataset.sum, tiling=tiling, function=function), f"Pass {self.passes}")

    def close(self) -> None:
        self._shards = []

    def _add(self, method: Callable[[LocalDataset], Any], description: str) -> Any:
        call = functools.partial(_Shard.call, method=method)
        futures = [self._client.submit(call, shard, pure=False) for shard in self._shards]
        return functools.reduce(add, (future.result() for future in track(futures, description, len(futures))), None)
