"""Tests that import MONAI. Run them with `make test-monai`."""

import numpy as np
import torch
from helpers import problem
from monai.data import MetaTensor
from test_docs import run_examples_importing

import calibrant as cb


def test_meta_tensor_keeps_its_affine():
    logits, labels = problem((2, 3, 8, 9))
    calibrator = cb.TemperatureScaling().fit(logits, labels)
    affine = torch.diag(torch.tensor([2.0, 3, 1, 1], dtype=torch.float64))
    meta_tensor = MetaTensor(logits[0], affine=affine)
    for probs in (calibrator.transform(cb.Case(meta_tensor)), calibrator.to_torch()(meta_tensor[None])[0]):
        torch.testing.assert_close(probs.affine, affine)
        np.testing.assert_allclose(probs.numpy(), calibrator.transform(logits)[0], atol=1e-6)


def test_monai_examples_run(capsys):
    run_examples_importing("monai", capsys)
