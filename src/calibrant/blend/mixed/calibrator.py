"""`Blend`: what users call."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from calibrant.backend.process import computing
from calibrant.blend.inputs import read_labelled, read_models
from calibrant.blend.metrics import check_metric, name_of
from calibrant.blend.mixed.fitting import BlendSettings, fit_mixed
from calibrant.blend.mixed.kinds import KINDS
from calibrant.blend.mixed.maps import MixedMap
from calibrant.blend.mixed.verdict import MixedVerdict
from calibrant.blend.truth import Truth
from calibrant.core.errors import check_choice, check_number
from calibrant.core.saving import Json
from calibrant.fitted.estimator import Estimator
from calibrant.metrics.intervals import Interval
from calibrant.metrics.rules import check_rules
from calibrant.multilabel.maps import PerLabelMap
from calibrant.multilabel.thresholds.adjusting import at_prevalence, with_own_thresholds

# A file holds no code, so it keeps only the name of a user's function, after this.
_OWN_METRIC = "function "


@dataclass(repr=False, eq=False)
class Blend(Estimator[MixedMap]):
    """Blends several models into one calibrated probability, by whatever does best on held-out folds.

    Predictions are `{name: (N,) or (N, L)}`, a data frame with a column for each model, or `(N, M)`. Each model may
    give probabilities, logits or scores on any scale.

    Args:
        method: "rank" averages ranks, "mean" probabilities, and "stack" regresses on logits. "auto" mixes those.
        metric: "auc", "nll", "brier", "f1", or a function of `(targets, probabilities)`: a score or a loss.
        threshold_metric: What `predict` is tuned for, as in `PerLabelCalibration`. "auto" takes the thresholds that a
            `metric` function applies, or else "f1". Classes have no thresholds.
        ignore_index: A target that marks a missing cell, as NaN does.
    """

    method: str = "auto"
    metric: Any = "auc"
    threshold_metric: Any = "auto"
    ignore_index: int = -100

    _map_type = MixedMap

    def fit(self, predictions: Any, targets: Any = None, groups: Any = None, *, target_name: str | None = None) -> Self:
        """Fit on out-of-fold scores. Targets are 0/1 in the shape of one model's scores, or one of K classes.

        `groups` keeps rows together in the folds and intervals. `target_name` is saved for the command line's output.
        """
        self._check_settings()
        if str(self.metric).startswith(_OWN_METRIC):
            raise ValueError(
                f"This blend was fitted for the {self.metric}, which a file cannot hold. Set metric again."
            )
        if targets is None:
            raise ValueError("targets is missing. Without them, use RankBlend with given weights and a reference.")
        with computing():
            models, table, fields = read_labelled(read_models(predictions), targets, groups, self.ignore_index)
            excluded_count = fields.pop("excluded_count")
            truth, fields = Truth(table, fields["one_of_k"]), fields | {"target": target_name}
            fitted = fit_mixed(models, truth, BlendSettings(self.method, self.metric, self.threshold_metric), fields)
        verdict = replace(fitted.verdict, excluded_count=excluded_count)
        return self._commit(replace(fitted, verdict=verdict), getattr(predictions, "hints", None))

    def transform(self, predictions: Any) -> Any:
        """Probabilities in float64. A row's result does not depend on the other rows."""
        models = read_models(predictions, self._map.models, self._map.names)
        return models.like_input(self._map.forward(models))

    def predict_proba(self, predictions: Any) -> Any:
        """The same as `transform`."""
        return self.transform(predictions)

    def predict(self, predictions: Any) -> Any:
        """1 where the probability reaches the label's threshold, else 0. For classes, the index of the top one."""
        fitted, models = self._map, read_models(predictions, self._map.models, self._map.names)
        probs = fitted.forward(models)
        if fitted.of_labels is None:
            return models.like_column(probs.argmax(axis=0))
        return models.like_input(fitted.of_labels.decisions(probs).astype("int8"))

    def fit_transform(self, predictions: Any, targets: Any = None, groups: Any = None, **options: Any) -> Any:
        """`fit`, then `transform` the same rows. For probabilities that are not self-graded, use `cross_fit`."""
        return self.fit(predictions, targets, groups, **options).transform(predictions)

    def with_thresholds(self, thresholds: Any) -> Self:
        """A copy with other thresholds: a dict by label, or one number for all."""
        return self._with_map(replace(self._map, of_labels=with_own_thresholds(self._of_labels, thresholds)))

    def with_prevalence(self, prevalence: Any, old_prevalence: Any = None) -> Self:
        """A copy for another share of positives, as in `PerLabelCalibration`."""
        return self._with_map(replace(self._map, of_labels=at_prevalence(self._of_labels, prevalence, old_prevalence)))

    def get_config(self) -> Json:
        """The constructor's settings as plain JSON values. Of a function, only its name is kept."""
        return super().get_config() | ({"metric": _OWN_METRIC + name_of(self.metric)} if callable(self.metric) else {})

    @property
    def verdict_(self) -> MixedVerdict:
        """How the blend and each kind compare with the best single model and the plain mean."""
        return self._map.verdict

    @property
    def weights_(self) -> dict[str, float]:
        """Each model's say, over all kinds and labels. Their sizes sum to 1, and the stack can make one negative."""
        return dict(self._map.verdict.weights)

    @property
    def mix_(self) -> dict[str, float]:
        """The share of each kind that has any."""
        return dict(self._map.verdict.mix)

    @property
    def thresholds_(self) -> dict[str, float] | None:
        """None for classes."""
        fitted = self._map.of_labels
        return None if fitted is None else fitted.named_thresholds()

    @property
    def operating_points_(self) -> dict[str, Interval]:
        """As in `PerLabelCalibration`."""
        return {} if self._map.of_labels is None else self._map.of_labels.operating_points()

    @property
    def _of_labels(self) -> PerLabelMap:
        if self._map.of_labels is None:
            raise ValueError(
                "Thresholds and prevalence can be changed for a blend of yes/no labels, but not of classes."
            )
        return self._map.of_labels

    def _check_settings(self) -> None:
        check_choice("method", self.method, ("auto", *KINDS))
        if not str(self.metric).startswith(_OWN_METRIC):
            check_metric(self.metric)
        if self.threshold_metric != "auto":
            check_rules(self.threshold_metric)
        check_number("ignore_index", self.ignore_index, -math.inf, whole=True, optional=True)

    def _restore(self, saved: Json) -> MixedMap:
        return MixedMap.restore(saved)
