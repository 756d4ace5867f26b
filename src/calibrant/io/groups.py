"""Groups for cases or rows, from a table of them or from a pattern on their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from calibrant.core.errors import listing
from calibrant.io.formats.suffixes import is_table, split_name


def is_group_rule(rule: str) -> bool:
    return group_table(rule) is not None or ("(" in rule and ")" in rule)


def group_table(rule: str | None) -> Path | None:
    """The table in `patients.csv` or `patients.csv:COLUMN`."""
    return next((Path(path) for path in (rule, rule.rpartition(":")[0]) if is_table(path)), None) if rule else None


def column_of_table(rule: str, groups: str | None) -> str:
    """A bare column's name is one of the table that gives the groups, if there is one."""
    table = group_table(groups)
    return rule if table is None or is_group_rule(rule) else f"{table}:{rule}"


def groups_of(spellings: Sequence[Sequence[str]], rule: str, option: str) -> list[str]:
    """The group of each name. `spellings` lists the names, and then other ways in which a table may write them."""
    if path := group_table(rule):
        return _from_table(spellings, path, None if is_table(rule) else rule.rpartition(":")[2], option)
    if not is_group_rule(rule):
        raise ValueError(
            f"{option}={rule} does not apply here. Pass a table as FILE:COLUMN, or a pattern on the names with "
            "the group in brackets, such as '^(.{8})'."
        )
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise ValueError(f"The pattern of {option}, {rule!r}, is not a regular expression: {error}.") from error
    found = [match and " ".join(filter(None, match.groups())) for match in map(pattern.search, spellings[0])]
    if unmatched := [name for name, group in zip(spellings[0], found, strict=True) if not group]:
        raise ValueError(f"The pattern of {option}, {rule!r}, finds no group in {listing(unmatched, 5)}.")
    return list(map(str, found))


def _from_table(spellings: Sequence[Sequence[str]], path: Path, name: str | None, option: str) -> list[str]:
    from calibrant.io.tables.columns import text_column
    from calibrant.io.tables.table import TableOpener, names_of

    table, readings = TableOpener([path]).open(path), []
    wanted = [text_column(names).texts.to_pylist() for names in spellings]
    for key in table.columns:
        cells = key.texts.to_pylist()
        for keys in (cells, [split_name(Path(cell))[0] for cell in cells]):
            readings += [(key, keys, names) for names in wanted if set(names) <= set(keys)][:1]
    if not readings:
        raise ValueError(f"No column of {path} has all the names that need a group, such as {listing(wanted[0], 3)}.")
    # An index of 0, 1, 2 can hold the names by chance.
    key, keys, names = min(readings, key=lambda reading: reading[0].is_index)
    others = table.find([name], option) if name else [c for c in table.columns if c is not key and not c.is_index]
    if len(others) != 1:
        raise ValueError(f"Which column of {path} holds the groups: {names_of(others)}? Write it as {path}:COLUMN.")
    groups: dict[str, set[str]] = {name: set() for name in names}
    for own, group in zip(keys, others[0].texts.to_pylist(), strict=True):
        groups.get(own, set()).add(group)
    # A missing site is a sub-group of its own, but a missing patient cannot be kept with the right cases.
    refused = {""} if option == "groups" else set()
    if unclear := [name for name, found in groups.items() if len(found) > 1 or refused & found]:
        raise ValueError(f"{path} gives no group, or several, for {listing(unclear, 5)}.")
    return [min(groups[name]) for name in names]
