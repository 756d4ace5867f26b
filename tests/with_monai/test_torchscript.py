"""`torch.jit.trace` needs a torch older than 2.16, as MONAI does. Run these tests with `make test-monai`."""

import numpy as np
import pytest
import torch
from helpers import volumes

import calibrant as cb

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning"
)


@pytest.mark.parametrize(
    "calibrator_class", [cb.TemperatureScaling, cb.OrderPreservingMatrixScaling, cb.SpatialScaling]
)
def test_traced_module_matches_transform_on_another_shape(calibrator_class):
    logits, labels = volumes((24, 28), 4, classes=4)
    other_logits, _ = volumes((7, 40), 3, seed=9, classes=4)
    calibrator = calibrator_class().fit(logits, labels)
    traced = torch.jit.trace(calibrator.to_torch(), torch.tensor(logits[:2]))
    np.testing.assert_allclose(traced(torch.tensor(other_logits)), calibrator.transform(other_logits), atol=1e-5)


def test_tracing_transform_raises():
    logits, labels = volumes((24, 28), 4, classes=4)
    calibrator = cb.TemperatureScaling().fit(logits, labels)
    with pytest.raises(ValueError, match="to_torch"):
        torch.jit.trace(lambda tensor: calibrator.transform(tensor), torch.tensor(logits))
