"""Arrays and images that could be misread, and ordinary ones that could be refused, through the command line."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK
import tifffile
import torch
from case_sets import AFFINE, APPLY, FIT, IMAGES, VOLUMES, expected_nll, fitted_nll, write, write_nnunet, write_set
from distributed import Client
from helpers import SHARED, files_under, needs_shared
from PIL import Image
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.io.formats.opening import open_array

EVALUATE = ("evaluate", "pred", "labels", "--json")
SLICES = [synthetic.segmentation(3, (40, 48), case) for case in range(4)]
SLABS = [(logits[:, :18], labels[:18]) for logits, labels in VOLUMES]
REGIONS = {"background": 0, "whole": [1, 2], "core": 2}, lambda probs: np.stack([1 - probs[0], probs[2]])
WRITTEN = Path(__file__).parents[1] / "written"
TRUTH = dict(np.load(WRITTEN / "truth.npz"))


def transformed(*case, **fields):
    return cb.load_calibrator("cal.json").transform(cb.Case(*case, **fields))


def test_one_hot_masks_of_2d_cases_are_classes(cli):
    write_set([(z, np.uint8(y == np.arange(3)[:, None, None])) for z, y in SLICES], labels="labels/c{}.npy")
    assert expected_nll(SLICES) == fitted_nll(cli)
    cli(*APPLY)
    np.testing.assert_allclose(np.load("out/c0.npy").sum(0), 1, atol=1e-6)


def test_a_few_maps_or_a_thin_volume(cli):
    write_set([(z - z[0], np.uint8(z > z[0] + 1)) for z, _ in SLICES], labels="labels/c{}.npy")
    for options in ([], ["--method", "platt"]):
        cli(*FIT, *options, fails="--class-axis 0 or --class-axis none")
    for options, words in (
        (["--class-axis", "0"], "3 labels"),
        (["--class-axis", "none", "--method", "platt"], "one channel"),
    ):
        assert words in cli(*FIT, *options).err
        assert words in cli(*APPLY).err
        assert words in cli(*EVALUATE, "--calibrator", "cal.json").err


def test_ignore_index_wins_over_black_and_white(cli):
    write_set([(logits, 255 * labels) for logits, labels in IMAGES], labels="labels/c{}.png")
    background = sum((labels == 0).sum() for _, labels in IMAGES)
    assert cli(*EVALUATE, "--ignore-index", "255").json["count"] == background
    assert cb.evaluate(cb.read_cases("pred", "labels"), ignore_index=255).count == background
    assert cb.evaluate(cb.read_cases("pred", "labels", ignore_index=255)).count == background
    with pytest.warns(cb.CalibrationWarning, match="No target has class 1"):
        cb.TemperatureScaling(ignore_index=255).fit(cb.read_cases("pred", "labels"))


def test_regions_refuse_an_unknown_label_and_honour_ignore_index(cli):
    write_nnunet(*REGIONS)
    usual = cli(*EVALUATE).json
    Path("pred/dataset.json").write_text(json.dumps({"labels": REGIONS[0], "regions_class_order": [1, 2]}))
    cli(*EVALUATE, fails=["label 3", "--ignore-index 3"])
    assert cli(*EVALUATE, "--ignore-index", "3").json["before"] == usual["before"]


@pytest.mark.parametrize("suffix", ["png", "nii.gz"])
def test_segmentations_are_not_predictions(cli, suffix):
    write_set([(z.argmax(0).astype(np.int16), y) for z, y in SLICES], f"pred/c{{}}.{suffix}", "labels/c{}.png")
    cli(*FIT, fails="--save_probabilities")


def with_palette(path, greys, order):
    """Saves grey values as indices into a palette that lists them in `order`."""
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[np.searchsorted(np.sort(order), greys)])
    image.putpalette(np.repeat(order, 3).tolist())
    image.save(path)
    np.testing.assert_array_equal(Image.open(path).convert("L"), greys)


def test_palettes_that_only_store_greys(cli):
    maps = [np.uint8(np.rint(255 * expit((logits[1] - logits[0]) / 2))) for logits, _ in IMAGES]
    write_set(
        [(one, 255 * labels) for one, (_, labels) in zip(maps, IMAGES, strict=True)], "pred/c{}.png", "labels/c{}.png"
    )
    expected = cli(*EVALUATE).json["before"]
    for index, (one, (_, labels)) in enumerate(zip(maps, IMAGES, strict=True)):
        with_palette(f"pred/c{index}.png", one, np.arange(256)[::-1])
        with_palette(f"labels/c{index}.png", 255 * labels, [[255, 0], [0, 255]][index % 2])
    Image.open("labels/c3.png").convert("1").save("labels/c3.png")
    Image.open("labels/c2.png").convert("RGB").convert("P").save("labels/c2.png")
    assert cli(*EVALUATE).json["before"] == expected


def test_a_grey_palette_can_still_list_classes(cli):
    write_set(SLICES, labels="labels/c{}.png")
    for index, (_, labels) in enumerate(SLICES):
        with_palette(f"labels/c{index}.png", np.uint8([0, 128, 255])[labels], [0, 128, 255])
    assert expected_nll(SLICES) == fitted_nll(cli)


def corners(image):
    """Where the outer faces of the voxels lie."""
    return nibabel.affines.apply_affine(image.affine, [[-0.5] * 3, np.array(image.shape[:3]) - 0.5])


def test_upsampling_keeps_the_field_of_view_and_takes_the_labels_spacing(cli):
    coarse = AFFINE @ nibabel.affines.from_matvec(2 * np.eye(3), [0.5] * 3)
    for index, (logits, labels) in enumerate(VOLUMES):
        write(f"pred/c{index}.nii.gz", np.moveaxis(logits[:, ::2, ::2, ::2], 0, -1), affine=coarse)
        write(f"labels/c{index}.nii.gz", labels)
    cli(*FIT, fails="--upsample")
    cli(*FIT, "--upsample", "--method", "ts")
    assert cb.read_cases("pred", "labels", upsample=True)[0].spacing == pytest.approx((0.8, 0.9, 2.5))
    cli(*APPLY, fails="--like")
    for options in (["--upsample", "2"], ["--like", "labels"]):
        cli(*APPLY, *options)
        written = nibabel.load("out/c1.nii.gz")
        assert written.shape == (*VOLUMES[1][1].shape, 3)
        np.testing.assert_allclose(corners(written), corners(nibabel.load("pred/c1.nii.gz")), atol=1e-4)
        np.testing.assert_allclose(written.header.get_zooms()[:3], (0.8, 0.9, 2.5))


def test_monais_own_files(cli):
    folder, logits, labels = WRITTEN / "monai", TRUTH["logits_3d"], TRUTH["labels_3d"]
    flat = cb.read_cases(folder / "2d/predictions", folder / "2d/labels")[0]
    np.testing.assert_array_equal(flat.targets.squeeze().T, TRUTH["labels_2d"][0])
    cropped, box = (folder / "cropped/predictions", folder / "cropped/labels"), np.s_[1:5, 3:14, 2:11]
    found = cli("fit", *cropped, "--method", "cmsap", "-o", "cal.json", "--json")
    assert found.json["nll_after"] == pytest.approx(expected_nll([(logits[:, *box], labels[box])]), rel=1e-4)
    assert f"{np.count_nonzero(labels) - np.count_nonzero(labels[box])} of them are labelled foreground" in found.err
    cli("fit", *cropped, "--upsample", "-o", "x.json", fails="would stretch")
    cli("apply", "cal.json", cropped[0], "--like", cropped[1], "-o", "out")
    expected = np.zeros_like(labels)
    expected[box] = logits.argmax(0)[box]
    np.testing.assert_array_equal(nibabel.load("out/case/case.nii.gz").get_fdata().argmax(-1).T, expected)
    cli("fit", folder / "resampled/predictions", folder / "resampled/labels", "-o", "x.json", fails="neither a crop")


@pytest.mark.parametrize("name", sorted(path.name for path in (WRITTEN / "nnunet").iterdir()))
def test_nnunets_own_files(cli, name):
    shutil.copytree(WRITTEN / "nnunet" / name / "predictions", "pred")
    shutil.copytree(WRITTEN / "nnunet" / name / "labels", "labels")
    axes = 2 if name in ("nifti_2d", "tif_2d", "png", "bmp") else 3
    logits, labels = TRUTH[f"logits_{axes}d"], TRUTH[f"labels_{axes}d"]
    with pytest.warns(
        cb.CalibrationWarning, match=f"{np.count_nonzero(labels[:, :2])} of them are labelled foreground"
    ):
        case = cb.read_cases("pred", "labels")[0]
    np.testing.assert_array_equal(case.targets, labels[:, 2:])
    np.testing.assert_allclose(case.predictions, softmax(logits[:, :, 2:], axis=0), atol=1e-6)
    spacing = {"nifti_2d": (1, 0.9, 0.8)}.get(name, (2.5, 0.9, 0.8) if axes == 3 else None)
    assert case.spacing == pytest.approx(spacing)
    cli(*FIT, "--method", "dc")
    cli(*APPLY)
    assert files_under("out") == files_under("pred")
    probs = np.load("out/case.npz")["probabilities"]
    np.testing.assert_allclose(probs[:, :, 2:], transformed(case.predictions), atol=1e-6)
    np.testing.assert_array_equal(probs[:, :, :2], np.load("pred/case.npz")["probabilities"][:, :, :2])
    segmentation = next(Path("labels").glob("case.[!j]*")).name
    again = cb.read_cases("out/case.npz", Path("out", segmentation))[0]
    np.testing.assert_array_equal(again.targets, probs.argmax(0)[:, 2:])
    before, after = (open_array(Path(folder, segmentation)).affine for folder in ("pred", "out"))
    assert before is None or np.allclose(before, after)


def test_the_filling_outside_nnunets_crop_is_left_out_by_position(cli):
    def filled(probs):
        certain = np.zeros(probs.shape[1:], bool)
        certain[:4] = certain[8, 8] = True
        return np.where(certain, np.float32([1, 0, 0])[:, None, None, None], probs)

    write_nnunet({"background": 0, "body": 1, "head": 2}, filled)
    found = cli(*EVALUATE)
    assert found.json["count"] == sum(labels[4:, :, 2:].size for _, labels in VOLUMES)
    assert found.err.count("20.0% of the voxels lie outside nnU-Net's crop") == 1
    with Client(n_workers=2, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None) as client:
        scheduler = ("--scheduler", client.scheduler.address)
        assert "20.0% of the voxels" in cli(*FIT, "--method", "ts", *scheduler).err
        cli(*APPLY, *scheduler)
    cli(*APPLY, "--resume")
    assert np.load("out/fold_0/validation/c0.npz")["probabilities"][0, :4].min() == 1


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("fit pred labels -o x.json --threshold-metric f2", "--threshold-metric"),
        ("fit pred labels -o x.json --key logits", "--key"),
        ("fit pred labels -o x.json --label-key y", "--label-key"),
        ("fit pred labels -o x.json --label-threshold 3", "--label-threshold"),
        ("fit pred labels -o x.json --positive 1", "--positive"),
        ("fit pred labels -o x.json --per-label --method ts", "--per-label"),
        ("apply cal.json pred -o out --columns a", "--columns"),
        ("apply cal.json pred -o out --reverse-axes", "--reverse-axes"),
        ("apply cal.json pred -o out --like labels --upsample 2", "--upsample"),
        ("apply cal.json pred -o out --like labels --dtype float16", "--dtype"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(cli, command, words):
    write_set()
    cli(*FIT, "--method", "ts")
    cli(*command.split(), fails=[words, "appl"])


def test_maps_of_labels_refuse_thresholds_they_would_ignore_and_float16(cli):
    write_nnunet(*REGIONS)
    cli(*FIT, "--threshold-metric", "f2", fails="--preserve none")
    assert cli(*FIT, "--threshold-metric", "f2", "--preserve", "none", "--json").json["thresholds"]["core"] != 0.5
    cli(*APPLY, "--dtype", "float16", fails="change AUCs")


def test_neighbours_in_3d_are_not_neighbours_in_2d(cli):
    write_set()
    write_set(SLICES, "flat/c{}.npy", "unused/c{}.npy")
    cli(*FIT, "--method", "spatial")
    cli("apply", "cal.json", "flat", "-o", "out", fails="fitted in 3-D")
    with pytest.raises(ValueError, match="fitted in 3-D"):
        transformed(SLICES[0][0])
    cli(*FIT, "--method", "cmsap")
    cli("apply", "cal.json", "flat", "-o", "out")


def test_pictures_are_read_by_their_content(cli):
    write_set(IMAGES, labels="labels/c{}.png")
    for index, (_, labels) in enumerate(IMAGES):
        Image.fromarray(255 * labels).save(f"labels/c{index}.png", "GIF")
    assert expected_nll(IMAGES) == fitted_nll(cli)


@needs_shared
def test_the_retina_files_as_published(cli):
    maps, labels, masks = (SHARED / "retina" / name for name in ("maps", "rater_1", "masks"))
    inside = sum(np.count_nonzero(Image.open(path).convert("L")) for path in masks.iterdir())
    assert cli("evaluate", maps, labels, "--mask", masks, "--json").json["count"] == inside


def test_black_and_white_masks_as_floats_or_with_grey_edges(cli):
    write_set([(logits, 255.0 * labels) for logits, labels in IMAGES], labels="labels/c{}.npy")
    assert expected_nll(IMAGES) == fitted_nll(cli)
    for index in (0, 2):
        labels = IMAGES[index][1]
        write(f"labels/c{index}.npy", np.where(np.arange(56) % 5, 255.0 * labels, 1 + 200.0 * labels))
        cli(*FIT, fails=[f"c{index}.npy", "--label-threshold 127"])
        assert expected_nll(IMAGES) == fitted_nll(cli, "--label-threshold", "127")
        write(f"labels/c{index}.npy", 255.0 * labels)


@pytest.mark.parametrize("suffix", ["nrrd", "mha", "tif"])
def test_other_formats_are_written_with_their_geometry(cli, suffix):
    axis = 0 if suffix == "tif" else -1
    write_set([(np.moveaxis(z, 0, axis), y) for z, y in SLABS], f"pred/c{{}}.{suffix}", f"labels/c{{}}.{suffix}")
    assert expected_nll(SLABS) == fitted_nll(cli)
    cli(*APPLY)
    if suffix == "tif":
        written = tifffile.imread("out/c1.tif")
    else:
        before, after = (SimpleITK.ReadImage(f"{folder}/c1.{suffix}") for folder in ("pred", "out"))
        for part in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(after, part)() == pytest.approx(getattr(before, part)())
        written = SimpleITK.GetArrayFromImage(after).T
    np.testing.assert_allclose(written, transformed(SLABS[1][0]), atol=1e-6)
    Path(f"labels/c2.{suffix}").write_text("hello")
    cli(*FIT, fails=[f"c2.{suffix}", "not what its name says"])


@pytest.mark.parametrize("cases", [SLABS, VOLUMES], ids=["shapes tell", "only values tell"])
@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_arrays_in_either_order_beside_nrrd_labels(cli, cases, turn):
    write_set([(logits, turn(labels)) for logits, labels in cases], labels="labels/c{}.nrrd")
    assert expected_nll(cases) == fitted_nll(cli)
    assert cb.read_cases("pred", "labels")[0].spacing == pytest.approx(
        (0.8, 0.9, 2.5)[:: 1 if turn is np.asarray else -1]
    )
    cli(*APPLY, "--like", "labels")
    written = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage("out/c1.nrrd"))
    np.testing.assert_array_equal(written.argmax(-1).T, turn(cases[1][0].argmax(0)))


def test_like_writes_nifti_that_lies_over_the_scan(cli):
    write_set(predictions="pred/c{}.npz", labels="labels/c{}.npy")
    for index, (_, labels) in enumerate(VOLUMES):
        for channel in range(2):
            write(f"scans/c{index}_000{channel}.nii.gz", np.int16(labels) * 300)
    cli(*FIT, "--method", "vs")
    cli(*APPLY, "--like", "scans", fails="--no-reverse-axes or --reverse-axes")
    cli(*APPLY, "--like", "scans", "--no-reverse-axes")
    written = nibabel.load("out/c1.nii.gz")
    np.testing.assert_allclose(written.affine, AFFINE, atol=1e-6)
    np.testing.assert_allclose(written.get_fdata(), np.moveaxis(transformed(VOLUMES[1][0]), 0, -1), atol=1e-6)
    cli("apply", "cal.json", "pred", "-o", "scans", "--like", "scans", "--reverse-axes")
    np.testing.assert_array_equal(nibabel.load("scans/c1.nii.gz").get_fdata(), written.get_fdata().swapaxes(0, 2))


def test_like_gives_segformers_logits_the_images_size(cli):
    small = [synthetic.segmentation(4, (19, 26), case)[0] for case in range(3)]
    large = [
        torch.nn.functional.interpolate(torch.tensor(z)[None], (75, 101), mode="bilinear")[0].numpy() for z in small
    ]
    noise = 3 * np.random.default_rng(0).gumbel(size=large[0].shape)
    write_set(zip(small, [(one + noise).argmax(0) for one in large], strict=True), labels="labels/c{}.png")
    Path("photos").mkdir()
    for index in range(3):
        Image.new("RGB", (101, 75), "red").save(f"photos/c{index}.jpg")
    cli(*FIT, "--method", "vs")
    cli(*APPLY, "--like", "photos")
    np.testing.assert_allclose(np.load("out/c1.npy"), transformed(large[1]), atol=1e-5)


@pytest.mark.parametrize(
    ("predictions", "labels"),
    [
        ("pred/c{}.npy", "labels/c{}_mask.png"),
        ("pred/c{}_0000.npy", "labels/c{}.bmp"),
        ("pred/img_000{}.npy", "labels/img_000{}_seg.tif"),
        ("pred/ulm_{}_leftImg8bit.npy", "labels/ulm/ulm_{}_gtFine_labelTrainIds.png"),
        ("pred/ulm/ulm_{}_leftImg8bit.npy", "labels/ulm/ulm_{}_gtFine_labelTrainIds.png"),
    ],
)
def test_names_that_pair_one_to_one(cli, predictions, labels):
    write_set(SLICES, predictions, labels)
    if "gtFine" in labels:
        write("labels/ulm/ulm_0_gtFine_labelIds.png", SLICES[0][1] + 7)
    found = cli(*FIT, "--method", "cmsap", "--json")
    assert found.json["nll_after"] == pytest.approx(expected_nll(SLICES), rel=2e-5)
    assert "Warning" not in found.err


def test_names_that_do_not(cli):
    write_set(SLICES, "pred/c{}_pred.npy", "labels/c{}_mask.png")
    write("labels/c1_seg.png", SLICES[1][1])
    cli(*FIT, fails=["c1_mask.png", "c1_seg.png"])
    Path("labels/c1_seg.png").unlink()
    write("pred/c1_logits.npy", SLICES[1][0])
    cli(*FIT, fails="c1_logits, c1_pred all match")


@pytest.mark.parametrize("channels", [2, 3])
def test_sigmoid_channels_without_a_background(cli, channels):
    cases = [synthetic.segmentation(channels + 1, (48, 48), case) for case in range(4)]
    write_set([(logits[1:] - logits[0], labels) for logits, labels in cases])
    cli(*FIT, fails="background")
    assert "flipped" not in cli(*FIT, fails="channel").err


def test_a_png_past_pillows_limit(cli, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    write_set(IMAGES, labels="labels/c{}.png")
    assert expected_nll(IMAGES) == fitted_nll(cli)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_names_and_groups_for_cases(cli):
    cases = [synthetic.segmentation(3, (24, 24), case) for case in range(12)]
    for index, (logits, labels) in enumerate(cases):
        write(f"pred/pat{index // 3}_slice{index % 3}.npy", logits)
        write(f"labels/pat{index // 3}_slice{index % 3}_mask.png", labels)
    files = sorted(path.name for path in Path("labels").iterdir())
    pd.DataFrame({"file": files, "patient": [name[:4] for name in files]})[::-1].to_csv("groups.csv")
    cli(*FIT, "--names", "a,b", fails="3 distinct names")
    cli(*FIT, "--names", "air,liver,tumour", "--groups", "groups.csv", "--method", "ts")
    grouped = [cb.Case(*case, group=index // 3) for index, case in enumerate(cases)]
    expected = cb.evaluate(grouped, calibrator=cb.TemperatureScaling(), cross_fit=True)
    for groups in ("groups.csv", r"^(pat\d+)"):
        found = cli(*EVALUATE, "--calibrator", "cal.json", "--cross-fit", "--groups", groups).json
        assert (found["unit"], found["units"]) == ("group", 4)
        assert found["after"]["nll"] == pytest.approx(expected.after["nll"], rel=1e-5)
        assert [row["class"] for row in found["per_class"]] == ["air", "liver", "tumour"]


def test_resampling_that_keeps_the_first_voxels_centre(cli):
    """As MONAI's Spacing and SimpleITK's Resample do. Every second voxel of the labels then has its own prediction."""
    for index, (logits, labels) in enumerate(VOLUMES):
        write(f"pred/c{index}.nii", np.moveaxis(logits[:, ::2, ::2, ::2], 0, -1), affine=AFFINE @ np.diag([2, 2, 2, 1]))
        write(f"labels/c{index}.nii.gz", labels)
    case = cb.read_cases("pred", "labels", upsample=True)[1]
    np.testing.assert_allclose(case.predictions[:, ::2, ::2, ::2], VOLUMES[1][0][:, ::2, ::2, ::2], atol=1e-4)
    cli(*FIT, "--upsample", "--method", "ts")
    cli(*APPLY, "--like", "labels")
    np.testing.assert_allclose(
        np.moveaxis(nibabel.load("out/c1.nii.gz").dataobj, -1, 0), transformed(case.predictions), atol=1e-6
    )


def test_affines_count_where_the_shapes_agree(cli):
    logits, labels = VOLUMES[0]
    moved = np.moveaxis(np.roll(logits, -2, axis=1), 0, -1)
    write("labels/c.nii.gz", labels)
    write("pred/c.nii.gz", moved, affine=AFFINE @ nibabel.affines.from_matvec(np.eye(3), [2, 0, 0]))
    assert expected_nll([(logits[:, 2:], labels[2:])]) == fitted_nll(cli)
    write("pred/c.nii.gz", np.moveaxis(logits, 0, -1), affine=AFFINE @ np.diag([2, 2, 2, 1]))
    for command in (FIT, (*APPLY, "--like", "labels")):
        cli(*command, fails="--no-check-axes")
        cli(*command, "--no-check-axes")
    write("pred/c.nii.gz", np.moveaxis(logits, 0, -1), affine=np.diag(np.diag(AFFINE)))
    assert expected_nll(VOLUMES[:1]) == fitted_nll(cli)


def test_masks_in_an_alpha_channel_or_a_palette_tiff(cli):
    write_set(IMAGES, labels="unused/c{}.png")
    Path("labels").mkdir()
    for index, (_, labels) in enumerate(IMAGES):
        if index % 2:
            with_palette(f"labels/c{index}.tif", 255 * labels, [255, 0])
        else:
            Image.fromarray(np.dstack([np.full_like(labels, 255)] * 3 + [255 * labels])).save(f"labels/c{index}.png")
    assert expected_nll(IMAGES) == fitted_nll(cli)


def test_a_tiff_names_its_axis_of_channels(cli):
    write_set(SLABS, "unused/c{}.npy", "labels/c{}.tif")
    Path("pred").mkdir()
    for index, (logits, _) in enumerate(SLABS):
        tifffile.imwrite(f"pred/c{index}.tif", logits.swapaxes(0, 1), imagej=True, metadata={"axes": "ZCYX"})
    assert expected_nll(SLABS) == fitted_nll(cli)
    for options, axes in (([], "ZCYX"), (["--like", "labels"], "CZYX")):
        cli(*APPLY, *options)
        with tifffile.TiffFile("out/c0.tif") as file:
            assert file.series[0].axes == axes
            np.testing.assert_array_equal(file.asarray().argmax(axes.index("C")), SLABS[0][0].argmax(0))


def test_float16_zeros_beside_an_image_are_no_crop(cli):
    probs = [np.float16(softmax(logits, axis=0)) for logits, _ in IMAGES]
    for one in probs:
        one[:, :9] = np.float16([1, 0])[:, None, None]
    write_set(zip(probs, [y for _, y in IMAGES], strict=True), "pred/c{}.npz", "labels/c{}.png", "probabilities")
    shutil.copytree("labels", "pred", dirs_exist_ok=True)
    assert cli(*EVALUATE).json["count"] == 4 * 48 * 56
