"""The cells of target columns, as yes and no or as class names."""

from collections.abc import Collection, Sequence

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import listing
from calibrant.io.tables.columns import Column, spelling
from calibrant.io.tables.table import Table


def yes_or_no(table: Table, columns: Sequence[Column], positive: str | None, missing: Collection[str]) -> list[Array]:
    """0, 1 or NaN for each row of each column. Any other number is left for the fit to report."""
    answers = [_answers(column, positive, missing) for column in columns]
    texts, known = np.array(columns[0].values[0]), ~np.isnan(answers[0])
    if positive is not None and not any((one == 1).any() for one in answers):
        raise ValueError(
            f"No target in {table.path} is {positive!r}, as positive=VALUE says; they are {listing(texts)}."
        )
    if len(columns) == 1 and known.sum() == 2 and 0 not in answers[0]:
        values = listing(texts[known])
        raise ValueError(f"Column {columns[0].name!r} of {table.path} has the values {values}. Pass positive=VALUE.")
    for column, numbers in zip(columns, answers, strict=True):
        if np.isinf(numbers).any():
            row = int(np.isinf(numbers)[column.values[2]].argmax())
            raise table.cell_error(column, row, "0 or 1, or a word that positive=VALUE or missing=VALUES explains,")
    return [numbers.astype(np.float32)[column.values[2]] for column, numbers in zip(columns, answers, strict=True)]


def meaning_no(column: Column, positive: str, missing: Collection[str]) -> list[str]:
    return [
        text for text, answer in zip(column.values[0], _answers(column, positive, missing), strict=True) if not answer
    ]


def class_of_each_row(column: Column, names: dict[str, str]) -> Array:
    """An empty name is a missing target."""
    texts, _, positions = column.values
    return np.array([names.get(text, "") for text in texts])[positions]


def _answers(column: Column, positive: str | None, missing: Collection[str]) -> Array:
    """What each of the column's distinct values means."""
    texts, numbers = [text.casefold() for text in column.values[0]], column.values[1]
    is_missing = np.isnan(numbers) | np.isin(texts, list(missing))
    if positive is None:
        return np.where(is_missing, np.nan, numbers)
    # A cell can list several findings, as ChestX-ray14's Edema|Mass does.
    wanted = spelling(positive)
    is_yes = np.array([text == wanted or wanted in text.split("|") for text in texts])
    return np.where(is_missing & ~is_yes, np.nan, is_yes)
