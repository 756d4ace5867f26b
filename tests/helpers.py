"""Data with a known truth, and short ways to check results."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.softmax.calibrators import SOFTMAX_CALIBRATORS, Unchanged

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
# In CI, missing data is a failure.
needs_shared = pytest.mark.skipif(
    not SHARED.exists() and not os.environ.get("CI"), reason="the real model outputs in ../shared/data are absent"
)

# A calibrator class joins this list, and so every contract test, through the package's own table.
METHODS = [kind for kind in SOFTMAX_CALIBRATORS if kind is not Unchanged]
POINTWISE = [kind for kind in METHODS if kind not in (cb.SpatialScaling, cb.NeuralScaling)]
EVERY = [*METHODS, cb.AutoCalibrator]


def each(kinds):
    return pytest.mark.parametrize("method", kinds, ids=lambda kind: kind.__name__)


def plain(method, **settings):
    return method(**{key: 0 for key in ("lambda_reg", "mu_reg") if key in method().get_params()} | settings)


def draw(logits, rng):
    """Labels from softmax(logits) over axis 1."""
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def problem(shape=(600, 4), seed=0, temperature=2.0, scale=3.0):
    """Over-confident logits with class biases, and labels."""
    rng = np.random.default_rng(seed)
    logits = (scale * rng.standard_normal(shape)).astype(np.float32)
    bias = np.linspace(0.4, -0.4, shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    return logits, draw(logits / temperature + bias, rng)


def nll(probs, labels):
    chosen = np.take_along_axis(np.asarray(probs, np.float64), np.expand_dims(labels, 1).astype(int), 1)
    return float(-np.log(np.maximum(chosen, 1e-300)).mean())


def raw_nll(logits, labels):
    return nll(softmax(logits.astype(np.float64), axis=1), labels)


def binary_nll(probs, targets):
    probs = np.clip(np.asarray(probs, np.float64), 1e-12, 1 - 1e-12)
    return float(-np.mean(targets * np.log(probs) + (1 - targets) * np.log1p(-probs)))


def labelled(rows=3000, labels=4, seed=0, slope=0.6, shift=-0.8):
    """Miscalibrated probabilities and 0/1 targets."""
    rng = np.random.default_rng(seed)
    logits = 2.5 * rng.standard_normal((rows, labels)) - 1
    return expit(logits), (rng.random(logits.shape) < expit(slope * logits + shift)).astype(np.int64)


def hippocampus(part):
    return cb.read_cases(SHARED / "hippocampus" / part / "logits", SHARED / "hippocampus" / part / "labels")


def files_under(folder):
    """All but the record of what was written."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != ".calibrant")
    return sorted(str(path.relative_to(folder)) for path in paths)


def volumes(shape, count=3, seed=0, classes=3):
    """Logits and labels of made-up segmentations."""
    cases = [synthetic.segmentation(classes, shape, seed + case) for case in range(count)]
    return tuple(map(np.stack, zip(*cases, strict=True)))
