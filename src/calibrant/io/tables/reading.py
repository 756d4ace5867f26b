"""`read_scores`: a table of scores with its labels, ready for `fit` and `evaluate`."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from calibrant.backend.arrays import Array
from calibrant.core.atomic import StrPath
from calibrant.core.errors import about, listing
from calibrant.fitted.estimator import tile_map
from calibrant.inputs.checks import ROW_PROBES, check_same_input_type, could_be_classes, in_words, input_type_of
from calibrant.inputs.raters import Raters
from calibrant.io.groups import column_of_table, groups_of, is_group_rule
from calibrant.io.tables.columns import Column, spelling
from calibrant.io.tables.fitted import schema_for
from calibrant.io.tables.ids import joined_texts, with_all_rows
from calibrant.io.tables.schema import Choices, Schema, infer_schema
from calibrant.io.tables.table import Table, TableOpener, names_of
from calibrant.io.tables.truth import class_of_each_row, meaning_no, yes_or_no
from calibrant.io.writing.outputs import label_digests


class NamedScores(dict[str, Any]):
    """Columns by name. A fit saves their `hints`, which say how the files were read."""

    hints: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Scores:
    """Columns by name, with their rows in the order of the predictions' file.

    Attributes:
        predictions: Label or class -> scores, which any `fit` or `evaluate` takes like a data frame.
        targets: Label -> 0, 1 or NaN if `per_label`; else each row's class name.
        target: The name of the one target column, if there is just one.
        description: What was settled, in one line.
        label_rows: For each row, its position in the table of labels.
    """

    predictions: NamedScores
    targets: Any
    groups: Array | None
    per_label: bool
    input_type: str
    target: str | None
    description: str
    by: Array | None
    label_rows: Array


def read_scores(
    predictions: StrPath,
    labels: StrPath,
    *,
    id: str | Sequence[str] | None = None,
    target: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    groups: str | None = None,
    positive: str | None = None,
    per_label: bool | None = None,
    input_type: str | None = None,
    missing: Sequence[str] = (),
    ignore_index: int = -100,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
    key: str | None = None,
    like: Any = None,
    raters: Sequence[StrPath] = (),
    by: str | None = None,
) -> Scores:
    """Join a table of scores with a table of labels by id, and match their columns. Either may be a NumPy file.

    Args:
        id: The column or columns to join by, or "none" for the rows' order. Unset, the id column that both have.
        target: The target columns. Unset, those that match a score column.
        columns: The score columns. With as many `target` columns, they pair up in order.
        groups: Which rows belong together: a column, another table, or a pattern on the id such as "^(.{8})".
        positive: The value that means yes, where targets are not 0/1, True/False or Yes/No.
        per_label: Whether one-hot target columns are yes/no labels, and not one class of several.
        input_type: Unset, it is settled from the values.
        missing: Targets that count as missing, as `ignore_index` does, beside empty cells and `NA`.
        names: Of the labels or classes, in the order of the score columns.
        delimiter: Of text tables. Unset, it is found from their first rows.
        sheet: Of a workbook that has several; `key` likewise chooses the array of an `.npz`.
        like: A fitted calibrator, whose columns are then looked for, and whose names are used.
        raters: Tables of further raters' labels, which are read like the first.
        by: Each row's site or sub-group, for `evaluate`. It is found as `groups` is.
    """
    choices = Choices(id, target, columns, groups, positive, missing_values(missing, ignore_index), names, by=by)
    read = functools.partial(_read_pair, predictions, (delimiter, sheet, key), like)
    scores = read(labels, choices, per_label, input_type)
    if not raters:
        return scores
    paths = [Path(path) for path in (labels, *([raters] if isinstance(raters, str | os.PathLike) else raters))]
    if any(path.samefile(other) for path, other in itertools.combinations(paths, 2)):
        raise ValueError("One table of labels is given twice, so it would count twice.")
    settled = replace(choices, groups=None, by=None), scores.per_label, scores.input_type
    others = [read(path, *settled, may_lack_rows=True) for path in paths[1:]]
    for path, other in zip(paths[1:], others, strict=True):
        if other.predictions.hints["columns"] != scores.predictions.hints["columns"]:
            raise ValueError(f"{path} has labels for other scores than {labels} has. Choose with columns=NAMES.")
        scores.predictions.hints["labels"].extend(other.predictions.hints["labels"])
    targets = Raters([scores.targets, *(other.targets for other in others)])
    return replace(scores, targets=targets, description=f"{scores.description}; {len(paths)} raters")


def _read_pair(
    predictions: StrPath,
    opening: tuple[str | None, str | None, str | None],
    like: Any,
    labels: StrPath,
    choices: Choices,
    per_label: bool | None,
    input_type: str | None,
    *,
    may_lack_rows: bool = False,
) -> Scores:
    """`opening` is the delimiter, the sheet and the key."""
    opener = TableOpener([predictions, labels], *opening)
    left = opener.open(predictions)
    right = left if left.is_named and left.path.samefile(labels) else opener.open(labels, are_labels=True)
    right = with_all_rows(left, right, choices.id) if may_lack_rows else right
    if like is None:
        return read_schema(left, right, infer_schema(left, right, choices), choices, per_label, input_type)
    if choices.names is not None:
        raise ValueError("names=NAMES does not apply beside a calibrator, which has its own for a table's columns.")
    fitted = tile_map(like)
    schema, choices = schema_for(fitted, left, right, choices)
    if input_type is None:
        input_type = input_type_of_columns(left, list(schema.names), per_label=fitted.per_label)
    with about(predictions):
        check_same_input_type(input_type, fitted.input_type)
    return read_schema(left, right, schema, choices, per_label, fitted.input_type)


def missing_values(missing: Sequence[str], ignore_index: int | None) -> list[str]:
    values = [missing] if isinstance(missing, str) else list(missing)
    return list(map(spelling, values if ignore_index in (None, -100) else [*values, ignore_index]))


def read_schema(
    left: Table, right: Table, schema: Schema, choices: Choices, per_label: bool | None, input_type: str | None
) -> Scores:
    columns, rows, names = list(schema.names), schema.join.rows, list(schema.names.values())
    if len(set(names)) < len(names):
        raise ValueError(f"Several of {names_of(columns)} stand for one label or class. Choose with columns=NAMES.")
    predictions = NamedScores(zip(names, left.scores(columns), strict=True))
    predictions.hints = {
        "columns": [column.name for column in columns] if left.is_named else [],
        "targets": [column.name for column in schema.targets],
        "positive": choices.positive,
        "missing": list(choices.missing),
        "labels": label_digests([right.path]),
    }
    targets: Any
    if schema.classes is None:
        truth = [one[rows] for one in yes_or_no(right, schema.targets, choices.positive, choices.missing)]
        missing = sum(np.count_nonzero(np.isnan(one)) for one in truth)
        per_label = _are_independent(list(predictions.values()), truth, per_label, input_type)
        labels = names if len(truth) == len(names) else [schema.targets[0].name]
        targets = dict(zip(labels, truth, strict=True)) if per_label else np.array(names)[np.argmax(truth, axis=0)]
    elif choices.positive is not None or per_label:
        raise ValueError(
            f"{names_of(columns)} are classes of one label, so positive=VALUE and per-label methods do not apply. "
            "For a yes/no label, choose its score with columns=NAME."
        )
    else:
        name_of = dict(zip(columns, names, strict=True))
        targets = class_of_each_row(schema.targets[0], {text: name_of[c] for text, c in schema.classes.items()})[rows]
        per_label, missing = False, np.count_nonzero(targets == "")
    input_type = input_type or input_type_of_columns(left, columns, per_label=per_label)
    kind = "yes or no" if per_label else f"one of {len(names):,} classes"
    if choices.positive is not None:
        negative = meaning_no(schema.targets[0], choices.positive, choices.missing)
        kind = f"yes for {choices.positive} and no for {listing(negative, 4)}"
    ids = names_of(schema.join.left)
    pairing = f"id: {ids}" if left is right else f"joined by {ids}" if schema.join.left else "paired by position"
    description = (
        f"{left.size:,} rows, {pairing}; scores: {names_of(columns, 4)}, as {in_words(input_type)}; "
        f"target: {names_of(schema.targets, 4)}, {kind}, {missing:,} missing"
    )
    only_target = schema.targets[0].name if len(schema.targets) == 1 else None
    groups = None if choices.groups is None else _groups(left, right, schema, choices.groups, "groups")
    by = None if choices.by is None else _groups(left, right, schema, choices.by, "by", choices.groups)
    return Scores(
        predictions, targets, groups, per_label, input_type, only_target, description, by, np.arange(right.size)[rows]
    )


def input_type_of_columns(table: Table, columns: Sequence[Column], *, per_label: bool) -> str:
    if table.input_type:
        return table.input_type
    step = max(table.size // ROW_PROBES, 1)
    values = np.stack([numbers[::step] for numbers in table.scores(columns)])
    with about(table.path):
        return input_type_of(values, per_label=per_label)


def _are_independent(scores: list[Array], truth: list[Array], per_label: bool | None, input_type: str | None) -> bool:
    """Several 0/1 columns are yes/no labels, unless they are one-hot and the scores could be a softmax model's."""
    one_hot = len(truth) > 1 and not per_label and bool(np.all(sum(truth) == 1))
    if per_label is False and not one_hot:
        raise ValueError("The targets are yes/no labels, and not one-hot, so they need auto, platt, beta or isotonic.")
    if per_label is not None or not one_hot:
        return per_label is not False
    probes = np.stack([one[:: max(len(one) // ROW_PROBES, 1)] for one in scores])
    return not could_be_classes(probes, input_type or input_type_of(probes, per_label=True))


def _groups(left: Table, right: Table, schema: Schema, rule: str, option: str, beside: str | None = None) -> Array:
    """`beside` may name a further table to look for the column in."""
    for table, rows in ((right, schema.join.rows), (left, slice(None))):
        if column := table.get(rule):
            if option == "groups" and (row := pc.index(column.texts, "").as_py()) >= 0:
                raise table.cell_error(column, row, "a group")
            return column.texts.to_numpy()[rows]
    if not is_group_rule(rule := column_of_table(rule, beside)):
        raise ValueError(
            f"Neither {left.path} ({names_of(left.columns)}) nor {right.path} ({names_of(right.columns)}) has the "
            f"column {rule!r}. {option}=COLUMN can also be a table, or a pattern on the id such as '^(.{{8}})'."
        )
    if not schema.join.left:
        raise ValueError("Groups from a table or a pattern need an id for each row. Name it with id=COLUMN.")
    return np.array(groups_of([joined_texts(schema.join.left).to_pylist()], rule, option), object)
