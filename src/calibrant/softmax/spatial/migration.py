"""Format version 1 had a matrix for each top class, no hedge and a very low floor. It is a case of today's map."""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_number
from calibrant.core.limits import MAX_CLASSES
from calibrant.core.saving import Json, read_numbers
from calibrant.softmax.spatial.features import BIAS, LOG_COMMON, MATRIX, NEAR, OF_TOP, RATIO
from calibrant.softmax.spatial.neighbourhood import MEANS, WIDTHS

_LONGEST_STEP = 18
_LOG_FLOOR = -20.0
_LOG_MEANS, _MEAN_LOGS, _COMMON, _GROWTH = (
    slice(0, WIDTHS),
    slice(WIDTHS, MEANS),
    slice(MEANS, NEAR.stop - 1),
    NEAR.stop - 1,
)


def spatial_from_version_1(document: Json) -> Json:
    """For the saved document of a `SpatialScaling`."""
    saved, is_kept = dict(document["fitted"]), document["settings"]["preserve"] is not None
    classes = saved["classes"]
    check_number("classes", classes, 2, MAX_CLASSES, whole=True)
    own = 2 * WIDTHS + 2 if is_kept else 5 * WIDTHS + 1
    old = read_numbers(saved, "parameters", (classes, classes - 1, own + classes), 0 if is_kept else -np.inf)
    temperature = read_numbers(saved, "temperature", (), 1e-37)

    # Version 1 listed only the rivals of each top class, in rows and in its matrix.
    by_pair, wide = np.zeros((classes, classes, MATRIX.start + classes)), np.zeros((classes, classes))
    for top in range(classes):
        rivals = np.delete(np.arange(classes), top)
        weights = np.zeros((classes - 1, by_pair.shape[2]))
        weights[:, MATRIX.start + rivals], weights[:, BIAS] = temperature * old[top, :, own:-1], -old[top, :, -1]
        if is_kept:
            wide[top, rivals] = _add_gated_features(weights, old[top, :, :own])
        else:
            _add_free_features(weights, old[top, :, :own])
        by_pair[top, rivals] = weights

    del saved["parameters"]
    unused = np.zeros(by_pair.shape[1:])
    saved |= {"by_top": unused, "by_rival": unused, "by_pair": by_pair, "gated": wide if is_kept else None}
    saved |= {"hedge": 0.0, "neighbour_floor": _LOG_FLOOR, "lowest_gap": None, "dimensions": saved.get("dimensions")}
    saved["longest_steps"] = [_LONGEST_STEP] * WIDTHS
    settings = {name: value for name, value in document["settings"].items() if name != "independent_experts"}
    return document | {"settings": settings, "fitted": saved}


def _add_rarity(weights: Array, rarity: Array, rare: Array) -> Array:
    """For the features `-log P` and its excess over 2 at each width. Returns the constant that is left over."""
    weights[:, _LOG_MEANS], weights[:, _COMMON] = -(rarity + rare), rare
    return (-_LOG_FLOOR * (rarity + rare) + LOG_COMMON * rare).sum(axis=1)


def _add_gated_features(weights: Array, old: Array) -> Array:
    """Each feature was multiplied by `ratio - 1`. Returns the weights of a wide margin."""
    rarity, rare, wide, growth = np.split(-old, [WIDTHS, 2 * WIDTHS, 2 * WIDTHS + 1], axis=1)
    constant = _add_rarity(weights, rarity, rare)
    weights[:, _GROWTH], weights[:, RATIO] = growth[:, 0], -constant
    weights[:, BIAS] += constant
    return wide[:, 0]


def _add_free_features(weights: Array, old: Array) -> None:
    gate, (rarity, rare, mean_logs), of_top = old[:, 0], np.split(old[:, 1:-MEANS], 3, axis=1), old[:, -MEANS:]
    constant = _add_rarity(weights, rarity, rare)
    weights[:, _MEAN_LOGS], weights[:, OF_TOP], weights[:, RATIO] = mean_logs, of_top, gate
    weights[:, BIAS] += constant - gate + _LOG_FLOOR * (mean_logs.sum(axis=1) + of_top.sum(axis=1))
