"""A scan of shape (X, Y, 1) among 3-D scans."""

import numpy as np
import pytest
import torch
from case_sets import APPLY, FIT, VOLUMES, write_set
from helpers import nll, volumes

import calibrant as cb
from calibrant.io.formats.opening import open_array

LOGITS = VOLUMES[0][0][..., 10:11]
LABELS = VOLUMES[0][1][..., 10:11]


@pytest.mark.parametrize("fit_slice", [False, True])
def test_transform_and_module_accept_single_slice(fit_slice):
    cases = [cb.Case(*case) for case in [(LOGITS, LABELS)] * fit_slice + VOLUMES[1:]]
    calibrator = cb.SpatialScaling().fit(cases)
    probs = calibrator.transform(LOGITS[None])
    temperature_probs = cb.TemperatureScaling().fit(cases).transform(LOGITS[None])
    assert nll(probs, LABELS[None]) < nll(temperature_probs, LABELS[None])
    np.testing.assert_allclose(calibrator.to_torch()(torch.tensor(LOGITS[None])), probs, atol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "slice_index", "fit_slice"), [(".npy", 0, True), (".nii.gz", 0, False), (".nrrd", 2, False)]
)
def test_commands_accept_single_slice(cli, tmp_path, suffix, slice_index, fit_slice):
    def write_cases(cases):
        if suffix != ".npy":
            cases = [(np.moveaxis(logits, 0, -1), labels) for logits, labels in cases]
        write_set(cases, "pred/c{}" + suffix)

    mixed_cases = VOLUMES[1:]
    mixed_cases.insert(slice_index, (LOGITS, LABELS))
    write_cases(mixed_cases if fit_slice else VOLUMES)
    cli(*FIT, "--method", "spatial", "--review")
    write_cases(mixed_cases)
    cli("evaluate", "pred", "labels", "--calibrator", "cal.json")
    cli("review", "cal.json", "pred", "--images", "labels", "-o", "review")
    cli(*APPLY, "--like", "labels")
    probs = np.moveaxis(open_array(tmp_path / f"out/c{slice_index}.nii.gz").load(), -1, 0)
    expected = cb.load_calibrator("cal.json").transform(cb.Case(LOGITS, spacing=(0.8, 0.9, 2.5)))
    np.testing.assert_allclose(probs, expected, atol=1e-5)


def test_neural_scaling_trains_on_volumes_and_uses_base_model_for_single_slice():
    logits, labels = volumes((14, 13, 11), 10)
    images = (labels > 0) + np.random.default_rng(0).normal(0, 0.2, labels.shape)
    cases = [cb.Case(*case[:2], image=case[2], spacing=(1, 1, 1)) for case in zip(logits, labels, images, strict=True)]
    single_slice = cb.Case(logits[0, ..., 5:6], labels[0, ..., 5:6], image=images[0, ..., 5:6], spacing=(1, 1, 1))
    neural = cb.NeuralScaling(steps=80).fit([single_slice, *cases])
    assert neural.has_network_
    expected = cb.SpatialScaling().fit([single_slice, *cases]).transform(single_slice)
    np.testing.assert_allclose(neural.transform(single_slice), expected, atol=1e-6)
    inputs = [torch.tensor(array[None]) for array in (single_slice.predictions, single_slice.image)]
    np.testing.assert_allclose(neural.to_torch()(*inputs)[0], expected, atol=1e-5)
