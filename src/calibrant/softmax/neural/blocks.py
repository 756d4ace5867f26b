"""Draw the blocks that the network is trained on: all the data if it is small, and else those with most doubt."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array, to_numpy
from calibrant.backend.softmax import log_softmax
from calibrant.engine.dataset import Dataset, Tiling
from calibrant.engine.pieces import Piece, blocks
from calibrant.engine.places import find_places
from calibrant.engine.tiles import read_labels, weights_of
from calibrant.softmax.fit.data import FitData
from calibrant.softmax.neural.maps import as_network_sees, given_shape, read_logs
from calibrant.softmax.spatial.maps import SpatialMap

_KEPT_BYTES = 240_000_000
# Each class takes two float16s and each channel of the image one. These are for a voxel's label, weight and attention.
_OTHER_BYTES = 13
# With many classes, blocks get smaller, so that they still come from enough cases.
_FEWEST_BLOCKS, _MOST_BLOCKS = 48, 600
_BLOCK_VOXELS = (4096, 180_000)
_FARTHEST_LOGIT = 30.0
# Even a voxel that the model is sure of is drawn as if it had this doubt.
_LEAST_DOUBT = 0.002


@dataclass(frozen=True, eq=False)
class Block:
    """Part of one case. Each array is (channels, *axes), as the network sees it.

    Attributes:
        place: The number of its case, and its own number within that.
        logs: The tempered log-probabilities.
        base: The base's logits, which are zero for the top class.
        weight: Zero where a voxel has no label.
    """

    place: tuple[int, int]
    unit: int
    spacing: tuple[float, ...] | None
    logs: Array
    base: Array
    image: Array | None
    counts: Array
    top: Array
    targets: Array
    weight: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.logs.shape[1:])


def attention(logs: Array) -> Array:
    """How often each voxel should be trained on. It must not depend on the labels, or it would bias the network."""
    return 1 + _LEAST_DOUBT - np.exp(logs.max(axis=0).astype(np.float32))


def draw_blocks(data: FitData, dataset: Dataset, base: SpatialMap, seed: int) -> list[Block]:
    """Only from the cases that the sample has."""
    sample, info = data.survey.sample, data.survey.info
    importance = weights_of(sample) * attention(log_softmax(base.neighbourhood.gaps(sample.values)))
    room = _KEPT_BYTES / (4 * info.classes + 2 * max(info.image_channels) + _OTHER_BYTES)
    largest = int(np.clip(room / _FEWEST_BLOCKS, *_BLOCK_VOXELS))
    voxels = min(largest, info.voxels / info.cases)
    wanted = min(room / voxels, _MOST_BLOCKS)
    scale = math.inf if info.voxels / voxels <= wanted else wanted / importance.sum()
    unmixed_base = replace(base, keeps=None, hedge=0.0, volume_model=None)
    read = functools.partial(_read_block, unmixed_base, data.ignore_index, data.survey.unit)
    draw = _Draw(sample.places, importance, scale, largest, seed, read, max(info.dimensions))
    return sorted(dataset.sum(Tiling(tuple), draw), key=lambda block: block.place)


@dataclass(frozen=True, eq=False)
class _Draw:
    """Each block is drawn by the piece that holds its first voxel, with a chance of `scale` times its importance."""

    places: Array
    importance: Array
    scale: float
    voxels: int
    seed: int
    read: functools.partial[Block]
    dimensions: int  # of the network; cases with fewer are skipped

    def __call__(self, pieces: Sequence[Piece]) -> list[Block]:
        return [
            block
            for piece in pieces
            if piece.batch.dimensions == self.dimensions
            for row in range(piece.index[0].start, piece.index[0].stop)
            for block in self._of_case(piece, row)
        ]

    def _of_case(self, piece: Piece, row: int) -> list[Block]:
        batch, drawn = piece.batch, []
        for number, (_, *given) in enumerate(blocks((1, *given_shape(batch)), self.voxels, compact=True)):
            spatial = given[::-1] if batch.turned else given
            if not all(own.start <= part.start < own.stop for own, part in zip(piece.index[1:], spatial, strict=True)):
                continue
            block, place = replace(piece, index=(slice(row, row + 1), *spatial)), (batch.first + row, number)
            importance = self.importance[find_places(block, self.places)[0]].sum()
            if importance > 0 and np.random.default_rng([self.seed, *place]).random() < self.scale * importance:
                drawn.append(self.read(block, place))
        return drawn


def _read_block(base: SpatialMap, ignore_index: int | None, unit: float, piece: Piece, place: tuple[int, int]) -> Block:
    batch, voxels = piece.batch, math.prod(piece.shape)
    values, logs, is_usable = read_logs(base.neighbourhood, piece)
    logits = base.logits(values, base.read_around(piece)(piece)).clip(-_FARTHEST_LOGIT, _FARTHEST_LOGIT)
    targets, weight = _one_label_each(piece, ignore_index, place)

    def kept_as(array: Array, dtype: type | np.dtype[np.generic]) -> Array:
        return as_network_sees(batch, to_numpy(array).reshape(-1, *piece.shape))[0].astype(dtype, order="C")

    classes = np.min_scalar_type(-batch.classes)
    spacing = batch.spacing and tuple(
        step for step, size in zip(batch.spacing, given_shape(batch), strict=True) if size > 1
    )
    return Block(
        place,
        batch.units(piece.index[0]).item(),
        spacing,
        logs=kept_as(logs, np.float16),
        base=kept_as(logits, np.float16),
        image=None if batch.image is None else kept_as(piece.read(batch.image), np.float16),
        counts=kept_as(np.ones(voxels) if is_usable is None else is_usable, bool),
        top=kept_as(to_numpy(values).argmax(axis=0), classes),
        targets=kept_as(targets, classes),
        weight=kept_as(weight / unit, np.float32),
    )


def _one_label_each(piece: Piece, ignore_index: int | None, seed: Sequence[int]) -> tuple[Array, Array]:
    """For all of a block's voxels, a label and its weight. Of several labels, one is drawn by their shares."""
    voxels, (kept, labels, shares) = math.prod(piece.shape), read_labels(piece, ignore_index)
    positions = np.arange(voxels) if kept is None else to_numpy(kept)
    shares = np.ones(len(positions)) if shares is None else to_numpy(shares)
    # Each label arrives after a random time, sooner if its share is larger, and the first one wins.
    times, first = np.random.default_rng(seed).exponential(1 / shares), np.full(voxels, np.inf)
    np.minimum.at(first, positions, times)
    has_won, targets = times == first[positions], np.zeros(voxels, np.int32)
    targets[positions[has_won]] = to_numpy(labels)[has_won]
    return targets, np.bincount(positions, shares, voxels)
