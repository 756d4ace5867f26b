"""From any classifier's scores to calibrated logits, (rows, classes) or for labels (rows, labels, 2)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, softmax

from calibrant.backend.arrays import Array
from calibrant.backend.process import computing
from calibrant.backend.tails import LOG_ZERO
from calibrant.engine.duplicates import is_discrete
from calibrant.engine.tiles import Tile
from calibrant.fitted.estimator import is_per_label
from calibrant.inputs.checks import looks_like_probabilities
from calibrant.labels.duplicates import estimate_copy_count
from calibrant.labels.histograms import MASK_DISTANCE
from calibrant.labels.reading import MIN_SCORE
from calibrant.labels.table import LabelTable
from calibrant.multilabel.bounds import compress_excess
from calibrant.multilabel.calibrator import PerLabelCalibration
from calibrant.multilabel.shrinkage import (
    SOFTENING_Z_SCORE,
    compute_evidence_weight,
    compute_sharpening_weight,
    compute_underconfidence_evidence,
    count_inseparable_cells,
)
from calibrant.registry import make_calibrator, needs_labels
from calibrant.softmax.calibrators import MatrixScaling, VectorScaling
from calibrant.softmax.fit.bounds import estimate_max_margin
from calibrant.softmax.fit.temperature import TemperatureObjective, gap_tiles
from calibrant.softmax.model.encoding import Encoding
from calibrant.solvers.newton import newton
from calibrant.solvers.objective import Tolerance

# Beyond a bend, a gap to the top score counts only by its logarithm.
_BENDS = (None, 3.0, 0.3)
# A bend's weight falls by a factor of e for each so many nats that it loses to the best.
_NATS = 2.0
# Unlike a network's logits, an arbitrary classifier's scores give little reason to expect a temperature of 1.
_TEMPERATURE_PRIOR = 0.4
_ROUGH = Tolerance(1e-4, leap=100)
_USUAL_RANGE = 4.0
_MOST_MATRIX_CLASSES = 200
_BEND_ROWS = 10_000
_LEAST_PROBABILITY = 1e-300
# A gain counts from this many standard deviations above its mean on calibrated data.
_GAIN_Z_SCORE = 1.75
_HALF_WEIGHT_ERROR_COUNT = 0.5
# So few exact zeros are not a rounding level, so they stand for a probability far below the others.
_MAX_ISOLATED_ZEROS = 3
_ISOLATED_ZERO_PROBABILITY = 1e-30
# Keeps the mean of several copies' logits finite.
_MAX_MASK_OFFSET = 1e30


@dataclass(frozen=True, eq=False)
class BentMatrix:
    """Matrix scaling on a mix of the scores and of bent ones, which tames heavy tails such as naive Bayes has."""

    floor: float | None  # for probabilities
    max_margin: float
    factors: Array  # of each bend
    offset: float
    weights: Array  # (classes, classes + 1), or (classes, 2) for a diagonal matrix
    # The weight of the uncalibrated logits in the output.
    raw_slope: float = 0.0

    def __call__(self, scores: Array) -> Array:
        unbounded = _logits(scores, self.floor)
        logits = _bound_margins(unbounded, self.max_margin)
        features = _mixed(logits, self.factors) - self.offset
        slopes = self.weights[:, :-1]
        outputs = features * slopes[:, 0] if slopes.shape[1] == 1 else features @ slopes.T
        outputs += self.weights[:, -1] + self.raw_slope * logits
        # A masked class, whose margin is far out of range, keeps a probability of 0.
        margins = unbounded.max(axis=1, keepdims=True) - unbounded
        return outputs - (margins - max(MASK_DISTANCE * self.max_margin, -LOG_ZERO)).clip(0, _MAX_MASK_OFFSET)


@dataclass(frozen=True, eq=False)
class NamedMethod:
    """One of calibrant's calibrators. A per-label one takes each class against the rest."""

    calibrator: Any
    are_probabilities: bool
    is_multilabel: bool

    def inputs(self, scores: Array) -> Array:
        """Decision values that all lie in [0, 1] must not be mistaken for probabilities."""
        if not is_per_label(self.calibrator):
            return scores if self.are_probabilities else scores - scores.max(axis=1, keepdims=True)
        scores = scores[:, 1] if scores.shape[1] == 2 and not self.is_multilabel else scores
        return expit(scores) if self.calibrator.input_type == "probs" and not self.are_probabilities else scores

    def __call__(self, scores: Array) -> Array:
        probs = np.asarray(self.calibrator.transform(self.inputs(scores)), np.float64)
        if probs.ndim == 1 or self.is_multilabel:
            probs = np.stack([1 - probs, probs], axis=-1)
        return np.log(np.maximum(probs, _LEAST_PROBABILITY))


def fit_bent_matrix(scores: Array, targets: Array, weight: Array | None, input_type: str) -> BentMatrix:
    """Fit on (rows, classes) `scores`. With `input_type="scores"` they have no uncalibrated probabilities."""
    # As elsewhere, an exact zero stands for a quarter of the smallest probability that the data shows.
    floor = max(scores[scores > 0].min() / 4, _LEAST_PROBABILITY) if input_type == "probs" else None
    if floor is not None and np.count_nonzero(scores == 0) <= _MAX_ISOLATED_ZEROS:
        floor = max(min(floor**3, _ISOLATED_ZERO_PROBABILITY), _LEAST_PROBABILITY)
    logits, targets, weight = _distinct_rows(_logits(scores, floor), targets, weight)
    max_margin = estimate_max_margin(Tile(np.ascontiguousarray(logits.T)), Encoding())
    is_inlier = logits.max(axis=1) - logits[np.arange(len(targets)), targets] <= max_margin
    logits = _bound_margins(logits[is_inlier], max_margin)
    targets = targets[is_inlier]
    weight = weight[is_inlier]

    subset = slice(None, None, -(-len(targets) // _BEND_ROWS))
    with computing():
        trials = [_best_slope(_bent(logits[subset], bend), targets[subset], weight[subset]) for bend in _BENDS]
    slopes, losses = np.transpose(trials)
    factors = slopes * softmax(-losses / _NATS)
    features = _mixed(logits, factors)
    # Centred scores cannot be mistaken for probabilities.
    offset = float(features.mean())
    kind = MatrixScaling if scores.shape[1] <= _MOST_MATRIX_CLASSES else VectorScaling
    weights = kind(device="cpu").fit(features - offset, targets, sample_weight=weight).weights_
    model = BentMatrix(floor, max_margin, factors, offset, weights.astype(np.float64))
    if input_type == "scores":
        return model
    with computing():
        return _shrink_model(model, float(slopes[_BENDS.index(None)]), logits, targets, weight)


def _shrink_model(model: BentMatrix, slope: float, logits: Array, targets: Array, weight: Array) -> BentMatrix:
    """Interpolate from the uncalibrated `logits` via `slope * logits` to `model`, as far as each step has evidence."""

    def compute_loss(outputs: Array) -> float:
        return float(-weight @ log_softmax(outputs, axis=1)[np.arange(len(targets)), targets])

    slope_loss = compute_loss(slope * logits)
    model_loss = compute_loss(replace(model, floor=None)(logits))
    z_score = SOFTENING_Z_SCORE if slope < 1 else _GAIN_Z_SCORE
    slope_weight = float(compute_evidence_weight(np.float64(compute_loss(logits) - slope_loss), 1, z_score))
    model_weight = float(compute_evidence_weight(np.float64(slope_loss - model_loss), logits.shape[1], _GAIN_Z_SCORE))
    slope_weight = max(slope_weight, model_weight)
    if slope > 1:
        # Without errors the likelihood rises with the slope indefinitely, so it is no evidence for more confidence.
        error_weight = compute_sharpening_weight(_count_errors(logits, targets, weight), _HALF_WEIGHT_ERROR_COUNT)
        slope_weight *= error_weight
        model_weight *= error_weight
    raw_slope = 1 - slope_weight + (slope_weight - model_weight) * slope
    return replace(model, weights=model_weight * model.weights, raw_slope=raw_slope)


def _count_errors(logits: Array, targets: Array, weight: Array) -> float:
    """Return the evidence for a higher slope, as a weight of errors. Two classes count only inseparable rows."""
    error_count = weight @ (logits.argmax(axis=1) != targets)
    expected_error_count = weight @ (1 - softmax(logits, axis=1).max(axis=1))
    evidence = float(compute_underconfidence_evidence(error_count, expected_error_count))
    if logits.shape[1] > 2:
        return evidence + float(error_count)
    table = LabelTable(np.diff(logits).T, targets[None].astype(np.int8), weight[None])
    return evidence + float(count_inseparable_cells(table)[0])


def _bound_margins(logits: Array, max_margin: float) -> Array:
    """Compress each distance below its row's maximum that exceeds `max_margin`, preserving the order."""
    peaks = logits.max(axis=1, keepdims=True)
    excess = (peaks - logits - max_margin).clip(0, _MAX_MASK_OFFSET)
    return np.where(excess > 0, peaks - max_margin - compress_excess(excess), logits)


def fit_named(
    method: str, scores: Array, targets: Array, weight: Array | None, groups: Any, input_type: str
) -> NamedMethod:
    """Only "auto", which comes here for several labels, has folds that need the `groups`."""
    is_multilabel = targets.ndim == 2
    are_probabilities = input_type == "probs"
    if is_multilabel or needs_labels(method):
        # A multiclass logit is not the log odds of its class, and logits within [0, 1] would be refused.
        is_log_odds = (is_multilabel or scores.shape[1] == 2) and not looks_like_probabilities(scores)
        if input_type == "logits" and not is_log_odds:
            input_type = "scores"
        if input_type == "scores" and method == "beta":
            input_type = "probs"
        calibrator = PerLabelCalibration(method, input_type, threshold_metric=None)
    else:
        input_type = "probs" if are_probabilities else "logits"
        calibrator = make_calibrator(method, "auto", per_label=False, input_type=input_type, device="cpu")
    named = NamedMethod(calibrator, are_probabilities, is_multilabel)
    if not is_multilabel:
        (scores, targets, weight), groups = _distinct_rows(scores, targets, weight), None
        if needs_labels(method) and scores.shape[1] > 2:
            targets = targets[:, None] == np.arange(scores.shape[1])
    calibrator.fit(named.inputs(scores), targets, groups=groups, sample_weight=weight)
    return named


def _distinct_rows(scores: Array, targets: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    """In a fixed order, with their summed weights. So a weight of 2 gives to the last bit what two copies give."""
    weight = np.ones(len(targets)) if weight is None else weight
    counts = weight > 0
    scores = scores[counts].clip(MIN_SCORE, None).astype(np.float32).astype(np.float64)
    targets = targets[counts]
    direction = np.random.default_rng(0).uniform(1, 2, scores.shape[1])
    # A mask value would absorb the other scores in the sum.
    row_keys = (np.arcsinh(scores) * direction).sum(axis=1)
    _, first, inverse = np.unique(row_keys + 1j * targets, return_index=True, return_inverse=True)
    weight = np.bincount(inverse, weight[counts])
    if not is_discrete(scores.T, targets):
        weight /= estimate_copy_count(weight)
    return scores[first], targets[first], weight


def _logits(scores: Array, floor: float | None) -> Array:
    return scores if floor is None else np.log(np.maximum(scores, floor))


def _bent(logits: Array, bend: float | None) -> Array:
    return logits if bend is None else bend * np.arcsinh((logits - logits.max(axis=1, keepdims=True)) / bend)


def _mixed(logits: Array, factors: Array) -> Array:
    return sum(factor * _bent(logits, bend) for bend, factor in zip(_BENDS, factors, strict=True))


def _best_slope(logits: Array, targets: Array, weight: Array) -> tuple[float, float]:
    """One over the best temperature, and the summed loss there."""
    observations, mean_weight = max(weight.sum(), len(weight)), weight / weight.sum()
    scale = _USUAL_RANGE / (np.ptp(logits, axis=1) @ mean_weight or _USUAL_RANGE)
    tile = Tile(np.ascontiguousarray(scale * logits.T), targets, mean_weight.astype(np.float32))
    tiles = gap_tiles(Encoding(), None, tile)
    objective = TemperatureObjective(lambda sums: sums(tiles), 1.0, _TEMPERATURE_PRIOR / observations)
    found = newton(objective, np.zeros((1, 1)), None, _ROUGH, 50)
    return scale * np.exp(found.x[0, 0]), observations * (found.loss - objective.prior(found.x))[0]
