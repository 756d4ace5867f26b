"""Read yes/no labels, and give the results of their scores as they are and under each calibrator."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.engine.dataset import Dataset, Tiling
from calibrant.engine.folds import case_units
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, TILE_NUMBERS
from calibrant.engine.threads import add
from calibrant.evaluation.labels.counting import LabelCounter, LabelTotals, equal_count_edges, probabilities_of
from calibrant.evaluation.labels.lines import fit_lines, limited_logit, logit_limits
from calibrant.evaluation.labels.results import LabelledScores, LabelResults
from calibrant.evaluation.outside import stack_outside_counts
from calibrant.evaluation.parts import RAW, Part, Settings
from calibrant.evaluation.units import stacked
from calibrant.labels.histograms import collect, condensed
from calibrant.labels.reading import LabelReader
from calibrant.labels.table import LabelTable, concatenate, default_names
from calibrant.multilabel.fitting import FIT_BINS

# A tile's sums have a number for each bin and bucket, so the tile must not be much smaller than that.
_CELLS_FOR_EACH_BIN = 1000


def measure_labels(
    settings: Settings, whole: Part, parts: Sequence[Part]
) -> tuple[dict[str, LabelResults], LabelTotals]:
    """`parts` are the folds of cross-fitting, or else just `whole`."""
    reader, totals = LabelReader(settings.ignore_index, settings.names), LabelTotals()
    with settings.open_labels(whole) as data:
        info = data.info()
        for fitted in whole.maps.values():
            fitted.check_classes(info.classes)
        settings.check_names(info.classes)
        # Rows that are in memory already are always scored exactly.
        budget = sys.maxsize if isinstance(whole.items, list) and not info.axes else settings.memory
        are_independent = not (info.axes or info.units < info.cases or info.votes > 1)
        table, ranges = collect(data, replace(reader, units=None if are_independent else case_units), budget)
        edges = equal_count_edges(table, settings.n_bins)

        def opened(part: Part) -> contextlib.AbstractContextManager[Dataset]:
            return contextlib.nullcontext(data) if part is whole else settings.open_labels(part)

        limits = {stage: logit_limits(ranges, may_be_rounded=False) for stage in parts[0].maps}
        limits[RAW], by_part = logit_limits(ranges, may_be_rounded=settings.input_type == "probs"), []
        for part in parts:
            with opened(part) as own:
                cells = (table, ranges) if part is whole else collect(own, reader, budget)
                by_part.append(_logits(condensed(*cells, FIT_BINS), settings.input_type, part, limits))
        logits = {stage: concatenate([own[stage] for own in by_part]) for stage in by_part[0]}
        lines = {stage: fit_lines(own, limits[stage]) for stage, own in logits.items()}

        numbers = int(np.clip(_CELLS_FOR_EACH_BIN * edges.size, SMALL_TILE_NUMBERS, 2 * TILE_NUMBERS))
        for number, part in enumerate(parts):
            counter = LabelCounter(part.maps, settings.input_type, reader, edges, lines, number, settings.summer)
            with opened(part) as own:
                totals = add(totals, own.sum(Tiling(tuple, numbers), counter))
    assert totals.by_case
    keys, sums = stacked(totals.by_case)
    scores = LabelledScores(
        names=settings.names or default_names(len(table)),
        keys=keys,
        sums=sums._replace(stages={}, outside=stack_outside_counts(totals.outside_counts, keys)),
        bin_weight=totals.bin_weight,
        bin_hits=totals.bin_hits,
        mean_weight=float(sums.weight.sum()) / totals.labelled_count,
        table=replace(table, units=None) if table.binned else table,
        has_units=are_independent or not table.binned,
        are_independent=are_independent and (table.binned or table.weight is None),
    )
    results = {RAW: LabelResults(scores)}
    for stage, own_sums in sums.stages.items():
        details = whole.maps[stage].details() if stage in whole.maps else None
        changed = (totals.changed or {}).get(stage)
        is_cross_fitted = settings.cross_fit and stage != RAW
        results[stage] = LabelResults(scores, own_sums, lines[stage], logits[stage], changed, details, is_cross_fitted)
    return results, totals


def _logits(table: LabelTable, input_type: str, part: Part, limits: dict[str, Array]) -> dict[str, LabelTable]:
    by_stage = probabilities_of(table.scores, input_type, part.maps)
    return {
        stage: LabelTable(limited_logit(probs, limits[stage]), table.targets, table.weight) for stage, probs in by_stage
    }
