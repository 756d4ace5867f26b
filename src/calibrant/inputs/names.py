"""Which column belongs to which label or class: one rule for data frames and for files."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

PREDICTION_WORDS = frozenset({"pred", "preds", "predict", "predicted", "prediction", "predictions"})
SCORE_WORDS = PREDICTION_WORDS | {
    *("p", "prob", "proba", "probs", "probas", "probability", "probabilities"),
    *("score", "scores", "logit", "logits", "oof", "confidence"),
}
TRUTH_WORDS = frozenset({"y", "class", "label", "labels", "target", "true", "truth", "actual", "observed", "gt"})
_AFFIXES = SCORE_WORDS | TRUTH_WORDS
# A hyphen parts words, unless it is the sign of a number, as in p_-1.
_BETWEEN_WORDS = re.compile(r"[\s_.:=()\[\]]+|(?<=[^\W_])-|-(?!\d)|(?<=[a-z])(?=[A-Z])|(?<=[^\W\d_])(?=\d)")
_CACHED_NAMES = 1 << 18


@functools.lru_cache(_CACHED_NAMES)
def words_of(name: str) -> tuple[str, ...]:
    """
    >>> words_of(" probPleural_effusion2")
    ('prob', 'pleural', 'effusion', '2')
    """
    return tuple(word.casefold() for word in _BETWEEN_WORDS.split(unicodedata.normalize("NFC", name)) if word)


def plain_name(name: str) -> str:
    """A name without its case and spacing."""
    return _joined(words_of(name))


def bare_name(name: str) -> str:
    """A plain name without affixes such as `pred_` and `_true`."""
    words = words_of(name)
    return _joined(without(words, _AFFIXES) or without(words, SCORE_WORDS) or words)


def without(words: Sequence[str], affixes: frozenset[str] = _AFFIXES) -> Sequence[str]:
    """The words from the first to the last that is no affix."""
    kept = [index for index, word in enumerate(words) if word not in affixes]
    return words[kept[0] : kept[-1] + 1] if kept else ()


def similar_names(wanted: Sequence[str], available: Sequence[str], *, any_prefix: bool = False) -> dict[str, list[int]]:
    """For each wanted name, the positions of those that differ from it only in case, spacing and affixes.

    With `any_prefix`, a name that has none takes the shortest that ends with it, as `Status_Low` does with `Low`.
    """
    by_bare_name, by_ending = defaultdict(list), defaultdict(list)
    for position, name in enumerate(available):
        by_bare_name[bare_name(name)].append(position)
        if any_prefix:
            words = without(words_of(name)) or words_of(name)
            for start in range(1, len(words)):
                by_ending[_joined(words[start:])].append(position)
    found = {}
    for name in wanted:
        if same := by_bare_name.get(bare_name(name)):
            found[name] = same
        elif longer := by_ending.get(plain_name(name)):
            fewest_words = min(len(words_of(available[position])) for position in longer)
            found[name] = [position for position in longer if len(words_of(available[position])) == fewest_words]
    return found


def closest(name: str, positions: Sequence[int], available: Sequence[str]) -> list[int]:
    """Of similar names, those that are most like `name`."""
    tests: list[Callable[[str], bool]] = [
        lambda other: other == name,
        lambda other: plain_name(other) == plain_name(name),
        lambda other: name in other,
        lambda other: plain_name(name) in plain_name(other),
    ]
    for test in tests:
        if passed := [position for position in positions if test(available[position])]:
            return passed
    return list(positions)


def _joined(words: Sequence[str]) -> str:
    # 1_2 is not 12.
    return re.sub(r"(?<!\d)_|_(?!\d)", "", "_".join(words))
