"""Inputs that the other benchmarks lack, to find what is slower than it needs to be."""

import functools
import tempfile
from pathlib import Path

import fiducio
import numpy as np
import pandas as pd
import polars as pl
import torch
from scipy.special import softmax

import calibrant as cb
from benchmarks import common
from benchmarks.common import row, seconds, table, timed, versus
from calibrant.demo import synthetic


def quickly(function, *arguments, **options):
    return timed(functools.partial(function, *arguments, **options), 0.15)[0]


def rows_of(count, classes, seed=0):
    rng = np.random.default_rng(seed)
    logits = 5 * rng.standard_normal((count, classes), dtype=np.float32)
    return logits, (logits / 1.7 + rng.gumbel(size=logits.shape)).argmax(axis=1)


def softmax_inputs():
    logits, labels = common.segmentations(5, 6, (40, 70, 70), seed=50)
    yield "usual: 1.2M voxels, 5 classes", logits, labels, None
    yield "tiny: 100 rows", *rows_of(100, 5), None
    yield "ten times", np.tile(logits, (10, 1, 1, 1, 1)), np.tile(labels, (10, 1, 1, 1)), None
    yield "float16", logits.astype(np.float16), labels, None
    yield "float64", logits.astype(np.float64), labels, None
    yield "Fortran order", np.asfortranarray(logits), np.asfortranarray(labels), None
    yield "channels last in memory", np.moveaxis(np.ascontiguousarray(np.moveaxis(logits, 1, -1)), -1, 1), labels, None
    yield "bfloat16 tensors", torch.from_numpy(logits).bfloat16(), torch.from_numpy(labels), None
    yield "a mask that keeps 2%", logits, labels, np.random.default_rng(0).random(labels.shape) < 0.02
    scores, truth = rows_of(4000 * 256, 5)
    yield (
        "4,000 cases of 16 × 16",
        np.moveaxis(scores.reshape(-1, 16, 16, 5), 3, 1).copy(),
        truth.reshape(-1, 16, 16),
        None,
    )
    yield "2M rows, 2 classes", *rows_of(2_000_000, 2), None
    yield "10,000 rows, 1,000 classes", *rows_of(10_000, 1000), None


def softmax_corners():
    columns = ("SciPy's softmax", "TS `fit`", "MS `fit`", "MS `transform`", "CMSap `fit`", "ECE", "`evaluate`")
    table("Default settings on unusual inputs, in multiples of one SciPy softmax", "input", *columns)
    for name, logits, labels, mask in softmax_inputs():
        values = logits.float().numpy() if torch.is_tensor(logits) else logits.astype(np.float32, copy=False)
        one_pass, probs = timed(functools.partial(softmax, values, axis=1), 0.1)
        scaling, matrix, experts = cb.TemperatureScaling(), cb.MatrixScaling(), cb.ArgmaxPreservingMatrixScaling()
        took = [
            quickly(scaling.fit, logits, labels, mask),
            quickly(matrix.fit, logits, labels, mask),
            quickly(matrix.transform, logits, mask),
        ]
        took.append(quickly(experts.fit, logits, labels, mask) if logits.shape[1] < 300 else None)
        took += [
            quickly(cb.expected_calibration_error, probs, labels, mask),
            quickly(cb.evaluate, logits, labels, scaling, mask=mask),
        ]
        row(name, seconds(one_pass), *("past the limit" if one is None else f"{one / one_pass:.1f}" for one in took))


def adam():
    table(
        "Adam with early stopping on 260,000 voxels, against Fiducio with the same settings", "method", "time, speed-up"
    )
    train, (logits, labels) = (common.segmentations(4, 1, (64, 64, 64), seed) for seed in (1, 2))
    for name in ("TemperatureScaling", "MatrixScaling", "ArgmaxPreservingMatrixScaling"):
        settings = {"patience": 10, "lr_patience": 4, "device": "cpu"}
        both = getattr(cb, name)(**settings), getattr(fiducio, name)(**settings)
        row(name, versus(*(quickly(one.fit, *train, val_predictions=logits, val_targets=labels) for one in both)))


def growth():
    sizes = (300, 30_000, 300_000)
    table("Other functions on 20 labels or models", "call", *(f"{size:,} rows" for size in sizes))
    results = {}
    for size in sizes:
        probs, targets = synthetic.multilabel(size, 20, 7)
        scores, truth = synthetic.models(size, 20, 7)
        logits, labels = rows_of(size, 20)
        frames, groups = [pl.DataFrame(array) for array in (probs, targets)], np.arange(size) // 3
        fitted, blend, collector = (
            cb.PerLabelCalibration().fit(*frames),
            cb.RankBlend().fit(scores, truth),
            cb.MultilabelAUC(),
        )

        def collect(collector=collector, probs=probs, targets=targets):
            collector.reset()
            for start in range(0, len(probs), 64):
                collector.update(targets[start : start + 64], probs[start : start + 64])
            return collector.compute()

        calls = {
            "`multilabel_auc`, float64 with weights": functools.partial(
                cb.multilabel_auc, targets, probs.astype(float), sample_weight=groups + 1.0
            ),
            "`MultilabelAUC`, batches of 64": collect,
            "`compare_auc`, with groups": functools.partial(cb.compare_auc, targets, probs, probs[::-1], groups),
            "per-label `auto`, Polars": functools.partial(cb.PerLabelCalibration("auto").fit, *frames),
            "per-label `predict`, Polars": functools.partial(fitted.predict, frames[0]),
            "per-label `evaluate`": functools.partial(cb.evaluate, *frames, fitted),
            "`RankBlend.fit`, pandas": functools.partial(cb.RankBlend().fit, pd.DataFrame(scores), truth),
            "`RankBlend.transform`": functools.partial(blend.transform, scores),
            "`AutoCalibrator.fit`": functools.partial(cb.AutoCalibrator().fit, logits, labels),
            "`cross_fit` of matrix scaling": functools.partial(cb.cross_fit, cb.MatrixScaling(), logits, labels),
            "`MatrixScaling.fit`, batches of 64": functools.partial(
                cb.MatrixScaling().fit,
                list(zip(*(np.array_split(a, size // 64) for a in (logits, labels)), strict=True)),
            ),
        }
        for name, call in calls.items():
            results.setdefault(name, []).append(seconds(quickly(call)))
    for name, cells in results.items():
        row(name, *cells)


def small_files():
    table("Commands on files of 32 × 32 pixels, start-up included", "files", "`fit`", "`apply`", "`evaluate`")
    cases = [synthetic.segmentation(3, (32, 32), seed) for seed in range(3000)]
    for count in (3, 300, 3000):
        with tempfile.TemporaryDirectory() as name:
            logits, labels, saved, out = (Path(name, part) for part in ("logits", "labels", "cal.json", "out"))
            for folder, arrays in zip((logits, labels), zip(*cases[:count], strict=True), strict=True):
                folder.mkdir()
                for index, array in enumerate(arrays):
                    np.save(folder / f"{index}.npy", array)
            commands = (
                ["fit", logits, labels, "-o", saved],
                ["apply", saved, logits, "-o", out],
                ["evaluate", logits, labels, "--calibrator", saved],
            )
            row(f"{count:,}", *(seconds(quickly(common.run, [*common.CALIBRANT, *command])) for command in commands))


BENCHMARKS = [softmax_corners, adam, growth, small_files]
