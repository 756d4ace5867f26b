"""What a column's name and values say about it: the truth, the model's own decision, or neither."""

from collections.abc import Sequence

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.inputs.names import PREDICTION_WORDS, TRUTH_WORDS
from calibrant.io.tables.columns import Column
from calibrant.metrics.runs import area_under_roc
from calibrant.multilabel.direction import is_clearly_low

Rows = Array | slice
_SURE_WORDS = {"actual", "true", "truth", "observed", "gt"}
_ROLE_WORDS = TRUTH_WORDS | {"outcome", "test", "val", "valid"}
_MOST_VALUES = 5
_SKILL_ROWS = 20_000


def is_named_prediction(column: Column) -> bool:
    return bool(PREDICTION_WORDS & set(column.words)) or "".join(column.words) == "yhat"


def is_named_truth(column: Column) -> bool:
    """As y_test and actual_late are, and target_market is not."""
    words = set(column.words)
    return bool(words & _SURE_WORDS) or (words <= _ROLE_WORDS and bool(words & (TRUTH_WORDS | {"outcome"})))


def is_cut(target: Column, rows: Rows, scores: Sequence[Column]) -> bool:
    """Whether a threshold on one of the scores gives the target exactly."""
    sides = _rows_by_value(target, rows) if target.has_two_values else []
    for score in scores if len(sides) == 2 else ():
        lower, upper = sorted((score.numbers[side] for side in sides), key=np.mean)
        # Rounding can put one value on both sides.
        if lower.max() < upper.min() or lower.min() < lower.max() == upper.min() < upper.max():
            return True
    return False


def is_top_class(target: Column, rows: Rows, classes: dict[str, Column]) -> bool:
    texts, _, positions = target.values
    top = np.max([column.numbers for column in classes.values()], axis=0)
    own = ((classes[text], positions[rows] == at) for at, text in enumerate(texts) if text in classes)
    return len(classes) > 1 and all((column.numbers[where] == top[where]).all() for column, where in own)


def skill(target: Column, rows: Rows, scores: Sequence[Column]) -> float:
    """How far from 0.5 the best AUC of a score for one of the target's few values is; 0 if that could be chance."""
    if target.hardly_repeats or len(target.values[0]) > _MOST_VALUES:
        return 0
    step, best = max(len(scores[0].numbers) // _SKILL_ROWS, 1), 0.0
    sides = [side[::step] for side in _rows_by_value(target, rows)]
    known = np.any(sides, axis=0)
    for side in sides if len(sides) > 1 else ():
        yes, no = side.sum(), (known & ~side).sum()
        for score in scores if yes and no else ():
            distance = abs(area_under_roc(score.numbers[::step][known], side[known]) - 0.5)
            if is_clearly_low(0.5 - distance, (yes + no + 1) / (12 * yes * no)):
                best = max(best, distance)
    return best


def _rows_by_value(target: Column, rows: Rows) -> list[Array]:
    _, numbers, positions = target.values
    sides = (positions[rows] == value for value in np.flatnonzero(~np.isnan(numbers)))
    return [side for side in sides if side.any()]
