"""Where a voxel lies in the whole input, whatever its batching, its memory order and its pieces."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, move
from calibrant.engine.pieces import Piece
from calibrant.inputs.batches import Batch

# A place is the number of the case times this, plus the voxel's position in it.
_VOXELS_IN_A_CASE = 1 << 38
RANDOM_RANGE = 2.0**31
# Multiples of the roots of primes, modulo 1, spread evenly together. The first is for the batch axis.
_TURNS = [int(math.sqrt(prime) % 1 * 2**32) for prime in (2, 3, 5, 7, 11, 13, 17, 19)]


def places_of(piece: Piece) -> Array:
    """The place of each of the piece's voxels."""
    return _sum_over_axes(piece, _strides(piece.batch), np.int64)


def random_numbers(piece: Piece) -> Array:
    """For each of the piece's voxels, an int32 whose size is as good as drawn evenly, and depends only on its place."""
    turns = [_TURNS[axis % len(_TURNS)] for axis in range(1, len(piece.shape))]
    return _sum_over_axes(piece, [_TURNS[0], *(turns[::-1] if piece.batch.turned else turns)], np.int32, start=1)


def find_places(piece: Piece, places: Array) -> tuple[Array, Array]:
    """Which of some sorted places lie in the piece, and their (axes, count) coordinates within it."""
    strides = np.array(_strides(piece.batch))
    first = np.array([part.start for part in piece.index])
    first[0] += piece.batch.first
    start, stop = places.searchsorted([first @ strides, (first + piece.shape - 1) @ strides + 1])
    rest, coordinates = places[start:stop], np.empty((len(strides), stop - start), np.int64)
    for axis in np.argsort(-strides, kind="stable"):
        # Axes of length one have the stride of their neighbour.
        is_flat = axis > 0 and piece.batch.shape[axis] == 1
        coordinates[axis], rest = (0, rest) if is_flat else np.divmod(rest, strides[axis])
    coordinates -= first[:, None]
    inside = np.flatnonzero(((coordinates >= 0) & (coordinates < np.array(piece.shape)[:, None])).all(axis=0))
    return start + inside, coordinates[:, inside]


def _strides(batch: Batch) -> list[int]:
    """For the axes of the arrays. Positions count in C order over the axes as they were given."""
    spatial = batch.shape[1:]
    slower_or_faster = (spatial[:axis] if batch.turned else spatial[axis + 1 :] for axis in range(len(spatial)))
    return [_VOXELS_IN_A_CASE, *map(math.prod, slower_or_faster)]


def _sum_over_axes(piece: Piece, factors: Sequence[int], dtype: Any, start: int = 0) -> Array:
    """Each voxel's coordinates times the factors, wrapping around in `dtype`."""
    total = None
    for axis, (part, factor) in enumerate(zip(piece.index, factors, strict=True)):
        coordinates = np.arange(part.start, part.stop) + (0 if axis else piece.batch.first + start)
        terms = move((coordinates * factor).astype(dtype), piece.device)
        total = terms if total is None else total[..., None] + terms
    assert total is not None
    return total.reshape(-1)
