"""The spatial method: its fit on the sample, and its saved form."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.operations import total
from calibrant.backend.softmax import cross_entropy, shifted
from calibrant.core.errors import check_number
from calibrant.core.saving import Json, read_float32, read_numbers
from calibrant.engine.threads import run_all, sum_over
from calibrant.engine.tiles import Tile, TileReader, weights_of
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.softmax.fit.data import FitData, FitSettings, MethodFit
from calibrant.softmax.fit.minimising import ADAM_TOLERANCE, check_finite_fit
from calibrant.softmax.fit.survey import survey
from calibrant.softmax.methods.method import Method
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.spatial.features import FEW_CLASSES, PairWeights, feature_count
from calibrant.softmax.spatial.hedge import fit_factors, hedge_for, true_probabilities
from calibrant.softmax.spatial.maps import SpatialMap, pooled_with_top
from calibrant.softmax.spatial.neighbourhood import Neighbourhood
from calibrant.softmax.spatial.objective import SpatialObjective
from calibrant.softmax.spatial.pairs import PairTile, pair_tiles
from calibrant.softmax.spatial.sample import MOST_RIVALS, read_context
from calibrant.softmax.spatial.volumes import VolumeModel
from calibrant.solvers.adam import Validation, adam
from calibrant.solvers.lbfgs import lbfgs
from calibrant.solvers.objective import Solution, Tolerance

# The features of the sample are about this many numbers, and those of one fold in cross-validation this many.
_FEATURE_NUMBERS, _FOLD_FEATURE_NUMBERS = 15_000_000, 3_000_000
_MOST_VOXELS, _MOST_PREDICTIONS = 100_000, 8_000_000
# What further steps could gain is far less than the noise of the sample.
_TOLERANCE, _ROUGH_TOLERANCE = Tolerance(2e-4, 1e-9), Tolerance(1e-3, 1e-9)


@dataclass(frozen=True, eq=False)
class SpatialMethod(Method):
    reads_neighbours: bool = True

    @property
    def adam_rate(self) -> float:
        return 0.01

    def parameter_count(self, classes: int) -> int:
        pairs = classes * (classes - 1) if classes <= FEW_CLASSES else 0
        return feature_count(classes) * (2 * classes + pairs)

    def sample_size(self, classes: int) -> int:
        return min(_FEATURE_NUMBERS // _numbers_each(classes), _MOST_VOXELS, _MOST_PREDICTIONS // classes)

    def fit(self, data: FitData, settings: FitSettings) -> MethodFit[SoftmaxMap]:
        assert data.neighbourhood is not None
        assert data.warm_start is not None
        survey, around = data.survey, data.neighbourhood
        sample = _thinned(survey.sample) if data.rough else survey.sample
        tiles, _ = pair_tiles(sample, around)
        is_left_out = survey.absent.any() and settings.lambda_reg is None
        source = data.held([tile.left_out(survey.absent) for tile in tiles] if is_left_out else tiles)
        objective = SpatialObjective(source, survey, settings)
        hedge = hedge_for(survey.units) if settings.lambda_reg is None else 0.0
        factors = fit_factors(sample, around, survey.units) if hedge else None

        def map_at(x: Array) -> SpatialMap:
            weights = objective.weights(x)
            return SpatialMap(
                classes=data.classes,
                keeps=self.keeps,
                encoding=around.encoding,
                neighbourhood=around,
                weights=weights,
                hedge=hedge,
                hedge_factors=factors,
                volume_model=data.volume_model if hedge else None,
            )

        start = np.zeros((1, objective.size))
        if settings.optimizer == "adam":
            solution = _by_adam(objective, start, data, settings, map_at)
        else:
            tolerance = _ROUGH_TOLERANCE if data.rough else _TOLERANCE
            solution = lbfgs(
                objective, start, None, tolerance, settings.max_iter, objective.preconditioner, lr=settings.lr
            )
        fitted = map_at(solution.x)
        nll = math.nan if data.rough else _summed_loss(fitted, tiles) / survey.weight
        check_finite_fit(fitted.weights.by_top, solution.loss.item())
        return MethodFit(
            fitted,
            nll,
            converged=bool(solution.converged.all()),
            iterations=solution.iterations,
            stopped_early=solution.stopped_early,
            worse_than_chance=data.warm_start.worse_than_chance,
        )

    def restore(self, saved: Json, classes: int, encoding: Encoding) -> SoftmaxMap:
        check_number("hedge", saved["hedge"], 0, 1)
        factors = read_numbers(saved, "hedge_factors", (classes,), 1e-9) if "hedge_factors" in saved else None
        return SpatialMap(
            classes=classes,
            keeps=self.keeps,
            encoding=encoding,
            neighbourhood=Neighbourhood.restore(saved, encoding),
            weights=PairWeights.restore(saved, classes),
            hedge=float(saved["hedge"]),
            hedge_factors=None if factors is None else factors.astype(np.float32),
            volume_model=VolumeModel.from_dict(saved["volumes"], classes) if "volumes" in saved else None,
            gated=None if saved["gated"] is None else read_float32(saved, "gated", (classes, classes)),
        )


SPATIAL, FREE_SPATIAL = SpatialMethod("spatial", "argmax"), SpatialMethod("spatial")


def sample_losses(maps: Sequence[SpatialMap], sample: Tile) -> list[Array]:
    """Each voxel's loss under maps of one neighbourhood, for a sample that has its context."""
    tiles, order = pair_tiles(sample, maps[0].neighbourhood)
    inverse = np.argsort(order)
    return [np.concat(run_all(functools.partial(_losses, fitted), tiles))[inverse] for fitted in maps]


def _losses(fitted: SpatialMap, tile: PairTile) -> Array:
    logits = tile.logits(fitted.weights)
    if fitted.keeps:
        logits = pooled_with_top(logits, np.zeros(logits.shape[1], np.intp))
    own = np.exp(-cross_entropy(shifted(logits + tile.log_weights), tile.truth).astype(np.float64))
    tempered = true_probabilities(tile.ratios, tile.targets, fitted.hedge_factors, fitted.keeps)
    return -np.log(np.maximum((1 - fitted.hedge) * own + fitted.hedge * tempered, SMALLEST_PROBABILITY))


def _summed_loss(fitted: SpatialMap, tiles: Sequence[PairTile]) -> float:
    return float(sum_over(tiles, lambda tile: total(_losses(fitted, tile), tile.weight)))


def _numbers_each(classes: int) -> int:
    return min(classes - 1, MOST_RIVALS) * feature_count(classes)


def _thinned(sample: Tile) -> Tile:
    step = math.ceil(sample.size * _numbers_each(len(sample.values)) / _FOLD_FEATURE_NUMBERS)
    some = sample.take(slice(None, None, step))
    return replace(some, weight=weights_of(some) * np.float32(sample.size / some.size))


def _by_adam(
    objective: SpatialObjective,
    start: Array,
    data: FitData,
    settings: FitSettings,
    map_at: Callable[[Array], SpatialMap],
) -> Solution:
    validation = None
    if settings.patience and data.validation and data.neighbourhood:
        reader, size = TileReader(data.ignore_index, with_places=True), SPATIAL.sample_size(data.classes)
        held_out = survey(data.validation, reader, data.survey.encoding.input_type, size)
        sample, _ = read_context(held_out.sample, data.neighbourhood, data.validation)
        tiles, _ = pair_tiles(sample, data.neighbourhood)
        validation = Validation(
            lambda x: (np.array([_summed_loss(map_at(x), tiles)]), np.array([held_out.weight])), settings.patience
        )
    solution = adam(objective, start, None, settings.lr, settings.max_iter, validation)
    gradient = objective(solution.x, None, False).gradient
    gain = np.vecdot(gradient, objective.preconditioner(solution.x, None).solve(gradient, None)) / 2
    return replace(solution, converged=gain <= ADAM_TOLERANCE * solution.loss)
