"""Parse yes/no words, numerals and missing-value markers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, is_tensor
from calibrant.core.errors import listing

MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", ".")
WORD_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(MISSING_WORDS, math.nan)


def parse_targets(targets: Any, argument: str = "targets") -> Any:
    """Convert text such as "Yes", "false", "1" and "NA" to floats, with NaN for missing. Return other input as is.

    >>> parse_targets(["Yes", "no", None]).tolist()
    [1.0, 0.0, nan]
    """
    factorized = factorize_text(targets)
    if factorized is None:
        return targets
    texts, codes = factorized
    values = parse_numbers(texts)
    if np.isinf(values).any():
        unknown = [text for text, value in zip(texts, values, strict=True) if np.isinf(value)]
        raise ValueError(
            f"{argument} must hold numbers, True/False or Yes/No, but has {listing(map(repr, unknown))}. Convert it: "
            f"to `{argument} == positive_class` for binary scores, or else to the column index of each class."
        )
    return values[codes]


def factorize_text(values: Any) -> tuple[list[str], Array] | None:
    """Return the distinct texts and each element's index among them, or None if `values` is not a text array."""
    if values is None or is_tensor(values):
        return None
    if isinstance(values, list | tuple) and any(getattr(element, "ndim", 0) for element in values[:1]):
        return None
    try:
        array = np.asarray(values)
    except ValueError:
        # `as_array` reports ragged input, with the argument's name.
        return None
    if array.dtype.kind not in "OSTU" or not array.ndim or not array.size or np.ndim(array.flat[0]):
        return None
    if array.dtype.kind in "OT":
        array = np.array(["" if value is None else str(value) for value in array.flat]).reshape(array.shape)
    texts, codes = np.unique(array.astype(str), return_inverse=True)
    return [" ".join(text.split()) for text in texts.tolist()], codes


def parse_numbers(texts: Sequence[str]) -> Array:
    """Return each text's value: NaN if it is missing, and infinity if it is not a number or a yes/no word."""
    values = np.empty(len(texts))
    for index, text in enumerate(texts):
        try:
            values[index] = float(WORD_VALUES.get(text.casefold(), text))
        except ValueError:
            values[index] = math.inf
    return values
