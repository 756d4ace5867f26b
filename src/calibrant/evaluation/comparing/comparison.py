"""What `compare` returns."""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calibrant.backend.process import computing
from calibrant.core.errors import check_choice, listing
from calibrant.core.markup import latex_table, markdown_table
from calibrant.core.rows import as_frame, without_nan
from calibrant.core.saving import Json, plain
from calibrant.core.text import cell, digits_for, text_table
from calibrant.evaluation.measuring import Measured
from calibrant.evaluation.parts import RAW
from calibrant.evaluation.printing import with_interval
from calibrant.evaluation.result import Evaluation
from calibrant.evaluation.verdict.regressions import find_worse_metrics
from calibrant.evaluation.verdict.wording import basis, of_miscalibration
from calibrant.metrics.intervals import DEFAULT_LEVEL, UNKNOWN, Interval, compute_joint_level

_SHOWN_METRICS = {
    "classification": ("nll", "brier", "ece", "accuracy", "auc"),
    "segmentation": ("nll", "brier", "ece", "dice"),
    "multilabel": ("auc", "nll", "brier", "ece", "f1"),
}
_TABLES = ("metrics", "differences", "by")


@dataclass(frozen=True, eq=False)
class Entry:
    """One model's predictions, as they are or under one calibrator."""

    measured: Measured
    stage: str

    @property
    def results(self) -> Any:
        return self.measured.results[self.stage]

    def evaluation(self) -> Evaluation:
        return self.measured.evaluation(None if self.stage == RAW else self.stage)


def _with_and(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


class Comparison:
    """Several methods' metrics on the same data. A method is a calibrator, the raw predictions, or a model.

    `print` it, or use `to_frame`, `to_markdown`, `to_latex`, `to_dict` or `to_json`.

    Attributes:
        evaluations: Each method's own `Evaluation`, against its model's raw predictions.
        by: Given `by`, the comparison within each sub-group.
    """

    def __init__(self, entries: Mapping[str, Entry], evaluations: dict[str, Evaluation]) -> None:
        self.evaluations = evaluations
        self._entries = entries
        self._differences: dict[tuple[str, str, float], dict[str, Interval]] = {}

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(self.evaluations)

    @functools.cached_property
    def by(self) -> dict[str, Comparison]:
        return {subgroup: self._within(subgroup) for subgroup in self._first.by}

    @property
    def intervals(self) -> dict[str, dict[str, Interval]]:
        """For each method, each metric with its 95% interval."""
        return {name: own.intervals[own.last_stage] for name, own in self.evaluations.items()}

    @property
    def main_metric(self) -> str:
        """The NLL if two or more methods have one. Raw scores have only their AUC."""
        return "nll" if sum("nll" in own for own in self.intervals.values()) > 1 else "auc"

    @property
    def best(self) -> str:
        """The method with the best `main_metric`. On a tie, it is the first that gives probabilities."""
        return max(self._best_in(self.main_metric), key=lambda method: "nll" in self.intervals[method])

    def difference(self, first: str, second: str, *, joint: bool = False) -> dict[str, Interval]:
        """Each metric of `first` less that of `second`, with a paired 95% interval.

        With `joint`, a metric's intervals hold for all pairs of methods together. Use that for a pair that was chosen
        by its results, such as any pair with `best`.
        """
        for name in (first, second):
            check_choice("method", name, self.methods)
        level = compute_joint_level(self._pair_count) if joint else DEFAULT_LEVEL
        return self._compute_difference(first, second, level)

    def _compute_difference(self, first: str, second: str, level: float) -> dict[str, Interval]:
        key = (first, second, level)
        if key not in self._differences:
            with computing():
                self._differences[key] = self._entries[first].results.change_from(self._entries[second].results, level)
        return self._differences[key]

    @property
    def _pair_count(self) -> int:
        return math.comb(len(self.methods), 2)

    @property
    def sentence(self) -> str:
        name, best = self.main_metric, self.best
        title, value = self._first.metric(name).title, self.intervals[best][name].estimate
        start = f"On {basis(self._first)}, {cell(best)} has the best {title}, {cell(value, digits_for(value))}."
        gaps = {
            cell(other): self.difference(other, best, joint=True).get(name, UNKNOWN)
            for other in self.methods
            if other != best
        }
        known = {other: gap for other, gap in gaps.items() if not math.isnan(gap.low)}
        if not known:
            return f"{start} That is too little data to show whether any difference is more than noise."
        behind = [other for other, gap in known.items() if self.evaluations[best].is_clear(name, gap)]
        tied = [other for other, gap in known.items() if gap.low == gap.high == 0]
        level = [other for other in known if other not in (*behind, *tied)]
        clauses = {"That is clearly better than": behind, "It is within noise of": level, "It ties with": tied}
        sentences = [f"{lead} {_with_and(others)}." for lead, others in clauses.items() if others]
        return " ".join([start, *sentences, *self._losses_of_best()])

    def _losses_of_best(self) -> list[str]:
        """For each other shown metric in which another method is clearly ahead of the best."""
        best, losses = self.best, []
        titles = self._titles(None)
        level = compute_joint_level(self._pair_count * len(titles))
        for name, title in titles.items():
            leader = self._best_in(name)[0]
            if leader == best:
                continue
            gap = self._compute_difference(leader, best, level).get(name, UNKNOWN)
            if self.evaluations[best].is_clear(name, gap):
                losses.append(f"{cell(leader)} in {title}")
        return [f"But it is clearly behind {_with_and(losses)}."] if losses else []

    @property
    def remarks(self) -> list[str]:
        remarks, best = [], self.best
        for name, own in self.evaluations.items():
            subject = "The raw probabilities" if name == RAW else f"The probabilities of {cell(name)}"
            remarks.append(of_miscalibration(own, subject, with_remedy=name == best))
            entry = self._entries[name]
            compute_changes = functools.partial(entry.measured.compute_changes, entry.stage)
            if worse_metrics := find_worse_metrics(own, compute_changes, self._pair_count):
                worse = listing(own.metric(metric).title for metric in worse_metrics)
                remarks.append(f"{cell(name)} is clearly worse than the raw predictions in {worse}.")
            if own.self_graded:
                remarks.append(f"{cell(name)} was fitted on this same data, so its figures flatter it.")
        notes = dict.fromkeys(note for own in self.evaluations.values() for note in own.notes)
        return list(filter(None, [*remarks, *notes]))

    def rows(self, table: str = "metrics") -> list[Json]:
        """ "metrics" has a row for each method, and "differences" one for each pair and metric."""
        check_choice("table", table, _TABLES)
        if table == "by":
            return [{"by": name, **row} for name, own in self._subgroups().items() for row in own.rows()]
        if table == "differences":
            pairs = itertools.combinations(self.methods, 2)
            return [row for second, first in pairs for row in self._build_difference_rows(first, second)]
        rows = []
        for method, own in self.intervals.items():
            row: Json = {"method": method}
            for name in self._metrics:
                one = own.get(name, UNKNOWN)
                row |= {name: one.estimate, f"{name}_low": one.low, f"{name}_high": one.high}
            rows.append(row)
        return rows

    def _build_difference_rows(self, first: str, second: str) -> list[Json]:
        joint_intervals = self.difference(first, second, joint=True)
        return [
            {
                "first": first,
                "second": second,
                "metric": name,
                "difference": interval.estimate,
                "low": interval.low,
                "high": interval.high,
                "joint_low": joint_intervals[name].low,
                "joint_high": joint_intervals[name].high,
            }
            for name, interval in self.difference(first, second).items()
        ]

    def shown_rows(
        self, table: str = "metrics", metrics: Sequence[str] | None = None, digits: int | None = None
    ) -> list[Json]:
        """A table with each interval in the cell of its value. "differences" has each method less the `best`.

        Those intervals hold jointly. Unset, `digits` is four, or more for a metric that is very small.
        """
        if table == "by":
            parts = self._subgroups().items()
            return [{"by": name, **row} for name, own in parts for row in own.shown_rows("metrics", metrics, digits)]
        check_choice("table", table, _TABLES)
        best, intervals, heading = self.best, self.intervals, "method"
        if table == "differences":
            heading = f"difference to {best}"
            intervals = {method: self.difference(method, best, joint=True) for method in self.methods if method != best}
        rows: list[Json] = [{heading: method} for method in intervals]
        for name, title in self._titles(metrics).items():
            shown = self._digits(name) if digits is None else digits
            for row, own in zip(rows, intervals.values(), strict=True):
                row[title] = with_interval(own.get(name, UNKNOWN), shown)
        return rows

    def to_markdown(
        self, table: str = "metrics", metrics: Sequence[str] | None = None, digits: int | None = None
    ) -> str:
        """`shown_rows`, with each column's best value in bold."""
        return markdown_table(self.shown_rows(table, metrics, digits), bold=self._bold(table, metrics))

    def to_latex(self, table: str = "metrics", metrics: Sequence[str] | None = None, digits: int | None = None) -> str:
        """The same as a `tabular`, which needs the package booktabs."""
        return latex_table(self.shown_rows(table, metrics, digits), bold=self._bold(table, metrics))

    def to_frame(self, table: str = "metrics", backend: str = "pandas") -> Any:
        """`rows` as a data frame of "pandas", "polars" or "pyarrow"."""
        return as_frame(self.rows(table), backend)

    def to_dict(self) -> Json:
        """Plain values only, with None for what is undefined."""
        tables = {name: self.rows(name) for name in _TABLES if name != "by" or self.by}
        evaluations = {name: own.to_dict() for name, own in self.evaluations.items()}
        content = {"best": self.best, "sentence": self.sentence, "remarks": self.remarks, **tables}
        result: Json = without_nan(plain(content)) | {"evaluations": evaluations}
        return result

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def subgroup_rows(self) -> list[Json]:
        """Each method's main metric in each sub-group."""
        name, rows = self.main_metric, []
        digits = self._digits(name)
        for subgroup, own in self.by.items():
            cells = {method: with_interval(one.get(name, UNKNOWN), digits) for method, one in own.intervals.items()}
            rows.append({f"{self._first.metric(name).title} by sub-group": subgroup, **cells})
        return rows

    def __str__(self) -> str:
        tables = [self.shown_rows("metrics"), self.shown_rows("differences"), self.subgroup_rows()]
        text = "\n".join(
            [
                "Brackets hold 95% intervals, which for differences are paired and hold jointly.",
                self.sentence,
                *self.remarks,
            ]
        )
        return "\n\n".join([*map(text_table, filter(None, tables)), text])

    def __repr__(self) -> str:
        return str(self)

    @property
    def _first(self) -> Evaluation:
        return self.evaluations[self.methods[0]]

    @property
    def _metrics(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.intervals.values() for name in own))

    def _within(self, subgroup: str) -> Comparison:
        entries = {name: Entry(entry.measured.by[subgroup], entry.stage) for name, entry in self._entries.items()}
        return Comparison(entries, {name: own.by[subgroup] for name, own in self.evaluations.items()})

    def _subgroups(self) -> dict[str, Comparison]:
        if not self.by:
            raise ValueError('There is no table "by", since compare was not given by.')
        return self.by

    def _digits(self, name: str) -> int:
        return max(digits_for(own.get(name, UNKNOWN).estimate) for own in self.intervals.values())

    def _titles(self, metrics: Sequence[str] | None) -> dict[str, str]:
        if metrics is None:
            metrics = [name for name in _SHOWN_METRICS[self._first.kind] if name in self._metrics]
        names = [metrics] if isinstance(metrics, str) else metrics
        for name in names:
            check_choice("Each metric", name, self._metrics)
        return {name: self._first.metric(name).title for name in names}

    def _best_in(self, name: str) -> list[str]:
        """All that tie."""
        metric = self._first.metric(name)
        losses = {method: metric.loss(own.get(name, UNKNOWN).estimate) for method, own in self.intervals.items()}
        least = min((loss for loss in losses.values() if not math.isnan(loss)), default=math.nan)
        return [method for method, loss in losses.items() if loss == least or math.isnan(least)]

    def _bold(self, table: str, metrics: Sequence[str] | None) -> list[tuple[int, str]]:
        cells = []
        for name, title in self._titles(metrics).items():
            best = self._best_in(name)
            if table == "metrics" and len(best) < len(self.methods):
                cells += [(self.methods.index(method), title) for method in best]
        return cells
