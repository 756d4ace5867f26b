"""Small inputs with known answers, and the errors."""

import math

import numpy as np
import pytest
from helpers import EVERY, POINTWISE, draw, each, nll, plain, problem, raw_nll
from scipy.special import softmax

import calibrant as cb

THREE_IN_FOUR = np.tile([1, 1, 1, 0], 1000)


def test_the_closed_form_temperature():
    logits = np.tile([0.0, 10.0], (4000, 1))
    assert plain(cb.TemperatureScaling).fit(logits, THREE_IN_FOUR).temperature_ == pytest.approx(
        10 / math.log(3), rel=1e-5
    )
    assert cb.TemperatureScaling().fit(logits, THREE_IN_FOUR).temperature_ == pytest.approx(10 / math.log(3), rel=5e-3)
    assert cb.TemperatureScaling().fit(logits * math.log(3) / 10, THREE_IN_FOUR).temperature_ == pytest.approx(
        1, rel=1e-5
    )


@each(POINTWISE)
@pytest.mark.parametrize("factor", [1e4, 1e-3])
def test_calibrated_logits_come_back_from_any_scale(method, factor):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((20_000, 3))
    probs = method().fit_transform(logits * factor, draw(logits, rng))
    assert np.abs(probs - softmax(logits, axis=1)).mean() < 0.008


@each([cb.TemperatureScaling, cb.ArgmaxPreservingMatrixScaling])
@pytest.mark.parametrize("settings", [{}, {"lambda_reg": 0}])
def test_labels_against_the_logits(method, settings):
    logits, _ = problem((2000, 3))
    with pytest.warns(cb.CalibrationWarning, match="worse than chance"):
        calibrator = method(**settings).fit(logits, logits.argmin(axis=1))
    assert 0 < getattr(calibrator, "temperature_", 1) < math.inf
    np.testing.assert_array_equal(calibrator.transform(logits).argmax(axis=1), logits.argmax(axis=1))


@each([*POINTWISE, cb.AutoCalibrator])
@pytest.mark.parametrize(("classes", "scale"), [(2, 10), (4, 18), (10, 27)])
@pytest.mark.filterwarnings("ignore:No target has class")
def test_fifty_lucky_rows_do_no_harm(method, classes, scale):
    rng = np.random.default_rng(classes)
    logits = scale * rng.standard_normal((30_000, classes))
    labels = draw(logits, rng)
    right = np.flatnonzero(labels == logits.argmax(axis=1))
    assert 0.95 < len(right) / len(labels) < 0.97
    for rows in right[:250].reshape(5, 50):
        assert nll(method().fit(logits[rows], labels[rows]).transform(logits), labels) < 1.2 * raw_nll(logits, labels)


@each([*POINTWISE, cb.AutoCalibrator])
@pytest.mark.filterwarnings("ignore:No target has class")
def test_few_rows_of_many_classes_do_no_harm(method):
    rng = np.random.default_rng(0)
    logits = 4 * rng.standard_normal((3000, 40))
    labels = draw(logits, rng)
    assert nll(method().fit(logits[:50], labels[:50]).transform(logits), labels) < 1.1 * raw_nll(logits, labels)


@each([*POINTWISE, cb.AutoCalibrator])
def test_an_absent_class_keeps_its_standing(method):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((8000, 4))
    labels = draw(logits, rng)
    rows = np.flatnonzero(labels[:4000] != 2)
    with pytest.warns(cb.CalibrationWarning, match="class 2"):
        calibrator = method().fit(logits[rows], labels[rows])
    assert nll(calibrator.transform(logits[4000:]), labels[4000:]) < 1.03 * raw_nll(logits[4000:], labels[4000:])
    assert calibrator.result_.nll_after == pytest.approx(
        nll(calibrator.transform(logits[rows]), labels[rows]), rel=1e-4
    )


def test_cmsop_keeps_the_order_of_vanishing_classes():
    probs = cb.OrderPreservingMatrixScaling().fit(*problem()).transform([[0, -40, -50, -45]])[0]
    assert probs[0] > probs[1] > probs[3] > probs[2]


@each(POINTWISE)
def test_one_hot_probabilities_give_a_finite_fit(method):
    rng = np.random.default_rng(0)
    predicted = rng.integers(0, 3, 3000)
    labels = np.where(rng.random(3000) < 0.85, predicted, rng.integers(0, 3, 3000))
    probs = method(input_type="probs").fit_transform(np.eye(3)[predicted], labels)
    assert probs.max(axis=1).mean() == pytest.approx((predicted == labels).mean(), abs=0.005)


@each(POINTWISE)
def test_rounded_probabilities_fit_as_well_as_exact_ones(method):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((20_000, 4))
    labels, exact = draw(logits / 1.5, rng), softmax(logits, axis=1)
    assert (exact.round(2)[np.arange(len(labels)), labels] == 0).any()
    rounded, unrounded = (
        nll(method(input_type="probs").fit_transform(probs, labels), labels) for probs in (exact.round(2), exact)
    )
    assert rounded < 1.01 * unrounded


def test_rounding_may_explain_a_large_miss_and_the_floor_makes_no_ties():
    logits, labels = problem((3000, 100), scale=1.5)
    probs = softmax(logits, axis=1).round(2)
    assert probs.sum(axis=1).min() < 0.9
    later = np.zeros((1, 100))
    later[0, :4] = 1 - 1e-4, 1e-4, 1e-9, 1e-60
    result = cb.TemperatureScaling(input_type="probs").fit(probs, labels).transform(later)[0]
    assert (np.diff(result[:5]) < 0).all()


def test_a_class_that_is_switched_off_by_a_huge_negative_logit():
    logits, labels = problem((2000, 3))
    padded = np.c_[logits, np.full(2000, -1e9)]
    with pytest.warns(cb.CalibrationWarning, match="class 3"):
        temperature = cb.TemperatureScaling().fit(padded, labels).temperature_
    assert temperature == pytest.approx(cb.TemperatureScaling().fit(logits, labels).temperature_, rel=1e-4)


@each([cb.TemperatureScaling, cb.MatrixScaling, cb.AutoCalibrator])
def test_weights_that_sum_to_one_are_like_none(method):
    logits, labels = problem()
    weighted = method().fit(logits, labels, sample_weight=np.full(600, 1 / 600))
    np.testing.assert_allclose(weighted.transform(logits), method().fit_transform(logits, labels), atol=1e-4)


def test_msc_ignores_a_constant_added_to_the_logits():
    logits, labels = problem()
    calibrator = cb.TranslationInvariantMatrixScaling().fit(logits, labels)
    np.testing.assert_allclose(calibrator.transform(logits + 17), calibrator.transform(logits), atol=1e-5)


def test_two_channel_from_binary():
    assert cb.two_channel_from_binary(np.full((1, 1, 1), 3.0)).tolist() == [[[0], [3]]]
    with pytest.raises(ValueError, match=r"\(B, 1, \*spatial\)"):
        cb.two_channel_from_binary(np.zeros((4, 2)))


LOGITS, LABELS = problem((60, 3))


def changed(array, value):
    array = array.astype(np.float64)
    array.flat[4] = value
    return array


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, (LOGITS, changed(LABELS, 255)), "value 255.*3 classes.*ignore_index=255"),
        ({}, (LOGITS, -LABELS), "value -[12]"),
        ({}, (LOGITS, changed(LABELS, 0.5)), "whole.*0.5"),
        ({}, (changed(LOGITS, np.nan), LABELS), "predictions.*NaN"),
        ({}, (changed(LOGITS, np.inf), LABELS), r"predictions.*\+inf"),
        ({}, (changed(LOGITS, 1e300), LABELS), "float32"),
        ({}, (softmax(LOGITS, axis=1), LABELS), "input_type"),
        ({}, (softmax(LOGITS, axis=1).round(2), LABELS), "input_type"),
        ({}, (cb.two_channel_from_binary(softmax(LOGITS, axis=1)[:, :1]), LABELS > 0), "input_type"),
        ({"input_type": "probs"}, (LOGITS, LABELS), "input_type"),
        ({"input_type": "probs"}, (0.9 * softmax(LOGITS, axis=1), LABELS), "sums to 0.9"),
        ({"input_type": "prob"}, (LOGITS, LABELS), "input_type must be one of"),
        ({}, (np.zeros((2, 1, 4, 4)), np.zeros((2, 4, 4))), "two_channel_from_binary"),
        ({}, (np.zeros((2, 4, 5, 3)), np.zeros((2, 4, 5))), "class axis must be axis 1"),
        ({}, (LOGITS, LABELS[:-1]), r"targets has shape \(59,\)"),
        ({}, (LOGITS, LABELS, np.ones(3)), "mask has shape"),
        ({}, (LOGITS, LABELS, np.zeros(60, bool)), "no valid row"),
        ({}, (LOGITS[:0], LABELS[:0]), "no valid row"),
        ({}, (LOGITS, LABELS, None, -np.ones(60)), "sample_weight.*-1"),
        ({}, (LOGITS, LABELS, None, None, [1, 2]), "groups has 2"),
        ({}, (LOGITS,), "targets is missing"),
        ({}, ("logits/", "labels/"), "read_cases"),
        ({}, (iter(()),), "empty"),
        ({}, ([{"image": 1}],), "dict"),
        ({}, ([cb.Case(LOGITS.T, LABELS), cb.Case(LOGITS.T[:2], LABELS, name="b")],), "b: .*2 classes"),
        ({}, ([cb.Case(LOGITS.T, LABELS, name="a"), cb.Case(LOGITS.T, LABELS + 5, name="b")],), "^b: targets"),
        ({}, (np.broadcast_to(0.0, (2, 70_000)), [0, 1]), "limit of 65,536"),
        ({"device": "gpu"}, (LOGITS, LABELS), "device must be"),
        ({"device": "cuda:99"}, (LOGITS, LABELS), "no such GPU"),
    ],
)
@each([cb.MatrixScaling, cb.AutoCalibrator])
def test_errors_name_their_cause(method, settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        method(**settings).fit(*arguments)


def test_too_many_parameters_are_refused():
    with pytest.raises(ValueError, match="parameters for 1,000 classes"):
        cb.ArgmaxPreservingMatrixScaling().fit(np.zeros((2, 1000)), [0, 1])


@each(EVERY)
def test_transform_checks_its_input(method):
    logits, labels = problem((2, 3, 9, 9))
    calibrator = method().fit(logits, labels)
    for bad, message in (
        (logits[:, :2], "2 classes.*has 3"),
        (changed(logits, np.nan), "NaN"),
        (softmax(logits, axis=1), "input_type"),
    ):
        with pytest.raises(ValueError, match=message):
            calibrator.transform(bad)
    assert calibrator.transform(logits[:0]).shape == (0, 3, 9, 9)
