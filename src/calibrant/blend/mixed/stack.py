"""A regression on the models' logits, with a prior toward the mean of what each says alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import logit, softplus
from calibrant.blend.truth import Truth
from calibrant.engine.folds import FOLDS
from calibrant.engine.pieces import TILE_NUMBERS, blocks
from calibrant.engine.threads import sum_over
from calibrant.solvers.newton import newton
from calibrant.solvers.objective import Derivatives, Tolerance

# The precisions that cross-validation chooses from, for how far weights lie from the prior's.
_STRENGTHS = 10 ** np.arange(-2, 5.1, 0.5)
_FIRST_STRENGTH = 30.0
# The quadratic model is made again if it chooses a prior that is this much weaker, at most so many times.
_MUCH_WEAKER, _ROUNDS = 20, 3
# For the sum of the weights, and the intercept.
_VAGUE = 0.1
# In nats of the summed loss.
_TOLERANCE = Tolerance(1e-7, 0.02, 20)
_MOST_STEPS = 40
_POSITIVES_FOR_OWN_WEIGHTS = 100
# Of a model's own slope: the most where its classes do not overlap, and the gap that is only float32's rounding.
_STEEPEST, _NO_GAP = 5.0, 1e-3


class Quadratic(NamedTuple):
    """The loss of each fold's own rows, near `theta`."""

    theta: Array
    loss: Array
    gradient: Array
    hessian: Array

    def held_out_loss(self, centres: Array, strength: float, kept: Array) -> float:
        """Summed over the folds, each fitted on the others with only the parameters in its row of `kept`."""
        folds = np.arange(FOLDS)[:, None]
        centres = centres[folds, kept]
        precision = precision_for(centres, strength)
        hessian = self.hessian.sum(axis=0) - self.hessian
        pull = hessian @ self.theta - (self.gradient.sum(axis=0) - self.gradient)
        system = hessian[folds[..., None], kept[:, :, None], kept[:, None]] + precision
        theta = np.zeros_like(pull)
        theta[folds, kept] = np.linalg.solve(system, pull[folds, kept, None] + precision @ centres[..., None])[..., 0]
        step = theta - self.theta
        return float((self.loss + np.vecdot(step, self.gradient + (self.hessian @ step[..., None])[..., 0] / 2)).sum())


@dataclass(frozen=True, eq=False)
class Regression:
    """One set of weights for some labels, or for all classes. The parameters are the weights, then an intercept.

    Each label starts from its `offset`, the logit of its base rate, so that one intercept serves them all.
    """

    of_models: Array  # (M, L, n)
    targets: Array
    offset: Array  # (L,)
    one_of_k: bool

    def features(self, rows: Array) -> Array:
        own = self.of_models[:, :, rows]
        return np.concat([own, np.ones_like(own[:1])])

    def scores(self, theta: Array, features: Array) -> Array:
        """(problems, L, n)."""
        return np.tensordot(theta.astype(np.float32), features, 1) + self.offset[:, None]

    def blocks(self) -> list[slice]:
        size = max(TILE_NUMBERS // 4 // self.of_models[..., 0].size, 256)
        return [rows for (rows,) in blocks(self.of_models.shape[2:], size)]

    def derivatives(self, theta: Array, counts: Array, hessian: bool) -> Derivatives:
        """Of each problem's summed loss over the rows that it `counts`, (problems, n)."""

        def of_rows(rows: slice) -> Derivatives:
            features, targets = self.features(rows), self.targets[:, rows]
            weight = (counts[:, None, rows] & (targets >= 0)).astype(np.float32)
            losses, probs = _loss_and_probabilities(self.scores(theta, features), targets, one_of_k=self.one_of_k)
            flat = features.reshape(len(features), -1)
            gradient = ((probs - targets) * weight).reshape(len(theta), -1) @ flat.T
            loss = (losses * weight).sum(axis=(1, 2), dtype=np.float64)
            pairs = zip(probs, weight, strict=True)
            curvature = np.stack([self._curvature(features, *pair) for pair in pairs]) if hessian else None
            return Derivatives(loss, gradient.astype(np.float64), curvature)

        found: Derivatives = sum_over(self.blocks(), of_rows)
        return found

    def solve(self, start: Array, counts: Array, centre: Array, strength: float, hessian: Array | None) -> Array:
        """Given an estimate of the Hessian, no exact one is computed."""
        precision = precision_for(centre, strength)

        def objective(x: Array, rows: Array, wants_hessian: bool) -> Derivatives:
            loss, gradient, curvature = self.derivatives(x, counts[rows], wants_hessian)
            pull = (precision[rows] @ (x - centre[rows])[..., None])[..., 0]
            loss = loss + np.vecdot(x - centre[rows], pull) / 2
            return Derivatives(loss, gradient + pull, curvature + precision[rows] if wants_hessian else None)

        if hessian is None:
            return newton(objective, start, None, _TOLERANCE, _MOST_STEPS).x
        options = {"hessian": hessian + precision, "exact_every": _MOST_STEPS + 1}
        return newton(objective, start, None, _TOLERANCE, _MOST_STEPS, **options).x

    def _curvature(self, features: Array, probs: Array, weight: Array) -> Array:
        counted = np.flatnonzero(weight.any(axis=0))
        if len(counted) < weight.shape[1]:
            features, probs, weight = (values.take(counted, axis=-1) for values in (features, probs, weight))
        if self.one_of_k:
            features = features - (features * probs).sum(axis=1, keepdims=True)
        root = np.sqrt(weight * (probs if self.one_of_k else probs * (1 - probs)))
        scaled = (features * root).reshape(len(features), -1)
        return (scaled @ scaled.T).astype(np.float64)


def _loss_and_probabilities(scores: Array, targets: Array, *, one_of_k: bool) -> tuple[Array, Array]:
    if one_of_k:
        scores -= scores.max(axis=1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return -scores * targets, np.exp(scores)
    loss_if_negative = softplus(scores)
    return loss_if_negative - scores * targets, np.exp(scores - loss_if_negative)


def precision_for(centres: Array, strength: float) -> Array:
    """For each problem. The prior is firm on the weights' proportions, and vague on their size and on the intercept."""
    direction = centres * np.append(np.ones(centres.shape[1] - 1), 0)
    direction /= np.maximum(np.linalg.norm(direction, axis=1, keepdims=True), 1e-12)
    along, vague = direction[:, :, None] * direction[:, None], min(_VAGUE, strength)
    precision = strength * (np.eye(centres.shape[1]) - along) + vague * along
    precision[:, -1, -1] = vague
    return precision


def _centres(features: Array, truth: Truth) -> Array:
    """For each fold's fit and the whole one: each model's slope alone, by a linear discriminant, over their number."""
    gaps, variances = np.zeros((2, FOLDS + 1, len(features)))
    for label in truth.scored.tolist():
        own, targets = features[:, label], truth.targets[label]
        sides = np.concat([truth.fitted_rows & (targets == kind) for kind in (1, 0)]).astype(np.float32)
        counts = sides.sum(axis=1).reshape(2, -1, 1)
        means, squares = ((sides @ values.T).reshape(2, FOLDS + 1, -1) / counts for values in (own, own * own))
        weight = counts.prod(axis=0) / counts.sum(axis=0)
        gaps += np.nan_to_num(weight * (means[0] - means[1]))
        variances += np.nan_to_num(weight * (squares - means**2).mean(axis=0))
    slopes = np.nan_to_num(gaps / np.maximum(variances, 0)).clip(-_STEEPEST, _STEEPEST)
    return np.pad(slopes * (abs(gaps) > _NO_GAP) / len(features), ((0, 0), (0, 1)))


@dataclass(frozen=True, eq=False)
class WeightsFit:
    """Of the `labels` that share them. `theta` and `centres` have each fold's, and then those of all rows."""

    labels: slice
    theta: Array
    centres: Array
    strength: float
    hessian: Array  # of the loss on all rows


@dataclass(frozen=True, eq=False)
class Stack:
    """The weights that all labels share come first. A label with many positives then departs from those."""

    fits: Sequence[WeightsFit]
    quadratic: Quadratic  # around the shared weights
    offset: Array
    one_of_k: bool

    @classmethod
    def fit(cls, features: Array, truth: Truth) -> Stack:
        offset = (np.log(truth.base_rates) if truth.one_of_k else logit(truth.base_rates)).astype(np.float32)
        shared, quadratic = _fit_weights(features, truth, offset, slice(None), _centres(features, truth))
        fits = [shared]
        if len(offset) > 1 and not truth.one_of_k:
            for label in np.flatnonzero(truth.rarer_counts >= _POSITIVES_FOR_OWN_WEIGHTS).tolist():
                fits.append(_fit_weights(features, truth, offset, slice(label, label + 1), shared.theta)[0])
        return cls(fits, quadratic, offset, truth.one_of_k)

    def weights(self, fold: int = FOLDS) -> Array:
        """(L, M + 1), with the intercept last. Unless a fold is named, those of all rows."""
        theta = np.empty((len(self.offset), self.fits[0].theta.shape[1]))
        for fit in self.fits:
            theta[fit.labels] = fit.theta[fold]
        theta[:, -1] += self.offset
        return theta

    def held_out(self, features: Array, truth: Truth) -> Array:
        """Each fold's scores get the mean and the spread of the whole fit's, or pooling them would lower the AUC."""
        scores = np.empty(truth.targets.shape)
        by_label = np.stack([self.weights(fold) for fold in range(FOLDS + 1)], axis=1).astype(np.float32)
        for label, weights in enumerate(by_label):
            by_fit = (weights[:, :-1] @ features[:, label] + weights[:, -1:]).astype(np.float64)
            mean, spread = by_fit.mean(axis=1, keepdims=True), by_fit.std(axis=1, keepdims=True)
            scores[label] = truth.own_fold((by_fit - mean) * (spread[-1] / np.maximum(spread, 1e-6)) + mean[-1])
        return scores

    def refitted(self, features: Array, truth: Truth, growth: float) -> Stack:
        """On `growth` times as many rows. The folds' weights stay as they are."""
        fits, every_row = [], np.ones((1, features.shape[2]), bool)
        for fit in self.fits:
            regression = _regression(features, truth, self.offset, fit.labels)
            theta = regression.solve(
                fit.theta[-1:], every_row, fit.centres[-1:], fit.strength, growth * fit.hessian[None]
            )
            fits.append(replace(fit, theta=np.concat([fit.theta[:-1], theta])))
        return replace(self, fits=fits)


def _regression(features: Array, truth: Truth, offset: Array, labels: slice) -> Regression:
    return Regression(features[:, labels], truth.targets[labels], offset[labels], truth.one_of_k)


def _select_strength(losses: Array) -> float:
    """Return the geometric mean of `_STRENGTHS`, weighted by the held-out likelihood `exp(-losses)`.

    With few positives, `losses` is nearly flat and its minimum is often at an arbitrary, very weak prior.
    """
    weights = np.exp(losses.min() - losses)
    return float(np.exp(np.average(np.log(_STRENGTHS), weights=weights)))


def _fit_weights(
    features: Array, truth: Truth, offset: Array, labels: slice, centres: Array
) -> tuple[WeightsFit, Quadratic]:
    """One fit on all rows gives a quadratic model, on which cross-validating the prior costs next to nothing."""
    regression, counts = _regression(features, truth, offset, labels), truth.fitted_rows
    every = np.tile(np.arange(centres.shape[1]), (FOLDS, 1))
    theta, strength = centres[-1:], _FIRST_STRENGTH
    for _ in range(_ROUNDS):
        theta, tried = regression.solve(theta, counts[-1:], centres[-1:], strength, None), strength
        quadratic = Quadratic(theta[0], *regression.derivatives(theta.repeat(FOLDS, axis=0), ~counts[:-1], True))
        strength = _select_strength(
            np.array([quadratic.held_out_loss(centres, candidate, every) for candidate in _STRENGTHS])
        )
        if strength * _MUCH_WEAKER > tried:
            break
    whole = quadratic.hessian.sum(axis=0)
    hessians = np.concat([whole - quadratic.hessian, whole[None]])
    theta = regression.solve(theta.repeat(FOLDS + 1, axis=0), counts, centres, strength, hessians)
    return WeightsFit(labels, theta, centres, strength, whole), quadratic
