"""Draw the voxels that matter most in one pass, by priority sampling.

Each voxel's key is a random number over its importance, and those with the smallest keys are drawn. The numbers depend
only on the voxels' places, so the sample is the same however the data is batched or shared out.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace, to_numpy
from calibrant.backend.operations import gather, where_true
from calibrant.engine.places import RANDOM_RANGE
from calibrant.engine.tiles import Tile, join, weights_of

# Even a voxel without any loss has the importance of this much.
_LEAST_LOSS = 1e-5


class Candidates(NamedTuple):
    tile: Tile
    key: Array
    importance: Array

    def below(self, bound: float) -> Candidates:
        kept = where_true(self.key <= bound)
        return Candidates(self.tile.take(kept), gather(self.key, kept), gather(self.importance, kept))


@dataclass(eq=False)
class Draw:
    """Holds at least the `size` voxels with the smallest keys. No key above `bound` can still be among those."""

    size: int
    parts: list[Candidates]
    bound: float = math.inf

    @classmethod
    def of_tile(cls, size: int, tile: Tile, losses: Array) -> Draw:
        """The tile's context holds its random numbers. It uses up the losses."""
        xp = namespace(losses)
        losses += _LEAST_LOSS
        importance = xp.sqrt(losses.clip(0, 1), out=losses)
        if tile.weight is not None:
            importance *= tile.weight
        key = abs(cast(tile.context, "float32"))
        key /= importance
        return cls(size, [Candidates(replace(tile, context=None), key, importance)])

    def __add__(self, other: Draw) -> Draw:
        if sum(part.tile.size for part in self.parts) > 2 * self.size:
            self._thin()
        self.parts += other.parts if self.bound == math.inf else [part.below(self.bound) for part in other.parts]
        return self

    def sample(self) -> Tile:
        """Weighted so that it stands for all the data."""
        self._thin()
        ((tile, _, importance),) = self.parts
        chance = (importance * (self.bound / RANDOM_RANGE)).clip(0, 1)
        return replace(tile, weight=weights_of(tile) / chance)

    def _thin(self) -> None:
        xp, all_keys = namespace(self.parts[0].key), np.concat([to_numpy(part.key) for part in self.parts])
        if len(all_keys) >= self.size:
            self.bound = float(np.partition(all_keys, self.size - 1)[self.size - 1])
        tiles, keys, importances = zip(*(part.below(self.bound) for part in self.parts), strict=True)
        self.parts = [Candidates(join(tiles), xp.concat(keys), xp.concat(importances))]
