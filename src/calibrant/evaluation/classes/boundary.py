"""How far each voxel is from the boundary between true classes."""

import math

from calibrant.backend.arrays import Array, namespace
from calibrant.engine.pieces import Piece
from calibrant.engine.tiles import read_hard_targets, read_mask
from calibrant.inputs.checks import both

# Upper ends, in voxels of the case's finest spacing. The last band is everything beyond.
_ENDS = (0, 1, 2, 4, 8)
BANDS = ("0", "0–1", "1–2", "2–4", "4–8", "> 8")


def distance_bands(piece: Piece, ignore_index: int | None) -> Array:
    """Each voxel's band. A voxel is on the boundary if one that shares a face with it has another label.

    Distances are Euclidean and exact. Stopping at the last end lets a block with a halo stand for the whole case.
    """
    batch, axes = piece.batch, len(piece.shape) - 1
    steps = batch.steps(batch.spacing or (1.0,) * axes)
    steps /= steps.min()
    reaches = [math.floor(_ENDS[-1] / step + 1e-6) for step in steps]
    outer = piece.grown([reach + 1 for reach in reaches])
    core = piece.within(outer)
    labels, counts = (array.reshape(outer.shape) for array in read_hard_targets(outer, ignore_index, per_label=False))
    counts = both(read_mask(outer), counts)
    xp = namespace(labels)
    edge = xp.zeros(labels.shape, dtype=xp.bool, device=labels.device)
    for axis in range(1, axes + 1):
        head, tail = _shifted(axis, 1)
        change = (labels[head] != labels[tail]) & counts[head] & counts[tail]
        edge[head] |= change
        edge[tail] |= change
    squares = xp.astype(~edge, xp.float32) * 1e6
    for axis, (reach, step) in enumerate(zip(reaches, steps.tolist(), strict=True), 1):
        nearest = squares + 0
        for shift in range(1, min(reach, labels.shape[axis] - 1) + 1):
            moved, (head, tail) = squares + (shift * step) ** 2, _shifted(axis, shift)
            xp.minimum(nearest[head], moved[tail], out=nearest[head])
            xp.minimum(nearest[tail], moved[head], out=nearest[tail])
        squares = nearest[(slice(None),) * axis + (core[axis],)]
    return sum(xp.astype(squares > end**2 + 1e-4, xp.uint8) for end in _ENDS).reshape(-1)  # type: ignore[union-attr]


def _shifted(axis: int, shift: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    before = (slice(None),) * axis
    return (*before, slice(-shift)), (*before, slice(shift, None))
