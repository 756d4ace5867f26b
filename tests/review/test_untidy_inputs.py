"""Reviews of out-of-distribution cases, of masked classes, and from edited files."""

import copy
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from case_sets import AFFINE, APPLY, FIT, write, write_set

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.io.formats.opening import open_array

CASES = [synthetic.segmentation(3, (14, 12, 10), seed) for seed in range(12)]
REVIEW = ("review", "cal.json", "pred", "-o", "review")
DELETED = object()


def test_out_of_distribution_case_has_no_bounds(cli):
    write_set(CASES)
    cli(*FIT, "--review", "--method", "ts")
    write("pred/c4.npy", CASES[4][0] / 10)
    result = cli(*REVIEW, "--json").json
    for table, keys in [("per_case", ["dice_low"]), ("per_structure", ["dice_low", "volume_low", "volume_high"])]:
        for row in result[table]:
            assert [row[key] is None for key in keys] == [row["unusual"]] * len(keys)
            assert row["unusual"] or row["case"] != "c4"
            assert 0 <= row["dice"] <= 1
    assert re.search(r"c4 +0\.\d+ +- ", cli(*REVIEW).out)
    with open("review/structures.csv", encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["case"] == "c4"]
    assert {row[key] for row in rows for key in ("dice_low", "volume_low", "volume_high")} == {""}
    card = re.search(r"\. c4</h3>.*?</section>", Path("review/review.html").read_text(), re.DOTALL)[0]
    assert "Out of distribution" in card
    assert not re.search(r"at least \d|\d to \d", card)


def test_single_slice_as_first_case_does_not_set_the_reference_spacing():
    cases = [cb.Case(*case, spacing=(1, 1, 2)) for case in CASES]
    single_slice = cb.Case(CASES[0][0][..., 5:6], CASES[0][1][..., 5:6], spacing=(1, 1, 2))
    reviewer = cb.Reviewer(cb.TemperatureScaling()).fit([single_slice, *cases])
    finer = cb.Case(CASES[1][0].repeat(2, axis=3), spacing=(1, 1, 1))
    volumes = [[row["volume"] for row in reviewer.review(case).rows("per_structure")] for case in (cases[1], finer)]
    np.testing.assert_allclose(*volumes, rtol=1e-4)


def mask_least_likely_class(logits, labels):
    is_masked = (logits == logits.min(axis=0)) & (np.arange(3).reshape(3, 1, 1, 1) != labels)
    return np.where(is_masked, np.float32(-np.inf), logits)


@pytest.mark.parametrize("suffix", [".npy", ".nii.gz", ".nrrd"])
def test_masked_classes_pass_through_files(cli, suffix):
    masked = [mask_least_likely_class(*case) for case in CASES]
    class_axis = 0 if suffix == ".npy" else -1
    stored = [(np.moveaxis(logits, 0, class_axis), case[1]) for logits, case in zip(masked, CASES, strict=True)]
    write_set(stored, "pred/c{}" + suffix)
    write_set(stored, "member/c{}" + suffix)
    assert cb.read_cases("pred", "labels").input_type == "logits"
    cli(*FIT, "--review")
    cli(*APPLY, "--member", "member")
    probs = np.moveaxis(open_array(Path(f"out/c0{suffix}")).load(), class_axis, 0)
    np.testing.assert_allclose(probs.sum(axis=0), 1, atol=1e-5)
    assert probs[np.isinf(masked[0])].max() == 0
    for row in cli(*REVIEW, "--json").json["per_structure"]:
        assert np.isfinite([row["dice"], row["volume"]]).all()


def test_masked_classes_survive_resampling_by_affine(cli):
    logits, labels = CASES[0]
    write(
        "pred/c0.nii.gz",
        np.moveaxis(mask_least_likely_class(logits, labels)[:, ::2], 0, -1),
        affine=AFFINE * [2, 1, 1, 1],
    )
    write("labels/c0.nii.gz", labels)
    predictions = cb.read_cases("pred", "labels", upsample=True)[0].predictions
    assert not np.isnan(predictions).any()
    np.testing.assert_array_equal(predictions[:, ::2].argmax(axis=0), logits[:, ::2].argmax(axis=0))


def iterate_paths(node, path=()):
    """Yield the path of every field of a JSON document. The first entry of a list stands for all."""
    children = node.items() if isinstance(node, dict) else enumerate(node[:1]) if isinstance(node, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from iterate_paths(child, (*path, key))


def edit_field(document, path, value):
    edited = copy.deepcopy(document)
    parent = edited
    for key in path[:-1]:
        parent = parent[key]
    if value is DELETED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return edited


def test_edited_file_is_refused_at_load_or_stays_usable(tmp_path):
    file_path = tmp_path / "cal.json"
    cases = [cb.Case(*synthetic.segmentation(2, (16, 16), seed), spacing=(1, 2)) for seed in range(12)]
    cb.Reviewer(cb.TemperatureScaling()).fit(cases).save(file_path)
    document = json.loads(file_path.read_text())
    refused_count = 0
    for path in iterate_paths(document):
        for value in (DELETED, None, "text", [{}], -1):
            file_path.write_text(json.dumps(edit_field(document, path, value)))
            try:
                reviewer = cb.load_calibrator(file_path)
            except ValueError:
                refused_count += 1
                continue
            assert 0 <= reviewer.review(cases[0]).rows()[0]["dice"] <= 1, (path, value)
            assert getattr(reviewer, "summary", reviewer.__repr__)(), (path, value)
    assert refused_count > 200


def test_edited_read_options_are_refused_at_load(cli):
    write_set(CASES)
    cli(*FIT, "--review", "--method", "ts")
    document = json.loads(Path("cal.json").read_text())
    for key in document["files"]:
        Path("cal.json").write_text(json.dumps(edit_field(document, ("files", key), [{}])))
        with pytest.raises(ValueError, match=f"damaged: .*{key}"):
            cb.load_calibrator("cal.json")
