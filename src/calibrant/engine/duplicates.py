"""Find rows that are copies of each other, as oversampling makes them, so that cross-validation keeps them together."""

import numpy as np

from calibrant.backend.arrays import Array

# Equal rows that make up more of the data than this are a common score of a discrete model, such as a decision tree.
_MAX_COPY_FRACTION = 0.1
# A score is discrete if it has fewer distinct values, or if more than this fraction of them occur with several targets.
_MIN_DISTINCT_SCORES = 10
_MAX_CONFLICT_FRACTION = 0.05
# Adjacent gaps between sorted values are equal within this relative tolerance on a grid, also after a logit transform.
# For a continuous score, 5% of them are.
_GAP_TOLERANCE = 0.1
_MIN_GRID_FRACTION = 0.25
# One vote that moves from one class to another changes two columns by one grid step each.
_MAX_NEIGHBOR_STEPS = 2
_MAX_GRID_COLUMNS = 16
_MAX_NEIGHBOR_QUERIES = 256


def group_duplicate_rows(scores: Array, targets: Array) -> Array | None:
    """Return a group id for each row, shared by exact copies, or None if no row has a copy.

    Rows with equal scores are copies only if their targets are all equal too, and `is_discrete` is false. Otherwise
    they are independent observations. Ids count from 0 in order of first occurrence.

    Args:
        scores: NumPy array of shape `(columns, n)`.
        targets: NumPy array of shape `(n,)` or `(labels, n)`.
    """
    row_count = scores.shape[1]
    _, first_indices, inverse, counts = np.unique_all(_hash_columns(scores))
    if len(counts) == row_count or is_discrete(scores, targets):
        return None
    are_copies = ~_find_conflicts(targets, first_indices, inverse) & (counts <= _MAX_COPY_FRACTION * row_count)
    # Whole numbers, such as saturated probabilities of 0 and 1, recur among the outputs of any model.
    distinct_rows = scores[:, first_indices]
    are_copies &= (distinct_rows != np.round(distinct_rows)).any(axis=0)
    original_rows = np.where(are_copies[inverse], first_indices[inverse], np.arange(row_count))
    group_ids = np.unique_inverse(original_rows).inverse_indices
    return group_ids if group_ids.max() < row_count - 1 else None


def is_discrete(scores: Array, targets: Array) -> bool:
    """Return whether equal rows are independent observations of a discrete score, such as a vote count.

    The arguments are those of `group_duplicate_rows`.
    """
    _, first_indices, inverse, counts = np.unique_all(_hash_columns(scores))
    if len(counts) < _MIN_DISTINCT_SCORES:
        return True
    if _find_conflicts(targets, first_indices, inverse).mean() > _MAX_CONFLICT_FRACTION:
        return True
    column_step = -(-len(scores) // _MAX_GRID_COLUMNS)
    distinct_rows = scores[::column_step, first_indices].astype(np.float64)
    return _is_on_grid(distinct_rows) and _has_grid_neighbors(distinct_rows, counts)


def _find_conflicts(targets: Array, first_indices: Array, inverse: Array) -> Array:
    """Return whether each distinct score row occurs with several targets."""
    target_hashes = _hash_columns(np.atleast_2d(targets))
    return np.bincount(inverse, target_hashes != target_hashes[first_indices[inverse]]) > 0


def _is_on_grid(scores: Array) -> bool:
    """Return whether the distinct values within each column are evenly spaced, with few grid points unoccupied."""
    are_gaps_equal = []
    for column in scores:
        gaps = np.diff(np.unique(column[np.isfinite(column)]))
        are_gaps_equal.append(abs(np.diff(gaps)) <= _GAP_TOLERANCE * gaps[1:])
    is_equal = np.concat(are_gaps_equal)
    return bool(is_equal.sum() >= _MIN_GRID_FRACTION * len(is_equal))


def _has_grid_neighbors(distinct_rows: Array, counts: Array) -> bool:
    """Return whether frequent rows have neighbors. With many rounded columns they have none, so a tie is a copy."""
    from scipy.spatial import KDTree

    grid_points = np.stack([np.unique_inverse(column).inverse_indices for column in distinct_rows], axis=1)
    query_count = min(np.count_nonzero(counts > 1) or len(counts), _MAX_NEIGHBOR_QUERIES)
    frequent_points = grid_points[np.argsort(-counts, kind="stable")[:query_count]]
    match_counts = KDTree(grid_points).query_ball_point(frequent_points, _MAX_NEIGHBOR_STEPS, p=1, return_length=True)
    # Each point matches itself.
    return bool(np.mean(match_counts > 1) >= _MIN_GRID_FRACTION)


def _hash_columns(values: Array) -> Array:
    """Return a 64-bit hash of each column of `values`, compared as float64."""
    multipliers = np.random.default_rng(0).integers(2**63, size=len(values), dtype=np.uint64) * 2 + 1
    hashes = np.zeros(values.shape[1], np.uint64)
    for row, multiplier in zip(values, multipliers, strict=True):
        bits = row.astype(np.float64).view(np.uint64)
        # Round numbers have zeros in their low bits, which a product alone would keep.
        hashes += (bits ^ (bits >> 32)) * multiplier
    return hashes
