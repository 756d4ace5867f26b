"""`RankBlend`: what users call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves
from calibrant.backend.process import computing
from calibrant.blend.curve import default_bins, label_knots, reference_knots
from calibrant.blend.fallback import fit_fallback
from calibrant.blend.inputs import ModelScores, checked, read_labelled, read_models
from calibrant.blend.maps import BlendMap, apply_curves, blended_ranks
from calibrant.blend.ranks import freeze_ranks
from calibrant.blend.truth import Truth
from calibrant.blend.verdict import Verdict
from calibrant.blend.weighing import weigh
from calibrant.core.errors import check_choice, check_number, listing
from calibrant.core.limits import MAX_BINS
from calibrant.core.saving import Json
from calibrant.fitted.estimator import Estimator
from calibrant.inputs.checks import is_unit_range, unexplained_sum
from calibrant.labels.table import default_names
from calibrant.multilabel.direction import check_direction


@dataclass(repr=False, eq=False)
class RankBlend(Estimator[BlendMap]):
    """Averages models' ranks, and maps the result to a calibrated probability.

    Predictions are `{name: (N,) or (N, L)}`, a data frame with a column for each model, or `(N, M)`.

    Args:
        weights: A list or a dict by model, brought to a sum of 1. Unset, they are tuned for out-of-fold AUC.
        calibrate: "labels" fits the map to the targets, and "reference" to the reference model's probabilities.
            Unset, it is "labels" when there are targets.
        reference: A model's name or position. Unset, the model with the best AUC.
        n_bins: For the reference's curve. Unset, 1,000 at 100,000 rows, growing with the square root.
        per_label_weights: Tune weights for each label, instead of one set for macro AUC.
        ignore_index: A target that marks a missing cell, as NaN does.
    """

    weights: Any = None
    calibrate: str | None = None
    reference: str | int | None = None
    n_bins: int | None = None
    per_label_weights: bool = False
    ignore_index: int = -100

    _map_type = BlendMap

    def fit(self, predictions: Any, targets: Any = None, groups: Any = None, *, target_name: str | None = None) -> Self:
        """Fit on out-of-fold scores. Targets are 0/1 in the shape of one model's scores, or one of K classes.

        `groups` keeps rows together in the verdict's folds. `target_name` is saved for the command line's output.
        """
        self._fit(read_models(predictions), targets, groups, target_name, getattr(predictions, "hints", None))
        return self

    def transform(self, predictions: Any) -> Any:
        """Probabilities in float64. A row's result does not depend on the other rows."""
        models = read_models(predictions, self._map.models, self._map.names)
        return models.like_input(self._map.forward(models))

    def predict_proba(self, predictions: Any) -> Any:
        """The same as `transform`."""
        return self.transform(predictions)

    def fit_transform(
        self, predictions: Any, targets: Any = None, groups: Any = None, *, target_name: str | None = None
    ) -> Any:
        """`fit`, then `transform` the same rows. With `weights` and `reference` it needs no targets."""
        models = read_models(predictions)
        blended, prepared = self._fit(models, targets, groups, target_name, getattr(predictions, "hints", None))
        return models.like_input(self._map.calibrated(blended, prepared))

    @property
    def weights_(self) -> dict[str, Any]:
        """Model -> weight; with `per_label_weights`, label -> model -> weight."""
        rows = [dict(zip(self._map.models, row, strict=True)) for row in self._map.weights.tolist()]
        if self._fitted_config["per_label_weights"] and len(rows) > 1:
            return dict(zip(self._map.names or default_names(len(rows)), rows, strict=True))
        return rows[0]

    @property
    def reference_(self) -> str | None:
        """None if the best model gives no probabilities, so that the labels alone set the map."""
        return self._map.reference

    @property
    def verdict_(self) -> Verdict | None:
        """How the blend compares with its best model; None without targets."""
        return self._map.verdict

    def _check_settings(self) -> None:
        check_choice("calibrate", self.calibrate, (None, "labels", "reference"))
        check_number("n_bins", self.n_bins, 1, MAX_BINS, whole=True, optional=True)
        if self.per_label_weights and self.weights is not None:
            raise ValueError("per_label_weights tunes the weights, so weights must be left unset.")

    def _fit(
        self, models: ModelScores, targets: Any, groups: Any, target: str | None, hints: Json | None
    ) -> tuple[Array, ModelScores]:
        """Return the blended ranks of the fitting rows, and `models` after any softmax."""
        self._check_settings()
        count, rows = models.scores[0].shape
        if not rows:
            raise ValueError("predictions has no row.")
        if targets is None and (self.weights is None or self.reference is None or self.calibrate == "labels"):
            raise ValueError("Without targets, weights and reference must be given, and calibrate cannot be 'labels'.")
        weights = None if self.weights is None else np.tile(self._given_weights(models.names), (count, 1))
        fixed_weights = None if weights is None else dict(zip(models.names, weights[0].tolist(), strict=True))
        reference = None if self.reference is None else self._given_reference(models.names)
        table = verdict = fallback = None
        one_of_k = False
        logit_models = ()
        has_finite_floor = False
        with computing():
            if targets is not None:
                models, table, fields = read_labelled(models, targets, groups, self.ignore_index)
                one_of_k = fields["one_of_k"]
                logit_models = fields["logit_models"]
                has_finite_floor = fields["has_finite_floor"]
                weights, verdict = weigh(models, table, weights, per_label=self.per_label_weights)
                verdict = replace(verdict, excluded_count=fields["excluded_count"])
                reference = models.names.index(verdict.best) if reference is None else reference
            assert weights is not None
            assert reference is not None
            ranks = freeze_ranks(models, weights)
            blended = blended_ranks(models, weights, ranks)
            by_labels = table is not None and self.calibrate != "reference"
            probs = _probabilities_of(models, reference, required=not by_labels or self.reference is not None)
            knots = []
            if probs is not None:
                n_bins = self.n_bins or default_bins(rows)
                knots = [reference_knots(*pair, n_bins) for pair in zip(blended, probs, strict=True)]
            if table is None:
                one_of_k = count > 1 and unexplained_sum(probs) is None
            else:
                table = replace(table, scores=blended)
                check_direction(table, models.labels)
                if by_labels:
                    knots = label_knots(table, knots or None)
                    fitted_probs = apply_curves(Curves(knots), blended, one_of_k=one_of_k)
                    fallback = fit_fallback(models, Truth(table, one_of_k), logit_models, fitted_probs, fixed_weights)
        if fallback and verdict:
            verdict = fallback.annotate(verdict, models.labels or default_names(count))
        fitted = BlendMap(
            classes=count,
            names=models.labels,
            models=models.names,
            target=target,
            one_of_k=one_of_k,
            logit_models=logit_models,
            has_finite_floor=has_finite_floor,
            fallback=fallback,
            weights=weights,
            ranks=ranks,
            reference=None if probs is None else models.names[reference],
            curves=Curves(knots),
            verdict=verdict,
        )
        self._commit(fitted, hints)
        return blended, models

    def _given_weights(self, names: tuple[str, ...]) -> Array:
        given = self.weights
        if isinstance(given, Mapping):
            given = {str(name): weight for name, weight in given.items()}
            if odd := set(given) ^ set(names):
                raise ValueError(
                    f"weights and predictions must name the same models, but differ in {listing(sorted(odd))}."
                )
            given = [given[name] for name in names]
        weights = np.asarray(given, np.float64)
        if weights.shape != (len(names),) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise ValueError(
                f"weights must be {len(names)} numbers, none negative and not all zero, but are {self.weights}."
            )
        return weights / weights.sum()

    def _given_reference(self, names: tuple[str, ...]) -> int:
        if str(self.reference) in names:
            return names.index(str(self.reference))
        if isinstance(self.reference, int | np.integer) and 0 <= self.reference < len(names):
            return int(self.reference)
        raise ValueError(f"reference must be one of the models ({listing(names, 20)}), but is {self.reference!r}.")

    def _restore(self, saved: Json) -> BlendMap:
        return BlendMap.restore(saved)


def _probabilities_of(models: ModelScores, reference: int, *, required: bool) -> Array | None:
    name = models.names[reference]
    scores = checked(name, models.scores[reference])
    if is_unit_range(scores.min(), scores.max()):
        return scores
    if required:
        outside = scores.min() if scores.min() < 0 else scores.max()
        raise ValueError(f"The reference must give probabilities in [0, 1], but model {name!r} has {outside:g}.")
    return None
