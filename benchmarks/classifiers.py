"""Decisions, a clinical evaluation and `CalibratedClassifier`, beside scikit-learn."""

import functools

import numpy as np
from scipy.special import logit, ndtr
from sklearn import datasets, metrics
from sklearn.calibration import CalibratedClassifierCV, calibration_curve
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import calibrant as cb
from benchmarks.common import SHARED, geometric_mean, once, row, seconds, table, timed, versus
from calibrant.demo import synthetic
from calibrant.sklearn import CalibratedClassifier

SPLITS = range(100, 110)
MODELS = {
    "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    "linear SVM": make_pipeline(StandardScaler(), LinearSVC()),
    "naive Bayes": GaussianNB(),
    "random forest": RandomForestClassifier(50, random_state=0),
}
DATA = {"breast cancer": datasets.load_breast_cancer, "digits": datasets.load_digits, "wine": datasets.load_wine}


def decisions():
    data = np.load(SHARED / "ptbxl.npz")
    table("Thresholds on PTB-XL's 71 labels", "fitted on", "rule", "macro F1", "micro F1", "flags", "true")
    for fitted, scored in (("val", "test"), ("test", "val")):
        probs, targets, truth = data[f"{fitted}_probs"], data[f"{fitted}_labels"], data[f"{scored}_labels"]
        default = cb.PerLabelCalibration().fit(probs, targets)
        exact = default.with_thresholds(cb.tune_thresholds(default.transform(probs), targets))
        for name, calibrator in (("the exact cut", exact), ("default", default)):
            chosen = calibrator.predict(data[f"{scored}_probs"])
            scores = (f"{metrics.f1_score(truth, chosen, average=kind):.3f}" for kind in ("macro", "micro"))
            row(fitted, name, *scores, f"{chosen.sum():,}", f"{int(truth.sum()):,}")


def wrapper():
    columns = ("its best method", "its NLL", "ours", "its `fit`", "ours")
    table(
        f"`CalibratedClassifier` against `CalibratedClassifierCV`, over {len(SPLITS)} splits", "data, model", *columns
    )
    ratios = []
    for data_name, load in DATA.items():
        features, y = load(return_X_y=True)
        for model_name, model in MODELS.items():
            rivals = {
                name: CalibratedClassifierCV(model, method=name) for name in ("sigmoid", "isotonic", "temperature")
            }
            found = {name: [] for name in (*rivals, "ours")}
            for seed in SPLITS:
                train, test, train_y, test_y = train_test_split(
                    features, y, test_size=0.4, random_state=seed, stratify=y
                )
                for name, one in (rivals | {"ours": CalibratedClassifier(model)}).items():
                    took = once(functools.partial(one.fit, train, train_y))
                    found[name].append((metrics.log_loss(test_y, one.predict_proba(test)), took))
            means = {name: np.mean(values, axis=0) for name, values in found.items()}
            best = min(rivals, key=lambda name: means[name][0])
            ratios.append(means["ours"] / means[best])
            cells = [f"{means[name][0]:.4f}" for name in (best, "ours")]
            row(f"{data_name}, {model_name}", best, *cells, *(seconds(means[name][1]) for name in (best, "ours")))
    nll, took = (geometric_mean(column) for column in np.transpose(ratios))
    print(f"\nIn the geometric mean, ours has {nll:.3f} times the NLL and takes {took:.2f} times as long.")


def peer_script(probs, targets):
    """The same figures, without any interval."""
    for p, y in zip(probs.T, targets.T, strict=True):
        x = logit(p.astype(float).clip(1e-12, 1 - 1e-12))
        for measure in (metrics.roc_auc_score, metrics.average_precision_score, metrics.log_loss):
            measure(y, p)
        metrics.brier_score_loss(y, p)
        metrics.confusion_matrix(y, p > 0.5)
        calibration_curve(y, p, n_bins=15, strategy="quantile")
        LogisticRegression(alpha=0).fit(x[:, None], y)


def evaluation():
    table(
        "`evaluate` on yes/no labels, against a scikit-learn script",
        "rows × labels",
        "raw",
        "with a calibrator",
        "in groups",
    )
    for rows, labels in ((2_000, 14), (200_000, 50), (5_000, 500), (2_000_000, 1)):
        probs, targets = synthetic.multilabel(rows, labels, 0)
        calibrator = cb.PerLabelCalibration().fit(*synthetic.multilabel(5_000, labels, 1))
        raw, after = (
            once(functools.partial(peer_script, one, targets)) for one in (probs, calibrator.transform(probs))
        )
        calls = [{}, {"calibrator": calibrator}, {"calibrator": calibrator, "groups": np.arange(rows) // 4}]
        ours = [timed(functools.partial(cb.evaluate, probs, targets, **options))[0] for options in calls]
        row(f"{rows:,} × {labels:,}", *map(versus, ours, (raw, raw + after, raw + after), strict=True))


def coverage():
    title = "How often the 95% interval of the macro AUC covers it, and that of a paired difference, in 2,000 samples"
    columns = [
        f"{count} positives a label, {where}" for count in (5, 10) for where in ("scattered", "on the same rows")
    ]
    table(title, "labels", "true AUC", *columns)
    rng = np.random.default_rng(0)
    for labels in (2, 6, 20):
        for distance in (1.0, 2.5):
            cells = []
            for positives in (5, 10):
                together = np.broadcast_to(np.arange(300)[:, None] < positives, (300, labels))
                for targets in (rng.permuted(together, axis=0), together):
                    covered = [are_covered(targets, distance, rng) for _ in range(2000)]
                    cells.append("{:.1%} and {:.1%}".format(*np.mean(covered, axis=0)))
            row(labels, f"{ndtr(distance / np.sqrt(2)):.2f}", *cells)


def are_covered(targets, distance, rng):
    auc, lower = ndtr(np.array([distance, distance - 0.5]) / np.sqrt(2))
    noise, other = rng.standard_normal((2, *targets.shape))
    first, second = noise + distance * targets, 0.8 * noise + 0.6 * other + (distance - 0.5) * targets
    one, paired = cb.auc_interval(targets, first), cb.compare_auc(targets, first, second)
    return one.low < auc < one.high, paired.low < auc - lower < paired.high


BENCHMARKS = [*([decisions] if SHARED.exists() else []), wrapper, evaluation, coverage]
