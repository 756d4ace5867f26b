"""Which columns of a table hold scores, and for which label or class."""

from collections.abc import Collection, Sequence

import numpy as np

from calibrant.core.errors import listing, warn
from calibrant.inputs.checks import unexplained_sum
from calibrant.inputs.names import SCORE_WORDS, closest, similar_names, without
from calibrant.io.tables.columns import Column
from calibrant.io.tables.table import Table, names_of


def possible_scores(table: Table, taken: Collection[Column] = ()) -> list[Column]:
    """Numbers that are no id or fold. Beside fractions, whole numbers count only as a model's constant 0 or 1."""
    numeric = [c for c in table.columns if c not in taken and c.is_numeric and not (c.is_named_id or c.is_fold)]
    numeric = [column for column in numeric if column.is_fractional or (column.name and not column.is_index)]
    if any(column.is_fractional for column in numeric) and table.is_named:
        return [c for c in numeric if c.is_fractional or c.is_binary or not len(c.probe) or is_named_score(c)]
    return numeric


def real_scores(columns: Sequence[Column]) -> list[Column]:
    """Those with fractions; or else those that are more than zeros and ones; or else all."""
    return [c for c in columns if c.is_fractional] or [c for c in columns if not c.is_binary] or list(columns)


def is_named_score(column: Column) -> bool:
    return bool(SCORE_WORDS & set(column.words))


def only_score(columns: Sequence[Column]) -> Column | None:
    """The one score beside features: the only probability, or else the only column that is named like a score."""
    likely = [column for column in columns if column.is_probability]
    if not any(map(is_named_score, likely)):
        # A credit_score can be a feature, but a score or a churn_logit cannot.
        named = [column for column in columns if is_named_score(column)]
        likely += [c for c in named if not likely or not without(c.words) or not {"score", "p"} & set(c.words)]
    return columns[0] if len(columns) == 1 else likely[0] if len(likely) == 1 else None


def match(
    table: Table, names: Sequence[str], among: Sequence[Column], *, any_prefix: bool = False
) -> dict[str, Column]:
    """The column that holds the scores for each name that has one."""
    available, matched = [column.name for column in among], {}
    for name, similar in similar_names(names, available, any_prefix=any_prefix).items():
        # Beside its scores, a column of zeros and ones is a decision or a copy of the target.
        found = closest(name, [at for at in similar if among[at].is_fractional] or similar, available)
        if len(found) > 1:
            several = listing(available[at] for at in found)
            raise ValueError(f"{table.path} has several columns for {name!r}: {several}. Choose with columns=NAMES.")
        matched[name] = among[found[0]]
    return matched


def with_absent_classes(table: Table, matched: Collection[Column], scores: Sequence[Column]) -> list[Column]:
    """The columns of all classes. One that no target names is a rare class or else a feature."""
    patterns = {_pattern(column) for column in matched}
    classes = [column for column in scores if column in matched or _pattern(column) in patterns - {()}]
    everything = [column for column in scores if column in classes or column.is_fractional]
    for columns in (classes, everything):
        if classes == everything or _sum_to_one(columns):
            return columns
    unknown = names_of([column for column in everything if column not in classes])
    raise ValueError(f"No target names {unknown} of {table.path}. Name the classes' columns with columns=NAMES.")


def warn_if_crossed(names: Sequence[str], columns: Sequence[Column]) -> None:
    """Columns that an option puts in order are used so, even if their names say otherwise."""
    similar = similar_names(names, [column.name for column in columns])
    if crossed := [name for at, name in enumerate(names) if at not in similar.get(name, [at])]:
        warn(f"The columns are used in the order given, although another is named like {listing(crossed)}.")


def _pattern(column: Column) -> tuple[str, ...]:
    """What the columns of all classes share: a first word, a last word such as prob, or being a number."""
    words = tuple("#" if word.isdigit() else word for word in column.words)
    if "#" in words:
        return words
    return () if len(words) < 2 else ("*", words[-1]) if words[-1] in SCORE_WORDS else (words[0], "*")


def _sum_to_one(columns: Sequence[Column]) -> bool:
    values = np.stack([column.numbers[:1000] for column in columns])
    return bool(np.isfinite(values).all() and values.min() > -0.5 and unexplained_sum(values) is None)
