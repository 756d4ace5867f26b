"""Quick operations on channel-first tiles, shaped (classes, voxels), for arrays and tensors alike."""

import functools
import sys

import numpy as np

from calibrant.backend.arrays import Array, cast, contiguous, is_in_graph, is_tensor, namespace
from calibrant.backend.shortcuts import row_numbers

_RUN = 1024
_FEW_ROWS = 8
_SMALL_SHARE = 1 / 16
# Past this many classes, sorting is quicker than comparing every pair.
_SORTED_CLASSES = 32


@functools.lru_cache(maxsize=8)
def _counting(size: int) -> Array:
    return np.arange(size)


def positions(count: int, like: Array) -> Array:
    """0, 1, ..., count - 1 where `like` is. Not to be written to."""
    if is_tensor(like):
        return sys.modules["torch"].arange(count, device=like.device)
    return _counting(1 << count.bit_length())[:count]


def flat_index(rows: Array) -> Array:
    """Where entry `rows[..., i]` of column i lies in a flattened tile."""
    count = rows.shape[-1]
    index = namespace(rows).astype(rows, namespace(rows).int64)
    index *= count
    index += positions(count, rows)
    return index


def gather(values: Array, index: Array) -> Array:
    """Take from the last axis."""
    # NumPy's take would first copy all of an array that is not contiguous.
    if is_tensor(values) or (not values.flags.c_contiguous and index.size < values.shape[-1] * _SMALL_SHARE):
        return contiguous(values[..., index])
    # "wrap" spares it a bounds check and a buffer.
    return values.take(index, axis=-1, mode="wrap")


def gather_runs(values: Array, index: Array) -> Array:
    """`gather`, quicker for an index that is made of long runs of one value, as a segmentation is."""
    if is_tensor(values):
        return gather(values, index)
    starts = np.concat([[0], where_true(index[1:] != index[:-1]) + 1])
    if len(starts) > len(index) * _SMALL_SHARE:
        return gather(values, index)
    return np.repeat(gather(values, index[starts]), np.diff(starts, append=len(index)), axis=-1)


def copy_where(target: Array, values: Array, flags: Array) -> None:
    if is_tensor(target):
        target.copy_(values.where(flags, target))
    else:
        np.copyto(target, values, where=flags)


def pick(tile: Array, index: Array) -> Array:
    """The entries at a `flat_index`."""
    return gather(tile.reshape(-1), index)


def at_rows(tile: Array, rows: Array) -> Array:
    """Entry `rows[i]` of each column i."""
    if is_tensor(tile) or tile.flags.c_contiguous or len(tile) < _FEW_ROWS:
        return pick(tile, flat_index(rows))
    return tile[rows, positions(len(rows), rows)]


def where_true(flags: Array) -> Array:
    return namespace(flags).nonzero(flags)[0]


def top_class(tile: Array, peak: Array | None = None) -> Array:
    """argmax over classes, the first on a tie. `peak` is the tile's maximum, if that is known."""
    # Along the first axis, both libraries' own argmax is up to thirty times slower than these.
    if is_tensor(tile):
        return tile.max(0).indices
    classes = len(tile)
    countdown = np.arange(classes, 0, -1, dtype=np.min_scalar_type(classes))[:, None]
    at_peak = tile == (tile.max(axis=0) if peak is None else peak)
    return classes - (at_peak.view(np.uint8) * countdown).max(axis=0)


def class_ranks(tile: Array) -> Array:
    """Each class's place from the top in its voxel, ties going to the first."""
    if is_tensor(tile):
        # ONNX has no stable sort.
        if not is_in_graph(tile) and len(tile) > _SORTED_CLASSES:
            return tile.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
        rows = row_numbers(tile)
        ahead = ((other > tile) | ((other == tile) & (rows > row)) for row, other in enumerate(tile.unbind()))
        return functools.reduce(lambda ranks, flags: ranks + flags.long(), ahead, rows * 0)
    classes = len(tile)
    if classes > _SORTED_CLASSES:
        ranks = np.empty(tile.shape, np.int32)
        ranks.reshape(-1)[flat_index(_descending(tile))] = np.arange(classes, dtype=np.int32)[:, None]
        return ranks
    ranks = np.zeros(tile.shape, np.uint8)
    for row in range(classes - 1):
        above = (tile[row + 1 :] > tile[row]).view(np.uint8)
        ranks[row] += np.sum(above, axis=0, dtype=np.uint8)
        ranks[row + 1 :] += 1 - above
    return ranks


def _descending(tile: Array) -> Array:
    if tile.dtype != np.float32:
        return np.argsort(-tile, axis=0, stable=True)
    # Only the unstable sort is vectorised. Far below float32's resolution, the class's number breaks the ties.
    keys = np.negative(tile.T, dtype=np.float64, order="C")
    keys += (abs(keys) + 1e-200) * (np.arange(len(tile)) * 2.0**-42)
    return np.ascontiguousarray(keys.argsort(axis=1).T)


def inner(left: Array, right: Array) -> Array:
    """The sum over voxels of each row of `left` times each row of `right`, for any leading axes."""
    if not is_tensor(left):
        # BLAS's matrix product is slow on a few long rows, and its dot product is not.
        few = left.shape[-2] * right.shape[-2] <= _FEW_ROWS**2
        return np.vecdot(left[..., None, :], right[..., None, :, :]) if few else left @ right.swapaxes(-1, -2)
    # torch adds a long row up in one float32, and loses more than the solvers can bear.
    runs = left.shape[-1] // _RUN
    end = runs * _RUN
    left_runs, right_runs = (side[..., :end].unflatten(-1, (runs, _RUN)).movedim(-2, 0) for side in (left, right))
    return (left_runs @ right_runs.mT).sum(0) + left[..., end:] @ right[..., end:].mT


def column_dots(left: Array, right: Array) -> Array:
    """`(left * right).sum(0)`, without the product in between."""
    return (left * right).sum(0) if is_tensor(left) else np.einsum("ij,ij->j", left, right)


def total(values: Array, weight: Array | None = None) -> Array:
    """The weighted sum over voxels: pairwise within the tile, and float64 from there on."""
    return cast((values if weight is None else values * weight).sum(-1), "float64")


def total_weight(weight: Array | None, voxels: int) -> Array:
    return voxels if weight is None else total(weight)


def tally(index: Array, size: int, weight: Array | None = None) -> Array:
    """Count, or add up `weight` in float64, at each index below `size`."""
    weights = None if weight is None else cast(weight, "float64")
    # On CUDA, torch refuses a weighted bincount once it has been asked to be deterministic.
    if weights is not None and is_tensor(index) and sys.modules["torch"].are_deterministic_algorithms_enabled():
        return weights.new_zeros(size).index_add_(0, cast(index, "int64"), weights)
    return namespace(index).bincount(cast(index, "int64"), weights=weights, minlength=size)
