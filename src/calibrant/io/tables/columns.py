"""A column of a table: its cells as text, as numbers or as a few distinct values."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.backend.arrays import Array
from calibrant.inputs.checks import looks_like_probabilities
from calibrant.inputs.names import words_of
from calibrant.inputs.targets.text import MISSING_WORDS, WORD_VALUES

_SPACES = " \t\u00a0\u200b\u202f\ufeff"
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|ids|path|file|filename)$|^id[\W_])|[a-z](ID|Id)$|UID$")
_FOLD_NAME = re.compile(r"(k|cv|strat)?[\W_]?folds?([\W_]?(id|no|number))?|split", re.IGNORECASE)
_INDEX_NAME = re.compile(r"|index|unnamed: 0|x|\.\.\.1", re.IGNORECASE)
_PROBE_ROWS = 1000
# A column is of a kind if this share of its cells is, so that a stray cell is reported and does not disqualify it.
_MOSTLY = 0.9


class Column:
    def __init__(self, name: str, cells: pa.ChunkedArray) -> None:
        self.name, self.cells, self.words = name, cells, words_of(name)

    @cached_property
    def texts(self) -> pa.ChunkedArray:
        """The cells as ids and groups are compared: trimmed, with one spelling of spaces and accents."""
        texts = _trimmed(self.cells)
        if not pc.all(pc.string_is_ascii(texts)).as_py():
            texts = pc.utf8_normalize(pc.replace_substring_regex(texts, "[\u00a0\u202f]", " "), "NFD")
        whole = r"^-?\d+\.0+$"
        if re.match(whole, texts[0].as_py()) and pc.all(pc.match_substring_regex(texts, whole)).as_py():
            return pc.replace_substring_regex(texts, r"\.0+$", "")
        return texts

    @cached_property
    def numbers(self) -> Array:
        """NaN where a cell is missing, and infinite where it is no number."""
        return _numbers(self.cells) if self.plain_numbers is None else self.plain_numbers

    @cached_property
    def plain_numbers(self) -> Array | None:
        """The numbers, if no cell has a comma, a word or the like."""
        return _plain_numbers(self.cells)

    @cached_property
    def values(self) -> tuple[list[str], Array, Array]:
        """The distinct values as text and as numbers, and each row's position among them. 1.00 is 1."""
        cells = self.cells if pa.types.is_string(self.cells.type) else _trimmed(self.cells)
        encoded = pc.dictionary_encode(cells, "encode").combine_chunks()
        texts, numbers = _trimmed(encoded.dictionary).to_pylist(), _numbers(encoded.dictionary)
        for at, number in enumerate(numbers.tolist()):
            is_decimal = np.isfinite(number) and re.search(r"\d[.,e]", texts[at])
            texts[at] = f"{number:.15g}" if is_decimal else " ".join(texts[at].split())
        # Late is late where that leaves two answers. Among more classes, a can differ from A.
        folded = [text.casefold() for text in texts]
        answers = set(folded) - set(MISSING_WORDS)
        keys = folded if len(answers) <= 2 else texts
        # Beside one word, such as Mass, None is the other answer.
        if len(answers) == 1 and np.isinf(numbers).any():
            numbers = np.where(np.array(folded) == "none", np.inf, numbers)
        _, first, merged = np.unique(keys, return_index=True, return_inverse=True)
        positions = merged.astype(np.min_scalar_type(len(first)))[encoded.indices.to_numpy()]
        return [texts[index] for index in first], numbers[first], positions

    @cached_property
    def probe(self) -> Array:
        """The numbers in the first and the last rows, without the missing ones."""
        ends = self.cells[:_PROBE_ROWS].chunks + self.cells[_PROBE_ROWS:][-_PROBE_ROWS:].chunks
        numbers = _numbers(pa.chunked_array(ends, self.cells.type))
        return numbers[~np.isnan(numbers)]

    @cached_property
    def is_numeric(self) -> bool:
        return bool(2 * (self.probe < np.inf).sum() >= len(self.probe))

    @cached_property
    def is_binary(self) -> bool:
        return bool(((abs(self.probe) == 1) | (self.probe == 0)).sum() > _MOSTLY * len(self.probe))

    @cached_property
    def is_fractional(self) -> bool:
        if self.is_numeric and (self.probe != np.rint(self.probe)).any():
            return True
        # The scores of a rare label can be zero in all the rows probed.
        return self.is_binary and bool((self.values[1][np.isfinite(self.values[1])] % 1).any())

    @property
    def is_probability(self) -> bool:
        return self.is_fractional and looks_like_probabilities(self.probe[np.isfinite(self.probe)])

    @cached_property
    def hardly_repeats(self) -> bool:
        head = _trimmed(self.cells[:_PROBE_ROWS])
        return bool(len(head.unique()) > max(_MOSTLY * len(head), 2))

    @property
    def has_two_values(self) -> bool:
        return not self.hardly_repeats and int((~np.isnan(self.values[1])).sum()) == 2

    @property
    def is_fold(self) -> bool:
        return bool(_FOLD_NAME.fullmatch(self.name)) and not self.is_fractional

    @property
    def is_index(self) -> bool:
        """Named as pandas and R name the index that they save."""
        return bool(_INDEX_NAME.fullmatch(self.name)) and not self.is_fractional and not self.is_binary

    @property
    def is_named_id(self) -> bool:
        return self.name.lower() == "id" or bool(
            _ID_NAME.search(self.name) and not (self.is_fractional or self.is_fold)
        )


def text_column(texts: Sequence[str]) -> Column:
    """Text from elsewhere, to be compared with a table's."""
    return Column("", pa.chunked_array([texts], pa.string()))


def spelling(value: object) -> str:
    """A value that an option names, as it is compared with a column's."""
    return text_column([str(value)]).values[0][0].casefold()


def _trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        texts = cells.cast(pa.string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        # Parquet can hold raw bytes, UUIDs and lists.
        texts = pa.chunked_array([[None if cell is None else str(cell) for cell in cells.to_pylist()]], pa.string())
    return pc.utf8_trim(texts, _SPACES).fill_null("")


def _plain_numbers(cells: pa.ChunkedArray) -> Array | None:
    try:
        # Failing is slow for each cell, so the first rows are tried first.
        cells[:_PROBE_ROWS].cast(pa.float64(), safe=False)
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def _numbers(cells: pa.ChunkedArray) -> Array:
    if (plain := _plain_numbers(cells)) is not None:
        return plain
    texts = pc.ascii_lower(_trimmed(cells))
    digits = pc.replace_substring(pc.replace_substring(pc.utf8_rtrim(texts, "%" + _SPACES), ",", "."), "−", "-")
    readable = pc.match_substring_regex(digits, r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$|^-inf(inity)?$")
    numbers = pc.if_else(readable, digits, "inf").cast(pa.float64())
    numbers = pc.if_else(pc.ends_with(texts, "%"), pc.divide(numbers, 100.0), numbers)
    of_words = pc.take(list(WORD_VALUES.values()), pc.index_in(texts, pa.array(WORD_VALUES)))
    return pc.coalesce(of_words, numbers).to_numpy(zero_copy_only=False)
