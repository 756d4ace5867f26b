"""Open the dataset for a call's arguments, in this process or on a cluster."""

from collections.abc import Iterable
from typing import Any

from calibrant.backend.devices import choose_device
from calibrant.core.limits import memory_bytes
from calibrant.engine.cluster import ClusterDataset
from calibrant.engine.dataset import Dataset, LocalDataset
from calibrant.inputs.batches import BatchReader
from calibrant.inputs.streams import predictions_of


def open_dataset(
    items: Iterable[Any], reader: BatchReader, device: Any, memory: int | str | None = None, client: Any = None
) -> Dataset:
    """The dataset for a call's arguments. `memory=None` is for a single pass."""
    budget = None if memory is None else memory_bytes(memory)
    if client is not None:
        return ClusterDataset(client, items, reader, device, budget)
    first = items[0] if isinstance(items, list) and items else None
    return LocalDataset(items, reader, choose_device(device, predictions_of(first)), budget)
