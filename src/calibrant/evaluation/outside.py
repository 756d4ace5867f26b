"""Labelled foreground outside the predictions' crop, which overlap and volume metrics count as false negatives."""

from collections.abc import Mapping, Sequence

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.folds import CaseKey, case_keys
from calibrant.engine.pieces import Piece


def collect_outside_counts(pieces: Sequence[Piece], fold: int) -> dict[CaseKey, Array]:
    """Return the voxel count of each class, for the cropped cases that start in `pieces`."""
    by_case: dict[CaseKey, Array] = {}
    for piece in pieces:
        counts = piece.batch.get_outside_counts(piece.index)
        if counts is not None:
            by_case.update(zip(case_keys(piece, fold), counts, strict=True))
    return by_case


def stack_outside_counts(by_case: Mapping[CaseKey, Array] | None, keys: Sequence[CaseKey]) -> Array | None:
    """Return (cases, classes) counts in the order of `keys`, or None if no case has any."""
    if not by_case:
        return None
    zeros = np.zeros_like(next(iter(by_case.values())))
    return np.array([by_case.get(key, zeros) for key in keys], np.float64)
