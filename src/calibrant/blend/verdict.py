"""Whether a blend beats its best model on rows that its weights have not seen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.intervals import AUC_REFIT_FACTOR, scale_margins, widen_upper_bound
from calibrant.blend.masking import format_exclusion
from calibrant.blend.ranks import ranks_among
from calibrant.blend.search import weighted_sum
from calibrant.core.errors import check_choice, check_number, listing
from calibrant.core.saving import Json, read_names, read_numbers
from calibrant.core.text import text_table
from calibrant.engine.folds import FOLDS
from calibrant.engine.threads import run_all
from calibrant.labels.table import MISSING, LabelTable
from calibrant.metrics.intervals import Interval
from calibrant.metrics.ranking import ranking_intervals

# These are written only if they differ from their default.
_OPTIONAL_KEYS = ("raw_weight", "absent_labels", "excluded_count")


@dataclass(frozen=True, eq=False)
class Verdict:
    """`print` it for a table and one sentence.

    Attributes:
        aucs: Each model's out-of-fold (macro) AUC.
        weights: Each model's weight; the mean over labels if they have their own.
        correlation: Spearman's, between the models, in the order of `aucs`.
        gain: The blend's held-out AUC less that of the `best` model, with its 95% interval.
        raw_weight: The weight of the models' uncalibrated probabilities, if the fitting rows have few errors.
        absent_labels: The classes or labels without a positive row, which keep the models' mean probability.
        excluded_count: The number of true labels that every model masks. No figure of the verdict includes them.
    """

    aucs: dict[str, float]
    weights: dict[str, float]
    correlation: Array
    best: str
    gain: Interval
    _: KW_ONLY
    raw_weight: float = 0.0
    absent_labels: Sequence[str] = ()
    excluded_count: int = 0

    @property
    def sentence(self) -> str:
        comparison = self._format_comparison()
        return f"{comparison} {format_exclusion(self.excluded_count)}" if self.excluded_count else comparison

    def _format_comparison(self) -> str:
        gain = self.gain
        start = f"On held-out rows the blend gains {gain.estimate:+.5f} AUC over {self.best}, the best single model"
        if math.isnan(gain.low):
            return f"{start}; there are too few rows or groups for an interval, so take it as within noise."
        start += f" (95% interval {gain.low:+.5f} to {gain.high:+.5f})"
        if not gain.excludes_zero:
            return f"{start}, which is within noise."
        return f"{start}, so the blend is {'better' if gain.low > 0 else 'worse'}."

    @property
    def remarks(self) -> list[str]:
        remarks = []
        if self.raw_weight:
            remarks.append(
                f"The rows have too few errors for a reliable calibration, so {self.raw_weight:.0%} of the output is "
                "the models' uncalibrated probability."
            )
        if self.absent_labels:
            names = listing(self.absent_labels)
            remarks.append(f"These have no positive row, and keep the models' mean probability: {names}.")
        return remarks

    def shown_kinds(self) -> list[Json]:
        """A rank blend has no other kinds to be compared with."""
        return []

    def rows(self) -> list[Json]:
        closeness = self.correlation[list(self.aucs).index(self.best)].tolist()
        return [
            {"model": name, "auc": auc, "weight": self.weights[name], "rank_correlation_with_best": near}
            for (name, auc), near in zip(self.aucs.items(), closeness, strict=True)
        ]

    def to_dict(self) -> Json:
        gain = {key: None if math.isnan(value) else value for key, value in asdict(self.gain).items()}
        content = {**vars(self), "correlation": self.correlation.tolist(), "gain": gain, "sentence": self.sentence}
        return {key: value for key, value in content.items() if value or key not in _OPTIONAL_KEYS}

    @classmethod
    def from_dict(cls, saved: Json, model_names: Sequence[str]) -> Verdict:
        """Restore a verdict on `model_names`, and reject one that could not be printed or names other models."""
        for key in ("aucs", "weights"):
            if list(saved[key]) != list(model_names):
                raise ValueError(f"{key!r} of 'verdict' must have the keys {listing(model_names)}")
        for name in model_names:
            check_number(f"the AUC of {name!r}", saved["aucs"][name], 0, 1)
            check_number(f"the weight of {name!r}", saved["weights"][name], -1, 1)
        check_choice("'best' of 'verdict'", saved["best"], model_names)
        gain = Interval(*(read_optional_number(saved["gain"], field.name) for field in fields(Interval)))
        correlation = read_numbers(saved, "correlation", (len(model_names),) * 2)
        raw_weight = saved.get("raw_weight", 0.0)
        check_number("raw_weight", raw_weight, 0, 1)
        absent_labels = read_names(saved, "absent_labels") if saved.get("absent_labels") else ()
        excluded_count = saved.get("excluded_count", 0)
        check_number("excluded_count", excluded_count, 0, whole=True)
        return cls(
            saved["aucs"],
            saved["weights"],
            correlation,
            saved["best"],
            gain,
            raw_weight=raw_weight,
            absent_labels=absent_labels,
            excluded_count=excluded_count,
        )

    def shown_rows(self) -> list[Json]:
        return [{key.replace("_", " "): value for key, value in row.items()} for row in self.rows()]

    def __str__(self) -> str:
        return "\n".join([text_table(self.shown_rows()), "", self.sentence, *self.remarks])


def read_optional_number(saved: Json, key: str) -> float:
    """Read a finite number, or NaN for null."""
    return math.nan if saved[key] is None else float(read_numbers(saved, key, ()))


def rank_correlation(ranks: Array) -> Array:
    """Between the models, averaged over labels. A constant model correlates with nothing."""
    total = np.zeros((ranks.shape[1],) * 2)
    for label in ranks:
        parts = (label[:, start : start + 20_000] - 0.5 for start in range(0, label.shape[1], 20_000))
        products = sum((part @ part.T).astype(np.float64) for part in parts)
        sizes = np.sqrt(np.diag(products)) + 1e-30
        total += products / sizes / sizes[:, None]
    np.fill_diagonal(total, len(ranks))
    return np.round(total / len(ranks), 5)


def held_out_gain(ranks: Array, table: LabelTable, best: int, weights: Array | Callable[[Array], Array]) -> Interval:
    """`weights` is (L, M), or a function that tunes them on the targets that it is given."""
    if callable(weights):
        folds, blended = table.folds(), np.empty(table.targets.shape)

        def one(fold: int) -> None:
            held = np.flatnonzero(folds == fold)
            tuned = weights(np.where(folds == fold, np.int8(MISSING), table.targets))
            for label, own in enumerate(tuned):
                # Other weights give another spread, so folds are comparable only as ranks.
                scores = weighted_sum(own, ranks[label])
                order = held[np.argsort(scores[held])]
                blended[label, order] = ranks_among(np.sort(scores), scores[order])

        run_all(one, range(FOLDS))
    else:
        blended = np.stack([weighted_sum(*pair) for pair in zip(weights, ranks, strict=True)])
    gain = ranking_intervals([replace(table, scores=blended), replace(table, scores=ranks[:, best])])["auc"].macro
    if callable(weights):
        gain = scale_margins(gain, AUC_REFIT_FACTOR)
    return widen_upper_bound(gain, ranks.shape[1])
