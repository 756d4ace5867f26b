"""A case's most doubtful slice, and pictures of it over the image."""

import base64
import colorsys
import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from calibrant.backend.arrays import Array
from calibrant.io.cases.images import load_image
from calibrant.io.formats.array_file import ArrayFile

_SIDE = 480
# Along an axis that is this much coarser than another lie the slices of the scan.
_THICKER = 1.2
_WINDOW_PERCENTILES = (0.5, 99.5)
# With two classes, no doubt is larger.
_FULL_DOUBT = 0.5
_WITHOUT_IMAGE = 40
_MOST_OPAQUE, _SATURATION = 0.8, 0.65
_FIRST_HUE = 0.9
_GOLDEN = (math.sqrt(5) - 1) / 2
DOUBT_COLOUR = (255, 90, 0)


@dataclass(frozen=True, eq=False)
class Slice:
    """Two axes of a case, with few enough pixels to keep and to show.

    Attributes:
        index: Picks it from an array with the case's axes.
        extent: Its size along its two axes.
        classes: Each pixel's structure plus one, or zero.
    """

    index: tuple[int | slice, ...]
    extent: tuple[float, ...]
    classes: Array
    doubt: Array
    place: str
    image: ArrayFile | None
    x_first: bool


def most_doubtful(classes: Array, doubt: Array, weakest: int, file: ArrayFile, image: ArrayFile | None) -> Slice | None:
    """Within the structure that `classes` calls `weakest`, if any of that is drawn.

    The maps have the axes of `file`. None for a case that has fewer than two.
    """
    is_weakest = classes == weakest
    within = doubt * is_weakest if is_weakest.any() else doubt
    shape, spacing, places = doubt.shape, file.spacing, []
    steps = spacing[: len(shape)] if spacing and len(spacing) >= len(shape) else (1.0,) * len(shape)
    index: list[int | slice] = [slice(None) if size > 1 else 0 for size in shape]
    while len(free := [axis for axis, part in enumerate(index) if isinstance(part, slice)]) > 2:
        rest, coarsest = within[tuple(index)], max(steps[axis] for axis in free)
        sums = {
            axis: rest.sum(axis=tuple(other for other in range(rest.ndim) if other != place))
            for place, axis in enumerate(free)
            if steps[axis] * _THICKER > coarsest
        }
        chosen = max(sums, key=lambda axis: sums[axis].max())
        index[chosen] = int(sums[chosen].argmax())
        places.append(f"slice {index[chosen]} of axis {chosen}")
    if len(free) < 2:
        return None
    for axis in free:
        index[axis] = slice(None, None, math.ceil(shape[axis] / _SIDE))
    extent = tuple(shape[axis] * steps[axis] for axis in free)
    planes = classes[tuple(index)].copy(), doubt[tuple(index)].astype(np.float16)
    return Slice(tuple(index), extent, *planes, ", ".join(places), image, file.x_first)


def colour_of(number: int) -> tuple[int, ...]:
    """Hues that lie far from their neighbours', starting away from that of doubt."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((_FIRST_HUE + number * _GOLDEN) % 1, _SATURATION, 1))


def pictures(one: Slice) -> tuple[str, str]:
    """The outlines and the doubt, each over the image if there is one, as data addresses."""
    size = [max(round(_SIDE * side / max(one.extent)), 1) for side in one.extent]
    rows, columns = (np.arange(want) * have // want for want, have in zip(size, one.doubt.shape, strict=True))

    def shown(plane: Array) -> Array:
        enlarged = plane[rows][:, columns]
        # Viewers put x to the right, and the next axis upward.
        return enlarged.swapaxes(0, 1)[::-1] if one.x_first else enlarged

    ground = shown(_ground(one))
    classes, outlined = shown(one.classes), ground.copy()
    padded, is_edge = np.pad(classes, 2, mode="edge"), np.zeros(classes.shape, bool)
    for row, column in ((0, 2), (4, 2), (2, 0), (2, 4)):
        is_edge |= padded[row : row + classes.shape[0], column : column + classes.shape[1]] != classes
    for number in np.unique(classes[classes > 0]).tolist():
        outlined[is_edge & (classes == number)] = colour_of(number)
    opacity = _MOST_OPAQUE * (shown(one.doubt).astype(np.float32)[..., None] / _FULL_DOUBT).clip(0, 1)
    return _as_address(outlined), _as_address(ground * (1 - opacity) + np.array(DOUBT_COLOUR) * opacity)


def _ground(one: Slice) -> Array:
    """(rows, columns, 3) from 0 to 255. The channels of a scan are no colours, so only the first is shown."""
    if one.image is None:
        return np.full((*one.doubt.shape, 3), _WITHOUT_IMAGE, np.float32)
    channels = load_image(one.image)
    planes = channels if len(channels) == 3 and not one.x_first else channels[:1]
    values = np.nan_to_num(
        np.stack([plane[one.index] for plane in planes], axis=-1).astype(np.float32), posinf=0, neginf=0
    )
    low, high = np.percentile(values, _WINDOW_PERCENTILES)
    return np.broadcast_to(255 * ((values - low) / (high - low or 1)).clip(0, 1), (*one.doubt.shape, 3))


def _as_address(pixels: Array) -> str:
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
