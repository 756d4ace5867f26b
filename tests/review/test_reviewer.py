"""`Reviewer`: its promises, counted from the labels, and its inputs."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from distributed import Client
from helpers import hippocampus, needs_shared, problem, volumes
from scipy.special import expit, softmax
from sklearn.base import clone

import calibrant as cb
from calibrant.demo import synthetic


def organs(seeds, shape=(32, 32), **fields):
    return [cb.Case(*synthetic.segmentation(3, shape, seed), name=f"c{seed}", **fields) for seed in seeds]


def lesions(seeds):
    return [cb.Case(*synthetic.lesions(seed, 32), name=f"c{seed}") for seed in seeds]


def outcomes(reviewer, cases, level=0.9, sensitivity=0.9):
    """For each promise, whether it held in each case and structure where it applies. Flagged cases have none."""
    review, held = reviewer.review(cases, level), {"volume interval": [], "Dice bound": [], "sensitive mask": []}
    rows = {(row["case"], row["class"]): row for row in review.rows("per_structure")}
    all_masks = reviewer.sensitive_masks(cases, sensitivity, level)
    of_cases, held["Dice bound of the case"] = {row["case"]: row["dice_low"] for row in review.rows()}, []
    for case, probs, masks in zip(cases, reviewer.transform(cases), all_masks, strict=True):
        if rows[case.name, 1]["unusual"]:
            continue
        dice = []
        for label in range(1, len(probs)):
            row, true, drawn = rows[case.name, label], case.targets == label, probs.argmax(0) == label
            held["volume interval"].append(row["volume_low"] <= true.sum() <= row["volume_high"])
            if drawn.any() or true.any():
                dice.append(2 * (true & drawn).sum() / (true.sum() + drawn.sum()))
            if drawn.any():
                held["Dice bound"].append(dice[-1] >= row["dice_low"])
            if true.any():
                held["sensitive mask"].append(masks[label][true].mean() >= sensitivity)
        if probs.argmax(0).any():
            held["Dice bound of the case"].append(np.mean(dice) >= of_cases[case.name])
    return held


def numbers(review, table="per_structure"):
    rows = sorted(review.rows(table), key=lambda row: (row["case"], str(row.get("class"))))
    return np.array([[value for value in row.values() if isinstance(value, float)] for row in rows])


@pytest.fixture(scope="module")
def reviewer():
    return cb.Reviewer().fit(organs(range(30)))


@pytest.mark.parametrize(("make", "level"), [(organs, 0.9), (lesions, 0.9), (lesions, 0.7)])
def test_the_promises_hold_at_their_level(make, level):
    cases, rng, shares = make(range(400)), np.random.default_rng(0), []
    for _ in range(16):
        some = [cases[index] for index in rng.permutation(400)[:110]]
        held = outcomes(cb.Reviewer(cb.TemperatureScaling()).fit(some[:50]), some[50:], level, 0.8)
        shares.append(list(map(np.mean, held.values())))
    assert np.mean(shares, axis=0).min() > level - 0.03
    # Absent lesions and a Dice of zero are ties, at which a bound holds more often than it must.
    assert np.mean(shares, axis=0).max() < level + (0.05 if make is organs else (1 - level) * 2 / 3)


def test_evaluate_counts_what_the_labels_show(reviewer):
    cases = organs(range(100, 160))
    flagged = {row["case"] for row in reviewer.review(cases).rows() if row["unusual"]}
    cases = [case for case in cases if case.name not in flagged]
    found = cb.evaluate(iter(cases), calibrator=reviewer, level=0.8, sensitivity=0.95)
    rows = {row["promise"]: row for row in found.rows("promises") if row["class"] == "all"}
    for promise, held in outcomes(reviewer, cases, 0.8, 0.95).items():
        assert (rows[promise]["checked"], rows[promise]["held"]) == (len(held), np.mean(held))
    assert f"volume interval {rows['volume interval']['held']:.1%}" in str(found)
    assert reviewer.result_ == reviewer.calibrator_.result_
    assert found.after == cb.evaluate(cases, calibrator=reviewer.calibrator_).after
    assert "no violation is significant" in found.promises
    shifted = [dataclasses.replace(case, predictions=case.predictions[[0, 2, 1]]) for case in cases]
    assert "do not hold here: volume interval, Dice bound" in cb.evaluate(shifted, calibrator=reviewer).promises
    with pytest.warns(cb.CalibrationWarning, match="only the calibrator"):
        assert "promises" not in cb.evaluate(cases, calibrator=reviewer, cross_fit=True).tables


def test_its_calibrator_is_that_of_a_plain_fit(reviewer):
    case = organs([99])[0]
    np.testing.assert_array_equal(reviewer.transform(case), cb.AutoCalibrator().fit(organs(range(30))).transform(case))


def test_the_queue_starts_with_the_worst_and_reads_no_label(reviewer):
    cases = organs(range(100, 120))
    cases[5] = dataclasses.replace(cases[5], predictions=cases[5].predictions / 8)
    review = reviewer.review(cases)
    first, dice = review.rows()[0], [row["dice"] for row in review.rows()]
    assert (first["case"], first["unusual"]) == ("c105", True)
    assert f"c105 ({first['reason']})" in str(review)
    assert dice == sorted(dice)
    assert sum(row["unusual"] for row in review.rows()) <= 3
    assert reviewer.review([cb.Case(case.predictions, name=case.name) for case in cases]).to_json() == review.to_json()
    assert list(review.to_frame("per_structure")["class"].unique()) in ([1, 2], [2, 1])


def test_a_missed_organ_comes_first_and_a_case_without_lesions_last():
    cases = organs(range(22), (20, 24, 24))
    cases[-1].predictions[2] = -30
    review = cb.Reviewer(cb.TemperatureScaling()).fit(cases[:12]).review(cases[12:])
    assert review.rows()[0]["case"] == review.rows("per_structure")[0]["case"] == "c21"
    cases = lesions(range(100, 140))
    rows = cb.Reviewer().fit(lesions(range(80))).review(cases).rows("per_structure")
    empty = [row for row in rows if row["volume_drawn"] == 0 and not row["unusual"]]
    assert min(row["dice"] for row in empty) > 0.6
    assert {row["volume_low"] for row in empty} == {0}


@pytest.mark.parametrize(
    ("shape", "spacing", "unit", "voxel"),
    [
        ((8, 20, 20), (3, 0.5, 0.5), "mL", 0.00075),
        ((32, 32), (0.5, 0.4), "mm2", 0.2),
        ((1, 32, 32), (9, 2, 2), "mm2", 4),
    ],
)
def test_sizes_are_in_the_unit_that_the_spacing_allows(shape, spacing, unit, voxel):
    fitted = cb.Reviewer(cb.TemperatureScaling()).fit(organs(range(12), shape, spacing=spacing))
    known, unknown = (fitted.review(organs([50], shape, spacing=one)) for one in (spacing, None))
    assert {row["unit"] for row in known.rows("per_structure")} == {unit}
    assert "in voxels" in unknown.sentence
    np.testing.assert_allclose(numbers(known)[:, :4], numbers(unknown)[:, :4] * voxel)


def test_a_finer_scan_of_the_same_patient_has_the_same_volume():
    fitted = cb.Reviewer(cb.TemperatureScaling()).fit(organs(range(12), spacing=(1, 1)))
    coarse = organs([50], spacing=(1, 1))[0]
    fine = cb.Case(coarse.predictions.repeat(2, axis=1), spacing=(0.5, 1))
    np.testing.assert_allclose(numbers(fitted.review(fine)), numbers(fitted.review(coarse)), rtol=1e-4)


def test_with_too_few_cases_or_groups_it_says_how_many_are_needed():
    fitted = cb.Reviewer(cb.TemperatureScaling()).fit(organs(range(24)), groups=np.arange(24) // 4)
    review = fitted.review(organs([50]))
    assert "needs 9 fitting cases or groups, but there were 6" in review.remarks[0]
    assert {row[key] for row in review.rows("per_structure") for key in ("volume_low", "volume_high", "dice_low")} == {
        None
    }
    assert fitted.review(organs([50]), level=0.85).rows()[0]["dice_low"] > 0
    with pytest.raises(ValueError, match="needs 9"):
        fitted.sensitive_masks(organs([50])[0])
    with pytest.raises(ValueError, match="at least 3 labelled cases"):
        cb.Reviewer().fit(organs(range(2)))


def test_a_rare_structure_gets_the_whole_image_as_its_mask():
    cases = organs(range(14))
    for case in cases[4:]:
        case.targets[case.targets == 2] = 0
    fitted = cb.Reviewer(cb.TemperatureScaling()).fit(cases)
    with pytest.warns(cb.CalibrationWarning, match="fewer for 2"):
        masks = fitted.sensitive_masks(cases[0])
    assert (masks.dtype, masks[1].all(), masks[2].all()) == (bool, False, True)
    assert "no sensitive mask for class 2" in fitted.review(cases[0]).remarks[0]


def test_a_structure_that_the_fit_hardly_saw_gets_no_interval_where_it_is_drawn():
    cases = lesions(range(200))
    is_empty = [not (case.targets.any() or case.predictions.argmax(0).any()) for case in cases]
    empty, others = ([case for case, own in zip(cases, is_empty, strict=True) if own is kind] for kind in (True, False))
    review = cb.Reviewer(cb.TemperatureScaling()).fit(empty[:30] + others[:4]).review(cases[150:])
    for row in review.rows("per_structure"):
        assert (row["volume_low"] is None) == (row["volume_drawn"] > 0 or row["unusual"])
    assert "no volume interval for class 1" in review.remarks[0]


def test_a_confident_blob_of_a_structure_that_no_label_had_is_not_trusted():
    cases = organs(range(21))
    for case in cases:
        case.targets[case.targets == 2], case.predictions[2] = 0, case.predictions[2] - 12
    cases[20].predictions[2, :12, :12] = 60
    with pytest.warns(cb.CalibrationWarning, match="No target has class 2"):
        fitted = cb.Reviewer(cb.TemperatureScaling()).fit(cases[:16])
    blob = next(row for row in fitted.review(cases[20]).rows("per_structure") if row["class"] == 2)
    assert (blob["dice_low"], blob["volume_low"]) == (None, None)
    assert blob["dice"] < 0.1


def test_cases_of_another_size_or_dimension_are_unusual():
    fitted = cb.Reviewer(cb.TemperatureScaling()).fit(organs(range(40)))
    case = organs([50])[0].predictions
    others = [cb.Case(case), cb.Case(np.tile(case, (1, 4, 4))), cb.Case(case.reshape(3, 4, 8, 32))]
    reasons = [fitted.review(one).rows()[0]["reason"] for one in others]
    assert reasons == ["", "the image is far larger than usual", "it has more axes than usual"]


def test_probabilities_among_logits_are_named(reviewer):
    cases = organs(range(100, 110))
    cases[5] = dataclasses.replace(cases[5], predictions=softmax(cases[5].predictions, axis=0))
    for call in (reviewer.review, reviewer.transform):
        with pytest.raises(ValueError, match=r"c105: .*they are probabilities"):
            call(cases)


def test_intervals_allow_for_unlabelled_voxels_being_part_of_the_structure():
    cases = organs(range(60))
    for case in cases:
        case.targets[:12] = 255
    with pytest.warns(cb.CalibrationWarning, match="38% of the voxels have no label"):
        fitted = cb.Reviewer(cb.TemperatureScaling(ignore_index=255)).fit(cases)
    assert np.mean(outcomes(fitted, organs(range(100, 160)))["volume interval"]) > 0.85


def test_batches_streams_and_dask_agree(reviewer):
    logits, labels = volumes((32, 32), 30)
    new = [cb.Case(case.predictions) for case in organs(range(100, 106))]
    expected, batches = numbers(reviewer.review(new)), [(logits[:7], labels[:7]), (logits[7:], labels[7:])]
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        others = [
            cb.Reviewer().fit(logits, labels).review(np.stack([case.predictions for case in new])),
            cb.Reviewer().fit(iter(batches), memory=0).review(iter(new)),
            cb.Reviewer().fit(organs(range(30)), client=client).review(new, client=client),
        ]
    for other in others:
        np.testing.assert_allclose(numbers(other), expected, rtol=2e-3)


@pytest.mark.parametrize("kind", ["probabilities", "one channel", "overlapping labels"])
def test_the_default_suits_the_kind_of_predictions(kind):
    logits, labels = volumes((32, 32), 130)
    predictions, truth = softmax(logits, axis=1), labels[:, None] == np.arange(3)[:, None, None]
    if kind != "probabilities":
        truth = np.stack([labels > 0, labels == 2], axis=1)[:, : 1 if kind == "one channel" else 2]
        predictions = expit(np.stack([logits[:, 1:].max(1) - logits[:, 0], logits[:, 2] - logits[:, :2].max(1)], 1))
        predictions = predictions[:, : truth.shape[1]]
    targets = labels if kind == "probabilities" else truth
    fitted = cb.Reviewer().fit(predictions[:50], targets[:50])
    rows = fitted.review(predictions[50:], background=None).rows("per_structure")
    assert len(rows) == 80 * truth.shape[1]
    rows = [row for row in rows if not row["unusual"]]
    sizes = [truth[50 + int(row["case"].removeprefix("case_")), row["class"]].sum() for row in rows]
    assert (
        np.mean([row["volume_low"] <= size <= row["volume_high"] for row, size in zip(rows, sizes, strict=True)]) > 0.8
    )
    found = cb.evaluate(predictions[50:], targets[50:], fitted).rows("promises")
    assert min(row["held"] for row in found) > 0.75


def test_it_is_saved_whole_without_names_and_can_be_copied(reviewer, tmp_path):
    reviewer.save(tmp_path / "cal.json")
    loaded, cases = cb.load_calibrator(tmp_path / "cal.json"), organs(range(100, 104))
    for other in (loaded, pickle.loads(pickle.dumps(reviewer)), clone(loaded).fit(organs(range(30)))):
        assert other.review(cases, 0.8, background=1).to_json() == reviewer.review(cases, 0.8, background=1).to_json()
        np.testing.assert_array_equal(other.sensitive_masks(cases), reviewer.sensitive_masks(cases))
    document = json.loads((tmp_path / "cal.json").read_text())
    assert '"c1"' not in json.dumps(document)
    document["fitted"]["structures"][1]["volume"]["errors"]["scores"].reverse()
    (tmp_path / "cal.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"damaged.*rising order"):
        cb.load_calibrator(tmp_path / "cal.json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fitted: cb.Reviewer().fit(*problem()), "no spatial axes"),
        (lambda fitted: cb.Reviewer("ts").fit(organs(range(4))), "calibrator must be"),
        (lambda fitted: cb.Reviewer().review(organs([0])), "not fitted"),
        (lambda fitted: fitted.review(problem((9, 3))[0]), "no spatial axes"),
        (lambda fitted: fitted.review(lesions([0])), "c0: predictions has 2 classes"),
        (lambda fitted: fitted.review(organs([0]), level=90), "level must be"),
        (lambda fitted: fitted.review(organs([0]), background=3), "background must be"),
        (lambda fitted: fitted.sensitive_masks(organs([0]), sensitivity=95), "sensitivity must be"),
        (lambda fitted: fitted.review(cb.Case(np.full((3, 8, 8), np.nan), name="x")), "x: .*NaN"),
    ],
)
def test_bad_input_is_named(reviewer, call, message):
    with pytest.raises(ValueError, match=message):
        call(reviewer)


@needs_shared
def test_on_real_scans_the_expected_dice_is_near_the_true_one():
    cases = list(hippocampus("test"))
    review = cb.Reviewer().fit(hippocampus("calibration")).review(cases)
    expected, errors = {row["case"]: row["dice"] for row in review.rows()}, []
    for case in cases:
        pairs = [(case.predictions.argmax(0) == label, case.targets == label) for label in (1, 2)]
        errors.append(expected[case.name] - np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
    assert np.mean(np.abs(errors)) < 0.035
    assert {row["unit"] for row in review.rows("per_structure")} == {"mL"}
