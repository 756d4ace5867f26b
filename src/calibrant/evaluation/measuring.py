"""From the arguments of a call to the results of one model's predictions, as they are and under some calibrators."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.process import computing
from calibrant.core.errors import NothingCountsError, check_number, warn
from calibrant.core.progress import track
from calibrant.core.saving import Json
from calibrant.engine.folds import FOLDS
from calibrant.evaluation.classes.counting import ClassTotals
from calibrant.evaluation.classes.measuring import measure_classes
from calibrant.evaluation.labels.counting import LabelTotals
from calibrant.evaluation.labels.measuring import measure_labels
from calibrant.evaluation.opening import Options, opened
from calibrant.evaluation.parts import RAW, Part, Settings
from calibrant.evaluation.result import Evaluation
from calibrant.evaluation.verdict.regressions import find_worse_metrics
from calibrant.evaluation.verdict.remedies import remedy_for
from calibrant.evaluation.verdict.wording import basis
from calibrant.fitted.estimator import Estimator, check_not_adjusted, is_adjusted, tile_map
from calibrant.fitted.maps import TileMap
from calibrant.inputs.batches import group_codes
from calibrant.inputs.checks import in_words
from calibrant.inputs.subgroups import subgroups_of
from calibrant.metrics.agreement import agreement_rows
from calibrant.metrics.intervals import Interval
from calibrant.review.reviewer import without_reviewer
from calibrant.review.sums import Summer
from calibrant.selection.cross_fit import Splittable, splits

_MOST_BINS = 1000


@dataclass(frozen=True, eq=False)
class Measured:
    """`results` has each stage's `ClassResults` or `LabelResults`."""

    settings: Settings
    results: Mapping[str, Any]
    totals: ClassTotals | LabelTotals
    has_groups: bool
    cross_fitted: bool
    maps: Mapping[str, TileMap]  # in cross-fitting, those of one fold
    calibrators: Mapping[str, Any]
    self_graded: frozenset[str] = frozenset()
    by: Mapping[str, Measured] = field(default_factory=dict)

    @property
    def per_label(self) -> bool:
        return isinstance(self.totals, LabelTotals)

    def evaluation(self, stage: str | None, subgroup_count: int = 1) -> Evaluation:
        """Of that stage against the raw predictions, or of those alone, as one of `subgroup_count` sub-groups."""
        with computing():
            after = None if stage is None else self.results[stage]
            result: Evaluation = self.results[RAW].evaluation(after, subgroup_count)
        subgroups = track(self.by.items(), "Sub-groups", len(self.by))
        by = {name: subgroup.evaluation(stage, len(self.by)) for name, subgroup in subgroups}
        result = replace(self.counting_rows(result), tables=result.tables | self._further_tables(by), by=by)
        things = ("label" if len(result.names) == 1 else "labels") if self.per_label else "classes"
        data = f"{basis(result)}, {len(result.names):,} {things}, given as {in_words(self.settings.input_type)}"
        if stage is None:
            return replace(result, data=data, remedy=remedy_for(result, None, None))
        calibrator = without_reviewer(self.calibrators[stage])
        result = replace(result, self_graded=stage in self.self_graded, cross_fitted=self.cross_fitted)
        return replace(
            result,
            data=data,
            calibrator=_described(calibrator, is_fitted=not self.cross_fitted),
            remedy=remedy_for(result, calibrator, self.maps[stage]),
            worse=find_worse_metrics(result, functools.partial(self.compute_changes, stage)),
        )

    def compute_changes(self, stage: str, level: float) -> dict[str, Interval]:
        """Return the paired intervals of `stage` minus the raw predictions."""
        with computing():
            changes: dict[str, Interval] = self.results[stage].change_from(self.results[RAW], level)
        return changes

    def _further_tables(self, by: Mapping[str, Evaluation]) -> dict[str, list[Json]]:
        background = None if self.per_label else self.settings.background
        with computing():
            raters = agreement_rows(self.totals.of_raters or {}, background, per_label=self.per_label)
        subgroups = [{"by": name, "units": own.units, **row} for name, own in by.items() for row in own.rows()]
        return {name: rows for name, rows in (("raters", raters), ("by", subgroups)) if rows}

    def counting_rows(self, result: Evaluation) -> Evaluation:
        """Rows were summed in buckets, but it is the rows or their groups that readers count."""
        if result.unit != "row":
            return result
        if self.has_groups and self.totals.groups:
            return replace(result, unit="group", units=len(np.unique(np.concat(self.totals.groups))))
        return replace(result, units=round(result.count / (len(result.names) if self.per_label else 1)))


def measure(
    predictions: Any, targets: Any, calibrators: Mapping[str, Any], options: Options, *, reviews: bool = False
) -> Measured:
    """One pass serves all calibrators. With `reviews`, it also takes the sums that check the first one's promises."""
    check_number("n_bins", options.n_bins, 1, _MOST_BINS, whole=True)
    maps = {} if options.cross_fit else _maps_of(calibrators)
    items, per_label, settings = opened(predictions, targets, calibrators, maps, options)
    whole = Part(items, group_codes(options.groups), maps)
    parts, subgroups = [whole], {}
    if options.cross_fit or options.by is not None:
        data = Splittable(items, options.groups, per_label=per_label)
        positions = np.arange(len(data.groups))
        subgroups = {} if options.by is None else subgroups_of(options.by, len(positions))
        whole = Part(data.take(positions), data.groups, maps, positions)
        parts = _folds(data, calibrators, settings) if options.cross_fit else [whole]

    def of_parts(settings: Settings, whole: Part, parts: Sequence[Part]) -> Measured:
        with computing():
            results, totals = measure_labels(settings, whole, parts) if per_label else measure_classes(settings, parts)
        return Measured(
            settings=settings,
            results=results,
            totals=totals,
            has_groups=options.groups is not None,
            cross_fitted=options.cross_fit,
            maps=parts[0].maps,
            calibrators=calibrators,
        )

    summer = Summer(list(maps.values())[:1], settings.ignore_index) if reviews else None
    measured = of_parts(replace(settings, summer=summer), whole, parts)
    if per_label:
        measured.totals.check.finish(settings.input_type, "row")
    fingerprint = measured.totals.fingerprint
    self_graded = frozenset(name for name, fitted in maps.items() if fingerprint.overlaps(fitted.fingerprint))
    by = {}
    for name, positions in track(subgroups.items(), "Sub-groups", len(subgroups)):
        own = _among(data, whole, positions)
        folds = [_among(data, part, positions) for part in parts] if options.cross_fit else [own]
        try:
            found = of_parts(settings, own, [fold for fold in folds if len(fold.positions)])
            by[name] = replace(found, self_graded=self_graded)
        except NothingCountsError:
            warn(f"Nothing in the sub-group {name!r} has a label that counts, so it is left out.")
    return replace(measured, by=by, self_graded=self_graded)


def _maps_of(calibrators: Mapping[str, Any]) -> dict[str, TileMap]:
    maps = {}
    for name, calibrator in calibrators.items():
        if len(calibrators) > 1 and isinstance(calibrator, Estimator) and not calibrator.__sklearn_is_fitted__():
            raise ValueError(f"The calibrator {name!r} is not fitted. Fit it, or pass cross_fit=True.")
        maps[name] = tile_map(calibrator)
    return maps


def _described(calibrator: Any, *, is_fitted: bool) -> str:
    """With what an `AutoCalibrator` chose, and without the device, which does not change a result."""
    text = repr(replace(calibrator, device=None))
    if not is_fitted:
        return f"{text}, cross-fitted"
    if hasattr(calibrator, "best_"):
        text += f", which chose {type(calibrator.best_).__name__}"
    return f"{text}, with a prevalence or thresholds that were set afterwards" if is_adjusted(calibrator) else text


def _folds(data: Splittable, calibrators: Mapping[str, Any], settings: Settings) -> list[Part]:
    """Every calibrator gets the same folds, and so does a model without one, so that its cases keep the same order."""
    options = {"memory": settings.memory, "client": settings.client}
    for calibrator in calibrators.values():
        check_not_adjusted(calibrator)
    fresh = {name: replace(one, ignore_index=settings.ignore_index) for name, one in calibrators.items()}
    parts = []
    for held, rest in splits(data.groups, FOLDS):
        maps = {name: tile_map(data.fit(one, rest, settings.names, **options)) for name, one in fresh.items()}
        parts.append(Part(data.take(held), data.groups[held], maps, held))
    return parts


def _among(data: Splittable, part: Part, positions: Array) -> Part:
    positions = np.intersect1d(part.positions, positions, assume_unique=True)
    return Part(data.take(positions), data.groups[positions], part.maps, positions)
