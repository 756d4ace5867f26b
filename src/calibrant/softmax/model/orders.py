"""The order in which a method sees a voxel's classes."""

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, is_in_graph, is_tensor
from calibrant.backend.operations import class_ranks, flat_index, gather, pick
from calibrant.backend.shortcuts import row_numbers


class ClassOrder:
    """Moves a tile's rows into an order and back. This one leaves them as they are."""

    def arrange(self, tile: Array) -> Array:
        return tile

    def restore(self, tile: Array) -> Array:
        return tile

    def rows_of(self, classes: Array) -> Array:
        """The row of each voxel's class."""
        return classes


class _SameForAll(ClassOrder):
    def __init__(self, order: Array, like: Array) -> None:
        self._order, self._ranks = beside(order, like), beside(np.argsort(order), like)

    def arrange(self, tile: Array) -> Array:
        return tile[self._order]

    def restore(self, tile: Array) -> Array:
        return tile[self._ranks]

    def rows_of(self, classes: Array) -> Array:
        return gather(self._ranks, cast(classes, "int64"))


class _ForEachVoxel(ClassOrder):
    """`ranks` has the row that each class of each voxel goes to."""

    def __init__(self, ranks: Array) -> None:
        self._ranks = ranks
        self._index = None if is_tensor(ranks) else flat_index(ranks)

    def arrange(self, tile: Array) -> Array:
        if is_tensor(tile):
            # In a fit, a single column may serve all voxels.
            tile = tile if is_in_graph(tile) else tile.expand_as(self._ranks)
            return tile.scatter(0, self._ranks, tile)
        arranged = np.empty(self._ranks.shape, tile.dtype)
        arranged.reshape(-1)[self._index] = tile
        return arranged

    def restore(self, tile: Array) -> Array:
        return tile.gather(0, self._ranks) if is_tensor(tile) else pick(tile, self._index)

    def rows_of(self, classes: Array) -> Array:
        return pick(self._ranks, flat_index(classes))


# Each of these takes a tile's values and its top class: one for all its voxels, or an array with each one's.


def as_given(values: Array, top: int | Array) -> ClassOrder:
    return ClassOrder()


def top_first(values: Array, top: int | Array) -> ClassOrder:
    """The top class, then the others in their own order."""
    if isinstance(top, int):
        return _SameForAll(np.r_[top, :top, top + 1 : len(values)], values)
    rows = row_numbers(values)
    return _ForEachVoxel((rows + cast(rows < top, "int64")) * cast(rows != top, "int64"))


def descending(values: Array, top: int | Array) -> ClassOrder:
    """From the most to the least likely class."""
    return _ForEachVoxel(class_ranks(values))
