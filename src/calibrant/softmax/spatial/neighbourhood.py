"""Local means of the tempered probabilities, which are zero wherever a class is absent.

Probabilities are floored, and measured from that floor. A class that stays under it has means of exactly zero, so it
is computed only in a box around the voxels where it does not. In a whole-body scan, that skips nearly all the work.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, cast, contiguous, move, namespace, to_numpy
from calibrant.backend.operations import gather, top_class, where_true
from calibrant.backend.shortcuts import add_neighbours, filled_like, lower_bound, positive_part, spare, unshared
from calibrant.backend.softmax import shifted
from calibrant.core.errors import check_number
from calibrant.core.saving import Json, read_numbers
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, TILE_NUMBERS, Index, Piece, overlap, relative
from calibrant.engine.tiles import read_mask
from calibrant.inputs.batches import count_dimensions
from calibrant.inputs.checks import TOLERANCE, both
from calibrant.inputs.spacing.units import match_length_unit
from calibrant.softmax.model.bounds import MASKED_MARGIN
from calibrant.softmax.model.encoding import Encoding

# Three taps at each of these distances, one after the other, make boxes 3, 9 and 27 voxels wide.
STEPS = (1, 3, 9)
WIDTHS = len(STEPS)
# A far finer case than those of the fit more often has a wrong spacing than a right one, and wide means would harm it.
_LONGEST_STEPS = (2, 6, 18)
# One over the floor must fit in float32.
_LOWEST_LOG_FLOOR = -80
# At each width the log of the mean probability, then at each the mean log.
MEANS = 2 * WIDTHS
# A piece is large, so that its halo costs little. Its means take memory only for the classes that are present.
_PIECE_NUMBERS, _PIECE_VOXELS = 40_000_000, 600_000
# A part of it should fit the cache, but also be long enough to pay for a step for each class.
_PART_VOXELS = 16_384


def piece_numbers(classes: int) -> int:
    return min(_PIECE_NUMBERS, classes * _PIECE_VOXELS)


def part_numbers(classes: int) -> int:
    return min(max(classes * _PART_VOXELS, SMALL_TILE_NUMBERS), 2 * TILE_NUMBERS)


class ClassMeans(NamedTuple):
    """The means of one class, in the box of a piece outside which they are all zero."""

    row: int
    box: Index
    means: list[Array]


@dataclass(frozen=True)
class Neighbourhood:
    """How the means are taken.

    Attributes:
        log_floor: The logarithm of the floor.
        lowest_gap: Where gaps are cut off, so that a class which is switched off by a vast logit is no vast feature.
        spacing: The usual one of the fitting data. Widths count in its finest step, and it serves cases that have none.
        dimensions: How many axes longer than one voxel the fitting cases had, if that is known.
        longest_steps: For each width, the most voxels between two taps. Only version 1 files have their own.
    """

    encoding: Encoding
    temperature: float
    log_floor: float
    lowest_gap: float | None
    spacing: tuple[float, ...] | None
    dimensions: tuple[int, ...] | None = None
    longest_steps: tuple[int, ...] = _LONGEST_STEPS

    BUFFERS = ("encoding", "temperature", "log_floor")

    def gaps(self, values: Array) -> Array:
        """The tempered logits less their maximum, as a new array."""
        return self.compute_gaps_and_mask(values)[0]

    def compute_gaps_and_mask(self, values: Array) -> tuple[Array, Array | None]:
        """Return `gaps`, and for each element whether its class is masked. That is None if no class is."""
        gaps = shifted(self.encoding.logits(values))
        gaps = namespace(gaps).multiply(gaps, 1 / self.temperature, out=spare(gaps))
        minimum = lower_bound(gaps)
        is_masked = gaps < -MASKED_MARGIN if minimum < -MASKED_MARGIN else None
        lowest_gap = -MASKED_MARGIN if self.lowest_gap is None else self.lowest_gap
        if minimum < lowest_gap:
            gaps = gaps.clip(lowest_gap, None)
        return gaps, is_masked

    def of_whole(self, predictions: Array, spacing: Sequence[float] | None) -> list[Array]:
        """The means of (C, B, *spatial) predictions in which every voxel counts."""
        heights, steps = self._heights(self.gaps(predictions)), self._steps(spacing, predictions.ndim - 2)
        return list(_local_means(heights, steps, _mean_factors(filled_like(heights[:1], 1), steps), ...))

    def of_piece(self, piece: Piece) -> tuple[Array, Iterator[ClassMeans]]:
        """The piece's top classes, and the means of each class that is present in it or near it."""
        batch = piece.batch
        self.check_dimensions(batch.shape[1:])
        steps = self._steps(batch.spacing, len(batch.shape) - 1)
        if batch.turned:
            steps = [distances[::-1] for distances in steps]
        outer = piece.grown(np.sum(steps, axis=0).tolist())
        top, counts, heights = self._read(outer)
        core = piece.within(outer)
        return contiguous(top[core]), _class_means(heights, counts, steps, core)

    def check_dimensions(self, spatial_shape: Sequence[int]) -> None:
        """An axis of length 1 may count or not: (X, Y, 1) is both a 2-D image and a 3-D scan of one slice."""
        dimensions = count_dimensions(spatial_shape)
        if self.dimensions and not any(dimensions <= count <= len(spatial_shape) for count in self.dimensions):
            raise ValueError(
                f"predictions is {dimensions}-D, but the calibrator reads each voxel's neighbours and was fitted "
                f"in {self.dimensions[-1]}-D. Pass cases like those that it was fitted on, or fit on these."
            )

    def saved(self) -> Json:
        own = {} if self.longest_steps == _LONGEST_STEPS else {"longest_steps": self.longest_steps}
        return own | {
            "temperature": self.temperature,
            "neighbour_floor": self.log_floor,
            "lowest_gap": self.lowest_gap,
            "spacing": self.spacing,
            "dimensions": self.dimensions,
        }

    @classmethod
    def restore(cls, saved: Json, encoding: Encoding) -> Neighbourhood:
        spacing = dimensions = None
        if saved["spacing"] is not None:
            spacing = tuple(read_numbers(saved, "spacing", (None,), 1e-300).tolist())
        if saved["dimensions"] is not None:
            dimensions = tuple(map(int, read_numbers(saved, "dimensions", (None,), 0)))
        check_number("neighbour_floor", saved["neighbour_floor"], _LOWEST_LOG_FLOOR, 0)
        check_number("lowest_gap", saved["lowest_gap"], -math.inf, saved["neighbour_floor"], optional=True)
        temperature = float(read_numbers(saved, "temperature", (), 1e-37))
        longest = read_numbers({"longest_steps": _LONGEST_STEPS} | saved, "longest_steps", (WIDTHS,), 0)
        log_floor, longest_steps = float(saved["neighbour_floor"]), tuple(map(int, longest))
        return cls(encoding, temperature, log_floor, saved["lowest_gap"], spacing, dimensions, longest_steps)

    def _steps(self, spacing: Sequence[float] | None, axes: int) -> list[list[int]]:
        """For each width, the distance in voxels along each axis."""
        if spacing is None and self.spacing and len(self.spacing) == axes:
            spacing = self.spacing
        elif spacing and self.spacing:
            spacing = match_length_unit(spacing, self.spacing)
        finest = min(self.spacing or spacing or (1.0,))
        sizes = spacing or (finest,) * axes
        # Halves round up.
        return [
            [min(round(step * finest / size + 1e-6), longest) for size in sizes]
            for step, longest in zip(STEPS, self.longest_steps, strict=True)
        ]

    def _heights(self, gaps: Array) -> Array:
        """Log-probabilities above the floor. What lies under it has no part in the sum, so its rows may be left out."""
        xp = namespace(gaps)
        above = gaps - self.log_floor
        mass = (xp.exp(positive_part(unshared(above))) - 1).sum(0)
        return positive_part(above - (xp.log(mass + 1) + self.log_floor))

    def _read(self, piece: Piece) -> tuple[Array, Array, dict[int, Array]]:
        """The top classes, 1 where a voxel counts, and for each class that has any, its logs above the floor."""
        like = move(np.empty(0), piece.device)
        xp, shape = namespace(like), piece.shape
        top = xp.zeros(shape, dtype=xp.int64, device=like.device)
        counts = xp.ones(shape, dtype=xp.float32, device=like.device)
        heights: dict[int, Array] = {}
        for part in piece.split(part_numbers(piece.batch.classes)):
            index, (values, is_usable) = part.within(piece), self.usable_values(part)
            logits = self.encoding.logits(values)
            lowest = xp.max(logits, axis=0) + self.log_floor * self.temperature
            if is_usable is not None:
                counts[index] = is_usable.reshape(part.shape)
                lowest[~is_usable] = math.inf
            rows = where_true(xp.any(logits >= lowest, axis=1))
            if not len(rows):
                continue
            values = values if len(rows) == len(values) else values[rows]
            top[index] = gather(rows, cast(top_class(values), "int64")).reshape(part.shape)
            own = self._heights(self.gaps(values)).reshape(-1, *part.shape)
            for row, height in zip(
                to_numpy(rows).tolist(), own if is_usable is None else own * counts[index], strict=True
            ):
                if row not in heights:
                    heights[row] = xp.zeros(shape, dtype=xp.float32, device=like.device)
                heights[row][index] = height
        return top, counts, heights

    def usable_values(self, piece: Piece) -> tuple[Array, Array | None]:
        """With which voxels count, unless all do. A voxel that holds no prediction does not."""
        values, mask = piece.rows(), read_mask(piece)
        xp, are_probs = namespace(values), self.encoding.input_type == "probs"
        is_usable = None if mask is None else mask.reshape(-1)
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(low + high) or (are_probs and low < -TOLERANCE):
            # A logit of -inf is valid beside a finite one.
            is_valid = xp.isfinite(xp.max(values, axis=0))
            is_usable = both(is_usable, is_valid & (xp.min(values, axis=0) >= -TOLERANCE) if are_probs else is_valid)
        return values if is_usable is None else xp.where(is_usable, values, 1.0), is_usable


def _class_means(
    heights: dict[int, Array], counts: Array, steps: Sequence[Sequence[int]], core: Index
) -> Iterator[ClassMeans]:
    factors, halo = _mean_factors(counts[None], steps), [0, *np.sum(steps, axis=0).tolist()]
    for row in sorted(heights):
        height = heights.pop(row)
        box = _box_around(height, halo)
        if box is not None and (wanted := overlap(box, core)) is not None:
            inside = (slice(None), *relative(wanted, box))
            own_factors = [factor[(slice(None), *box)] for factor in factors]
            means = _local_means(contiguous(height[box][None]), steps, own_factors, inside)
            yield ClassMeans(row, relative(wanted, core), [mean[0] for mean in means])


def _box_around(height: Array, halo: Sequence[int]) -> Index | None:
    """All voxels that are within the halo of one where `height` is not zero, if there is any."""
    xp, box, flags = namespace(height), [], height > 0
    for reach, size in zip(halo, height.shape, strict=True):
        filled = where_true(xp.any(flags.reshape(size, -1), axis=1))
        if not len(filled):
            return None
        box.append(slice(max(int(filled[0]) - reach, 0), min(int(filled[-1]) + 1 + reach, size)))
        flags = xp.any(flags, axis=0)
    return tuple(box)


def _mean_factors(counts: Array, steps: Sequence[Sequence[int]]) -> list[Array]:
    """For each width, what turns a sum over three taps on every axis into the mean over the voxels that count."""
    return [counts / add_neighbours(unshared(counts), distances).clip(1, None) for distances in steps]


def _local_means(
    heights: Array, steps: Sequence[Sequence[int]], factors: Sequence[Array], inside: Any
) -> Iterator[Array]:
    """The part `inside` of each of the means. It uses up `heights`."""
    xp = namespace(heights)
    # Here a probability is in units of the floor, less one.
    for means, are_logs in ((xp.exp(heights) - 1, False), (heights, True)):
        for distances, factor in zip(steps, factors, strict=True):
            sums = add_neighbours(means, distances)
            means = xp.multiply(sums, factor, out=spare(sums))
            own = means[inside] + (0 if are_logs else 1)
            yield own if are_logs else xp.log(own, out=spare(own))
