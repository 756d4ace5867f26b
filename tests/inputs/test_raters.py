"""Several raters and soft targets, against the same labels given one after the other with weights."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from case_sets import FIT, IMAGES, VOLUMES, write, write_nnunet, write_set
from helpers import SHARED, binary_nll, draw, labelled, needs_shared, nll, problem, volumes
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score, f1_score, roc_auc_score

import calibrant as cb


def three_raters(shape=(600, 4)):
    """The third has labelled only some. With each rater's share of each voxel."""
    logits, first = problem(shape)
    rng = np.random.default_rng(1)
    raters = [first, draw(logits / 3, rng), np.where(rng.random(first.shape) < 0.5, draw(logits, rng), -100)]
    is_given = np.array(raters) >= 0
    return logits, raters, is_given / is_given.sum(0)


def as_shares(raters, weights, classes):
    return np.stack([((np.array(raters) == label) * weights).sum(0) for label in range(classes)], axis=1)


@pytest.mark.parametrize("shape", [(600, 4), (4, 3, 20, 18)])
@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_a_fit_is_that_of_each_raters_labels_with_their_share(shape, device):
    logits, raters, weights = three_raters(shape)
    settings = {"lambda_reg": 0, "mu_reg": 0}
    repeated = np.concat([logits] * 3), np.concat(raters), None, np.concat(weights)
    expected = cb.VectorScaling(**settings).fit(*repeated).transform(logits)
    for targets in (cb.Raters(raters), cb.Shares(as_shares(raters, weights, shape[1]).round(2))):
        found = cb.VectorScaling(**settings, device=device).fit(logits, targets).transform(logits)
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_shares_of_classes_may_have_rows_without_a_label():
    logits, raters, weights = three_raters()
    shares = as_shares(raters, weights, 4)
    shares[:3], shares[3] = 0, np.nan
    expected = -(shares * np.log(softmax(logits, axis=1)))[4:].sum(1).mean()
    assert cb.evaluate(logits, cb.Shares(shares)).before["nll"] == pytest.approx(expected, rel=1e-5)


def test_metrics_are_means_over_the_raters():
    logits, raters, _ = three_raters()
    probs, targets = softmax(logits, axis=1), cb.Raters([raters[0], None, torch.tensor(raters[1])])
    for metric in (cb.negative_log_likelihood, cb.brier_score):
        assert metric(probs, targets) == pytest.approx(np.mean([metric(probs, one) for one in raters[:2]]), rel=1e-5)
    both = cb.expected_calibration_error(np.concat([probs] * 2), np.concat(raters[:2]))
    assert cb.expected_calibration_error(probs, targets) == pytest.approx(both, rel=1e-5)


@pytest.mark.parametrize("shape", [(600, 4), (12, 3, 20, 18)])
@pytest.mark.parametrize("kind", [cb.VectorScaling, cb.AutoCalibrator])
def test_a_rater_who_repeats_another_adds_no_evidence(shape, kind):
    (logits, labels), fresh = problem(shape), problem(shape, seed=1)
    once, twice = kind().fit(logits, labels), kind().fit(logits, cb.Raters([labels, labels]))
    np.testing.assert_allclose(twice.transform(logits), once.transform(logits), atol=2e-3)
    one, two = (cb.evaluate(fresh[0], targets, once) for targets in (fresh[1], cb.Raters([fresh[1]] * 2)))
    assert (two.units, two.changed, two.count) == (one.units, one.changed, one.count)
    assert vars(two.change["nll"]) == pytest.approx(vars(one.change["nll"]), rel=1e-4)


def test_evaluate_scores_against_all_raters_and_says_how_they_agree():
    logits, raters, weights = three_raters((12, 3, 20, 18))
    cases = [cb.Case(logits[case], cb.Raters([one[case] for one in raters])) for case in range(12)]
    calibrator = cb.SpatialScaling(preserve=None).fit(*problem((6, 3, 20, 18), 5))
    found, probs = cb.evaluate(cases, calibrator=calibrator), calibrator.transform(logits)
    assert found.after["nll"] == pytest.approx(-(as_shares(raters, weights, 3) * np.log(probs)).sum(1).mean(), rel=1e-5)
    assert (found.units, found.changed) == (12, (probs.argmax(1) != logits.argmax(1)).sum())
    pair = [one[raters[2] >= 0] for one in raters[1:]]
    assert found.rows("raters")[2] == {
        "raters": "2 and 3",
        "compared": len(pair[0]),
        "agreement": pytest.approx(np.mean(pair[0] == pair[1])),
        "kappa": pytest.approx(cohen_kappa_score(*pair)),
        "dice": pytest.approx(f1_score(*pair, labels=[1, 2], average="macro")),
    }
    assert "Raters 2 and 3 agree on" in str(found)
    as_lists = cb.Raters([list(one) for one in raters])
    assert cb.evaluate(list(logits), as_lists, cb.TemperatureScaling(), cross_fit=True).units == 12


def test_the_network_and_the_reviewer_take_raters():
    logits, labels = volumes((30, 27), 12, classes=2)
    shifted = np.roll(labels, 2, axis=2).astype(int)
    targets = cb.Raters([shifted, np.where(np.arange(27) < 13, shifted, -100), None])
    reviewer = cb.Reviewer(cb.NeuralScaling(steps=100)).fit(logits, targets)
    assert nll(reviewer.transform(logits), shifted) < 0.9 * nll(
        cb.SpatialScaling().fit_transform(logits, targets), shifted
    )
    assert reviewer.n_cases_ == 12


def test_yes_or_no_labels():
    (probs, first), rng = labelled(2000, 3), np.random.default_rng(1)
    second = np.where(rng.random(first.shape) < 0.3, np.nan, rng.random(first.shape) < probs)
    shares, raters = np.nanmean([first, second], axis=0), cb.Raters([first, second])
    frames = [pd.DataFrame(one, columns=list("abc")) for one in (probs, first, second)]
    fits = [
        cb.PerLabelCalibration().fit(probs, raters),
        cb.PerLabelCalibration().fit(probs, cb.Shares(shares)),
        cb.PerLabelCalibration().fit([(probs[:900], cb.Shares(shares[:900])), (probs[900:], cb.Shares(shares[900:]))]),
        cb.PerLabelCalibration().fit(frames[0], cb.Raters([frames[1], frames[2][list("cab")]])),
    ]
    for label in range(3):
        both, weight = np.tile(probs[:, label], 2), np.concat([shares[:, label], 1 - shares[:, label]])
        truth = np.repeat([1, 0], 2000)
        expected = cb.PerLabelCalibration().fit(both, truth, sample_weight=weight).transform(probs[:, label])
        for fit in fits:
            np.testing.assert_allclose(fit.transform(probs)[:, label], expected, atol=0.01)
        auc = roc_auc_score(truth, both, sample_weight=weight)
        assert cb.multilabel_auc(raters, probs)[1][f"label_{label}"] == pytest.approx(auc)
    found = cb.evaluate(probs, raters)
    assert (found.units, found.before["nll"]) == (2000, pytest.approx(binary_nll(probs, shares), rel=1e-5))
    assert found.before["auc"] == pytest.approx(cb.auc_interval(raters, probs).estimate)
    kappas = [cohen_kappa_score(a[b == b], b[b == b]) for a, b in zip(first.T, second.T, strict=True)]
    assert found.rows("raters")[0]["kappa"] == pytest.approx(np.mean(kappas))
    assert cb.evaluate(probs, cb.Shares(shares), cb.PerLabelCalibration("auto"), cross_fit=True).verdict == "better"
    once, twice = (cb.auc_interval(one, probs) for one in (first, cb.Raters([first, first])))
    assert twice.high - twice.low == pytest.approx(once.high - once.low, rel=0.02)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (lambda: cb.Raters(np.zeros((2, 600))), "a list"),
        (lambda: cb.Raters([None]), "a list"),
        (lambda: cb.Raters([np.zeros(600), np.zeros(599)]), "has shape"),
        (lambda: cb.Raters([np.zeros(600), np.full(600, 7)]), "value 7"),
        (lambda: cb.Shares(np.full((600, 4), 0.5)), "sum to 1"),
        (lambda: np.full((600, 4), 0.25), "Shares"),
    ],
)
def test_bad_targets_are_named(targets, message):
    with pytest.raises(ValueError, match=message):
        cb.TemperatureScaling().fit(problem()[0], targets())


def test_folders_of_raters_who_lack_cases_and_mark_masks_differently(cli):
    write_set(IMAGES, labels="labels/c{}.png")
    others = [np.roll(labels, 2, axis=0) for _, labels in IMAGES[:3]]
    for case, labels in enumerate(others):
        write(f"second/c{case}.png", 255 * labels)
    outcome = cli(*FIT, "--rater", "second", "--method", "ts", "--json")
    cases = [cb.Case(z, cb.Raters([y, other])) for (z, y), other in zip(IMAGES, [*others, None], strict=True)]
    assert outcome.json["nll_after"] == pytest.approx(cb.TemperatureScaling().fit(cases).result_.nll_after, rel=1e-5)
    assert "2 raters" in outcome.err
    cli("evaluate", "pred", "labels", "--rater", "second", "--report", "report.html")
    assert "raters agree with each other" in Path("report.html").read_text()
    cli(*FIT, "--rater", "labels", fails="twice")
    cli(*FIT[:-1], "second/c0.png", "--rater", "second", fails="an input")
    write("second/c1.png", others[1][1:])
    cli(*FIT, "--rater", "second", fails="second/c1.png")


def test_nnunets_regions_with_a_second_rater(cli):
    write_nnunet({"background": 0, "whole": [1, 2], "core": 2}, lambda p: np.stack([p[1] + p[2], p[2]]).clip(0, 1))
    for case in range(len(VOLUMES)):
        Path("second").mkdir(exist_ok=True)
        Path(f"second/c{case}.nii.gz").write_bytes(Path(f"labels/c{case}.nii.gz").read_bytes())
    one, two = (cli("evaluate", "pred", "labels", *more, "--json").json for more in ((), ("--rater", "second")))
    assert two["before"] == pytest.approx(one["before"], rel=1e-4)
    assert two["raters"][0]["dice"] == 1


@pytest.mark.parametrize("kind", ["labels", "classes"])
def test_tables_of_raters(cli, kind):
    if kind == "labels":
        scores, first = labelled(400, 2)
        raters, header = [first, labelled(400, 2, shift=0)[1]], ["cat", "dog"]
    else:
        logits, raters, _ = three_raters((400, 3))
        scores, header = softmax(logits, axis=1), ["label"]
        raters = [np.array(["cat", "dog", "fox"])[one, None] for one in raters[:2]]
    tables = {
        "pred": (["cat", "dog", "fox"][: scores.shape[1]], scores),
        "a": (header, raters[0]),
        "b": (header, raters[1]),
    }
    for name, (columns, values) in tables.items():
        rows = [[f"r{row}", *cells] for row, cells in enumerate(values.tolist())]
        with open(f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["id", *columns], *(rows[::-1] if name == "b" else rows)])
    alone = [cli("evaluate", "pred.csv", f"{name}.csv", "--json").json["before"]["nll"] for name in "ab"]
    found = cli("evaluate", "pred.csv", "a.csv", "--rater", "b.csv", "--json").json
    assert (found["units"], found["before"]["nll"]) == (400, pytest.approx(np.mean(alone), rel=1e-5))
    lines = Path("b.csv").read_text().splitlines()
    Path("some.csv").write_text("\n".join(lines[:101]))
    Path("gaps.csv").write_text(
        "\n".join(lines[:101] + [line.split(",")[0] + "," * len(header) for line in lines[101:]])
    )
    some, gaps = (
        cli("evaluate", "pred.csv", "a.csv", "--rater", f"{name}.csv", "--json").json for name in ("some", "gaps")
    )
    assert (some, some["raters"][0]["compared"]) == (gaps, 100)
    cli("fit", "pred.csv", "a.csv", "--rater", "b.csv", "-o", "cal.json")
    assert cli("evaluate", "pred.csv", "a.csv", "--rater", "b.csv", "--calibrator", "cal.json", "--json").json[
        "self_graded"
    ]


@needs_shared
@pytest.mark.parametrize(("options", "most"), [((), 0.123), (("--preserve", "none"), 0.104)])
def test_on_retinas_with_two_raters(cli, options, most):
    root = SHARED / "retina"
    for number, path in enumerate(sorted((root / "maps").iterdir())):
        for part in ("maps", "rater_1", "rater_2", "masks"):
            Path(f"{number % 2}/{part}").mkdir(parents=True, exist_ok=True)
            own = next((root / part).glob(f"{path.name[:2]}*"))
            Path(f"{number % 2}/{part}/{path.name[:2]}{own.suffix}").symlink_to(own)
    given = [
        (f"{half}/maps", f"{half}/rater_1", "--rater", f"{half}/rater_2", "--mask", f"{half}/masks") for half in "01"
    ]
    cli("fit", *given[0], *options, "-o", "cal.json")
    found = cli("evaluate", *given[1], "--calibrator", "cal.json", "--json").json
    assert found["before"]["nll"] == pytest.approx(0.2164, abs=0.01)
    assert found["after"]["nll"] <= most
