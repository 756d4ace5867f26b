"""What every softmax calibrator promises."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from helpers import EVERY, METHODS, POINTWISE, each, nll, problem, raw_nll
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import calibrant as cb
from calibrant.softmax.estimator import method_of

SHAPE = (4, 3, 12, 14)
KEEPERS = [kind for kind in METHODS if method_of(kind()).keeps]
seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)


@each(EVERY)
def test_improves_held_out_nll_and_gives_probabilities(method):
    logits, labels = problem(SHAPE)
    fresh, fresh_labels = problem((20, *SHAPE[1:]), seed=1)
    calibrator = method().fit(logits, labels)
    probs = calibrator.transform(fresh)
    assert probs.shape == fresh.shape
    assert probs.dtype == np.float32
    np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-6)
    assert nll(probs, fresh_labels) < 0.92 * raw_nll(fresh, fresh_labels)
    np.testing.assert_allclose(softmax(calibrator.decision_function(fresh), axis=1), probs, atol=2e-6)
    np.testing.assert_array_equal(calibrator.predict_proba(fresh), probs)
    result = calibrator.result_
    assert result.converged
    assert result.passes >= 1
    assert result.nll_before == pytest.approx(raw_nll(logits, labels), rel=1e-5)
    assert result.nll_after == pytest.approx(nll(calibrator.transform(logits), labels), rel=1e-5)


@each(EVERY)
def test_what_stands_in_masked_and_ignored_voxels_is_irrelevant(method):
    logits, labels = problem(SHAPE)
    mask = np.random.default_rng(1).random(labels.shape) > 0.3
    labels[:, 0] = -100
    clean = method().fit(logits, labels, mask)
    dirty_logits, dirty_labels = np.where(mask[:, None], logits, np.nan), np.where(mask, labels, 77)
    probs = method().fit(dirty_logits, dirty_labels, mask).transform(dirty_logits, mask)
    np.testing.assert_allclose(probs, clean.transform(logits, mask), atol=1e-6)
    assert not probs.swapaxes(0, 1)[:, ~mask].any()
    logits[:, :, 0] = np.nan
    assert method().fit(logits, labels).result_.converged


@each(METHODS)
def test_accepts_every_kind_of_array_and_changes_none(method):
    logits, labels = problem(SHAPE)
    logits = torch.from_numpy(logits).bfloat16().float().numpy()
    expected = method().fit_transform(logits, labels)
    frozen = np.asfortranarray(logits)
    frozen.flags.writeable = False
    tensor = torch.tensor(logits, requires_grad=True)
    inputs = [
        (frozen, labels.astype(np.float32)),
        (logits.astype(">f8"), labels[:, None].astype(np.uint16)),
        (np.repeat(logits, 2, axis=3)[..., ::2], labels.tolist()),
        (logits.astype(np.float16), labels.astype(np.uint8)),
        (tensor, torch.from_numpy(labels)),
        (tensor.bfloat16(), torch.from_numpy(labels).byte()),
    ]
    for predictions, targets in inputs:
        probs = method().fit_transform(predictions, targets)
        assert isinstance(probs, torch.Tensor) == isinstance(predictions, torch.Tensor)
        assert not getattr(probs, "requires_grad", False)
        np.testing.assert_allclose(np.asarray(probs), expected, atol=3e-4)
    np.testing.assert_array_equal(tensor.detach().numpy(), logits)


@each(POINTWISE)
def test_a_weight_of_two_is_the_row_twice(method):
    logits, labels = problem()
    weight = np.random.default_rng(2).integers(0, 3, len(labels))
    weighted = method().fit(logits, labels, sample_weight=weight)
    repeated = method().fit(np.repeat(logits, weight, axis=0), np.repeat(labels, weight))
    np.testing.assert_allclose(weighted.transform(logits), repeated.transform(logits), atol=2e-4)


@each(POINTWISE)
@seeded
@given(cuts=st.lists(st.integers(0, 300), max_size=5))
def test_batches_of_any_sizes_give_the_same_fit(method, cuts):
    logits, labels = problem((300, 3))
    batches = list(zip(np.split(logits, sorted(cuts)), np.split(labels, sorted(cuts)), strict=True))
    batches.insert(1, (logits[:7], np.full(7, -100)))
    np.testing.assert_allclose(
        method().fit(iter(batches)).transform(logits), method().fit_transform(logits, labels), atol=2e-4
    )


@each(KEEPERS)
@seeded
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([2, 3, 5, 11]),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
    probs=st.booleans(),
)
def test_keeps_is_exact(method, seed, classes, dtype, probs):
    rng = np.random.default_rng(seed)
    logits, labels = problem((2, classes, 15, 15), seed, temperature=rng.choice([0.3, 3, 10]))
    hard = rng.normal(size=(1, classes, 50, 40)) * rng.choice([0.01, 1, 30], (50, 40))
    for _ in range(2):
        hard[:, rng.integers(classes)] = np.where(
            rng.random((50, 40)) < 0.6, hard.max(axis=1), hard[:, rng.integers(classes)]
        )
    logits, hard = (softmax(values, axis=1) if probs else values for values in (logits, hard))
    hard = hard.astype(dtype)
    hard = np.where(rng.random(hard.shape) < 0.5, np.nextafter(hard, np.zeros_like(hard)), hard)
    calibrator = method(input_type="probs" if probs else "logits").fit(logits, labels)
    for outputs in (calibrator.transform(hard), calibrator.decision_function(hard)):
        np.testing.assert_array_equal(outputs.argmax(axis=1), hard.argmax(axis=1))
        if method_of(calibrator).keeps == "order":
            assert not ((hard[:, :, None] > hard[:, None]) & (outputs[:, :, None] < outputs[:, None])).any()


@each(POINTWISE)
@seeded
@given(seed=st.integers(0, 999), classes=st.integers(2, 6))
def test_saved_floats_round_trip(method, tmp_path_factory, seed, classes):
    logits, labels = problem((200, classes), seed)
    path = tmp_path_factory.mktemp("saved") / "cal.json"
    (calibrator := method().fit(logits, labels)).save(path)
    np.testing.assert_array_equal(
        cb.load_calibrator(path).decision_function(logits), calibrator.decision_function(logits)
    )


@each([cb.TemperatureScaling, cb.OrderPreservingMatrixScaling, cb.SpatialScaling])
def test_threads_can_share_a_calibrator_and_keep_their_settings(method):
    logits, labels = problem((2, 4, 300, 300))
    before = threadpoolctl.threadpool_info(), torch.get_num_threads(), np.geterr()
    calibrator = method().fit(logits, labels)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(calibrator.transform, [logits] * 6))
    assert all(np.array_equal(result, calibrator.transform(logits)) for result in results)
    assert (threadpoolctl.threadpool_info(), torch.get_num_threads(), np.geterr()) == before


def test_data_frames_go_by_name_and_come_back_as_frames():
    logits, labels = problem((300, 3))
    frame = pd.DataFrame(logits, columns=["cat", "dog", "eel"], index=np.arange(300) + 7)
    calibrator = cb.MatrixScaling().fit(frame, frame.columns[labels])
    result = calibrator.transform(frame[["eel", "cat", "dog"]].assign(note="x"))
    assert list(result.columns) == ["eel", "cat", "dog", "note"]
    assert result.index.equals(frame.index)
    np.testing.assert_allclose(
        result[["cat", "dog", "eel"]], cb.MatrixScaling().fit_transform(logits, labels), atol=1e-6
    )
