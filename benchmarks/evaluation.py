"""`evaluate` and its report, beside a script of Fiducio's metrics and SciPy's distance transform."""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

import fiducio
import torch
from scipy import ndimage

import calibrant as cb
from benchmarks import common
from benchmarks.common import SHARED, row, seconds, table, timed, versus
from benchmarks.softmax import peer_fit
from calibrant.demo import synthetic


def peer_script(cases, calibrator):
    """Fewer metrics than ours, and no interval."""
    for case in cases:
        logits, labels = torch.from_numpy(case.predictions[None]).float(), torch.from_numpy(case.targets[None]).long()
        edge = ndimage.grey_dilation(case.targets, 3) != ndimage.grey_erosion(case.targets, 3)
        near = torch.from_numpy(ndimage.distance_transform_edt(~edge)[None] <= 2)
        for probs in (logits.softmax(1), calibrator.transform(logits)):
            fiducio.negative_log_likelihood(probs, labels)
            fiducio.brier_score(probs, labels)
            for mask in (None, near):
                fiducio.reliability_curve(probs, labels, mask)


def evaluation():
    train, test, folder = common.hippocampus("calibration"), common.hippocampus("test"), SHARED / "hippocampus" / "test"
    ours = cb.ArgmaxPreservingMatrixScaling().fit(train)
    peer = peer_fit("ArgmaxPreservingMatrixScaling", *common.flattened(train), optimizer="lbfgs")
    table("Evaluation on the hippocampus test cases", "work", "result")
    took = timed(lambda: cb.evaluate(test, calibrator=ours))[0]
    row("`evaluate`, against the script", versus(took, timed(lambda: peer_script(test, peer))[0]))
    row(
        "`evaluate` on ten times the cases",
        f"{timed(lambda: cb.evaluate(test * 10, calibrator=ours))[0] / took:.1f} times as long",
    )
    importing = timed(functools.partial(common.run, [sys.executable, "-c", "import fiducio"]), 3)[0]
    with tempfile.TemporaryDirectory() as name:
        for calibrator in (ours, cb.SpatialScaling().fit(train)):
            calibrator.save(saved := Path(name, "cal.json"))
            command = [
                "evaluate",
                folder / "logits",
                folder / "labels",
                "--calibrator",
                saved,
                "--report",
                Path(name, "r.html"),
            ]
            took = timed(functools.partial(common.run, [*common.CALIBRANT, *command]), 3)[0]
            row(
                f"`calibrant evaluate --report`, {type(calibrator).__name__}",
                f"{seconds(took)}, {took / importing:.1f} times `import fiducio`",
            )


def comparing():
    """A calibrator's sums are what `evaluate` takes without one, which also reads and checks the data."""
    columns = ("`compare` of one", "of four", "each further one", "its `transform`", "its sums")
    table("`compare` with one calibrator and with four", "data", *columns)
    methods = [cb.TemperatureScaling, cb.VectorScaling, cb.MatrixScaling, cb.ArgmaxPreservingMatrixScaling]
    of_classes = [method() for method in methods]
    of_labels = [cb.PerLabelCalibration(method) for method in ("platt", "beta", "isotonic", "auto")]
    sets = {
        "4 cases of 32², 3 classes": (common.segmentations(3, 4, (32, 32)), of_classes),
        "12 cases of 96³, 5 classes": (common.segmentations(5, 12, (96, 96, 96)), of_classes),
        "8 cases of 512², 40 classes": (common.segmentations(40, 8, (512, 512)), of_classes),
        "200,000 rows, 10 classes": (as_rows(*common.segmentations(10, 1, (400, 500))), of_classes),
        "300,000 rows, 2 classes": (as_rows(*common.segmentations(2, 1, (600, 500))), of_classes),
        "1,000 rows, 5 labels": (synthetic.multilabel(1_000, 5, 0), of_labels),
        "300,000 rows, 30 labels": (synthetic.multilabel(300_000, 30, 0), of_labels),
    }
    for title, (data, calibrators) in sets.items():
        fitted = {str(number): one.fit(*data) for number, one in enumerate(calibrators)}
        first, *further = fitted.values()
        one, four = (timed(functools.partial(printed, cb.compare, *data, own))[0] for own in ({"0": first}, fitted))
        transform = statistics.fmean(timed(functools.partial(own.transform, data[0]))[0] for own in further)
        sums = timed(functools.partial(printed, cb.evaluate, *data))[0]
        row(title, *map(seconds, (one, four, (four - one) / len(further), transform, sums)))


def as_rows(logits, labels):
    return logits.reshape(logits.shape[1], -1).T.copy(), labels.ravel()


def printed(function, *arguments):
    return str(function(*arguments))


BENCHMARKS = [*([evaluation] if SHARED.exists() else []), comparing]
