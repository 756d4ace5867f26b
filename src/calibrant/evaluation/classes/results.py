"""From the sums of a classification or segmentation to its metrics and tables."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.rows import table_rows
from calibrant.core.saving import Json
from calibrant.engine.folds import CaseKey
from calibrant.evaluation.classes.bias import (
    compute_ace_error_effect,
    compute_per_case_biases,
    compute_pooled_biases,
    get_top_class_gaps,
)
from calibrant.evaluation.classes.boundary import BANDS
from calibrant.evaluation.classes.counting import BinTotals
from calibrant.evaluation.labels.results import LabelResults
from calibrant.evaluation.metrics import METRICS, OF_SECOND_CLASS, binned_error, class_dice, class_ece, class_values
from calibrant.evaluation.result import Evaluation, Snapshot
from calibrant.evaluation.sums import ALONE, ClassStage, ClassSums
from calibrant.evaluation.uncertainty.binning import BinnedGaps
from calibrant.evaluation.uncertainty.jackknife import (
    Estimate,
    build_estimate,
    build_jackknife_sums,
    compute_differences,
)
from calibrant.evaluation.units import by_group, pooled, select_cases, unit_name
from calibrant.evaluation.verdict.outliers import find_outliers
from calibrant.evaluation.verdict.remaining import Finding, in_order, miscounts
from calibrant.metrics.intervals import DEFAULT_LEVEL, Interval


@dataclass(frozen=True, eq=False)
class ClassResults:
    """One model's predictions, as they are or calibrated. `keys` are the cases, of which rows have none."""

    names: tuple[str, ...]
    background: int | None
    keys: Sequence[CaseKey]
    weight: Array
    mean_weight: float  # of one row or voxel
    are_independent: bool  # whether each row is a unit
    sums: ClassStage
    bins: BinTotals
    snapshot: Snapshot | None
    confidence: Array | None  # in the snapshot
    as_label: LabelResults | None  # for rows of two classes
    is_cross_fitted: bool

    @property
    def label_counts(self) -> Array:
        """By unit and class."""
        return self.sums.true

    @functools.cached_property
    def intervals(self) -> dict[str, Interval]:
        metrics = METRICS[self._kind]
        intervals = {
            name: estimate.compute_interval().within(*metrics[name].bounds)
            for name, estimate in self._estimates.items()
        }
        return intervals | _of_second_class(self.as_label.intervals) if self.as_label else intervals

    def change_from(self, before: ClassResults, level: float = DEFAULT_LEVEL) -> dict[str, Interval]:
        change = self._compute_class_changes(before, level)
        if self.as_label and before.as_label:
            change |= _of_second_class(self.as_label.change_from(before.as_label, level))
        return change

    def evaluation(self, after: ClassResults | None = None, subgroup_count: int = 1) -> Evaluation:
        """With these results as "before". `subgroup_count` is how many sub-groups are checked for miscalibration."""
        results = {"before": self} | ({} if after is None else {"after": after})
        keys, sums = self.keys, ClassSums(self.weight, {stage: own.sums for stage, own in results.items()})
        case_sums = sums
        foreground = self._foreground
        tables = {"per_class": _per_class(pooled(sums), self.names, segmentation=bool(keys))}
        if keys:
            sums = _with_figures_of_cases(sums, foreground)
            tables |= {"per_case": _per_case(keys, sums, foreground), "by_distance": _by_distance(pooled(sums))}
            sums = by_group(keys, sums)
        bins, top_bins = {}, {}
        for stage, stage_sums in sums.stages.items():
            class_gaps = results[stage]._get_class_gaps(stage_sums)
            top_gaps = get_top_class_gaps(stage_sums, self.mean_weight)
            top_curve = BinnedGaps(
                top_gaps.unit_gaps[:, None], top_gaps.weights[None], top_gaps.positives[None], self.mean_weight
            )
            bins[stage] = class_gaps.build_reliability_bins(are_independent=self.are_independent)
            top_bins[stage] = top_curve.build_reliability_bins(are_independent=self.are_independent)
        intervals = {stage: own.intervals for stage, own in results.items()}
        as_label = (
            self.as_label.evaluation(after.as_label if after else None, subgroup_count) if self.as_label else None
        )
        if after is not None:
            of_label = _of_second_class(as_label.intervals["change"]) if as_label else {}
            intervals["change"] = after._compute_class_changes(self, DEFAULT_LEVEL) | of_label
        changed = None if after is None else after.sums.changed
        confidence = {stage: own.confidence for stage, own in results.items()}
        check = functools.partial(_findings, names=self.names, are_cases=bool(keys), subgroup_count=subgroup_count)
        findings = check(sums)
        losses = (after or self).sums.scores["nll"][:, 0]
        outliers = find_outliers(
            keys, losses, self.weight[:, 0], findings, lambda mask: check(select_cases(keys, case_sums, mask))
        )
        result = Evaluation(
            kind=self._kind,
            names=self.names,
            count=float(sums.weight.sum()),
            unit=unit_name(keys),
            units=len(sums.weight),
            intervals=intervals,
            tables=tables,
            changed=None if changed is None else round(changed.sum()),
            bins=bins,
            top_bins=top_bins,
            miscalibration=findings,
            outliers=outliers,
            background=self.background if keys else None,
            snapshot=self.snapshot and replace(self.snapshot, confidence=confidence),
        )
        if as_label is None:
            return result
        return replace(
            result, tables=tables | as_label.tables, cells=as_label.cells, miscalibration=as_label.miscalibration
        )

    @property
    def _kind(self) -> str:
        return "segmentation" if self.keys else "classification"

    @property
    def _foreground(self) -> Array:
        return np.arange(len(self.names)) != self.background

    def _compute_class_changes(self, before: ClassResults, level: float) -> dict[str, Interval]:
        is_cross_fitted = self.is_cross_fitted or before.is_cross_fitted
        return compute_differences(self._estimates, before._estimates, level, is_cross_fitted=is_cross_fitted)

    def _get_class_gaps(self, unit_sums: ClassStage) -> BinnedGaps:
        return BinnedGaps(unit_sums.class_gap, self.bins.weight, self.bins.hits, self.mean_weight)

    @functools.cached_property
    def _estimates(self) -> dict[str, Estimate]:
        sums = ClassSums(self.weight, {ALONE: self.sums})
        biases = {}
        if self.keys:
            biases = compute_per_case_biases(self.sums, self._foreground, self.mean_weight)
            sums = by_group(self.keys, _with_figures_of_cases(sums, self._foreground))
        unit_sums = sums.stages[ALONE]
        biases |= compute_pooled_biases(unit_sums, self._get_class_gaps(unit_sums))
        values = class_values(self._kind, build_jackknife_sums(sums), ALONE, self._foreground)
        estimates = {
            name: build_estimate(metric, values[name], sums.weight[:, 0], self.mean_weight, biases.get(name, 0.0))
            for name, metric in METRICS[self._kind].items()
        }
        estimates["ace"] = replace(estimates["ace"], error_effect=compute_ace_error_effect(unit_sums, self.mean_weight))
        return estimates


def _findings(sums: ClassSums, names: Sequence[str], *, are_cases: bool, subgroup_count: int) -> list[Finding]:
    own = list(sums.stages.values())[-1]
    mistakes = sums.weight - own.correct.sum(axis=1, keepdims=True)
    expected_mistakes = mistakes - own.top_gap.sum(axis=(1, 2, 3))[:, None]
    # With two classes, one is too high just as the other is too low.
    shown = slice(1 if len(names) == 2 else 0, None)
    true, expected = own.true[:, shown], (own.true + own.class_gap.sum(axis=-1))[:, shown]
    check = functools.partial(miscounts, total=sums.weight, are_cases=are_cases, subgroup_count=subgroup_count)
    findings = check("confidence", [None], mistakes, expected_mistakes)
    return in_order(findings + check("level", names[shown], true, expected))


def _of_second_class(as_label: dict[str, Interval]) -> dict[str, Interval]:
    return {name: as_label[name] for name in OF_SECOND_CLASS}


def _with_figures_of_cases(sums: ClassSums, foreground: Array) -> ClassSums:
    figures = {name: metric.of_cases for name, metric in METRICS["segmentation"].items() if metric.of_cases}
    stages = {
        stage: own._replace(of_cases={name: figure(own, foreground) for name, figure in figures.items()})
        for stage, own in sums.stages.items()
    }
    return sums._replace(stages=stages, cases=np.ones(len(sums.weight)))


def _per_class(total: ClassSums, names: Sequence[str], *, segmentation: bool) -> list[Json]:
    columns = {"class": names, "count": np.rint(total.stages["before"].true_volume[0]).astype(np.int64)}
    for title, values in _class_measures(total, segmentation=segmentation).items():
        columns[title] = values[0]
    return table_rows(columns)


def _class_measures(sums: ClassSums, *, segmentation: bool) -> dict[str, Array]:
    """(entries, classes) arrays. The volume error is signed, and relative to the true volume."""
    stages, true = sums.stages.items(), sums.stages["before"].true_volume
    measures = {f"ece_{stage}": class_ece(own, sums) for stage, own in stages}
    if segmentation:
        true = np.where(true > 0, true, np.nan)
        measures |= {f"dice_{stage}": class_dice(own) for stage, own in stages}
        measures |= {f"volume_error_{stage}": own.volume_gap / true for stage, own in stages}
    return measures


def _per_case(keys: Sequence[CaseKey], sums: ClassSums, foreground: Array) -> list[Json]:
    values = {stage: class_values("segmentation", sums, stage, foreground) for stage in sums.stages}
    columns = {"case": [key.name for key in keys], "voxels": np.rint(sums.weight[:, 0]).astype(np.int64)}
    # For one case, this one would repeat the ECE.
    names = [name for name in values["before"] if name != "case_mean_ece"]
    columns |= {f"{name}_{stage}": values[stage][name] for name in names for stage in values}
    if "after" in sums.stages and (changed := sums.stages["after"].changed) is not None:
        columns["changed"] = np.rint(changed[:, 0]).astype(np.int64)
    # These cells are lists: one entry for each class, or for each band of distance.
    columns |= {f"class_{title}": values for title, values in _class_measures(sums, segmentation=True).items()}
    columns |= {f"distance_ece_{stage}": _band_ece(own) for stage, own in sums.stages.items()}
    return table_rows(columns)


def _band_ece(own: ClassStage) -> Array:
    return binned_error(own.top_gap.sum(axis=2), own.top_weight.sum(axis=2))


def _by_distance(total: ClassSums) -> list[Json]:
    voxels = total.stages["before"].top_weight[0].sum(axis=(1, 2))
    columns = {"distance": BANDS, "voxels": np.rint(voxels).astype(np.int64)}
    return table_rows(columns | {f"ece_{stage}": _band_ece(own)[0] for stage, own in total.stages.items()})
