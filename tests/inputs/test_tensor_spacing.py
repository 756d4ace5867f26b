"""The affine of a MONAI `MetaTensor` gives the spacing. The tests with MONAI itself are in their own environment."""

import numpy as np
import pytest
import torch
from helpers import volumes
from scipy.spatial.transform import Rotation

import calibrant as cb
from calibrant.inputs.batches import BatchReader

LOGITS, LABELS = volumes((12, 14, 10), 10)
SPACINGS = [(1.0, 1.0, 2.0), (0.5, 1.0, 4.0), (2.0, 0.5, 1.0), (1.0, 2.0, 2.0), (1.0, 1.0, 1.0)] * 2
CASES = [cb.Case(*case[:2], spacing=case[2]) for case in zip(LOGITS, LABELS, SPACINGS, strict=True)]


class FakeMetaTensor(torch.Tensor):
    """Has the `affine` and `meta` attributes of `monai.data.MetaTensor`."""


def make_tensor(values, affine, **meta):
    tensor = torch.tensor(values).as_subclass(FakeMetaTensor)
    tensor.affine = torch.tensor(np.array(affine))
    tensor.meta = meta
    return tensor


def make_affine(spacing):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xz", [30, 90], degrees=True).as_matrix() * spacing
    return affine


AFFINES = np.stack([make_affine(spacing) for spacing in SPACINGS])


def make_loader():
    for rows in (slice(0, 3), slice(3, 4), slice(4, 10)):
        yield make_tensor(LOGITS[rows], AFFINES[rows]), LABELS[rows]


def make_tensors(arrays):
    return [make_tensor(array, affine) for array, affine in zip(arrays, AFFINES, strict=True)]


INPUTS = {
    "batch": lambda: (make_tensor(LOGITS, AFFINES), LABELS),
    "list": lambda: (make_tensors(LOGITS), list(LABELS)),
    "cases": lambda: (list(map(cb.Case, make_tensors(LOGITS), LABELS, strict=True)),),
    "loader": lambda: (make_loader(),),
}


def get_volumes(review):
    rows = sorted(review.rows("per_structure"), key=lambda row: (row["case"], row["class"]))
    return np.array([[row["volume_drawn"], row["volume"]] for row in rows])


@pytest.fixture(scope="module")
def reviewer():
    return cb.Reviewer(cb.SpatialScaling()).fit(CASES)


@pytest.mark.filterwarnings("ignore:.*fitted on:calibrant.CalibrationWarning")
@pytest.mark.parametrize("make_input", INPUTS.values(), ids=INPUTS)
def test_affine_equals_explicit_spacing(reviewer, make_input):
    expected = np.stack(reviewer.transform(CASES))
    assert abs(reviewer.transform(LOGITS) - expected).max() > 0.01
    outputs = [np.reshape(output.numpy(), (-1, *LOGITS.shape[1:])) for output in reviewer.transform(make_input()[0])]
    np.testing.assert_allclose(np.concat(outputs), expected, atol=1e-5)

    nll = cb.evaluate(*make_input(), calibrator=reviewer).after["nll"]
    assert nll == pytest.approx(cb.evaluate(CASES, calibrator=reviewer).after["nll"], rel=1e-5)

    fitted = cb.Reviewer(cb.SpatialScaling()).fit(*make_input())
    np.testing.assert_allclose(fitted.transform(CASES), expected, atol=1e-3)
    np.testing.assert_allclose(get_volumes(fitted.review(make_input()[0])), get_volumes(reviewer.review(CASES)), 1e-2)


def test_cross_fit_keeps_each_cases_spacing():
    expected = cb.cross_fit(cb.SpatialScaling(), CASES, folds=2)
    probs = cb.cross_fit(cb.SpatialScaling(), make_tensor(LOGITS, AFFINES), LABELS, folds=2)
    np.testing.assert_allclose(probs, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (cb.Case(make_tensor(LOGITS[0], np.eye(4))), None),
        (cb.Case(make_tensor(LOGITS[0], AFFINES[0]), spacing=(3, 4, 5)), (3, 4, 5)),
        (cb.Case(make_tensor(LOGITS[0], np.eye(4)), make_tensor(LABELS[0], AFFINES[0])), (1, 1, 2)),
        (cb.Case(make_tensor(LOGITS[0, ..., 0], AFFINES[1])), (0.5, 1)),
        (cb.Case(make_tensor(LOGITS[0, ..., 0], np.diag([2.0, -3, 1]))), (2, 3)),
        (cb.Case(make_tensor(LOGITS[0], AFFINES[0], xyzt_units=np.uint8(3 + 8))), (0.001, 0.001, 0.002)),
        (cb.Case(make_tensor(LOGITS[0], AFFINES[0], xyzt_units="3")), (1, 1, 2)),
        (cb.Case(make_tensor(LOGITS[0], AFFINES[0], **{"space units": ["cm"] * 3})), (10, 10, 20)),
    ],
)
def test_spacing_source_and_unit(case, expected):
    assert BatchReader(labelled=False).batch(case).spacing == (expected and pytest.approx(expected))


def test_affine_count_must_match_case_count(reviewer):
    with pytest.raises(ValueError, match="2 affines with different spacings, but 10 cases"):
        reviewer.transform(make_tensor(LOGITS, AFFINES[:2]))
