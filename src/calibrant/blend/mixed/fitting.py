"""A blend's fit: fit the kinds, mix them, judge the result, and set the thresholds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.decisions import find_metric_thresholds
from calibrant.blend.fallback import RawProbabilityFallback, fit_fallback
from calibrant.blend.inputs import ModelScores
from calibrant.blend.metrics import BlendMetric, metric_for
from calibrant.blend.mixed.candidates import Candidates
from calibrant.blend.mixed.dropping import droppable
from calibrant.blend.mixed.kinds import KINDS, Kind, StackKind, mean_probability
from calibrant.blend.mixed.links import Calibrated, calibrated
from calibrant.blend.mixed.maps import MixedKind, MixedMap
from calibrant.blend.mixed.mixing import choose_mix
from calibrant.blend.mixed.scales import features_of, ranges_of_models
from calibrant.blend.mixed.verdict import BEST, BLEND, FEWER, PLAIN, MixedVerdict, compare_kinds, gain_of_blend
from calibrant.blend.truth import HeldOut, Truth
from calibrant.blend.verdict import rank_correlation
from calibrant.core.progress import track
from calibrant.labels.histograms import ranges_of_scores
from calibrant.labels.table import default_names
from calibrant.metrics.rules import DEFAULT_METRIC, Rule, rules_of
from calibrant.multilabel.fitting import LabelSettings, fit_labels
from calibrant.multilabel.maps import PerLabelMap
from calibrant.multilabel.thresholds.tuning import Tuning

# Past this many scores, the kinds are compared on a sample. It has at least so many rows, and positives of each label.
_COMPARED_SCORES, _FEWEST_ROWS, _SAMPLED_POSITIVES = 24_000_000, 50_000, 2_000
_MOST_STEPS = 100


@dataclass(frozen=True)
class BlendSettings:
    method: str
    metric: Any
    threshold_metric: Any


def fit_mixed(models: ModelScores, whole: Truth, settings: BlendSettings, fields: Mapping[str, Any]) -> MixedMap:
    """`fields` are those that every map of several models has."""
    if whole.table.size < 2 or (whole.table.units is not None and not np.ptp(whole.table.units)):
        raise ValueError("A blend is chosen on held-out rows, so it needs at least two rows or groups.")
    rows = _compared_rows(whole, len(models.names))
    sample, truth = (models, whole) if rows is None else (models.rows(rows), whole.rows(rows))
    metric = metric_for(settings.metric, truth)
    candidates = Candidates.of(
        sample, ranges_of_models(models), truth, fields["logit_models"], has_finite_floor=fields["has_finite_floor"]
    )

    kinds: dict[str, Kind] = {}
    linked: dict[str, Calibrated] = {}
    for name, kind in track(KINDS.items(), "Blending", len(KINDS)):
        kinds[name], scores = kind.fit(candidates)
        linked[name] = calibrated(scores, truth)
    allowed = KINDS if settings.method == "auto" else [settings.method]
    mix, held_out = choose_mix({name: linked[name].logits for name in allowed}, truth, metric)
    if rows is not None and "stack" in mix:
        features = features_of(models, candidates.scales, one_of_k=truth.one_of_k)
        kinds["stack"] = StackKind(candidates.stack.refitted(features, whole, whole.table.size / len(rows)).weights())

    mixed = {name: MixedKind(share, kinds[name], linked[name].link) for name, share in mix.items()}
    logits = {name: one.logits for name, one in linked.items()} | {BLEND: held_out}
    final: Array = sum(share * logits[name].ordered for name, share in mix.items())
    fallback = fit_fallback(sample, truth, candidates.logit_models, truth.probabilities(final))
    verdict = _verdict(candidates, logits, mixed, metric, whole.table.size, fallback)
    if fallback:
        verdict = fallback.annotate(verdict, models.labels or default_names(len(final)))
    of_labels = None
    if not truth.one_of_k:
        if fallback:
            final = fallback.apply_to_logits(final, sample)
        names = models.labels or ((fields["target"],) if fields["target"] and len(truth.targets) == 1 else None)
        of_labels = _fit_thresholds(final, truth, settings, metric, names)
    return MixedMap(
        **fields, fallback=fallback, scales=candidates.scales, kinds=mixed, of_labels=of_labels, verdict=verdict
    )


def _compared_rows(truth: Truth, models: int) -> Array | None:
    """None for all."""
    count, rows = truth.targets.shape
    rarest = truth.rarer_counts[truth.scored].min(initial=rows)
    size = max(_COMPARED_SCORES // (count * models), _FEWEST_ROWS, math.ceil(rows * _SAMPLED_POSITIVES / rarest))
    return None if size >= rows else np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def _verdict(
    candidates: Candidates,
    logits: Mapping[str, HeldOut],
    mixed: Mapping[str, MixedKind],
    metric: BlendMetric,
    all_rows: int,
    fallback: RawProbabilityFallback | None,
) -> MixedVerdict:
    truth, names, mix = candidates.truth, candidates.models.names, {name: kind.share for name, kind in mixed.items()}
    plain = mean_probability(candidates.models, candidates.scales)
    probs = {name: kind_logits.probabilities(truth) for name, kind_logits in logits.items()}
    dropped, without = droppable(candidates, mix, probs[BLEND], metric)
    if without is not None:
        probs[FEWER] = without
    probs = {name: candidates.postprocess(kind_probs, fallback) for name, kind_probs in probs.items()}
    baselines = {BEST: candidates.calibrate_best_model(), PLAIN: HeldOut(plain, plain)}
    figures = compare_kinds(baselines | probs, truth, metric, len(names))
    shares: Array = sum(kind.share * kind.kind.shares(len(names)) for kind in mixed.values())
    return MixedVerdict(
        aucs=dict(zip(names, candidates.aucs.tolist(), strict=True)),
        weights=dict(zip(names, (shares / abs(shares).sum()).tolist(), strict=True)),
        correlation=rank_correlation(candidates.ranks),
        best=names[candidates.best],
        gain=gain_of_blend(figures),
        metric=metric.title,
        kinds=figures,
        mix=mix,
        droppable=[names[model] for model in dropped],
        compared_rows=truth.table.size,
        all_rows=all_rows,
    )


def _fit_thresholds(
    logits: Array, truth: Truth, settings: BlendSettings, metric: BlendMetric, names: tuple[str, ...] | None
) -> PerLabelMap:
    """Return a map that takes the sigmoid of `logits` and holds the thresholds of `predict`."""
    threshold_metric = settings.threshold_metric
    thresholds = None
    if threshold_metric == "auto":
        thresholds = find_metric_thresholds(metric, truth) if callable(settings.metric) else None
        threshold_metric = DEFAULT_METRIC if thresholds is None else None
    rules = rules_of(threshold_metric, names or default_names(len(logits)), "threshold_metric")
    label_settings = LabelSettings("unchanged", "logits", rules, _MOST_STEPS, keeps_decision=False)
    fitted = fit_labels(truth.with_scores(logits), ranges_of_scores(logits), label_settings, names)
    if thresholds is None:
        return fitted
    # A fixed threshold on the probability is a cost ratio, which `with_prevalence` leaves unchanged.
    tunings = {label: Tuning(Rule("costs", 1 / threshold - 1)) for label, threshold in enumerate(thresholds.tolist())}
    return replace(fitted, thresholds=thresholds, tunings=tunings)
