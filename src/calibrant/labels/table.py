"""Scores and yes/no targets of independent labels, with each label's cells in one contiguous row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace
from calibrant.engine.folds import fold_of
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, blocks
from calibrant.engine.threads import run_all

MISSING = -1


@dataclass(frozen=True, eq=False)
class LabelTable:
    """A cell whose target is missing holds the score of another cell of its label."""

    scores: Array  # (L, n), float32 or float64
    targets: Array  # (L, n), int8: 0, 1 or MISSING
    weight: Array | None = None  # (1, n), or (L, n) for a histogram or for shares
    units: Array | None = None  # (n,): each column's group; None if each is its own
    binned: bool = False  # whether the cells are the bins of a histogram

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def size(self) -> int:
        return int(self.scores.shape[1])

    def part(self, labels: Any = slice(None), columns: Any = slice(None)) -> LabelTable:
        weight = self.weight
        if weight is not None:
            weight = weight[labels if len(weight) > 1 else slice(None), columns]
        units = None if self.units is None else self.units[columns]
        return LabelTable(self.scores[labels, columns], self.targets[labels, columns], weight, units)

    def label_runs(self, numbers: int = SMALL_TILE_NUMBERS) -> Iterator[slice]:
        """Runs of labels with about `numbers` cells."""
        return (index[0] for index in blocks((len(self),), max(numbers // max(self.size, 1), 1)))

    def weights(self) -> Array:
        """(L, n), and zero where the target is missing."""
        return (self.targets >= 0) * (np.float32(1) if self.weight is None else self.weight)

    def folds(self) -> Array:
        return fold_of(np.arange(self.size) if self.units is None else self.units)

    def cells(self, label: int) -> tuple[Array, Array, Array | None]:
        """The scores, boolean targets and weights of one label's cells that count."""
        scores, targets = self.scores[label], self.targets[label]
        weight = None if self.weight is None else self.weight[label if len(self.weight) > 1 else 0]
        if targets.min() < 0:
            kept = np.flatnonzero(targets >= 0)
            scores, targets, weight = scores[kept], targets[kept], None if weight is None else weight[kept]
        return scores, targets.view(bool), weight

    def units_of(self, label: int) -> Array | None:
        """The units of that label's `cells`. None if each counts by its weight, as in a histogram."""
        if self.binned or (self.units is None and self.weight is None):
            return None
        return (np.arange(self.size) if self.units is None else self.units)[self.targets[label] >= 0]

    def prevalence(self) -> Array:
        """Each label's share of positives."""
        weight = self.weights()
        return (weight * (self.targets == 1)).sum(axis=1, dtype=np.float64) / weight.sum(axis=1, dtype=np.float64)

    def for_each_label(self, function: Callable[[int], Any], labels: Sequence[int] | None = None) -> list[Any]:
        """Run on threads, in runs large enough to be worth it."""
        chosen = range(len(self)) if labels is None else labels
        step = max(SMALL_TILE_NUMBERS // max(self.size, 1), 1)
        runs = run_all(
            lambda start: [function(label) for label in chosen[start : start + step]], range(0, len(chosen), step)
        )
        return [result for run in runs for result in run]


def default_names(count: int) -> tuple[str, ...]:
    return tuple(f"label_{index}" for index in range(count))


def concatenate(tables: Sequence[LabelTable]) -> LabelTable:
    if len(tables) == 1:
        return tables[0]
    xp, weight, units = namespace(tables[0].scores), None, None
    if any(table.weight is not None for table in tables):
        weights = [xp.ones_like(t.scores[:1]) if t.weight is None else t.weight for t in tables]
        rows = max(map(len, weights))
        weight = xp.concat([xp.broadcast_to(cast(one, "float64"), (rows, one.shape[1])) for one in weights], axis=1)
    if tables[0].units is not None:
        units = xp.concat([table.units for table in tables])
    scores, targets = (xp.concat([getattr(table, name) for table in tables], axis=1) for name in ("scores", "targets"))
    return LabelTable(scores, targets, weight, units)
