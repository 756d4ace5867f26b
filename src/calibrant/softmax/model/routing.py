"""Bring together the voxels that have one top class, so that one matrix product serves them."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from calibrant.backend.arrays import Array, cast, contiguous, namespace, to_numpy
from calibrant.backend.operations import gather, positions, where_true

_FEW_CLASSES = 8
# If this share of a tile has one top class, the tile is first computed as if all of it had.
_MOSTLY = 0.8
_PROBES = 251


def for_each_expert(function: Callable[..., Array], top: Array, classes: int, arrays: Sequence[Array]) -> Array:
    """`function(expert, *arrays)` for the voxels of each top class, put together in their first order."""
    probes = np.bincount(to_numpy(top[:: max(len(top) // _PROBES, 1)]))
    if probes.max() < _MOSTLY * probes.sum():
        return _sorted(function, top, classes, arrays)
    usual = int(probes.argmax())
    result, others = function(usual, *arrays), where_true(top != usual)
    if len(others):
        result[:, others] = _sorted(function, gather(top, others), classes, [gather(array, others) for array in arrays])
    return result


def _sorted(function: Callable[..., Array], top: Array, classes: int, arrays: Sequence[Array]) -> Array:
    xp, groups = namespace(top), [(expert, voxels) for expert, voxels in by_top_class(top, classes) if len(voxels)]
    arrays = [contiguous(array) for array in arrays]
    results = [function(expert, *(gather(array, voxels) for array in arrays)) for expert, voxels in groups]
    inverse = xp.empty(len(top), dtype=xp.int64, device=top.device)
    inverse[xp.concat([voxels for _, voxels in groups])] = positions(len(top), top)
    return gather(xp.concat(results, axis=1), inverse)


def by_top_class(top: Array, classes: int) -> Iterable[tuple[int, Array]]:
    """Each class that is on top, with the positions of its voxels."""
    xp = namespace(top)
    top = cast(top, "uint8" if classes < 256 else "int16" if classes < 1 << 15 else "int32")
    if classes <= _FEW_CLASSES:
        return [(expert, where_true(top == expert)) for expert in range(classes)]
    order = xp.argsort(top, stable=True)
    firsts = xp.arange(classes + 1, dtype=top.dtype, device=top.device)
    ends = to_numpy(xp.searchsorted(gather(top, order), firsts)).tolist()
    return [
        (expert, order[start:stop]) for expert, (start, stop) in enumerate(itertools.pairwise(ends)) if stop > start
    ]
