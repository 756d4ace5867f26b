"""A generator may overwrite what it has yielded, even if that is read-only or a memory map."""

import numpy as np
import pytest
from distributed import Client
from helpers import problem
from scipy.special import softmax

import calibrant as cb

LOGITS, LABELS = problem((12, 3, 10, 12))
WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, len(LOGITS))


def create_read_only_view(array, path):
    buffer = array.copy()
    view = buffer.view()
    view.flags.writeable = False
    return buffer, view


def create_scratch_file(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r+"), np.load(path, mmap_mode="r")


def create_writable_array(array, path):
    buffer = array.copy()
    return buffer, buffer


@pytest.fixture(params=[create_read_only_view, create_scratch_file, create_writable_array])
def generate_batches(request, tmp_path):
    def generate(*arrays):
        pairs = [request.param(array[:1], tmp_path / f"{index}.npy") for index, array in enumerate(arrays)]
        for case_index in range(len(arrays[0])):
            for array, (buffer, _) in zip(arrays, pairs, strict=True):
                buffer[0] = array[case_index]
            yield tuple(view for _, view in pairs)

    return generate


@pytest.mark.parametrize("memory", [0, "1GB"])
def test_fit_matches_the_stacked_arrays(generate_batches, memory):
    arrays = (LOGITS, LABELS, LOGITS[:, 0] > -4, WEIGHTS)
    expected = cb.TemperatureScaling().fit(*arrays).temperature_
    actual = cb.TemperatureScaling().fit(generate_batches(*arrays), memory=memory).temperature_
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("max_copy_bytes", [0, 10**9])
def test_single_pass_metric_matches_the_closed_form(generate_batches, max_copy_bytes, monkeypatch):
    monkeypatch.setattr("calibrant.engine.dataset._MAX_MEMORY_MAP_COPY_BYTES", max_copy_bytes, raising=False)
    probs = softmax(LOGITS, axis=1)
    expected = -np.log(np.take_along_axis(probs, LABELS[:, None], axis=1)).mean()
    assert cb.negative_log_likelihood(generate_batches(probs, LABELS)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"calibrator": cb.TemperatureScaling(), "cross_fit": 2}], ids=["raw", "folds"])
def test_evaluate_matches_the_stacked_arrays(generate_batches, options):
    expected = cb.evaluate(LOGITS, LABELS, **options).before["nll"]
    assert cb.evaluate(generate_batches(LOGITS, LABELS), **options).before["nll"] == pytest.approx(expected, rel=1e-5)


def test_fit_on_dask_matches_the_stacked_arrays(generate_batches):
    expected = cb.TemperatureScaling().fit(LOGITS, LABELS).temperature_
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        actual = cb.TemperatureScaling().fit(generate_batches(LOGITS, LABELS), client=client).temperature_
    assert actual == pytest.approx(expected, rel=1e-4)


def test_transform_outputs_outlive_the_buffer(generate_batches):
    calibrator = cb.TemperatureScaling().fit(LOGITS, LABELS)
    outputs = list(calibrator.transform(generate_batches(LOGITS)))
    np.testing.assert_allclose(np.concat(outputs), calibrator.transform(LOGITS), atol=1e-6)


@pytest.mark.parametrize("target_dtype", [bool, np.int8, np.uint8, np.float32])
def test_auc_accumulator_copies_every_array(generate_batches, target_dtype):
    rng = np.random.default_rng(0)
    scores = rng.random((5, 40, 1), np.float32)
    targets = (rng.random(scores.shape) < scores).astype(target_dtype)
    weights = rng.random((5, 40), np.float32)
    accumulator = cb.MultilabelAUC()
    for batch in generate_batches(targets, scores, weights):
        accumulator.update(*(array[0] for array in batch))
    expected = cb.multilabel_auc(targets.reshape(-1, 1), scores.reshape(-1, 1), sample_weight=weights.ravel())[0]
    assert accumulator.compute()[0] == pytest.approx(expected)
