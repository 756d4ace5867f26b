"""The same scans give the same results, whatever length unit their headers use."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from case_sets import AFFINE, APPLY, FIT, write
from scipy.special import softmax

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.io.formats.opening import open_array

CASES = [synthetic.segmentation(3, (14, 12, 8), seed) for seed in range(9)]
SPACING = (0.8, 0.9, 2.5)
MILLIMETRES = {"mm": 1, "micron": 1e-3, "microns": 1e-3, "um": 1e-3, "µm": 1e-3, "cm": 10, "meter": 1e3}
UNIT_FIELDS = {".nrrd": 'space units: "{0}" "{0}" "{0}"\nencoding:', ".mha": "DistanceUnits = {0}\nElementSpacing"}


def write_in_unit(path, array, unit, *, state_unit=True, affine=AFFINE):
    path = Path(path)
    write(path, array, affine=np.diag([1 / MILLIMETRES[unit]] * 3 + [1]) @ affine)
    if not state_unit or path.suffix == ".npy":
        return
    if path.suffix == ".gz":
        image = nibabel.load(path)
        image.header.set_xyzt_units(unit)
        nibabel.Nifti1Image(array, image.affine, image.header).to_filename(path)
        return
    field = UNIT_FIELDS[path.suffix].format(unit).encode()
    path.write_bytes(path.read_bytes().replace(field.splitlines()[-1], field, 1))


def write_cases(suffix, prediction_unit, label_unit, *, state_unit=True):
    for index, (logits, labels) in enumerate(CASES):
        write_in_unit(f"pred/c{index}{suffix}", np.moveaxis(logits, 0, -1), prediction_unit, state_unit=state_unit)
        write_in_unit(f"labels/c{index}{suffix}", labels, label_unit)


def get_volumes(rows):
    rows = sorted(rows, key=lambda row: (row["case"], row["class"]))
    return np.array([[row[key] for key in ("volume_drawn", "volume", "volume_low", "volume_high")] for row in rows])


@pytest.fixture(scope="module")
def cases():
    return [cb.Case(*case, spacing=SPACING, name=f"c{index}") for index, case in enumerate(CASES)]


@pytest.fixture(scope="module")
def reviewer(cases):
    return cb.Reviewer(cb.SpatialScaling()).fit(cases)


@pytest.mark.filterwarnings("ignore:.*fitted on:calibrant.CalibrationWarning")
@pytest.mark.parametrize(
    ("suffix", "prediction_unit", "label_unit", "state_unit"),
    [
        (".nii.gz", "micron", "meter", True),
        (".nii.gz", "micron", "micron", False),
        (".nii.gz", "mm", "micron", False),
        (".nrrd", "microns", "mm", True),
        (".nrrd", "µm", "µm", False),
        (".mha", "um", "cm", True),
    ],
)
def test_commands_match_millimetres(cli, cases, reviewer, suffix, prediction_unit, label_unit, state_unit):
    write_cases(suffix, prediction_unit, label_unit, state_unit=state_unit)
    np.testing.assert_allclose(cb.read_cases("pred", "labels")[0].spacing, SPACING, rtol=1e-6)
    cli(*FIT, "--method", "spatial", "--review")
    rows = cli("review", "cal.json", "pred", "-o", "review", "--json").json["per_structure"]
    expected_rows = reviewer.review(cases).rows("per_structure")
    np.testing.assert_allclose(*(get_volumes(one).astype(float) for one in (rows, expected_rows)), rtol=0.02)

    # This calibrator was fitted in millimetres.
    reviewer.save("cal.json")
    result = cli("evaluate", "pred", "labels", "--calibrator", "cal.json", "--json").json
    assert result["after"]["nll"] == pytest.approx(cb.evaluate(cases, calibrator=reviewer).after["nll"], rel=1e-5)
    for options, template in [((), "pred"), (("--like", "labels"), "labels")]:
        cli(*APPLY, *options, "--overwrite")
        output = open_array(Path(f"out/c0{suffix}"))
        np.testing.assert_allclose(np.moveaxis(output.load(), -1, 0), reviewer.transform(cases[0]), atol=1e-5)
        source = open_array(Path(f"{template}/c0{suffix}"))
        assert output.stated_units == source.stated_units
        np.testing.assert_allclose(output.header_affine, source.header_affine, rtol=1e-6)


@pytest.mark.parametrize(("unit", "state_unit"), [("micron", True), ("micron", False), ("mm", True)])
def test_nnunet_segmentation_may_convert_or_drop_the_unit(cli, unit, state_unit):
    for index, (logits, labels) in enumerate(CASES):
        write(f"pred/c{index}.npz", softmax(logits, axis=0).transpose(0, 3, 2, 1), "probabilities")
        write_in_unit(f"pred/c{index}.nii.gz", np.uint8(logits.argmax(0)), unit, state_unit=state_unit)
        write_in_unit(f"labels/c{index}.nii.gz", labels, "micron")
    cli(*FIT, "--method", "ts", "--review")
    rows = cli("review", "cal.json", "pred", "-o", "review", "--json").json["per_structure"]
    expected = [(logits.argmax(0) == label).sum() * np.prod(SPACING) / 1000 for logits, _ in CASES for label in (1, 2)]
    np.testing.assert_allclose(get_volumes(rows)[:, 0].astype(float), expected, rtol=1e-5)


def test_crop_is_placed_across_units(cli):
    logits, labels = CASES[0]
    crop_affine = AFFINE.copy()
    crop_affine[0, 3] += 2 * AFFINE[0, 0]
    write_in_unit("pred/c0.nii.gz", np.moveaxis(logits[:, 2:], 0, -1), "meter", affine=crop_affine)
    write_in_unit("labels/c0.nii.gz", labels * (np.arange(14) >= 2)[:, None, None].astype(np.uint8), "micron")
    np.testing.assert_array_equal(cb.read_cases("pred", "labels")[0].targets, labels[2:])


def test_shifted_member_is_refused_at_microscopic_scale(cli):
    logits, labels = CASES[0]
    affine = np.diag([1e-4, 1e-4, 1e-4, 1]) @ AFFINE
    write_in_unit("labels/c0.nii.gz", labels, "micron", affine=affine)
    write_in_unit("pred/c0.nii.gz", np.moveaxis(logits, 0, -1), "micron", affine=affine)
    write_in_unit("member/c0.nii.gz", np.moveaxis(logits, 0, -1), "micron", affine=affine + 3e-4 * np.eye(4, k=3))
    with pytest.raises(ValueError, match="its affine is not that of"):
        cb.read_cases("pred", "labels", members=["member"])


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_upsampled_output_keeps_the_unit(cli, suffix):
    write_cases(suffix, "micron", "micron")
    cli(*FIT, "--method", "ts")
    cli(*APPLY, "--upsample", "2")
    path = Path(f"out/c0{suffix}")
    if suffix == ".nrrd":
        assert b'space units: "micron" "micron" "micron"' in path.read_bytes()
        assert SimpleITK.ReadImage(path).GetSpacing() == pytest.approx((400, 450, 1250))
    else:
        assert nibabel.load(path).header.get_xyzt_units()[0] == "micron"
        assert nibabel.load(path).header.get_zooms()[:3] == pytest.approx((400, 450, 1250))


def test_case_spacing_unit_applies_to_transform(reviewer):
    logits = CASES[0][0]
    in_centimetres = cb.Case(logits, spacing=(0.16, 0.09, 0.1), spacing_unit=10)
    expected = reviewer.transform(cb.Case(logits, spacing=(1.6, 0.9, 1)))
    np.testing.assert_array_equal(reviewer.transform(in_centimetres), expected)


@pytest.mark.parametrize("unit", ["micron", "meter"])
def test_version_2_file_with_spacing_in_header_units_keeps_its_outputs(tmp_path, unit):
    document = json.loads((Path(__file__).parents[2] / "saved/v2/spatial.json").read_text())
    logits = synthetic.segmentation(document["fitted"]["classes"], (14,) * document["fitted"]["dimensions"][0], 0)[0]
    spacing = np.array(SPACING[1 - logits.ndim :])
    outputs = []
    for saved_spacing in (spacing, spacing / MILLIMETRES[unit]):
        document["fitted"]["spacing"] = saved_spacing.tolist()
        (tmp_path / "cal.json").write_text(json.dumps(document))
        outputs.append(cb.load_calibrator(tmp_path / "cal.json").transform(cb.Case(logits, spacing=spacing)))
    np.testing.assert_array_equal(*outputs)
