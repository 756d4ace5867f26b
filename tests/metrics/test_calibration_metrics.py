"""NLL, Brier score and calibration errors."""

import fiducio
import numpy as np
import pytest
import torch
from helpers import problem
from scipy.special import softmax

import calibrant as cb

NAMES = ["negative_log_likelihood", "brier_score", "expected_calibration_error", "average_calibration_error"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(500, 2), (3, 5, 40, 30), (2, 12, 300, 150)])
def test_metrics_equal_fiducios_however_they_are_batched(name, shape):
    logits, labels = problem(shape)
    probs, mask = softmax(logits, axis=1), np.random.default_rng(0).random(labels.shape) > 0.2
    labels.flat[::7] = 255
    for options in ({}, {"mask": mask}):
        expected = getattr(fiducio, name)(probs, labels, ignore_index=255, **options)
        assert getattr(cb, name)(probs, labels, ignore_index=255, **options) == pytest.approx(expected, rel=1e-6)
    batches = zip(*(np.array_split(array, 4) for array in (probs, labels, mask)), strict=True)
    assert getattr(cb, name)(batches, ignore_index=255) == pytest.approx(expected, rel=1e-6)


def test_reliability_curves_equal_fiducios_and_merge():
    logits, labels = problem((4000, 3))
    probs, labels = torch.tensor(softmax(logits, axis=1).round(2)), torch.tensor(labels)
    ours = cb.reliability_curve(probs[:900], labels[:900], n_bins=10) + cb.reliability_curve(
        probs[900:], labels[900:], n_bins=10
    )
    confidence = probs.max(1).values.numpy()
    assert (
        ours.bin_counts.tolist()
        == np.bincount((np.rint(confidence * 100).astype(int) - 1) // 10, minlength=10).tolist()
    )
    probs = torch.tensor(softmax(logits, axis=1))
    ours, theirs = cb.reliability_curve(probs, labels), fiducio.reliability_curve(probs, labels)
    for name in ("bin_counts", "bin_confidence", "bin_accuracy", "bin_edges"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=1e-7, rtol=0)


def test_a_hundred_million_voxels_have_the_ece_of_a_hundred():
    probs, labels = np.float32([0.3, 0.7]).reshape(1, 2, 1, 1), (np.arange(100) < 60).astype(np.uint8)
    many = cb.expected_calibration_error(
        np.broadcast_to(probs, (1, 2, 10**6, 100)), np.broadcast_to(labels, (1, 10**6, 100))
    )
    assert many == pytest.approx(float(np.float32(0.7)) - 0.6, rel=1e-9)


def test_metrics_refuse_logits():
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        cb.brier_score(*problem())
