"""PNG, BMP, GIF and JPEG, whatever their name says, as (H, W); and TIFF, which can also hold volumes and floats."""

import json
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calibrant.backend.arrays import Array
from calibrant.core.limits import check_case_size
from calibrant.io.formats.array_file import WHITE, ArrayFile, Shape, reading

_FORMATS = ("PNG", "BMP", "GIF", "JPEG", "TIFF", "WEBP")
# A palette with more greys than this is a ramp, and no list of classes.
_MOST_CLASS_GREYS = 64
_IN_COLOUR = "it is in colour. Labels must be class indices, in a palette or as grey values, and a map must be grey."
_pillow_limit = threading.Lock()


@dataclass(frozen=True, eq=False)
class PictureFile(ArrayFile):
    format = "png"

    @property
    def class_axis(self) -> None:
        return None

    @property
    def white(self) -> int:
        return int(np.iinfo(self.dtype).max)

    def load_labels(self, classes: int) -> Array:
        """A palette's indices are the labels, unless the palette is only a way to store grey values.

        Whichever of the two are valid labels win. If both are, the greys win only if the whole palette is a ramp
        or holds valid labels: (0, 128, 255) shows three classes, and (255, 0) is a black-and-white mask.
        """
        with reading(self.path):
            values, palette = self._pixels()
            if palette is None:
                return _grey(values)
        used = np.flatnonzero(np.bincount(values.ravel()))
        is_grey, greys = (palette == palette[:, :1]).all(axis=1), palette[:, 0]

        def are_labels(numbers: Array) -> bool:
            return bool(((numbers < classes) | (numbers == WHITE)).all())

        if not is_grey[used].all():
            return values
        is_ramp = is_grey.all() and len(set(greys.tolist())) > _MOST_CLASS_GREYS
        stores_greys = is_ramp or (is_grey.all() and are_labels(greys))
        if are_labels(used):
            return greys[values] if stores_greys and are_labels(greys[used]) else values
        return greys[values] if classes <= 2 or are_labels(greys[used]) else values

    def load_channels(self, grid: Shape) -> Array:
        with reading(self.path), _opened(self.path) as image:
            is_grey = image.mode == "L" or image.mode.startswith("I")
            return np.asarray(image)[None] if is_grey else np.moveaxis(np.asarray(image.convert("RGB")), -1, 0)

    def write(self, target: Path, values: Array, affine: Array | None = None) -> None:
        picture = Image.fromarray(_levels(values, self.white).astype(self.dtype))
        picture.save(target, Image.registered_extensions()[target.suffix.lower()])

    def _load(self, dtype: Any) -> Array:
        values, palette = self._pixels()
        return _grey(values if palette is None else palette[values]).astype(dtype or self.dtype)

    def _pixels(self) -> tuple[Array, Array | None]:
        with _opened(self.path) as image:
            values = np.asarray(image)
            if image.mode != "P":
                return (values * np.uint8(WHITE) if image.mode == "1" else values), None
            colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        # An index past the palette's end shows as black.
        return values, np.pad(colours, [(0, max(int(values.max()) + 1 - len(colours), 0)), (0, 0)])


@dataclass(frozen=True, eq=False)
class TiffFile(ArrayFile):
    in_colour: bool
    axes: str  # a letter for each, as ImageJ and OME name them

    format = "tiff"

    @property
    def class_axis(self) -> int:
        return max(self.axes.find("C"), 0)

    def as_grid(self) -> ArrayFile:
        shape = tuple(size for size, axis in zip(self.shape, self.axes, strict=False) if axis != "C")
        return replace(self, shape=shape, axes="ZYX"[-len(shape) :])

    @property
    def white(self) -> int | None:
        return int(np.iinfo(self.dtype).max) if self.dtype.kind == "u" and len(self.shape) == 2 else None

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """nnU-Net keeps it in a JSON file of the same name."""
        try:
            return tuple(map(float, json.loads(self.path.with_suffix(".json").read_bytes())["spacing"]))
        except FileNotFoundError, ValueError, KeyError, TypeError:
            return None

    def load_channels(self, grid: Shape) -> Array:
        import tifffile

        with reading(self.path):
            values = tifffile.imread(self.path)
        if self.in_colour:
            return np.moveaxis(values[..., :3], -1, 0)
        return np.moveaxis(values, self.class_axis, 0) if "C" in self.axes else values[None]

    def write(self, target: Path, values: Array, affine: Array | None = None) -> None:
        import tifffile

        values = _levels(values, self.white).astype(self.dtype) if self.white else values
        axes = self.axes if values.ndim <= len(self.axes) else f"C{self.axes}"
        metadata = {"axes": axes} if len(axes) == values.ndim else {}
        compression = {"compression": "zlib", "compressionargs": {"level": 1}}
        tifffile.imwrite(target, values, photometric="minisblack", metadata=metadata, **compression)

    def _load(self, dtype: Any) -> Array:
        import tifffile

        self._check_memory(dtype)
        values = tifffile.imread(self.path)
        return (_grey(values) if self.in_colour else values).astype(dtype or self.dtype, copy=False)


def open_picture(path: Path) -> PictureFile:
    with _opened(path) as image:
        check_case_size(image.width * image.height * max(len(image.getbands()), 2), in_memory=True)
        image.verify()
        return PictureFile(path, image.size[::-1], np.dtype(np.uint16 if image.mode.startswith("I") else np.uint8))


def open_tiff(path: Path) -> ArrayFile:
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            series = file.series[0]
            has_palette = series.keyframe.photometric == tifffile.PHOTOMETRIC.PALETTE
    except (tifffile.TiffFileError, IndexError) as error:
        raise EOFError("it has no TIFF header") from error
    if has_palette and len(series.shape) == 2 and series.dtype == np.uint8:
        return open_picture(path)
    in_colour = series.axes == "YXS" and series.dtype.kind == "u"
    axes = "YX" if in_colour else series.axes.replace("S", "Q")
    found = TiffFile(path, series.shape[:2] if in_colour else series.shape, series.dtype, in_colour, axes)
    check_case_size(found.nbytes, in_memory=True)
    return found


def _opened(path: Path) -> Image.Image:
    """Pillow's limit on pixels is a global setting. Ours, on memory, takes its place while one header is read."""
    with _pillow_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(path, formats=_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _grey(values: Array) -> Array:
    if values.ndim == 2:
        return values
    if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise ValueError(_IN_COLOUR)
    grey, alpha = values[..., 0], values[..., -1]
    # A mask can be drawn in one colour, on a transparent ground.
    is_drawn = values.shape[2] in (2, 4) and alpha.min() < alpha.dtype.type(WHITE) and grey.min() == grey.max()
    return alpha if is_drawn else grey


def _levels(values: Array, white: int) -> Array:
    """Probabilities as grey levels, each on its side of 0.5. Labels stay as they are."""
    if values.dtype.kind != "f":
        return values
    levels = np.rint(values * np.float32(white))
    return np.where(values > 0.5, np.maximum(levels, white // 2 + 1), np.minimum(levels, white // 2))
