"""Predictions with their labels, from either kind of file, ready for `fit` and `evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibrant.core.progress import LOG
from calibrant.io.formats.suffixes import NUMPY, split_name
from calibrant.io.groups import column_of_table, group_table


@dataclass(frozen=True, eq=False)
class Labelled:
    """`targets` and `groups` are None for cases, which hold their own."""

    predictions: Any
    targets: Any
    groups: Any
    per_label: bool
    input_type: str
    files: list[Path | None]
    ignore_index: int = -100  # a table's reader has dealt with it already
    by: Any = None
    label_rows: Any = None

    @property
    def has_spatial_axes(self) -> bool:
        return self.targets is None and len(self.predictions.layout.shape_of(self.predictions.files[0].predictions)) > 2

    def report_left_out(self, client: Any) -> None:
        if client is not None and self.targets is None:
            self.predictions.report_left_out(client)


def is_array_input(path: Path) -> bool:
    path.stat()
    return path.is_dir() or bool(split_name(path)[1])


def are_cases(predictions: Path, labels: Path) -> bool:
    """Whether these are array files or folders, as against tables. NumPy rows can stand beside a table."""
    if is_array_input(predictions) and is_array_input(labels):
        return True
    if any(is_array_input(path) and split_name(path)[1] not in NUMPY for path in (predictions, labels)):
        raise ValueError(
            f"{predictions} and {labels} must both be array files or folders, or else tables or NumPy rows."
        )
    return False


def labelled_cases(
    predictions: Path, labels: Path, needs_labels: bool | None, options: Mapping[str, Any], by: str | None
) -> Labelled:
    """`options` are those of `read_cases`. `needs_labels` says whether the calibrator is for yes/no labels."""
    from calibrant.io.cases.reading import groups_of_cases, read_cases

    options = dict(options)
    # A per-label method does not say that an axis holds labels, so the files are first read without it.
    if needs_labels is False or options["like"] is not None:
        options["per_label"] = needs_labels
    cases = read_cases(predictions, labels, **options)
    if needs_labels and not cases.per_label:
        options |= {"class_axis": "none"} if cases.layout.class_axis is None else {}
        options["per_label"] = True
        cases = read_cases(predictions, labels, **options)
    LOG.info(f"Reading {cases.description}.")
    by = by and column_of_table(by, options["groups"])
    files = [*cases.paths, group_table(options["groups"]), group_table(by)]
    subgroups = by and groups_of_cases(cases.files, by, cases.layout, "by")
    input_type, ignore_index = cases.layout.input_type, options["ignore_index"]
    return Labelled(cases, None, None, cases.per_label, input_type, files, ignore_index, subgroups)


def labelled_rows(predictions: Path, labels: Path, needs_labels: bool | None, options: Mapping[str, Any]) -> Labelled:
    """`options` are those of `read_scores`."""
    from calibrant.io.tables.reading import read_scores

    per_label = options["per_label"] if needs_labels is None else needs_labels
    scores = read_scores(predictions, labels, **{**options, "per_label": per_label})
    LOG.info(f"Read {scores.description}.")
    files = [predictions, labels, *options["raters"], group_table(options["groups"]), group_table(options["by"])]
    return Labelled(
        scores.predictions,
        scores.targets,
        scores.groups,
        scores.per_label,
        scores.input_type,
        files,
        by=scores.by,
        label_rows=scores.label_rows,
    )
