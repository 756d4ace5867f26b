"""The sample as pairs of a top class and a rival, laid out so that one batched product gives all their logits."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.pieces import blocks, run_length
from calibrant.engine.threads import run_all
from calibrant.engine.tiles import Tile, weights_of
from calibrant.softmax.fit.objective import blocking
from calibrant.softmax.spatial.features import FEW_CLASSES, MATRIX, PairWeights, feature_count, near_features
from calibrant.softmax.spatial.neighbourhood import MEANS, Neighbourhood
from calibrant.softmax.spatial.sample import CLASS, LOG_WEIGHT

_LONGEST_CHUNK = 256


class PairSums(NamedTuple):
    """Sums over a tile's pairs, by top class, by rival, and by both if there are few classes."""

    by_top: Array
    by_rival: Array
    by_pair: Array | None


class PairTile:
    """Some voxels of the sample. Their pairs are sorted by their two classes, and cut into chunks of one length.

    Attributes:
        features: (chunks, features, length). The last chunk of two classes is padded.
        slots: (rivals, voxels): where each pair lies among the chunks' (chunks * length) places.
        rows: (1 + rivals, voxels): the classes, with the top one first.
        ratios: (classes, voxels): the tempered probabilities over the top one.
        truth: The row of each voxel's true class.
    """

    def __init__(self, tile: Tile, around: Neighbourhood) -> None:
        self.classes, self.weight = len(tile.values), weights_of(tile)
        rows, gaps = tile.context[:, CLASS].astype(np.intp), around.gaps(tile.values)
        self.rows = rows
        self.truth = (rows == tile.targets).argmax(axis=0)
        self.log_weights = tile.context[:, LOG_WEIGHT]
        self.ratios, self.targets = np.exp(gaps), tile.targets
        self._lay_out(rows[0] * self.classes + rows[1:])
        own_gaps = np.take_along_axis(gaps, rows[1:], axis=0)
        means = tile.context[1:, :MEANS].swapaxes(0, 1)
        self._fill(
            own=[*near_features(list(means), around.log_floor), own_gaps, np.exp(own_gaps)],
            shared=[*tile.context[0, :MEANS], np.ones(tile.size, np.float32), *gaps[: self._matrix_size]],
        )

    @property
    def nbytes(self) -> int:
        return int(self.features.nbytes)

    def left_out(self, absent: Array) -> PairTile:
        """Without these classes, which no target has."""
        tile = copy.copy(self)
        tile.log_weights = self.log_weights + blocking(absent, self.log_weights)[self.rows, 0]
        return tile

    def logits(self, weights: PairWeights) -> Array:
        """(1 + rivals, voxels)."""
        of_chunks = np.repeat(weights.of(self._top, self._rival), self._chunk_counts, axis=0)
        logits = np.zeros((1 + len(self.slots), self.slots.shape[1]), np.float32)
        (of_chunks[:, None] @ self.features).take(self.slots, out=logits[1:], mode="wrap")
        return logits

    def moments(self, factors: Array) -> PairSums:
        """The sums of each pair's features times its (rivals, voxels) factor."""
        return self._by_classes((self.features @ self._in_chunks(factors)[..., None])[..., 0])

    def curvature(self, factors: Array) -> tuple[Array, PairSums]:
        """The sum over all pairs of their features' outer product times their factor, and the sums of the factors."""
        in_chunks = self._in_chunks(factors)
        scaled = (self.features * np.sqrt(in_chunks)[:, None]).swapaxes(0, 1).reshape(self.features.shape[1], -1)
        return (scaled @ scaled.T).astype(np.float64), self._by_classes(in_chunks.sum(axis=1, keepdims=True))

    @property
    def _matrix_size(self) -> int:
        return feature_count(self.classes) - MATRIX.start

    def _lay_out(self, codes: Array) -> None:
        flat = codes.ravel().astype(np.min_scalar_type(self.classes**2))
        order = np.argsort(flat, kind="stable")
        ordered = flat[order]
        starts = np.flatnonzero(np.concat([[True], ordered[1:] != ordered[:-1]]))
        counts = np.diff(starts, append=len(flat))
        # Padding then adds at most a half.
        self._length = int(np.clip(len(flat) // (2 * len(counts)), 1, _LONGEST_CHUNK))
        self._top, self._rival = np.divmod(ordered[starts].astype(np.intp), self.classes)
        self._chunk_counts = -(-counts // self._length)
        self._first_chunks = np.cumsum(self._chunk_counts) - self._chunk_counts
        self.slots = np.empty(codes.shape, np.intp)
        self.slots.reshape(-1)[order] = np.arange(len(flat)) + np.repeat(
            self._first_chunks * self._length - starts, counts
        )

    def _fill(self, own: Sequence[Array], shared: Sequence[Array]) -> None:
        pair = np.zeros((self._chunk_counts.sum(), self._length), np.intp)
        pair.reshape(-1)[self.slots.ravel()] = np.arange(self.slots.size)
        voxel = pair % self.slots.shape[1]
        self.features = np.empty((len(pair), len(own) + len(shared), self._length), np.float32)
        for column, feature in enumerate([*own, *shared]):
            self.features[:, column] = np.ravel(feature).take(pair if column < len(own) else voxel, mode="wrap")

    def _in_chunks(self, factors: Array) -> Array:
        result = np.zeros((len(self.features), self._length), np.float32)
        result.reshape(-1)[self.slots] = factors
        return result

    def _by_classes(self, of_chunks: Array) -> PairSums:
        of_pairs = np.add.reduceat(of_chunks, self._first_chunks, dtype=np.float64)
        width = of_pairs.shape[1]
        if self.classes <= FEW_CLASSES:
            by_pair = np.zeros((self.classes, self.classes, width))
            by_pair[self._top, self._rival] = of_pairs
            return PairSums(by_pair.sum(axis=1), by_pair.sum(axis=0), by_pair)
        cells = (rows[:, None] * width + np.arange(width) for rows in (self._top, self._rival))
        by_top, by_rival = (np.bincount(cell.ravel(), of_pairs.ravel(), self.classes * width) for cell in cells)
        return PairSums(by_top.reshape(-1, width), by_rival.reshape(-1, width), None)


def pair_tiles(sample: Tile, around: Neighbourhood) -> tuple[list[PairTile], Array]:
    """Tiles that fit the cache and have few top classes each, and the order in which they hold the sample's voxels."""
    order = np.argsort(sample.context[0, CLASS], kind="stable")
    numbers_each = (len(sample.context) - 1) * feature_count(len(sample.values))
    runs = blocks(order.shape, run_length(sample.values, numbers_each))
    return run_all(lambda run: PairTile(sample.take(order[run]), around), runs), order
