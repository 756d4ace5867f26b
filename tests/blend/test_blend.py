"""Rank blending."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.base
from helpers import binary_nll, draw, labelled
from scipy.optimize import minimize
from scipy.special import expit, logit, softmax
from scipy.stats import rankdata, spearmanr
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score

import calibrant as cb
from calibrant.demo.synthetic import models

SCORES, TARGETS = models(6000, 3, 0)
FRESH, FRESH_TARGETS = models(30_000, 3, 1)


def blended_auc(scores, targets, weights):
    return roc_auc_score(targets, rankdata(scores, axis=0) @ np.array(list(weights)))


def test_a_real_gain_is_found_reported_and_calibrated(tmp_path):
    blend = cb.RankBlend().fit(SCORES, TARGETS)
    probs, verdict = blend.transform(FRESH), blend.verdict_
    singles = [roc_auc_score(FRESH_TARGETS, scores) for scores in FRESH.T]
    assert verdict.gain.low < roc_auc_score(FRESH_TARGETS, probs) - singles[int(verdict.best[-1])] < verdict.gain.high
    assert "better" in verdict.sentence
    assert blend.reference_ == verdict.best
    assert cb.expected_calibration_error(np.c_[1 - probs, probs], FRESH_TARGETS) < 0.012
    np.testing.assert_allclose(verdict.correlation, spearmanr(SCORES).statistic, atol=2e-5)
    np.testing.assert_allclose(list(verdict.aucs.values()), [roc_auc_score(TARGETS, scores) for scores in SCORES.T])
    blend.save(tmp_path / "blend.json")
    for copy in (
        cb.load_calibrator(tmp_path / "blend.json"),
        pickle.loads(pickle.dumps(blend)),
        sklearn.base.clone(blend).fit(SCORES, TARGETS),
    ):
        np.testing.assert_array_equal(copy.transform(FRESH), probs)
        assert str(copy.verdict_) == str(verdict)


def test_the_search_matches_nelder_mead():
    ranks = rankdata(SCORES, axis=0)
    peer = minimize(lambda w: -roc_auc_score(TARGETS, ranks @ abs(w)), np.ones(3) / 3, method="Nelder-Mead")
    assert blended_auc(SCORES, TARGETS, cb.RankBlend().fit(SCORES, TARGETS).weights_.values()) > -peer.fun - 1e-5


def test_a_lopsided_optimum_is_found():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(20_000)
    targets = rng.random(20_000) < expit(6 * x)
    scores = np.c_[expit(np.round(4 * x)), expit(x + 3 * rng.standard_normal(20_000))]
    weights = cb.RankBlend().fit(scores, targets).weights_.values()
    best = max(blended_auc(scores, targets, (1 - share, share)) for share in np.r_[0, np.geomspace(1e-4, 1, 40)])
    assert max(weights) > 0.9
    assert blended_auc(scores, targets, weights) > max(best - 1e-5, roc_auc_score(targets, scores[:, 0]) + 5e-5)


def test_many_models_of_noise_are_not_called_a_gain():
    rng = np.random.default_rng(0)
    scores = np.c_[SCORES[:1500, 0], expit(logit(SCORES[:1500, :1]) + 2 * rng.standard_normal((1500, 199)))]
    blend = cb.RankBlend().fit(scores, TARGETS[:1500])
    floor = max(blended_auc(scores, TARGETS[:1500], weights) for weights in (np.eye(200)[0], np.ones(200)))
    assert blended_auc(scores, TARGETS[:1500], blend.weights_.values()) > floor
    assert "better" not in blend.verdict_.sentence


def test_it_agrees_with_the_direct_recipe():
    ranks = rankdata(FRESH, axis=0) @ [0.7, 0.3, 0]
    bins = (rankdata(ranks, "ordinal").astype(int) - 1) * 300 // len(ranks)
    expected = IsotonicRegression().fit_transform(np.arange(300), [FRESH[bins == one, 1].mean() for one in range(300)])[
        bins
    ]
    probs = cb.RankBlend([0.7, 0.3, 0], reference="model_1", n_bins=300).fit_transform(FRESH)
    assert np.abs(probs - expected).mean() < 0.002
    assert roc_auc_score(FRESH_TARGETS, probs) == pytest.approx(roc_auc_score(FRESH_TARGETS, ranks), abs=1e-5)


def test_a_million_rows_make_a_small_file_at_no_cost_in_auc(tmp_path):
    scores, targets = models(1_000_000, 5, 0)
    scores[:, 0] = scores[:, 0].round(2)
    blend = cb.RankBlend([0.2] * 5, reference=1)
    probs = blend.fit_transform(scores)
    blend.save(tmp_path / "blend.json")
    assert (tmp_path / "blend.json").stat().st_size < 10**6
    assert cb.multilabel_auc(targets, probs)[0] == pytest.approx(
        cb.multilabel_auc(targets, rankdata(scores, axis=0).sum(1))[0], abs=1e-5
    )


def test_a_row_does_not_depend_on_its_company_and_unseen_scores_keep_their_order():
    blend = cb.RankBlend().fit(SCORES, TARGETS)
    assert blend.transform(FRESH[5:6])[0] == blend.transform(FRESH)[5]
    ladder = np.r_[-1e9, -5, 0, 1e-9, np.linspace(0.01, 0.99, 99), 1, 1.5, 1e9]
    assert (np.diff(blend.transform(np.tile(ladder[:, None], 3))) > 0).all()


def test_increasing_functions_duplicates_and_constants():
    blend = cb.RankBlend().fit(SCORES, TARGETS)
    assert cb.RankBlend().fit(logit(SCORES) ** 3, TARGETS).weights_ == blend.weights_
    padded = np.c_[SCORES, SCORES[:, 0], np.full(len(SCORES), 0.3)]
    assert (
        roc_auc_score(TARGETS, cb.RankBlend().fit_transform(padded, TARGETS))
        > roc_auc_score(TARGETS, blend.transform(SCORES)) - 1e-5
    )
    with pytest.warns(cb.CalibrationWarning, match="below 0.5.*: flipped"):
        cb.RankBlend().fit({"good": SCORES[:, 0], "flipped": 1 - SCORES[:, 1]}, TARGETS)


def test_a_model_whose_scale_has_changed():
    with pytest.raises(ValueError, match="now has probabilities"):
        cb.RankBlend().fit(logit(SCORES), TARGETS).transform(FRESH)
    with pytest.warns(cb.CalibrationWarning, match="outside its fitted range"):
        cb.RankBlend().fit(SCORES, TARGETS).transform(logit(FRESH))


def test_frames_go_by_name():
    frame = pd.DataFrame(SCORES, columns=[*"abc"], index=np.arange(6000) + 3)
    blend = cb.RankBlend({"c": 2, "a": 1, "b": 1}).fit(frame, pd.Series(TARGETS, frame.index))
    result = blend.transform(frame[[*"cba"]])
    assert blend.weights_ == {"a": 0.25, "b": 0.25, "c": 0.5}
    assert result.index.equals(frame.index)
    np.testing.assert_array_equal(result, blend.transform(SCORES))


def test_several_labels_share_weights_unless_asked():
    probs, targets = labelled(4000, 2, slope=1)
    noise = np.random.default_rng(1).standard_normal((2, 4000, 2)) * [[[0.3, 4]], [[4, 0.3]]]
    scores = dict(zip("ab", expit(logit(probs) + noise), strict=True))
    shared, apart = (cb.RankBlend(per_label_weights=flag).fit(scores, targets) for flag in (False, True))
    assert 0.2 < shared.weights_["a"] < 0.8
    assert apart.weights_["label_0"]["a"] > 0.85
    assert apart.weights_["label_1"]["b"] > 0.85
    assert binary_nll(apart.transform(scores), targets) < binary_nll(shared.transform(scores), targets)


def test_one_of_k_targets():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((4000, 3))
    labels, scores = (
        draw(logits, rng),
        {name: softmax(logits + rng.standard_normal(logits.shape), axis=1) for name in "abc"},
    )
    probs = cb.RankBlend().fit_transform(scores, labels)
    shifted = {name: np.log(values) + 5 * rng.standard_normal((4000, 1)) for name, values in scores.items()}
    np.testing.assert_allclose(cb.RankBlend().fit(shifted, labels).transform(shifted), probs, atol=1e-3)
    np.testing.assert_allclose(cb.RankBlend([1, 1, 1], reference="a").fit_transform(scores).sum(axis=1), 1)
    assert cb.negative_log_likelihood(probs, labels) < 0.9 * cb.negative_log_likelihood(scores["a"], labels)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, (SCORES,), "weights and reference must be given"),
        ({"weights": [1, 1]}, (SCORES, TARGETS), "3 numbers"),
        ({"weights": [1, -1, 1]}, (SCORES, TARGETS), "none negative"),
        ({"reference": "x"}, (SCORES, TARGETS), "reference must be one of"),
        ({"calibrate": "reference"}, (logit(SCORES), TARGETS), r"\[0, 1\]"),
        ({}, ({"a": SCORES[:, 0], "b": SCORES[1:, 1]}, TARGETS), "model 'b'"),
        ({}, ({"a": SCORES[:, 0], "b": SCORES[:, 1] * np.nan}, TARGETS), "model 'b'.*NaN"),
        ({}, (SCORES, TARGETS * 0), "no label has both"),
    ],
)
def test_errors(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        cb.RankBlend(**settings).fit(*arguments)
