"""The pass that reduces each case to its sums."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace, to_numpy
from calibrant.backend.devices import choose_device
from calibrant.backend.operations import gather, tally, where_true
from calibrant.backend.shortcuts import row_numbers
from calibrant.core.errors import about
from calibrant.engine.dataset import Dataset, LocalDataset, Tiling
from calibrant.engine.folds import CaseKey, case_keys, fold_of
from calibrant.engine.pieces import HALO_TILE_NUMBERS, Piece
from calibrant.engine.stacking import stacked_pieces
from calibrant.engine.threads import add
from calibrant.engine.tiles import read_hard_targets, read_mask
from calibrant.fitted.applying import result_of_piece
from calibrant.fitted.maps import TileMap
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.checks import InputCheck
from calibrant.review.masks import BINS, probability_bins
from calibrant.review.table import CaseSums, Geometry, Predicted, Table, Truth

# float32 cannot show a smaller doubt.
_LEAST_DOUBT = 1e-7


@dataclass(frozen=True, eq=False)
class Summer:
    """Gives the sums of the cases in some pieces.

    Attributes:
        maps: One; or one for each fold, and each case is then calibrated by that of its own.
        watch: Is shown each part with its probabilities.
        are_calibrated: Whether the predictions are the map's probabilities already.
    """

    maps: Sequence[TileMap]
    ignore_index: int | None = None
    watch: Callable[[Piece, Array], None] | None = None
    are_calibrated: bool = False

    def __call__(self, pieces: Sequence[Piece]) -> dict[CaseKey, CaseSums]:
        by_case: dict[CaseKey, CaseSums] = {}
        for fitted, piece in self._with_maps(pieces):
            check_spatial_axes(len(piece.shape) - 1)
            fitted.check_classes(piece.batch.classes, has_spatial_axes=True)
            context_of = None if self.are_calibrated else fitted.read_around(piece)
            by_case = add(by_case, replace(self, maps=[fitted]).of_parts([piece], context_of))
        return by_case

    def of_parts(
        self, parts: Sequence[Piece], context_of: Callable[[Piece], Array | None] | None
    ) -> dict[CaseKey, CaseSums]:
        """For one map, and parts of a piece that it has read around."""
        fitted = self.maps[0]
        by_case: dict[CaseKey, CaseSums] = {}
        for part in (small for large in parts for small in large.split(fitted.tile_numbers)):
            if self.are_calibrated:
                check, probs = InputCheck(), part.rows()
            else:
                function = fitted.output_for(part.batch)[0]
                check, probs = result_of_piece(fitted, function, part, context_of and context_of(part))
            if self.watch:
                self.watch(part, probs)
            sums = self._of_probabilities(part, cast(probs, "float32"), check)
            by_case = add(by_case, dict(zip(case_keys(part, 0), sums, strict=True)))
        return by_case

    def of_dataset(self, dataset: Dataset) -> dict[CaseKey, CaseSums]:
        """In one pass."""
        fitted = self.maps[0]
        tiling = Tiling(tuple, fitted.halo_numbers or HALO_TILE_NUMBERS, compact=bool(fitted.halo_numbers))
        by_case: dict[CaseKey, CaseSums] | None = dataset.sum(tiling, self)
        if not by_case:
            raise ValueError("predictions is empty: there is no case.")
        for key, case in by_case.items():
            with about(key.name):
                case.check.finish(fitted.input_type, "voxel", may_be_empty=True)
        return by_case

    def of_batches(self, batches: Sequence[Batch], device: Any) -> Table:
        with LocalDataset(list(batches), BatchReader(), choose_device(device), None) as dataset:
            return Table.of(self.of_dataset(dataset))

    def _of_probabilities(self, piece: Piece, probs: Array, check: InputCheck) -> list[CaseSums]:
        """`probs` is the piece's calibrated tile, with zeros where its mask is."""
        fitted, batch, mask = self.maps[0], piece.batch, read_mask(piece)
        xp, cases = namespace(probs), piece.shape[0]
        counts = xp.ones_like(probs[:1], dtype=xp.bool) if mask is None else mask.reshape(1, -1)
        is_drawn = fitted.decisions(probs) & counts
        mass = _sums(probs, cases)
        predicted = Predicted(
            voxels=_counts(counts, cases)[:, 0],
            log_doubt=_sums(xp.log(doubt(fitted, probs) + _LEAST_DOUBT)[None] * counts, cases)[:, 0],
            drawn=_counts(is_drawn, cases),
            mass=mass,
            overlap=_sums(probs * is_drawn, cases),
            variance=np.maximum(mass - _sums(probs * probs, cases), 0),
        )
        shared = _geometry(batch), math.prod(batch.shape[1:]), math.prod(piece.shape[1:]), check
        sums = [CaseSums(*shared, Predicted(*own)) for own in zip(*predicted, strict=True)]
        if batch.targets is None:
            return sums
        truth, histograms = self._truth(piece, probs, is_drawn, counts)
        truths = (Truth(*own) for own in zip(*truth, strict=True))
        each = zip(sums, truths, histograms, strict=True)
        return [replace(case, truth=own, histograms=histogram).condensed() for case, own, histogram in each]

    def _with_maps(self, pieces: Sequence[Piece]) -> Iterator[tuple[TileMap, Piece]]:
        if len(self.maps) == 1:
            yield from ((self.maps[0], piece) for piece in stacked_pieces(pieces))
            return
        for piece in pieces:
            for row in range(piece.index[0].start, piece.index[0].stop):
                case = replace(piece, index=(slice(row, row + 1), *piece.index[1:]))
                yield self.maps[fold_of(piece.batch.units(case.index[0])).item()], case

    def _truth(self, piece: Piece, probs: Array, is_drawn: Array, counts: Array) -> tuple[Truth, Array]:
        batch, (classes, voxels), cases = piece.batch, probs.shape, piece.shape[0]
        targets, is_given = read_hard_targets(piece, self.ignore_index, per_label=self.maps[0].per_label)
        is_labelled = is_given & counts
        if batch.weight is not None:
            is_labelled = is_labelled & (piece.flat(batch.weight) > 0)
        is_true = (targets == (1 if self.maps[0].per_label else row_numbers(probs))) & is_labelled
        truth = Truth(
            labelled=_counts(is_labelled, cases) + np.zeros(classes),
            true=_counts(is_true, cases),
            hits=_counts(is_true & is_drawn, cases),
            drawn=_counts(is_drawn & is_labelled, cases),
            unlabelled_mass=_sums(probs * ~is_labelled, cases),
        )
        places = where_true(is_true.reshape(-1))
        cells = places // (voxels // cases) * BINS + probability_bins(gather(probs.reshape(-1), places))
        histograms = to_numpy(tally(cells, classes * cases * BINS)).reshape(classes, cases, BINS).swapaxes(0, 1)
        outside_counts = batch.get_outside_counts(piece.index)
        if outside_counts is not None:
            # Outside the crop, every foreground class has probability 0.
            truth = truth._replace(true=truth.true + outside_counts)
            histograms[..., 0] += outside_counts
        return truth, histograms


def check_spatial_axes(axes: int) -> None:
    if not axes:
        raise ValueError("A review is of segmentations, but predictions has rows, with no spatial axes.")


def doubt(fitted: TileMap, probs: Array) -> Array:
    """For each voxel, the chance that its most probable class is wrong; with labels, that of the most doubtful one."""
    xp = namespace(probs)
    if fitted.per_label:
        return xp.max(xp.minimum(probs, 1 - probs), axis=0)
    return (1 - xp.max(probs, axis=0)).clip(0, None)


def _geometry(batch: Batch) -> Geometry:
    if batch.spacing is None:
        return Geometry(batch.dimensions, None)
    steps = batch.steps(batch.spacing)[np.array(batch.shape[1:]) > 1]
    return Geometry(batch.dimensions, tuple(steps.tolist()))


def _by_case(tile: Array, cases: int) -> Array:
    return tile.reshape(len(tile), cases, -1)


def _sums(tile: Array, cases: int) -> Array:
    """(cases, rows), like the next."""
    return to_numpy(_by_case(tile, cases).sum(-1)).T.astype(np.float64)


def _counts(flags: Array, cases: int) -> Array:
    xp = namespace(flags)
    return to_numpy(xp.sum(_by_case(flags, cases), axis=-1, dtype=xp.int32)).T.astype(np.float64)
