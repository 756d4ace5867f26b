"""How well raters agree with each other."""

import itertools
from collections.abc import Sequence

import numpy as np

from calibrant.backend.arrays import Array, beside, namespace, to_numpy
from calibrant.core.saving import Json
from calibrant.engine.pieces import Piece
from calibrant.engine.threads import add
from calibrant.engine.tiles import read_mask, read_raters

# By pair of raters: for each class, the voxels that both have labelled, and those that the first, the second and
# both have given to it.
PairCounts = dict[tuple[int, int], Array]


def count_pairs(pieces: Sequence[Piece], ignore_index: int | None, *, per_label: bool) -> PairCounts | None:
    counts: PairCounts | None = None
    for piece in (piece for piece in pieces if piece.batch.raters):
        (targets, is_given), mask = read_raters(piece, ignore_index), read_mask(piece)
        xp, is_given = namespace(targets), is_given if mask is None else is_given & mask.reshape(-1)
        classes = 1 if per_label else beside(np.arange(piece.batch.classes)[:, None], targets)
        for pair in itertools.combinations(range(len(targets)), 2):
            both = is_given[pair[0]] & is_given[pair[1]]
            first, second = ((targets[rater] == classes) & both for rater in pair)
            flags = xp.broadcast_to(both, first.shape), first, second, first & second
            counts = add(counts, {pair: np.array([to_numpy(one.sum(1)) for one in flags], float)})
    return counts


def agreement_rows(counts: PairCounts, background: int | None, *, per_label: bool) -> list[Json]:
    """A row for each pair that has labelled anything in common. With yes/no labels, each figure is their mean."""
    rows = []
    for (one, other), (compared, first, second, both) in sorted(counts.items()):
        if not compared.any():
            continue
        if per_label:
            agreement = (compared - first - second + 2 * both) / compared
            by_chance = (first * second + (compared - first) * (compared - second)) / compared**2
        else:
            agreement, by_chance = both.sum() / compared[:1], (first * second).sum() / compared[:1] ** 2
        dice = np.delete(2 * both / (first + second), [] if background is None else background)
        figures = {"agreement": agreement, "kappa": (agreement - by_chance) / (1 - by_chance), "dice": dice}
        means = {
            name: float(np.mean(values[np.isfinite(values)])) if np.isfinite(values).any() else None
            for name, values in figures.items()
        }
        rows.append({"raters": f"{one + 1} and {other + 1}", "compared": int(compared.max()), **means})
    return rows
