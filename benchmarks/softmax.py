"""The nine classic calibrators and the metrics, beside Fiducio and probmetrics."""

import functools
import sys

import fiducio
import numpy as np
import torch
from scipy.special import softmax

import calibrant as cb
from benchmarks import common
from benchmarks.common import row, table, timed, times, versus

METHODS = {
    "TS": "TemperatureScaling",
    "ETS": "EnsembleTemperatureScaling",
    "VS": "VectorScaling",
    "MS": "MatrixScaling",
    "MSc": "TranslationInvariantMatrixScaling",
    "DC": "DirichletCalibration",
    "CDC": "ClassConditionalMatrixScaling",
    "CMSap": "ArgmaxPreservingMatrixScaling",
    "CMSop": "OrderPreservingMatrixScaling",
}
METRICS = [
    "negative_log_likelihood",
    "brier_score",
    "expected_calibration_error",
    "average_calibration_error",
    "reliability_curve",
]


@functools.cache
def datasets():
    sets = {"hippocampus": common.flattened(common.hippocampus("calibration"))} if common.SHARED.exists() else {}
    return sets | {
        "C=2, 1.05M": common.segmentations(2, 4, (64, 64, 64)),
        "C=4, 1.05M": common.segmentations(4, 4, (64, 64, 64)),
        "C=19, 1.05M": common.segmentations(19, 4, (512, 512)),
        "C=150, 66k": common.segmentations(150, 4, (128, 128)),
    }


def plain(name, **settings):
    method = getattr(cb, name)
    return method(**{key: 0 for key in ("lambda_reg", "mu_reg") if key in method().get_params()}, **settings)


def peer_fit(name, logits, labels, **settings):
    return getattr(fiducio, name)(device="cpu", **settings).fit(torch.from_numpy(logits), torch.from_numpy(labels))


def nll(calibrator, logits, labels):
    return cb.negative_log_likelihood(calibrator.transform(logits), labels)


def time_to_match(name, data, nll_to_reach):
    """The time of the shortest unpenalised fit that is as good as the peer's, if that stopped short of the optimum."""
    for max_iter in (1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 100):
        took, fitted = timed(functools.partial(plain(name, max_iter=max_iter).fit, *data), 0.2)
        if nll(fitted, *data) <= nll_to_reach:
            break
    return took


def compare_fits(title, ours, *, match=False, **peer_settings):
    table(title, "method", *datasets())
    ratios, matched, higher = [], [], []
    for short, name in METHODS.items():
        cells = []
        for label, data in datasets().items():
            # Where Fiducio would take minutes, both get fewer of the four cases.
            if data[0].shape[1] >= 19 and not match:
                data = [array[:1] for array in data]
            elif data[0].shape[1] == 150 and getattr(cb, name).experts:
                data = [array[:2] for array in data]
            mine, fitted = timed(functools.partial(ours(name).fit, *data), 0.5)
            theirs, peer = timed(functools.partial(peer_fit, name, *data, **peer_settings), 0.5)
            own, other = nll(fitted, *data), nll(peer, *data)
            quick = time_to_match(name, data, other) if match and theirs < 10 * mine and own < 0.999 * other else mine
            ratios.append(theirs / mine)
            matched.append(theirs / quick)
            cells.append(versus(mine, theirs) + (f" ({times(theirs / quick)})" if quick != mine else ""))
            if own > other * (1 + 1e-4):
                higher.append(f"{short} on {label} ({own:.5g} against {other:.5g})")
        row(short, *cells)
    print(f"\nLeast {times(min(ratios))}, geometric mean {times(common.geometric_mean(ratios))}.")
    if match:
        mean = times(common.geometric_mean(matched))
        print(f"Stopped at Fiducio's NLL (in brackets): least {times(min(matched))}, geometric mean {mean}.")
    print(f"Training NLL above Fiducio's by more than 1e-4, relative: {'; '.join(higher) or 'none'}.")


def fit():
    compare_fits("`fit` without a penalty, against Fiducio's L-BFGS", plain, match=True, optimizer="lbfgs")


def defaults():
    compare_fits("`fit`, both with default settings", lambda name: getattr(cb, name)())


def small():
    from probmetrics.calibrators import get_calibrator

    table(
        "`fit` on 5,000 rows, against the faster of Fiducio's L-BFGS and probmetrics", "method", "C=2", "C=10", "C=100"
    )
    rivals = {"TS": "temp-scaling", "ETS": "ts-mix", "VS": "svs", "MS": "sms", "MSc": "sms", "DC": "sms"}
    for short, name in METHODS.items():
        cells = []
        for classes in (2, 10, 100):
            rng = np.random.default_rng(classes)
            logits = 5 * rng.standard_normal((5000, classes), dtype=np.float32)
            labels = (logits / 1.8 + rng.gumbel(size=logits.shape)).argmax(axis=1)
            theirs = timed(functools.partial(peer_fit, name, logits, labels, optimizer="lbfgs"), 0.5)[0]
            if short in rivals:
                rival = get_calibrator(rivals[short])
                rival.fit(probs := softmax(logits, axis=1), labels)  # compiles
                theirs = min(theirs, timed(functools.partial(rival.fit, probs, labels), 0.5)[0])
            cells.append(versus(timed(functools.partial(getattr(cb, name)().fit, logits, labels), 0.5)[0], theirs))
        row(short, *cells)


def transform():
    table("`transform` and the metrics, against Fiducio", "function", *datasets())
    for short, name in METHODS.items():
        cells = []
        for logits, labels in datasets().values():
            mine, peer = getattr(cb, name)().fit(logits, labels), peer_fit(name, logits, labels, max_iter=2)
            tensor = torch.from_numpy(logits)
            cells.append(versus(*(timed(functools.partial(one.transform, tensor), 0.3)[0] for one in (mine, peer))))
        row(short, *cells)
    for name in METRICS:
        cells = []
        for logits, labels in datasets().values():
            data = torch.from_numpy(softmax(logits, axis=1)), torch.from_numpy(labels)
            cells.append(
                versus(*(timed(functools.partial(getattr(lib, name), *data), 0.3)[0] for lib in (cb, fiducio)))
            )
        row(f"`{name}`", *cells)


def module():
    """Each cell is `transform`, the module in torch, and the module in onnxruntime."""
    import onnxruntime

    data = {name: pair for name, pair in datasets().items() if name.startswith(("C=4", "C=19"))}
    table("`to_torch()`: `transform`, then the module in torch and in onnxruntime", "method", *data)
    for name in ("TemperatureScaling", "MatrixScaling", "ArgmaxPreservingMatrixScaling", "SpatialScaling"):
        cells = []
        for logits, labels in data.values():
            calibrator, tensor = getattr(cb, name)().fit(logits, labels), torch.from_numpy(logits)
            program = torch.onnx.export(calibrator.to_torch().eval(), (tensor,), input_names=["x"], verbose=False)
            session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
            calls = [
                (calibrator.transform, tensor),
                (calibrator.to_torch(), tensor),
                (session.run, None, {"x": logits}),
            ]
            cells.append(", ".join(common.seconds(timed(functools.partial(*call))[0]) for call in calls))
        row(f"`{name}`", *cells)


def memory():
    table("Memory beyond the input in a default `fit`, MB", "data", "input", "allowed", *METHODS)
    large = {
        "C=4, 16.8M": common.segmentations(4, 8, (128, 128, 128)),
        "C=19, 4.2M": common.segmentations(19, 16, (512, 512)),
    }
    for label, data in (datasets() | large).items():
        used = [common.extra_memory(functools.partial(getattr(cb, name)().fit, *data)) for name in METHODS.values()]
        row(label, *(f"{size:.0f}" for size in (data[0].nbytes / 1e6, data[0].nbytes / 4e6 + 150, *used)))


def start_up():
    table("Start-up, as a whole process", "importing a calibrator", "the same from Fiducio", "share")
    ours, theirs = (
        timed(functools.partial(common.run, [sys.executable, "-c", f"from {name} import TemperatureScaling"]), 4)[0]
        for name in ("calibrant", "fiducio")
    )
    row(common.seconds(ours), common.seconds(theirs), f"{ours / theirs:.2f}")


# `small` needs probmetrics: see `make bench-probmetrics`.
BENCHMARKS = [fit, defaults, transform, module, memory, start_up]
