"""Timing, peak memory, tables and the data that several benchmarks use."""

import math
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np

import calibrant as cb
from calibrant.demo import synthetic

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
CALIBRANT = [sys.executable, "-m", "calibrant"]


def timed(function, budget=1.0):
    """The seconds of the best of up to ten runs, and the result. Runs of under two seconds get at least three tries."""
    times = []
    while len(times) < 10 and (sum(times) < budget or (len(times) < 3 and min(times, default=0) < 2)):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def once(function):
    """The seconds of one run."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def extra_memory(function):
    """The peak of memory allocated during a call, in MB."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


# Starting a Dask cluster changes this process's environment, which would slow later commands severalfold.
_ENVIRONMENT = dict(os.environ)


def run(command):
    subprocess.run([str(part) for part in command], check=True, capture_output=True, env=_ENVIRONMENT)


def peak_of(command):
    """Seconds and peak resident MB of a command, which a small process starts so that it inherits no memory."""
    script = (
        "import resource, subprocess, sys, time; t = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(time.perf_counter() - t, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)"
    )
    output = subprocess.run(
        [sys.executable, "-c", script, *map(str, command)], check=True, stdout=subprocess.PIPE, env=_ENVIRONMENT
    )
    return tuple(map(float, output.stdout.split()))


def geometric_mean(ratios):
    return math.exp(statistics.fmean(map(math.log, ratios)))


def seconds(value):
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def times(ratio):
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:.0f}x"


def versus(ours, theirs):
    return f"{seconds(ours)}, {times(theirs / ours)}"


def table(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def hippocampus(part):
    folder = SHARED / "hippocampus" / part
    return [
        cb.Case(
            np.load(path)["logits"], np.asarray(nibabel.load(folder / "labels" / f"{path.stem}.nii.gz").dataobj, "u1")
        )
        for path in sorted((folder / "logits").glob("*.npz"))
    ]


def flattened(cases):
    """StackedCases of different shapes as one float32 batch, which is what the peers need."""
    logits = np.concatenate([case.predictions.reshape(len(case.predictions), -1) for case in cases], axis=1)
    return logits[None].astype(np.float32), np.concatenate([case.targets.ravel() for case in cases])[None].astype("i8")


def segmentations(classes, count, shape, seed=0):
    logits, labels = zip(*(synthetic.segmentation(classes, shape, seed + case) for case in range(count)), strict=True)
    return np.stack(logits), np.stack(labels).astype(np.int64)
