"""Shortcuts that a fitted map takes on NumPy arrays, and must not take on tensors.

The same code runs inside `to_torch()`. A graph cannot branch on values, since it would keep the example's branch, and
autograd needs the values that a step in place would overwrite. On a GPU, each look at a value would also be a wait.
"""

import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from calibrant.backend.arrays import Array, is_tensor, namespace


def lower_bound(values: Array) -> float:
    """For skipping work that no value needs: the smallest value, or minus infinity for a tensor."""
    return -math.inf if is_tensor(values) else float(values.min(initial=math.inf))


def upper_bound(values: Array) -> float:
    return math.inf if is_tensor(values) else float(values.max(initial=-math.inf))


def spare(array: Array) -> Array | None:
    """For `out=`: an array whose memory may be reused. A tensor's may not."""
    return None if is_tensor(array) else array


def unshared(array: Array) -> Array:
    """For an array that is to be kept beside a step that uses it up. No step uses up a tensor."""
    return array if is_tensor(array) else array.copy()


def filled_like(array: Array, value: float) -> Array:
    """A traced `full_like` would tie the graph to the example's device."""
    return (array > math.inf).to(array.dtype) + value if is_tensor(array) else np.full_like(array, value)


def row_numbers(tile: Array) -> Array:
    """0, 1, ... as a column."""
    return filled_like(tile[:, :1], 1).long().cumsum(0) - 1 if is_tensor(tile) else np.arange(len(tile))[:, None]


def log_of(probs: Array) -> Array:
    """Minus infinity at zero, where a tensor's gradient is zero and not NaN."""
    if not is_tensor(probs):
        return np.log(probs)
    return probs.masked_fill(probs == 0, 1).log().masked_fill(probs == 0, -math.inf)


def positive_part(values: Array) -> Array:
    """It uses up `values`."""
    return values.relu() if is_tensor(values) else np.multiply(values, values > 0, out=values)


def replace_where(flags: Array, function: Callable[..., Array], values: Array, *others: Array) -> Array:
    """`function(values, *others)` where `flags` is true, and `values` elsewhere. It uses up `values`."""
    if is_tensor(values):
        return namespace(values).where(flags, function(values, *others), values)
    index = flags.nonzero()
    values[index] = function(values[index], *(np.broadcast_to(other, values.shape)[index] for other in others))
    return values


def replace_rows(array: Array, rows: Array, values: Array) -> Array:
    """It uses up `array`."""
    if is_tensor(array):
        return array.index_copy(0, rows, values)
    array[rows] = values
    return array


def zero_at_rows(tile: Array, rows: Array) -> Array:
    """With entry `rows[i]` of each column i set to zero. It uses up the tile, which must be contiguous."""
    if is_tensor(tile):
        return tile.masked_fill(row_numbers(tile) == rows, 0)
    tile.reshape(-1)[rows.astype(np.intp) * tile.shape[1] + np.arange(tile.shape[1])] = 0
    return tile


def add_neighbours(values: Array, distances: Sequence[int]) -> Array:
    """Add to each voxel of (channels, B, *spatial) its two neighbours on each axis in turn. It uses up `values`."""
    out = None if is_tensor(values) else np.empty_like(values)
    for axis, distance in enumerate(distances, 2):
        before = (slice(None),) * axis
        if out is None and distance:
            padding = (0, 0) * (values.ndim - 1 - axis) + (distance, distance)
            padded = sys.modules["torch"].nn.functional.pad(values, padding)
            values = values + padded[(*before, slice(2 * distance, None))] + padded[(*before, slice(-2 * distance))]
        elif out is not None and 0 < distance < values.shape[axis]:
            head, tail = (*before, slice(-distance)), (*before, slice(distance, None))
            end = (*before, slice(-distance, None))
            np.add(values[head], values[tail], out=out[head])
            out[end] = values[end]
            out[tail] += values[head]
            values, out = out, values
    return values
