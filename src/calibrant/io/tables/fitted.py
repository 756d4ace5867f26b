"""Find, in a new table, the columns that a calibrator or a blend was fitted on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from calibrant.core.errors import listing
from calibrant.fitted.maps import TileMap
from calibrant.inputs.checks import DOZENS
from calibrant.inputs.names import closest, similar_names, without
from calibrant.io.tables.columns import Column
from calibrant.io.tables.schema import Choices, Schema, infer_schema
from calibrant.io.tables.scores import match, only_score, possible_scores, real_scores, warn_if_crossed
from calibrant.io.tables.table import Table, names_of


def columns_for(
    table: Table,
    names: Sequence[str],
    given: Sequence[str] | None,
    remembered: Sequence[str],
    *,
    any_name: bool = False,
) -> list[Column]:
    """The score column of each label or class: as `given`, as `remembered` from the fit, or by its name.

    One label also takes a lone score with a name such as `pred`, or with `any_name`, or if none is remembered.
    """
    if given:
        columns = table.find(given, "columns")
        if len(columns) != len(names):
            raise ValueError(f"columns=NAMES must name one column for each of {listing(names)}, in that order.")
        warn_if_crossed(names, columns)
        return columns
    among = possible_scores(table)
    real, same = real_scores(among), [column for name in remembered if (column := table.get(name))]
    # The name that held the scores at the fit may here hold a copy of the targets.
    if len(same) == len(names) and set(same) & set(real):
        return same
    matched = match(table, names, among, any_prefix=len(real) == len(names) > 1)
    is_found = len(set(matched.values())) == len(names) and bool(set(matched.values()) & set(real))
    if is_found:
        columns = [matched[name] for name in names]
    elif len(names) == 1 and (lone := only_score(real)) and (any_name or not remembered or not without(lone.words)):
        columns = [lone]
    else:
        columns = []
    if not columns or (table.size >= DOZENS and not any(c.is_fractional or not c.is_binary for c in columns)):
        missing = [name for name in names if name not in matched] or names
        raise ValueError(
            f"{table.path} has no scores for {listing(missing)}. It has {names_of(table.columns)}; "
            "name the score columns, in the fitted order, with columns=NAMES."
        )
    return columns


def schema_for(fitted: TileMap, left: Table, right: Table, choices: Choices) -> tuple[Schema, Choices]:
    """The schema with the calibrator's names. What the user has left unsaid is as at the fit, where it can be."""
    known, hints = fitted.shown_names, fitted.hints
    if not left.is_named:
        choices = replace(choices, names=known)
    elif hints.get("columns") and not (choices.columns or choices.target):
        columns = columns_for(left, known, None, hints["columns"])
        choices = replace(choices, columns=[column.name for column in columns], names=known)
    choices = replace(choices, missing=choices.missing or hints.get("missing", ()))
    targets = hints.get("targets", known if fitted.per_label else ())
    may_remember = not choices.target and (choices.names or not choices.columns or len(known) == 1)
    if may_remember and targets and all((column := right.get(name)) and not column.is_fractional for name in targets):
        as_fitted = replace(choices, target=targets, is_remembered=True)
        # Columns of those names may here hold the model's decisions.
        with suppress(ValueError):
            schema = infer_schema(left, right, as_fitted)
            positive = hints.get("positive") if choices.positive is None else choices.positive
            return _respelled(schema, choices, known), replace(as_fitted, positive=positive)
    return _respelled(infer_schema(left, right, choices), choices, known), choices


def _respelled(schema: Schema, choices: Choices, known: Sequence[str]) -> Schema:
    if choices.names:
        return schema
    if len(schema.names) == len(known) == 1:
        return replace(schema, names=dict(zip(schema.names, known, strict=True)))
    similar = similar_names(list(schema.names.values()), known)
    spelled = {name: known[closest(name, found, known)[0]] for name, found in similar.items()}
    return replace(schema, names={column: spelled.get(name, name) for column, name in schema.names.items()})
