"""How a blend and each of its kinds compare with the best single model and the plain mean, on held-out rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from calibrant.blend.intervals import widen_upper_bound
from calibrant.blend.metrics import METRICS, BlendMetric
from calibrant.blend.truth import HeldOut, Truth
from calibrant.blend.verdict import Verdict, read_optional_number
from calibrant.core.errors import check_choice, check_number, listing
from calibrant.core.rows import without_nan
from calibrant.core.saving import Json
from calibrant.core.text import cell, span, text_table
from calibrant.engine.threads import run_all
from calibrant.metrics.intervals import UNKNOWN, Interval

BEST, PLAIN, BLEND, FEWER = "best single model", "plain mean", "blend", "blend of fewer models"
_KIND_TITLES = {"rank": "rank blend", "mean": "calibrated mean", "stack": "stack"}
_PRINTED_MODELS = 30
_NOTHING = 1e-7
_GAINS = {"over_best": "gain over the best model", "over_mean": "gain over the plain mean"}


@dataclass(frozen=True, eq=False)
class MixedVerdict(Verdict):
    """`print` it for two tables and a few sentences. A gain is positive where it is better, whatever the metric.

    Attributes:
        metric: Its title. `gain` is the blend's in this metric over `best`, the model with the highest AUC,
            once that is calibrated.
        kinds: A row for the two yardsticks, each kind and the blend: `value`, `auc`, `nll` and two paired gains.
        mix: Each kind's share of the blend.
        droppable: Models that can all be left out together at no cost.
        compared_rows: How many rows the figures rest on, out of `all_rows`.
    """

    metric: str
    kinds: list[Json]
    mix: dict[str, float]
    droppable: list[str]
    compared_rows: int
    all_rows: int

    def _format_comparison(self) -> str:
        blend = next(row for row in self.kinds if row["kind"] == BLEND)
        over_best = _in_words(self.gain, f"the best single model, {self.best}")
        over_mean = _in_words(_gain(blend, "over_mean"), "the plain mean")
        return f"In held-out {self.metric}, the blend {over_best}. It {over_mean}."

    @property
    def remarks(self) -> list[str]:
        shares = [f"{share:.0%} {_KIND_TITLES[kind]}" for kind, share in self.mix.items()]
        remarks = [f"The blend is {listing(shares)}.", *super().remarks]
        if self.droppable:
            names = listing(self.droppable, _PRINTED_MODELS)
            remarks.append(f"{len(self.droppable)} of {len(self.aucs)} models can be dropped at no cost: {names}.")
        elif len(self.aucs) > 1:
            remarks.append("These rows do not show that any model can be dropped at no cost.")
        if self.compared_rows < self.all_rows:
            remarks.append(f"These figures rest on {self.compared_rows:,} of the {self.all_rows:,} rows.")
        return remarks

    def rows(self) -> list[Json]:
        return [row | {"droppable": "yes" if row["model"] in self.droppable else ""} for row in super().rows()]

    def shown_kinds(self) -> list[Json]:
        rows = []
        for row in self.kinds:
            values = {self.metric: row["value"], "AUC": row["auc"], "NLL": row["nll"]}
            gains = {f"{title} (95% interval)": _with_interval(_gain(row, key)) for key, title in _GAINS.items()}
            rows.append({"held out": _KIND_TITLES.get(row["kind"], row["kind"]), **values, **gains})
        return rows

    def to_dict(self) -> Json:
        return super().to_dict() | {"kinds": without_nan(self.kinds)}

    @classmethod
    def from_dict(cls, saved: Json, model_names: Sequence[str]) -> MixedVerdict:
        kinds = [_read_row(row) for row in saved["kinds"]]
        if BLEND not in [row["kind"] for row in kinds]:
            raise ValueError("its verdict lacks the blend")
        if not isinstance(saved["metric"], str) or not isinstance(saved["droppable"], list):
            raise ValueError("'verdict' must have a string in 'metric' and a list in 'droppable'")
        for name in saved["droppable"]:
            check_choice("each of 'droppable'", name, model_names)
        check_number("all_rows", saved["all_rows"], 1, whole=True)
        check_number("compared_rows", saved["compared_rows"], 1, saved["all_rows"], whole=True)
        fields = {key: saved[key] for key in ("metric", "mix", "droppable", "compared_rows", "all_rows")}
        return cls(**vars(Verdict.from_dict(saved, model_names)), kinds=kinds, **fields)

    def __str__(self) -> str:
        models = sorted(self.shown_rows(), key=lambda row: -abs(row["weight"]))
        text = "\n".join([self.sentence, *self.remarks])
        return f"{text_table(models, _PRINTED_MODELS)}\n\n{text_table(self.shown_kinds())}\n\n{text}"


def _read_row(saved: Json) -> Json:
    check_choice("each 'kind' of 'kinds'", saved["kind"], (BEST, PLAIN, BLEND, FEWER, *_KIND_TITLES))
    gain_keys = [key + suffix for key in _GAINS for suffix in ("", "_low", "_high")]
    numbers = {key: read_optional_number(saved, key) for key in ("value", "auc", "nll", *gain_keys)}
    return {"kind": saved["kind"], **numbers}


def compare_kinds(probs: Mapping[str, HeldOut], truth: Truth, metric: BlendMetric, model_count: int) -> list[Json]:
    """Return the rows of `kinds`, from the held-out probabilities of each."""
    metric_inputs = {kind: metric.part(kind_probs) for kind, kind_probs in probs.items()}
    if metric.tunes_thresholds and not truth.one_of_k:
        # Calibration is monotonic, so this is the plain mean with the threshold tuning that every other row gets.
        metric_inputs[PLAIN] = metric_inputs["mean"]

    def compute_row(kind: str) -> Json:
        row: Json = {"kind": kind, "value": metric.value(metric_inputs[kind], truth)}
        for key in ("auc", "nll"):
            other = METRICS[key]
            row[key] = row["value"] if other is metric else other.value(other.part(probs[kind]), truth)
        over_best = over_mean = UNKNOWN
        if kind not in (BEST, PLAIN):
            baselines = [metric_inputs[BEST], metric_inputs[PLAIN]]
            over_best, over_mean = metric.compute_held_out_gains(metric_inputs[kind], baselines, truth)
            over_best = widen_upper_bound(over_best, model_count)
        for key, gain in zip(_GAINS, (over_best, over_mean), strict=True):
            row |= {key: gain.estimate, f"{key}_low": gain.low, f"{key}_high": gain.high}
        return row

    return run_all(compute_row, probs, len(probs) if metric.is_safe_on_threads else 1)


def gain_of_blend(rows: Sequence[Json]) -> Interval:
    return _gain(next(row for row in rows if row["kind"] == BLEND), "over_best")


def _gain(row: Json, key: str) -> Interval:
    return Interval(row[key], row[f"{key}_low"], row[f"{key}_high"])


def _with_interval(gain: Interval) -> str:
    return cell(gain.estimate) if math.isnan(gain.low) else f"{gain.estimate:+.5f} ({span(gain.low, gain.high)})"


def _in_words(gain: Interval, other: str) -> str:
    if abs(gain.estimate) < _NOTHING and gain.high - gain.low < _NOTHING:
        return f"is level with {other}"
    size = f"{abs(gain.estimate):.5f}"
    start = f"gains {size} over {other}" if gain.estimate >= 0 else f"loses {size} to {other}"
    if math.isnan(gain.low):
        return f"{start}, but there are too few rows or groups for an interval, so take that as within noise"
    judged = "is within noise" if not gain.excludes_zero else "makes it better" if gain.low > 0 else "makes it worse"
    return f"{start} (95% interval of the gain {gain.low:+.5f} to {gain.high:+.5f}), which {judged}"
