"""AUC, per-label calibration and thresholds, beside loops of scikit-learn."""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import logit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, roc_auc_score
from torchmetrics.functional.classification import binary_auroc, multilabel_auroc

import calibrant as cb
from benchmarks import common
from benchmarks.common import row, table, timed, times, versus
from calibrant.core.limits import table_memory as stated_limit
from calibrant.demo import synthetic
from calibrant.io.formats.text import read_utf8

SIZES = [(2_000, 14), (200_000, 50), (20_000, 1_000), (5_000_000, 1)]

PEER_FIT = """
import pickle, sys, numpy as np, pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve
scores = pd.read_csv(sys.argv[1], index_col=0)
labels, fitted = pd.read_csv(sys.argv[2], index_col=0).loc[scores.index], {}
for name in scores:
    model = LogisticRegression().fit(scores[[name]].to_numpy(), labels[name])
    p, r, cuts = precision_recall_curve(labels[name], model.predict_proba(scores[[name]].to_numpy())[:, 1])
    fitted[name] = model, cuts[np.argmax((p * r / (p + r + 1e-12))[:-1])]
pickle.dump(fitted, open(sys.argv[3], "wb"))
"""
PEER_APPLY = """
import pickle, sys, pandas as pd
scores = pd.read_csv(sys.argv[2], index_col=0)
for name, (model, _) in pickle.load(open(sys.argv[1], "rb")).items():
    scores[name] = model.predict_proba(scores[[name]].to_numpy())[:, 1]
scores.to_csv(sys.argv[3])
"""


def each_label(function, probs, targets):
    return [function(probs[:, label], targets[:, label]) for label in range(probs.shape[1])]


def best_f1(probs, targets):
    precision, recall, cuts = precision_recall_curve(targets, probs)
    return cuts[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]


def jobs(probs, targets):
    """For each kind of work, ours as a function of the inputs, and the peer's loop on arrays."""
    logits = logit(probs.clip(1e-7, 1 - 1e-7))
    platt, isotonic = (cb.PerLabelCalibration(method, threshold_metric=None) for method in ("platt", "isotonic"))
    models = {}

    def fit_platt():
        models["platt"] = each_label(lambda x, y: LogisticRegression().fit(x[:, None], y), logits, targets)

    def fit_isotonic():
        models["isotonic"] = [
            IsotonicRegression(out_of_bounds="clip").fit(x, y) for x, y in zip(probs.T, targets.T, strict=True)
        ]

    def apply_platt():
        columns = zip(models["platt"], logit(probs.clip(1e-7, 1 - 1e-7)).T, strict=True)
        return np.stack([model.predict_proba(x[:, None])[:, 1] for model, x in columns], axis=1)

    def apply_isotonic():
        return np.stack([model.predict(x) for model, x in zip(models["isotonic"], probs.T, strict=True)], axis=1)

    return {
        "macro AUC": (
            lambda p, y: cb.multilabel_auc(y, p),
            lambda: each_label(lambda p, y: roc_auc_score(y, p), probs, targets),
        ),
        "Platt fit": (platt.fit, fit_platt),
        "Platt transform": (lambda p, y: platt.transform(p), apply_platt),
        "isotonic fit": (isotonic.fit, fit_isotonic),
        "isotonic transform": (lambda p, y: isotonic.transform(p), apply_isotonic),
        "thresholds": (cb.tune_thresholds, lambda: each_label(best_f1, probs, targets)),
    }


def arrays_and_frames():
    results = {}
    for rows, labels in SIZES:
        probs, targets = synthetic.multilabel(rows, labels, 0)
        frames = [pd.DataFrame(array) for array in (probs, targets)]
        for name, (ours, peer) in jobs(probs, targets).items():
            theirs = timed(peer, 0.3)[0]
            mine = [timed(functools.partial(ours, *data), 0.3)[0] for data in ((probs, targets), frames)]
            results.setdefault(name, []).append((mine, theirs))
        tensors = torch.from_numpy(probs), torch.from_numpy(targets).long()
        metric = functools.partial(multilabel_auroc, num_labels=labels) if labels > 1 else binary_auroc
        theirs = timed(functools.partial(metric, *tensors), 0.3)[0]
        results.setdefault("macro AUC, against torchmetrics", []).append((results["macro AUC"][-1][0], theirs))
    table(
        "Per-label work: time and speed-up from arrays, then speed-up from pandas frames",
        "work",
        *(f"{n:,} × {k:,}" for n, k in SIZES),
        "geometric mean",
    )
    for name, cells in results.items():
        mean = common.geometric_mean([theirs / one for mine, theirs in cells for one in mine])
        row(name, *(f"{versus(mine[0], theirs)}; {times(theirs / mine[1])}" for mine, theirs in cells), times(mean))


def command_line():
    table(
        "The command line on a 200,000 × 50 CSV, against a script of pandas and those loops",
        "command",
        "time, speed-up",
    )
    with tempfile.TemporaryDirectory() as name:
        scores, labels, saved, pickled, out = (
            Path(name, file) for file in ("p.csv", "y.csv", "cal.json", "cal.pkl", "out.csv")
        )
        for path, array in zip((scores, labels), synthetic.multilabel(200_000, 50, 0), strict=True):
            pd.DataFrame(array).add_prefix("finding_").to_csv(path, index_label="id")
        commands = {
            "fit": ([scores, labels, "-o", saved], [PEER_FIT, scores, labels, pickled]),
            "apply": ([saved, scores, "-o", out], [PEER_APPLY, pickled, scores, out]),
        }
        for command, (ours, theirs) in commands.items():
            lines = [*common.CALIBRANT, command, *ours], [sys.executable, "-c", *theirs]
            row(
                f"`calibrant {command}`", versus(*(timed(functools.partial(common.run, line), 20)[0] for line in lines))
            )


def write_tables(folder, rows, labels, suffix=".csv", digits=None):
    paths = [Path(folder, name + suffix) for name in ("p", "y")]
    for path, array in zip(paths, synthetic.multilabel(rows, labels, 0), strict=True):
        frame = pd.DataFrame(array if digits is None else array.astype(float).round(digits)).add_prefix("finding_")
        frame = frame if path.name[0] == "p" else frame.astype(int).sample(frac=1, random_state=0)
        frame.to_csv(
            path, index_label="id", compression={"method": "gzip", "compresslevel": 1} if "gz" in suffix else None
        )
    return paths


def wide_tables():
    table("`calibrant apply` on 2,000 rows", "1,250 labels", "5,000 labels", "ratio")
    taken = []
    for labels in (1_250, 5_000):
        with tempfile.TemporaryDirectory() as folder:
            scores, truth = write_tables(folder, 2_000, labels)
            common.run([*common.CALIBRANT, "fit", scores, truth, "--method", "platt", "-o", f"{folder}/cal.json"])
            line = [*common.CALIBRANT, "apply", f"{folder}/cal.json", scores, "-o", f"{folder}/out.csv"]
            taken.append(timed(functools.partial(common.run, line), 8)[0])
    row(*map(common.seconds, taken), f"{taken[1] / taken[0]:.1f}")


def table_memory():
    table("Peak memory on text tables, MB, less that on a tiny one", "table", "limit", "`fit`", "limit", "`apply`")
    kinds = {
        "tiny": (100, 2),
        "200,000 × 50": (200_000, 50),
        "the same, gzipped": (200_000, 50, ".csv.gz"),
        "the same, one decimal": (200_000, 50, ".csv", 1),
        "1,000 × 10,000": (1_000, 10_000),
        "100 × 15,000, one decimal": (100, 15_000, ".csv", 1),
        "5,000,000 × 1": (5_000_000, 1),
    }
    for name, arguments in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            paths, (rows, labels) = write_tables(folder, *arguments), arguments[:2]
            sizes = [len(read_utf8(path)) for path in paths]
            limits = [stated_limit(size, rows, labels + 1) / 1e6 for size in sizes]
            fit = common.peak_of([*common.CALIBRANT, "fit", *paths, "-o", f"{folder}/cal.json"])[1]
            apply = common.peak_of(
                [*common.CALIBRANT, "apply", f"{folder}/cal.json", paths[0], "-o", f"{folder}/o.csv"]
            )[1]
        if name == "tiny":
            least = min(fit, apply)
        else:
            row(name, *(f"{size:,.0f}" for size in (sum(limits), fit - least, limits[0], apply - least)))


def memory():
    table("Memory beyond the input, MB", "size", "allowed", "AUC", "Platt", "isotonic", "auto")
    for rows, labels in [*SIZES[1:], (2_000_000, 50)]:
        probs, targets = synthetic.multilabel(rows, labels, 0)
        calls = [functools.partial(cb.multilabel_auc, targets, probs)]
        calls += [
            functools.partial(cb.PerLabelCalibration(method).fit, probs, targets)
            for method in ("platt", "isotonic", "auto")
        ]
        row(
            f"{rows:,} × {labels:,}",
            *(f"{size:.0f}" for size in (2 * probs.nbytes / 1e6 + 150, *map(common.extra_memory, calls))),
        )


BENCHMARKS = [arrays_and_frames, command_line, wide_tables, table_memory, memory]
