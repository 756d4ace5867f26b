"""Public calls leave the process's state and the caller's arrays as they found them, and keep no view of those."""

import copy
import functools
import gc
import importlib
import logging
import os
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
import threadpoolctl
import torch
from helpers import labelled, problem, volumes
from matplotlib import pyplot
from PIL import Image
from scipy.special import softmax

import calibrant as cb
from calibrant.core.errors import RareLabelWarning, ignore_library_warnings, suppress_warnings, warn
from calibrant.demo import synthetic
from calibrant.engine.threads import run_all
from calibrant.softmax.neural.training import train_side_by_side

TIMEOUT_SECONDS = 60
# Importing these adds their own warning filters and environment variables, whoever imports them.
for module_name in ("scipy.stats", "torch._dynamo"):
    importlib.import_module(module_name)


def read_process_state():
    return {
        "numpy errors": np.geterr(),
        "numpy printing": np.get_printoptions(),
        "numpy generator": [np.asarray(entry).tolist() for entry in np.random.get_state()],
        "python generator": random.getstate(),
        "torch generator": torch.get_rng_state().tolist(),
        "torch modes": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "thread pools": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "warnings": (list(warnings.filters), warnings.showwarning),
        "rcParams": {name: value for name, value in matplotlib.rcParams.copy().items() if name != "backend"},
        "backend": matplotlib.get_backend(auto_select=False),
        "figures": pyplot.get_fignums(),
        "pillow": Image.MAX_IMAGE_PIXELS,
        "environment": dict(os.environ),
        "directory": os.getcwd(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "collector": (gc.isenabled(), gc.get_threshold()),
    }


def create_arrays():
    arrays = {}
    arrays["logits"], arrays["labels"] = problem()
    arrays["probs"] = softmax(arrays["logits"], axis=1)
    arrays["weights"] = np.linspace(0.5, 2, len(arrays["labels"]), dtype=np.float32)
    arrays["prevalence"] = np.array([0.1, 0.2, 0.3, 0.4])
    arrays["scans"], arrays["scan_labels"] = volumes((24, 28), 10)
    arrays["mask"] = arrays["scans"][:, 1] < 9
    arrays["scores"], arrays["targets"] = labelled(400, 2)
    arrays["model_scores"], arrays["outcome"] = synthetic.models(400, 3, 0)
    return arrays


# Each workflow returns a function that computes a result from what the workflow has kept.


def run_rows(arrays, directory):
    calibrator = cb.VectorScaling().fit(arrays["logits"], arrays["labels"], sample_weight=arrays["weights"])
    calibrator = calibrator.with_prevalence(arrays["prevalence"])
    calibrator.transform(torch.from_numpy(arrays["logits"]))
    calibrator.to_torch()(torch.from_numpy(arrays["logits"]))
    cb.MatrixScaling(input_type="probs", device="cpu:0").fit_transform(arrays["probs"], arrays["labels"])
    return lambda: [*calibrator.transform(problem(seed=1)[0]).ravel(), *calibrator.prevalence_.values()]


def run_scans(arrays, directory):
    reviewer = cb.Reviewer().fit(arrays["scans"], arrays["scan_labels"], arrays["mask"])
    reviewer.review(arrays["scans"])
    reviewer.transform(arrays["scans"], arrays["mask"])
    return lambda: reviewer.transform(volumes((24, 28), 1, seed=50)[0])


def run_network(arrays, directory):
    calibrator = cb.NeuralScaling(steps=4).fit(arrays["scans"], arrays["scan_labels"], images=arrays["scans"])
    logits, _ = volumes((24, 28), 1, seed=50)
    return lambda: calibrator.transform(logits, images=logits)


def run_labels(arrays, directory):
    calibrator = cb.PerLabelCalibration("auto").fit(arrays["scores"], arrays["targets"])
    calibrator.predict(arrays["scores"])
    cb.multilabel_auc(arrays["targets"], arrays["scores"])
    return lambda: calibrator.transform(labelled(50, 2, seed=1)[0])


def run_blend(arrays, directory):
    blend = cb.Blend().fit(dict(zip("abc", arrays["model_scores"].T, strict=True)), arrays["outcome"])
    return lambda: blend.transform(dict(zip("abc", synthetic.models(50, 3, 1)[0].T, strict=True)))


def run_report(arrays, directory):
    result = cb.evaluate(arrays["logits"], arrays["labels"], calibrator=cb.TemperatureScaling(), cross_fit=2)
    cb.write_report(result, directory / "report.html")
    return result.to_json


def run_files(arrays, directory):
    for name in ("logits", "labels"):
        (directory / name).mkdir()
    for index, (logits, labels) in enumerate(zip(arrays["scans"], arrays["scan_labels"], strict=True)):
        np.save(directory / f"logits/case_{index}.npy", logits)
        Image.fromarray(labels).save(directory / f"labels/case_{index}.png")
    calibrator = cb.TemperatureScaling().fit(cb.read_cases(directory / "logits", directory / "labels"))
    cb.apply_cases(calibrator, directory / "logits", directory / "calibrated")
    np.testing.assert_array_equal(np.load(directory / "logits/case_0.npy"), arrays["scans"][0])
    return lambda: calibrator.temperature_


@pytest.mark.filterwarnings("ignore::calibrant.CalibrationWarning")
@pytest.mark.parametrize("run", [run_rows, run_scans, run_network, run_labels, run_blend, run_report, run_files])
def test_workflow_changes_no_state_and_keeps_no_view(run, tmp_path):
    arrays = create_arrays()
    expected_arrays = copy.deepcopy(arrays)
    with np.errstate(all="call", call=lambda *_: None), matplotlib.rc_context({"font.size": 17}):
        expected_state = read_process_state()
        compute_result = run(arrays, tmp_path)
        state = read_process_state()
    # A library that is imported on first use adds its own thread pool.
    assert state.pop("thread pools").items() >= expected_state.pop("thread pools").items()
    assert state == expected_state
    np.testing.assert_equal(arrays, expected_arrays)
    expected_result = copy.deepcopy(compute_result())
    for array in arrays.values():
        array[...] = 0
    np.testing.assert_equal(compute_result(), expected_result)


def test_training_does_not_change_the_thread_count_of_new_threads(monkeypatch, request):
    monkeypatch.setattr("calibrant.engine.threads.thread_count", lambda: 2)
    monkeypatch.setattr("calibrant.softmax.neural.training.thread_count", lambda: 2)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def read_thread_counts(*_):
        barrier.wait()
        with ThreadPoolExecutor(1) as executor:
            return torch.get_num_threads(), executor.submit(torch.get_num_threads).result()

    assert train_side_by_side(read_thread_counts, 2, torch.device("cpu")) == [(1, 2), (1, 2)]
    assert torch.get_num_threads() == 2


def test_suppressed_warnings_do_not_affect_other_threads():
    with pytest.warns(RareLabelWarning) as record, suppress_warnings(RareLabelWarning):
        warn("from this thread", RareLabelWarning)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(warn, "from another thread", RareLabelWarning).result()
    assert [str(warning.message) for warning in record] == ["from another thread"]


def test_suppressed_warnings_apply_in_the_engines_threads(monkeypatch):
    monkeypatch.setattr("calibrant.engine.threads.thread_count", lambda: 2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def warn_on_own_thread(_):
        barrier.wait()
        warn("suppressed")

    with warnings.catch_warnings(record=True, action="always") as record, suppress_warnings(cb.CalibrationWarning):
        run_all(warn_on_own_thread, range(2))
    assert record == []


def test_concurrent_threads_restore_the_warning_filters():
    expected = list(warnings.filters)

    def enter_repeatedly(_):
        for _ in range(200):
            with ignore_library_warnings("pattern"):
                os.sched_yield()

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(enter_repeatedly, range(4)))
    assert warnings.filters == expected
