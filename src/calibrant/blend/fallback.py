"""Use the models' raw probabilities where the fitting rows cannot calibrate them: absent classes, and few errors."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import logit, sigmoid
from calibrant.blend.inputs import ModelScores, checked
from calibrant.blend.logit_check import (
    compute_expected_errors,
    count_wrong_decisions,
    has_logit_range,
    is_logit_scale_refuted,
)
from calibrant.blend.metrics import METRICS
from calibrant.blend.truth import Truth
from calibrant.blend.verdict import Verdict
from calibrant.core.errors import check_choice, check_number
from calibrant.core.saving import Json
from calibrant.inputs.checks import ROW_PROBES, looks_like_probabilities

_MIN_PROBABILITY = 1e-9
# The weight of the raw probabilities falls linearly, to 0 at this many errors.
_MAX_ERROR_COUNT = 50
_MIN_MIXING_WEIGHT = 0.01
# With this many errors, the raw probabilities get half of the weight against a blend that has none.
_RAW_ERROR_SCALE = 5
# Beyond this many expected errors, the evidence of the observed ones grows with this power of the ratio.
_EXPECTED_ERROR_SCALE = 100
_EXPECTED_ERROR_EXPONENT = 4
# The prior log odds that the raw probabilities are as good as the fitted ones.
_PRIOR_LOG_ODDS = 3.0
# A single model replaces the mean of all if it has fewer errors by this many standard errors.
_MIN_Z_SCORE = 2.0
# A binary label without positives is absent only if this many were expected. Otherwise it is just rare.
_MIN_EXPECTED_POSITIVES = 5.0
# Errors are counted in chunks of this many rows, so that ordinary data exits after the first.
_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class _RawMean:
    """The mean uncalibrated probability of the models in `names`. Without `weights`, it is unweighted."""

    names: Sequence[str]
    sigmoid_models: Collection[str]
    one_of_k: bool
    weights: Mapping[str, float] | None = None

    def compute(self, models: ModelScores) -> Array:
        weights = [self.weights[name] if self.weights else 1 for name in self.names]
        total = np.zeros(models.scores[0].shape)
        for name, weight in zip(self.names, weights, strict=True):
            scores = checked(name, models.scores[models.names.index(name)])
            total += weight * (sigmoid(scores.copy()) if name in self.sigmoid_models else scores)
        mean = (total / sum(weights)).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return mean / mean.sum(axis=0) if self.one_of_k else mean


@dataclass(frozen=True, eq=False)
class RawProbabilityFallback:
    """Mixes raw probabilities into a blend's calibrated ones.

    Attributes:
        models: The models that give probabilities or logits.
        sigmoid_models: Those of `models` that give binary logits.
        absent_labels: Indices of the classes or labels that get the mean probability of `models`.
        mixed_models: The models whose mean probability gets `mixing_weight` in every cell.
        mixing_weight: From 1 if the fitting rows have no error, to 0 if they have many.
        model_weights: The weight of each of `models` in those means, or None for equal weights.
    """

    models: Sequence[str]
    sigmoid_models: Sequence[str]
    absent_labels: Sequence[int]
    mixed_models: Sequence[str]
    mixing_weight: float
    model_weights: Mapping[str, float] | None = None

    def apply(self, probs: Array, models: ModelScores, *, one_of_k: bool) -> Array:
        """Return a corrected copy of the blend's (L, n) `probs` for the rows of `models`."""
        probs = probs.copy()
        if self.absent_labels:
            is_absent = np.isin(np.arange(len(probs)), self.absent_labels)
            raw_probs = _RawMean(self.models, self.sigmoid_models, one_of_k, self.model_weights).compute(models)
            probs[is_absent] = raw_probs[is_absent]
            if one_of_k:
                probs[~is_absent] *= raw_probs[~is_absent].sum(axis=0) / probs[~is_absent].sum(axis=0)
        if self.mixing_weight:
            raw_probs = _RawMean(self.mixed_models, self.sigmoid_models, one_of_k, self.model_weights).compute(models)
            probs += self.mixing_weight * (raw_probs - probs)
        return probs

    def apply_to_logits(self, logits: Array, models: ModelScores) -> Array:
        """Like `apply`, from and to the logits of binary labels."""
        probs = self.apply(sigmoid(logits.copy()), models, one_of_k=False)
        return logit(probs.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))

    def annotate[VerdictType: Verdict](self, verdict: VerdictType, label_names: Sequence[str]) -> VerdictType:
        """Return a copy of `verdict` that reports this fallback."""
        absent_names = [label_names[label] for label in self.absent_labels]
        return replace(verdict, raw_weight=self.mixing_weight, absent_labels=absent_names)

    def to_dict(self) -> Json:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, saved: Json, model_names: Collection[str], label_count: int) -> RawProbabilityFallback:
        fallback = cls(**saved)
        if not (fallback.models and fallback.mixed_models):
            raise ValueError("'models' and 'mixed_models' of 'fallback' must not be empty")
        for name in (*fallback.models, *fallback.sigmoid_models, *fallback.mixed_models):
            check_choice("each model of 'fallback'", name, model_names)
        for label in fallback.absent_labels:
            check_number("each of 'absent_labels'", label, 0, label_count - 1, whole=True)
        check_number("mixing_weight", fallback.mixing_weight, 0, 1)
        if fallback.model_weights is not None:
            for name in (*fallback.models, *fallback.mixed_models):
                check_number(f"the weight of {name!r} in 'fallback'", fallback.model_weights[name], 0, strict=True)
        return fallback


def fit_fallback(
    models: ModelScores,
    target_set: Truth,
    logit_models: Sequence[str],
    probs: Array,
    model_weights: Mapping[str, float] | None = None,
) -> RawProbabilityFallback | None:
    """Fit the fallback of a blend that gives (L, n) `probs` on its fitting rows.

    `model_weights` has the weights that the user fixed, if any. The raw probabilities then use them too.

    Return None if the rows need no fallback, or if the models give no probabilities or logits.
    """
    sigmoid_models = () if target_set.one_of_k else logit_models
    names = _find_probabilistic_models(models, target_set, logit_models, sigmoid_models)
    if model_weights:
        model_weights = {name: weight for name, weight in model_weights.items() if weight > 0}
        names = list(model_weights) if set(model_weights) <= set(names) else []
    if not names:
        return None
    raw_mean = _RawMean(names, sigmoid_models, target_set.one_of_k, model_weights)
    absent_labels = _find_absent_labels(models, target_set, raw_mean)
    raw_error_count = _count_errors(models, target_set, raw_mean)
    if not model_weights:
        raw_mean, raw_error_count = _select_mixed_models(models, target_set, raw_mean, raw_error_count)
    mixing_weight = 0.0
    if raw_error_count < _MAX_ERROR_COUNT:
        mixing_weight = _compute_mixing_weight(probs, raw_mean.compute(models), raw_error_count, target_set)
    if not (absent_labels or mixing_weight):
        return None
    return RawProbabilityFallback(names, sigmoid_models, absent_labels, raw_mean.names, mixing_weight, model_weights)


def _find_probabilistic_models(
    models: ModelScores, target_set: Truth, logit_models: Sequence[str], sigmoid_models: Sequence[str]
) -> list[str]:
    """Return the models that give probabilities, and those of `logit_models` whose scores behave like logits."""
    one_of_k = target_set.one_of_k
    probe_rows = slice(None, None, max(target_set.table.size // ROW_PROBES, 1))
    probe = models.rows(probe_rows)
    accepted_models = [
        name
        for name in logit_models
        if has_logit_range(_RawMean([name], sigmoid_models, one_of_k).compute(probe), one_of_k=one_of_k)
    ]
    if accepted_models:
        probs = _RawMean(accepted_models, sigmoid_models, one_of_k).compute(probe)
        if is_logit_scale_refuted(probs, target_set.targets[:, probe_rows], one_of_k=one_of_k):
            accepted_models = []
    return [
        name
        for name, scores in zip(probe.names, probe.scores, strict=True)
        if name in accepted_models or (name not in logit_models and looks_like_probabilities(scores))
    ]


def _select_mixed_models(
    models: ModelScores, target_set: Truth, raw_mean: _RawMean, mean_error_count: int
) -> tuple[_RawMean, int]:
    """Return `raw_mean` or one of its models that is clearly better, and the lowest error count of them all."""
    single_models = [replace(raw_mean, names=[name]) for name in raw_mean.names]
    error_counts = [_count_errors(models, target_set, single_model) for single_model in single_models]
    best_error_count = min(error_counts)
    standard_error = math.sqrt(mean_error_count + best_error_count)
    if mean_error_count - best_error_count > _MIN_Z_SCORE * standard_error:
        return single_models[error_counts.index(best_error_count)], best_error_count
    return raw_mean, min(mean_error_count, best_error_count)


def _compute_mixing_weight(probs: Array, raw_probs: Array, raw_error_count: int, target_set: Truth) -> float:
    """Return the weight of `raw_probs`, given the blend's `probs` on its fitting rows."""
    # On separable rows the fitted confidence is unbounded, so a lower NLL is no evidence.
    error_count = min(raw_error_count, count_wrong_decisions(probs, target_set.targets, one_of_k=target_set.one_of_k))
    error_evidence = error_count**2 + (raw_error_count / _RAW_ERROR_SCALE) ** 2
    # A few errors where `raw_probs` expects hundreds show that it is underconfident.
    expected_count = compute_expected_errors(raw_probs, target_set.targets, one_of_k=target_set.one_of_k)
    error_evidence *= max(expected_count / _EXPECTED_ERROR_SCALE, 1) ** _EXPECTED_ERROR_EXPONENT
    separation_weight = 1 / (1 + error_evidence)

    # The log Bayes factor of the raw probabilities, in which each label's curve is expected to overfit by one nat.
    nll = METRICS["nll"]
    gain = (nll.value(raw_probs, target_set) - nll.value(probs, target_set)) * target_set.counts.sum()
    log_odds = _PRIOR_LOG_ODDS + len(probs) - gain
    raw_posterior = sigmoid(np.array([log_odds]))[0]
    weight = float(max(separation_weight, raw_posterior * (1 - raw_error_count / _MAX_ERROR_COUNT)))
    return weight if weight >= _MIN_MIXING_WEIGHT else 0.0


def _find_absent_labels(models: ModelScores, target_set: Truth, raw_mean: _RawMean) -> list[int]:
    positive_counts = (target_set.targets == 1).sum(axis=1)
    is_absent = positive_counts == 0
    if is_absent.any() and not is_absent.all() and not target_set.one_of_k:
        is_known = target_set.targets >= 0
        predicted_counts = (raw_mean.compute(models) * is_known).sum(axis=1)
        # The other labels show by how much the models overestimate.
        expected_counts = predicted_counts * positive_counts.sum() / predicted_counts[~is_absent].sum()
        is_absent &= (expected_counts >= _MIN_EXPECTED_POSITIVES) | ~is_known.any(axis=1)
    return np.flatnonzero(is_absent).tolist()


def _count_errors(models: ModelScores, target_set: Truth, raw_mean: _RawMean) -> int:
    """Count the wrong decisions of `raw_mean`, stopping early once they exceed `_MAX_ERROR_COUNT`."""
    error_count = 0
    for start in range(0, target_set.table.size, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        probs = raw_mean.compute(models.rows(rows))
        error_count += count_wrong_decisions(probs, target_set.targets[:, rows], one_of_k=target_set.one_of_k)
        if error_count > _MAX_ERROR_COUNT:
            break
    return error_count
