"""Several calibrators or models at once, against one at a time."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import labelled, problem, volumes
from scipy.special import expit, log_softmax, logit
from scipy.stats import ttest_rel
from sklearn.metrics import roc_auc_score

import calibrant as cb

LOGITS, LABELS = volumes((20, 20), 8, seed=20)


@pytest.fixture(scope="module")
def calibrators():
    kinds = {"ts": cb.TemperatureScaling, "matrix": cb.MatrixScaling, "spatial": cb.SpatialScaling}
    return {name: kind().fit(*volumes((20, 20), 8)) for name, kind in kinds.items()}


def test_one_pass_gives_what_separate_evaluations_give(calibrators):
    found = cb.compare(zip(LOGITS[:, None], LABELS[:, None], strict=True), calibrators=calibrators)
    assert found.methods == ("raw", "ts", "matrix", "spatial")
    for name, calibrator in calibrators.items():
        alone = cb.evaluate(LOGITS, LABELS, calibrator)
        pd.testing.assert_frame_equal(found.evaluations[name].to_frame(), alone.to_frame(), rtol=1e-4, atol=1e-7)
        assert vars(found.difference(name, "raw")["nll"]) == pytest.approx(vars(alone.change["nll"]), rel=1e-4)
    assert found.best == min(
        calibrators, key=lambda name: cb.negative_log_likelihood(calibrators[name].transform(LOGITS), LABELS)
    )
    assert len(found.to_frame("differences").query("metric == 'nll'")) == 6
    assert found.to_frame().set_index("method").loc[name, "nll_low"] == pytest.approx(
        alone.intervals["after"]["nll"].low, rel=1e-4
    )


def test_two_models_have_the_interval_of_a_paired_t_test():
    logits, labels = problem((900, 4))
    other = logits / 2 + 0.3 * np.random.default_rng(1).standard_normal(logits.shape)
    found = cb.compare({"a": logits, "b": other}, labels, {"a": cb.TemperatureScaling().fit(*problem(seed=3))})
    assert found.methods == ("a", "a (calibrated)", "b")
    losses = [-log_softmax(one, axis=1)[np.arange(900), labels] for one in (logits, other)]
    gap = found.difference("a", "b")["nll"]
    assert (gap.low, gap.high) == pytest.approx(tuple(ttest_rel(*losses).confidence_interval()), abs=0.005)


def test_two_models_of_labels_go_by_name_and_have_delongs_interval():
    probs, targets = (pd.DataFrame(one, columns=[*"xyz"]) for one in labelled(900, 3))
    other, groups = probs * np.random.default_rng(0).random(probs.shape), np.arange(900) // 3
    found = cb.compare({"a": probs, "b": other[[*"zyx"]]}, targets, groups=groups, by=np.arange(900) % 2)
    expected, gap = cb.compare_auc(targets, probs, other, groups), found.difference("a", "b")["auc"]
    assert (gap.low, gap.high) == pytest.approx((expected.low, expected.high))
    assert found.by["1"].intervals["b"]["auc"].estimate == pytest.approx(
        cb.multilabel_auc(targets[1::2], other[1::2])[0]
    )
    assert f"| 1 | b | {found.evaluations['b'].by['1'].before['auc']:.4f} (" in found.to_markdown("by")


def test_cross_fitting_gives_each_the_same_folds():
    probs, targets = labelled(900, 2)
    methods = {method: cb.PerLabelCalibration(method) for method in ("platt", "isotonic")}
    found = cb.compare(probs, targets, methods, cross_fit=True)
    for name, calibrator in methods.items():
        assert found.evaluations[name].after == pytest.approx(
            cb.evaluate(probs, targets, calibrator, cross_fit=True).after
        )


def test_cross_fitting_pairs_the_cases_of_a_model_that_has_no_calibrator():
    models = {"a": LOGITS, "b": LOGITS / 2}
    found = cb.compare(models, LABELS, {"a": cb.TemperatureScaling()}, cross_fit=True).difference("a", "b")["nll"]
    # The cases come in another order, and so get other random subsets.
    assert vars(found) == pytest.approx(vars(cb.compare(models, LABELS).difference("a", "b")["nll"]), rel=0.03)


@pytest.mark.parametrize("order", [1, -1])
def test_a_calibrator_without_names_does_not_decide_the_columns(order):
    logits, labels = problem((600, 3))
    table = pd.DataFrame(logits, columns=[*"xyz"])
    both = [("plain", cb.TemperatureScaling().fit(logits, labels)), ("named", cb.MatrixScaling().fit(table, labels))]
    with pytest.raises(ValueError, match=r"'plain' would take .* x, y, z, in that order"):
        cb.compare(table[[*"zyx"]][:300], labels[:300], dict(both[::order]))


def test_the_sentence_owns_up_to_a_tie_and_to_a_loss_in_another_metric():
    probs, targets = (one[:, 0] for one in labelled(4000, 1, slope=1, shift=0))
    noisy = expit(logit(probs) + np.random.default_rng(7).standard_normal(4000))
    found = cb.compare({"sharp": expit(logit(probs) + 3), "noisy": noisy}, targets)
    assert "noisy has the best NLL" in found.sentence
    assert "clearly behind sharp in AUC" in found.sentence
    platt = cb.PerLabelCalibration(input_type="scores")
    found = cb.compare(100 * probs, targets, {"platt": platt}, cross_fit=True)
    assert found.sentence.endswith(f"platt has the best AUC, {roc_auc_score(targets, probs):.4f}. It ties with raw.")


def test_tiny_figures_get_more_digits():
    logits = np.tile([9.0, 0.0], (200, 1))
    found = cb.compare({"a": logits, "b": logits * 1.1}, np.zeros(200, int), input_type="logits")
    assert found.shown_rows(metrics=["nll"])[0]["NLL"].startswith(f"{np.log1p(np.exp(-9)):.6f}")


def test_names_stay_text_in_markdown_and_latex(calibrators):
    found = cb.compare(LOGITS, LABELS, {r"a|b_\x & 5% <i>": calibrators["spatial"]})
    nll = found.intervals[found.best]["nll"]
    best = f"{nll.estimate:.2f} ({nll.low:.2f} to {nll.high:.2f})"
    assert found.to_markdown(metrics=["nll"], digits=2).splitlines()[-1] == rf"| a\|b\_\\x \& 5% \<i\> | **{best}** |"
    name = r"a\textbar{}b\_\textbackslash{}x \& 5\% \textless{}i\textgreater{}"
    assert found.to_latex(metrics=["nll"], digits=2).splitlines()[-3] == rf"{name} & \textbf{{{best}}} \\"
    one = found.evaluations[found.best]
    assert f"$-${abs(one.change['nll'].estimate):.4f}" in one.to_latex()
    voxels = [line.split(" | ")[1] for line in one.to_markdown("per_case").splitlines()[2:]]
    assert voxels == ["400"] * 8
    assert "difference to a_b\\x1b" in str(cb.compare(LOGITS, LABELS, {"a_b\x1b": calibrators["spatial"]}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda own: (LOGITS, LABELS), "nothing to compare"),
        (lambda own: (LOGITS, LABELS, list(own.values())), "must be a dict"),
        (lambda own: (LOGITS, LABELS, {"raw": own["ts"]}), "Give the calibrator another"),
        (lambda own: (LOGITS, LABELS, own | {"p": cb.VectorScaling(ignore_index=9).fit(LOGITS, LABELS)}), "'p' takes"),
        (lambda own: (LOGITS, LABELS, own | {"new": cb.VectorScaling()}), "'new' is not fitted"),
        (lambda own: ({"a": LOGITS, "b": LOGITS}, LABELS, own), "the name of one of them: a, b"),
        (lambda own: ({"a": [(LOGITS, LABELS)], "b": [(LOGITS[::-1], LABELS[::-1])]},), "'b': its labels differ"),
        (lambda own: ({"a": [(LOGITS, LABELS)], "b": [(LOGITS[:5], LABELS[:5])]},), "other cases"),
    ],
)
def test_errors(calibrators, arguments, message):
    with pytest.raises(ValueError, match=message):
        cb.compare(*arguments(calibrators))


def test_the_command_line_compares_calibrators_and_models(cli):
    probs, targets = labelled(1200, 1)
    table = pd.DataFrame({"p": probs[:, 0], "other": probs[:, 0] ** 2, "y": targets[:, 0]}).rename_axis("id")
    for name, part in {"fit": table[["p"]][:600], "a": table[["p"]][600:], "y": table[["y"]]}.items():
        part.to_csv(f"{name}.csv")
    table[["other"]][600:].sample(frac=1, random_state=0).to_csv("b.csv")
    for method in ("platt", "isotonic"):
        cli("fit", "fit.csv", "y.csv", "--method", method, "-o", f"{method}.json")
    both = ["--calibrator", "platt.json", "--calibrator", "isotonic.json"]
    found = cli("evaluate", "a.csv", "y.csv", *both, "--json", "--table", "t.md", "--report", "r.html").json
    alone = cli("evaluate", "a.csv", "y.csv", *both[2:], "--json", "--table", "t.csv").json
    assert [row["method"] for row in found["metrics"]] == ["raw", "platt", "isotonic"]
    assert found["metrics"][2]["nll"] == pytest.approx(alone["after"]["nll"])
    assert "| isotonic |" in Path("t.md").read_text()
    assert "isotonic.json: PerLabelCalibration" in Path("r.html").read_text()
    models = cli("evaluate", "a.csv", "y.csv", "--versus", "b.csv", "--json").json
    assert models["metrics"][1]["nll"] == pytest.approx(
        cb.negative_log_likelihood(probs[600:, 0] ** 2, targets[600:, 0])
    )
    cli("evaluate", "a.csv", "y.csv", "--versus", "fit.csv", fails="same ids")


def test_the_command_line_compares_folders_of_cases(cli):
    for folder, arrays in {"unet": LOGITS, "other": LOGITS / 2, "labels": LABELS}.items():
        Path(folder).mkdir()
        for case, array in enumerate(arrays):
            np.save(f"{folder}/{case}.npy", array)
    for name in ("raw", "ts"):
        cli("fit", "unet", "labels", "--method", "ts", "--names", "road,sky,car", "-o", f"{name}.json")
    both = ["--calibrator", "raw.json", "--calibrator", "ts.json"]
    found = cli("evaluate", "unet", "labels", "--versus", "other", *both, "--differences", "d.csv", "--json").json
    assert found["evaluations"]["other (calibrated)"]["calibrator"].startswith("ts.json")
    gaps = pd.read_csv("d.csv").set_index(["first", "second", "metric"])["difference"]
    nlls = [cb.evaluate(one, LABELS).before["nll"] for one in (LOGITS, LOGITS / 2)]
    assert gaps["other", "unet", "nll"] == pytest.approx(nlls[1] - nlls[0], abs=1e-5)
    shown = cli("evaluate", "unet", "labels", *both, "--background", "sky").out
    assert "Dice without sky" in shown


def test_columns_may_have_the_names_of_the_calibrators_and_one_hot_labels_can_be_labels(cli):
    logits, labels = problem((400, 3))
    pd.DataFrame(logits, columns=[*"abc"]).to_csv("z.csv", index_label="id")
    pd.DataFrame(np.eye(3, dtype=int)[labels], columns=[*"abc"]).to_csv("y.csv", index_label="id")
    for name in "ab":
        cli("fit", "z.csv", "y.csv", "--method", "ts", "-o", f"{name}.json")
    found = cli("evaluate", "z.csv", "y.csv", "--calibrator", "a.json", "--calibrator", "b.json", "--json").json
    assert [row["method"] for row in found["metrics"]] == ["raw", "a", "b"]
    assert cli("evaluate", "z.csv", "y.csv", "--per-label", "--json").json["kind"] == "multilabel"
