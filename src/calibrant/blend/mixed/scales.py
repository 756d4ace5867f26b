"""Bring every model, whatever its scale, to logits. Of the targets, this uses only each label's base rate."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import logit, sigmoid, softplus, within_unit_range
from calibrant.blend.inputs import ModelScores, checked
from calibrant.blend.masking import get_mask_threshold
from calibrant.blend.mixed.bounds import compute_bounds
from calibrant.blend.truth import Truth
from calibrant.core.errors import check_choice, check_number, warn
from calibrant.core.saving import Json, read_numbers
from calibrant.engine.pieces import TILE_NUMBERS, blocks
from calibrant.engine.threads import run_all
from calibrant.inputs.checks import DOZENS, ROW_PROBES, check_scores, is_unit_range, looks_like_probabilities
from calibrant.labels.histograms import ranges_of_scores
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.multilabel.scale import Scale

# Beyond this, a logit counts only by its logarithm, so that one wild score cannot outvote the other models.
_BEND = 8.0
# Scores of any other scale become logits with this spread, this far below that of the base rate.
_USUAL_SPREAD, _USUAL_DROP = 1.5, 0.5
# A normal distribution's spread is its range between these two quantiles, over this.
_QUANTILES, _SPREADS_BETWEEN = (0.05, 0.95), 3.29
_LOW_QUANTILE = 0.01
# A model's scores are new if most lie this many of its spreads from its centre.
_FAR = 6.0
_LEAST_RANGE = 0.05
_FEWEST_SCORES = 1 << 15
# For files of format 2, which have no bounds. Only masks and scores far outside the fitted range reach these.
_DEFAULT_BOUNDS = (-50.0, 50.0)


@dataclass(frozen=True, eq=False)
class ModelScale:
    """Scores that are never negative, such as odds or counts, count by their logarithm above `knee`."""

    scale: Scale  # of "probs", or else of "scores"
    knee: float | None
    # By label, the logit of its mean probability; and the spread of the logits.
    centre: Array
    spread: float
    # The range to which the logits are clipped.
    bounds: tuple[float, float] = _DEFAULT_BOUNDS

    @property
    def has_probabilities(self) -> bool:
        return self.scale.input_type == "probs"

    def logits(self, scores: Array) -> Array:
        x = self.scale(self._unskewed(scores))
        far = np.flatnonzero(abs(x) > _BEND)
        x.flat[far] = np.copysign(_BEND * (1 + np.log(abs(x.flat[far]) / _BEND)), x.flat[far])
        return x.clip(*self.bounds, out=x)

    def probabilities(self, scores: Array) -> Array:
        """The model's own, if it gives any."""
        return within_unit_range(scores) if self.has_probabilities else sigmoid(self.logits(scores.astype(np.float64)))

    def features(self, scores: Array, *, one_of_k: bool) -> Array:
        """What the stack weighs."""
        return self.standardised(self.logits(scores), one_of_k=one_of_k)

    def standardised(self, logits: Array, *, one_of_k: bool) -> Array:
        return (of_logits(logits, one_of_k=one_of_k) - of_logits(self.centre[:, None], one_of_k=one_of_k)) / self.spread

    def check_range(self, name: str, scores: Array) -> None:
        low, high = float(scores.min()), float(scores.max())
        if self.has_probabilities and not is_unit_range(low, high):
            raise ValueError(f"model {name!r} was fitted on probabilities, but now has {low if low < 0 else high:g}.")

    def check_spread(self, name: str, scores: Array, mask_threshold: float) -> None:
        """Scores of any scale can only be told from others by where many of them lie."""
        probe = checked(name, scores[:, :: max(scores.shape[1] // ROW_PROBES, 1)])
        is_unmasked = probe > mask_threshold
        if self.has_probabilities or is_unmasked.sum() < DOZENS:
            return
        distances = abs(replace(self, bounds=_DEFAULT_BOUNDS).logits(probe) - self.centre[:, None])
        if looks_like_probabilities(probe) and np.ptp(probe) > _LEAST_RANGE:
            warn(f"model {name!r} was not fitted on probabilities, but now seems to have them. Has its scale changed?")
        elif (distances[is_unmasked] > _FAR * _USUAL_SPREAD).mean() > 0.5:
            warn(f"Most scores of model {name!r} lie far from those that it was fitted on. Has its scale changed?")

    def saved(self) -> Json:
        own: Json = {"knee": self.knee, "logit_centre": self.centre, "logit_spread": self.spread}
        if self.bounds != _DEFAULT_BOUNDS:
            own["logit_bounds"] = self.bounds
        return {"input_type": self.scale.input_type, **self.scale.saved(), **own}

    @classmethod
    def restore(cls, saved: Json, count: int) -> ModelScale:
        check_choice("input_type", saved["input_type"], ("probs", "scores"))
        check_number("knee", saved["knee"], strict=True, optional=True)
        check_number("logit_spread", saved["logit_spread"], strict=True)
        scale, centre = Scale.restore(saved, saved["input_type"], count), read_numbers(saved, "logit_centre", (count,))
        low, high = read_numbers(saved, "logit_bounds", (2,)).tolist() if "logit_bounds" in saved else _DEFAULT_BOUNDS
        check_number("the upper of 'logit_bounds'", high, low)
        return cls(scale, saved["knee"], centre, saved["logit_spread"], (low, high))

    def _unskewed(self, scores: Array) -> Array:
        return scores if self.knee is None else np.arcsinh(scores / self.knee)


def of_logits(logits: Array, *, one_of_k: bool) -> Array:
    """A softmax takes the logarithms of probabilities, and not their logits."""
    return -softplus(-logits) if one_of_k else logits


def ranges_of_models(models: ModelScores) -> Array:
    """(M, 2): each model's lowest and highest score. NaN and `+inf` are rejected."""

    def of_rows(rows: slice) -> list[tuple[float, float]]:
        return [
            check_scores(own[:, rows], f"model {name!r}") for name, own in zip(models.names, models.scores, strict=True)
        ]

    found = np.array(run_all(of_rows, _runs_of_rows(models)))
    return np.stack([found[..., 0].min(axis=0), found[..., 1].max(axis=0)], axis=1)


def fit_scales(
    models: ModelScores, ranges: Array, truth: Truth, logit_models: Collection[str]
) -> tuple[list[ModelScale], Array]:
    """Each model's scale, and the features of all, (M, L, n) in float32. `ranges` may be those of more rows."""
    features = np.empty((len(models.names), *truth.targets.shape), np.float32)

    def fit(model: int) -> ModelScale:
        scores = checked(models.names[model], models.scores[model])
        is_masked = np.False_
        if is_unit_range(*ranges[model]):
            scale = _of_probabilities(scores)
        else:
            is_masked = scores <= get_mask_threshold(models.names[model], logit_models, one_of_k=False)
            scale = _of_scores(_impute_masked(scores, is_masked), ranges[model, 0], truth)
        logits = scale.logits(scores)
        bounds = compute_bounds(logits[~is_masked] if is_masked.any() and not is_masked.all() else logits)
        logits = logits.clip(*bounds, out=logits)
        spread = float(np.sqrt(logits[:, :: max(logits.shape[1] // ROW_PROBES, 1)].var(axis=1).mean()))
        scale = replace(scale, spread=spread if spread > SMALLEST_PROBABILITY else 1.0, bounds=bounds)
        features[model] = scale.standardised(logits, one_of_k=truth.one_of_k)
        return scale

    return run_all(fit, range(len(features))), features


def features_of(models: ModelScores, scales: Sequence[ModelScale], *, one_of_k: bool) -> Array:
    """The same for further rows."""
    features = np.empty((len(scales), *models.scores[0].shape), np.float32)

    def of_rows(rows: slice) -> None:
        for model, scale in enumerate(scales):
            scores = np.ascontiguousarray(models.scores[model][:, rows], np.float64)
            features[model, :, rows] = scale.features(scores, one_of_k=one_of_k)

    run_all(of_rows, _runs_of_rows(models))
    return features


def _runs_of_rows(models: ModelScores) -> list[slice]:
    """A model is often a column of an array, so all are read from one run of its rows in turn."""
    count, rows = models.scores[0].shape
    return [run for (run,) in blocks((rows,), max(TILE_NUMBERS // len(models.names), _FEWEST_SCORES) // count + 1)]


def _of_probabilities(scores: Array) -> ModelScale:
    mean = scores.mean(axis=1).clip(SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
    return ModelScale(Scale.fit("probs", ranges_of_scores(scores)), None, logit(mean), 1.0)


def _impute_masked(scores: Array, is_masked: Array) -> Array:
    """Replace masks by the lowest other score, so that they do not set the quantiles."""
    if not is_masked.any():
        return scores
    return np.where(is_masked, scores.min(where=~is_masked, initial=0), scores)


def _of_scores(scores: Array, lowest: float, truth: Truth) -> ModelScale:
    knee = float(np.quantile(scores[scores > 0], _LOW_QUANTILE)) if lowest >= 0 and scores.any() else None
    values = scores if knee is None else np.arcsinh(scores / knee)
    low, middle, high = np.quantile(values, [_QUANTILES[0], 0.5, _QUANTILES[1]], axis=1)
    # Most scores of a rare label can be one value.
    spread = np.where(high > low, (high - low) / _SPREADS_BETWEEN, values.std(axis=1))
    unit, centre = np.where(spread > 0, spread, 1) / _USUAL_SPREAD, logit(truth.base_rates)
    return ModelScale(Scale("scores", middle - (centre - _USUAL_DROP) * unit, unit), knee, centre, 1.0)
