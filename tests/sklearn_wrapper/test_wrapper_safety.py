"""`CalibratedClassifier` on masked classes, outliers, few rows, easy rows and duplicates."""

import numpy as np
import pandas as pd
import pytest
from helpers import draw
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from calibrant.sklearn import CalibratedClassifier

each_class_count = pytest.mark.parametrize("class_count", [2, 4])


class SoftmaxClassifier(ClassifierMixin, BaseEstimator):
    """Its features are its logits."""

    def fit(self, logits, targets):
        self.classes_ = np.arange(logits.shape[1])
        return self

    def predict_proba(self, logits):
        return softmax(logits, axis=1)


class LogitClassifier(SoftmaxClassifier):
    def decision_function(self, logits):
        return logits if logits.shape[1] > 2 else logits[:, 1] - logits[:, 0]


each_classifier = pytest.mark.parametrize("classifier", [SoftmaxClassifier, LogitClassifier])


def sample_rows(row_count, class_count, temperature=1.0, seed=0):
    rng = np.random.default_rng(seed)
    true_logits = 2.5 * rng.standard_normal((row_count, class_count))
    return temperature * true_logits, draw(true_logits, rng)


def fit_wrapper(classifier, logits, targets):
    return CalibratedClassifier(FrozenEstimator(classifier().fit(logits, targets))).fit(logits, targets)


def compute_relative_nll(model, class_count, temperature):
    """Return the expected NLL on new rows, divided by that of the true probabilities."""
    logits, _ = sample_rows(2000, class_count, temperature, seed=1000)
    true_probs = softmax(logits / temperature, axis=1)
    return (true_probs * np.log(model.predict_proba(logits))).sum() / (true_probs * np.log(true_probs)).sum()


@each_classifier
@each_class_count
@pytest.mark.parametrize("value", [-np.inf, -1e4, -100])
def test_one_outlier_changes_nll_by_under_two_percent(classifier, class_count, value):
    logits, targets = sample_rows(300, class_count, 1.5)
    clean_nll = compute_relative_nll(fit_wrapper(classifier, logits, targets), class_count, 1.5)
    outlier = np.zeros(class_count)
    outlier[1] = value
    corrupted = fit_wrapper(classifier, np.vstack([logits, outlier]), np.append(targets, 1))
    assert compute_relative_nll(corrupted, class_count, 1.5) == pytest.approx(clean_nll, rel=0.02)


@each_class_count
@pytest.mark.parametrize("value", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_masked_class_has_probability_zero(class_count, value):
    logits, targets = sample_rows(1000, class_count, 2.0)
    is_masked = (targets != 1) & (np.arange(len(targets)) % 3 == 0)
    masked_logits = logits.copy()
    masked_logits[is_masked, 1] = value
    raw_nll = -np.log(softmax(masked_logits, axis=1)[np.arange(len(targets)), targets]).mean()
    for fitting_logits in (logits, masked_logits):
        probs = fit_wrapper(LogitClassifier, fitting_logits, targets).predict_proba(masked_logits)
        assert not probs[is_masked, 1].any()
        assert -np.log(probs[np.arange(len(targets)), targets]).mean() < raw_nll


@each_classifier
@each_class_count
def test_rows_without_an_error_leave_probabilities_unchanged(classifier, class_count):
    logits, _ = sample_rows(500, class_count)
    model = fit_wrapper(classifier, logits, logits.argmax(axis=1))
    np.testing.assert_allclose(model.predict_proba(logits), softmax(logits, axis=1), atol=1e-5)


@each_class_count
@pytest.mark.parametrize(("temperature", "max_ratio"), [(1.0, 1.03), (2.5, 1.1)])
@pytest.mark.parametrize("copy_count", [1, 5])
def test_few_rows_rarely_lose_to_the_true_probabilities(class_count, temperature, max_ratio, copy_count):
    ratios = []
    for seed in range(15):
        logits, targets = sample_rows(100, class_count, temperature, seed)
        model = fit_wrapper(LogitClassifier, logits.repeat(copy_count, axis=0), targets.repeat(copy_count))
        ratios.append(compute_relative_nll(model, class_count, temperature))
    assert np.quantile(ratios, 0.8) < max_ratio


@pytest.mark.parametrize("container", [np.array, csr_array, lambda values: pd.DataFrame(values).astype(object)])
def test_duplicated_rows_share_a_fold(container):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((1200, 3))
    targets = draw(features[:, :2], rng)
    rows = rng.permutation(np.arange(200).repeat(5))
    model = CalibratedClassifier(KNeighborsClassifier(3)).fit(container(features[rows]), targets[rows])
    true_class_probs = model.predict_proba(container(features[200:]))[np.arange(1000), targets[200:]]
    # Across folds, the nearest neighbours would be the row's own copies, and the classifier would seem perfect.
    assert -np.log(true_class_probs).mean() < np.log(2)


def test_class_that_consists_of_copies_of_one_row():
    features = np.random.default_rng(0).standard_normal((200, 3))
    features[:10] = 3
    targets = np.arange(200) < 10
    model = CalibratedClassifier(LogisticRegression()).fit(features, targets)
    np.testing.assert_array_equal(model.predict(features[:10]), targets[:10])


def test_underconfident_scores_with_one_separable_error_are_sharpened():
    targets = np.arange(3000) % 2
    logits = np.random.default_rng(0).uniform(0, 0.3, (3000, 2)) + np.eye(2)[targets]
    logits[0] = [0, 0.05]
    probs = fit_wrapper(SoftmaxClassifier, logits, targets).predict_proba(logits)
    assert -np.log(probs[np.arange(3000), targets]).mean() < 0.02
