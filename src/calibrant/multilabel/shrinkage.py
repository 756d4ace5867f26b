"""Shrink Platt and beta fits toward the identity where the data gives weak evidence for a change."""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import softplus
from calibrant.labels.table import LabelTable
from calibrant.multilabel.logistic import Logistic, LogisticFit

# A likelihood gain is ignored up to this many standard deviations above its mean on calibrated data. Overconfidence
# raises the NLL more than underconfidence, so a lower slope needs less evidence than any other change.
SOFTENING_Z_SCORE = 0.5
_DEFAULT_Z_SCORE = 2.5
# The James-Stein estimator has 1. The fit is regularized already, so a clear gain must not be shrunk again.
_WEIGHT_EXPONENT = 4
# With this many overlapping cells, an increase of the slope is applied halfway.
_HALF_WEIGHT_OVERLAP = 2.0
# A model that predicts more errors than this for each one that it makes is underconfident, even if they are few.
_MIN_UNDERCONFIDENCE_RATIO = 100.0
_RATIO_PER_OVERLAP = 25.0


def count_inseparable_cells(table: LabelTable) -> Array:
    """Return the smaller of the two classes' weights within the other's score range: 0 if a label is separable."""
    is_positive = table.targets == 1
    is_negative = table.targets == 0
    min_positive = table.scores.min(axis=1, where=is_positive, initial=np.inf, keepdims=True)
    max_negative = table.scores.max(axis=1, where=is_negative, initial=-np.inf, keepdims=True)
    weights = table.weights()
    positive_overlap = np.vecdot(weights, is_positive & (table.scores <= max_negative))
    negative_overlap = np.vecdot(weights, is_negative & (table.scores >= min_positive))
    return np.minimum(positive_overlap, negative_overlap)


def shrink_parameters(family: Logistic, fit: LogisticFit, table: LabelTable, is_usable: Array) -> Array:
    """Return the parameters after two shrinkage steps: toward zero intercept, and from there toward the identity."""
    is_fitted = is_usable & fit.converged
    if not is_fitted.any():
        return fit.theta
    identity = np.tile(family.identity, (len(table), 1))
    overlap = count_inseparable_cells(table)
    error_counts, expected_error_counts = _count_errors(table, family.scale.input_type)
    if not (overlap + error_counts)[is_fitted].any():
        return identity
    overlap = overlap + compute_underconfidence_evidence(error_counts, expected_error_counts)

    slopes_only = _remove_intercept(family, fit)
    identity_loss, slopes_loss, full_loss = _compute_losses(family, [identity, slopes_only, fit.theta], table)
    # The effective number of parameters, which the prior reduces.
    degrees_of_freedom = np.zeros(fit.theta.shape)
    covariance = np.linalg.pinv(fit.hessian[is_fitted])
    degrees_of_freedom[is_fitted] = 1 - np.einsum("lij,lji->li", covariance, fit.prior.precision[is_fitted])
    slope_dof, intercept_dof = np.split(degrees_of_freedom, [family.slopes], axis=1)
    is_softer = (slopes_only[:, : family.slopes] < 1).all(axis=1)
    z_scores = np.where(is_softer, SOFTENING_Z_SCORE, _DEFAULT_Z_SCORE)
    slope_weights = _compute_weights(identity_loss - slopes_loss, slope_dof, z_scores, is_fitted)
    intercept_weights = _compute_weights(slopes_loss - full_loss, intercept_dof, _DEFAULT_Z_SCORE, is_fitted)
    theta = identity + np.maximum(slope_weights, intercept_weights) * (slopes_only - identity)
    theta += intercept_weights * (fit.theta - slopes_only)

    # Without overlap the likelihood rises with the slope indefinitely, so it is no evidence for any slope above 1.
    slopes = theta[:, : family.slopes].max(axis=1)
    shared_slope = _limit_slope(slopes[is_fitted].mean(), 1.0, overlap[is_fitted].sum())
    limited_slopes = _limit_slope(slopes, max(float(shared_slope), 1.0), overlap)
    # Scaling the intercept too preserves the decision boundary.
    return theta * (limited_slopes / slopes)[:, None]


def _count_errors(table: LabelTable, input_type: str) -> tuple[Array, Array]:
    """Return each label's weight of uncalibrated probabilities on the wrong side of 0.5, and its expectation."""
    if input_type == "probs":
        is_predicted = table.scores > 0.5
        error_probs = np.minimum(table.scores, 1 - table.scores)
    else:
        is_predicted = table.scores > 0
        error_odds = np.exp(-abs(table.scores))
        error_probs = error_odds / (1 + error_odds)
    weights = table.weights()
    return np.vecdot(weights, table.targets != is_predicted), np.vecdot(weights, error_probs)


def compute_underconfidence_evidence(error_count: Array, expected_error_count: Array) -> Array:
    """Return the evidence from far fewer errors than expected, as a count of overlapping cells: 0 without errors."""
    excess_ratio = expected_error_count / np.maximum(error_count, 1) - _MIN_UNDERCONFIDENCE_RATIO
    return np.where(error_count > 0, np.maximum(excess_ratio, 0) / _RATIO_PER_OVERLAP, 0)


def compute_sharpening_weight(error_count: Array, half_weight_count: float) -> Array:
    """Return the fraction of an increase in confidence that is applied: 0 without errors, and near 1 with many."""
    return error_count**2 / (error_count**2 + half_weight_count**2)


def _limit_slope(slope: Array, limit: float, overlap: Array) -> Array:
    weight = compute_sharpening_weight(overlap, _HALF_WEIGHT_OVERLAP)
    return np.minimum(slope, limit + weight * (slope - limit).clip(0))


def _remove_intercept(family: Logistic, fit: LogisticFit) -> Array:
    """Return the optimum of the quadratic approximation to the loss with the intercept fixed at 0."""
    if family.keeps_decision:
        return fit.theta
    hessian = np.nan_to_num(fit.hessian)
    slope_steps = (np.linalg.pinv(hessian[:, :-1, :-1]) @ hessian[:, :-1, -1:])[..., 0] * fit.theta[:, -1:]
    theta = np.zeros_like(fit.theta)
    theta[:, :-1] = np.maximum(fit.theta[:, :-1] + slope_steps, fit.theta[:, :-1] / 2)
    return theta


def _compute_losses(family: Logistic, candidates: list[Array], table: LabelTable) -> Array:
    """Return the summed loss of each of the (L, K) `candidates`, with shape (candidates, L)."""
    parameters = np.stack(candidates, axis=1).astype(np.float32)
    losses = np.empty(parameters.shape[:2])
    for labels in table.label_runs():
        subset = table.part(labels)
        features = family.features(family.scale(subset.scores.astype(np.float64), labels))
        features *= (1 - 2 * subset.targets)[:, None]
        losses[labels] = np.vecdot(softplus(parameters[labels] @ features), subset.weights()[:, None])
    return losses.T


def _compute_weights(gains: Array, degrees_of_freedom: Array, z_scores: Array, is_fitted: Array) -> Array:
    """Return (L, 1) James-Stein weights, from each label's likelihood gain or from their sum if that gives more."""
    pooled_weights = compute_evidence_weight(gains[is_fitted].sum(), degrees_of_freedom.sum(), z_scores)
    label_weights = compute_evidence_weight(gains, degrees_of_freedom.shape[1], z_scores, np.count_nonzero(is_fitted))
    return np.maximum(label_weights, pooled_weights)[:, None]


def compute_evidence_weight(gain: Array, degrees_of_freedom: float, z_score: Array, test_count: Array = 1) -> Array:
    """Return a weight in [0, 1] for a model with this log-likelihood `gain`: 0 if chance can explain the gain."""
    # On calibrated data, twice the gain has a chi-squared distribution. The logarithm is Bonferroni's correction.
    mean = max(degrees_of_freedom, 0) / 2
    null_gain = mean + z_score * np.sqrt(mean) + np.log(test_count)
    is_significant = gain > null_gain
    return np.where(is_significant, 1 - (null_gain / np.where(is_significant, gain, 1)) ** _WEIGHT_EXPONENT, 0)
