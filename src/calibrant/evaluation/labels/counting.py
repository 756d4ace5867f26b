"""The pass that gives every sum for independent yes/no labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace
from calibrant.backend.operations import positions
from calibrant.backend.tails import sigmoid
from calibrant.engine.folds import CaseKey
from calibrant.engine.pieces import Piece
from calibrant.engine.threads import add
from calibrant.evaluation.labels.lines import Lines
from calibrant.evaluation.metrics import voxel_scores
from calibrant.evaluation.outside import collect_outside_counts
from calibrant.evaluation.parts import RAW
from calibrant.evaluation.sums import LabelStage, LabelSums
from calibrant.evaluation.units import TalliedPieces, bucket_count, tallied_together
from calibrant.fitted.fingerprint import Fingerprint, of_pieces
from calibrant.fitted.maps import TileMap
from calibrant.inputs.checks import InputCheck, check_tile
from calibrant.labels.reading import LabelReader
from calibrant.labels.table import LabelTable
from calibrant.metrics.agreement import PairCounts, count_pairs
from calibrant.review.sums import Summer
from calibrant.review.table import CaseSums

_SUMS_FOR_EACH_LABEL = 8


def equal_count_edges(table: LabelTable, n_bins: int) -> Array:
    """(L, n_bins - 1) scores that end the bins. Maps are increasing, so the same bins serve after calibration."""

    def edges(label: int) -> Array:
        scores, _, weight = table.cells(label)
        shares = np.arange(1, n_bins) / n_bins
        if not len(scores):
            return shares
        if weight is None:
            return np.sort(scores)[np.ceil(shares * len(scores) - 1 - 1e-9).astype(int).clip(0)]
        order = np.argsort(scores)
        return scores[order][
            np.cumsum(weight[order], dtype=np.float64).searchsorted(shares * weight.sum() * (1 - 1e-12))
        ]

    return np.array(table.for_each_label(edges), np.float64)


def probabilities_of(scores: Array, input_type: str, maps: Mapping[str, TileMap]) -> Iterator[tuple[str, Array]]:
    """For each stage in turn, in float64. Raw scores are none."""
    if input_type != "scores":
        xp = namespace(scores)
        values = xp.astype(scores, xp.float64)
        yield RAW, xp.clip(values, 0, 1) if input_type == "probs" else sigmoid(values)
    for stage, fitted in maps.items():
        yield stage, cast(fitted.probabilities(scores, None), "float64")


class LabelTotals(NamedTuple):
    check: InputCheck = InputCheck()
    fingerprint: Fingerprint = Fingerprint()
    by_case: dict[CaseKey | None, LabelSums] | None = None
    # By (label, bin), over all units.
    bin_weight: Array = None
    bin_hits: Array = None
    changed: dict[str, int] | None = None  # by stage
    groups: list[Array] | None = None
    of_raters: PairCounts | None = None
    of_reviewer: dict[CaseKey, CaseSums] | None = None
    outside_counts: dict[CaseKey, Array] | None = None
    labelled_count: int = 0  # of cells


@dataclass(frozen=True, eq=False)
class LabelCounter:
    """Gives the `LabelTotals` of some pieces."""

    maps: Mapping[str, TileMap]
    input_type: str
    reader: LabelReader
    edges: Array
    lines: Mapping[str, Lines]
    fold: int
    summer: Summer | None = None

    def __call__(self, pieces: Sequence[Piece]) -> LabelTotals:
        of_raters = count_pairs(pieces, self.reader.ignore_index, per_label=True)
        totals = LabelTotals(fingerprint=of_pieces(pieces), of_raters=of_raters)
        if self.summer:
            totals = totals._replace(of_reviewer=self.summer(pieces))
        totals = totals._replace(outside_counts=collect_outside_counts(pieces, self.fold))
        buckets = bucket_count(self.edges.size + _SUMS_FOR_EACH_LABEL * len(self.edges))
        for some in tallied_together(pieces, self.fold, buckets):
            totals = add(totals, self._of_table(some))
        return totals

    def _of_table(self, some: TalliedPieces) -> LabelTotals | None:
        table, count = replace(self.reader, units=some.units)(some.pieces), some.unit_count
        if not table.size:
            return None
        check = check_tile(table.scores, self.input_type, some.pieces[0].batch.noun, per_label=True)
        xp, scores, labels, bins = namespace(table.scores), table.scores, len(table), self.edges.shape[1] + 1
        positive, counts = table.targets == 1, table.targets >= 0
        weight = (
            None
            if table.weight is None and bool(counts.all())
            else counts * (1.0 if table.weight is None else table.weight)
        )
        tallier = some.tallier(table.units, weight)
        place = xp.zeros(scores.shape, dtype=xp.uint8 if bins < 256 else xp.int32, device=scores.device)
        for edge in beside(self.edges.T[..., None], scores, "float32" if scores.dtype == xp.float32 else "float64"):
            place += scores > edge
        label = positions(labels, scores)[:, None] + xp.zeros_like(place)
        cell = label * bins + place
        in_bins = tallier(None, 2 * cell + positive, 2 * labels * bins).reshape(count, labels, bins, 2)
        by_label, weights = tallier.by_row(labels), in_bins.sum(axis=(2, 3))
        stages, changed, raw_sides = {}, {}, None
        for stage, probs in probabilities_of(scores, self.input_type, self.maps):
            sides = probs > 0.5
            if stage == RAW:
                raw_sides = sides
            elif raw_sides is not None:
                each = weight if some.pieces[0].batch.has_soft_targets else counts
                changed[stage] = round(float(((sides != raw_sides) * each).sum()))
            chosen = sides if stage == RAW else self.maps[stage].decisions(probs)
            true_probs, lines = abs(probs - cast(~positive, "float64")), self.lines[stage]
            own = {name: by_label(score(true_probs)) for name, score in voxel_scores("multilabel").items()}
            # As means over the cells, the lines' values can be jackknifed like any other.
            for name, influence in lines.influences(probs, positive).items():
                own[name] = lines.values[name] * weights + by_label(influence) * lines.weight
            gap = tallier(probs, cell, labels * bins).reshape(count, labels, bins) - in_bins[..., 1]
            stages[stage] = LabelStage(own, gap, hits=by_label(chosen & positive), chosen=by_label(chosen))
        sums = LabelSums(weights, stages, in_bins[..., 1].sum(axis=2))
        bin_weight, bin_hits = in_bins.sum(axis=(0, 3)), in_bins[..., 1].sum(axis=0)
        groups = None if table.units is None else some.groups_among(table.units[xp.any(counts, axis=0)])
        return LabelTotals(
            check=check,
            by_case=some.keyed(sums),
            bin_weight=bin_weight,
            bin_hits=bin_hits,
            changed=changed,
            groups=groups,
            labelled_count=int(xp.count_nonzero(counts)),
        )
