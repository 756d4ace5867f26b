"""Several folds or models: their mean is what is read."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from case_sets import FIT, VOLUMES, expected_nll, fitted_nll, write, write_set
from scipy.special import softmax

import calibrant as cb

MEMBERS = ("--member", "b", "--member", "c")


def write_members(change=lambda logits: logits, path="{}/c{}.npy", key="logits"):
    """Gives each case's mean."""
    rng, means = np.random.default_rng(0), []
    write_set()
    for case, (logits, _) in enumerate(VOLUMES):
        members = [change(logits + 3 * rng.standard_normal(logits.shape, np.float32)) for _ in range(3)]
        for name, values in zip(("a", "b", "c"), members, strict=True):
            write(path.format(name, case), values, key)
        means.append(np.mean(members, axis=0))
    return means


@pytest.mark.parametrize("input_type", ["logits", "probs"])
def test_every_command_takes_the_mean_and_keeps_its_segmentation(cli, input_type):
    means = write_members(lambda logits: logits if input_type == "logits" else softmax(logits, axis=0))
    cases = [(mean, labels) for mean, (_, labels) in zip(means, VOLUMES, strict=True)]
    command = ("fit", "a", "labels", "-o", "cal.json", *MEMBERS)
    assert fitted_nll(cli, "--review", command=command) == expected_nll(cases, input_type=input_type)
    calibrator = cb.load_calibrator("cal.json")
    assert "the mean of 3 members" in cli("apply", "cal.json", "a", *MEMBERS, "-o", "out").err
    np.testing.assert_allclose(np.load("out/c1.npy"), calibrator.transform(cb.Case(means[1])), atol=1e-5)
    cli("review", "cal.json", "a", *MEMBERS, "-o", "review")
    np.testing.assert_array_equal(np.load("review/maps/c1/segmentation.npy"), means[1].argmax(0))
    found = cli("evaluate", "a", "labels", *MEMBERS, "--json").json
    assert found["before"]["nll"] == pytest.approx(cb.evaluate([cb.Case(*case) for case in cases]).before["nll"])
    cli("apply", "cal.json", "a", "--member", "b", "-o", "two")


def test_nnunets_segmentation_is_that_of_the_mean(cli):
    means = write_members(lambda logits: softmax(logits, axis=0), "{}/c{}.npz", "probabilities")
    for case, (logits, labels) in enumerate(VOLUMES):
        write(f"labels/c{case}.nii.gz", labels.T)
        write(f"a/c{case}.nii.gz", logits.argmax(0).astype(np.uint8).T)
    Path("a/dataset.json").write_text(json.dumps({"labels": {"background": 0, "x": 1, "y": 2}}))
    cli("fit", "a", "labels", "--method", "ts", "-o", "cal.json")
    cli("apply", "cal.json", "a", *MEMBERS, "-o", "out")
    np.testing.assert_array_equal(nibabel.load("out/c2.nii.gz").get_fdata().T, means[2].argmax(0))
    write("b/c0.nii.gz", VOLUMES[0][1].T)
    Path("b/dataset.json").write_text(json.dumps({"labels": {"background": 0, "y": 1, "x": 2}}))
    cli("apply", "cal.json", "a", *MEMBERS, "-o", "out", fails="background, y, x")


def test_resuming_notices_another_member_and_no_member_is_overwritten(cli):
    write_members()
    cli(*FIT, "--method", "ts")
    cli("apply", "cal.json", "a", "--member", "b", "-o", "out")
    before = np.load("out/c0.npy")
    cli("apply", "cal.json", "a", *MEMBERS, "-o", "out", "--resume")
    assert abs(np.load("out/c0.npy") - before).max() > 0.1
    cli("apply", "cal.json", "a", *MEMBERS, "-o", "c", "--overwrite", fails="an input")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("c/c2.npy").unlink(), "lacks the cases c2"),
        (lambda: write("c/c2.npy", VOLUMES[0][0]), "saved alike"),
        (lambda: write("c/c2.npy", softmax(VOLUMES[2][0], axis=0)), "logits and the other probabilities"),
    ],
)
def test_members_that_do_not_match_are_named(cli, spoil, message):
    write_members()
    spoil()
    cli("fit", "a", "labels", *MEMBERS, "-o", "cal.json", fails=message)


def test_a_member_given_twice_and_a_blend_of_volumes_are_refused(cli):
    write_members()
    cli("fit", "a", "labels", "--member", "a", "-o", "cal.json", fails="twice")
    cli("blend", "a", "b", "--labels", "labels", fails="--member")
    cli("blend", "a/c0.npy", "b/c0.npy", "--labels", "labels/c0.nii.gz", fails="--member")
