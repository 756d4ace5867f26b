"""Catch labels that do not line up with their predictions, which shapes alone cannot."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from calibrant.backend.arrays import Array

_PROBES = 300
_GOOD_ENOUGH, _HARDLY_ANY = 0.8, 0.2


def check_alignment(predictions: Array, labels: Array, ignore: int | None, threshold: float | None) -> None:
    """Stop if the labelled foreground is found far better under another order or direction of the axes.

    `predictions` is (C, *spatial), perhaps smaller than the labels. With a `threshold`, its channels are sigmoids.
    """
    classes, shape = len(predictions), np.array(labels.shape)
    step = max(round((labels.size / 200_000) ** (1 / labels.ndim)), 1)
    coarse = np.asarray(labels[(slice(None, None, step),) * labels.ndim], np.float32)
    flat = np.flatnonzero((coarse > 0) & (coarse <= (classes if threshold is None else np.inf)) & (coarse != ignore))
    if len(flat) < 20:
        return
    points = np.array(
        np.unravel_index(flat[np.linspace(0, len(flat) - 1, min(len(flat), _PROBES)).astype(int)], coarse.shape)
    )
    truth, points = coarse[tuple(points)], points * step

    def found(places: Array, shift: int = 0) -> float:
        values = predictions[(slice(None), *(places * np.array(predictions.shape[1:])[:, None] // shape[:, None]))]
        return float(
            np.mean(values.argmax(axis=0) == truth - shift if threshold is None else values.max(axis=0) > threshold)
        )

    def clearly_beats(other: float) -> bool:
        doubled = other > 2 * usual or 1 - usual > 2 * (1 - other)
        return doubled and other > 0.4 and other - usual > 3 * math.sqrt(0.5 / len(truth))

    if (usual := found(points)) >= _GOOD_ENOUGH:
        return
    best, how = max(
        ((found(places), how) for places, how in _rearrangements(points, shape)),
        key=lambda pair: pair[0],
        default=(0, ""),
    )
    # One class alone, or few that all have a channel, can agree with the next by chance.
    may_be_too_high = truth.max() == classes or (classes > 3 and len(np.unique(truth[truth > 1])) > 1)
    shifted = found(points, 1) if threshold is None and usual < _HARDLY_ANY and may_be_too_high else 0
    if shifted >= best and clearly_beats(shifted):
        raise ValueError(
            f"the labels are one higher than the {classes} channels: {usual:.0%} agree as they stand, but "
            f"{shifted:.0%} when lowered by one. If label 0 is unlabelled, pass reduce_zero_label=True. If it is the "
            "background, the predictions are missing a background channel: add one or, for sigmoids, save a yes/no "
            "mask for each channel. If all is right, pass check_axes=False."
        )
    if clearly_beats(best):
        raise ValueError(
            f"the axes of the labels and the predictions seem to differ: {usual:.0%} of the labelled foreground is "
            f"predicted as it stands, but {best:.0%} with {how}. Save both in one axis order and orientation, or set "
            "reverse_axes=True or reverse_axes=False; if they already are, pass check_axes=False."
        )


def _rearrangements(points: Array, shape: Array) -> Iterator[tuple[Array, str]]:
    axes = [axis for axis in range(len(shape)) if shape[axis] > 1]
    for chosen in itertools.permutations(axes) if len(axes) <= 3 else [tuple(axes), tuple(axes[::-1])]:
        order = np.arange(len(shape))
        order[axes] = chosen
        if (shape[order] == shape).all():
            for flips in itertools.chain.from_iterable(itertools.combinations(axes, count) for count in range(4)):
                places = points[order]
                places[list(flips)] = shape[list(flips), None] - 1 - places[list(flips)]
                words = [f"the axis order {tuple(order.tolist())}"] * (list(chosen) != axes)
                yield places, " and ".join(words + [f"axis {axis} flipped" for axis in flips])
