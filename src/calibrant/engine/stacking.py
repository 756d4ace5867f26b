"""Stack small cases of one shape, so that work which goes piece by piece is not paid for each of thousands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, Piece
from calibrant.inputs.batches import Batch
from calibrant.inputs.checks import is_unit_range

_SMALL_VOXELS = 128 * 128


def stacked_pieces(pieces: Sequence[Piece]) -> list[Piece]:
    """The same voxels in the same order."""
    result, start = [], 0
    for run in runs_to_stack([piece.batch for piece in pieces], [piece.shape for piece in pieces], math.inf):
        first = pieces[start]
        whole = Piece(stacked(run), (slice(0, len(run)), *first.index[1:]), first.device)
        result.append(first if len(run) == 1 else whole)
        start += len(run)
    return result


def runs_to_stack(
    batches: Sequence[Batch], wanted: Sequence[tuple[int, ...]], most_numbers: float = SMALL_TILE_NUMBERS
) -> list[list[Batch]]:
    """The batches in their order, with neighbours that can be stacked in one list. `wanted` is the shape to be read."""
    runs: list[list[Batch]] = []
    before = None
    for batch, shape in zip(batches, wanted, strict=True):
        kind = _kind(batch) if shape == batch.shape else None
        follows = kind is not None and kind == before and batch.first == runs[-1][-1].first + 1
        if follows and len(runs[-1]) * batch.classes * math.prod(shape) < most_numbers:
            runs[-1].append(batch)
        else:
            runs.append([batch])
        before = kind
    return runs


def stacked(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    arrays: dict[str, Any] = {name: np.concat([one.arrays[name] for one in batches]) for name in first.arrays}
    groups: list[Array] = [one.groups for one in batches]
    return replace(
        first,
        **arrays,
        shape=(len(batches), *first.shape[1:]),
        groups=None if first.groups is None else np.concat(groups),
        case_names=tuple(one.name for one in batches),
    )


def _kind(batch: Batch) -> tuple[Any, ...] | None:
    """All that cases must share. None for what is not one small case in memory."""
    is_small_case = batch.shape[0] == 1 and 1 < math.prod(batch.shape) <= _SMALL_VOXELS
    if not (is_small_case and all(isinstance(array, np.ndarray) for array in batch.arrays.values())):
        return None
    if batch.outside_counts is not None:
        return None
    arrays = {name: (array.shape, array.dtype) for name, array in batch.arrays.items()}
    # Logits beside them would hide probabilities that were given by mistake.
    in_unit_range = is_unit_range(batch.predictions.min(), batch.predictions.max())
    geometry = batch.shape, batch.spacing, batch.turned
    return geometry, batch.ignore_index, batch.groups is None, batch.raters, arrays, in_unit_range
