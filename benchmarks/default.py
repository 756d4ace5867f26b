"""`calibrant fit` and `apply` with no options: their speed, their NLL, and whether they ever do harm."""

import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from PIL import Image
from scipy.special import log_softmax, softmax

import calibrant as cb
from benchmarks.common import CALIBRANT, SHARED, peak_of, row, run, seconds, table, timed
from calibrant.demo import synthetic
from calibrant.engine.threads import serial

SHIFTS = ("bias", "noise", "blur", "strong_blur")


@functools.cache
def outputs():
    """The networks' outputs take 5 GB and two minutes. NETWORK_OUTPUTS may name a folder that keeps them."""
    if "NETWORK_OUTPUTS" not in os.environ:
        outputs.scratch = tempfile.TemporaryDirectory()
    folder = Path(os.environ.get("NETWORK_OUTPUTS") or outputs.scratch.name)
    if not (folder / "body_97").exists():
        run([sys.executable, SHARED / "networks/predict.py", folder, "hippocampus", "shifted", "camvid", "body"])
    return folder


def folders(name):
    return outputs() / name / "logits", outputs() / name / "labels"


def plain_pass(folder):
    for path in folder.iterdir():
        softmax(np.load(path).astype(np.float32, copy=False), axis=0)


def nll(calibrator, cases):
    """Without a calibrator, that of the raw logits."""
    loss = voxels = 0
    for case in cases:
        labels = np.asarray(case.targets).ravel()
        counted = np.flatnonzero((labels >= 0) & (labels < len(case.predictions)))
        if calibrator is None:
            logs = log_softmax(np.asarray(case.predictions, np.float32), axis=0)
        else:
            logs = np.log(np.maximum(calibrator.transform(case), 1e-12))
        loss -= logs.reshape(len(logs), -1)[labels[counted], counted].sum(dtype=np.float64)
        voxels += len(counted)
    return loss / voxels


def commands(logits, labels, new_logits, scratch, *options):
    """Cells for `fit` and for `apply`, and the calibrator."""
    saved, out, cells = scratch / "cal.json", scratch / "out", []
    for command, folder in (
        (["fit", logits, labels, "-o", saved, *options], logits),
        (["apply", saved, new_logits, "-o", out], new_logits),
    ):
        plain = timed(functools.partial(plain_pass, folder), 2)[0]
        took, peak = peak_of([*CALIBRANT, *command])
        cells.append(f"{seconds(took)}, {took / plain:.1f} passes, {peak:,.0f} MB")
    shutil.rmtree(out)
    return cells, cb.load_calibrator(saved)


def real_sets():
    table("The default on real outputs", "set", "`fit`", "`apply`", "raw NLL", "temperature", "default")
    jobs = [(name, options) for name in ("hippocampus", "camvid") for options in ((), ("--preserve", "none"))]
    for name, options in [*jobs, ("body_15", ()), ("body_97", ())]:
        train, test = folders(f"{name}/calibration"), folders(f"{name}/test")
        with tempfile.TemporaryDirectory() as scratch:
            cells, calibrator = commands(*train, test[0], Path(scratch), *options)
        rivals = (None, cb.TemperatureScaling().fit(cb.read_cases(*train)), calibrator)
        row(name + (", free" if options else ""), *cells, *(f"{nll(one, cb.read_cases(*test)):.4f}" for one in rivals))


def shifts():
    table("NLL on shifted hippocampus scans", "shift", "raw", "default")
    calibrator = cb.AutoCalibrator().fit(cb.read_cases(*folders("hippocampus/calibration")))
    for shift in SHIFTS:
        row(shift, *(f"{nll(one, cb.read_cases(*folders(f'shifted/{shift}'))):.4f}" for one in (None, calibrator)))


def few_images():
    table("Test NLL over raw, fitted on few CamVid images, 20 draws each", "images", "mean", "worst")
    train, test = (list(cb.read_cases(*folders(f"camvid/{split}"))) for split in ("calibration", "test"))
    raw, rng = nll(None, test), np.random.default_rng(2027)
    for count in (1, 2, 3):
        draws = ([train[index] for index in rng.choice(len(train), count, replace=False)] for _ in range(20))
        ratios = [nll(cb.AutoCalibrator().fit(cases), test) / raw for cases in draws]
        row(count, f"{np.mean(ratios):.3f}", f"{max(ratios):.3f}")


def on_dask():
    table("`apply_cases` on `body_97`", "where", "time")
    calibrator = cb.AutoCalibrator().fit(cb.read_cases(*folders("body_97/calibration")))
    with tempfile.TemporaryDirectory() as scratch:

        def report(where, client=None):
            """The best of three, since a worker's first task also imports the package."""
            times, out = [], Path(scratch, "out")
            call = functools.partial(cb.apply_cases, calibrator, folders("body_97/test")[0], out, client=client)
            for _ in range(3):
                times.append(timed(call, 0)[0])
                shutil.rmtree(out)
            row(where, seconds(min(times)))

        with serial():
            report("one local thread")
        for count in (1, 2):
            cluster = LocalCluster(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
            with cluster, Client(cluster) as client:
                report(f"Dask, {count} × 1 thread", client)


def _large_image(folder):
    logits, labels = synthetic.segmentation(2, (1000, 1000), 0)
    np.save(folder / "logits/0.npy", np.tile(logits, (1, 12, 12)))
    np.save(folder / "labels/0.npy", np.tile(labels, (12, 12)))


def _plausible_classes(folder):
    """Every class is above the floor in most places, so nothing can be skipped."""
    for case in range(6):
        logits, labels = synthetic.segmentation(150, (512, 512), case)
        np.save(folder / f"logits/{case}.npy", logits[:, ::4, ::4] / 4)
        Image.fromarray(labels).save(folder / f"labels/{case}.png")


def _tiny_files(folder):
    cases = [synthetic.segmentation(3, (32, 32), seed) for seed in range(500)]
    for case in range(10_000):
        for name, array in zip(("logits", "labels"), cases[case % 500], strict=True):
            np.save(folder / f"{name}/{case}.npy", array)


def other_shapes():
    table("The default on inputs of other shapes", "input", "million numbers", "`fit`", "`apply`", "`evaluate`")
    inputs = [
        ("one image of 12,000 × 12,000, 2 classes", _large_image, 2 * 12_000**2),
        ("6 images of 512 × 512, 150 classes at stride 4", _plausible_classes, 6 * 150 * 512**2),
        ("10,000 files of 32 × 32, 3 classes", _tiny_files, 10_000 * 3 * 32**2),
    ]
    for name, write, numbers in inputs:
        with tempfile.TemporaryDirectory() as scratch:
            logits, labels, saved = (Path(scratch, part) for part in ("logits", "labels", "cal.json"))
            logits.mkdir()
            labels.mkdir()
            write(Path(scratch))
            jobs = [
                ["fit", logits, labels, "-o", saved],
                ["apply", saved, logits, "-o", Path(scratch, "out")],
                ["evaluate", logits, labels, "--calibrator", saved],
            ]
            results = [peak_of([*CALIBRANT, *job]) for job in jobs]
            row(name, round(numbers / 1e6), *(f"{seconds(took)}, {peak:,.0f} MB" for took, peak in results))


BENCHMARKS = [real_sets, shifts, few_images, other_shapes, on_dask] if SHARED.exists() else [other_shapes]
