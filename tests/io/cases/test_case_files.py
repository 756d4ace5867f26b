"""Segmentations as each framework writes them, through the command line."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from case_sets import AFFINE, APPLY, FIT, IMAGES, VOLUMES, expected_nll, fitted_nll, write, write_nnunet, write_set
from helpers import files_under, labelled, problem
from PIL import Image
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.io.formats import nifti, numpy_files
from calibrant.io.formats.opening import open_array


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("suffix", "labels"), [("npy", "npz"), ("npz", "nii"), ("npy", "npy")])
def test_plain_numpy(cli, suffix, labels, mapped, monkeypatch):
    for module in (nifti, numpy_files):
        monkeypatch.setattr(module, "MAP_BYTES", 0 if mapped else 10**9)
    write_set(predictions=f"pred/c{{}}.{suffix}", labels=f"labels/c{{}}.{labels}")
    np.savez("pred/c0.npz", other=[1], logits=np.asfortranarray(VOLUMES[0][0])) if suffix == "npz" else Path(
        "pred/notes.txt"
    ).touch()
    assert expected_nll() == fitted_nll(cli)
    cli(*APPLY)
    assert files_under("out") == [f"c{index}.{suffix}" for index in range(4)]
    for index in (0, 1):
        written = np.load(f"out/c{index}.{suffix}")
        np.testing.assert_allclose(
            written["probabilities"] if suffix == "npz" else written,
            cb.load_calibrator("cal.json").transform(cb.Case(VOLUMES[index][0])),
            atol=1e-6,
        )


def test_float16_output_keeps_every_class_and_spatial_works_in_place(cli, monkeypatch):
    cases = [
        (np.round(logits).astype(np.float16) + np.float16([0, 0.002, 0.004])[:, None, None, None], labels)
        for logits, labels in VOLUMES
    ]
    write_set(cases)
    cli(*FIT, "--method", "spatial")
    expected = cb.load_calibrator("cal.json").transform(cb.Case(cases[1][0]))
    monkeypatch.setattr("calibrant.softmax.spatial.neighbourhood._PIECE_NUMBERS", 3000)
    monkeypatch.setattr("calibrant.engine.pieces._SHORTEST_SIDE", 20)
    write("pred/long.npy", long := np.concat([cases[1][0]] * 4, axis=1))
    cli(*APPLY, "--dtype", "float16")
    assert np.load("out/c1.npy").dtype == np.float16
    np.testing.assert_array_equal(np.load("out/c1.npy").argmax(0), cases[1][0].argmax(0))
    np.testing.assert_allclose(np.load("out/c1.npy"), expected, atol=1e-3)
    np.testing.assert_allclose(
        np.load("out/long.npy"), cb.load_calibrator("cal.json").transform(cb.Case(long)), atol=1e-3
    )


@pytest.mark.parametrize("shape", [(500, 4), (6, 3, 20, 22)])
def test_one_file_may_be_a_batch_and_hold_its_labels(cli, shape):
    logits, labels = problem(shape)
    np.savez("all.npz", logits=logits, labels=labels)
    expected = cb.ArgmaxPreservingMatrixScaling().fit(logits, labels)
    assert expected.result_.nll_after == fitted_nll(cli, command=("fit", "all.npz", "all.npz", "-o", "cal.json"))
    cli("apply", "cal.json", "all.npz", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["probabilities"], expected.transform(logits), atol=1e-5)
    assert cli("evaluate", "all.npz", "all.npz", "--cross-fit", "--json").json["units"] == shape[0]


def test_a_square_batch_needs_the_option(cli):
    write_set([problem((3, 3, 20, 22))], "p.npy", "y.npy")
    cli("fit", "p.npy", "y.npy", "-o", "cal.json", fails="--batch or --no-batch")
    cli("fit", "p.npy", "y.npy", "-o", "cal.json", "--batch")
    cli("apply", "cal.json", "p.npy", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy").argmax(1), np.load("p.npy").argmax(1))


@pytest.mark.parametrize("column", [slice(None), 0])
def test_multi_label_arrays(cli, column):
    probs, targets = (array[:, column] for array in labelled())
    np.savez("all.npz", val=probs, y=targets)
    cli("fit", "all.npz", "all.npz", "-o", "cal.json", fails="--key NAME")
    cli("fit", "all.npz", "all.npz", "-o", "cal.json", "--key", "val", "--label-key", "y", "--method", "platt")
    cli("apply", "cal.json", "all.npz", "-o", "out.npz")
    np.testing.assert_allclose(
        np.load("out.npz")["probabilities"], cb.PerLabelCalibration().fit_transform(probs, targets), atol=1e-6
    )


def test_classes_on_the_last_axis_one_hot_labels_and_masks(cli):
    write_set([(np.moveaxis(logits, 0, -1), labels) for logits, labels in VOLUMES])
    cli(*FIT, fails="--class-axis -1")
    assert expected_nll() == fitted_nll(cli, "--class-axis", "-1")
    cli(*APPLY)
    np.testing.assert_array_equal(np.load("out/c0.npy").argmax(-1), VOLUMES[0][0].argmax(0))
    assert cli("evaluate", "pred", "labels", "--calibrator", "cal.json", "--json").json["changed"] == 0
    write_set(
        [(logits, np.uint8(labels == np.arange(3)[:, None, None, None])) for logits, labels in VOLUMES],
        labels="hot/c{}.npy",
    )
    masks = [np.uint8(logits[0] < 9) for logits, _ in VOLUMES]
    write_set(zip(masks, masks, strict=True), "mask/c{}.npy", "unused/c{}.npy")
    masked = [(*case, mask) for case, mask in zip(VOLUMES, masks, strict=True)]
    assert expected_nll(masked) == fitted_nll(cli, "--mask", "mask", command=("fit", "pred", "hot", "-o", "cal.json"))
    cli(*APPLY, "--mask", "mask")
    np.testing.assert_allclose(np.load("out/c2.npy").sum(0), masks[2], atol=1e-6)


@pytest.mark.parametrize("reoriented", [False, True])
def test_nnunet_results_folder(cli, reoriented):
    turned = {
        "reader": "NibabelIOWithReorient",
        "affine": AFFINE[:, [1, 0, 2, 3]],
        "on_disk": lambda a: a.T[::-1].swapaxes(0, 1),
    }
    write_nnunet({"background": 0, "body": 1, "head": 2}, **(turned if reoriented else {}))
    cases = [
        (softmax(logits, axis=0), np.where(np.arange(20) < 2, -100, labels.astype(int))) for logits, labels in VOLUMES
    ]
    assert expected_nll(cases, input_type="probs") == fitted_nll(cli)
    assert cb.read_cases("pred", "labels")[0].spacing == pytest.approx((2.5, 0.9, 0.8))
    assert [row["class"] for row in cli("evaluate", "pred", "labels", "--json").json["per_class"]] == [
        "background",
        "body",
        "head",
    ]
    stem = "fold_1/validation/c1"
    for method in ("cmsap", "dc"):
        cli(*FIT, "--method", method)
        cli(*APPLY)
        image, probs = nibabel.load(f"out/{stem}.nii.gz"), np.load(f"out/{stem}.npz")["probabilities"]
        np.testing.assert_array_equal(
            image.dataobj, (turned["on_disk"] if reoriented else np.transpose)(probs.argmax(0))
        )
        np.testing.assert_array_equal(image.affine, nibabel.load(f"pred/{stem}.nii.gz").affine)
        assert Path(f"out/{stem}.pkl").read_bytes() == b"not to be unpickled"
        assert Path("out/fold_1/validation/dataset.json").exists()


def test_nnunet_regions_keep_their_segmentation(cli):
    write_nnunet({"background": 0, "whole": [1, 2], "core": 2}, lambda probs: np.stack([1 - probs[0], probs[2]]))
    assert list(cli(*FIT, "--json").json["thresholds"].items()) == [("whole", 0.5), ("core", 0.5)]
    cli(*APPLY)
    before, after = (np.load(f"{folder}/fold_0/validation/c0.npz")["probabilities"] for folder in ("pred", "out"))
    np.testing.assert_array_equal(after > 0.5, before > 0.5)
    found = cli("evaluate", "pred", "labels", "--calibrator", "cal.json", "--json", "--report", "r.html").json
    assert found["verdict"] == "better"
    assert found["per_label"][0]["positives"] == sum((labels[..., 2:] > 0).sum() for _, labels in VOLUMES)
    cli(*FIT, "--preserve", "none")
    cli(*APPLY)
    chosen = cb.load_calibrator("cal.json").predict(cb.Case(before))
    np.testing.assert_array_equal(
        nibabel.load("out/fold_0/validation/c0.nii.gz").get_fdata().T, np.where(chosen[1], 2, chosen[0])
    )


def test_nnunet_2d_training_cases_and_first_version(cli):
    write_set(
        [(softmax(logits, axis=0)[:, None], labels) for logits, labels in IMAGES],
        "pred/c{}.npz",
        "labels/c{}.png",
        "probabilities",
    )
    write_set([(logits.argmax(0), labels) for logits, labels in IMAGES], "pred/c{}.png", "labels/c{}.png")
    assert expected_nll(IMAGES) == pytest.approx(cli(*FIT, "--method", "cmsap", "--json").json["nll_after"], rel=1e-3)
    os.renames("pred", "model/fold_all/validation")
    cli("fit", "model", "labels", "-o", "cal.json", fails="trained on")
    write_set([(softmax(VOLUMES[0][0], axis=0)[:, 2:], VOLUMES[0][1])], "v1/c{}.npz", "gt/c{}.nii.gz", "softmax")
    Path("v1/c0.pkl").touch()
    cli("fit", "v1", "gt", "-o", "cal.json", fails="cropped")


@pytest.mark.parametrize("axes", [(..., slice(None)), (..., None, slice(None))])
def test_monai_nifti_keeps_its_header(cli, axes):
    write_set([(np.moveaxis(logits, 0, -1)[axes], labels) for logits, labels in VOLUMES], "pred/c{0}/c{0}_trans.nii.gz")
    assert expected_nll() == fitted_nll(cli)
    cli(*APPLY)
    before, after = (nibabel.load(f"{folder}/c1/c1_trans.nii.gz") for folder in ("pred", "out"))
    assert after.header == before.header
    expected = cb.load_calibrator("cal.json").transform(cb.Case(VOLUMES[1][0]))
    np.testing.assert_allclose(after.get_fdata(), np.moveaxis(expected, 0, -1)[axes], atol=1e-6)


def test_palette_labels_with_unlabelled_pixels(cli):
    cases = [synthetic.segmentation(5, (48, 56), case) for case in range(4)]
    write_set(cases, labels="labels/c{}.png")
    for index, (_, labels) in enumerate(cases):
        labels[:3] = 255
        (image := Image.fromarray(labels)).putpalette(np.random.default_rng(0).integers(0, 255, 768).tolist())
        image.save(f"labels/c{index}.png")
    assert expected_nll(cases, ignore_index=255) == fitted_nll(cli)
    Image.open("labels/c2.png").convert("RGB").save("labels/c2.png")
    cli(*FIT, fails=["c2.png", "colour"])


@pytest.mark.parametrize("name", ["c{}.png", "c{}.npy", "c{}.nii.gz"])
def test_one_channel_maps_and_black_and_white_masks(cli, name):
    maps = [np.rint(255 * expit((logits[1] - logits[0]) / 2)) for logits, _ in IMAGES]
    stored = [one if "png" in name else np.float32(one / 255) for one in maps]
    write_set(
        [(one, labels * 255) for one, (_, labels) in zip(stored, IMAGES, strict=True)], f"pred/{name}", "labels/c{}.png"
    )
    cases = [(np.stack([1 - one / 255, one / 255]), labels) for one, (_, labels) in zip(maps, IMAGES, strict=True)]
    assert expected_nll(cases, input_type="probs") == fitted_nll(cli)
    cli(*APPLY)
    written = open_array(Path("out", name.format(0))).load() / (255 if "png" in name else 1)
    np.testing.assert_array_equal(written > 0.5, maps[0] > 127)
    np.testing.assert_allclose(written, cb.load_calibrator("cal.json").transform(cb.Case(cases[0][0]))[1], atol=0.004)


def test_segformer_logits_are_upsampled_as_torch_does(cli):
    small = [synthetic.segmentation(6, (30, 26), case)[0] for case in range(4)]
    large = [
        torch.nn.functional.interpolate(torch.tensor(one)[None], scale_factor=4, mode="bilinear")[0].numpy()
        for one in small
    ]
    labels = [(one + 3 * np.random.default_rng(0).gumbel(size=one.shape)).argmax(0) for one in large]
    write_set(zip(small, [np.minimum(one + 1, 5) for one in labels], strict=True), labels="labels/c{}.png")
    cli(*FIT, fails="--reduce-zero-label")
    write_set(zip(small, [one + 1 for one in labels], strict=True), labels="labels/c{}.png")
    assert expected_nll(list(zip(large, labels, strict=True))) == fitted_nll(cli, "--reduce-zero-label")
    cli(*APPLY)
    np.testing.assert_allclose(
        np.load("out/c0.npy"), cb.load_calibrator("cal.json").transform(cb.Case(large[0])), atol=1e-5
    )
    cli(*APPLY, "--upsample", "1")
    assert np.load("out/c0.npy").shape == small[0].shape


@pytest.mark.parametrize(("turn", "words"), [(np.transpose, "axis order (2, 1, 0)"), (np.fliplr, "axis 1 flipped")])
def test_wrong_axes_are_caught_where_shapes_agree(cli, turn, words):
    write_set([(logits, turn(labels)) for logits, labels in VOLUMES])
    cli(*FIT, fails=[words, "--no-check-axes"])
    cli(*FIT, "--no-check-axes", "--method", "ts")


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


def claim_too_much(path):
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (3, 10**4, 10**4, 10**4)}
        )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: truncate("pred/c2.npy"), ["c2.npy", "truncated"]),
        (lambda: truncate("labels/c2.nii.gz"), ["c2.nii.gz", "truncated"]),
        (lambda: os.truncate("pred/c2.npy", 0), ["c2.npy", "truncated"]),
        (lambda: Path("labels/c2.nii.gz").write_text("hello"), ["c2.nii.gz", "not what its name says"]),
        (lambda: os.rename("pred/c2.npy", "pred/c2.npz"), ["c2.npz", "damaged"]),
        (lambda: os.remove("labels/c2.nii.gz"), ["no labels", "c2"]),
        (lambda: write("labels/c2.npy", VOLUMES[2][1]), ["several files", "c2"]),
        (lambda: write("pred/c2.npy", VOLUMES[1][0]), ["c2.npy", "shape"]),
        (lambda: write("pred/c2.npy", VOLUMES[2][0][:2]), ["c2.npy", "2 channels"]),
        (lambda: np.save("pred/c2.npy", np.array([{}])), ["c2.npy", "Pickled"]),
        (lambda: claim_too_much("pred/c2.npy"), ["c2.npy", "limit of 256 GB"]),
    ],
)
def test_headers_show_faults_before_any_case_is_read(cli, damage, words, monkeypatch):
    write_set()
    damage()
    monkeypatch.setattr("calibrant.io.cases.file_cases.FileCases.read", None)
    cli(*FIT, fails=words)
    assert not Path("cal.json").exists()


def test_apply_never_overwrites_labels_or_masks(cli):
    write_nnunet({"background": 0, "body": 1, "head": 2})
    write_set(predictions="plain/c{}.npy", labels="truth/c{}.npy")
    cli(*FIT, "--method", "ts")
    cli("fit", "plain", "truth", "--method", "ts", "-o", "plain.json")
    before = {name: Path(name).read_bytes() for name in files_under(".")}
    cli("apply", "cal.json", "pred/fold_0/validation", "-o", "labels", "--overwrite", fails="holds the labels")
    cli("apply", "cal.json", "pred/fold_0/validation", "-o", "labels", "--mask", "labels", fails="is an input")
    cli("apply", "plain.json", "plain", "-o", "truth", fails="holds the labels")
    assert {name: Path(name).read_bytes() for name in files_under(".")} == before


@pytest.mark.parametrize("options", [["--method", "ts"], ["--method", "platt"]])
def test_a_binary_calibrator_refuses_other_kinds_of_file(cli, options):
    write_set([(logits[1] - logits[0], labels * 255) for logits, labels in IMAGES])
    cli(*FIT, *options)
    for bad, words in (
        (expit(IMAGES[0][0][1]), "probabilities"),
        (VOLUMES[0][0][:, 0], "class axis"),
        (IMAGES[0][1], "uint8"),
    ):
        write("other/c0.npy", bad)
        cli("apply", "cal.json", "other", "-o", "out", fails=words)
    write("other/c0.npy", expit(IMAGES[0][0][1]))
    cli("evaluate", "other", "labels", "--calibrator", "cal.json", fails="probabilities")


def test_batches_of_one_and_a_remembered_key(cli):
    write_set()
    Path("two").mkdir()
    for index, (logits, _) in enumerate(VOLUMES):
        np.savez(f"two/c{index}.npz", logits=-logits[None], smoothed=logits[None])
    assert expected_nll() == fitted_nll(cli, "--key", "smoothed", command=("fit", "two", "labels", "-o", "cal.json"))
    assert cli("evaluate", "two", "labels", "--calibrator", "cal.json", "--json").json["after"]["nll"] == pytest.approx(
        expected_nll(), rel=1e-5
    )
    assert "'smoothed'" in cli("apply", "cal.json", "two", "-o", "out").err


def test_nifti_headers_show_another_orientation(cli):
    write_set([(np.moveaxis(logits, 0, -1), labels) for logits, labels in VOLUMES], "pred/c{}.nii")
    write("labels/c1.nii.gz", VOLUMES[1][1], affine=AFFINE * [-1, 1, 1, 1])
    cli(*FIT, fails=["c1.nii", "LAS", "RAS"])


def test_labels_without_predictions_are_named(cli):
    write_set()
    os.remove("pred/c1.npy")
    assert "left out: c1" in cli(*FIT, "--method", "ts").err


def test_apply_refuses_bad_input_and_leaves_nothing(cli):
    write_set()
    cli(*FIT, "--method", "ts")
    cli("apply", "cal.json", "pred", "-o", "pred", fails="is an input")
    cli(*APPLY, "--input-type", "probs", fails="fitted on logits")
    for bad, words in ((VOLUMES[3][0] * np.nan, "NaN"), (softmax(VOLUMES[3][0], axis=0), "probabilities")):
        write("pred/c3.npy", bad)
        cli(*APPLY, fails=["c3.npy", words])
        assert not Path("out").exists()


def test_an_interrupted_apply_leaves_whole_cases_and_resumes(cli, monkeypatch):
    from calibrant.cli.main import run

    write_set()
    cli(*FIT, "--method", "ts")
    ordinary = numpy_files.NumpyFile.write

    def interrupted(file, target, values):
        ordinary(file, target, values)
        if file.path.stem == "c2":
            truncate(target)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(numpy_files.NumpyFile, "write", interrupted)
        patch.setattr("calibrant.engine.threads._ASKED", "1")
        assert run(APPLY) == 130
        assert files_under("out") == ["c0.npy", "c1.npy"]
    finished = os.stat("out/c0.npy").st_ino
    cli(*APPLY, "--resume")
    assert len(files_under("out")) == 4
    assert os.stat("out/c0.npy").st_ino == finished
