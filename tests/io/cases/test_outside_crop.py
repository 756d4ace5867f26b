"""Labelled foreground outside the predictions' crop is a false negative."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from case_sets import AFFINE, FIT, write
from scipy.special import softmax

import calibrant as cb
from calibrant.demo import synthetic

pytestmark = pytest.mark.filterwarnings("ignore:.*labelled foreground:calibrant.CalibrationWarning")

CROP_START = 8
CASES = [synthetic.segmentation(3, (20, 16, 14), seed) for seed in range(12)]
LABELS = np.stack([labels for _, labels in CASES])
CLASSES = {"background": 0, "body": 1, "head": 2}
REGIONS = {"background": 0, "whole": [1, 2], "core": 2}


def get_filled_probabilities():
    probs = np.stack([softmax(logits, axis=0) for logits, _ in CASES])
    probs[:, :, :CROP_START] = np.reshape([1, 0, 0], (3, 1, 1, 1))
    return probs


def write_nnunet_cases(probs, dataset_labels):
    for index, labels in enumerate(LABELS):
        write(f"pred/c{index:02}.npz", probs[index], "probabilities")
        write(f"pred/c{index:02}.nii.gz", probs[index].argmax(0).T.astype(np.uint8))
        write(f"labels/c{index:02}.nii.gz", labels.T)
    Path("pred/dataset.json").write_text(json.dumps({"labels": dataset_labels, "regions_class_order": [1, 2]}))


def write_monai_cases():
    affine = AFFINE.copy()
    affine[0, 3] += CROP_START * affine[0, 0]
    for index, (logits, labels) in enumerate(CASES):
        write(f"pred/c{index:02}.nii.gz", np.moveaxis(logits[:, CROP_START:], 0, -1), affine=affine)
        write(f"labels/c{index:02}.nii.gz", labels)


def compute_dice(predicted, true):
    return 2 * (predicted & true).sum() / (predicted.sum() + true.sum())


@pytest.mark.parametrize("writer", ["nnunet", "monai"])
@pytest.mark.parametrize("use_mask", [False, True])
def test_dice_and_volume_error_equal_those_of_the_full_scan(cli, writer, use_mask):
    probs = get_filled_probabilities()
    write_nnunet_cases(probs, CLASSES) if writer == "nnunet" else write_monai_cases()
    mask = np.ones(LABELS.shape[1:], bool)
    mask[:, :7] = not use_mask
    for index in range(len(CASES)):
        write(f"masks/c{index:02}.nii.gz", np.uint8(mask.T if writer == "nnunet" else mask))
    cases = cb.read_cases("pred", "labels", "masks" if use_mask else None)
    result = cb.evaluate(cases, calibrator=cb.TemperatureScaling(input_type=cases.input_type), cross_fit=True)
    for label, row in enumerate(result.rows("per_class")[1:], 1):
        true = (label == LABELS) & mask
        expected_dice = compute_dice((probs.argmax(1) == label) & mask, true)
        assert (row["dice_before"], row["dice_after"]) == pytest.approx((expected_dice, expected_dice))
        assert row["volume_error_before"] == pytest.approx((probs[:, label] * mask).sum() / true.sum() - 1, abs=1e-4)
    assert result.count == len(CASES) * mask[CROP_START:].sum()


def test_region_f1_equals_that_of_the_full_scan(cli):
    probs = get_filled_probabilities()
    region_probs = np.stack([1 - probs[:, 0], probs[:, 2]], axis=1)
    write_nnunet_cases(region_probs, REGIONS)
    rows = cb.evaluate(cb.read_cases("pred", "labels")).rows("per_label")
    for row, channel, true in zip(rows, region_probs.swapaxes(0, 1), [LABELS > 0, LABELS == 2], strict=True):
        assert row["f1_before"] == pytest.approx(compute_dice(channel > 0.5, true))
        assert row["observed_over_expected_before"] == pytest.approx(true.sum() / channel.sum(), rel=1e-4)


def test_reviewer_bounds_hold_for_the_full_scan(cli):
    probs = get_filled_probabilities()
    write_nnunet_cases(probs, CLASSES)
    cli(*FIT, "--review", "--method", "ts")
    rows = cli("review", "cal.json", "pred", "-o", "out", "--json").json["per_structure"]
    outcomes = []
    for row in (row for row in rows if not row["unusual"]):
        index = int(row["case"][1:])
        label = CLASSES[row["class"]]
        true = LABELS[index] == label
        volume = true.sum() * abs(np.linalg.det(AFFINE)) / 1000
        mask = nibabel.load(f"out/maps/{row['case']}/sensitive_{label}_{row['class']}.nii.gz").get_fdata().T
        dice = compute_dice(probs[index].argmax(0) == label, true)
        is_covered = row["volume_low"] <= volume <= row["volume_high"]
        outcomes.append([is_covered, dice >= row["dice_low"], not true.any() or mask[true].mean() >= 0.9])
    assert np.mean(outcomes, axis=0).min() >= 0.9
