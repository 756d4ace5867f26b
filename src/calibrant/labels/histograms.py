"""Fine histograms that stand in for a label's cells where there are too many to keep or to revisit."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, exact_float, is_tensor, namespace, to_numpy
from calibrant.backend.operations import tally
from calibrant.backend.tails import LOG_ZERO, logit
from calibrant.core.errors import NothingCountsError
from calibrant.engine.dataset import Dataset, LocalDataset, Tiling
from calibrant.engine.folds import FOLDS, fold_of
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, blocks
from calibrant.engine.threads import sum_over
from calibrant.inputs.checks import TOLERANCE, is_unit_range
from calibrant.labels.reading import MASKED_SCORE, LabelReader
from calibrant.labels.table import MISSING, LabelTable, concatenate

# A mask value such as -1e4 lies below the other scores by at least this multiple of their range.
MASK_DISTANCE = 10
_PROBES = 256
_QUANTILES = np.array([0.1, 0.5, 0.9])
_STREAM_CELLS = 1 << 21
_STREAM_BINS = (512, 16_384)


@dataclass(frozen=True, eq=False)
class Ranges:
    """Where each label's scores lie. The inner ends exclude exact zeros and ones, and scores below `LOG_ZERO`."""

    low: Array
    high: Array
    inner_low: Array
    inner_high: Array
    probes: tuple[Array, ...]  # (L, few) arrays of evenly spaced cells

    def __add__(self, other: Ranges) -> Ranges:
        return Ranges(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            np.minimum(self.inner_low, other.inner_low),
            np.maximum(self.inner_high, other.inner_high),
            self.probes + other.probes,
        )

    def select(self, labels: Array) -> Ranges:
        probes = tuple(chunk[labels] for chunk in self.probes)
        return Ranges(self.low[labels], self.high[labels], self.inner_low[labels], self.inner_high[labels], probes)

    def compute_mask_threshold(self) -> Array:
        """Return the score below which each label's cells are masked: far below the others, with a sigmoid of 0."""
        has_gap = (self.inner_low > LOG_ZERO / 2) & (self.inner_low < self.high)
        threshold = np.minimum(self.inner_low - MASK_DISTANCE * (self.high - self.inner_low), LOG_ZERO)
        return np.where(has_gap, np.maximum(threshold, MASKED_SCORE), MASKED_SCORE)

    def bulk(self, *, of_logits: bool) -> tuple[Array, Array]:
        """A robust centre and spread of the unmasked scores, or of their logits."""
        probes = np.sort(np.concat(self.probes, axis=1), axis=1)
        threshold = self.compute_mask_threshold()
        masked_counts = np.count_nonzero(probes < threshold[:, None], axis=1, keepdims=True)
        columns = masked_counts + (_QUANTILES * (probes.shape[1] - masked_counts)).astype(np.intp)
        points = np.take_along_axis(probes, np.minimum(columns, probes.shape[1] - 1), axis=1).T.astype(np.float64)
        low = np.where(self.low < threshold, np.minimum(self.inner_low, self.high), self.low)
        points = np.where(points < threshold, low, points)
        ends = np.stack([low, self.high])
        if of_logits:
            inner = logit(np.clip([self.inner_low, self.inner_high], 1e-300, 1 - 1e-16))
            ends, points = (np.clip(logit(values), inner.min(0) - 1, inner.max(0) + 1) for values in (ends, points))
        spread, eighth = points[2] / 2.56 - points[0] / 2.56, ends[1] / 8 - ends[0] / 8
        # Background can fill all three probes, so the range has a say, but an outlier has not.
        spread = np.where(spread > 0, np.maximum(spread, np.minimum(eighth, 8 * spread)), eighth)
        return points[1], np.where(spread > 1e-300, spread, 1)


def ranges_of(table: LabelTable, step: int | None = None) -> Ranges | None:
    if not table.size:
        return None
    xp, scores = namespace(table.scores), table.scores
    low, high = (to_numpy(end(scores, axis=1)).astype(np.float64) for end in (xp.min, xp.max))
    inner_low, inner_high = low.copy(), high.copy()
    for label in np.flatnonzero((low <= 0) & (low >= -TOLERANCE)).tolist():
        inner_low[label] = float((scores[label] + (scores[label] <= 0)).min())
    for label in np.flatnonzero(low < LOG_ZERO).tolist():
        inner_low[label] = float(xp.where(scores[label] < LOG_ZERO, math.inf, scores[label]).min())
    for label in np.flatnonzero(high >= 1).tolist():
        inner_high[label] = float((scores[label] * (scores[label] < 1)).max())
    step = step or max(table.size // _PROBES, 1)
    probes = to_numpy(scores[:, min(step, table.size) // 2 :: step]).copy()
    # A label that has no cell here must not widen the range.
    empty = to_numpy(xp.max(table.targets, axis=1)) < 0
    low[empty] = inner_low[empty] = np.inf
    high[empty] = inner_high[empty] = -np.inf
    return Ranges(low, high, inner_low, inner_high, (probes,))


def ranges_of_scores(scores: Array) -> Ranges:
    """For (L, n) scores, of which there are some and all count."""
    ranges = ranges_of(LabelTable(scores, np.zeros((len(scores), 1), np.int8)))
    assert ranges is not None
    return ranges


@dataclass(frozen=True, eq=False)
class Grid:
    """Bins that are narrowest at the centre of each label's scores, and reach any distance from it."""

    ranges: Ranges
    bins: int
    folds: int

    @functools.cached_property
    def _placing(self) -> tuple[bool, Array, Array]:
        of_logits = bool(is_unit_range(self.ranges.low, self.ranges.high).all())
        return of_logits, *self.ranges.bulk(of_logits=of_logits)

    def sums(self, table: LabelTable, labels: slice = slice(None)) -> dict[int, tuple[Array, Array]] | None:
        """The weight and the summed score in each (label, fold, target, bin), under the first label's number."""
        if not table.size:
            return None
        of_logits, centre, spread = self._placing
        xp, scores = namespace(table.scores), table.scores
        centre, spread = (beside(values[labels, None], scores, exact_float(scores)) for values in (centre, 2 * spread))
        place = xp.clip(logit(scores), LOG_ZERO, -LOG_ZERO) if of_logits else scores + 0
        place -= centre
        spread = abs(place) + spread
        place /= spread
        place *= self.bins / 2 - 0.01
        place += self.bins / 2
        index = cast(place, "int32")
        slot = cast(table.targets, "int32")
        slot += beside(np.arange(len(table))[:, None] * 3 * self.folds + 1, scores, np.int32)
        if self.folds > 1:
            slot += cast(3 * fold_of(table.units), "int32")
        slot *= self.bins
        index += slot
        index, size = cast(index, "int64").reshape(-1), len(table) * self.folds * 3 * self.bins
        weight = None if table.weight is None else xp.broadcast_to(table.weight, scores.shape).reshape(-1)
        flat = scores.reshape(-1) if weight is None else cast(scores.reshape(-1), "float64") * weight
        counted = (tally(index, size, weight), tally(index, size, flat))
        mass, summed = (one.reshape(len(table), self.folds, 3, self.bins)[:, :, 1:] for one in counted)
        return {labels.start or 0: (mass, summed)}

    def table(self, sums: dict[int, tuple[Array, Array]]) -> LabelTable:
        """Each bin becomes two weighted cells, one for each target, at the mean score of the bin."""
        mass, summed = (np.concat([to_numpy(sums[first][part]) for first in sorted(sums)]) for part in (0, 1))
        low, high = (np.nan_to_num(end, posinf=0.5, neginf=0.5)[:, None] for end in (self.ranges.low, self.ranges.high))
        means = np.clip(summed.sum(axis=(1, 2)) / np.maximum(mass.sum(axis=(1, 2)), 1e-300), low, high)
        used = np.flatnonzero(mass.any(axis=0))
        weight = mass.reshape(len(mass), -1).take(used, axis=1).astype(np.float64)
        fold, target, place = np.unravel_index(used, mass.shape[1:])
        targets = np.where(weight > 0, target.astype(np.int8), np.int8(MISSING))
        # These units are dealt back to the folds that they came from.
        return LabelTable(means.take(place, axis=1), targets, weight, np.argsort(fold_of(np.arange(FOLDS)))[fold], True)


def condensed(table: LabelTable, ranges: Ranges, bins: int, folds: int = 1) -> LabelTable:
    """The table's histogram, if that is much smaller than the table."""
    if table.size <= 3 * bins * folds:
        return table
    grid = Grid(ranges, bins, folds)
    if folds > 1 and table.units is None:
        table = replace(table, units=np.arange(table.size))
    tiles = blocks(table.scores.shape, SMALL_TILE_NUMBERS // 2)
    return grid.table(sum_over(tiles, lambda index: grid.sums(table.part(*index), index[0])))


def collect(data: Dataset, reader: LabelReader, memory: int, folds: int = 1) -> tuple[LabelTable, Ranges]:
    """All the cells of a dataset: as they are if they fit the memory budget here, else as a histogram."""
    info = data.info()
    if isinstance(data, LocalDataset) and info.voxels * (10 * info.classes + 32) <= memory:
        tables = data.sum(Tiling(reader), _on_host)
        table = concatenate(tables) if tables else None
        if table is not None and (ranges := ranges_of(table)):
            return table, ranges
    elif ranges := data.sum(Tiling(reader), functools.partial(ranges_of, step=math.ceil(info.voxels / _PROBES))):
        grid = Grid(ranges, int(np.clip(_STREAM_CELLS // (info.classes * folds), *_STREAM_BINS)), folds)
        numbers = max(SMALL_TILE_NUMBERS, 3 * grid.bins * folds * info.classes)
        return grid.table(data.sum(Tiling(reader, numbers), grid.sums)), ranges
    raise NothingCountsError("There is no valid cell: mask and sample_weight leave none.")


def _on_host(table: LabelTable) -> Any:
    return [replace(table, **{name: to_numpy(value) for name, value in vars(table).items() if is_tensor(value)})]
