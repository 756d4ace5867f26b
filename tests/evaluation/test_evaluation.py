"""`evaluate` against direct computations, and the coverage of its intervals."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import draw, labelled, problem, volumes
from scipy import ndimage
from scipy.special import softmax
from sklearn import metrics

import calibrant as cb
from calibrant.demo import synthetic

CASES = [
    cb.Case(*synthetic.segmentation(3, (14, 60, 50 + seed), seed), spacing=(2.5, 1, 1.2), name=f"c{seed}")
    for seed in range(4)
]


def ece(predicted, observed, bins=None):
    bins = np.maximum(np.ceil(predicted.astype(float) * 15) - 1, 0).astype(int) if bins is None else bins
    return np.abs(np.bincount(bins, predicted.astype(float) - observed)).sum() / len(predicted)


def test_classification_metrics():
    logits, labels = problem((5000, 6))
    calibrator = cb.MatrixScaling().fit(*problem((2000, 6), seed=1))
    found = cb.evaluate(logits, labels, calibrator)
    for values, probs in ((found.before, softmax(logits, axis=1)), (found.after, calibrator.transform(logits))):
        assert values == pytest.approx(
            {
                "nll": metrics.log_loss(labels, probs),
                "brier": metrics.brier_score_loss(labels, probs),
                "ece": ece(probs.max(1), probs.argmax(1) == labels),
                "ace": cb.average_calibration_error(probs, labels),
                "classwise_ece": np.mean([ece(probs[:, one], labels == one) for one in range(6)]),
                "accuracy": metrics.accuracy_score(labels, probs.argmax(1)),
            },
            rel=2e-5,
        )
    assert found.changed == (probs.argmax(1) != logits.argmax(1)).sum()
    assert found.verdict == "better"
    assert "5,000 rows" in str(found)
    assert json.loads(found.to_json())["after"] == found.after
    assert list(found.to_frame()["metric"]) == list(found.before)
    assert cb.evaluate(zip(np.array_split(logits, 7), np.array_split(labels, 7), strict=True)).before == pytest.approx(
        found.before
    )


@pytest.mark.parametrize("blocks", [False, True])
def test_segmentation_metrics(blocks, monkeypatch):
    if blocks:
        monkeypatch.setattr("calibrant.evaluation.classes.measuring.HALO_TILE_NUMBERS", 6000)
    found, rows = cb.evaluate(CASES), []
    for case in CASES:
        labels, cross = case.targets, ndimage.generate_binary_structure(3, 1)
        edge = ndimage.grey_dilation(labels, footprint=cross) != ndimage.grey_erosion(labels, footprint=cross)
        bands = np.digitize(ndimage.distance_transform_edt(~edge, case.spacing), np.array([0, 1, 2, 4, 8]) + 1e-6)
        rows.append((softmax(case.predictions, axis=0).reshape(3, -1), labels.ravel(), bands.ravel()))
    probs, labels, bands = (np.concat(arrays, axis=-1) for arrays in zip(*rows, strict=True))
    confidence, top = probs.max(0), probs.argmax(0)
    inside, dice = (top > 0) | (labels > 0), metrics.f1_score(labels, top, average=None)
    case_eces = [ece(p.max(0), p.argmax(0) == y) for p, y, _ in rows]
    expected = {
        "foreground_ece": ece(confidence[inside], (top == labels)[inside]),
        "case_mean_ece": np.mean(case_eces),
        "dice": dice[1:].mean(),
        "volume_error": sum(np.abs(p.sum(1, dtype=float) - np.bincount(y, minlength=3))[1:].sum() for p, y, _ in rows)
        / (labels > 0).sum(),
    }
    assert {name: found.before[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    by_distance, per_class, per_case = (found.to_frame(name) for name in ("by_distance", "per_class", "per_case"))
    assert list(by_distance["voxels"]) == list(np.bincount(bands))
    np.testing.assert_allclose(
        by_distance["ece_before"],
        [ece(confidence[bands == b], (top == labels)[bands == b]) for b in range(6)],
        atol=1e-6,
    )
    np.testing.assert_allclose(per_class["dice_before"], dice)
    np.testing.assert_allclose(
        per_class["volume_error_before"], probs.sum(1, dtype=float) / np.bincount(labels) - 1, atol=1e-5
    )
    np.testing.assert_allclose(per_case["ece_before"], case_eces, atol=1e-6)
    assert list(per_case["case"]) == ["c0", "c1", "c2", "c3"]


def test_a_batch_of_cases_equals_the_cases_one_by_one():
    logits, labels = problem((5, 3, 9, 8))
    labels[2] = -100
    together, apart = cb.evaluate(logits, labels), cb.evaluate(list(logits), list(labels))
    assert together.units == 4
    assert together.snapshot.name == apart.snapshot.name
    pd.testing.assert_frame_equal(together.to_frame("per_case"), apart.to_frame("per_case"))


def test_weights_masks_and_ignored_voxels():
    logits, labels = CASES[0].predictions, CASES[0].targets.copy()
    labels[:2], mask = 255, logits[1] < 5
    found = cb.evaluate(cb.Case(np.where(mask, logits, np.nan), labels, mask, weight=3.0), ignore_index=255)
    counts = mask & (labels != 255)
    rows = cb.evaluate(logits[:, counts].T, labels[counts])
    assert {name: found.before[name] for name in rows.before} == pytest.approx(rows.before, rel=1e-5)
    assert found.count == 3 * rows.count


def test_per_label_metrics():
    probs, targets = labelled(3000, 3)
    scores, truth = pd.DataFrame(probs, columns=[*"abc"]), pd.DataFrame(targets, columns=[*"abc"], dtype=float)
    truth.iloc[::4, 1] = np.nan
    calibrator = cb.PerLabelCalibration().fit(
        *(pd.DataFrame(array, columns=[*"abc"]) for array in labelled(1000, 3, seed=1))
    )
    found = cb.evaluate(scores[[*"cba"]], truth, calibrator)
    for row in found.rows("per_label"):
        known = truth[row["label"]].notna()
        y, p, chosen = (
            frame[row["label"]][known].to_numpy()
            for frame in (truth, calibrator.transform(scores), calibrator.predict(scores))
        )
        expected = {
            "auc": metrics.roc_auc_score(y, p),
            "auc_low": cb.auc_interval(y, p).low,
            "prevalence": y.mean(),
            "mean_after": p.mean(),
            "nll_after": metrics.log_loss(y, p),
            "brier_after": metrics.brier_score_loss(y, p),
            "ece_after": ece(p, y, p.argsort().argsort() * 15 // len(p)),
            "precision_after": metrics.precision_score(y, chosen),
            "recall_after": metrics.recall_score(y, chosen),
            "f1_after": metrics.f1_score(y, chosen),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert found.after["nll"] == pytest.approx(found.to_frame("per_label")["nll_after"].mean())
    assert found.verdict == "better"


def test_raw_scores_have_only_their_order_before():
    probs, targets = labelled()
    found = cb.evaluate(probs * 90, targets, cb.PerLabelCalibration(input_type="scores"), cross_fit=True)
    assert list(found.before) == ["auc", "average_precision"]
    assert found.verdict is None
    assert "With calibration" in str(found)
    assert list(cb.evaluate(probs * 90, targets, input_type="scores").before) == ["auc", "average_precision"]


@pytest.mark.parametrize("design", ["rows", "cases", "groups"])
def test_intervals_cover_the_truth_when_voxels_are_correlated(design):
    calibrator = cb.TemperatureScaling().fit(*problem((3000, 2), temperature=1.5))

    def sample(units, rng):
        """Each unit has a temperature of its own, and all its voxels share their noise."""
        logits = 3 * rng.standard_normal((units, 2, 1 if design == "rows" else 30))
        noise = rng.gumbel(size=(units, 2, 3)).repeat(10, axis=2)[..., : logits.shape[2]]
        return logits, (logits / rng.uniform(1, 2.5, (units, 1, 1)) + noise).argmax(axis=1)

    rng = np.random.default_rng(0)
    logits, labels = sample(10**6 if design == "rows" else 10**5, rng)
    truth = cb.negative_log_likelihood(calibrator.transform(logits), labels) - cb.negative_log_likelihood(
        softmax(logits, axis=1), labels
    )
    covered = []
    for _ in range(150):
        logits, labels = sample(300 if design == "rows" else 20, rng)
        if design != "cases":
            logits, labels = logits.swapaxes(1, 2).reshape(-1, 2), labels.ravel()
        change = cb.evaluate(
            logits, labels, calibrator, groups=np.arange(600) // 30 if design == "groups" else None
        ).change["nll"]
        covered.append(change.low < truth < change.high)
    assert 0.9 < np.mean(covered) < 0.99


def test_verdicts():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((3000, 3))
    labels = draw(logits, rng)
    for calibrator in (cb.TemperatureScaling(), cb.AutoCalibrator()):
        assert (
            cb.evaluate(logits[:500], labels[:500], calibrator.fit(logits[500:], labels[500:])).verdict
            == "within noise"
        )
    assert (
        "worse" in cb.evaluate(logits, labels, cb.TemperatureScaling().fit(*problem((999, 3), temperature=4))).sentence
    )
    single = cb.evaluate(CASES[0], calibrator=cb.TemperatureScaling().fit(CASES[1:]))
    assert single.verdict is None
    assert "1 case cannot show" in single.sentence
    assert not single.self_graded


def test_a_calibrator_knows_its_own_data_but_holds_none_of_it(tmp_path):
    named = [replace(case, name=f"patient-{number}", group=f"ward-{number}") for number, case in enumerate(CASES[:3])]
    cb.TemperatureScaling().fit(named).save(tmp_path / "cal.json")
    saved = (tmp_path / "cal.json").read_text()
    assert not re.search("patient|ward", saved)
    assert len(saved) < 1000
    logits, labels = problem()
    jobs = [
        (cb.load_calibrator(tmp_path / "cal.json"), (CASES[2:],)),
        (cb.TemperatureScaling().fit(logits, labels), (logits[::-1], labels[::-1])),
    ]
    for calibrator, data in jobs:
        with pytest.warns(cb.CalibrationWarning, match="fitted on this same data"):
            assert cb.evaluate(*data, calibrator=calibrator).self_graded


def test_small_cases_that_are_stacked_keep_their_names_groups_and_figures(monkeypatch):
    logits, labels = volumes((20, 20), 12)
    cases = [cb.Case(logits[at], labels[at], name=f"scan {at}", group=at // 2) for at in range(12)]
    calibrator = cb.SpatialScaling().fit(*volumes((20, 20), 12, seed=50))
    stacked = cb.evaluate(cases, calibrator=calibrator)
    monkeypatch.setattr("calibrant.engine.stacking._SMALL_VOXELS", 0)
    apart = cb.evaluate(cases, calibrator=calibrator)
    assert stacked.units == apart.units == 6
    for one, other in zip(stacked.rows("per_case"), apart.rows("per_case"), strict=True):
        assert one["case"] == other["case"]
        assert one["nll_after"] == pytest.approx(other["nll_after"], rel=1e-5)
