"""The 2-D slice of a piece that has the most errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array, namespace, to_numpy
from calibrant.engine.folds import CaseKey
from calibrant.engine.pieces import Piece
from calibrant.evaluation.result import Snapshot

_LONGEST_SIDE = 256


@dataclass(frozen=True, eq=False)
class _Plane:
    shape: tuple[int, int]
    inside: slice  # of the tile's voxels
    places: Array  # of those in the plane

    def picture(self, values: Array) -> Array:
        full, step = np.full(math.prod(self.shape), np.nan, np.float32), math.ceil(max(self.shape) / _LONGEST_SIDE)
        full[self.places] = to_numpy(values)
        return full.reshape(self.shape)[::step, ::step].copy()


@dataclass(frozen=True, eq=False)
class WorstSlice:
    plane: _Plane
    snapshot: Snapshot

    def add_confidence(self, stage: str, probs: Array) -> None:
        self.snapshot.confidence[stage] = self.plane.picture(namespace(probs).max(probs[:, self.plane.inside], axis=0))


def worst_slice(
    keys: Sequence[CaseKey], piece: Piece, kept: Array | None, targets: Array, top: Array
) -> WorstSlice | None:
    """`targets` and `top` are those of the `kept` voxels."""
    sides = [size for size in piece.shape[1:] if size > 1]
    if len(sides) < 2:
        return None
    wrong, area = to_numpy(top != targets), sides[-2] * sides[-1]
    places = np.arange(len(wrong)) if kept is None else to_numpy(kept)
    errors = np.bincount(places[wrong] // area, minlength=1)
    start = int(errors.argmax()) * area
    inside = slice(*np.searchsorted(places, [start, start + area]))
    if inside.start == inside.stop:
        return None
    plane = _Plane((sides[-2], sides[-1]), inside, places[inside] - start)
    name = keys[start // math.prod(piece.shape[1:])].name
    image = None
    if piece.batch.image is not None:
        channels = piece.flat(piece.batch.image)[:, start : start + area]
        # Three channels are colours. Those of a scan are not, so only the first is shown.
        grey = channels.mean(0) if len(channels) == 3 else channels[0]
        image = replace(plane, places=np.arange(area)).picture(grey)
    snapshot = Snapshot(
        int(errors.max()), name, plane.picture(targets[inside]), plane.picture(wrong[inside]), image, {}
    )
    return WorstSlice(plane, snapshot)
