"""Where a case's predictions lie on the grid of its labels or its image: as they are, resized, or as a crop."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.pieces import MIN_INTERPOLATED_LOGIT
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.settling import shape_mismatch
from calibrant.io.formats.array_file import ArrayFile, Shape, infer_units, squeezed

_STRIDES = (4, 2, 8)
# Affines are stored in float32. This is the error allowed, in voxels.
_SLACK = 0.02
Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Placement:
    """The part `source` of the predictions fills the part `target` of a grid of shape `grid`, resized if need be."""

    grid: Shape
    source: Box
    target: Box
    # From the grid's indices to the predictions', where their faces do not coincide as plain resizing assumes.
    to_source: Array | None = None

    @classmethod
    def whole(cls, spatial: Shape, grid: Shape) -> Placement:
        return cls(grid, tuple(slice(0, size) for size in spatial), tuple(slice(0, size) for size in grid))

    @property
    def size(self) -> Shape:
        return _shape(self.target)

    @property
    def is_resized(self) -> bool:
        return _shape(self.source) != self.size

    @property
    def stride(self) -> int | None:
        return _stride(_shape(self.source), self.size)

    def scores(self, predictions: Array) -> Array:
        """The part of (B, C, *spatial) that is used. Plain resizing is left to the engine, which does it by tiles."""
        if self.to_source is None:
            return predictions[(..., *self.source)]
        from scipy.ndimage import affine_transform

        axes = len(self.grid)
        scale, offset = np.diag(self.to_source)[:axes], self.to_source[:axes, 3]
        resampled = np.empty((*predictions.shape[:2], *self.grid), np.float32)
        for index in np.ndindex(predictions.shape[:2]):
            # An interpolation weight of 0 would turn -inf into NaN.
            channel = np.asarray(predictions[index], np.float32).clip(MIN_INTERPOLATED_LOGIT, None)
            affine_transform(channel, scale, offset, output=resampled[index], order=1, mode="nearest")
        return resampled

    def cropped(self, box: Box) -> Placement:
        return self if self.is_resized else replace(self, source=box, target=box)

    def spacing(self, layout: FileLayout, predictions: ArrayFile, image: ArrayFile | None) -> tuple[float, ...] | None:
        """The voxel size on the grid, in millimetres."""
        geometry_file = layout.open_geometry_file(predictions)
        if image:
            geometry_file, image = infer_units(geometry_file, image)
        prediction_spacing = layout.own_spacing(predictions, geometry_file)
        of_image = layout.image_spacing(image, self.grid) if image else None
        if prediction_spacing is None or not self.is_resized:
            return prediction_spacing or of_image
        return of_image or tuple((np.array(prediction_spacing) * _shape(self.source) / self.size).tolist())

    def resized_affine(self, affine: Array) -> Array:
        """The predictions' affine for the grid, such that the field of view stays."""
        scale, to_source = (np.array(_shape(self.source)) / self.size)[:3], np.eye(4)
        to_source[range(len(scale)), range(len(scale))] = scale
        to_source[: len(scale), 3] = (scale - 1) / 2
        return affine @ to_source


def place(
    layout: FileLayout, file: ArrayFile, image: ArrayFile, upsample: bool | None, *, use_affines: bool
) -> Placement:
    """`upsample` allows or forbids resizing. Unset, only a 2-D network's stride is undone."""
    count, _, *sizes = layout.shape_of(file)
    spatial, shape = tuple(sizes), layout.turned_shape(image)
    matrix = _voxel_matrix(file, image) if use_affines and not layout.reversed_formats else None
    if squeezed(shape) == squeezed(file.shape if layout.labels_have_channels else (count, *spatial)):
        if matrix is None or not image.has_geometry or _is_same_grid(matrix, spatial, file):
            return Placement.whole(spatial, spatial)
        _check_orientation(file, image)
        return _crop(matrix, spatial, spatial, image)
    grid = None if layout.labels_have_channels else _grid(spatial, shape[count > 1 :])
    if grid is None or count not in (1, shape[0]):
        raise ValueError(shape_mismatch(file, image, nnunet=bool(layout.nnunet)))
    may_resize = upsample or (upsample is None and _stride(spatial, grid) is not None)
    if matrix is not None and _is_shifted(matrix):
        if upsample:
            raise ValueError(f"its affine shows a crop of {image.path}, which upsample=True would stretch.")
        return _crop(matrix, spatial, grid, image)
    if matrix is not None and not _has_same_voxels(matrix):
        if not _covers(matrix, spatial, grid):
            raise _unplaced(image)
        if may_resize:
            is_plain = len(grid) > 3 or _covers(matrix, spatial, grid, slack=_SLACK)
            return replace(Placement.whole(spatial, grid), to_source=None if is_plain else np.linalg.inv(matrix))
    elif may_resize:
        return Placement.whole(spatial, grid)
    elif matrix is not None and sorted(grid) != sorted(spatial):
        if upsample is False:
            return _crop(matrix, spatial, grid, image)
        # Some writers copy the image's affine to logits of another size.
        raise ValueError(
            f"it has the affine of {image.path} but another shape. If it is a crop at that image's corner, pass "
            "upsample=False (in apply, upsample=1); if it covers the whole image, upsample=True."
        )
    raise ValueError(shape_mismatch(file, image, nnunet=bool(layout.nnunet)))


def under_each_order(
    orders: Sequence[frozenset[str]], read: Callable[[frozenset[str]], tuple[FileLayout, Iterable[Placement]]]
) -> list[tuple[FileLayout, list[Placement]]]:
    """The layout and placements for each order of the axes under which every case fits. Resizing is the last resort."""
    readings, failures = [], []
    for order in orders:
        placed: list[Placement] = []
        try:
            layout, placements = read(order)
            placed += placements
            readings.append((layout, placed))
        except ValueError as error:
            failures.append((len(placed), error))
    if not readings:
        # The order that fits most cases is the likely one.
        raise max(failures, key=lambda failure: failure[0])[1]
    return [(layout, placed) for layout, placed in readings if not any(one.is_resized for one in placed)] or readings


def are_crops(files: Sequence[ArrayFile], images: Sequence[ArrayFile]) -> bool:
    """Whether some case is a crop that does not start at its image's corner. One that does is then a crop too."""
    return any(matrix is not None and _is_shifted(matrix) for matrix in map(_voxel_matrix, files, images, strict=True))


def is_same_view(layout: FileLayout, file: ArrayFile, image: ArrayFile) -> bool:
    """Whether the predictions are a smaller copy of the whole image, by their affine or else their proportions."""
    spatial = layout.shape_of(file)[2:]
    if (grid := _grid(spatial, layout.turned_shape(image))) is None:
        return False
    if (matrix := _voxel_matrix(file, image)) is not None:
        return not _has_same_voxels(matrix)
    small, large = squeezed(spatial), squeezed(grid)
    factor = round(large[0] / small[0])
    return factor > 1 and all(abs(a * factor - b) < factor for a, b in zip(small, large, strict=True))


def _shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def _grid(spatial: Shape, shape: Shape) -> Shape | None:
    """An image's sizes on the predictions' axes. Either can have further axes of length 1."""
    if len(squeezed(shape)) != len(squeezed(spatial)):
        return None
    sizes = iter(squeezed(shape))
    return tuple(next(sizes) if size > 1 else 1 for size in spatial)


def _stride(small: Shape, large: Shape) -> int | None:
    """The stride of a 2-D network whose logits have the `small` size, as SegFormer's 4."""
    fits = (stride for stride in _STRIDES if small == tuple(math.ceil(size / stride) for size in large))
    return next(fits, None) if len(squeezed(large)) == 2 else None


def _voxel_matrix(file: ArrayFile, image: ArrayFile) -> Array | None:
    """From the predictions' indices to the image's."""
    if image.affine is None or not file.has_geometry or not abs(np.linalg.det(image.affine)) > 0:
        return None
    affines: list[Array] = [array_file.affine for array_file in infer_units(image, file)]
    return np.linalg.solve(affines[0], affines[1])


def _has_same_voxels(matrix: Array) -> bool:
    return np.allclose(matrix[:3, :3], np.eye(3), atol=_SLACK / 100)


def _is_shifted(matrix: Array) -> bool:
    return _has_same_voxels(matrix) and not np.allclose(matrix[:3, 3], 0, atol=_SLACK)


def _is_same_grid(matrix: Array, spatial: Shape, file: ArrayFile) -> bool:
    """Whether no voxel is half a voxel from its place. If the predictions' origin is zero, their writer dropped it."""
    last = np.array([*spatial, 1, 1][:3]) - 1
    has_origin = np.asarray(file.affine)[:3, 3].any()
    drift = abs(matrix[:3, :3] - np.eye(3)) @ last + (abs(matrix[:3, 3]) if has_origin else 0)
    return bool((drift[last > 0] < 0.5).all())


def _covers(matrix: Array, spatial: Shape, grid: Shape, slack: float | None = None) -> bool:
    """Whether the predictions' faces lie on the image's: within `slack` voxels, or else within one of the coarser."""
    axes = min(len(spatial), 3)
    linear, offset = matrix[:axes, :axes], matrix[:axes, 3]
    scale = np.diag(linear)
    start = offset - scale / 2 + 0.5
    gaps = abs(np.stack([start, start + scale * spatial[:axes] - grid[:axes]]))
    allowed = np.maximum(scale, 1) + _SLACK if slack is None else slack
    return np.allclose(linear, np.diag(scale), atol=_SLACK) and bool((gaps <= allowed).all())


def _crop(matrix: Array, spatial: Shape, grid: Shape, image: ArrayFile) -> Placement:
    offset = matrix[: len(spatial), 3]
    if len(spatial) > 3 or not _has_same_voxels(matrix) or not np.allclose(offset, np.rint(offset), atol=_SLACK):
        raise _unplaced(image)
    starts = np.rint(offset).astype(int).tolist()
    target = tuple(slice(max(at, 0), min(at + size, end)) for at, size, end in zip(starts, spatial, grid, strict=True))
    # Padding can stick out of the image, but not by half.
    if (2 * np.array(_shape(target)) <= np.minimum(spatial, grid)).any():
        raise _unplaced(image)
    source = tuple(slice(part.start - at, part.stop - at) for part, at in zip(target, starts, strict=True))
    return Placement(grid, source, target)


def _unplaced(image: ArrayFile) -> ValueError:
    return ValueError(
        f"its affine shows that it is neither a crop of {image.path} nor a resized copy. Bring it back to that grid, "
        "as MONAI's Invertd does. If only a header is wrong, pass check_axes=False."
    )


def _check_orientation(file: ArrayFile, image: ArrayFile) -> None:
    from nibabel.orientations import aff2axcodes

    own, other = ("".join(map(str, aff2axcodes(one.affine))) for one in (file, image))
    if own != other:
        raise ValueError(
            f"its orientation is {own}, but that of {image.path} is {other}. Save both in one orientation; "
            "if only a header is wrong, pass check_axes=False."
        )
