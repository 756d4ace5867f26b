"""Gather the cells that per-label maps are fitted on, from rows in memory or from a dataset."""

from dataclasses import replace
from typing import Any, NamedTuple

from calibrant.backend.arrays import as_array, to_numpy
from calibrant.engine.dataset import Dataset, Tiling
from calibrant.engine.folds import FOLDS, fold_units
from calibrant.fitted.fingerprint import Fingerprint, of_pieces, of_rows
from calibrant.labels.histograms import Ranges, collect, ranges_of
from calibrant.labels.reading import MASKED_SCORE, LabelReader, read_table, score_rows
from calibrant.labels.table import LabelTable


class Cells(NamedTuple):
    table: LabelTable
    ranges: Ranges
    fingerprint: Fingerprint
    case_count: int  # 0 for rows


def cells_of_rows(predictions: Any, targets: Any, reader: LabelReader, weight: Any, groups: Any, mask: Any) -> Cells:
    table = read_table(predictions, targets, reader, weight, groups, mask)
    ranges = ranges_of(table)
    assert ranges is not None
    # The fingerprint is of every cell as it was given, also those that the table has dropped or filled.
    is_whole = table.weight is None and mask is None and table.targets.min() >= 0
    is_unmodified = is_whole and ranges.low.min() > MASKED_SCORE
    given = table.scores if is_unmodified else score_rows(predictions, reader.names, "predictions")
    row_mask = None if mask is None else to_numpy(as_array(mask, "mask")).reshape(-1) != 0
    return Cells(table, ranges, of_rows(given, row_mask), case_count=0)


def cells_of_dataset(data: Dataset, reader: LabelReader, memory: int, *, in_folds: bool) -> Cells:
    info = data.info()
    reader = replace(reader, units=fold_units(info) if in_folds else None)
    table, ranges = collect(data, reader, memory, FOLDS if in_folds else 1)
    return Cells(table, ranges, data.sum(Tiling(tuple), of_pieces), info.cases if info.axes else 0)
