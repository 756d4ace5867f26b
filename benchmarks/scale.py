"""Files past the memory budget, one very large case, and Dask."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from distributed import Client, LocalCluster
from scipy.special import softmax

import calibrant as cb
from benchmarks.common import CALIBRANT, peak_of, row, seconds, table, timed
from calibrant.demo import synthetic


def write_cases(folder, count):
    """Cases of 100 MB, as hard links to four distinct ones."""
    for name in ("logits", "labels"):
        (folder / name).mkdir(exist_ok=True)
    for case in range(count):
        paths = [folder / name / f"case_{case:03}.npy" for name in ("logits", "labels")]
        if paths[0].exists():
            continue
        if case < 4:
            for path, array in zip(paths, synthetic.segmentation(4, (96, 256, 256), case), strict=True):
                np.save(path, array)
        else:
            for path in paths:
                os.link(path.with_stem(f"case_{case % 4:03}"), path)
    return folder / "logits", folder / "labels"


def plain_pass(folder):
    for path in folder.iterdir():
        softmax(np.load(path), axis=0)


def streams():
    table(
        "`calibrant fit` and `evaluate` on cases of 100 MB (allowed: 1,200 MB)",
        "data",
        "command",
        "time",
        "in plain passes",
        "peak MB",
    )
    with tempfile.TemporaryDirectory() as name:
        saved = Path(name, "cal.json")
        for count in (40, 400):
            folders = write_cases(Path(name), count)
            one_pass = timed(functools.partial(plain_pass, folders[0]), 0)[0]
            commands = [["fit", "--method", "ms", "-o", saved], ["evaluate", "--calibrator", saved]]
            for command in [*commands, ["fit", "--method", "auto", "-o", saved]] if count == 40 else commands[:1]:
                took, peak = peak_of([*CALIBRANT, command[0], *folders, *command[1:]])
                row(
                    f"{count / 10:.0f} GB",
                    f"`{' '.join(command[:3] if command[0] == 'fit' else command[:1])}`",
                    seconds(took),
                    f"{took / one_pass:.1f}",
                    f"{peak:.0f}",
                )


def large_case():
    table(
        "`calibrant apply` on one 512 × 512 × 300 case with 14 classes (4.4 GB)",
        "method",
        "time",
        "peak, in case sizes",
    )
    logits, labels = synthetic.segmentation(14, (64, 64, 60), 0)
    with tempfile.TemporaryDirectory() as name:
        case, saved, out = (Path(name, file) for file in ("case.npy", "cal.json", "out.npy"))
        np.save(case, np.tile(logits, (1, 8, 8, 5)))
        for method in (cb.ArgmaxPreservingMatrixScaling, cb.SpatialScaling):
            method().fit(logits[None], labels[None]).save(saved)
            took, peak = peak_of([*CALIBRANT, "apply", saved, case, "-o", out])
            row(method.__name__, seconds(took), f"{peak * 1e6 / case.stat().st_size:.2f}")
            out.unlink()


def dask():
    table("Matrix scaling on 2 GB of files", "where", "time", "NLL")
    with tempfile.TemporaryDirectory() as name:
        cases = cb.read_cases(*write_cases(Path(name), 20))
        arrays = [np.stack([getattr(case, part) for case in cases]) for part in ("predictions", "targets")]

        def report(where, *data, device="cpu", **options):
            took, fitted = timed(lambda: cb.MatrixScaling(device=device).fit(*data, **options), 2)
            row(where, seconds(took), f"{fitted.result_.nll_after:.8f}")
            return took

        report("arrays", *arrays)
        report("files", cases)
        report("tensors, on the CPU", *map(torch.from_numpy, arrays), device="cpu:0")
        took = []
        for count in (1, 2):
            cluster = LocalCluster(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
            with cluster, Client(cluster) as client:
                took.append(report(f"Dask, {count} × 1 thread", cases, client=client))
    print(f"\nTwo workers are {took[0] / took[1]:.2f} times as fast as one.")


BENCHMARKS = [streams, large_case, dask]
