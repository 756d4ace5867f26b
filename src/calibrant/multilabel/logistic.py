"""Platt and beta maps for many labels at once, shrunk toward what the labels have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import softplus
from calibrant.engine.pieces import SMALL_TILE_NUMBERS
from calibrant.engine.threads import run_all
from calibrant.labels.table import LabelTable
from calibrant.multilabel.scale import Scale
from calibrant.solvers.newton import newton
from calibrant.solvers.objective import Derivatives, Tolerance

# Too small to matter for the NLL, and large enough to keep the ranking.
_LEAST_SLOPE = 1e-4
# Standard deviations of a slope and of the intercept, before any data is seen.
_VAGUE = {"probs": (0.6, 1.5), "logits": (0.6, 1.5), "scores": (3.0, 6.0)}
_SHRINKING_ROUNDS = 6
# In nats of the summed loss, where 0.5 is one standard error.
ROUGH, _FINE = Tolerance(1e-7, 0.2, 10), Tolerance(1e-9, 1e-5, 1000)


@dataclass(frozen=True, eq=False)
class Prior:
    mean: Array  # (K,)
    precision: Array  # (L, K, K)


@dataclass(frozen=True, eq=False)
class LogisticFit:
    theta: Array  # (L, K): the slopes, then any intercept
    converged: Array
    hessian: Array
    prior: Prior


@dataclass(frozen=True, eq=False)
class Logistic:
    """A family of maps on some labels' scores. With `keeps_decision` there is no intercept, so that 0.5 stays 0.5."""

    beta: bool
    keeps_decision: bool
    scale: Scale
    spread: Array  # of each label's x
    max_iter: int

    @property
    def slopes(self) -> int:
        return 2 if self.beta else 1

    @property
    def identity(self) -> Array:
        """The parameters that leave `x` unchanged."""
        return np.array([1.0] * self.slopes + [0.0] * (not self.keeps_decision))

    def create_vague_prior(self) -> tuple[Prior, Array]:
        """Return a wide prior around the identity, and the initial parameters of each label."""
        size = len(self.identity)
        slope_sd, intercept_sd = _VAGUE[self.scale.input_type]
        # Scores that hardly vary need a steep slope, and vast ones a shallow one.
        deviations = np.stack(
            [slope_sd * np.maximum(1, 1 / self.spread)] * self.slopes + [np.full(len(self.spread), intercept_sd)], 1
        )
        prior = Prior(self.identity, np.eye(size) / deviations[:, :size, None] ** 2)
        return prior, self.identity * np.minimum(1, 4 / self.spread)[:, None]

    def fit(self, table: LabelTable, usable: Array) -> LogisticFit:
        """Fit each label alone, estimate from those fits how much labels differ, and fit again under that prior."""
        vague, start = self.create_vague_prior()
        if np.count_nonzero(usable) < 2:
            return self.solve(table, vague, start, _FINE)
        alone = self.solve(table, vague, start, ROUGH)
        prior, start = _shrink(alone, usable & alone.converged)
        return self.solve(table, prior, start, _FINE)

    def solve(self, table: LabelTable, prior: Prior, start: Array, tolerance: Tolerance) -> LogisticFit:
        def features_of(scores: Array, labels: slice) -> Array:
            return self.features(self.scale(scores.astype(np.float64), labels))

        least = _LEAST_SLOPE * min(1, 4 / self.spread.max())
        lower = np.array([least] * self.slopes + [-np.inf])[: start.shape[1]]
        return regress(table, features_of, prior, np.maximum(start, lower), lower, tolerance, self.max_iter)

    def features(self, x: Array) -> Array:
        """(L, K, n). Beta's are log 2p and -log 2(1 - p), which are zero at one half."""
        features = np.ones((len(x), self.slopes + (not self.keeps_decision), x.shape[1]), np.float32)
        features[:, 0] = x
        if self.beta:
            features[:, 1] = softplus(features[:, 0]) - np.float32(math.log(2))
            features[:, 0] -= features[:, 1]
        return features

    def coefficients(self, theta: Array) -> Array:
        """As (a, b, c) in `a log p - b log(1 - p) + c`, where Platt has a = b."""
        first, second = theta[:, 0], theta[:, self.slopes - 1]
        return np.stack(
            [first, second, (0 if self.keeps_decision else theta[:, -1]) + (first - second) * math.log(2)], axis=1
        )


def regress(
    table: LabelTable,
    features_of: Callable[[Array, slice], Array],
    prior: Prior,
    start: Array,
    lower: Array | None,
    tolerance: Tolerance,
    max_iter: int = 100,
) -> LogisticFit:
    """A logistic regression for each label. `features_of` gives new float32 (labels, K, n) for some labels' scores."""

    def one(labels: slice) -> tuple[Array, Array, Array]:
        part = table.part(labels)
        signed = features_of(part.scores, labels)
        signed *= (1 - 2 * part.targets)[:, None]
        unweighted = part.weight is None and part.targets.min() >= 0
        weight = None if unweighted else part.weights().astype(np.float32)
        objective = _Objective(signed, weight, prior.mean, prior.precision[labels])
        solution = newton(objective, start[labels], lower, tolerance, max_iter)
        return solution.x, solution.converged, solution.hessian

    parts = run_all(one, table.label_runs(SMALL_TILE_NUMBERS // 2))
    theta, converged, hessian = (np.concat(arrays) for arrays in zip(*parts, strict=True))
    return LogisticFit(theta, converged, hessian, prior)


@dataclass(frozen=True, eq=False)
class _Objective:
    """The summed loss. Features are negated for positives, so that each cell's loss is `softplus(theta . features)`."""

    signed: Array
    weight: Array | None
    mean: Array
    precision: Array

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives:
        rows = slice(None) if len(rows) == len(self.signed) else rows
        signed, weight = self.signed[rows], None if self.weight is None else self.weight[rows]
        wrong = (x[:, None].astype(np.float32) @ signed)[:, 0]
        excess = np.maximum(wrong - 60, 0) if wrong.max() > 60 else None
        odds = np.exp(wrong if excess is None else np.minimum(wrong, 60), out=wrong)
        loss = np.log1p(odds) if excess is None else np.log1p(odds) + excess
        total = odds + 1
        odds /= total
        if weight is not None:
            loss *= weight
            odds *= weight
        away = x - self.mean
        pull = (self.precision[rows] @ away[..., None])[..., 0]
        gradient = np.vecdot(signed, odds[:, None]) + pull
        odds /= total
        curvature = np.vecdot((signed * odds[:, None])[:, :, None], signed[:, None]) + self.precision[rows]
        return Derivatives(loss.sum(axis=1) + np.vecdot(away, pull) / 2, gradient, curvature)


def _shrink(alone: LogisticFit, usable: Array) -> tuple[Prior, Array]:
    """Empirical Bayes by EM, with each label's likelihood taken as Gaussian. Returns the prior and a new start."""
    vague, count = alone.prior, np.count_nonzero(usable)
    if count < 2:
        return vague, alone.theta
    information = (alone.hessian - vague.precision)[usable]
    evidence = (alone.hessian @ alone.theta[..., None] - vague.precision @ vague.mean[:, None])[usable]
    widest = np.linalg.inv(vague.precision[usable].min(axis=0))
    means, errors = alone.theta[usable], np.linalg.inv(alone.hessian[usable])
    for _ in range(_SHRINKING_ROUNDS):
        mean = means.mean(axis=0)
        away = means - mean
        # A few labels cannot show that all labels are alike, so one imaginary label lies apart.
        precision = np.linalg.inv((away.T @ away + errors.sum(axis=0) + widest / 4) / count)
        errors = np.linalg.inv(information + precision)
        means = (errors @ (evidence + (precision @ mean)[:, None]))[..., 0]
    start = np.tile(mean, (len(usable), 1))
    start[usable] = means
    return replace(vague, mean=mean, precision=np.broadcast_to(precision, vague.precision.shape)), start
