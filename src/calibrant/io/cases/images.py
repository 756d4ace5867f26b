"""The image of a case: one file, or as in nnU-Net a file for each channel."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import about
from calibrant.io.cases.folders import partners
from calibrant.io.cases.layout import FileLayout
from calibrant.io.formats.array_file import ArrayFile, Shape, has_other_affine, squeezed
from calibrant.io.formats.opening import IMAGE_KEYS, open_array
from calibrant.io.formats.suffixes import split_name

_FIRST_CHANNEL = re.compile(r"(.*)_0000")


def find_images(cases: dict[str, Path], folder: Path, axes: int) -> list[tuple[ArrayFile, ...]]:
    """For each case, the files of its channels. They serve for geometry, and `load_image` reads them."""
    paths = partners(cases, folder.absolute(), "images").values()
    return [tuple(_as_grid(open_array(one, None, IMAGE_KEYS), axes) for one in _channel_paths(path)) for path in paths]


def check_image(
    files: Sequence[ArrayFile], layout: FileLayout, shape: Shape, like: ArrayFile, check_affines: bool
) -> None:
    """`shape` is the (B, *grid) of the labels or the first image, `like`."""
    for file in files:
        with about(file.path):
            if squeezed(layout.turned_shape(file)) != squeezed(shape):
                raise ValueError(f"the image has shape {file.shape}, but {like.path} has {like.shape}.")
            if check_affines and has_other_affine(file, like):
                raise ValueError(f"its affine is not that of {like.path}. Save both in one geometry.")


def load_image(image: ArrayFile) -> Array:
    """One file as (channels, *its own axes)."""
    return open_array(image.path, None, IMAGE_KEYS).load_channels(image.shape)


def image_on_grid(files: Sequence[ArrayFile], layout: FileLayout, shape: Shape) -> Array:
    """As (B, channels, *grid), for the `shape` (B, *grid)."""
    channels = [layout.turned(channel, file).reshape(shape) for file in files for channel in load_image(file)]
    return np.stack(channels, axis=1, dtype=np.float32)


def _channel_paths(first: Path) -> list[Path]:
    stem, suffix = split_name(first)
    if not (match := _FIRST_CHANNEL.fullmatch(stem)):
        return [first]
    others = (first.with_name(f"{match[1]}_{number:04}{first.name[-len(suffix) :]}") for number in itertools.count(1))
    return [first, *itertools.takewhile(Path.exists, others)]


def _as_grid(image: ArrayFile, axes: int) -> ArrayFile:
    """A NumPy file does not say where its channels are, but they are the shorter of its two ends."""
    if image.format != "numpy" or len(image.shape) != axes + 1:
        return image.as_grid()
    return replace(image, shape=image.shape[1:] if image.shape[0] <= image.shape[-1] else image.shape[:-1])
