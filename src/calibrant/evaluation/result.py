"""What `evaluate` returns."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.process import computing
from calibrant.core.errors import listing
from calibrant.core.markup import TABLE_DIGITS, latex_table, markdown_table
from calibrant.core.rows import as_frame, without_nan
from calibrant.core.saving import Json, plain
from calibrant.core.text import cell
from calibrant.evaluation.labels.curves import CalibrationCurve, smooth_curve
from calibrant.evaluation.metrics import METRICS, OF_FOREGROUND, Metric
from calibrant.evaluation.printing import as_text, shown_rows
from calibrant.evaluation.verdict.outliers import Outliers
from calibrant.evaluation.verdict.remaining import Finding
from calibrant.evaluation.verdict.wording import sentence
from calibrant.labels.table import LabelTable
from calibrant.metrics.intervals import UNKNOWN, Interval

SELF_GRADED = (
    "The calibrator was fitted on this same data, or on some of it, so these figures flatter it. "
    "Score it on other data, or use cross-fitting."
)
# float32 probabilities cannot show a smaller change, as a share of the value.
_ROUNDING = 1e-6

# By stage and metric.
Intervals = dict[str, dict[str, Interval]]


@dataclass(frozen=True, eq=False)
class Bins:
    """Reliability bins, (curves, bins). `low` and `high` bound the 95% interval of the observed frequency."""

    counts: Array
    predicted: Array
    observed: Array
    low: Array
    high: Array

    def filled(self, curve: Any = ...) -> Bins:
        """One curve's bins that are not empty."""
        return Bins(*(values[curve][self.counts[curve] > 0] for values in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Cells:
    """What smooth curves are fitted on: each label's logits, and how much groups enlarge its standard errors."""

    logits: LabelTable
    widening: Array


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The 2-D slice with the most errors. Adding two keeps the worse one."""

    errors: int
    name: str
    labels: Array  # NaN where a voxel does not count, like the others
    wrong: Array
    image: Array | None
    confidence: dict[str, Array]

    def __add__(self, other: Snapshot) -> Snapshot:
        return other if other.errors > self.errors else self


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Metrics before and, given a calibrator, after. `print` it, or use `to_dict`, `to_json` or `to_frame`.

    Attributes:
        kind: "classification", "segmentation" or "multilabel".
        units: How many `unit`s ("row", "case" or "group") the intervals rest on.
        intervals: For "before", "after" and "change", each metric with its 95% interval.
        tables: Lists of rows: "per_class", "per_case" and "by_distance", or "per_label".
        by: Given `by`, the evaluation of each sub-group. The table "by" has all their metrics.
        changed: How many rows or voxels changed their top class; for labels, cells that crossed 0.5.
        worse: The main metrics that calibration made clearly worse.
        outliers: The few cases, if any, whose NLL at the last stage is far above that of the others.
        miscalibration: What is still wrong at the last stage, beyond noise and large enough to matter.
        background: The class that a segmentation's Dice, volume error and foreground ECE leave out.
        data: In words, as `calibrator` is, for the report.
        self_graded: Whether the calibrator was fitted on this data, or on some of it.
        promises: For a `Reviewer`, in words, how often its promises held. The table "promises" has each structure.
    """

    kind: str
    names: tuple[str, ...]
    count: float
    unit: str
    units: int
    intervals: Intervals
    tables: dict[str, list[Json]]
    changed: int | None
    bins: dict[str, Bins]
    top_bins: dict[str, Bins] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    self_graded: bool = False
    cross_fitted: bool = False
    promises: str | None = None
    cells: dict[str, Cells] = field(default_factory=dict)
    by: dict[str, Evaluation] = field(default_factory=dict)
    miscalibration: list[Finding] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    outliers: Outliers | None = None
    remedy: str = ""
    background: int | None = None
    data: str = ""
    calibrator: str | None = None

    @property
    def last_stage(self) -> str:
        return "after" if "after" in self.intervals else "before"

    @property
    def before(self) -> dict[str, float]:
        return {name: interval.estimate for name, interval in self.intervals["before"].items()}

    @property
    def after(self) -> dict[str, float] | None:
        if "after" not in self.intervals:
            return None
        return {name: interval.estimate for name, interval in self.intervals["after"].items()}

    @property
    def change(self) -> dict[str, Interval] | None:
        """After less before, paired."""
        return self.intervals.get("change")

    @property
    def verdict(self) -> str | None:
        """By the change in NLL: "better", "worse" or "within noise". None if there is no interval to judge by."""
        change = (self.change or {}).get("nll")
        if change is None or math.isnan(change.low):
            return None
        if not self.is_clear("nll", change):
            return "within noise"
        return "better" if change.estimate < 0 else "worse"

    def is_clear(self, name: str, change: Interval) -> bool:
        """Whether a change in that metric is more than noise and rounding."""
        return (
            change.excludes_zero and abs(change.estimate) >= _ROUNDING * self.intervals[self.last_stage][name].estimate
        )

    @property
    def sentence(self) -> str:
        """The change in NLL, any main metric that got clearly worse, and any miscalibration that remains."""
        return sentence(self)

    @property
    def remarks(self) -> list[str]:
        remarks = [SELF_GRADED] if self.self_graded else []
        if self.changed is not None:
            things = {"segmentation": "Voxels that changed class", "classification": "Rows that changed class"}
            remarks.append(f"{things.get(self.kind, 'Predictions that crossed 0.5')}: {self.changed:,}.")
        return remarks + self.notes

    @property
    def notes(self) -> list[str]:
        """The remarks on how the figures were made."""
        remarks = []
        if self.kind == "segmentation" and self.background is not None and self._background_name != "background":
            remarks.append(
                f"Dice and the other foreground figures leave out {self._background_name} as the background. "
                "To count it, pass background=None (--background -1)."
            )
        if self.kind == "multilabel" and self.after and "f1" in self.before:
            remarks.append(
                "F1 and the other decisions cut raw probabilities at 0.5, and calibrated ones at their thresholds."
            )
        if self.cross_fitted:
            remarks.append("Cross-fitted: each part was calibrated by a fit that did not see it.")
        for row in self.tables.get("raters", ()):
            figures = f"agree on {row['agreement']:.1%} (Cohen's kappa {cell(row['kappa'])}, Dice {cell(row['dice'])})"
            remarks.append(f"Raters {row['raters']} {figures}.")
        if self.promises:
            remarks.append(self.promises)
        return remarks

    def metric(self, name: str) -> Metric:
        """Its title and meaning here."""
        metric = METRICS[self.kind].get(name) or METRICS["multilabel"][name]
        if name in OF_FOREGROUND and self.background is not None:
            return replace(metric, title=f"{metric.title} without {self._background_name}")
        has_one_label = len(self.tables.get("per_label", ())) == 1
        return replace(metric, title=metric.title.removeprefix("macro ")) if has_one_label else metric

    def position(self, label: str | int | None) -> int:
        """Of a class or label in `names`. None is the only label, or the second of two classes."""
        if label is None and len(self.names) == (1 if self.kind == "multilabel" else 2):
            return len(self.names) - 1
        if label is None:
            raise ValueError(f"There are several classes or labels, so pass label= with one of {listing(self.names)}.")
        index = self.names.index(label) if label in self.names else label
        if not isinstance(index, int | np.integer) or not 0 <= index < len(self.names):
            raise ValueError(f"label must be one of {listing(self.names)} or its position, but is {label!r}.")
        return int(index)

    def curves(self, label: str | int | None = None) -> dict[str, CalibrationCurve]:
        """One label's smooth calibration curve, "before" and "after"."""
        if not self.cells:
            raise ValueError("A smooth curve needs probabilities of yes/no labels, or of rows with two classes.")
        index = self.position(label)
        if self.kind != "multilabel" and index == 0:
            raise ValueError(f"The curve of two classes is that of the second, {self.names[1]!r}.")
        row = index if self.kind == "multilabel" else 0
        with computing():
            return {
                stage: smooth_curve(cells.logits.part(slice(row, row + 1)), cells.widening[row])
                for stage, cells in self.cells.items()
            }

    def rows(self, table: str = "metrics") -> list[Json]:
        """A table as a list of dicts. In "metrics", `low` and `high` bound the change, or else the value itself.

        With a calibrator, `before_low`, `after_low` and so on bound those values.
        """
        if table != "metrics":
            if table not in self.tables:
                raise ValueError(f"A {self.kind} evaluation has no {table!r} table, only {['metrics', *self.tables]}.")
            return self.tables[table]
        rows, last = [], list(self.intervals.values())[-1]
        for name in {**self.intervals["before"], **self.intervals.get("after", {})}:
            values = {
                stage: part[name].estimate if name in part else math.nan for stage, part in self.intervals.items()
            }
            ends = last.get(name, UNKNOWN)
            row = {"metric": name, **values, "low": ends.low, "high": ends.high}
            for stage in ("before", "after") if self.after else ():
                own = self.intervals[stage].get(name, UNKNOWN)
                row |= {f"{stage}_low": own.low, f"{stage}_high": own.high}
            rows.append(row)
        return rows

    def to_dict(self) -> Json:
        """Plain values only, with None for what is undefined."""
        intervals = {stage: {name: asdict(one) for name, one in part.items()} for stage, part in self.intervals.items()}
        names = (
            "kind",
            "verdict",
            "sentence",
            "worse",
            "remedy",
            "data",
            "calibrator",
            "background",
            "self_graded",
            "cross_fitted",
            "count",
            "unit",
            "units",
            "changed",
            "before",
            "after",
        )
        content = {name: getattr(self, name) for name in names}
        content["miscalibration"] = [asdict(finding) | {"size": finding.size} for finding in self.miscalibration]
        content["outliers"] = self.outliers and asdict(self.outliers)
        result: Json = without_nan(
            plain({**content, "change": intervals.pop("change", None), "intervals": intervals, **self.tables})
        )
        return result

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def to_frame(self, table: str = "metrics", backend: str = "pandas") -> Any:
        """One table as a data frame of "pandas", "polars" or "pyarrow"."""
        return as_frame(self.rows(table), backend)

    def to_markdown(self, table: str = "metrics", digits: int = TABLE_DIGITS) -> str:
        return markdown_table(shown_rows(self, table, digits), digits)

    def to_latex(self, table: str = "metrics", digits: int = TABLE_DIGITS) -> str:
        """A `tabular`, which needs the package booktabs."""
        return latex_table(shown_rows(self, table, digits), digits)

    def called(self, name: str) -> str:
        """A class or label as a sentence names it."""
        return f"class {name}" if self.kind != "multilabel" and name.isdigit() else cell(name)

    @property
    def _background_name(self) -> str:
        return self.called(self.names[self.background or 0])

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return str(self)
