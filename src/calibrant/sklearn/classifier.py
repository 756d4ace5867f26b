"""`CalibratedClassifier`: what users call."""

from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, column_or_1d, get_tags, indexable
from sklearn.utils.metadata_routing import AutoRequestMixin, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from calibrant.backend.arrays import Array
from calibrant.core.errors import check_choice, listing, warn
from calibrant.inputs.checks import counted_positions
from calibrant.multilabel.calibrator import PER_LABEL_METHODS
from calibrant.sklearn.folds import create_splits, fit_copies, is_pairwise
from calibrant.sklearn.maps import fit_bent_matrix, fit_named
from calibrant.sklearn.scores import (
    check_scores_are_of_classes,
    class_scores,
    gives_probabilities,
    infer_input_type,
    label_scores,
)

_METHODS = ("auto", "platt", "beta", "isotonic", "ts", "ets", "vs", "ms", "msc", "dc", "cdc", "cmsap", "cmsop")
_SCIKIT_LEARN_NAMES = {"sigmoid": "platt", "temperature": "ts"}


class CalibratedClassifier(AutoRequestMixin, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Wraps any classifier, and gives calibrated probabilities. It may change a row's class.

    A copy of `estimator` is fitted for each fold, and one calibrator on all their held-out scores. A new row gets a
    mean of the copies' calibrated outputs.

    Args:
        estimator: With `predict_proba` or `decision_function`. Put a fitted one into scikit-learn's `FrozenEstimator`,
            and call `fit` with rows that it was not trained on.
        method: "auto", "platt" (or "sigmoid"), "beta", "isotonic", "ts" (or "temperature"), or another softmax method.
        cv: A number of folds, a splitter, or a list of splits. A number keeps groups and duplicate rows together.
        n_jobs: How many folds are fitted at once.
    """

    # Under metadata routing, `groups` is requested by default, as it is by scikit-learn's group splitters.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(self, estimator: Any, method: str = "auto", cv: Any = 5, n_jobs: int | None = None) -> None:
        self.estimator, self.method, self.cv, self.n_jobs = estimator, method, cv, n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **fit_params: Any) -> Self:
        """`y` has a class for each row, or is `(N, L)` zeros and ones. `fit_params` go to the estimator's `fit`."""
        check_choice("method", self.method, (*_METHODS, *_SCIKIT_LEARN_NAMES))
        method, y = _SCIKIT_LEARN_NAMES.get(self.method, self.method), _checked_targets(y)
        if y.ndim == 2:
            check_choice("For several labels, method", method, PER_LABEL_METHODS)
        weight = _checked_weight(sample_weight, len(y))
        X, y, groups = indexable(X, y, groups)
        if isinstance(self.estimator, FrozenEstimator):
            check_is_fitted(self.estimator)
            estimators = [self.estimator]
            rows = [np.arange(len(y))]
            features = [X]
            self._kernel_columns: list[Array | None] = [None]
        else:
            if is_pairwise(self.estimator):
                X = check_array(X, accept_sparse="csr", ensure_all_finite=False)
            estimator_params, split_params = self._route_params(weight, groups, fit_params)
            splits = create_splits(self.cv, X, y, groups, split_params)
            estimators = fit_copies(self.estimator, X, y, splits, estimator_params, self.n_jobs)
            rows = [test for _, test in splits]
            features = [_safe_indexing(X, test) for test in rows]
            self._kernel_columns = [train if is_pairwise(self.estimator) else None for train, _ in splits]
        features = list(map(_select_columns, features, self._kernel_columns, strict=True))
        self.estimators_ = estimators
        self._as_probabilities = gives_probabilities(estimators[0])
        self._is_multilabel = y.ndim == 2
        self.classes_ = np.arange(y.shape[1]) if self._is_multilabel else self._classes_of(y)

        if y.ndim == 1 and len(self.classes_) > 2:
            check_scores_are_of_classes(self.estimator)
        scores, held = np.concat(list(map(self._scores, estimators, features, strict=True))), np.concat(rows)
        targets = (y if self._is_multilabel else np.searchsorted(self.classes_, y))[held]
        weight, groups = (None if values is None else np.asarray(values)[held] for values in (weight, groups))
        input_type = infer_input_type(estimators[0], features[0], is_multilabel=self._is_multilabel)
        self._calibrated: Any = (
            fit_bent_matrix(scores, targets, weight, input_type)
            if method == "auto" and not self._is_multilabel
            else fit_named(method, scores, targets, weight, groups, input_type)
        )
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if hasattr(estimators[0], name):
                setattr(self, name, getattr(estimators[0], name))
        if self._kernel_columns[0] is not None:
            self.n_features_in_ = X.shape[1]
        return self

    def predict_proba(self, X: Any) -> Array:
        """`(N, C)` in the order of `classes_` or, for several labels, `(N, L)`."""
        check_is_fitted(self)
        if self._kernel_columns[0] is not None:
            X = validate_data(self, X, reset=False, accept_sparse="csr", ensure_all_finite=False)
        features = (_select_columns(X, columns) for columns in self._kernel_columns)
        scores = map(self._scores, self.estimators_, features, strict=True)
        logits = np.stack(list(map(self._calibrated, scores)))
        # The mean of the probabilities is too unsure where the copies agree, and that of the logits where they do not.
        probs = (softmax(logits, axis=-1).mean(axis=0) + softmax(logits.mean(axis=0), axis=-1)) / 2
        return probs[..., 1] if self._is_multilabel else probs

    def predict(self, X: Any) -> Array:
        """The most probable class or, for several labels, 1 where the probability is above 0.5."""
        probs = self.predict_proba(X)
        return (probs > 0.5).astype(int) if self._is_multilabel else self.classes_[probs.argmax(axis=1)]

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags = inner.input_tags
        if inner.classifier_tags:
            tags.classifier_tags = inner.classifier_tags
        return tags

    def get_metadata_routing(self) -> MetadataRouter:
        """Route the metadata of `fit` to the estimator's `fit` and the splitter's `split`."""
        router = MetadataRouter(owner=self).add_self_request(self)
        router.add(estimator=self.estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        return router

    def _route_params(
        self, weight: Array | None, groups: Any, fit_params: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the keyword arguments of the estimator's `fit` and of the splitter's `split`."""
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", sample_weight=weight, groups=groups, **fit_params)
            return routed.estimator.fit, routed.splitter.split
        if weight is not None and (name := _weight_parameter(self.estimator)):
            fit_params = {name: weight} | fit_params
        elif weight is not None:
            warn(f"{type(self.estimator).__name__} takes no sample_weight, so only the calibration is weighted.")
        return fit_params, {"groups": groups}

    def _classes_of(self, y: Array) -> Array:
        classes = np.unique(y)
        if isinstance(self.estimator, FrozenEstimator):
            if len(unknown := classes[~np.isin(classes, self.estimator.classes_)]):
                known = listing(self.estimator.classes_)
                raise ValueError(f"y has the classes {listing(unknown)}, but the fitted estimator has only {known}.")
            classes = np.unique(self.estimator.classes_)
        if len(np.unique(y)) < 2:
            raise ValueError(f"Calibration needs at least two classes, but y has one class, {y[0]!r}.")
        return classes

    def _scores(self, estimator: Any, X: Any) -> Array:
        if self._is_multilabel:
            return label_scores(estimator, X, as_probabilities=self._as_probabilities)
        return class_scores(estimator, X, self.classes_, as_probabilities=self._as_probabilities)


def _weight_parameter(estimator: Any) -> str | None:
    """Under which name `fit` takes the rows' weights. A pipeline hands them to its last step."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        name = _weight_parameter(last)
        return name and f"{step}__{name}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _select_columns(X: Any, kernel_columns: Array | None) -> Any:
    """A copy fitted on part of a precomputed kernel takes only the columns of its own training rows."""
    return X if kernel_columns is None else X[:, kernel_columns]


def _checked_targets(y: Any) -> Array:
    if y is None:
        raise ValueError("CalibratedClassifier requires y to be passed, but the target y is None.")
    y = check_array(y.toarray() if hasattr(y, "toarray") else y, ensure_2d=False, dtype=None, input_name="y")
    check_classification_targets(y)
    return y if y.ndim == 2 and type_of_target(y) == "multilabel-indicator" else column_or_1d(y, warn=True)


def _checked_weight(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but there are {rows:,} rows.")
    counted_positions(None, weight)
    if not weight.any():
        raise ValueError("sample_weight is zero for every row, so there is nothing to fit on.")
    return weight
