"""`CalibratedClassifier`, by scikit-learn's own checks and beside its own calibration."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, make_multilabel_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import ShuffleSplit, cross_val_predict, train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import check_estimator

import calibrant as cb
from calibrant.sklearn import CalibratedClassifier


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "method"), [(LogisticRegression(), "auto"), (GaussianNB(), "auto"), (LogisticRegression(), "platt")]
)
def test_it_passes_scikit_learns_checks(estimator, method):
    results = check_estimator(CalibratedClassifier(estimator, method), on_fail=None)
    assert len(results) > 50
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []


@pytest.mark.parametrize("estimator", [GaussianNB(), SVC(), KNeighborsClassifier()], ids=repr)
def test_it_is_no_worse_than_the_best_of_scikit_learns_methods(estimator):
    train, test, y, test_y = train_test_split(*load_digits(return_X_y=True), test_size=0.4, random_state=7)
    peers = [CalibratedClassifierCV(estimator, method=method) for method in ("sigmoid", "isotonic", "temperature")]
    ours, *theirs = (
        log_loss(test_y, one.fit(train, y).predict_proba(test)) for one in (CalibratedClassifier(estimator), *peers)
    )
    assert ours < 1.05 * min(theirs)


@pytest.mark.parametrize("method", ["auto", "sigmoid", "beta", "isotonic", "temperature", "dc"])
@pytest.mark.parametrize("load", [load_iris, load_breast_cancer])
def test_text_classes_in_a_pipeline_under_cross_val_predict(method, load):
    data = load(as_frame=True)
    y = pd.Series(data.target_names[data.target])
    pipeline = make_pipeline(StandardScaler(), CalibratedClassifier(RidgeClassifier(), method))
    probs = cross_val_predict(pipeline, data.data, y, method="predict_proba", cv=3)
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert log_loss(y, probs) < 0.45
    fitted = pickle.loads(pickle.dumps(pipeline.fit(data.data, y)))
    assert (fitted.predict(data.data) == y).mean() > 0.8


def test_a_frozen_estimator_is_not_refitted_and_may_know_more_classes():
    features, y = load_digits(return_X_y=True)
    model = GaussianNB().fit(features[:900], y[:900])
    means, some = model.theta_.copy(), np.flatnonzero(y[900:1400] != 3) + 900
    with pytest.warns(cb.CalibrationWarning, match="No target has class 3"):
        calibrated = CalibratedClassifier(FrozenEstimator(model)).fit(features[some], y[some])
    np.testing.assert_array_equal(model.theta_, means)
    assert log_loss(y[1400:], calibrated.predict_proba(features[1400:])) < 0.5 * log_loss(
        y[1400:], model.predict_proba(features[1400:])
    )
    with pytest.raises(ValueError, match="y has the classes 10"):
        CalibratedClassifier(FrozenEstimator(model)).fit(features, y + 1)


@pytest.mark.parametrize("estimator", [OneVsRestClassifier(LinearSVC()), RandomForestClassifier(20, random_state=0)])
def test_several_labels(estimator):
    features, y = make_multilabel_classification(900, n_classes=4, random_state=0)
    calibrated = CalibratedClassifier(estimator).fit(features[:600], y[:600])
    probs = calibrated.predict_proba(features[600:])
    assert log_loss(y[600:].ravel(), probs.ravel()) < 0.48
    np.testing.assert_array_equal(calibrated.predict(features[600:]), probs > 0.5)
    assert cross_val_predict(calibrated, features, y, method="predict_proba", cv=2).shape == y.shape


class Remembering(ClassifierMixin, BaseEstimator):
    """It is sure of the rows whose first feature it has seen, and knows little of any other."""

    def fit(self, features, y):
        self.classes_, self.seen_ = np.unique(y), dict(zip(features[:, 0], y, strict=True))
        return self

    def decision_function(self, features):
        return np.array([10 * self.seen_[key] - 5 if key in self.seen_ else hint for key, hint in features])


def test_groups_stay_together():
    rng = np.random.default_rng(0)
    patients = np.tile(np.arange(200), 5)
    y = patients % 2
    features = np.c_[patients, y - 0.5 + rng.standard_normal(1000)]
    fitted = CalibratedClassifier(Remembering()).fit(features, y, groups=patients)
    assert [len(one.seen_) for one in fitted.estimators_] == [160] * 5
    # For these two normal distributions, the true logit is the hint itself.
    assert fitted.predict_proba(np.array([[-1, 1.0]]))[0, 1] == pytest.approx(0.731, abs=0.04)


@pytest.mark.filterwarnings("ignore:The least populated")
@pytest.mark.parametrize("estimator", [GaussianNB(), LogisticRegression(max_iter=999)], ids=repr)
def test_a_class_of_one_row_and_splits_that_are_no_partition(estimator):
    features, y = (values[:101] for values in load_iris(return_X_y=True))
    fitted = CalibratedClassifier(estimator).fit(features + np.arange(101)[:, None] * 1e-3, y)
    assert np.isfinite(fitted.predict_proba(features)).all()
    assert fitted.score(features, y) > 0.95
    assert (
        CalibratedClassifier(estimator, cv=ShuffleSplit(3, random_state=0))
        .fit(features[:100], y[:100])
        .score(features[:100], y[:100])
        == 1
    )


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (CalibratedClassifier(GaussianNB(), "best"), "method must be one of"),
        (CalibratedClassifier(SVC(decision_function_shape="ovo")), "decision_function_shape"),
    ],
)
def test_errors(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*load_iris(return_X_y=True))


def test_weights_reach_the_last_step_of_a_pipeline():
    X, y = load_iris(return_X_y=True)
    weight = np.random.default_rng(0).integers(1, 9, len(y))
    plain, piped = (
        CalibratedClassifier(model).fit(X, y, weight) for model in (GaussianNB(), make_pipeline(GaussianNB()))
    )
    np.testing.assert_allclose(piped.predict_proba(X), plain.predict_proba(X))
