"""Rank statistics that show which column of the predictions belongs to which class."""

from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array, to_numpy
from calibrant.inputs.checks import ROW_PROBES


@dataclass(frozen=True, eq=False)
class RankedSample:
    ranks: Array  # (rows, classes), centered within each column
    classes: Array  # (rows,): the assumed column of each row's class

    def find_best_columns(self) -> Array:
        """Return the column of each class, under the assignment with the highest rank sum."""
        from scipy.optimize import linear_sum_assignment

        class_count = self.ranks.shape[1]
        rank_sums = np.zeros((class_count, class_count))
        np.add.at(rank_sums, self.classes, self.ranks)
        return linear_sum_assignment(rank_sums, maximize=True)[1]

    def compute_order_z_score(self, columns: Array) -> float:
        """Return the evidence that class `k` has the column `columns[k]`, and not the column `k`."""
        rows = np.arange(len(self.classes))
        return _compute_z_score(self.ranks[rows, columns[self.classes]] - self.ranks[rows, self.classes])

    def compute_class_z_score(self, class_index: int) -> float:
        """Return the evidence that the rows of a class rank above the others in its column."""
        return _compute_z_score(self.ranks[self.classes == class_index, class_index])


def rank_columns(scores: Array, indices: Array) -> RankedSample:
    """Rank a sample of the rows whose class index is not NaN."""
    from scipy.stats import rankdata

    rows = np.flatnonzero(~np.isnan(indices))
    rows = rows[:: max(len(rows) // ROW_PROBES, 1)]
    sample = np.nan_to_num(to_numpy(scores[rows]).astype(np.float32)).astype(np.float64)
    # Subtracting the row maximum removes the arbitrary offset of logits; column ranks remove class imbalance.
    ranks = rankdata(sample - sample.max(axis=1, keepdims=True), axis=0) - (len(rows) + 1) / 2
    return RankedSample(ranks, indices[rows].astype(np.intp))


def _compute_z_score(values: Array) -> float:
    return float(values.sum() / (np.linalg.norm(values) or 1))
