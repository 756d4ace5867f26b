"""Bring calibrated probabilities to a file's dtype and channels, with no voxel moved to another class or side."""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.operations import top_class
from calibrant.backend.softmax import keep_top
from calibrant.engine.pieces import TILE_NUMBERS, blocks
from calibrant.io.cases.layout import FileLayout


def as_stored(probs: Array, layout: FileLayout, dtype: str) -> Array:
    """`probs` is (B, classes, *spatial). Rows of labels stay in float64, which keeps their ranking."""
    is_table = layout.per_label and probs.ndim == 2
    stored = probs if is_table and dtype == "float32" else probs.astype(dtype, copy=False)
    if layout.channels < layout.classes:
        return _on_side(stored[:, 1:], probs[:, 1:] > probs[:, :1])
    if stored is probs:
        return stored
    for index in blocks((len(probs), *probs.shape[2:]), TILE_NUMBERS // layout.classes):
        exact, part = (array[(index[0], slice(None), *index[1:])].swapaxes(0, 1) for array in (probs, stored))
        if layout.per_label:
            part[...] = _on_side(part, exact > 0.5)
        else:
            top = top_class(exact.reshape(len(part), -1))
            part[...] = keep_top(part.reshape(len(part), -1), top).reshape(part.shape)
    return stored


def _on_side(probs: Array, above: Array) -> Array:
    half = probs.dtype.type(0.5)
    return np.where(above, np.maximum(probs, np.nextafter(half, 2 * half)), np.minimum(probs, half))
