"""Cross-validate calibrators on one draw of voxels, and pick the simplest that is as good as the best."""

import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, beside, to_numpy
from calibrant.backend.operations import tally, where_true
from calibrant.core.errors import check_number
from calibrant.core.progress import track
from calibrant.core.saving import Json
from calibrant.engine.dataset import DatasetInfo
from calibrant.engine.folds import FOLDS, fold_of
from calibrant.engine.threads import add
from calibrant.engine.tiles import Tile, weights_of
from calibrant.fitted.estimator import fitted_map
from calibrant.inputs.checks import noun_for
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.softmax.calibrators import CALIBRATOR_OF, NeuralScaling
from calibrant.softmax.estimator import method_of
from calibrant.softmax.fit.data import FitData, FitSettings
from calibrant.softmax.fit.survey import Survey
from calibrant.softmax.fit.temperature import with_warm_start
from calibrant.softmax.fitting import describe_outliers
from calibrant.softmax.methods.matrices import MATRIX, VECTOR
from calibrant.softmax.methods.method import Method
from calibrant.softmax.methods.temperatures import TEMPERATURE, UNCHANGED
from calibrant.softmax.neural.maps import NeuralMap
from calibrant.softmax.neural.method import NEURAL
from calibrant.softmax.spatial.maps import SpatialMap
from calibrant.softmax.spatial.method import FREE_SPATIAL, SPATIAL, sample_losses

# For each value of `preserve`, what a method may keep.
ALLOWED = {"argmax": ("order", "argmax"), "order": ("order",), None: ("order", "argmax", None)}
PRESERVE_CHOICES = ("auto", *ALLOWED)
# A smaller share of the NLL is no reason to prefer one fit to another.
_LEAST_GAIN = 1e-4
_STRENGTH_STEP = 10.0
_STRENGTH_RANGE = (0.01, 1e4)
_MOST_PARAMETERS = 300_000
_PARAMETERS_PER_VOXEL = 5
_FEWEST_MISTAKES = 10
_FEW_CASES = 5
# Changing the top class is a clear gain if it lowers the NLL by this fraction, and by this many standard errors.
_LARGE_GAIN = 0.03
_CLEAR_GAIN_Z_SCORE = 2.0
# On few rows, the best of many tuned methods can gain a standard error by chance. So a method with weights must also
# lower the summed held-out loss of the temperature by this many nats, and a weaker prior that of a stronger one.
_METHOD_GAIN_NATS = 4.0
_WEAKER_PRIOR_GAIN_NATS = 2.0
# Up to this many classes, matrix scaling is fast enough to probe whether changing the top class gains.
_MAX_PROBE_CLASSES = 30
# A temperature whose absolute logarithm is below this changes the NLL too little to need evidence either way.
_NEGLIGIBLE_LOG_TEMPERATURE = 0.04


@dataclass(frozen=True)
class Score:
    """One row of `AutoCalibrator.scores_`.

    Attributes:
        nll: The mean held-out NLL; None for a method that was left out.
        error: The standard error of its paired difference to the best method.
        note: Why it was left out, or why it won.
    """

    method: str
    parameters: int
    prior_strength: float | None = None
    nll: float | None = None
    error: float | None = None
    note: str = ""

    @classmethod
    def from_dict(cls, saved: Json) -> Score:
        score = cls(**saved)
        if not (isinstance(score.method, str) and isinstance(score.note, str)):
            raise ValueError(f"method and note must be strings, got {score.method!r} and {score.note!r}")
        check_number("parameters", score.parameters, whole=True)
        check_number("prior_strength", score.prior_strength, optional=True)
        check_number("nll", score.nll, optional=True)
        check_number("error", score.error, optional=score.nll is None)
        return score


class _Trial(NamedTuple):
    strength: float
    losses: Array  # each unit's part of the mean held-out NLL

    @property
    def nll(self) -> float:
        return float(self.losses.sum())


class Folds:
    """Losses are kept for each unit, a row, case, group or block, because only those are independent."""

    def __init__(self, data: FitData) -> None:
        self._losses: dict[tuple[Method, float], Array] = {}
        sample = data.survey.sample
        _, units = np.unique(to_numpy(sample.units), return_inverse=True)
        self.units = int(units.max()) + 1
        info = data.survey.info
        # Without groups, the units of rows are the distinct rows.
        self.observation_count = sample.size if info.axes or info.groups else self.units
        sample = replace(sample, units=beside(units, sample.values))
        self.weights = to_numpy(tally(sample.units, self.units, weights_of(sample)))
        # For each fold, the data of all the others, and its own voxels.
        self.parts: list[tuple[FitData, Tile]] = []
        folds = beside(fold_of(units), sample.values)
        for fold in range(min(FOLDS, self.units) if self.units > 1 else 0):
            inside = folds == int(fold_of(np.array(fold)))
            self.parts.append((data.without(inside), sample.take(where_true(inside))))

    @cached_property
    def _warm_parts(self) -> list[tuple[FitData, Tile]]:
        """All methods with weights share each fold's warm start."""
        return [(with_warm_start(others), held) for others, held in self.parts]

    def losses(self, method: Method, strength: float = 1.0) -> Array:
        if method.reads_neighbours:
            return self._spatial_losses[method.keeps]
        if (method, strength) not in self._losses:
            parts = self._warm_parts if method.has_weights else self.parts
            settings = FitSettings(prior_strength=strength)
            self._losses[method, strength] = sum(
                self._by_unit(method.fit(others, settings).map.losses(held), held) for others, held in parts
            )
        return self._losses[method, strength]

    @cached_property
    def _spatial_losses(self) -> dict[str | None, Array]:
        """One fit serves both forms, since the top class is kept only afterwards."""
        sums = None
        for others, held in self.parts:
            free = typing.cast(SpatialMap, FREE_SPATIAL.fit(others, FitSettings()).map)
            maps = [free, replace(free, keeps="argmax")]
            losses = zip(maps, sample_losses(maps, held), strict=True)
            sums = add(sums, {fitted.keeps: self._by_unit(own, held) for fitted, own in losses})
        return sums or {}

    def _by_unit(self, losses: Array, held: Tile) -> Array:
        losses = losses.clip(0, -math.log(SMALLEST_PROBABILITY))
        return to_numpy(tally(held.units, self.units, losses * weights_of(held))) / self.weights.sum()

    def error(self, losses: Array, other: Array) -> float:
        """The standard error of the paired difference."""
        differences = losses - other
        residuals = differences - differences.sum() * self.weights / self.weights.sum()
        return math.sqrt(residuals @ residuals * self.units / (self.units - 1))

    def is_reliable_gain(self, trial: _Trial, baseline: _Trial, z_score: float, nats: float) -> bool:
        """Return whether `trial` beats `baseline` by `z_score` standard errors plus `nats` over all rows."""
        min_gain = z_score * self.error(trial.losses, baseline.losses) + nats / self.observation_count
        return baseline.nll - trial.nll > max(min_gain, _LEAST_GAIN * baseline.nll)

    def tuned(self, method: Method) -> _Trial:
        """Walk the prior's strength by factors of ten while that helps: up or, on clear evidence, down."""
        start = _Trial(1.0, self.losses(method))
        if not method.has_weights:
            return start
        stronger = self._walk(method, start, _STRENGTH_STEP, z_score=0, nats=0)
        if stronger is not start:
            return stronger
        return self._walk(method, start, 1 / _STRENGTH_STEP, z_score=0.5, nats=_WEAKER_PRIOR_GAIN_NATS)

    def _walk(self, method: Method, best: _Trial, factor: float, z_score: float, nats: float) -> _Trial:
        while _STRENGTH_RANGE[0] <= (strength := round(best.strength * factor, 6)) <= _STRENGTH_RANGE[1]:
            trial = _Trial(strength, self.losses(method, strength))
            if not self.is_reliable_gain(trial, best, z_score, nats):
                break
            best = trial
        return best


class Choice(NamedTuple):
    method: Method
    prior_strength: float
    scores: list[Score]
    remarks: list[str]


def candidates(preserve: str | None, info: DatasetInfo) -> list[Method]:
    """From the fewest parameters to the most."""
    # A network takes too long to be fitted for each fold, and holds out cases of its own.
    allowed = [method for method in CALIBRATOR_OF if method.keeps in ALLOWED[preserve] and method.alias != NEURAL.alias]
    if info.axes and any(method.reads_neighbours for method in allowed):
        # The matrix methods take many passes, and seldom come near the spatial model.
        allowed = [method for method in allowed if method.reads_neighbours or method in (UNCHANGED, TEMPERATURE)]
    return sorted(allowed, key=lambda method: method.parameter_count(info.classes))


def select_method(data: FitData, preserve: str | None) -> Choice:
    """Cross-validate the methods that `preserve` allows, and choose one. `preserve` may be "auto" for rows."""
    folds = Folds(data)
    info = data.survey.info
    methods = candidates("argmax" if preserve == "auto" else preserve, info)
    trials = _run_trials(methods, data, folds)
    if not trials:
        scores = _build_scores(methods, trials, data, folds)
        scores[UNCHANGED] = replace(scores[UNCHANGED], note="chosen: one row or group cannot be cross-validated")
        return Choice(UNCHANGED, 1.0, list(scores.values()), [])
    winner, reason = _choose_winner(trials, data, folds)
    remarks = [_few_cases(data.survey), describe_outliers(data.survey)]
    if preserve == "argmax":
        remarks.append(_describe_argmax_cost(trials[winner], data, folds))
    if preserve == "auto":
        preserving_trial = trials[winner]
        all_methods = candidates(None, info)
        all_trials = trials
        if _may_gain_without_argmax(preserving_trial, data, folds):
            all_trials = _run_trials(all_methods, data, folds)
        unconstrained_winner, unconstrained_reason = _choose_winner(all_trials, data, folds)
        if _is_clear_gain(all_trials[unconstrained_winner].losses, preserving_trial.losses, folds):
            methods = all_methods
            trials = all_trials
            winner = unconstrained_winner
            reason = unconstrained_reason
        remarks.append(_describe_argmax_choice(winner, trials[winner], preserving_trial))
    scores = _build_scores(methods, trials, data, folds)
    scores[winner] = replace(scores[winner], note=f"chosen: {reason}")
    return Choice(winner, trials[winner].strength, list(scores.values()), list(filter(None, remarks)))


def _run_trials(methods: Sequence[Method], data: FitData, folds: Folds) -> dict[Method, _Trial]:
    tracked = track(methods, "Cross-validating", len(methods))
    return {method: folds.tuned(method) for method in tracked if not _obstacle(method, data, folds)}


def _choose_winner(trials: dict[Method, _Trial], data: FitData, folds: Folds) -> tuple[Method, str]:
    """Return the first of `trials` within one standard error of the best, and the reason."""
    lowest = min(trials, key=lambda method: trials[method].nll)
    baseline = trials[TEMPERATURE]
    trials = {
        method: trial
        for method, trial in trials.items()
        if not method.has_weights or folds.is_reliable_gain(trial, baseline, 1.0, _METHOD_GAIN_NATS)
    }
    best = min(trials, key=lambda method: trials[method].nll)

    def is_near_best(method: Method) -> bool:
        trial = trials[method]
        error = folds.error(trial.losses, trials[best].losses)
        return trial.nll - trials[best].nll <= max(error, _LEAST_GAIN * trial.nll)

    winner = next(filter(is_near_best, trials))
    # A few errors carry the whole gain of a temperature, so on small data that gain is rarely a standard error.
    if winner is UNCHANGED and abs(_fit_log_temperature(data)) > _NEGLIGIBLE_LOG_TEMPERATURE:
        return TEMPERATURE, "no other method is clearly better, and its prior keeps it near 1 where evidence is weak"
    if best is not lowest:
        return winner, f"the small gain of {lowest.title} over the temperature could be chance"
    if winner is best:
        return winner, "the lowest held-out NLL, and no simpler method is within one standard error"
    return winner, f"the simplest within one standard error of the best, {best.title}"


def _fit_log_temperature(data: FitData) -> float:
    warm_start = with_warm_start(data, of_all_data=False).warm_start
    assert warm_start is not None
    return math.log(warm_start.temperature)


def _build_scores(
    methods: Sequence[Method], trials: dict[Method, _Trial], data: FitData, folds: Folds
) -> dict[Method, Score]:
    sorted_trials = sorted(trials.values(), key=lambda trial: trial.nll)
    scores = {}
    for method in methods:
        score = Score(method.title, method.parameter_count(data.classes))
        if trial := trials.get(method):
            strength = trial.strength if method.has_weights else None
            error = folds.error(trial.losses, sorted_trials[0].losses)
            scores[method] = replace(score, prior_strength=strength, nll=trial.nll, error=error)
        else:
            scores[method] = replace(score, note=f"left out: {_obstacle(method, data, folds)}")
    return scores


def with_network(scores: Sequence[Score], neural: NeuralScaling) -> tuple[list[Score], bool]:
    """The scores with a row for the network, and whether that wins. Its NLL is its base's, less what it gained."""
    fitted, method = typing.cast(NeuralMap, fitted_map(neural)), method_of(neural)
    base = next(score for score in scores if score.method == (SPATIAL if method.keeps else FREE_SPATIAL).title)
    if fitted.network is None or base.nll is None:
        return [*scores, Score(method.title, base.parameters, note=f"left out: {fitted.verdict}")], False
    parameters = base.parameters + sum(array.size for array in fitted.network.numbers())
    nll = base.nll * fitted.held_out_ratio
    if any(score.nll is not None and score.nll <= nll for score in scores):
        return [*scores, Score(method.title, parameters, None, nll, base.error)], False
    others = [replace(score, note="") if score.nll is not None else score for score in scores]
    return [*others, Score(method.title, parameters, None, nll, 0.0, f"chosen: {fitted.verdict}")], True


def _few_cases(survey: Survey) -> str:
    info, units = survey.info, survey.units
    if not info.axes or units >= _FEW_CASES:
        return ""
    what = "case" if info.units == info.cases else "group"
    return (
        f"The choice rests on only {units} {what}{'s' if units > 1 else ''}, so the fit leans on its prior, "
        "and the held-out figures may flatter it. More cases would gain more."
    )


def _is_clear_gain(losses: Array, baseline_losses: Array, folds: Folds) -> bool:
    baseline_nll = baseline_losses.sum()
    min_gain = max(_LARGE_GAIN * baseline_nll, _CLEAR_GAIN_Z_SCORE * folds.error(losses, baseline_losses))
    return bool(baseline_nll - losses.sum() > min_gain)


def _probe_without_argmax(data: FitData, folds: Folds) -> Array | None:
    """Return the held-out losses of the best of the fast methods that can change the top class, if any can run."""
    probes: list[Method] = [FREE_SPATIAL]
    if data.neighbourhood is None:
        probes = [VECTOR, MATRIX] if data.classes <= _MAX_PROBE_CLASSES else [VECTOR]
    losses = [folds.losses(method) for method in probes if not _obstacle(method, data, folds)]
    return min(losses, key=np.sum, default=None)


def _may_gain_without_argmax(preserving_trial: _Trial, data: FitData, folds: Folds) -> bool:
    """Return whether the probe gains enough to make cross-validating every unconstrained method worth its time."""
    losses = _probe_without_argmax(data, folds)
    return losses is not None and bool(losses.sum() < (1 - _LARGE_GAIN / 2) * preserving_trial.nll)


def _describe_argmax_cost(preserving_trial: _Trial, data: FitData, folds: Folds) -> str:
    losses = _probe_without_argmax(data, folds)
    if losses is None or not _is_clear_gain(losses, preserving_trial.losses, folds):
        return ""
    return (
        f"Keeping the top class is costly here: the held-out NLL is {preserving_trial.nll:.4f}, and {losses.sum():.4f} "
        "without that constraint, since the model is biased toward some classes. To let the top class change, "
        "pass preserve=None."
    )


def _describe_argmax_choice(winner: Method, trial: _Trial, preserving_trial: _Trial) -> str:
    if winner.keeps:
        return "The top class of every row is preserved, since changing it gives no clear and large gain."
    return (
        f"The top class of a row may change, since that lowers the held-out NLL from {preserving_trial.nll:.4f} to "
        f"{trial.nll:.4f}. To keep it, pass preserve='argmax'."
    )


def _obstacle(method: Method, data: FitData, folds: Folds) -> str:
    count, voxels = method.parameter_count(data.classes), data.survey.sample.size
    if not folds.parts:
        return "there is nothing to hold out"
    if method.reads_neighbours and data.neighbourhood is None:
        return "the data has no spatial axes"
    distinct_error_count = data.survey.mistakes * folds.observation_count / voxels
    if count > 1 and distinct_error_count < _FEWEST_MISTAKES:
        return "the model makes too few mistakes here to show over-fitting"
    if method.has_weights and count > _MOST_PARAMETERS:
        return "too many parameters to cross-validate in good time"
    if method.has_weights and count > _PARAMETERS_PER_VOXEL * voxels:
        return f"too many parameters for {voxels:,} drawn {noun_for(data.survey.info.axes)}s"
    return ""
