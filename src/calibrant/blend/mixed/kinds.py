"""The three kinds of blend. Each gives (L, n) scores, which a curve then calibrates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves
from calibrant.backend.tails import sigmoid
from calibrant.blend.curve import reference_knots
from calibrant.blend.inputs import ModelScores
from calibrant.blend.maps import blended_ranks
from calibrant.blend.mixed.candidates import Candidates
from calibrant.blend.mixed.scales import ModelScale, of_logits
from calibrant.blend.ranks import freeze_ranks
from calibrant.blend.search import Ranked, rough_weights
from calibrant.blend.truth import with_both_classes
from calibrant.core.saving import Json, read_numbers
from calibrant.engine.threads import run_all
from calibrant.labels.histograms import ranges_of_scores
from calibrant.labels.table import MISSING
from calibrant.multilabel.maps import rising
from calibrant.multilabel.scale import Scale

_CURVE_BINS = 200
# The weights of the ranks are tuned on at most this many, or on this many rows.
_TUNED_RANKS, _TUNED_ROWS = 8_000_000, 20_000


class Kind(ABC):
    @classmethod
    @abstractmethod
    def fit(cls, candidates: Candidates) -> tuple[Self, Array]:
        """Fitted on all rows; and each row's score from weights that have not seen it."""

    @abstractmethod
    def scores(self, models: ModelScores, scales: Sequence[ModelScale], *, one_of_k: bool) -> Array: ...

    @abstractmethod
    def shares(self, models: int) -> Array:
        """Each model's say. Their sizes sum to 1."""

    @abstractmethod
    def saved(self) -> Json: ...

    @classmethod
    @abstractmethod
    def restore(cls, saved: Json, count: int, models: int) -> Self: ...


@dataclass(frozen=True, eq=False)
class RankKind(Kind):
    weights: Array  # (M,)
    ranks: dict[int, Curves]  # for each model that has some weight
    curves: Curves  # from the blended rank to the best model's logit

    @classmethod
    def fit(cls, candidates: Candidates) -> tuple[Self, Array]:
        truth, ranks = candidates.truth, candidates.ranks
        count, models, rows = ranks.shape
        some = slice(None, None, -(-rows // max(_TUNED_RANKS // (count * models), _TUNED_ROWS)))
        tuned, reference = np.ascontiguousarray(ranks[..., some]), sigmoid(candidates.logits(candidates.best))
        held_out = np.empty((count, rows))

        def of_fit(fit: tuple[Array, int]) -> tuple[Array, Curves]:
            is_fitted, best = fit
            targets, weights = np.where(is_fitted, truth.targets, np.int8(MISSING))[:, some], np.eye(models)[best]
            if len(scored := with_both_classes(targets)):
                weights = rough_weights(Ranked([tuned[label] for label in scored], targets[scored]), best)
            # Other weights give another spread, so folds are comparable only on the best model's scale.
            blended = (weights.astype(ranks.dtype) @ ranks).astype(np.float64)
            curves = Curves([reference_knots(*pair, _CURVE_BINS) for pair in zip(blended, reference, strict=True)])
            held_out[:, ~is_fitted] = rising(curves, blended[:, ~is_fitted])
            return weights, curves

        weights, curves = run_all(of_fit, zip(truth.fitted_rows, candidates.best_by_fit, strict=True))[-1]
        frozen = freeze_ranks(candidates.models, np.tile(weights, (count, 1)))
        return cls(weights, frozen, curves), of_logits(held_out, one_of_k=truth.one_of_k)

    def scores(self, models: ModelScores, scales: Sequence[ModelScale], *, one_of_k: bool) -> Array:
        return of_logits(rising(self.curves, blended_ranks(models, self.weights[None], self.ranks)), one_of_k=one_of_k)

    def shares(self, models: int) -> Array:
        return self.weights

    def saved(self) -> Json:
        return {
            "weights": self.weights,
            "ranks": [one.saved() for one in self.ranks.values()],
            "curves": self.curves.saved(),
        }

    @classmethod
    def restore(cls, saved: Json, count: int, models: int) -> Self:
        weights = read_numbers(saved, "weights", (models,), 0)
        if not np.isclose(weights.sum(), 1):
            raise ValueError("weights must sum to 1")
        used = zip(np.flatnonzero(weights).tolist(), saved["ranks"], strict=True)
        return cls(
            weights, {at: Curves.restore(own, count) for at, own in used}, Curves.restore(saved["curves"], count)
        )


@dataclass(frozen=True, eq=False)
class MeanKind(Kind):
    scale: Scale

    @classmethod
    def fit(cls, candidates: Candidates) -> tuple[Self, Array]:
        mean = mean_probability(candidates.models, candidates.scales)
        scale = Scale.fit("probs", ranges_of_scores(mean))
        return cls(scale), of_logits(scale(mean), one_of_k=candidates.truth.one_of_k)

    def scores(self, models: ModelScores, scales: Sequence[ModelScale], *, one_of_k: bool) -> Array:
        return of_logits(self.scale(mean_probability(models, scales)), one_of_k=one_of_k)

    def shares(self, models: int) -> Array:
        return np.full(models, 1 / models)

    def saved(self) -> Json:
        return self.scale.saved()

    @classmethod
    def restore(cls, saved: Json, count: int, models: int) -> Self:
        return cls(Scale.restore(saved, "probs", count))


@dataclass(frozen=True, eq=False)
class StackKind(Kind):
    weights: Array  # (L, M + 1), with the intercept last

    @classmethod
    def fit(cls, candidates: Candidates) -> tuple[Self, Array]:
        return cls(candidates.stack.weights()), candidates.stack.held_out(candidates.features, candidates.truth)

    def scores(self, models: ModelScores, scales: Sequence[ModelScale], *, one_of_k: bool) -> Array:
        total = np.broadcast_to(self.weights[:, -1:], models.scores[0].shape).copy()
        for model, (scores, scale) in enumerate(zip(models.scores, scales, strict=True)):
            total += self.weights[:, model, None] * scale.features(scores, one_of_k=one_of_k)
        return total

    def shares(self, models: int) -> Array:
        weights = self.weights[:, :-1].mean(axis=0)
        return weights / abs(weights).sum() if weights.any() else np.full(models, 1 / models)

    def saved(self) -> Json:
        return {"weights": self.weights}

    @classmethod
    def restore(cls, saved: Json, count: int, models: int) -> Self:
        return cls(read_numbers(saved, "weights", (count, models + 1)))


KINDS: dict[str, type[Kind]] = {"rank": RankKind, "mean": MeanKind, "stack": StackKind}


def mean_probability(models: ModelScores, scales: Sequence[ModelScale]) -> Array:
    total = np.zeros(models.scores[0].shape)
    for scores, scale in zip(models.scores, scales, strict=True):
        total += scale.probabilities(scores if scores.dtype.kind == "f" else scores.astype(np.float64))
    return total / len(scales)
