"""Held-out quality on real model outputs, beside Fiducio, probmetrics and scikit-learn."""

import functools

import numpy as np
import pandas as pd
import torch
from scipy.special import logit, softmax
from sklearn.linear_model import LogisticRegression

import calibrant as cb
from benchmarks import common
from benchmarks.common import SHARED, row, seconds, table, timed
from benchmarks.softmax import METHODS, peer_fit


def hippocampus():
    from probmetrics.calibrators import get_calibrator

    train, test = common.hippocampus("calibration"), common.hippocampus("test")
    flat, (logits, labels) = common.flattened(train), common.flattened(test)
    table(
        "Hippocampus: fitted on 20 cases, scored on 20 others",
        "calibrator",
        "NLL",
        "ECE",
        "Dice",
        "voxels changed",
        "`fit`",
        "`transform`",
    )

    def report(name, probs, *took):
        found, changed = cb.evaluate(probs, labels).before, (probs.argmax(1) != logits.argmax(1)).mean()
        row(
            name,
            *(f"{found[key]:.4f}" for key in ("nll", "ece", "dice")),
            f"{changed:.2%}" if changed else 0,
            *(seconds(one) if one else "" for one in took),
        )

    report("raw", softmax(logits, axis=1), None, None)
    for short in ("TS", "CMSap", "CDC"):
        took, peer = timed(functools.partial(peer_fit, METHODS[short], *flat, optimizer="lbfgs"))
        mapping, probs = timed(functools.partial(peer.transform, torch.from_numpy(logits)))
        report(f"Fiducio {short}, L-BFGS", probs.numpy(), took, mapping)
    rows, test_rows = (softmax(values[0].T, axis=1) for values in (flat[0], logits))
    get_calibrator("sms").fit(rows[::500], flat[1][0, ::500])  # compiles
    took, peer = timed(lambda: get_calibrator("sms").fit(rows, flat[1][0]))
    mapping, probs = timed(lambda: peer.predict_proba(test_rows))
    report("probmetrics SMS", probs.T[None], took, mapping)
    for calibrator in (
        cb.ArgmaxPreservingMatrixScaling(),
        cb.SpatialScaling(),
        cb.AutoCalibrator(),
        cb.SpatialScaling(preserve=None),
        cb.AutoCalibrator(preserve=None),
    ):
        took = timed(functools.partial(calibrator.fit, train))[0]
        mapping, probs = timed(functools.partial(calibrator.transform, test))
        report(f"`{calibrator!r}`", np.concatenate([one.reshape(3, -1) for one in probs], axis=1)[None], took, mapping)


def classifiers():
    from probmetrics.calibrators import get_calibrator

    columns = (
        "raw",
        "Fiducio TS",
        "Fiducio CMSap",
        "Fiducio MS",
        "probmetrics SMS",
        "`AutoCalibrator()`",
        "`AutoCalibrator(preserve=None)`",
    )
    table("Classifiers: NLL on odd rows, fitted on even rows", "set", *columns)
    for path in sorted((SHARED / "classifiers").glob("*.npz")):
        logits, labels = np.load(path)["logits"], np.load(path)["labels"].astype(np.int64)
        train, test = (logits[::2], labels[::2]), logits[1::2]
        results = [softmax(test, axis=1)]
        results += [
            peer_fit(METHODS[short], *train, optimizer="lbfgs").transform(test) for short in ("TS", "CMSap", "MS")
        ]
        results.append(get_calibrator("sms").fit(softmax(train[0], axis=1), train[1]).predict_proba(results[0]))
        results += [one.fit(*train).transform(test) for one in (cb.AutoCalibrator(), cb.AutoCalibrator(preserve=None))]
        row(path.stem, *(f"{cb.negative_log_likelihood(probs, labels[1::2]):.4f}" for probs in results))


def labels():
    table(
        "Multi-label: held-out NLL over all cells",
        "set",
        "raw",
        "`LogisticRegression` on the probability",
        "on its logit",
        "platt",
        "beta",
        "isotonic",
        "auto",
    )
    data = np.load(SHARED / "ptbxl.npz")
    probs, truth = (
        pd.read_csv(SHARED / "ecg" / name, index_col=0).to_numpy() for name in ("model_1.csv", "labels.csv")
    )
    sets = {
        "PTB-XL": [data[key] for key in ("val_probs", "val_labels", "test_probs", "test_labels")],
        "ECG": [probs[::2], truth[::2], probs[1::2], truth[1::2]],
    }
    for name, (train, train_labels, test, test_labels) in sets.items():
        results = [test]
        for scale in (np.asarray, lambda p: logit(p.astype(float).clip(1e-7, 1 - 1e-7))):
            columns = zip(scale(train).T[..., None], train_labels.T, scale(test).T[..., None], strict=True)
            results.append(
                np.transpose([LogisticRegression().fit(x, y).predict_proba(new)[:, 1] for x, y, new in columns])
            )
        results += [
            cb.PerLabelCalibration(method).fit(train, train_labels).transform(test)
            for method in ("platt", "beta", "isotonic", "auto")
        ]
        row(name, *(f"{cb.evaluate(result, test_labels).before['nll']:.4f}" for result in results))


# `hippocampus` and `classifiers` need probmetrics: see `make bench-probmetrics`.
BENCHMARKS = [labels] if SHARED.exists() else []
