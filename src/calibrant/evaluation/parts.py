"""What a pass over the data needs: the settings of a call, and parts of its input with the maps that apply to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from calibrant.backend.arrays import Array
from calibrant.engine.dataset import Dataset
from calibrant.engine.opening import open_dataset
from calibrant.fitted.maps import TileMap
from calibrant.inputs.batches import BatchReader
from calibrant.review.sums import Summer

# The stage of the predictions as they are. Each calibrator is a further stage, under its name.
RAW = "raw"


@dataclass(frozen=True, eq=False)
class Part:
    """All of the input or, in cross-fitting, one fold."""

    items: Any
    groups: Array | None
    maps: Mapping[str, TileMap]
    positions: Array = None  # of its rows or cases in the whole


@dataclass(frozen=True)
class Settings:
    input_type: str
    ignore_index: int
    background: int | None
    n_bins: int
    names: tuple[str, ...] | None
    device: Any
    memory: int
    client: Any
    cross_fit: bool
    summer: Summer | None = None

    def open_classes(self, part: Part) -> Dataset:
        """For one pass, so nothing is kept."""
        return open_dataset(part.items, BatchReader(groups=part.groups), self.device, None, self.client)

    def open_labels(self, part: Part) -> Dataset:
        reader = BatchReader(per_label=True, groups=part.groups)
        return open_dataset(part.items, reader, self.device, self.memory, self.client)

    def check_names(self, count: int) -> None:
        if self.names and len(self.names) != count:
            raise ValueError(f"There are {len(self.names)} names, but predictions has {count} classes or labels.")
