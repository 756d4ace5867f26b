"""The voxels of some pieces that count, side by side, for problems with one class a voxel."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_rows, beside, cast, is_float, is_tensor, namespace, to_numpy
from calibrant.backend.operations import gather, top_class
from calibrant.core.errors import listing
from calibrant.engine.pieces import Piece
from calibrant.engine.places import places_of
from calibrant.inputs.checks import as_mask, both, counted_positions
from calibrant.inputs.raters import SHARES_SLACK, UNRATED


@dataclass(frozen=True, eq=False)
class Tile:
    """Every array has voxels on its last axis."""

    values: Array  # (C, n), as given, in float32 or float64
    targets: Array = None
    weight: Array | None = None
    units: Array | None = None  # the row, case or group of each voxel
    context: Array = None  # whatever a caller computed from each voxel's neighbourhood or place
    places: Array = None

    @property
    def size(self) -> int:
        return int(self.values.shape[-1])

    def take(self, index: Array) -> Tile:
        """Some voxels, by a slice or by their positions."""
        if isinstance(index, slice):
            return Tile(*(None if array is None else array[..., index] for array in self._arrays()))
        return Tile(*(None if array is None else gather(array, index) for array in self._arrays()))

    def _arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]


def join(tiles: Sequence[Tile]) -> Tile:
    if len(tiles) == 1:
        return tiles[0]
    xp = namespace(tiles[0].values)
    if any(tile.weight is not None for tile in tiles):
        tiles = [replace(tile, weight=weights_of(tile)) for tile in tiles]
    by_field = zip(*(tile._arrays() for tile in tiles), strict=True)
    return Tile(*(None if arrays[0] is None else xp.concat(arrays, axis=-1) for arrays in by_field))


def weights_of(tile: Tile) -> Array:
    xp = namespace(tile.values)
    return xp.ones(tile.size, dtype=xp.float32, device=tile.values.device) if tile.weight is None else tile.weight


def read_mask(piece: Piece) -> Array | None:
    """The piece's mask as booleans, shaped like the piece."""
    return None if piece.batch.mask is None else as_mask(piece.read(piece.batch.mask)[0])


def read_counted(piece: Piece, is_labelled: Array | None = None) -> tuple[Array | None, Array | None]:
    """The positions of the piece's voxels that count, or None if all do, and the weights of all its voxels."""
    mask = read_mask(piece)
    flags = is_labelled if mask is None else both(is_labelled, mask.reshape(-1))
    weight = None if piece.batch.weight is None else cast(piece.flat(piece.batch.weight)[0], "float32")
    return counted_positions(flags, weight), weight


@dataclass(frozen=True)
class TileReader:
    ignore_index: int | None = None
    units: Callable[[Piece], Array] | None = None
    context: Callable[[Piece], Array | None] | None = None
    with_places: bool = False

    def __call__(self, pieces: Sequence[Piece]) -> Tile:
        return join([self.read(piece)[0] for piece in pieces])

    def read(self, piece: Piece) -> tuple[Tile, Array | None]:
        """The voxels that count, and their positions as `read_labels` gives them."""
        kept, targets, weight = read_labels(piece, self.ignore_index)
        values = piece.flat(piece.batch.predictions)
        units = None if self.units is None else beside(self.units(piece), values)
        context = None if self.context is None else self.context(piece)
        tile = Tile(values, None, None, units, context, places_of(piece) if self.with_places else None)
        tile = tile if kept is None else tile.take(kept)
        return replace(tile, values=as_rows(tile.values), targets=targets, weight=weight), kept


def read_labels(piece: Piece, ignore_index: int | None) -> tuple[Array | None, Array, Array | None]:
    """The positions of the voxels that count, unless that is all of them, with their classes and their weights.

    With several raters or with shares, a voxel comes once for each class that it has any share of.
    """
    batch, shares = piece.batch, None
    if batch.has_soft_targets:
        counted, weight = read_counted(piece)
        (kept, targets, shares), are_all_classes = _votes(piece, counted, ignore_index), False
    else:
        targets = piece.flat(batch.targets)[0]
        are_all_classes = _in_range(targets, batch.classes)
        ignored = [
            one for one in (ignore_index, batch.ignore_index) if not are_all_classes or one in range(batch.classes)
        ]
        is_labelled = _is_none_of(targets, ignored)
        if is_float(targets) and not are_all_classes:
            is_labelled = both(is_labelled, ~namespace(targets).isnan(targets))
        kept, weight = read_counted(piece, is_labelled)
        targets = targets if kept is None else gather(targets, kept)
    if not are_all_classes and len(targets) and not _in_range(targets, batch.classes):
        raise _bad_target(to_numpy(targets), batch.classes)
    weight = weight if weight is None or kept is None else gather(weight, kept)
    if shares is not None:
        weight = shares if weight is None else shares * weight
    return kept, cast(targets, "uint8" if batch.classes < 256 else "int32"), weight


def read_raters(piece: Piece, ignore_index: int | None) -> tuple[Array, Array]:
    """The targets as (raters, channels, voxels), and which of them are given."""
    targets = piece.flat(piece.batch.targets)
    targets = targets.reshape(piece.batch.raters, -1, targets.shape[1])
    return targets, both(_is_none_of(targets, [UNRATED, ignore_index, piece.batch.ignore_index]), targets == targets)


def read_hard_targets(piece: Piece, ignore_index: int | None, *, per_label: bool) -> tuple[Array, Array]:
    """For what needs one label for each voxel: the targets as (channels, voxels), and which of them are given.

    Of several raters, the first who has labelled a voxel speaks for it, and of shares the largest does.
    """
    batch = piece.batch
    if batch.raters:
        targets, is_given = read_raters(piece, ignore_index)
        first = targets[-1]
        for rater in reversed(range(batch.raters - 1)):
            first = namespace(first).where(is_given[rater], targets[rater], first)
        return first, namespace(first).any(is_given, axis=0)
    targets = piece.flat(batch.targets)
    is_given = targets == targets
    if batch.has_shares and per_label:
        return cast(targets > 0.5, "int8"), is_given
    if batch.has_shares:
        return top_class(targets)[None], (targets.sum(0) > 0)[None]
    return targets, both(_is_none_of(targets, [ignore_index, batch.ignore_index]), is_given)


def _is_none_of(targets: Array, values: Sequence[int | None]) -> Array | None:
    """None, for true everywhere, if there is no value."""
    flags = None
    for value in set(values) - {None}:
        flags = both(flags, differs(targets, value))
    return flags


def _votes(piece: Piece, counted: Array | None, ignore_index: int | None) -> tuple[Array, Array, Array]:
    """The positions in rising order, the classes and the shares of all labels that the `counted` voxels have."""
    if piece.batch.has_shares:
        shares = cast(piece.flat(piece.batch.targets), "float32")
        shares, targets = _checked_shares(shares if counted is None else gather(shares, counted)), None
    else:
        arrays = (
            one[:, 0] if counted is None else gather(one[:, 0], counted) for one in read_raters(piece, ignore_index)
        )
        targets, is_given = arrays
        shares = _shares_of_raters(targets, is_given)
    voxels, rows = namespace(shares).nonzero(shares.T > 0)
    positions = voxels if counted is None else counted[voxels]
    return positions, rows if targets is None else targets[rows, voxels], shares[rows, voxels]


def _shares_of_raters(targets: Array, is_given: Array) -> Array:
    """Raters who agree pool their shares with the first of them."""
    votes = cast(is_given, "float32")
    for rater, earlier in itertools.combinations(reversed(range(len(targets))), 2):
        moved = votes[rater] * (is_given[earlier] & (targets[earlier] == targets[rater]))
        votes[earlier] += moved
        votes[rater] -= moved
    return votes / votes.sum(0).clip(1, None)


def _checked_shares(shares: Array) -> Array:
    """With a sum of exactly 1, or of 0 where a voxel has no label."""
    xp, sums = namespace(shares), shares.sum(0)
    is_labelled = (sums == sums) & xp.any(shares != 0, axis=0)
    if bool((is_bad := is_labelled & ((abs(sums - 1) > SHARES_SLACK) | xp.any(shares < 0, axis=0))).any()):
        found = listing(f"{share:g}" for share in to_numpy(shares[:, is_bad][:, 0]))
        raise ValueError(f"The classes' shares must not be negative, and must sum to 1, but some are {found}.")
    return xp.where(is_labelled, shares / sums, 0.0)


def differs(targets: Array, value: Any) -> Array:
    # torch would wrap the number into a narrow dtype.
    return (cast(targets, "int64") if is_tensor(targets) and not is_float(targets) else targets) != value


def _in_range(targets: Array, classes: int) -> bool:
    if isinstance(targets, np.ndarray) and targets.dtype.kind == "i" and targets.itemsize > 2:
        # Read as unsigned, negative numbers are huge, which saves looking for the minimum.
        return bool(targets.view(targets.dtype.str.replace("i", "u")).max() < classes)
    if not (float(targets.min()) >= 0 and float(targets.max()) < classes):
        return False
    return not is_float(targets) or bool((targets == namespace(targets).round(targets)).all())


def _bad_target(targets: Any, classes: int) -> ValueError:
    if (fractional := targets != np.round(targets)).any():
        return ValueError(f"targets must be whole class indices, but has the value {targets[fractional][0]:g}.")
    value = f"{targets[(targets < 0) | (targets >= classes)][0]:g}"
    return ValueError(
        f"targets has the value {value}, but predictions has {classes} classes (0 to {classes - 1}). "
        f"If {value} marks unlabelled pixels, pass ignore_index={value}."
        " If it is a class, number the classes as the channels are; the background needs a channel too."
    )
