"""Arrays, streams, spools, tensors and Dask give one result."""

import os
import signal
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from helpers import EVERY, binary_nll, each, files_under, labelled, nll
from scipy.special import expit, softmax
from torch.utils.data import DataLoader, TensorDataset

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.engine import cluster, opening
from calibrant.fitted.estimator import fitted_map

LOGITS, LABELS = map(np.stack, zip(*(synthetic.segmentation(3, (160, 72), seed) for seed in range(8)), strict=True))
SIGMOIDS, REGIONS = expit(LOGITS[:, 1:] - LOGITS[:, :1]), np.stack([LABELS == 1, LABELS == 2], axis=1)
DEVICES = ["cpu:0", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def tolerance_of(method):
    """Training a network magnifies rounding."""
    return 3e-3 if method is cb.NeuralScaling else 1e-5


def reused_buffers(predictions, targets):
    """A generator that overwrites what it has yielded, as some loaders do."""
    buffers = np.empty_like(predictions[:1]), np.empty_like(targets[:1])
    for buffers[0][0], buffers[1][0] in zip(predictions, targets, strict=True):
        yield buffers


@pytest.fixture
def folders(tmp_path):
    for name, arrays in (("logits", LOGITS), ("labels", LABELS)):
        (tmp_path / name).mkdir()
        for index, array in enumerate(arrays):
            np.save(tmp_path / name / f"case_{index}.npy", array)
    return tmp_path / "logits", tmp_path / "labels"


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """Like CUDA tensors, these refuse to mix with NumPy, and a tensor that is made without a device is lost."""

    def refuse(*_, **__):
        raise TypeError("a tensor was mixed with NumPy")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    with torch.device("meta"):
        yield


@each(EVERY)
def test_every_source_gives_the_same_fit(method, folders, client):
    expected = nll(method().fit_transform(LOGITS, LABELS), LABELS)
    loader = DataLoader(TensorDataset(torch.tensor(LOGITS), torch.tensor(LABELS).long()), batch_size=3)
    fits = [
        method().fit(loader),
        method().fit(reused_buffers(LOGITS, LABELS), memory=500_000),
        method().fit(cb.read_cases(*folders), memory=0),
        method().fit(cb.read_cases(*folders), client=client),
    ]
    assert [nll(fit.transform(LOGITS), LABELS) for fit in fits] == pytest.approx(
        [expected] * 4, rel=tolerance_of(method)
    )


def test_cases_of_different_shapes_and_streams_through_transform():
    cases = [cb.Case(LOGITS[index, :, : 20 * index + 9], LABELS[index, : 20 * index + 9]) for index in range(8)]
    flat = (
        np.concat([case.predictions.reshape(3, -1) for case in cases], axis=1).T,
        np.concat([case.targets.ravel() for case in cases]),
    )
    calibrator = cb.MatrixScaling().fit(cases)
    assert calibrator.result_.nll_after == pytest.approx(cb.MatrixScaling().fit(*flat).result_.nll_after, rel=1e-5)
    for result in (
        calibrator.transform(cases),
        calibrator.transform(iter(cases)),
        calibrator.transform([case.predictions for case in cases]),
    ):
        np.testing.assert_allclose(
            np.concat([one.reshape(3, -1) for one in result], axis=1).T, calibrator.transform(flat[0]), atol=1e-6
        )


def test_a_long_stream_stays_within_its_budget_and_its_spool_always_goes(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("calibrant.engine.dataset._CACHE_BYTES", 0)
    monkeypatch.setattr("calibrant.engine.threads._ASKED", "2")

    def stream(fail):
        yield from ((LOGITS.copy(), LABELS) for _ in range(60))
        assert any(
            str(tmp_path) in os.readlink(entry.path)
            for entry in os.scandir("/proc/self/fd")
            if os.path.exists(entry.path)
        )
        if fail:
            raise KeyboardInterrupt

    descriptors = psutil.Process().num_fds()
    tracemalloc.start()
    cb.TemperatureScaling().fit(stream(False), memory="5MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with pytest.raises(KeyboardInterrupt):
        cb.TemperatureScaling().fit(stream(True), memory="5MB")
    assert peak < 60 * LOGITS.nbytes / 3
    assert not files_under(tmp_path)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("method", ["platt", "beta", "isotonic", "auto"])
def test_per_label_histograms_stand_in_for_the_cells(method, client):
    def fitted(data, **options):
        return cb.PerLabelCalibration(method, preserve=None).fit(data, **options)

    exact = fitted([(SIGMOIDS, REGIONS)])
    expected = exact.transform(SIGMOIDS)
    for other in (
        fitted(reused_buffers(SIGMOIDS, REGIONS), memory=0),
        fitted(list(map(cb.Case, SIGMOIDS, REGIONS, strict=True)), client=client),
    ):
        assert other.label_methods_ == exact.label_methods_
        assert other.thresholds_ == pytest.approx(exact.thresholds_, abs=0.02)
        # Isotonic regression on bins finds slightly other blocks.
        error = 1e-5 if method in ("platt", "beta") else 2e-4
        assert binary_nll(other.transform(SIGMOIDS), REGIONS) == pytest.approx(binary_nll(expected, REGIONS), rel=error)


def test_auc_past_the_budget_is_close():
    found = cb.evaluate(reused_buffers(SIGMOIDS, REGIONS), memory=0)
    assert found.before["auc"] == pytest.approx(cb.multilabel_auc(REGIONS, SIGMOIDS)[0], abs=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@each(EVERY)
@pytest.mark.parametrize("input_type", ["logits", "probs"])
def test_tensors_run_the_same_tile_functions(method, device, input_type, request):
    values = LOGITS if input_type == "logits" else softmax(LOGITS, axis=1).astype(np.float16)
    mask = LOGITS[:, 1] < 12
    expected = method(input_type=input_type, device="cpu").fit_transform(values, LABELS, mask)
    tensors = [torch.tensor(array, device=device) for array in (values, LABELS, mask)]
    request.getfixturevalue("as_if_on_a_gpu")
    calibrator = method(input_type=input_type, device=device).fit(*tensors)
    with torch.autocast(torch.device(device).type):
        probs = calibrator.transform(tensors[0], tensors[2])
    assert probs.device == tensors[0].device
    assert probs.dtype == torch.float32
    loss = [cb.negative_log_likelihood(one, LABELS, mask) for one in (probs.cpu().numpy(), expected)]
    assert loss[0] == pytest.approx(loss[1], rel=tolerance_of(method))
    assert not fitted_map(calibrator).keeps or (probs.argmax(1) == tensors[0].argmax(1))[tensors[2]].all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:.*(fitted on this same data|short of its optimum)")
def test_the_rest_of_the_tensor_path(device, as_if_on_a_gpu, monkeypatch):
    weight, (probs, targets) = np.arange(1.0, 9), labelled()
    wide = np.random.default_rng(0).normal(size=(900, 40)).astype(np.float32) * 3
    small = [
        cb.Case(logits[:, ::2, ::2], labels, size=labels.shape, spacing=(1, 2))
        for logits, labels in zip(LOGITS, LABELS, strict=True)
    ]
    jobs = [
        (cb.MatrixScaling(optimizer="lbfgs"), (LOGITS, LABELS), {"sample_weight": weight}),
        (
            cb.EnsembleTemperatureScaling(patience=2),
            (LOGITS, LABELS),
            {"val_predictions": LOGITS[:1], "val_targets": LABELS[:1]},
        ),
        (cb.OrderPreservingMatrixScaling(), (wide, (wide + 3 * wide[::-1]).argmax(1)), {}),
        (cb.SpatialScaling(preserve=None), (small,), {}),
        (cb.PerLabelCalibration("beta"), (SIGMOIDS, REGIONS), {"memory": 0}),
        (cb.PerLabelCalibration("auto"), (SIGMOIDS, REGIONS), {"memory": 0}),
        (cb.PerLabelCalibration("isotonic"), (probs.round(2), targets), {}),
    ]
    for calibrator, data, options in jobs:
        results = [
            cb.evaluate(*data, calibrator=calibrator.set_params(device=one).fit(*data, **options))
            for one in ("cpu", device)
        ]
        assert results[1].before == pytest.approx(results[0].before, rel=1e-4)
        assert results[1].after == pytest.approx(results[0].after, rel=2e-2, abs=1e-4)
        assert results[1].after["nll"] == pytest.approx(results[0].after["nll"], rel=1e-5)
        assert results[1].self_graded
        on_device = calibrator.transform(data[0])
        np.testing.assert_allclose(on_device, calibrator.set_params(device="cpu").transform(data[0]), atol=1e-5)
    probs = softmax(LOGITS, axis=1)
    for metric in (cb.negative_log_likelihood, cb.brier_score, cb.expected_calibration_error):
        expected = metric(probs, LABELS)
        with monkeypatch.context() as patch:
            patch.setattr(opening, "choose_device", lambda *_: torch.device(device))
            assert metric(probs, LABELS) == pytest.approx(expected, rel=1e-6)


def test_a_loaded_calibrator_is_on_the_cpu_unless_told(tmp_path):
    cb.TemperatureScaling(device="cpu:0").fit(LOGITS, LABELS).save(tmp_path / "cal.json")
    assert cb.load_calibrator(tmp_path / "cal.json").device == "cpu"
    assert cb.load_calibrator(tmp_path / "cal.json", map_location="cuda").device == "cuda"


def test_the_command_line_runs_on_a_cluster(cli, client, folders):
    where = ["--scheduler", client.scheduler.address]
    cli("fit", *folders, "--method", "cmsap", "-o", "cal.json", *where)
    for output, options in (("here", []), ("there", where)):
        cli("apply", "cal.json", folders[0], "-o", output, *options)
    np.testing.assert_array_equal(np.load("here/case_3.npy"), np.load("there/case_3.npy"))
    here, there = (
        cli("evaluate", *folders, "--calibrator", "cal.json", "--json", *options).json for options in ([], where)
    )
    assert there["after"] == pytest.approx(here["after"])
    assert there["per_case"][5]["case"] == "case_5"
    np.save(folders[0] / "case_6.npy", LOGITS[6] * np.nan)
    cli("fit", *folders, "-o", "other.json", *where, fails=["case_6", "NaN"])


def test_a_worker_that_is_killed_in_mid_fit_changes_nothing(client, folders, monkeypatch):
    expected = cb.ClassConditionalMatrixScaling().fit(cb.read_cases(*folders), client=client)
    victim, ordinary = next(iter(client.run(os.getpid).values())), cluster.ClusterDataset.sum

    def dying(data, *arguments):
        if data.passes == 1:
            os.kill(victim, signal.SIGSTOP)
            threading.Timer(0.3, os.kill, (victim, signal.SIGKILL)).start()
        return ordinary(data, *arguments)

    monkeypatch.setattr(cluster.ClusterDataset, "sum", dying)
    survivor = cb.ClassConditionalMatrixScaling().fit(cb.read_cases(*folders), client=client)
    assert victim not in client.run(os.getpid).values()
    np.testing.assert_array_equal(survivor.weights_, expected.weights_)
