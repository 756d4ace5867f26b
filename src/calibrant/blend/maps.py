"""The fitted map of a rank blend: frozen ranks, their weights, and a curve from the blended rank to a probability."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves
from calibrant.blend.fallback import RawProbabilityFallback
from calibrant.blend.inputs import ModelScores, checked
from calibrant.blend.masking import get_mask_threshold, zero_masked_cells
from calibrant.blend.ranks import check_scale, frozen_ranks
from calibrant.blend.verdict import Verdict
from calibrant.core.errors import check_choice
from calibrant.core.saving import Json, read_names, read_numbers
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, blocks
from calibrant.engine.threads import run_all
from calibrant.fitted.maps import FittedMap
from calibrant.multilabel.maps import rising, tie_free_sigmoid

_FEWEST_ROWS = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelsMap(FittedMap):
    """What every blend knows of its input."""

    target: str | None  # the name of the target column, for output files
    one_of_k: bool
    logit_models: tuple[str, ...]  # the models that give logits; with `one_of_k`, they get a softmax first
    has_finite_floor: bool  # many true labels of the fit lay at a finite mask value, so no cell gets probability 0
    fallback: RawProbabilityFallback | None

    @property
    def input_type(self) -> None:
        """Each model has a scale of its own."""

    @abstractmethod
    def forward(self, models: ModelScores) -> Array:
        """(L, N) probabilities."""

    def prepared(self, models: ModelScores) -> ModelScores:
        if len(models.scores[0]) != self.classes:
            raise ValueError(f"predictions has {len(models.scores[0])} labels, but the blend has {self.classes}.")
        return models.softmaxed(self.logit_models) if self.one_of_k else models

    def get_mask_threshold(self, name: str) -> float:
        return get_mask_threshold(name, self.logit_models, one_of_k=self.one_of_k)

    def apply_masks(self, probs: Array, models: ModelScores) -> Array:
        """Return `probs` with 0 in the cells that all of the prepared `models` mask."""
        if self.has_finite_floor:
            return probs
        is_masked = models.find_masked_cells(self.logit_models, one_of_k=self.one_of_k)
        return zero_masked_cells(probs, is_masked, one_of_k=self.one_of_k)

    def saved(self) -> Json:
        fallback = {"fallback": self.fallback.to_dict()} if self.fallback else {}
        floor = {"has_finite_floor": True} if self.has_finite_floor else {}
        return {
            "names": self.models,
            "labels": self.names,
            "target": self.target,
            "one_of_k": self.one_of_k,
            "from_logits": self.logit_models,
            **floor,
            **fallback,
        }

    @staticmethod
    def restored_fields(saved: Json, count: int) -> dict[str, Any]:
        model_names = read_names(saved, "names")
        for name in saved["from_logits"]:
            check_choice("each of 'from_logits'", name, model_names)
        if not isinstance(saved["target"], str | None):
            raise ValueError(f"'target' must be a string or null, but is {saved['target']!r}")
        fallback = saved.get("fallback")
        return {
            "classes": count,
            "names": None if saved["labels"] is None else read_names(saved, "labels", count),
            "models": model_names,
            "target": saved["target"],
            "one_of_k": bool(saved["one_of_k"]),
            "logit_models": tuple(saved["from_logits"]),
            "has_finite_floor": bool(saved.get("has_finite_floor")),
            "fallback": None if fallback is None else RawProbabilityFallback.from_dict(fallback, model_names, count),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class BlendMap(ModelsMap):
    weights: Array  # (L, M)
    ranks: dict[int, Curves]  # for each model that has some weight
    reference: str | None
    curves: Curves
    verdict: Verdict | None

    def forward(self, models: ModelScores) -> Array:
        models = self.prepared(models)
        for model, curves in self.ranks.items():
            name = models.names[model]
            check_scale(name, curves, models.scores[model], self.get_mask_threshold(name))
        return self.calibrated(blended_ranks(models, self.weights, self.ranks), models)

    def calibrated(self, blended: Array, models: ModelScores) -> Array:
        """Return the probabilities for the `blended` ranks of `models`, overwriting `blended` in place."""

        def of_rows(rows: slice) -> None:
            probs = apply_curves(self.curves, blended[:, rows], one_of_k=self.one_of_k)
            chunk = models.rows(rows)
            if self.fallback:
                probs = self.fallback.apply(probs, chunk, one_of_k=self.one_of_k)
            blended[:, rows] = self.apply_masks(probs, chunk)

        run_all(of_rows, runs_of_rows(blended))
        return blended

    def saved(self) -> Json:
        return super().saved() | {
            "weights": self.weights,
            "ranks": {self.models[model]: curves.saved() for model, curves in self.ranks.items()},
            "reference": self.reference,
            "curves": self.curves.saved(),
            "verdict": self.verdict and self.verdict.to_dict(),
        }

    @classmethod
    def restore(cls, saved: Json) -> BlendMap:
        models = read_names(saved, "names")
        weights = read_numbers(saved, "weights", (None, len(models)), 0)
        if (abs(weights.sum(axis=1) - 1) > 1e-9).any():
            raise ValueError("weights must sum to 1")
        check_choice("reference", saved["reference"], (None, *models))
        used, count = np.flatnonzero(weights.any(axis=0)).tolist(), len(weights)
        return cls(
            **cls.restored_fields(saved, count),
            weights=weights,
            ranks={model: Curves.restore(saved["ranks"][models[model]], count) for model in used},
            reference=saved["reference"],
            curves=Curves.restore(saved["curves"], count),
            verdict=None if saved["verdict"] is None else Verdict.from_dict(saved["verdict"], models),
        )


def apply_curves(curves: Curves, blended: Array, *, one_of_k: bool) -> Array:
    """Return the probabilities for (L, n) `blended` ranks."""
    probs = tie_free_sigmoid(rising(curves, blended))
    return probs / probs.sum(axis=0) if one_of_k else probs


def blended_ranks(models: ModelScores, weights: Array, ranks: dict[int, Curves]) -> Array:
    result = np.zeros(models.scores[0].shape)

    def of_rows(rows: slice) -> None:
        for model, curves in ranks.items():
            scores = checked(models.names[model], models.scores[model][:, rows])
            result[:, rows] += weights[:, model, None] * frozen_ranks(curves, scores)

    run_all(of_rows, runs_of_rows(result))
    return result


def runs_of_rows(values: Array) -> list[slice]:
    return [rows for (rows,) in blocks(values.shape[1:], max(SMALL_TILE_NUMBERS // 4 // len(values), _FEWEST_ROWS))]
