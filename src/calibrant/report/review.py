"""`review_cases`: review files of cases, and write the tables, the maps and the page."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.atomic import StrPath
from calibrant.core.errors import listing
from calibrant.core.progress import LOG
from calibrant.fitted.estimator import tile_map
from calibrant.io.cases.settling import ClassAxis
from calibrant.io.cases.unlabelled import NewCase, Reading, find_new_cases
from calibrant.io.formats.suffixes import is_table
from calibrant.io.writing.maps import MapWriter, template_of
from calibrant.io.writing.outputs import check_outputs
from calibrant.io.writing.record import Record, remove_if_recorded
from calibrant.io.writing.running import run_cases
from calibrant.io.writing.sheets import sheet_bytes
from calibrant.report.review_page import MOST_SHOWN, ShownCase, review_page
from calibrant.report.slices import most_doubtful
from calibrant.review.conformal import check_level
from calibrant.review.dice import CaseDice
from calibrant.review.promises import Promises
from calibrant.review.result import Review, review_of
from calibrant.review.reviewer import background_of, promises_of
from calibrant.review.sums import check_spatial_axes
from calibrant.review.table import Table, structure_names

PAGE = "review.html"
_SHEETS = {"cases.csv": "per_case", "structures.csv": "per_structure"}


def review_cases(
    reviewer: Any,
    predictions: StrPath | Sequence[StrPath],
    output: StrPath,
    mask: StrPath | None = None,
    *,
    images: StrPath | None = None,
    members: Sequence[StrPath] = (),
    level: float = 0.9,
    sensitivity: float = 0.9,
    background: int | None = 0,
    batch: bool | None = None,
    class_axis: ClassAxis = None,
    reverse_axes: bool | None = None,
    check_axes: bool = True,
    key: str | None = None,
    input_type: str | None = None,
    upsample: int | None = None,
    spacing: Sequence[float] | None = None,
    overwrite: bool = False,
    client: Any = None,
) -> Review:
    """Review files or folders of cases that have no labels. The options that are not described are `apply_cases`'s.

    Args:
        output: A folder. It gets `review.html`, `cases.csv`, `structures.csv` and `maps/`.
        images: A file or folder. They give the spacing, the maps' format and geometry, and the page's pictures.
        level: The share of cases in which each interval, bound and mask should hold.
        sensitivity: The share of a structure that its sensitive mask should hold.
        background: The class that is no structure, or None.
    """
    fitted, promises = tile_map(reviewer), promises_of(reviewer)
    if promises is None:
        raise ValueError("This calibrator has no reviewer. Fit it again with review=True, or in Python a Reviewer.")
    check_level(level)
    background, bins = background_of(fitted, background), promises.mask_bins(sensitivity, level)
    reading = Reading(
        batch, class_axis, reverse_axes, check_axes, key, input_type, upsample, spacing, members, "images=FOLDER"
    )
    found = find_new_cases(fitted, predictions, mask, images, images, reading)
    check_spatial_axes(len(found.cases[0].placement.grid))
    folder = Path(output).absolute()
    _check_folder(folder, found.cases)

    structures = [row for row in range(fitted.classes) if row != background]
    mask_bins = {row: bins[row] for row in structures if not np.isnan(bins[row])}
    record = Record.of(reviewer, {"level": level, "sensitivity": sensitivity}, None)
    writer = MapWriter(fitted, reviewer.device, structures, mask_bins, folder / "maps", record)
    targets = [
        *(folder / name for name in (PAGE, *_SHEETS)),
        *(path for one in found.cases for path in writer.files_of(one)),
    ]
    check_outputs(targets, [path for case in found.cases for path in case.paths])
    record.check_free(targets, reviewer, overwrite=overwrite)
    LOG.info(f"Reading {found.description}.")
    # If this run fails, an earlier one's page must not speak for the maps that it has replaced.
    for name in (PAGE, *_SHEETS):
        remove_if_recorded(folder / name)
    with record.undoing(targets, on_bad_input=True):
        of_cases = functools.partial(_write_maps, writer, promises, background)
        largest = max(case.largest_bytes for case in found.cases)
        table, shown = _gathered(run_cases(of_cases, found.cases, largest, client, "Reviewing"))
        result = review_of(promises, table, fitted.names, level, background)
        contents = {name: sheet_bytes(result.rows(rows)) for name, rows in _SHEETS.items()}
        page = review_page(
            result, shown, structure_names(fitted.names, fitted.classes), sensitivity if mask_bins else None
        )
        for name, content in (contents | {PAGE: page.encode(errors="replace")}).items():
            with record.writing(folder / name, []) as partial:
                partial.write_bytes(content)
    return result


def _check_folder(folder: Path, cases: Sequence[NewCase]) -> None:
    if folder.is_file() or is_table(folder):
        raise ValueError(f"{folder} is a file, but a review needs a folder.")
    if repeated := [name for name, count in Counter(case.name for case in cases).items() if count > 1]:
        raise ValueError(f"Several cases are called {listing(repeated)}. Review each folder by itself.")


def _write_maps(
    writer: MapWriter, promises: Promises, background: int | None, cases: Sequence[NewCase]
) -> tuple[Table, list[ShownCase]]:
    """The sums of these cases, and the slices of those that might be shown."""
    written = [writer.write(case) for case in cases]
    table = Table.joined([maps.table for maps in written])
    dice, is_drawn, reasons = promises.dice(table), table.predicted.drawn > 0, promises.reasons(table, None)
    case_dice = CaseDice(dice, is_drawn).expected(background)[0]
    is_shown = is_drawn & (np.arange(dice.shape[1]) != background)
    weakest, shown = np.where(is_shown, dice, np.inf).argmin(axis=1), []
    each = (
        (case, *pair)
        for case, maps in zip(cases, written, strict=True)
        for pair in zip(maps.classes, maps.doubt, strict=True)
    )
    for row, (case, classes, doubt) in enumerate(each):
        if one := most_doubtful(classes, doubt, weakest[row] + 1, template_of(case) or case.predictions, case.image):
            shown.append(ShownCase(table.keys[row].name, case_dice[row], bool(reasons[row]), one))
    return table, _first(shown)


def _gathered(results: Iterable[tuple[Table, list[ShownCase]]]) -> tuple[Table, list[ShownCase]]:
    tables: list[Table] = []
    shown: list[ShownCase] = []
    for table, own in results:
        tables.append(table)
        shown = _first([*shown, *own])
    return Table.joined(tables), shown


def _first(cases: Sequence[ShownCase]) -> list[ShownCase]:
    """The head of the queue, and the first unusual cases after that."""
    queue = sorted(cases, key=lambda case: case.dice)
    return queue[:MOST_SHOWN] + [case for case in queue[MOST_SHOWN:] if case.is_unusual][:MOST_SHOWN]
