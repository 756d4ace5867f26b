"""From the sums of yes/no labels to their metrics and tables."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import warn
from calibrant.core.rows import table_rows
from calibrant.core.saving import Json
from calibrant.engine.folds import CaseKey
from calibrant.evaluation.labels.intervals import Figures, compute_changes, figures_of
from calibrant.evaluation.labels.lines import Lines
from calibrant.evaluation.metrics import METRICS, label_values, overall_values
from calibrant.evaluation.result import Cells, Evaluation
from calibrant.evaluation.sums import ALONE, LabelStage, LabelSums
from calibrant.evaluation.uncertainty.binning import BinnedGaps
from calibrant.evaluation.units import by_group, pooled, select_cases, unit_name
from calibrant.evaluation.verdict.outliers import Outliers, find_outliers
from calibrant.evaluation.verdict.remaining import Finding, in_order, miscounts, wrong_slopes
from calibrant.labels.table import LabelTable
from calibrant.metrics import ranking
from calibrant.metrics.intervals import DEFAULT_LEVEL, Interval
from calibrant.multilabel.direction import LIKELY_CAUSE

_PER_CASE = ("nll", "brier", "ece", "f1")
_RANKED = tuple(ranking.INFLUENCES)
_NO_CHANGE = Interval(0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class LabelledScores:
    """What all calibrations of one model's scores share, since no increasing map changes their order.

    Attributes:
        keys: The cases, in the order of the sums. Rows have none.
        sums: Without any stage.
        mean_weight: The mean weight of one labelled cell.
        has_units: Whether the table tells which cells belong together. Only then has its AUC an interval.
        are_independent: Whether every cell of a label is a unit of its own.
    """

    names: tuple[str, ...]
    keys: Sequence[CaseKey]
    sums: LabelSums
    bin_weight: Array
    bin_hits: Array
    mean_weight: float
    table: LabelTable
    has_units: bool
    are_independent: bool

    @functools.cached_property
    def rankings(self) -> dict[str, ranking.Intervals]:
        found = {
            name: own._replace(macro=self._shown(own.macro), per_label=list(map(self._shown, own.per_label)))
            for name, own in ranking.ranking_intervals([self.table], _RANKED, known=self._influences).items()
        }
        if (macro := found["auc"].macro).high < 0.5:
            warn(f"The macro AUC is {macro.estimate:.3f}, clearly below 0.5. {LIKELY_CAUSE}")
        return found

    def change_from(self, before: LabelledScores, level: float) -> dict[str, Interval]:
        if before is self:
            return dict.fromkeys(self.rankings, _NO_CHANGE)
        if self.table.binned or before.table.binned:
            changes = {
                name: own.macro.estimate - before.rankings[name].macro.estimate for name, own in self.rankings.items()
            }
            return {name: Interval(change, math.nan, math.nan) for name, change in changes.items()}
        paired = ranking.ranking_intervals(
            [self.table, before.table], _RANKED, level, known=self._influences + before._influences
        )
        return {name: own.macro for name, own in paired.items()}

    def get_gaps(self, unit_sums: LabelStage) -> BinnedGaps:
        return BinnedGaps(unit_sums.gap, self.bin_weight, self.bin_hits, self.mean_weight)

    @functools.cached_property
    def _influences(self) -> list[ranking.Influences]:
        """Each pair would otherwise sort the scores again. Those of many labels would take too much memory."""
        return [ranking.influences_of(self.table, 0, _RANKED)] if len(self.table) == 1 else []

    def _shown(self, interval: Interval) -> Interval:
        return interval.within(0, 1) if self.has_units else Interval(interval.estimate, math.nan, math.nan)


@dataclass(frozen=True, eq=False)
class LabelResults:
    """One model's scores, as they are or calibrated. Raw scores have nothing but their order."""

    scores: LabelledScores
    sums: LabelStage | None = None
    lines: Lines | None = None
    logits: LabelTable | None = None  # a histogram, if there are many
    changed: int | None = None
    details: Json | None = None
    is_cross_fitted: bool = False

    @property
    def keys(self) -> Sequence[CaseKey]:
        return self.scores.keys

    @property
    def label_counts(self) -> Array:
        """By unit: each label's positives, and its cells."""
        return np.stack([self.scores.sums.positives, self.scores.sums.weight])

    @property
    def intervals(self) -> dict[str, Interval]:
        of_ranking = {name: one.macro for name, one in self.scores.rankings.items()}
        return of_ranking | self.figures.overall if self.sums else of_ranking

    def change_from(self, before: LabelResults, level: float = DEFAULT_LEVEL) -> dict[str, Interval]:
        change = self.scores.change_from(before.scores, level)
        if self.sums and before.sums:
            change |= compute_changes(
                self.figures,
                before.figures,
                level,
                decisions_differ=not np.array_equal(self.sums.chosen, before.sums.chosen),
                is_cross_fitted=self.is_cross_fitted or before.is_cross_fitted,
            )
        return change

    def evaluation(self, after: LabelResults | None = None, subgroup_count: int = 1) -> Evaluation:
        """With these results as "before". `subgroup_count` is how many sub-groups are checked for miscalibration."""
        results = {"before": self} | ({} if after is None else {"after": after})
        scores, last = self.scores, after or self
        sums = scores.sums._replace(stages={stage: own.sums for stage, own in results.items() if own.sums})
        tables = {"per_case": _per_case(scores.keys, sums)} if scores.keys else {}
        sums = by_group(scores.keys, sums) if scores.keys else sums
        total, figures = pooled(sums), {stage: results[stage].figures for stage in sums.stages}
        intervals = {stage: own.intervals for stage, own in results.items()}
        per_label = _of_ranking(last.scores, total) | _columns(total, figures) | (last.details or {})
        findings = last._find_miscalibration(subgroup_count)
        return Evaluation(
            kind="multilabel",
            names=scores.names,
            count=float(sums.weight.sum()),
            unit=unit_name(scores.keys),
            units=len(sums.weight),
            intervals=intervals | ({} if after is None else {"change": after.change_from(self)}),
            tables={"per_label": table_rows(per_label)} | tables,
            changed=last.changed,
            bins={
                stage: results[stage]
                .scores.get_gaps(stage_sums)
                .build_reliability_bins(are_independent=scores.are_independent)
                for stage, stage_sums in sums.stages.items()
            },
            miscalibration=findings,
            outliers=last._find_outliers(findings, subgroup_count),
            cells={stage: results[stage].cells() for stage in sums.stages},
        )

    @functools.cached_property
    def figures(self) -> Figures:
        assert self.lines
        sums = self._get_unit_sums()
        gaps = self.scores.get_gaps(sums.stages[ALONE])
        return figures_of(sums, self.lines, gaps, are_independent=self.scores.are_independent)

    def cells(self) -> Cells:
        assert self.logits
        assert self.lines
        widening = self.figures.errors["intercept"] / self.lines.errors["intercept"]
        return Cells(self.logits, np.nan_to_num(widening, nan=1))

    def _get_case_sums(self) -> LabelSums:
        assert self.sums
        return self.scores.sums._replace(stages={ALONE: self.sums})

    def _get_unit_sums(self) -> LabelSums:
        sums = self._get_case_sums()
        return by_group(self.keys, sums) if self.keys else sums

    def _find_miscalibration(self, subgroup_count: int) -> list[Finding]:
        if not self.sums:
            return []
        sums = self._get_unit_sums()
        check_slopes = functools.partial(wrong_slopes, units=len(sums.weight), subgroup_count=subgroup_count)
        findings = self._check_levels(sums, subgroup_count)
        findings += check_slopes(self.scores.names, self.figures.ends["slope"].value, self.figures.errors["slope"])
        if len(self.scores.names) > 1:
            slope = self.figures.estimates["slope"]
            findings += check_slopes([None], np.array([slope.value]), np.array([slope.standard_error]))
        return in_order(findings)

    def _check_levels(self, sums: LabelSums, subgroup_count: int) -> list[Finding]:
        check = functools.partial(miscounts, "level", are_cases=bool(self.keys), subgroup_count=subgroup_count)
        counts = (sums.positives, sums.positives + sums.stages[ALONE].gap.sum(axis=-1), sums.weight)
        findings = check(self.scores.names, *counts)
        if len(self.scores.names) > 1:
            findings += check([None], *(values.sum(axis=1, keepdims=True) for values in counts))
        return findings

    def _find_outliers(self, findings: Sequence[Finding], subgroup_count: int) -> Outliers | None:
        if not self.sums:
            return None

        def check_subset(mask: Array) -> list[Finding]:
            return self._check_levels(select_cases(self.keys, self._get_case_sums(), mask), subgroup_count)

        losses = self.sums.scores["nll"].sum(axis=1)
        return find_outliers(self.keys, losses, self.scores.sums.weight.sum(axis=1), findings, check_subset)


def _columns(total: LabelSums, figures: Mapping[str, Figures]) -> Json:
    """Each label's mean probability and its metrics, at each stage."""
    expected = {stage: total.positives + own.gap.sum(axis=-1) for stage, own in total.stages.items()}
    columns = {f"mean_{stage}": (count / total.weight)[0] for stage, count in expected.items()}
    for name in METRICS["multilabel"]:
        for stage, own in figures.items():
            if name in own.ends:
                titles = (f"{name}_{stage}{end}" for end in ("", "_low", "_high"))
                columns |= dict(zip(titles, own.ends[name], strict=True))
    return columns


def _per_case(keys: Sequence[CaseKey], sums: LabelSums) -> list[Json]:
    cases = {stage: overall_values(sums, stage, label_values(sums, stage)) for stage in sums.stages}
    columns = {f"{name}_{stage}": cases[stage][name] for name in _PER_CASE for stage in cases}
    return table_rows({"case": [key.name for key in keys], **columns})


def _of_ranking(scores: LabelledScores, total: LabelSums) -> Json:
    columns = {"label": scores.names, "positives": np.rint(total.positives[0]).astype(np.int64)}
    for name, own in scores.rankings.items():
        for end, field in (("", "estimate"), ("_low", "low"), ("_high", "high")):
            columns[name + end] = [getattr(interval, field) for interval in own.per_label]
    return columns | {"prevalence": total.positives[0] / total.weight[0]}
