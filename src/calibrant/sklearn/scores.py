"""A fitted scikit-learn classifier's scores, with a column for each class or label."""

from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn.frozen import FrozenEstimator

from calibrant.backend.arrays import Array

_PROBABILITY_TOLERANCE = 1e-3


def gives_probabilities(estimator: Any) -> bool:
    """Decision values are preferred, since probabilities round to 0 and 1."""
    if not (hasattr(estimator, "decision_function") or hasattr(estimator, "predict_proba")):
        raise ValueError(f"estimator needs predict_proba or decision_function, but {estimator!r} has neither.")
    return not hasattr(estimator, "decision_function")


def infer_input_type(estimator: Any, features: Any, *, is_multilabel: bool) -> str:
    """Return "probs", "logits" if the decision values are the logits of `predict_proba`, or else "scores"."""
    if gives_probabilities(estimator):
        return "probs"
    if not hasattr(estimator, "predict_proba"):
        return "scores"
    if is_multilabel:
        implied = expit(label_scores(estimator, features, as_probabilities=False))
        probs = label_scores(estimator, features, as_probabilities=True)
    else:
        implied = softmax(class_scores(estimator, features, estimator.classes_, as_probabilities=False), axis=1)
        probs = estimator.predict_proba(features)
    return "logits" if np.allclose(implied, probs, atol=_PROBABILITY_TOLERANCE) else "scores"


def check_scores_are_of_classes(estimator: Any) -> None:
    """Three classes have three pairs, so the shape of the scores would not show this."""
    # A frozen estimator hides the settings of what it holds.
    settings = (estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator).get_params()
    for name, value in settings.items():
        if name.endswith("decision_function_shape") and value == "ovo":
            raise ValueError(f"{name}='ovo' gives a score for each pair of classes. Set it to 'ovr'.")


def class_scores(estimator: Any, features: Any, classes: Array, *, as_probabilities: bool) -> Array:
    """A class that the estimator never saw gets the lowest score of each row."""
    scores = np.asarray(_output(estimator, features, as_probabilities), np.float64)
    if scores.ndim == 1:
        scores = np.stack([np.zeros_like(scores), scores], axis=1)
    own = np.asarray(estimator.classes_)
    if scores.shape[1] != len(own):
        raise ValueError(f"estimator gives {scores.shape[1]} scores a row for {len(own)} classes.")
    if np.array_equal(own, classes):
        return scores
    lowest = np.zeros(len(scores)) if as_probabilities else scores.min(axis=1)
    whole = np.repeat(lowest[:, None], len(classes), axis=1)
    whole[:, np.searchsorted(classes, own)] = scores
    return whole


def label_scores(estimator: Any, features: Any, *, as_probabilities: bool) -> Array:
    """Forests and `MultiOutputClassifier` give a list, with an array of each label's classes."""
    scores = _output(estimator, features, as_probabilities)
    if isinstance(scores, list):
        scores = np.transpose([own @ (classes == 1) for own, classes in zip(scores, estimator.classes_, strict=True)])
    return np.asarray(scores, np.float64)


def _output(estimator: Any, features: Any, as_probabilities: bool) -> Any:
    return estimator.predict_proba(features) if as_probabilities else estimator.decision_function(features)
