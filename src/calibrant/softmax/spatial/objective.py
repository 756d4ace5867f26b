"""The penalised NLL of the spatial model on the sample. It is convex, since the top class is kept only afterwards."""

import functools
from collections.abc import Sequence

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.operations import at_rows, flat_index, total
from calibrant.engine.threads import add
from calibrant.softmax.fit.data import FitSettings, Source
from calibrant.softmax.fit.survey import Survey
from calibrant.softmax.spatial.features import BIAS, FEW_CLASSES, GAP, PairWeights, feature_count
from calibrant.softmax.spatial.pairs import PairSums, PairTile
from calibrant.solvers.lbfgs import Preconditioner
from calibrant.solvers.objective import Derivatives

# How firmly the shared weights are held at the temperature, and those of a class or a pair at the shared ones. It is
# a multiple of what the data of one case says about the shared weights: parts of a case are no independent evidence.
_SHARED_PRIOR, _CLASS_PRIOR = 0.01, 0.2
# Also holds combinations of features that hardly vary in this data.
_RIDGE = 0.01
# A few cases can share a quirk by chance, so below this many the prior grows faster still.
_FEW_CASES = 25
# Keeps the steps finite for a class that hardly occurs, where there is no prior.
_LEAST_CURVATURE = 1e-4
# Smaller probabilities would become slow denormals.
_LOWEST_LOGIT = -40.0


def _probabilities(tile: PairTile, weights: PairWeights) -> tuple[Array, Array]:
    """Of the top class and the rivals, and each voxel's loss."""
    logits = tile.logits(weights)
    logits += tile.log_weights
    logits -= logits.max(axis=0)
    at_truth = at_rows(logits, tile.truth)
    probs = np.exp(logits.clip(_LOWEST_LOGIT, None, out=logits), out=logits)
    sums = probs.sum(axis=0)
    probs /= sums
    return probs, np.log(sums) - at_truth


def _loss_and_gradient(weights: PairWeights, tiles: Sequence[PairTile]) -> tuple[Array, PairSums] | None:
    sums = None
    for tile in tiles:
        residuals, losses = _probabilities(tile, weights)
        residuals.reshape(-1)[flat_index(tile.truth)] -= 1
        sums = add(sums, (total(losses, tile.weight), tile.moments(residuals[1:] * tile.weight)))
    return sums


def _curvature(weights: PairWeights, tiles: Sequence[PairTile]) -> tuple[Array, PairSums] | None:
    sums = None
    for tile in tiles:
        probs = _probabilities(tile, weights)[0][1:]
        sums = add(sums, tile.curvature(probs * (1 - probs) * tile.weight))
    return sums


def tempering(classes: int) -> PairWeights:
    """The weights that give the tempered probabilities."""
    by_top, by_rival = np.zeros((2, classes, feature_count(classes)), np.float32)
    by_top[:, GAP] = 1
    return PairWeights(
        by_top, by_rival, np.zeros((classes, *by_top.shape), np.float32) if classes <= FEW_CLASSES else None
    )


class SpatialObjective:
    """The solver's parameters are changes from `tempering`: shared by all, by top class, by rival and by pair.

    They are whitened, so that a unit change of any one moves the loss about equally, and L-BFGS needs few steps. The
    prior is on the whitened changes too, so it does not depend on the units of the features.
    """

    def __init__(self, source: Source, survey: Survey, settings: FitSettings) -> None:
        classes = len(survey.absent)
        self.source, self.weight, self._centre = source, survey.weight, tempering(classes)
        products, masses = source(functools.partial(_curvature, self._centre))
        mass = float(masses.by_top.sum()) + 1e-30
        variances, directions = np.linalg.eigh(products / mass + _RIDGE * np.eye(len(products)))
        self._whitening = (directions / np.sqrt(np.maximum(variances, _RIDGE))).T
        cases = survey.units
        strength = 0.0
        if settings.lambda_reg is None:
            strength = settings.prior_strength * survey.caution * (1 + _FEW_CASES / cases) / cases
        shares = [np.ones((1, 1)), *(one.reshape(-1, 1) / mass for one in masses if one is not None)]
        priors = [np.full(share.shape, _CLASS_PRIOR if term else _SHARED_PRIOR) for term, share in enumerate(shares)]
        self._ends = np.cumsum([len(share) for share in shares])[:-1]
        self._precision = np.concat(priors) * strength * mass / self.weight
        curvature = (np.concat(shares) + _LEAST_CURVATURE) * mass / self.weight + self._precision
        self._curvature = np.broadcast_to(curvature, (len(curvature), len(products)))
        self._explicit = np.full(len(products), settings.lambda_reg or 0.0) / (len(products) - 1)
        self._explicit[BIAS] = settings.mu_reg or 0.0

    @property
    def size(self) -> int:
        return int(self._curvature.size)

    def weights(self, x: Array) -> PairWeights:
        changes = x.reshape(self._curvature.shape) @ self._whitening
        shared, by_top, by_rival, *by_pair = np.split(changes.astype(np.float32), self._ends)
        pairs = by_pair[0].reshape(len(by_top), *by_top.shape) if by_pair else None
        return PairWeights(self._centre.by_top + shared + by_top, by_rival, pairs)

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives:
        loss, moments = self.source(functools.partial(_loss_and_gradient, self.weights(x)))
        width, whitened = len(self._whitening), x.reshape(self._curvature.shape)
        parts = [moments.by_top.sum(axis=0), *(one for one in moments if one is not None)]
        gradient = np.concat([part.reshape(-1, width) for part in parts]) / self.weight
        changes, pull = whitened @ self._whitening, self._precision * whitened
        gradient += 2 * self._explicit * changes
        penalty = np.vdot(pull, whitened) / 2 + (self._explicit * changes**2).sum()
        return Derivatives(
            np.array([loss / self.weight + penalty]), (gradient @ self._whitening.T + pull).reshape(1, -1)
        )

    def preconditioner(self, x: Array, rows: Array) -> Preconditioner:
        diagonal = self._curvature.reshape(1, 1, -1)
        return Preconditioner(diagonal, np.zeros_like(diagonal))
