"""How a set of array files is laid out, and how a file of that set becomes (B, channels, *spatial)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import about
from calibrant.inputs.binary import two_channel_from_binary
from calibrant.inputs.checks import in_words
from calibrant.io.cases.nnunet import NnUNet, segmentation_beside
from calibrant.io.formats.array_file import WHITE, ArrayFile, Shape, squeezed
from calibrant.io.formats.members import pooled
from calibrant.io.formats.opening import open_array
from calibrant.io.formats.suffixes import JPEG, split_name


@dataclass(frozen=True)
class FileLayout:
    """`class_axis` counts within a case, and is None for a map that has no such axis.

    Labels, masks and images of the `reversed_formats` have their axes in the reverse of the predictions' order.
    """

    batch: bool
    class_axis: int | None
    channels: int
    nnunet: NnUNet | None = None
    reversed_formats: frozenset[str] = frozenset()
    per_label: bool = False
    one_hot: bool = False
    input_type: str = "logits"
    assumed_units: tuple[float, ...] | None = None  # see `ArrayFile.assumed_units`

    @property
    def classes(self) -> int:
        return self.channels if self.per_label else max(self.channels, 2)

    @property
    def regions(self) -> tuple[tuple[int, ...], ...] | None:
        return self.nnunet.regions if self.nnunet else None

    @property
    def labels_have_channels(self) -> bool:
        return self.one_hot or (self.per_label and self.channels > 1 and not self.regions)

    def arrange(self, array: Array) -> Array:
        """A view of a file's array as (B, channels, *spatial)."""
        array = array if self.batch else array[None]
        if self.class_axis is None:
            return array[:, None]
        return np.moveaxis(array, self.class_axis + (self.class_axis >= 0), 1)

    def restore(self, array: Array) -> Array:
        """The inverse of `arrange`."""
        axis = self.class_axis
        array = array[:, 0] if axis is None else np.moveaxis(array, 1, axis + (axis >= 0))
        return array if self.batch else array[0]

    def shape_of(self, file: ArrayFile) -> Shape:
        """(B, channels, *spatial), checked against the set's number of channels if that is known."""
        axes = len(file.shape) - self.batch
        if self.class_axis is not None and not -axes <= self.class_axis < axes:
            raise ValueError(f"its shape {file.shape} has too few axes.")
        shape = tuple(self.arrange(np.broadcast_to(0, file.shape)).shape)
        if self.channels and shape[1] != self.channels:
            raise ValueError(f"its shape {file.shape} has {shape[1]} channels, but {self.channels} are expected.")
        return shape

    def predictions(self, file: ArrayFile, dtype: Any = None, members: Sequence[ArrayFile] = ()) -> Array:
        """(B, classes, *spatial), pooled with any further members. Given a `dtype`, it may be written to."""
        dtype = np.float32 if file.white else dtype
        values = self.arrange(pooled(file, members, dtype) if members else file.load(dtype))
        if file.white:
            values /= file.white
        with about(file.path):
            return two_channel_from_binary(values, self.input_type) if self.channels < self.classes else values

    def turned(self, values: Array, image: ArrayFile) -> Array:
        """A view of labels, a mask or an image with its axes in the order of the predictions'."""
        flipped, order = self._turn(image)
        return np.flip(values, flipped).transpose(order)

    def turned_shape(self, image: ArrayFile) -> Shape:
        return tuple(image.shape[axis] for axis in self._turn(image)[1])

    def mask(self, file: ArrayFile, shape: Shape) -> Array:
        values = self.turned(file.load_labels(2), file).reshape(shape)
        # JPEG leaves faint noise around a mask.
        return values > WHITE // 2 if split_name(file.path)[1] in JPEG else values

    def check_mask(self, mask: ArrayFile | None, shape: Shape) -> None:
        if mask and squeezed(self.turned_shape(mask)) != squeezed(shape):
            raise ValueError(f"the mask {mask.path} has shape {mask.shape}, but {squeezed(shape)} is needed.")

    def open_geometry_file(self, predictions: ArrayFile) -> ArrayFile:
        """Return the file whose header has the predictions' geometry: nnU-Net's segmentation, or else their own."""
        segmentation_path = segmentation_beside(predictions.path) if self.nnunet else None
        file = open_array(segmentation_path) if segmentation_path else predictions
        return replace(file, assumed_units=self.assumed_units)

    def own_spacing(self, predictions: ArrayFile, geometry_file: ArrayFile) -> tuple[float, ...] | None:
        """The voxel size along each spatial axis of `predictions`, from the header of its `geometry_file`."""
        spatial = self.shape_of(predictions)[2:]
        if self.nnunet:
            return self.image_spacing(geometry_file, spatial)
        steps = (geometry_file.spacing or ())[: len(spatial)]
        return steps if len(steps) == len(spatial) > 0 and np.isfinite(steps).all() else None

    def image_spacing(self, image: ArrayFile, spatial: Shape) -> tuple[float, ...] | None:
        """The same from an image of the `spatial` shape, which may have other axes of length 1."""
        own = image.spacing
        if own is None or not np.isfinite(own).all():
            return None
        order = [axis for axis in self._turn(image)[1] if axis < len(own)]
        if tuple(image.shape[axis] for axis in order) == spatial:
            return tuple(own[axis] for axis in order)
        steps = [own[axis] for axis in order if image.shape[axis] > 1]
        if len(steps) != len(squeezed(spatial)):
            return None
        # An axis that the image lacks must not be the finest, since that sets the unit of neighbourhoods.
        coarsest, real = max(1.0, *steps), iter(steps)
        return tuple(next(real) if size > 1 else coarsest for size in spatial)

    def describe(self, file: ArrayFile) -> str:
        words = [in_words(self.input_type) + (f" (key {file.key!r})" if file.key else "")]
        if self.class_axis is None or self.channels == 1:
            words.append("one channel")
        else:
            axis = self.class_axis + (self.batch and self.class_axis >= 0)
            words.append(f"{self.channels} {'labels' if self.per_label else 'classes'} on axis {axis}")
        flags = {
            "a batch": self.batch,
            "one-hot labels": self.one_hot,
            "axes in the reverse of the images' order": self.reversed_formats,
            "nnU-Net's layout": self.nnunet,
        }
        return ", ".join(words + [name for name, on in flags.items() if on])

    def _turn(self, image: ArrayFile) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self.nnunet:
            return self.nnunet.turn(image)
        axes = tuple(range(len(image.shape)))
        return (), axes[::-1] if image.format in self.reversed_formats else axes
