"""`calibrant review`, and what `apply` and `evaluate` make of a file that has a reviewer."""

import csv
import json
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from case_sets import AFFINE, FIT, write, write_nnunet, write_set
from distributed import Client
from helpers import files_under
from PIL import Image
from scipy.special import expit

import calibrant as cb
from calibrant.demo import synthetic

CASES = [synthetic.segmentation(3, (20, 24, 14), seed) for seed in range(10)]
PICTURES = [synthetic.segmentation(2, (40, 56), seed) for seed in range(10)]
REVIEW = ("review", "cal.json", "pred", "-o", "out")
QUICK_FIT = (*FIT, "--review", "--method", "ts")


def load(path):
    if ".nii" in path:
        return np.asarray(nibabel.load(path).dataobj)
    if path.endswith(".mha"):
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).T
    return {"npy": np.load, "tif": tifffile.imread}.get(path[-3:], lambda path: np.asarray(Image.open(path)))(path)


def sheet(name):
    with open(f"out/{name}.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("suffix", [None, ".nii.gz", ".mha", ".tif", ".npy"])
def test_the_maps_and_tables_are_those_of_python_in_the_images_geometry(cli, suffix):
    write_set(CASES)
    for index, (_, labels) in enumerate(CASES):
        write(f"images/c{index}_0000{suffix or '.npy'}", synthetic.scan(labels, index))
    cli(*FIT, "--review", "--names", "air,left/right,=tumour")
    options = ("--images", "images", *(("--no-reverse-axes",) if suffix == ".mha" else ())) if suffix else ()
    found = cli(*REVIEW, *options, "--sensitivity", "0.95", "--level", "0.8", "--json").json
    has_spacing, suffix = suffix in (".nii.gz", ".mha"), suffix or ".npy"
    reviewer = cb.load_calibrator("cal.json")
    case = cb.Case(CASES[3][0], spacing=(0.8, 0.9, 2.5) if has_spacing else None)
    probs, masks = reviewer.transform(case), reviewer.sensitive_masks(case, 0.95, 0.8)
    expected = {"segmentation": probs.argmax(0), "uncertainty": 1 - probs.max(0)}
    expected |= {"sensitive_1_left_right": masks[1], "sensitive_2__tumour": masks[2]}
    assert files_under("out/maps/c3") == sorted(stem + suffix for stem in expected)
    for stem, values in expected.items():
        np.testing.assert_allclose(load(f"out/maps/c3/{stem}{suffix}"), values, atol=1e-5)
    if suffix == ".nii.gz":
        np.testing.assert_allclose(nibabel.load("out/maps/c3/uncertainty.nii.gz").affine, AFFINE, rtol=1e-6)
    rows = [row for row in sheet("structures") if row["case"] == "c3"]
    for row, wanted in zip(rows, reviewer.review(case, 0.8).rows("per_structure"), strict=True):
        assert (row["class"].lstrip("'"), row["unit"]) == (wanted["class"], "mL" if has_spacing else "voxels")
        assert float(row["volume_high"]) == pytest.approx(wanted["volume_high"], rel=1e-4)
    assert [row["case"] for row in sheet("cases")] == [row["case"] for row in found["per_case"]]
    assert Path("out/review.html").read_text().count("data:image/png") == 20


def test_names_stay_text_in_the_tables_and_on_the_page(cli):
    write_set(CASES)
    cli(*QUICK_FIT, "--names", "a,<script>b,+c")
    names = ["=cmd()", "-1", "@x", "<img src=x>", "Zoë;=1"]
    for name in names:
        write(f"new/{name}.npy", CASES[0][0])
    cli("review", "cal.json", "new", "-o", "out")
    assert {row["case"] for row in sheet("cases")} == {"'=cmd()", "'-1", "'@x", *names[3:]}
    assert {row["class"] for row in sheet("structures")} == {"<script>b", "'+c"}
    page = Path("out/review.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert not re.search("<script|<img src=x|https?:", page)


def test_one_channel_maps_over_photographs(cli):
    for index, (logits, labels) in enumerate(PICTURES):
        write(f"pred/c{index}.png", np.rint(255 * expit(logits[1] - logits[0])))
        write(f"labels/c{index}.png", 255 * labels)
        Path("images").mkdir(exist_ok=True)
        Image.fromarray(np.stack([200 * labels, 0 * labels, 90 + labels], axis=-1)).save(f"images/c{index}.jpg")
    cli(*FIT, "--review")
    cli(*REVIEW, "--images", "images")
    np.testing.assert_array_equal(load("out/maps/c2/segmentation.png"), 255 * (load("pred/c2.png") > 127))
    assert [load(f"out/maps/c2/{name}").shape for name in files_under("out/maps/c2")] == [(40, 56)] * 3
    assert len(sheet("structures")) == 10


@pytest.mark.filterwarnings("ignore::calibrant.CalibrationWarning")
def test_nnunets_regions(cli):
    regions = {"background": 0, "whole": [1, 2], "core": 2}
    write_nnunet(regions, lambda probs: np.stack([probs[1] + probs[2], probs[2]]).clip(0, 1))
    cli(*FIT, "--review")
    cli(*REVIEW, "--level", "0.75")
    whole, core = np.load("pred/fold_1/validation/c1.npz")["probabilities"].transpose(0, 3, 2, 1) > 0.5
    np.testing.assert_array_equal(load("out/maps/c1/segmentation.nii.gz"), np.where(core, 2, whole))
    assert {(row["class"], row["unit"]) for row in sheet("structures")} == {("whole", "mL"), ("core", "mL")}
    assert load("out/maps/c1/sensitive_0_whole.nii.gz")[whole].mean() > 0.8
    cli(*REVIEW, "--background", "1", fails="does not apply")


def test_a_batch_in_one_file(cli):
    for name, arrays in zip(("pred.npy", "labels.npy"), zip(*PICTURES, strict=True), strict=True):
        write(name, np.stack(arrays))
    cli("fit", "pred.npy", "labels.npy", "--review", "-o", "cal.json")
    cli("review", "cal.json", "pred.npy", "-o", "out")
    np.testing.assert_array_equal(load("out/maps/pred/segmentation.npy"), np.load("pred.npy").argmax(1))
    assert {row["case"] for row in sheet("cases")} == {f"pred[{row}]" for row in range(10)}


def test_a_header_in_microns(cli):
    for index, (logits, labels) in enumerate(CASES):
        write(f"pred/c{index}.npy", logits)
        image = nibabel.Nifti1Image(labels, np.diag([50, 50, 100, 1]))
        image.header.set_xyzt_units("micron")
        Path("labels").mkdir(exist_ok=True)
        image.to_filename(f"labels/c{index}.nii")
    cli(*QUICK_FIT)
    of_python = cb.load_calibrator("cal.json").review(cb.read_cases("pred", "labels")).to_dict()
    for found in (cli(*REVIEW, "--images", "labels", "--json").json, of_python):
        row = next(row for row in found["per_structure"] if (row["case"], row["class"]) == ("c0", 1))
        assert row["volume_drawn"] == pytest.approx((CASES[0][0].argmax(0) == 1).sum() * 0.05 * 0.05 * 0.1 / 1000)


def test_apply_names_unusual_cases_and_evaluate_checks_the_promises(cli):
    write_set(CASES)
    cli(*QUICK_FIT)
    cli(*FIT[:-1], "plain.json", "--method", "ts")
    write("pred/c4.npy", CASES[4][0] / 10)
    assert re.search(r"1 case is unlike.*c4 \(", cli("apply", "cal.json", "pred", "-o", "out").err)
    assert "unlike" not in cli("apply", "plain.json", "pred", "-o", "plain").err
    np.testing.assert_array_equal(np.load("out/c4.npy"), np.load("plain/c4.npy"))
    found = cli("evaluate", "pred", "labels", "--calibrator", "cal.json", "--level", "0.8", "--report", "report.html")
    assert "promises held, at a level of 0.8" in found.out
    assert "Unusual cases: 1 of 10" in Path("report.html").read_text()
    cli("evaluate", "pred", "labels", "--calibrator", "plain.json", "--level", "0.8", fails="without --review")
    cli("review", "plain.json", "pred", "-o", "out", fails="--review")


def test_a_second_run_replaces_only_its_own_files_and_leaves_no_stale_mask(cli):
    write_set(CASES)
    cli(*QUICK_FIT)
    cli(*REVIEW)
    assert "needs 19 fitting cases" in cli(*REVIEW, "--level", "0.95").out
    assert files_under("out/maps/c0") == ["segmentation.npy", "uncertainty.npy"]
    assert {row["volume_low"] for row in sheet("structures")} == {""}
    Path("out/cases.csv").write_text("my notes")
    cli(*REVIEW, fails="no record of writing")
    assert Path("out/cases.csv").read_text() == "my notes"


def test_a_bad_case_leaves_nothing_behind(cli):
    write_set(CASES)
    cli(*QUICK_FIT)
    write("pred/c9.npy", CASES[9][0] * np.nan)
    cli(*REVIEW, fails=["c9.npy", "NaN"])
    assert not Path("out").exists()
    cli("review", "cal.json", "pred/c0.npy", "-o", "out")
    cli(*REVIEW, "--sensitivity", "0.5", fails="NaN")
    assert not Path("out/review.html").exists()


def test_the_page_shows_the_most_doubtful_slice(cli):
    write_set(CASES)
    cli(*QUICK_FIT)
    logits = CASES[0][0].copy()
    logits[:, :, :, 9] /= 50
    write("new/c0.npy", logits)
    cli("review", "cal.json", "new", "--images", "labels", "-o", "out")
    assert "slice 9 of axis 2" in Path("out/review.html").read_text()


def test_dask_writes_the_same(cli):
    write_set(CASES)
    cli(*QUICK_FIT)
    found = cli(*REVIEW, "--json").json
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        review = cb.review_cases(cb.load_calibrator("cal.json"), "pred", "other", client=client)
    assert json.loads(review.to_json()) == found
    assert all(Path("out", name).read_bytes() == Path("other", name).read_bytes() for name in files_under("out"))
