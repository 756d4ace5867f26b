"""Split rows into folds, and fit a copy of a scikit-learn estimator for each."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import _check_method_params

from calibrant.backend.arrays import Array
from calibrant.engine.duplicates import group_duplicate_rows

Split = tuple[Array, Array]

_MIN_DISTINCT_CLASS_ROWS = 2


def create_splits(cv: Any, X: Any, y: Array, groups: Any, split_params: dict[str, Any]) -> list[Split]:
    """Return (train, test) row indices. If `cv` is a fold count, a group or a set of exact duplicates shares a fold."""
    splitter = check_cv(cv, y, classifier=True)
    if not (cv is None or np.isscalar(cv)):
        row_indices = np.arange(len(y))
        return [(row_indices[train], row_indices[test]) for train, test in splitter.split(X, y, **split_params)]
    if groups is not None:
        group_splitter = GroupKFold if y.ndim == 2 else StratifiedGroupKFold
        return list(group_splitter(min(splitter.n_splits, len(np.unique(groups)))).split(X, y, groups))
    row_ids = _find_duplicates(X, y)
    if row_ids is None:
        return list(splitter.split(X, y))
    first_rows = np.unique(row_ids, return_index=True)[1]
    test_masks = (np.isin(row_ids, test) for _, test in splitter.split(first_rows, y[first_rows]))
    return [(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in test_masks]


def fit_copies(
    estimator: Any, X: Any, y: Array, splits: list[Split], fit_params: dict[str, Any], n_jobs: int | None
) -> list[Any]:
    """Return a clone of `estimator` fitted on the training rows of each split."""
    fit_copy = delayed(_fit_copy)
    return list(Parallel(n_jobs)(fit_copy(clone(estimator), X, y, train, fit_params) for train, _ in splits))


def is_pairwise(estimator: Any) -> bool:
    """Return whether `estimator` takes a precomputed kernel or distance matrix, with a column for each training row."""
    return bool(get_tags(estimator).input_tags.pairwise)


def _fit_copy(estimator: Any, X: Any, y: Array, train: Array, fit_params: dict[str, Any]) -> Any:
    estimator.fit(*_safe_split(estimator, X, y, train), **_check_method_params(X, fit_params, train))
    return estimator


def _find_duplicates(X: Any, y: Array) -> Array | None:
    """Return an id for each row that its exact copies share, or None if there are none or the features are discrete."""
    target_codes = np.unique(y, axis=0 if y.ndim == 2 else None, return_inverse=True)[1]
    row_ids = group_duplicate_rows(_compute_row_keys(X)[None], target_codes)
    if row_ids is None:
        return None
    # A class that consists of copies of one row would be absent from a training set, so those copies are split.
    first_rows = np.unique(row_ids, return_index=True)[1]
    classes = target_codes[:, None] if y.ndim == 1 else y.astype(np.intp)
    is_rare = np.zeros(len(y), bool)
    for column in classes.T:
        is_rare |= np.bincount(column[first_rows])[column] < _MIN_DISTINCT_CLASS_ROWS
    return np.unique_inverse(np.where(is_rare, np.arange(len(y)), first_rows[row_ids])).inverse_indices


def _compute_row_keys(X: Any) -> Array:
    """Return a float for each row of `X` that is equal for equal rows."""
    rng = np.random.default_rng(0)
    if issparse(X):
        return X @ rng.uniform(1, 2, X.shape[1])
    rows = X if isinstance(X, list | tuple) else np.asarray(X)
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf":
        values = rows.reshape(len(rows), -1)
        if values.dtype.kind == "f" and np.isnan(values.sum()):
            values = np.nan_to_num(values, nan=np.pi)
        # Unlike a BLAS product, einsum rounds every row in the same way.
        return np.einsum("ij,j->i", values, rng.uniform(1, 2, values.shape[1]))
    key_by_text: dict[str, int] = {}
    texts = (repr(row.tolist() if isinstance(row, np.ndarray) else row) for row in rows)
    text_ids = [key_by_text.setdefault(text, len(key_by_text)) for text in texts]
    # Consecutive ids would be classified as a discrete score.
    return rng.random(len(key_by_text))[text_ids]
