"""Map class names to the column indices of the predictions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_array, to_numpy
from calibrant.core.errors import listing
from calibrant.inputs.names import bare_name, closest, similar_names
from calibrant.inputs.streams import is_stream
from calibrant.inputs.targets.ranks import RankedSample, rank_columns
from calibrant.inputs.targets.text import MISSING_WORDS, WORD_VALUES, factorize_text, parse_numbers, parse_targets

# One assignment of classes to columns is accepted over another if it fits better by this many standard errors.
_MIN_ORDER_Z_SCORE = 3.0
# The text of a null value, which is never a class name.
_NULL_TEXTS = ("", "nan", "<NA>")
_COLUMN_ADVICE = "Pass predictions as a data frame whose columns are named after the classes, or pass class indices."


def encode_classes(predictions: Any, targets: Any, class_names: Sequence[str] | None = None) -> Any:
    """Convert text targets to column indices of `predictions`, with NaN for missing. Return other input as is.

    Without `class_names`, the columns are named by `infer_class_names`.

    >>> encode_classes([[0.9, 0.1], [0.2, 0.8]], ["cat", "dog"]).tolist()
    [0, 1]
    """
    factorized = factorize_text(targets)
    if factorized is None:
        return targets
    texts, codes = factorized
    if codes.ndim != 1 or is_stream(predictions):
        return parse_targets(targets)
    if class_names is not None and len(class_names) > 1 and not _is_index_range(class_names):
        indices = _match_names(texts, class_names)
        if not np.isinf(indices).any():
            return _narrow_indices(indices[codes])
        if not _are_class_indices(texts, len(class_names)):
            unknown = [text for text, index in zip(texts, indices, strict=True) if np.isinf(index)]
            raise ValueError(
                f"targets has the classes {listing(unknown)}, but predictions has only {listing(class_names)}."
            )
    inferred_names = _infer_column_names(predictions, texts, codes)
    if inferred_names is None:
        return parse_targets(targets)
    return _narrow_indices(_match_names(texts, inferred_names)[codes])


def infer_class_names(predictions: Any, targets: Any) -> tuple[str, ...] | None:
    """Return the names that text `targets` give to unnamed columns, or None if `targets` are column indices.

    The names are in sorted order, as in scikit-learn. That order is tested against `predictions`.
    """
    factorized = factorize_text(targets)
    if factorized is None or factorized[1].ndim != 1 or is_stream(predictions):
        return None
    return _infer_column_names(predictions, *factorized)


def encode_frame_classes(predictions: Array, targets: Any, class_names: Sequence[str]) -> Any:
    """Like `encode_classes`, for named columns: if those are called 1, 2, 3, a target of 1 means the first."""
    if factorize_text(targets) is not None:
        return encode_classes(predictions, targets, class_names)
    class_numbers = _parse_class_numbers(class_names)
    if class_numbers is None or _is_index_range(class_names):
        return targets
    values, codes = np.unique(to_numpy(targets), return_inverse=True)
    if not np.isin(values[~np.isnan(values)], class_numbers).all():
        return targets
    indices = np.array([math.nan if math.isnan(value) else class_numbers.index(value) for value in values.tolist()])
    return _narrow_indices(indices[codes])


def _parse_class_numbers(class_names: Sequence[str]) -> list[int] | None:
    """Return the distinct integers in names such as "2" or "prob_2", or None if some name has none."""
    texts = [name if name.lstrip("-").isdigit() else bare_name(name) for name in class_names]
    if not all(text.lstrip("-").isdigit() for text in texts) or len(set(texts)) < len(texts):
        return None
    return list(map(int, texts))


def _is_index_range(class_names: Sequence[str]) -> bool:
    return list(class_names) == list(map(str, range(len(class_names))))


def _match_names(texts: Sequence[str], class_names: Sequence[str]) -> Array:
    """Return each text's index in `class_names`: NaN if it is missing, and infinity if it has no unique match."""
    indices = np.array([math.nan if text.casefold() in MISSING_WORDS else math.inf for text in texts])
    candidates = similar_names(texts, class_names, any_prefix=True)
    for text_index, text in enumerate(texts):
        matches = closest(text, candidates.get(text, ()), class_names)
        if text and len(matches) == 1:
            indices[text_index] = matches[0]
    return indices


def _are_class_indices(texts: Sequence[str], class_count: int) -> bool:
    """Return whether `texts` are numerals or missing or, with at most two classes, yes/no words."""
    has_words = any(not math.isnan(WORD_VALUES.get(text.casefold(), math.nan)) for text in texts)
    return not np.isinf(parse_numbers(texts)).any() and (class_count <= 2 or not has_words)


def _infer_column_names(predictions: Any, texts: Sequence[str], codes: Array) -> tuple[str, ...] | None:
    scores = as_array(predictions, "predictions")
    if scores.ndim != 2 or scores.shape[1] < 2 or len(scores) != len(codes):
        return None
    if _are_class_indices(texts, scores.shape[1]):
        return _infer_numeral_order(scores, texts, codes)
    class_names = _select_class_names(texts, scores.shape[1])
    sample = rank_columns(scores, _match_names(texts, class_names)[codes])
    _check_column_order(sample, class_names)
    for index, name in enumerate(class_names):
        if name.casefold() in MISSING_WORDS and sample.compute_class_z_score(index) < _MIN_ORDER_Z_SCORE:
            raise ValueError(
                f"{name!r} in targets may be a missing value or the class of column {index}. {_COLUMN_ADVICE}"
            )
    return tuple(class_names)


def _infer_numeral_order(scores: Array, texts: Sequence[str], codes: Array) -> tuple[str, ...] | None:
    """Return the numerals in text order ("1", "10", "2") if the columns follow it, or None if they are indices."""
    class_count = scores.shape[1]
    indices = parse_numbers(texts)[codes]
    sample = rank_columns(scores, np.where(np.isin(indices, np.arange(class_count)), indices, np.nan))
    numerals = list(map(str, range(class_count)))
    sorted_numerals = sorted(numerals)
    if sorted_numerals != numerals and set(numerals) <= set(texts):
        text_order_columns = np.argsort(np.array(sorted_numerals, np.intp))
        z_score = sample.compute_order_z_score(text_order_columns)
        if abs(z_score) < _MIN_ORDER_Z_SCORE:
            raise ValueError(
                "targets holds numerals as text, and the unnamed columns of predictions may be in numeric order "
                f"(1, 2, 10) or in text order (1, 10, 2). {_COLUMN_ADVICE}"
            )
        if z_score > 0:
            _check_column_order(replace(sample, classes=text_order_columns[sample.classes]), sorted_numerals)
            return tuple(sorted_numerals)
    _check_column_order(sample, numerals)
    return None


def _select_class_names(texts: Sequence[str], class_count: int) -> list[str]:
    """Return `class_count` sorted names. Spellings that differ in case, "None" and "N/A" are classes only if needed."""
    names = {text for text in texts if text.casefold() not in MISSING_WORDS}
    case_insensitive_names = set({name.casefold(): name for name in sorted(names)}.values())
    names_with_none = names | {text for text in texts if text.casefold() == "none"}
    for candidate in (case_insensitive_names, names, names_with_none, set(texts).difference(_NULL_TEXTS)):
        if len(candidate) == class_count:
            return sorted(candidate)
    raise ValueError(
        f"targets has {len(names)} class names ({listing(sorted(names))}), but predictions has {class_count} unnamed "
        f"columns. {_COLUMN_ADVICE}"
    )


def _check_column_order(sample: RankedSample, class_names: Sequence[str]) -> None:
    """Raise if another assignment of classes to columns ranks each class's rows significantly higher."""
    best_columns = sample.find_best_columns()
    if sample.compute_order_z_score(best_columns) > _MIN_ORDER_Z_SCORE:
        best_order = [class_names[index] for index in np.argsort(best_columns)]
        raise ValueError(
            f"The unnamed columns of predictions do not match the sorted class names ({listing(class_names)}); the "
            f"order {listing(best_order)} fits better. {_COLUMN_ADVICE}"
        )


def _narrow_indices(indices: Array) -> Array:
    return indices if np.isnan(indices).any() else indices.astype(np.int64)
