"""Decide what two tables mean: the id, the scores and the targets. No file is touched here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.core.errors import listing
from calibrant.inputs.checks import DOZENS
from calibrant.inputs.names import without
from calibrant.io.tables.columns import Column
from calibrant.io.tables.evidence import is_cut, is_named_prediction, skill
from calibrant.io.tables.ids import Join, join
from calibrant.io.tables.scores import (
    is_named_score,
    only_score,
    possible_scores,
    real_scores,
    warn_if_crossed,
    with_absent_classes,
)
from calibrant.io.tables.table import Table, names_of
from calibrant.io.tables.targets import PREDICTED, TargetSearch


@dataclass(frozen=True)
class Choices:
    """What the user has said, as in `read_scores`."""

    id: str | Sequence[str] | None = None
    target: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    groups: str | None = None
    positive: str | None = None
    # Targets that count as missing, in the spelling that `columns.spelling` gives.
    missing: Sequence[str] = ()
    names: Sequence[str] | None = None
    # Whether `target` is only what a calibrator remembers, and must still be no cut of the scores.
    is_remembered: bool = False
    # Whether each score column is another model's score for one target.
    are_models: bool = False
    by: str | None = None


@dataclass(frozen=True, eq=False)
class Schema:
    """`names` gives each score column its label, class or model. `classes` has the column of each class value."""

    join: Join
    names: dict[Column, str]
    targets: list[Column]
    classes: dict[str, Column] | None = None


def infer_schema(left: Table, right: Table, choices: Choices) -> Schema:
    """`left` holds the scores and `right` the labels. They may be one table."""
    joined = join(left, right, choices.id)
    given, targets = left.find(choices.columns or (), "columns"), right.find(choices.target or (), "target")
    if set(given) & set(targets):
        raise ValueError("target=NAMES and columns=NAMES name the same column.")
    groups = (table.get(name) for table in (left, right) for name in (choices.groups, choices.by) if name)
    taken = {*joined.left, *joined.right, *targets, *filter(None, groups)}
    scores = given or _scores(left, right, joined, taken)
    candidates = targets or _possible_targets(right, taken | set(scores))
    search = TargetSearch(left, right, joined.rows, candidates, bool(targets) and not choices.is_remembered)
    if choices.are_models and len(models := given or _models(left, real_scores(scores), left is right)) > 1:
        return Schema(joined, {column: column.name for column in models}, [search.only_target(models)])
    schema = (
        _in_order(search, joined, scores, choices)
        or _by_name(search, joined, scores)
        or _of_classes(search, joined, scores, choices)
        or _of_lone_score(search, joined, scores, choices)
    )
    if schema is None:
        raise _no_match(search, given or real_scores(scores))
    if not choices.names:
        return schema
    if not len(set(choices.names)) == len(choices.names) == len(schema.names):
        raise ValueError(
            f"{names_of(list(schema.names))} need one distinct name each, not {listing(choices.names)}, as names=NAMES."
        )
    if left.is_named:
        warn_if_crossed(choices.names, list(schema.names))
    return replace(schema, names=dict(zip(schema.names, choices.names, strict=True)))


def _in_order(search: TargetSearch, joined: Join, scores: list[Column], choices: Choices) -> Schema | None:
    """Yes/no labels that options put in order, or that pair by position because one side is an array."""
    has_names, targets = search.left.is_named and search.right.is_named, []
    if choices.target:
        targets = search.candidates if choices.columns or not has_names else []
    elif choices.names and all(search.right.get(name) in search.candidates for name in choices.names):
        targets = search.right.find(choices.names, "names")
    elif not has_names:
        targets = [column for column in search.candidates if column.is_binary]
    if len(targets) != len(scores) or (len(scores) == 1 and not choices.target):
        return None
    pairs = dict(zip(scores, targets, strict=True))
    if search.are_all_cuts(pairs):
        raise search.only_cuts(targets)
    if has_names and search.confirmed:
        warn_if_crossed([column.name for column in targets], scores)
    return _of_labels(search, joined, pairs)


def _by_name(search: TargetSearch, joined: Join, scores: list[Column]) -> Schema | None:
    pairs = search.by_name(scores) if search.left.is_named and search.right.is_named else {}
    return _of_labels(search, joined, pairs) if pairs else None


def _of_classes(search: TargetSearch, joined: Join, scores: list[Column], choices: Choices) -> Schema | None:
    is_listed = bool(choices.columns) or not search.left.is_named
    real = scores if is_listed else real_scores(scores)
    if choices.names and len(choices.names) == len(real):
        scores, is_listed = real, True
    missing, names = ["", *choices.missing], choices.names if is_listed else None
    if len(real) < 2 or not (found := search.of_classes(scores, missing, names or (), may_count=is_listed)):
        return None
    target, classes = found
    columns = scores if is_listed else with_absent_classes(search.left, set(classes.values()), scores)
    of_headers = {column: " ".join(without(column.words)) or column.name for column in columns}
    return Schema(joined, of_headers | {column: text for text, column in classes.items()}, [target], classes)


def _of_lone_score(search: TargetSearch, joined: Join, scores: list[Column], choices: Choices) -> Schema | None:
    is_listed = bool(choices.columns) or not search.left.is_named
    real = real_scores(scores)
    if (is_listed and len(scores) > 1) or not (score := only_score(real)):
        return None
    if not choices.columns:
        _check_not_confidence(search.left, score)
    target = search.only_target([score])
    # A probability without a score's name is a feature after all, if another column predicts the target far better.
    if len(real) > 1 and not is_named_score(score):
        least = max(PREDICTED, 2 * skill(target, joined.rows, [score]))
        if better := [column for column in real if skill(target, joined.rows, [column]) > least]:
            raise _which_scores(search.left, [score, *better])
    return _of_labels(search, joined, {score: target})


def _of_labels(search: TargetSearch, joined: Join, pairs: dict[Column, Column]) -> Schema:
    names = {score: (target if search.right.is_named else score).name for score, target in pairs.items()}
    return Schema(joined, names, list(pairs.values()))


def _no_match(search: TargetSearch, scores: list[Column]) -> ValueError:
    candidates = search.candidates
    if candidates and not search.confirmed and all(is_cut(column, search.rows, scores) for column in candidates):
        return search.only_cuts(candidates)
    return ValueError(
        f"The columns {names_of(scores)} of {search.left.path} match neither the yes/no columns of {search.right.path} "
        f"nor the classes in one of them ({names_of(candidates)}). Choose the scores with columns=NAMES. Then give "
        "their targets in the same order with target=NAMES, or their classes with names=NAMES."
    )


def _which_scores(table: Table, columns: list[Column]) -> ValueError:
    return ValueError(f"Which columns of {table.path} are scores: {names_of(columns)}? Pass columns=NAMES.")


def _check_not_confidence(table: Table, score: Column) -> None:
    """PyCaret's score is that of whichever class it predicts, so it is never below 0.5."""
    if not score.is_probability or table.size < DOZENS or score.probe.min() < 0.5:
        return
    two_valued = [column for column in table.columns if column.has_two_values]
    if decisions := [c for c in two_valued if is_named_prediction(c) or (c.name == "Label" and len(two_valued) > 1)]:
        raise ValueError(
            f"{score.name!r} of {table.path} is never below 0.5, so it seems to be the confidence in "
            f"{decisions[0].name!r}. Save one class's probability (in PyCaret, with raw_score=True). "
            "If this is that, confirm it with columns=NAME."
        )


def _scores(left: Table, right: Table, joined: Join, taken: set[Column]) -> list[Column]:
    scores = possible_scores(left, taken)
    if left is right:
        named = [column for column in scores if is_named_score(column) and not column.is_binary]
        scores = [column for column in scores if column.is_fractional or column in named]
    elif left.is_named:
        copies = {column for column in scores if (twin := right.get(column.name)) and _is_copy(column, twin, joined)}
        scores = possible_scores(left, taken | copies)
    if not scores:
        raise ValueError(
            f"{left.path} has no column of scores, only {names_of(left.columns)}. The predictions come first; "
            "if they are here, name them with columns=NAMES."
        )
    return scores


def _is_copy(column: Column, twin: Column, joined: Join) -> bool:
    """A target or a feature that stands in both tables. A label can be all zeros in both without being a copy."""
    if column.is_fractional != twin.is_fractional or not np.nan_to_num(column.numbers).any():
        return False
    return np.array_equal(column.numbers, twin.numbers[joined.rows], equal_nan=True)


def _possible_targets(table: Table, taken: set[Column]) -> list[Column]:
    whole = [column for column in table.columns if column.name and (column.is_binary or not column.is_fractional)]
    return [c for c in whole if not (c in taken or c.is_named_id or c.is_fold or c.is_index)]


def _models(table: Table, scores: list[Column], are_beside_labels: bool) -> list[Column]:
    """Beside the labels, features can stand among the models. Names or one common scale must tell them apart."""
    named, probabilities = list(filter(is_named_score, scores)), [c for c in scores if c.is_probability]
    if not are_beside_labels or len(named) == len(scores) or (not named and len(probabilities) in (0, len(scores))):
        return scores
    if len(named) > 1 and set(probabilities) <= set(named):
        return named
    raise _which_scores(table, scores)
