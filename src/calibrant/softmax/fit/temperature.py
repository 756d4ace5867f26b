"""Fit one temperature. Every other fit starts here, and one positive weight allows three times the general speed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array, namespace, to_numpy
from calibrant.backend.operations import at_rows, column_dots, total, total_weight
from calibrant.backend.shortcuts import lower_bound
from calibrant.backend.softmax import shifted
from calibrant.engine.pieces import blocks, run_length
from calibrant.engine.threads import add
from calibrant.engine.tiles import Tile, weights_of
from calibrant.softmax.fit.bounds import compute_runner_up_margins, compute_true_margins
from calibrant.softmax.fit.data import FitData, FitSettings, LossSums, MethodFit, Source, WarmStart
from calibrant.softmax.fit.minimising import Minimiser, Objectives, check_finite_fit
from calibrant.softmax.fit.objective import BLOCKED_LOGIT, blocking
from calibrant.softmax.fit.survey import Survey
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.model.tempered import TemperatureMap
from calibrant.solvers.lbfgs import Preconditioner
from calibrant.solvers.objective import Derivatives

# The parameter is -log T. This bound keeps 1 / T well inside float32.
FARTHEST = 60.0
# The usual gap between the top logit and the median one, and the multiples of it for which T = 1 is a good start.
_USUAL_SPREAD = 3.0
_USUAL_MULTIPLES = (0.1, 30)
_SPREAD_PROBES = 64
# As a share of the NLL.
_PRIOR_FOR_ONE_CASE = 0.15
# Sharpening (T < 1) is reduced as if the data had this many more errors, each at the mean margin.
_PSEUDO_ERROR_COUNT = 2.0
# Sharpening is scaled down quadratically below this many errors...
_MIN_ERROR_COUNT = 8
# ...unless the rows' summed NLL is this large, so that the model expects thousands of errors.
_CONCLUSIVE_LOSS = 3000.0
# Where cases are counted, sharpening is halved at this many.
_HALVING_CASE_COUNT = 4
# A smaller change of log T leaves the NLL at the optimum exact to about 1e-6.
_NEGLIGIBLE_CHANGE = 1e-3


@dataclass(frozen=True, eq=False)
class GapTile:
    """Each logit less its voxel's largest."""

    gaps: Array
    at_truth: Array
    weight: Array | None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.gaps, self.at_truth, self.weight) if array is not None)


def gap_tiles(encoding: Encoding, absent: Array | None, tile: Tile) -> list[GapTile]:
    """The tile in parts that fit the cache, without the absent classes."""
    parts = []
    for (run,) in blocks((tile.size,), run_length(tile.values, len(tile.values))):
        logits = encoding.logits(tile.values[:, run])
        gaps = shifted(logits if absent is None else logits + blocking(absent, logits))
        if lower_bound(gaps) < BLOCKED_LOGIT:
            # The derivatives multiply each logit by its probability, and -inf * 0 is NaN.
            gaps = gaps.clip(BLOCKED_LOGIT, None)
        parts.append(GapTile(gaps, at_rows(gaps, tile.targets[run]), None if tile.weight is None else tile.weight[run]))
    return parts


def _sums(slope: float, hessian: bool, tiles: Sequence[GapTile]) -> LossSums | None:
    """The derivatives are by the slope, 1 / T."""
    sums = None
    for tile in tiles:
        xp, values = namespace(tile.gaps), tile.gaps * slope
        mass = xp.exp(values, out=values).sum(0)
        values *= tile.gaps
        mean = values.sum(0) / mass
        second = total(column_dots(values, tile.gaps) / mass - mean * mean, tile.weight) if hessian else None
        mean -= tile.at_truth
        loss = total(xp.log(mass, out=mass) - tile.at_truth * slope, tile.weight)
        sums = add(sums, LossSums(total_weight(tile.weight, len(mean)), loss, total(mean, tile.weight), second))
    return sums


@dataclass(frozen=True, eq=False)
class TemperatureObjective:
    """The mean NLL plus `strength * 2 log(1 + 4 log(T) ** 2)`: firm near T = 1, yet no obstacle to real evidence."""

    source: Source
    weight: float
    strength: float

    def __call__(self, x: Array, rows: Array, hessian: bool) -> Derivatives:
        slope, sums = self._sums_at(x, hessian)
        gradient = slope * float(sums.gradient) / self.weight
        # That of the parabola which touches the prior from above, since its own turns negative.
        prior_curvature = 16 * self.strength / (1 + 4 * x**2)
        curvature = None
        if sums.hessian is not None:
            # The true second term has the gradient's sign. Its size keeps this positive, and no step above 1.
            curvature = (slope**2 * float(sums.hessian) / self.weight + abs(gradient) + prior_curvature)[None]
        return Derivatives(float(sums.loss) / self.weight + self.prior(x), gradient + x * prior_curvature, curvature)

    def prior(self, x: Array) -> Array:
        return 2 * self.strength * np.log1p(4 * x[:, 0] ** 2)

    def losses(self, x: Array) -> tuple[Array, Array]:
        _, sums = self._sums_at(x, False)
        return np.array([float(sums.loss)]), np.array([float(sums.weight)])

    def preconditioner(self, x: Array, rows: Array) -> Preconditioner:
        hessian = self(x, rows, True).hessian
        return Preconditioner(hessian + 1e-30, np.zeros_like(hessian))

    def _sums_at(self, x: Array, hessian: bool) -> tuple[Array, LossSums]:
        slope = np.exp(x[0, 0])
        return slope, self.source(functools.partial(_sums, float(np.float32(slope)), hessian))


def fit_temperature(data: FitData, settings: FitSettings) -> MethodFit[TemperatureMap]:
    survey, is_default = data.survey, settings.lambda_reg is None
    absent = survey.absent if is_default and survey.absent.any() else None
    prepare = functools.partial(gap_tiles, survey.encoding, absent)
    strength = (1.0 if settings.lambda_reg is None else settings.lambda_reg) / survey.observations
    if data.counts_cases and is_default:
        strength += _PRIOR_FOR_ONE_CASE * min(survey.nll, 1) / survey.units
    on_sample = TemperatureObjective(data.held(prepare(survey.sample)), survey.weight, strength)
    whole = validation = None
    if data.dataset is not None:
        whole = replace(on_sample, source=data.streamed(data.dataset, prepare))
    if data.validation is not None:
        of_all_classes = functools.partial(gap_tiles, survey.encoding, None)
        validation = replace(on_sample, source=data.streamed(data.validation, of_all_classes))

    minimiser = Minimiser(settings, 1, np.array([-FARTHEST]), data.rough)
    start = np.zeros((1, 1)) if settings.optimizer == "adam" else _start(survey, on_sample, minimiser)
    solution = minimiser.minimise(Objectives(on_sample, whole, on_sample, validation), start)

    nll, converged = (solution.loss - on_sample.prior(solution.x)).item(), bool(solution.converged.all())
    check_finite_fit(np.exp(solution.x), nll)
    fitted_classes = data.classes - (0 if absent is None else int(absent.sum()))
    is_chance = converged and nll >= math.log(fitted_classes) * (1 - 1e-6) > 0
    if is_chance and data.counts_cases:
        # It may be only the prior that holds the temperature back.
        is_chance = fit_temperature(replace(data.on_sample(), counts_cases=False), FitSettings()).worse_than_chance
    log_slope, is_exact = solution.x.item(), absent is None
    if is_default and log_slope > 0:
        log_slope = _shrink_sharpening(log_slope, data)
        is_exact = is_exact and solution.x.item() - log_slope < _NEGLIGIBLE_CHANGE
        # A result of T = 1 does not depend on how close the solver came to the optimum.
        converged = converged or log_slope == 0
    fitted = TemperatureMap(classes=data.classes, encoding=survey.encoding, log_slope=log_slope)
    return MethodFit(fitted, nll, is_exact, converged, solution.iterations, solution.stopped_early, is_chance)


def _shrink_sharpening(log_slope: float, data: FitData) -> float:
    """Shrink a positive `log_slope` toward 0, since overconfidence raises the NLL more than underconfidence.

    At the optimum, the summed margin of the true classes equals its expectation, which falls about as `slope ** -2`.
    Data without errors has a sum of 0, and gets no sharpening.
    """
    survey = data.survey
    weights = weights_of(survey.sample)
    error_margin_sum = float(total(compute_true_margins(survey.sample, survey.encoding), weights)) / survey.unit
    if error_margin_sum == 0:
        return 0.0
    pseudo_margin_sum = _PSEUDO_ERROR_COUNT * _compute_mean_runner_up_margin(survey)
    log_slope = max(log_slope - math.log1p(pseudo_margin_sum / error_margin_sum) / 2, 0)
    evidence = survey.mistakes / _MIN_ERROR_COUNT
    if not survey.info.axes:
        evidence = max(evidence, survey.nll * survey.observations / _CONCLUSIVE_LOSS)
    log_slope *= min(evidence, 1) ** 2
    if data.counts_cases:
        log_slope *= survey.units**2 / (survey.units**2 + _HALVING_CASE_COUNT**2)
    return log_slope


def _compute_mean_runner_up_margin(survey: Survey) -> float:
    """Return the weighted mean of each row's smallest positive margin, clipped to `max_margin`."""
    margins = -to_numpy(shifted(survey.encoding.logits(survey.sample.values)))
    runner_up_margins = compute_runner_up_margins(margins, survey.max_margin)
    return float(np.average(runner_up_margins, weights=to_numpy(weights_of(survey.sample))))


def _start(survey: Survey, objective: TemperatureObjective, minimiser: Minimiser) -> Array:
    """For logits of an unusual scale, the prior makes T = 1 a local optimum, which may or may not be the best one."""
    spread, at_one = _spread(survey), np.zeros((1, 1))
    if spread == 0 or _USUAL_MULTIPLES[0] < spread / _USUAL_SPREAD < _USUAL_MULTIPLES[1]:
        return at_one
    rescaled = np.clip([[math.log(_USUAL_SPREAD / spread)]], -FARTHEST, FARTHEST)
    rough, objectives = replace(minimiser, rough=True), Objectives(objective, None, None, None)
    trials = [rough.minimise(objectives, start) for start in (at_one, rescaled)]
    return min(trials, key=lambda trial: trial.loss.item()).x


def _spread(survey: Survey) -> float:
    """The usual gap between a voxel's top logit and its median one."""
    values = survey.sample.values
    probes = values[:, :: max(1, values.shape[1] // _SPREAD_PROBES)]
    logits = np.sort(to_numpy(survey.encoding.logits(probes)), axis=0)
    margins = np.sort(logits[-1] - logits[(len(logits) - 1) // 2])
    return min(float(margins[len(margins) // 2]), survey.max_margin)


def with_warm_start(data: FitData, *, of_all_data: bool = True) -> FitData:
    """The temperature of the sample saves a pass, but depends a little on the batching."""
    if data.warm_start is not None:
        return data
    fit = fit_temperature(replace(data, validation=None) if of_all_data else data.on_sample(), FitSettings())
    return replace(data, warm_start=WarmStart(fit.map.temperature, fit.nll, fit.worse_than_chance))
