"""The one pass that gives every sum for problems with one class a voxel."""

import math
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace, to_numpy
from calibrant.backend.operations import at_rows, gather, positions, top_class, where_true
from calibrant.backend.softmax import normalised_exp, shifted
from calibrant.backend.tails import LOG_ZERO
from calibrant.engine.folds import CaseKey
from calibrant.engine.pieces import HALO_TILE_NUMBERS, Piece
from calibrant.engine.stacking import stacked_pieces
from calibrant.engine.threads import add
from calibrant.engine.tiles import Tile, TileReader
from calibrant.evaluation.classes.boundary import BANDS, distance_bands
from calibrant.evaluation.classes.slices import worst_slice
from calibrant.evaluation.metrics import voxel_scores
from calibrant.evaluation.outside import collect_outside_counts
from calibrant.evaluation.parts import RAW
from calibrant.evaluation.result import Snapshot
from calibrant.evaluation.sums import ClassStage, ClassSums
from calibrant.evaluation.units import TalliedPieces, Tallier, bucket_count, tallied_together
from calibrant.fitted.fingerprint import Fingerprint, of_pieces
from calibrant.fitted.maps import TileMap
from calibrant.inputs.checks import InputCheck, check_tile
from calibrant.metrics.agreement import PairCounts, count_pairs
from calibrant.metrics.calibration import confidence_bins
from calibrant.review.sums import Summer
from calibrant.review.table import CaseSums
from calibrant.softmax.model.base import SoftmaxMap

# For each stage whose map reads neighbours, what gives the context of a piece.
_Contexts = Mapping[str, Callable[[Piece], Array | None]]


class BinTotals(NamedTuple):
    """What reliability diagrams need of a stage, over all units."""

    weight: Array  # by (class, bin), like the hits
    hits: Array


class BinaryRows(NamedTuple):
    """Some rows of two classes, in NumPy."""

    scores: dict[str, Array]  # of the second class, by stage: its logit, or its raw probability as it was given
    targets: Array
    weight: Array | None
    units: Array  # None if each row is its own


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Past `most` rows, none are kept."""

    parts: list[BinaryRows]
    count: int
    most: int

    def __add__(self, other: KeptRows) -> KeptRows:
        count = self.count + other.count
        return KeptRows(self.parts + other.parts if count <= self.most else [], count, self.most)


def _compute_log_odds(logits: Array) -> Array:
    """Return the second class's log-odds. They are clipped, since a masked class would make them infinite."""
    first, second = to_numpy(logits).astype(np.float64)
    return np.clip(second - first, LOG_ZERO, -LOG_ZERO)


class ClassTotals(NamedTuple):
    check: InputCheck = InputCheck()
    fingerprint: Fingerprint = Fingerprint()
    by_case: dict[CaseKey | None, ClassSums] | None = None
    bins: dict[str, BinTotals] | None = None
    snapshot: Snapshot | None = None
    groups: list[Array] | None = None
    of_raters: PairCounts | None = None
    of_reviewer: dict[CaseKey, CaseSums] | None = None
    binary_rows: KeptRows | None = None
    outside_counts: dict[CaseKey, Array] | None = None


@dataclass(frozen=True)
class ClassCounter:
    """Gives the `ClassTotals` of some pieces."""

    maps: Mapping[str, TileMap]
    input_type: str
    ignore_index: int | None
    background: int | None
    n_bins: int
    fold: int
    summer: Summer | None
    most_binary_rows: int

    def __call__(self, pieces: Sequence[Piece]) -> ClassTotals:
        classes = pieces[0].batch.classes
        for fitted in self.maps.values():
            fitted.check_classes(classes)
        totals = ClassTotals(
            fingerprint=of_pieces(pieces), of_raters=count_pairs(pieces, self.ignore_index, per_label=False)
        )
        totals = totals._replace(outside_counts=collect_outside_counts(pieces, self.fold))
        buckets = bucket_count(classes * self.n_bins)
        for parts, contexts in self._with_context(stacked_pieces(pieces)):
            for some in tallied_together(parts, self.fold, buckets):
                totals = add(totals, self._of_tile(some, contexts))
            if self.summer:
                context_of = contexts.get(next(iter(self.maps)))
                totals = add(totals, ClassTotals(of_reviewer=self.summer.of_parts(parts, context_of)))
        return totals

    def _with_context(self, pieces: Sequence[Piece]) -> Iterator[tuple[Sequence[Piece], _Contexts]]:
        reading = {stage: fitted for stage, fitted in self.maps.items() if fitted.halo_numbers}
        if not reading:
            yield pieces, {}
            return
        for piece in pieces:
            contexts = {stage: fitted.read_around(piece) for stage, fitted in reading.items()}
            yield piece.split(HALO_TILE_NUMBERS, compact=True), contexts

    def _of_tile(self, some: TalliedPieces, contexts: _Contexts) -> ClassTotals | None:
        reader, piece = TileReader(self.ignore_index, some.units), some.pieces[0]
        tile, kept = reader.read(piece) if some.keys or contexts else (reader(some.pieces), None)
        if not tile.size:
            return None
        check, top = check_tile(tile.values, self.input_type, piece.batch.noun), top_class(tile.values)
        tallier = some.tallier(tile.units, tile.weight)
        # The shares of a voxel that comes several times add up to one.
        count_voxels = tallier if piece.batch.has_soft_targets else replace(tallier, weight=None)

        def of_kept(values: Array) -> Array:
            return values if kept is None or values is None else gather(values, kept)

        bands = of_kept(distance_bands(piece, self.ignore_index)) if some.keys else None
        worst = worst_slice(some.keys, piece, kept, tile.targets, top) if some.keys else None
        stages, bins = {}, {}
        for stage in (RAW, *self.maps):
            if stage == RAW:
                probs = tile.values if self.input_type == "probs" else normalised_exp(shifted(tile.values))
                stages[stage], bins[stage] = self._of_stage(probs, top, tile.targets, bands, tallier)
            else:
                context = of_kept(contexts[stage](piece)) if stage in contexts else None
                probs = self.maps[stage].probabilities(tile.values, context)
                own, bins[stage] = self._of_stage(probs, new_top := top_class(probs), tile.targets, bands, tallier)
                stages[stage] = own._replace(changed=count_voxels(new_top != top))
            if worst:
                worst.add_confidence(stage, probs)
        sums = ClassSums(stages[RAW].top_weight.sum(axis=(1, 2, 3))[:, None], stages)
        return ClassTotals(
            check,
            by_case=some.keyed(sums),
            bins=bins,
            snapshot=worst.snapshot if worst else None,
            groups=some.groups_among(tile.units),
            binary_rows=self._binary_rows(tile, some.pieces) if not some.keys and len(tile.values) == 2 else None,
        )

    def _binary_rows(self, tile: Tile, pieces: Sequence[Piece]) -> KeptRows:
        """Logits keep the order of rows whose float32 probabilities are all 1."""
        logits = {RAW: tile.values}
        for stage, fitted in self.maps.items():
            logits[stage] = typing.cast(SoftmaxMap, fitted).kept_logits(tile.values, None)
        scores = {stage: _compute_log_odds(stage_logits) for stage, stage_logits in logits.items()}
        if self.input_type == "probs":
            scores[RAW] = to_numpy(tile.values[1]).astype(np.float64)
        has_units = any(piece.batch.groups is not None or piece.batch.has_soft_targets for piece in pieces)
        columns = (tile.targets, tile.weight, tile.units if has_units else None)
        rows = BinaryRows(scores, *(None if column is None else to_numpy(column) for column in columns))
        return KeptRows([rows], tile.size, self.most_binary_rows)

    def _of_stage(
        self, probs: Array, top: Array, targets: Array, bands: Array | None, tallier: Tallier
    ) -> tuple[ClassStage, BinTotals]:
        xp, classes, bins = namespace(probs), len(probs), self.n_bins
        true_probs, confidence, correct = at_rows(probs, targets), xp.max(probs, axis=0), top == targets
        # One histogram over (band, foreground, bin, correct) holds every metric of the top class.
        cell, shape = confidence_bins(confidence, bins), (1, 1, bins) if bands is None else (len(BANDS), 2, bins)
        if bands is not None:
            foreground = ~(correct & (targets == self.background)) if self.background is not None else True
            cell += cast(2 * bands + foreground, "int32") * bins
        counts = tallier(None, 2 * cell + correct, 2 * math.prod(shape)).reshape(-1, *shape, 2)
        chosen = tallier(None, 2 * cast(top, "int64") + correct, 2 * classes).reshape(-1, classes, 2)
        in_bins, hits, mass = self._by_class(probs, targets, true_probs, tallier)
        scores = voxel_scores("classification" if bands is None else "segmentation")
        own = ClassStage(
            scores={name: tallier(score(probs, true_probs)) for name, score in scores.items()},
            top_weight=counts.sum(axis=-1),
            top_gap=tallier(confidence, cell, math.prod(shape)).reshape(-1, *shape) - counts[..., 1],
            top_correct=counts[..., 1],
            correct=chosen[..., 1],
            chosen=chosen.sum(axis=-1),
            true=hits.sum(axis=-1),
            class_gap=mass - hits,
            of_cases={},
        )
        return own, BinTotals(in_bins.sum(axis=0), hits.sum(axis=0))

    def _by_class(
        self, probs: Array, targets: Array, true_probs: Array, tallier: Tallier
    ) -> tuple[Array, Array, Array]:
        """The weight, true cells and summed probability in each (unit, class, bin)."""
        xp, (classes, voxels), bins = namespace(probs), probs.shape, self.n_bins
        # Nearly all cells are in the first bin, which is filled in afterwards with what the others leave.
        flat = where_true((probs > 0.999 / bins).reshape(-1))
        rows = flat // voxels
        columns = flat - rows * voxels
        values = probs[rows, columns]
        index = rows * bins + confidence_bins(values, bins)
        counts, mass = (
            tallier(part, index, classes * bins, columns).reshape(-1, classes, bins) for part in (None, values)
        )
        hits = tallier(None, cast(targets, "int64") * bins + confidence_bins(true_probs, bins), classes * bins).reshape(
            counts.shape
        )
        if tallier.units is None:
            whole = to_numpy(
                xp.sum(probs if tallier.weight is None else probs * tallier.weight, axis=1, dtype=xp.float64)
            )
        else:
            whole = tallier(probs, positions(classes, probs)[:, None], classes)
        counts[..., 0] += hits.sum(axis=(1, 2))[:, None] - counts.sum(axis=-1)
        mass[..., 0] += whole - mass.sum(axis=-1)
        return counts, hits, mass
