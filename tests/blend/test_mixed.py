"""`Blend`: its kinds, its choice among them, its verdict and its files."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import binary_nll, draw, nll
from scipy.optimize import approx_fprime
from scipy.special import expit, logit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import calibrant as cb
from calibrant.blend.mixed.stack import Regression
from calibrant.demo import synthetic

SCORES, TARGETS = synthetic.models(26_000, 5, 0)
FIT, NEW = slice(6000), slice(6000, None)


def classes(rows, seed):
    rng = np.random.default_rng(seed)
    truth = 1.5 * rng.standard_normal((rows, 4))
    noisy = [truth + noise * rng.standard_normal(truth.shape) for noise in (0.7, 1, 2)]
    return {"logits": 3 * noisy[0] + [1, 0, 0, -1], "probs": softmax(noisy[1], axis=1), "weak": noisy[2]}, draw(
        truth, rng
    )


@pytest.mark.parametrize("metric", ["auc", "nll", "brier", "f1", metrics.log_loss, metrics.average_precision_score])
def test_it_matches_a_logistic_stack_and_is_calibrated(metric, tmp_path):
    blend = cb.Blend(metric=metric).fit(SCORES[FIT], TARGETS[FIT])
    probs = blend.transform(SCORES[NEW])
    peer = LogisticRegression().fit(logit(SCORES[FIT]), TARGETS[FIT]).predict_proba(logit(SCORES[NEW]))[:, 1]
    assert binary_nll(probs, TARGETS[NEW]) < 1.003 * binary_nll(peer, TARGETS[NEW])
    assert cb.evaluate(probs, TARGETS[NEW]).before["slope"] == pytest.approx(1, abs=0.08)
    assert blend.verdict_.gain.low > 0
    blend.save(tmp_path / "blend.json")
    for copy in (cb.load_calibrator(tmp_path / "blend.json"), pickle.loads(pickle.dumps(blend))):
        np.testing.assert_array_equal(copy.transform(SCORES[NEW]), probs)
        assert (str(copy.verdict_), copy.thresholds_) == (str(blend.verdict_), blend.thresholds_)


@pytest.mark.parametrize("method", ["rank", "mean", "stack"])
def test_each_kind_takes_any_scale_and_no_row_depends_on_another(method):
    models = {"probs": SCORES[:, 0].round(2), "logits": logit(SCORES[:, 1]), "points": 500 + 40 * logit(SCORES[:, 2])}
    table = pd.DataFrame(models)
    blend = cb.Blend(method).fit(table[FIT], TARGETS[FIT])
    probs = blend.transform(table[NEW])
    assert blend.mix_ == {method: 1}
    assert probs.mean() == pytest.approx(TARGETS[NEW].mean(), rel=0.08)
    assert metrics.roc_auc_score(TARGETS[NEW], probs) > max(blend.verdict_.aucs.values())
    assert [blend.transform(table[row : row + 1]).item() for row in (6000, 6001)] == probs[:2].tolist()
    with pytest.raises(ValueError, match="'probs' was fitted on probabilities, but now has"):
        blend.transform(table.assign(probs=table["logits"]))
    with pytest.warns(cb.CalibrationWarning, match=r"'logits' was not fitted on probabilities"):
        blend.transform(table.assign(logits=table["probs"]))


def test_the_plain_mean_in_the_verdict_is_the_plain_mean_and_a_gain_is_a_difference():
    rows = {row["kind"]: row for row in cb.Blend(metric="brier").fit(SCORES[FIT], TARGETS[FIT]).verdict_.kinds}
    mean, stack = rows["plain mean"], rows["stack"]
    assert mean["value"] == pytest.approx(metrics.brier_score_loss(TARGETS[FIT], SCORES[FIT].mean(axis=1)))
    assert mean["auc"] == pytest.approx(metrics.roc_auc_score(TARGETS[FIT], SCORES[FIT].mean(axis=1)))
    assert stack["over_mean"] == pytest.approx(mean["value"] - stack["value"])
    assert stack["over_mean_low"] < stack["over_mean"] < stack["over_mean_high"]


@pytest.mark.filterwarnings("ignore:These models have an AUC below")
@pytest.mark.parametrize("metric", ["auc", "nll"])
def test_noise_is_no_gain_and_can_be_dropped(metric):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((6000, 20))).add_prefix("noise").assign(good=SCORES[FIT, 0])
    assert cb.Blend(metric=metric).fit(table, TARGETS[FIT]).verdict_.gain.low < 0
    verdict = cb.Blend(metric=metric).fit(table.assign(other=SCORES[FIT, 1]), TARGETS[FIT]).verdict_
    assert len(verdict.droppable) >= 18
    assert not {"good", "other"} & set(verdict.droppable)


@pytest.mark.parametrize("metric", ["auc", "nll", metrics.log_loss])
def test_copies_within_a_group_narrow_no_interval(metric):
    scores, targets = SCORES[:1500], TARGETS[:1500]
    once = cb.Blend("stack", metric).fit(scores, targets).verdict_.gain
    copies = (
        cb.Blend("stack", metric).fit(scores.repeat(8, 0), targets.repeat(8), np.arange(1500).repeat(8)).verdict_.gain
    )
    assert copies.high - copies.low == pytest.approx(once.high - once.low, rel=0.35)


def test_labels_with_many_positives_get_weights_of_their_own():
    rng = np.random.default_rng(0)
    truth = 2 * rng.standard_normal((16_000, 2)) - 1
    targets = (rng.random(truth.shape) < expit(truth)).astype(float)
    noises = {"first": [0.1, 3], "second": [3, 0.1]}
    models = {name: expit(truth + noise * rng.standard_normal(truth.shape)) for name, noise in noises.items()}
    known = np.where(rng.random(truth.shape) < 0.1, np.nan, targets)
    blend = cb.Blend().fit({name: own[FIT] for name, own in models.items()}, known[FIT])
    new = {name: own[NEW] for name, own in models.items()}
    assert binary_nll(blend.transform(new), targets[NEW]) < 1.01 * binary_nll(expit(truth[NEW]), targets[NEW])
    np.testing.assert_array_equal(blend.predict(new), blend.transform(new) >= list(blend.thresholds_.values()))


@pytest.mark.parametrize("metric", ["auc", "nll", "f1", lambda y, p: np.mean(p.argmax(axis=1) == y)])
def test_one_of_k_beats_a_multinomial_stack(metric):
    (models, targets), (new, new_targets) = classes(2000, 0), classes(10_000, 1)
    blend = cb.Blend(metric=metric).fit(models, targets)

    def features(own):
        return np.c_[own["logits"], np.log(own["probs"]), own["weak"]]

    probs, peer = blend.transform(new), LogisticRegression().fit(features(models), targets)
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert nll(probs, new_targets) < 1.004 * nll(peer.predict_proba(features(new)), new_targets)
    np.testing.assert_array_equal(blend.predict(new), probs.argmax(axis=1))


@pytest.mark.parametrize("one_of_k", [False, True])
def test_the_stacks_derivatives(one_of_k):
    rng = np.random.default_rng(0)
    targets = (rng.integers(0, 3, 50) == np.arange(3)[:, None]).astype(np.int8)
    regression = Regression(rng.standard_normal((2, 3, 50), np.float32), targets, np.float32([0, -1, 1]), one_of_k)
    theta, counts = np.array([0.5, 0.2, 0.1]), np.arange(50)[None] % 5 > 0
    found = regression.derivatives(theta[None], counts, True)
    for part in (0, 1):
        numeric = approx_fprime(theta, lambda x, at=part: regression.derivatives(x[None], counts, False)[at][0], 1e-3)
        np.testing.assert_allclose(found[part + 1][0], numeric, rtol=0.02, atol=0.03)


def test_a_sample_of_the_rows_compares_the_kinds_of_a_large_blend(monkeypatch):
    whole = cb.Blend("stack").fit(SCORES, TARGETS)
    for name, value in (("_COMPARED_SCORES", 0), ("_FEWEST_ROWS", 10_000), ("_SAMPLED_POSITIVES", 10)):
        monkeypatch.setattr(f"calibrant.blend.mixed.fitting.{name}", value)
    sampled = cb.Blend("stack").fit(SCORES, TARGETS)
    odd = np.r_[SCORES[:-1], np.full((1, 5), 1.2)]
    assert cb.Blend().fit(odd, TARGETS).transform(odd[-1:]) > 0.5
    assert "10,000 of the 26,000 rows" in str(sampled.verdict_)
    assert binary_nll(sampled.transform(SCORES), TARGETS) < 1.002 * binary_nll(whole.transform(SCORES), TARGETS)


@pytest.mark.parametrize("blend", [cb.Blend(), cb.RankBlend()], ids=repr)
def test_cross_fit_does_not_see_a_rows_own_target(blend):
    scores, targets = SCORES[:1500], TARGETS[:1500]
    probs = cb.cross_fit(blend, scores, targets)
    assert cb.cross_fit(blend, scores, np.r_[1 - targets[:1], targets[1:]])[0] == probs[0]
    assert metrics.roc_auc_score(targets, probs) > metrics.roc_auc_score(targets, scores[:, 0])
    np.testing.assert_allclose(cb.cross_fit(blend, *classes(400, 0)).sum(axis=1), 1)


@pytest.mark.filterwarnings("ignore::calibrant.CalibrationWarning")
@pytest.mark.parametrize(("rows", "groups"), [(2, None), (9, None), (300, np.arange(300) % 2)])
@pytest.mark.parametrize("metric", ["auc", "nll", "f1"])
def test_tiny_data_one_model_and_a_constant_one(rows, groups, metric):
    scores = np.linspace(0.05, 0.95, rows)
    for models in ({"a": scores}, {"a": scores, "copy": scores, "constant": np.full(rows, 0.3)}):
        probs = cb.Blend(metric=metric).fit_transform(models, scores > 0.5, groups)
        assert 0 < probs[0] < probs[-1] < 1


def test_an_f1_submission_takes_one_command(cli):
    for part, rows in (("oof", FIT), ("test", NEW)):
        for model in range(3):
            pd.DataFrame({"pred": SCORES[:, model]})[rows].to_csv(f"m{model}_{part}_v1.csv", index_label="id")
    pd.DataFrame({"sold": TARGETS[FIT]}).to_csv("train.csv", index_label="id")
    oof, test = ([f"m{model}_{part}_v1.csv" for model in range(3)] for part in ("oof", "test"))
    command = ["blend", *oof, "--labels", "train.csv"]
    cli(
        *command,
        "--metric",
        "f1",
        "--decisions",
        "--test",
        *test,
        "-o",
        "sub.csv",
        "--save",
        "b.json",
        "--report",
        "r.html",
    )
    cli("apply", "b.json", *test, "-o", "again.csv", "--decisions")
    cli("apply", "b.json", *test, "-o", "probs.csv")
    chosen, again, probs = (pd.read_csv(f"{name}.csv")["sold"] for name in ("sub", "again", "probs"))
    assert chosen.equals(again)
    best = max(metrics.f1_score(TARGETS[NEW], probs >= cut) for cut in np.linspace(0.1, 0.6, 26))
    assert metrics.f1_score(TARGETS[NEW], chosen) > best - 0.01
    assert "kinds" not in cli(*command, "--reference", "m0_oof_v1", "--json").json
    cli(*command, "--method", "stack", "--weights", "1,1,1", fails="--weights does not apply to --method stack")


def test_decisions_for_classes_are_their_names(cli):
    models, targets = classes(900, 0)
    names = np.array(["cat", "dog", "eel", "fox"])
    for name in ("logits", "weak"):
        pd.DataFrame(softmax(models[name], axis=1), columns=names).to_csv(f"{name}_model.csv", index_label="id")
    pd.DataFrame({"animal": names[targets]}).to_csv("train.csv", index_label="id")
    cli("blend", "logits_model.csv", "weak_model.csv", "--labels", "train.csv", "--decisions", "-o", "sub.csv")
    assert (pd.read_csv("sub.csv")["animal"] == names[targets]).mean() > 0.5


@pytest.mark.parametrize(
    ("settings", "targets", "message"),
    [
        ({"method": "best"}, TARGETS, "method must be one of"),
        ({"metric": "rmse"}, TARGETS, "metric, unless it is a function, must be"),
        ({"metric": lambda y, p: 1.0}, TARGETS, "cannot choose"),
        ({}, None, "targets is missing"),
    ],
)
def test_errors(settings, targets, message):
    with pytest.raises(ValueError, match=message):
        cb.Blend(**settings).fit(SCORES, targets)


@pytest.mark.filterwarnings("ignore::calibrant.CalibrationWarning")
@pytest.mark.parametrize(
    ("rows", "labels", "models", "one_of_k"), [(600, 30, 4, True), (500, 30, 6, False), (600, 1, 30, False)]
)
def test_the_held_out_auc_of_noise_is_one_half(rows, labels, models, one_of_k):
    rng, aucs = np.random.default_rng(0), []
    for _ in range(3 if labels > 1 else 12):
        targets = rng.integers(0, labels, rows) if one_of_k else rng.random((rows, labels)) < 0.3
        verdict = cb.Blend().fit(dict(enumerate(rng.standard_normal((models, rows, labels)))), targets).verdict_
        aucs.append([row["auc"] for row in verdict.kinds[1:] if "fewer" not in row["kind"]])
    np.testing.assert_allclose(np.mean(aucs, axis=0), 0.5, atol=0.025)


def test_the_gain_over_a_calibrated_plain_mean_is_not_flattered():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((1500, 40))
    verdict = cb.Blend(metric="nll").fit(dict.fromkeys("ab", softmax(logits, axis=1)), draw(logits, rng)).verdict_
    assert all(row["over_mean"] < 0 for row in verdict.kinds[2:])


def test_one_model_gains_nothing_over_itself():
    rows = {row["kind"]: row for row in cb.Blend().fit(SCORES[:800, :1], TARGETS[:800]).verdict_.kinds}
    assert [rows[kind]["over_best"] for kind in ("rank", "mean", "stack")] == pytest.approx([0] * 3, abs=1e-4)


@pytest.mark.filterwarnings("ignore:These models have an AUC below")
@pytest.mark.parametrize(
    "change",
    [lambda p: 1 - p, lambda p: (p / (1 - p)) ** 2, lambda p: np.r_[1e9, logit(p[1:])]],
    ids=["reversed", "squared odds", "outlier"],
)
def test_a_models_scale_costs_next_to_nothing(change):
    changed = np.c_[change(SCORES[:, 0]), SCORES[:, 1:3]]
    plain, odd = (cb.Blend().fit(own[FIT], TARGETS[FIT]).transform(own[NEW]) for own in (SCORES[:, :3], changed))
    assert binary_nll(odd, TARGETS[NEW]) < 1.003 * binary_nll(plain, TARGETS[NEW])


@pytest.mark.filterwarnings("ignore:These models have an AUC below")
def test_a_shared_error_is_subtracted_and_the_weights_show_it():
    rng = np.random.default_rng(0)
    targets, (error, noise) = rng.integers(0, 2, 6000), rng.standard_normal((2, 6000))
    models = {
        "a": expit(targets + error),
        "b": expit(0.8 * targets + error + 0.05 * noise),
        "hard": rng.integers(0, 2, 6000),
    }
    table = pd.DataFrame(models)
    blend = cb.Blend().fit(table[:2000], targets[:2000])
    assert metrics.roc_auc_score(targets[2000:], blend.transform(table[2000:])) > 0.99
    assert blend.weights_ == pytest.approx({"a": 0.5, "b": -0.5, "hard": 0}, abs=0.03)


def test_thresholds_and_prevalence_survive_saving(tmp_path):
    models = {name: SCORES[FIT, at : at + 2] for at, name in enumerate("ab")}
    targets = np.c_[TARGETS[FIT], TARGETS[FIT]]
    blend = cb.Blend(threshold_metric={"label_0": "sensitivity=0.9"}).fit(models, targets)
    assert cb.cross_fit(blend, models, targets).shape == targets.shape
    blend.with_prevalence({1: 0.01}).with_thresholds({1: 0.2}).save(tmp_path / "blend.json")
    moved = cb.load_calibrator(tmp_path / "blend.json")
    shift = logit(0.01) - logit(targets.mean())
    np.testing.assert_allclose(
        logit(moved.transform(models)), logit(blend.transform(models)) + np.array([0, shift]), atol=1e-6
    )
    assert moved.predict(models)[targets[:, 0] == 1, 0].mean() == pytest.approx(0.9, abs=0.01)
    with pytest.raises(ValueError, match="would lose"):
        cb.cross_fit(moved, models, targets)
