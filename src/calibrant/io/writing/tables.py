"""Write tables again with their scores calibrated."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant.core.atomic import StrPath
from calibrant.core.errors import about
from calibrant.core.progress import LOG
from calibrant.fitted.estimator import tile_map
from calibrant.fitted.maps import TileMap
from calibrant.fitted.transforming import transform_input
from calibrant.inputs.checks import check_same_input_type
from calibrant.io.formats import suffixes
from calibrant.io.formats.table_files import write_cells
from calibrant.io.tables.fitted import columns_for
from calibrant.io.tables.reading import input_type_of_columns
from calibrant.io.tables.table import Table, TableOpener, names_of
from calibrant.io.writing.outputs import check_outputs
from calibrant.io.writing.record import Record


def apply_table(
    calibrator: Any,
    predictions: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    columns: Sequence[str] | None = None,
    decisions: bool = False,
    delimiter: str | None = None,
    sheet: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Write tables with their scores calibrated, or as 0/1 `decisions`, and return their paths. All else stays.

    `output` is a folder or, for one table, a file. `resume` and `overwrite` are as in `apply_cases`.
    """
    sources = [Path(predictions)] if isinstance(predictions, str | os.PathLike) else list(map(Path, predictions))
    fitted, named = tile_map(calibrator), Path(output) if suffixes.is_table(output) else None
    if (named and len(sources) > 1) or (not named and suffixes.split_name(Path(output))[1]):
        raise ValueError(f"The output must be a folder or, for one table, a table, but is {output}.")
    as_written = (source.with_suffix(".csv") if suffixes.is_workbook(source) else source for source in sources)
    targets = [named] if named else [Path(output, source.name) for source in as_written]
    opener = TableOpener(sources, delimiter, sheet)
    suffixes.check_table_output(targets[0])
    check_outputs(targets, sources)
    options = {"columns": columns, "decisions": decisions, "delimiter": delimiter, "sheet": sheet}
    record = Record.of(calibrator, options, named)
    record.check_free(targets, calibrator, overwrite=overwrite)
    with record.undoing(targets, on_bad_input=not resume):
        for source, target in zip(sources, targets, strict=True):
            if not (resume and record.is_finished(target, [source])):
                with record.writing(target, [source]) as partial:
                    write_cells(
                        _calibrated(fitted, calibrator.device, opener.open(source), columns, decisions), partial
                    )
    return targets


def _calibrated(fitted: TileMap, device: Any, table: Table, columns: Sequence[str] | None, decisions: bool) -> pa.Table:
    chosen = columns_for(table, fitted.shown_names, columns, fitted.hints.get("columns", ()))
    LOG.info(f"Calibrating {names_of(chosen, 4)} in {table.size:,} rows.")
    scores = np.stack(table.scores(chosen)).T
    with about(table.path):
        if fitted.input_type == "probs":
            check_same_input_type(input_type_of_columns(table, chosen, per_label=fitted.per_label), "probs")
        values = transform_input(fitted, scores, None, device, fitted.predict if decisions else None, "int8")
    new = dict(zip(chosen, np.ascontiguousarray(values.T), strict=True))
    return pa.table([new.get(column, column.cells) for column in table.columns], [c.name for c in table.columns])
