"""Seeded properties: every method is bounded and robust to one row, and the default does no harm."""

import numpy as np
import pytest
import torch
from helpers import EVERY, POINTWISE, draw, each, nll, raw_nll
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import calibrant as cb

pytestmark = pytest.mark.filterwarnings("ignore:No target has class")
ROW_METHODS = [*POINTWISE, cb.AutoCalibrator]
FLOAT32_MIN = np.finfo(np.float32).min
MASK_VALUES = [-np.inf, FLOAT32_MIN, -1e9, -1e4]
MAX_RATIO_TO_RAW = 1.03
MAX_RATIO_TO_TEMPERATURE = 1.1
seeds = st.integers(0, 10**6)


def run_examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def make_rows(row_count, class_count, seed, temperature=2.0):
    """Return overconfident logits whose classes interact, so that matrix methods learn off-diagonal weights."""
    rng = np.random.default_rng(seed)
    true_logits = 2.5 * rng.standard_normal((row_count, class_count))
    logits = temperature * (true_logits + 0.15 * np.roll(true_logits, 1, axis=1))
    return logits.astype(np.float32), draw(true_logits, rng)


def make_scans(case_count, seed):
    """Return logits and labels of two discs on a background, with overconfident errors at their boundaries."""
    rng = np.random.default_rng(seed)
    grid = np.indices((40, 64))
    depths = np.zeros((case_count, 3, 40, 64))
    for case_index, organ in np.ndindex(case_count, 2):
        centre = rng.normal([20, 16 + 32 * organ], 2).reshape(2, 1, 1)
        depths[case_index, organ + 1] = rng.normal(9, 0.5) - np.hypot(*(grid - centre))
    noise = 4 * ndimage.gaussian_filter(rng.standard_normal(depths.shape), (0, 0, 1.5, 1.5))
    logits = 4 * (depths.clip(-3, 3) + noise + 0.3 * rng.standard_normal(depths.shape))
    return logits.astype(np.float32), depths.argmax(axis=1)


def make_data(method, seed):
    return make_rows(2000, 3, seed) if method in ROW_METHODS else make_scans(8, seed)


def compute_nll(calibrator, logits, labels):
    return nll(calibrator.transform(logits), labels)


def check_no_harm(train, test):
    default_nll = compute_nll(cb.AutoCalibrator().fit(*train), *test)
    assert default_nll <= MAX_RATIO_TO_RAW * raw_nll(*test)
    assert default_nll <= MAX_RATIO_TO_TEMPERATURE * compute_nll(cb.TemperatureScaling().fit(*train), *test)


@run_examples(40)
@given(st.sampled_from(ROW_METHODS), st.sampled_from(MASK_VALUES), st.integers(3, 6), seeds)
def test_class_masked_at_transform_has_zero_probability_and_spares_the_others(method, mask_value, class_count, seed):
    calibrator = method().fit(*make_rows(1500, class_count, seed))
    logits, labels = make_rows(2000, class_count, seed + 1)
    is_present = labels != 1
    logits[:, 1] = mask_value
    probs = calibrator.transform(logits[is_present])
    assert not probs[:, 1].any()
    assert nll(probs, labels[is_present]) <= raw_nll(logits[is_present], labels[is_present])


@run_examples(40)
@given(
    st.sampled_from(ROW_METHODS),
    st.sampled_from(["true class", "other class", "offset", "scale"]),
    st.sampled_from([200.0, 1e4, 1e30]),
    st.sampled_from([2, 5]),
    seeds,
)
def test_one_extreme_row_does_not_decide_the_fit(method, corruption, magnitude, class_count, seed):
    logits, labels = make_rows(1000, class_count, seed)
    test = make_rows(3000, class_count, seed + 1)
    clean_nll = compute_nll(method().fit(logits, labels), *test)
    row = np.flatnonzero(logits.argmax(axis=1) != labels)[0]
    if corruption == "true class":
        logits[row, labels[row]] = -magnitude
    elif corruption == "other class":
        logits[row, labels[row] - 1] = magnitude
    elif corruption == "offset":
        logits[row] += magnitude
    else:
        logits[row] *= magnitude
    assert compute_nll(method().fit(logits, labels), *test) <= 1.02 * clean_nll


@each(POINTWISE)
def test_offset_beyond_the_fitted_range_is_not_extrapolated(method):
    calibrator = method().fit(*make_rows(1500, 4, 0))
    logits, labels = make_rows(2000, 4, 1)
    for offset in (-1e4, 1e4):
        assert compute_nll(calibrator, logits + np.float32(offset), labels) < raw_nll(logits, labels)


@each(EVERY)
def test_mask_constants_give_the_same_fit_as_minus_infinity(method):
    logits, labels = make_data(method, 0)
    test_logits, test_labels = make_data(method, 1)
    is_masked = np.random.default_rng(0).random(logits.shape) < 0.3
    np.put_along_axis(is_masked, labels[:, None], False, axis=1)
    calibrators = [method().fit(np.where(is_masked, value, logits), labels) for value in (-np.inf, FLOAT32_MIN)]
    np.testing.assert_allclose(*(calibrator.transform(test_logits) for calibrator in calibrators), atol=1e-6)
    assert compute_nll(calibrators[0], test_logits, test_labels) < raw_nll(test_logits, test_labels)

    masked_logits = np.where(is_masked, -np.inf, logits)
    probs = calibrators[0].transform(masked_logits)
    assert not probs[is_masked].any()
    tensor = torch.tensor(masked_logits, requires_grad=True)
    module_probs = calibrators[0].to_torch()(tensor)
    np.testing.assert_allclose(module_probs.detach(), probs, atol=1e-5)
    module_probs[:, 0].sum().backward()
    assert tensor.grad.isfinite().all()


@pytest.mark.parametrize("method", [cb.TemperatureScaling, cb.ArgmaxPreservingMatrixScaling, cb.AutoCalibrator])
@pytest.mark.parametrize("case_count", [8, 25])
def test_one_extreme_voxel_does_not_decide_the_fit(method, case_count):
    logits, labels = make_scans(case_count, 0)
    test = make_scans(4, 1)
    clean = method().fit(logits, labels)
    logits[0, labels[0, 5, 5], 5, 5] = -1e4
    corrupt = method().fit(logits, labels)
    assert compute_nll(corrupt, *test) <= 1.02 * compute_nll(clean, *test)
    expected_nll = cb.negative_log_likelihood(corrupt.transform(logits), labels)
    assert corrupt.result_.nll_after == pytest.approx(expected_nll, rel=0.05)


def test_zero_probability_unseen_in_the_fit_is_not_extrapolated():
    logits, labels = make_rows(3000, 4, 0)
    calibrator = cb.MatrixScaling(input_type="probs").fit(softmax(logits, axis=1), labels)
    is_present = labels != 1
    logits[:, 1] = -np.inf
    masked_nll = compute_nll(calibrator, softmax(logits[is_present], axis=1), labels[is_present])
    assert masked_nll < 0.9 * raw_nll(logits[is_present], labels[is_present])


@each(POINTWISE)
def test_binary_ranking_is_kept_beyond_the_fitted_range(method):
    logits, labels = make_rows(2000, 2, 0)
    scores = np.linspace(-300, 300, 601)
    calibrated = method().fit(logits[:, 1] - logits[:, 0], labels).decision_function(scores)
    assert (np.diff(calibrated) >= 0).all()


@pytest.mark.parametrize("floor", [1e-15, 1e-30])
def test_finite_floor_that_holds_many_true_classes_is_data(floor):
    rng = np.random.default_rng(0)
    logits, labels = make_rows(2400, 4, 0, temperature=1)
    votes = rng.multinomial(3, softmax(logits.astype(float), axis=1)) / 3
    floored = np.log(votes + floor)
    calibrator = cb.AutoCalibrator().fit(floored[:400], labels[:400])
    assert compute_nll(calibrator, floored[400:], labels[400:]) < 0.4 * raw_nll(floored[400:], labels[400:])


@pytest.mark.parametrize("class_count", [2, 10])
def test_finite_mask_in_most_rows_gives_the_same_temperature_as_minus_infinity(class_count):
    logits, labels = make_rows(3000, class_count, 0)
    is_decided = np.arange(3000) % 10 > 0
    is_masked = is_decided[:, None] & (np.arange(class_count) != labels[:, None])
    labels[1] = (labels[1] + 1) % class_count
    finite, infinite = (
        cb.TemperatureScaling().fit(np.where(is_masked, value, logits), labels) for value in (-1e4, -np.inf)
    )
    assert finite.temperature_ == pytest.approx(infinite.temperature_, rel=1e-4)


def test_fit_reports_masked_true_classes_and_its_advice_works():
    logits, labels = make_rows(1500, 5, 0)
    logits[logits < np.sort(logits, axis=1)[:, -2:-1]] = -np.inf
    masked_fraction = np.isinf(logits[np.arange(1500), labels]).mean()
    with pytest.warns(cb.CalibrationWarning, match="input_type='probs'"):
        calibrator = cb.AutoCalibrator().fit(logits, labels)
    assert f"{masked_fraction:.2%} of the rows" in calibrator.summary()
    probs = softmax(logits, axis=1)
    assert compute_nll(cb.AutoCalibrator(input_type="probs").fit(probs, labels), probs, labels) < 1


def test_many_underconfident_rows_with_few_errors_are_sharpened():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=20_000)
    scores = (2 * labels - 1) * rng.normal(0.85, 0.15, 20_000)
    labels[:3] = 1 - labels[:3]
    probs = cb.TemperatureScaling().fit(scores, labels).transform(scores)
    assert cb.negative_log_likelihood(probs, labels) < 0.01


def test_row_with_every_class_masked_is_rejected():
    logits, labels = make_rows(100, 3, 0)
    logits[7] = -np.inf
    with pytest.raises(ValueError, match="every class is -inf"):
        cb.TemperatureScaling().fit(logits, labels)


def test_upsampled_logits_may_be_minus_infinity():
    logits, labels = make_scans(4, 0)
    calibrator = cb.AutoCalibrator().fit(logits, labels)
    coarse_logits = logits[0, :, ::2, ::2].copy()
    coarse_logits[2] = -np.inf
    probs = calibrator.transform(cb.Case(coarse_logits, size=labels.shape[1:]))
    assert not probs[2].any()
    np.testing.assert_allclose(probs.sum(axis=0), 1, atol=1e-6)


@run_examples(60)
@given(
    st.sampled_from(["few", "easy", "duplicated", "easy and duplicated"]),
    st.sampled_from([60, 100, 300]),
    st.sampled_from([2, 4, 10]),
    st.sampled_from([0.6, 1.0, 2.0]),
    seeds,
)
def test_default_does_no_harm_on_rows(situation, row_count, class_count, temperature, seed):
    logits, labels = make_rows(row_count, class_count, seed, temperature)
    indices = np.arange(row_count)
    if "easy" in situation:
        indices = np.flatnonzero(logits.argmax(axis=1) == labels)
    if "duplicated" in situation:
        indices = np.random.default_rng(seed).permutation(indices.repeat(5))
    check_no_harm((logits[indices], labels[indices]), make_rows(5000, class_count, seed + 1, temperature))


@run_examples(16)
@given(
    st.sampled_from(["familiar", "one missed", "both missed", "invented", "blurred", "noisy"]),
    st.sampled_from([2, 6, 25]),
    seeds,
)
def test_default_does_no_harm_on_scans(situation, case_count, seed):
    logits, labels = make_scans(4, seed + 1)
    if situation == "one missed":
        logits[:, 1] = np.minimum(logits[:, 1], -10)
    elif situation == "both missed":
        logits[:, 1:] = np.minimum(logits[:, 1:], -10)
    elif situation == "invented":
        logits[:, 2, :, 36:] = 10
    elif situation == "blurred":
        logits = 2 * ndimage.gaussian_filter(logits, (0, 0, 6, 6))
    elif situation == "noisy":
        logits += 5 * np.random.default_rng(seed).standard_normal(logits.shape, np.float32)
    check_no_harm(make_scans(case_count, seed), (logits, labels))


@each(EVERY)
def test_data_without_errors_does_not_sharpen(method):
    logits, _ = make_data(method, 0)
    test = make_data(method, 1)
    assert compute_nll(method().fit(logits, logits.argmax(axis=1)), *test) <= MAX_RATIO_TO_RAW * raw_nll(*test)


def test_default_on_few_rows_is_near_the_maximum_likelihood_temperature():
    test_logits, test_labels = make_rows(5000, 10, 99)
    ratios = []
    for seed in range(12):
        logits, labels = make_rows(100, 10, seed)
        slope = minimize_scalar(lambda slope, z=logits, y=labels: raw_nll(slope * z, y), bounds=(0.01, 5)).x
        default_nll = compute_nll(cb.AutoCalibrator().fit(logits, labels), test_logits, test_labels)
        ratios.append(default_nll / nll(np.exp(log_softmax(slope * test_logits, axis=1)), test_labels))
    assert max(ratios) < 1.03


def test_fallback_weight_follows_the_whole_case(monkeypatch):
    calibrator = cb.SpatialScaling().fit(*make_scans(25, 0))
    logits, _ = make_scans(2, 1)
    familiar_probs = calibrator.transform(logits)
    logits[1, 2, :, 32:] = -20
    probs = calibrator.transform(logits)
    np.testing.assert_allclose(probs[0], familiar_probs[0], atol=1e-6)
    # The left disc is beyond the neighbourhood of the missed one, and still gets the fallback.
    assert abs(probs[1, ..., :14] - familiar_probs[1, ..., :14]).max() > 0.05
    np.testing.assert_allclose(calibrator.to_torch()(torch.tensor(logits)), probs, atol=1e-5)
    monkeypatch.setattr("calibrant.softmax.spatial.neighbourhood._PIECE_NUMBERS", 3000)
    np.testing.assert_allclose(calibrator.transform(logits), probs, atol=2e-5)


def test_class_that_is_often_absent_triggers_no_fallback():
    logits, labels = make_scans(20, 0)
    logits[::4, 2] = -20
    labels[::4] *= labels[::4] != 2
    calibrator = cb.SpatialScaling().fit(logits, labels)
    with_class = calibrator.transform(logits[1:2])
    logits[1, 2, :, 32:] = -20
    np.testing.assert_allclose(calibrator.transform(logits[1:2])[..., :14], with_class[..., :14], atol=1e-5)
