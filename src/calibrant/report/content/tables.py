"""The tables of an evaluation, with no more columns than fit the page."""

from collections.abc import Sequence
from typing import NamedTuple

from calibrant.core.saving import Json
from calibrant.evaluation.printing import metric_rows, subgroup_rows, titled, with_interval
from calibrant.evaluation.result import Evaluation
from calibrant.metrics.intervals import Interval

_OF_CASES = ("dice", "f1", "nll", "ece", "volume_error")
_OF_LABELS = {
    "Each label: ranking and calibration": ("auc", "average_precision", "slope", "intercept", "observed_over_expected"),
    "Each label: decisions": ("recall", "specificity", "precision", "f1"),
}
_TITLES = {
    "per_class": "Each class",
    "by_distance": "By distance to the true boundary",
    "raters": "How well the raters agree with each other",
    "promises": "How often the reviewer's promises held",
}


class Table(NamedTuple):
    """On a narrow screen, each row of a table with `notes` becomes a card. Each note explains its row."""

    heading: str
    caption: str
    rows: list[Json]
    notes: Sequence[str] | None = None


def cards(heading: str, caption: str, rows: list[Json]) -> Table:
    return Table(heading, caption, rows, [""] * len(rows))


def tables_of(result: Evaluation) -> list[Table]:
    meanings = [result.metric(row["metric"]).meaning for row in result.rows()]
    tables = [Table("Metrics", f"Intervals treat whole {result.unit}s as independent.", metric_rows(result), meanings)]
    stage = "" if result.after is None else "After calibration. "
    if result.by:
        rows = subgroup_rows(result, with_intervals=True)
        tables.append(cards("Each sub-group", f"{stage}Brackets hold 95% intervals.", rows))
    if result.kind == "multilabel":
        for heading, metrics in _OF_LABELS.items():
            if len((rows := _label_rows(result, metrics))[0]) > 2:
                tables.append(Table(heading, f"{stage}Brackets hold 95% intervals.", rows))
    if "per_case" in result.tables:
        tables.append(Table("Each case", "The worst come first.", _case_rows(result)))
    return tables + [
        Table(title, "", titled(result.tables[name])) for name, title in _TITLES.items() if name in result.tables
    ]


def _label_rows(result: Evaluation, metrics: Sequence[str]) -> list[Json]:
    rows, stage = [], result.last_stage
    for row in result.tables["per_label"]:
        shown = {"label": row["label"], "positives": row["positives"]}
        if "recall" in metrics and f"flagged_{stage}" in row:
            shown |= {"threshold": row.get("threshold", 0.5), "flagged": round(row[f"flagged_{stage}"])}
        for name in metrics:
            if (key := name if name in row else f"{name}_{stage}") in row:
                shown[name] = with_interval(Interval(row[key], row[f"{key}_low"], row[f"{key}_high"]), 3)
        rows.append(shown)
    return titled(rows)


def _case_rows(result: Evaluation) -> list[Json]:
    rows, stage = result.tables["per_case"], result.last_stage
    metrics = [name for name in _OF_CASES if f"{name}_{stage}" in rows[0]]
    columns = ["case", *(f"{name}_{one}" for name in metrics for one in result.bins), "changed"]
    if metrics:
        first, key = result.metric(metrics[0]), f"{metrics[0]}_{stage}"
        # A case without the figure comes last.
        rows = sorted(rows, key=lambda row: (row[key] != row[key], -first.loss(row[key])))
    return titled([{key: row[key] for key in columns if key in row} for row in rows])
