"""The models that a blend can use, on the rows that compare its kinds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.fallback import RawProbabilityFallback, fit_fallback
from calibrant.blend.inputs import ModelScores, checked
from calibrant.blend.masking import zero_masked_cells
from calibrant.blend.mixed.links import calibrated
from calibrant.blend.mixed.scales import ModelScale, fit_scales, of_logits
from calibrant.blend.mixed.stack import Stack
from calibrant.blend.truth import HeldOut, Truth
from calibrant.blend.weighing import rank_models
from calibrant.multilabel.direction import check_direction


@dataclass(frozen=True, eq=False)
class Candidates:
    models: ModelScores
    scales: Sequence[ModelScale]
    features: Array  # (M, L, n)
    ranks: Array  # (L, M, n)
    aucs: Array  # each model's macro AUC
    truth: Truth
    logit_models: Sequence[str]
    has_finite_floor: bool

    @classmethod
    def of(
        cls, models: ModelScores, ranges: Array, truth: Truth, logit_models: Sequence[str], *, has_finite_floor: bool
    ) -> Candidates:
        ranks, _, aucs = rank_models(models, truth.table)
        check_direction(truth.with_scores(ranks[:, int(np.argmax(aucs))]), models.labels)
        scales, features = fit_scales(models, ranges, truth, logit_models)
        return cls(models, scales, features, ranks, aucs, truth, logit_models, has_finite_floor)

    @property
    def best(self) -> int:
        return int(np.argmax(self.aucs))

    @functools.cached_property
    def best_by_fit(self) -> list[int]:
        """The best model without each fold, and then on all rows. A label's AUC is 1/2 plus its gap in mean rank."""
        gaps = np.zeros((len(self.truth.fitted_rows), len(self.scales)))
        for ranks, targets in zip(self.ranks, self.truth.targets, strict=True):
            positives, negatives = ((self.truth.fitted_rows & (targets == kind)).astype(ranks.dtype) for kind in (1, 0))
            contrast = positives / positives.sum(axis=1, keepdims=True) - negatives / negatives.sum(
                axis=1, keepdims=True
            )
            gaps += np.nan_to_num(contrast) @ ranks.T
        return [*gaps[:-1].argmax(axis=1).tolist(), self.best]

    @functools.cached_property
    def stack(self) -> Stack:
        return Stack.fit(self.features, self.truth)

    def only(self, kept: Array) -> Candidates:
        names, scores, scales = (
            [own[at] for at in kept] for own in (self.models.names, self.models.scores, self.scales)
        )
        models = replace(self.models, names=tuple(names), scores=scores)
        logit_models = [name for name in self.logit_models if name in names]
        return replace(
            self,
            models=models,
            scales=scales,
            features=self.features[kept],
            ranks=self.ranks[:, kept],
            aucs=self.aucs[kept],
            logit_models=logit_models,
        )

    def logits(self, model: int) -> Array:
        return self.scales[model].logits(checked(self.models.names[model], self.models.scores[model]))

    def postprocess(self, probs: HeldOut, fallback: RawProbabilityFallback | None) -> HeldOut:
        """Apply `fallback` and the masks to calibrated probabilities, as `transform` does."""
        one_of_k = self.truth.one_of_k
        if fallback:
            probs = HeldOut(*(fallback.apply(values, self.models, one_of_k=one_of_k) for values in probs))
        if self.has_finite_floor:
            return probs
        is_masked = self.models.find_masked_cells(self.logit_models, one_of_k=one_of_k)
        return HeldOut(*(zero_masked_cells(values, is_masked, one_of_k=one_of_k) for values in probs))

    def calibrate_best_model(self) -> HeldOut:
        """Return the held-out probabilities of the model that the verdict names, calibrated as a blend of one."""
        truth = self.truth
        single = self.only(np.array([self.best]))
        scores = of_logits(self.logits(self.best), one_of_k=truth.one_of_k)
        probs = calibrated(scores, truth).logits.probabilities(truth)
        probs = single.postprocess(probs, fit_fallback(single.models, truth, single.logit_models, probs.ordered))
        # The bounds can tie extreme scores, but the baseline must have the AUC that is printed for the model.
        return probs if truth.one_of_k else probs._replace(ordered=self.ranks[:, self.best])
