"""`CalibratedClassifier` under metadata routing and with precomputed kernels."""

import numpy as np
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold, cross_val_predict, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from calibrant.sklearn import CalibratedClassifier

X, Y = load_iris(return_X_y=True)
X = X + 0.01 * np.random.default_rng(0).standard_normal(X.shape)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(Y))
GROUPS = np.arange(len(Y)) % 10


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize(
    ("request_value", "metadata"),
    [(True, {"sample_weight": WEIGHTS}), (False, {"sample_weight": WEIGHTS}), ("alias", {"alias": WEIGHTS})],
)
def test_metadata_reaches_the_same_consumers_as_in_scikit_learn(request_value, metadata):
    scaler = StandardScaler().set_fit_request(sample_weight=False)
    estimator = make_pipeline(scaler, GaussianNB().set_fit_request(sample_weight=request_value))
    ours = CalibratedClassifier(estimator, cv=GroupKFold(3)).fit(X, Y, groups=GROUPS, **metadata)
    peer = CalibratedClassifierCV(estimator, cv=GroupKFold(3)).fit(X, Y, groups=GROUPS, **metadata)
    for copy, peer_copy in zip(ours.estimators_, peer.calibrated_classifiers_, strict=True):
        np.testing.assert_array_equal(copy[-1].theta_, peer_copy.estimator[-1].theta_)


@pytest.mark.usefixtures("routing")
def test_unrequested_metadata_raises():
    estimator = GaussianNB().set_fit_request(sample_weight=None)
    with pytest.raises(UnsetMetadataPassedError):
        CalibratedClassifier(estimator).fit(X, Y, sample_weight=WEIGHTS)


def test_routing_through_cross_validate_matches_a_direct_fit():
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = GaussianNB().set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        model = CalibratedClassifier(estimator).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=False)
        params = {"sample_weight": WEIGHTS, "groups": GROUPS}
        result = cross_validate(
            model, X, Y, cv=GroupKFold(2), params=params, return_estimator=True, return_indices=True
        )
    train = result["indices"]["train"][0]
    direct = CalibratedClassifier(GaussianNB()).fit(X[train], Y[train], WEIGHTS[train], GROUPS[train])
    np.testing.assert_allclose(result["estimator"][0].predict_proba(X), direct.predict_proba(X))


def test_frozen_estimator_takes_weights_under_routing():
    model = CalibratedClassifier(FrozenEstimator(GaussianNB().fit(X[::2], Y[::2])))
    expected = model.fit(X[1::2], Y[1::2], WEIGHTS[1::2]).predict_proba(X)
    with sklearn.config_context(enable_metadata_routing=True):
        np.testing.assert_array_equal(model.fit(X[1::2], Y[1::2], WEIGHTS[1::2]).predict_proba(X), expected)


def test_precomputed_kernel_matches_the_linear_kernel():
    kernel = X @ X.T
    linear = CalibratedClassifier(SVC(kernel="linear"))
    precomputed = CalibratedClassifier(SVC(kernel="precomputed"))
    expected = cross_val_predict(linear, X, Y, cv=2, method="predict_proba")
    probs = cross_val_predict(precomputed, kernel, Y, cv=2, method="predict_proba")
    np.testing.assert_allclose(probs, expected, atol=0.01)
    assert precomputed.fit(kernel, Y).n_features_in_ == len(Y)
    with pytest.raises(ValueError, match="expecting 150 features"):
        precomputed.predict(kernel[:, :100])
    frozen = FrozenEstimator(SVC(kernel="precomputed").fit(kernel[::2, ::2], Y[::2]))
    assert CalibratedClassifier(frozen).fit(kernel[1::2, ::2], Y[1::2]).score(kernel[:, ::2], Y) > 0.9
