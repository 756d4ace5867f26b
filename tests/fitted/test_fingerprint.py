"""Noticing that evaluation rows overlap with the fitting rows."""

import hashlib

import numpy as np
import pytest
from helpers import labelled, problem

import calibrant as cb
from calibrant.fitted.fingerprint import Fingerprint, of_rows

# Each returns (columns, rows) scores.
SAMPLERS = {
    "logits": lambda rng, count: rng.standard_normal((4, count)),
    "one_column": lambda rng, count: rng.random((1, count)),
    "float16": lambda rng, count: rng.standard_normal((1, count)).astype(np.float16),
    "two_decimals": lambda rng, count: rng.random((1, count)).round(2),
    "ten_votes": lambda rng, count: rng.binomial(10, 0.4, (1, count)) / 10,
    "three_values": lambda rng, count: rng.integers(0, 3, (1, count)) / 3,
    "constant": lambda rng, count: np.full((1, count), 0.25),
}


@pytest.mark.parametrize("kind", ["logits", "one_column", "float16"])
@pytest.mark.parametrize("row_count", [200, 3000])
def test_subsets_supersets_and_partial_overlaps_are_noticed(kind, row_count):
    rng = np.random.default_rng(0)
    scores = SAMPLERS[kind](rng, row_count)
    saved = of_rows(scores).saved()
    shuffled = rng.permutation(scores, axis=1)
    fresh = SAMPLERS[kind](rng, 4 * row_count)
    assert of_rows(shuffled[:, : row_count // 5]).overlaps(saved)
    assert of_rows(np.hstack([fresh, shuffled])).overlaps(saved)
    assert of_rows(np.hstack([fresh[:, : row_count // 2], shuffled[:, ::2]])).overlaps(saved)


@pytest.mark.parametrize("kind", ["two_decimals", "ten_votes"])
def test_tied_scores_less_one_row_are_noticed(kind):
    rng = np.random.default_rng(0)
    scores = SAMPLERS[kind](rng, 1000)
    assert of_rows(rng.permutation(scores, axis=1)[:, 1:]).overlaps(of_rows(scores).saved())


@pytest.mark.parametrize("kind", SAMPLERS)
def test_fresh_rows_are_rarely_reported_as_overlapping(kind):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for fitting_count, evaluation_count in [(300, 300), (2000, 50), (50, 2000), (20, 20)] * 25:
        saved = of_rows(SAMPLERS[kind](rng, fitting_count)).saved()
        false_positive_count += of_rows(SAMPLERS[kind](rng, evaluation_count)).overlaps(saved)
    assert false_positive_count <= 1


@pytest.mark.parametrize("kind", ["one_column", "float16"])
def test_saved_sketch_is_small_and_independent_of_batching(kind):
    scores = SAMPLERS[kind](np.random.default_rng(0), 50_000)
    merged = sum(map(of_rows, np.array_split(scores[:, ::-1], 7, axis=1)), Fingerprint())
    assert merged.saved() == of_rows(scores).saved()
    assert len(merged.saved()[0]) < 2000


def test_checksum_of_formats_1_and_2_is_recognized():
    scores = SAMPLERS["logits"](np.random.default_rng(0), 100).astype(np.float32)
    checksum = sum(scores.view(np.uint32).ravel().tolist()) % 2**32
    saved = [hashlib.blake2b(f"400 {checksum}".encode(), digest_size=6).hexdigest()]
    assert of_rows(scores[:, ::-1]).overlaps(saved)
    assert not of_rows(scores + 1).overlaps(saved)


@pytest.mark.parametrize(
    ("method", "generate_data"),
    [(cb.TemperatureScaling, problem), (cb.AutoCalibrator, problem), (cb.PerLabelCalibration, labelled)],
)
def test_evaluate_warns_on_fitting_rows_less_one(method, generate_data, tmp_path):
    predictions, targets = generate_data()
    method().fit(predictions, targets).save(tmp_path / "calibrator.json")
    calibrator = cb.load_calibrator(tmp_path / "calibrator.json")
    with pytest.warns(cb.CalibrationWarning, match="fitted on this same data"):
        assert cb.evaluate(predictions[1:], targets[1:], calibrator).self_graded
    assert not cb.evaluate(*generate_data(seed=1), calibrator).self_graded


def test_complementary_masks_do_not_overlap():
    logits, labels = problem()
    mask = np.arange(len(labels)) % 2 == 0
    calibrator = cb.TemperatureScaling().fit(logits, labels, mask=mask)
    assert not cb.evaluate(logits, labels, calibrator, mask=~mask).self_graded
