"""An evaluation's tables as people read them: with titles, and with each interval in one cell."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from calibrant.core.saving import Json
from calibrant.core.text import cell, span, text_table
from calibrant.metrics.intervals import Interval

if TYPE_CHECKING:
    from calibrant.evaluation.result import Evaluation

_PRINTED_ROWS = 30
_OF_SUBGROUPS = {
    "multilabel": ("auc", "nll", "slope", "observed_over_expected", "recall", "specificity", "precision"),
    "classification": ("nll", "ece", "accuracy"),
    "segmentation": ("nll", "ece", "dice", "volume_error"),
}
_SHORT_TITLES = {
    "auc": "AUC",
    "nll": "NLL",
    "ece": "ECE",
    "f1": "F1",
    "dice": "Dice",
    "brier": "Brier",
    "recall": "sensitivity",
    "precision": "PPV",
    "observed_over_expected": "O/E",
}


def as_text(result: Evaluation) -> str:
    tables = [text_table(metric_rows(result))]
    if result.kind == "multilabel":
        tables.append(text_table(label_rows(result), _PRINTED_ROWS))
    else:
        tables.append(text_table(titled(result.tables["per_class"]), _PRINTED_ROWS))
    if result.by:
        tables.append(text_table(subgroup_rows(result), _PRINTED_ROWS))
    return "\n\n".join([*tables, "\n".join([result.sentence, *result.remarks])])


def shown_rows(result: Evaluation, table: str, digits: int) -> list[Json]:
    """Any table, for a paper. Cells that hold a list for each class or band are left out."""
    if table == "metrics":
        return metric_rows(result, digits)
    rows, shown = result.rows(table), []
    if table == "by":
        return subgroup_rows(result, with_intervals=True, digits=digits)
    for row in rows:
        own = {key: value for key, value in row.items() if not isinstance(value, list)}
        for key in [key for key in own if f"{key}_low" in own]:
            own[key] = with_interval(Interval(own[key], own.pop(f"{key}_low"), own.pop(f"{key}_high")), digits)
        shown.append(own)
    return titled(shown)


def metric_rows(result: Evaluation, digits: int = 5) -> list[Json]:
    rows = []
    for row in result.rows():
        shown = {key: _number(row["metric"], value) for key, value in row.items() if key != "metric"}
        interval = span(shown["low"], shown["high"], digits)
        if result.after is None:
            values = {"value": shown["before"], "95% interval": interval}
        else:
            values = {"before": shown["before"], "after": shown["after"]}
            values["95% interval of after"] = span(shown["after_low"], shown["after_high"], digits)
            values |= {"change": shown["change"], "95% interval of the change": interval}
        rows.append({"metric": result.metric(row["metric"]).title, **values})
    return rows


def label_rows(result: Evaluation) -> list[Json]:
    """The few columns that fit a terminal. Decisions are those of the last stage."""
    stage = result.last_stage
    decisions = {f"{name}_{stage}": name for name in ("flagged", "recall", "specificity", "precision")}
    wanted = {key: key for key in ("label", "positives", "auc", "nll_before", "nll_after", "threshold")} | decisions
    rows = result.tables["per_label"]
    return titled([{name: _number(name, row[key]) for key, name in wanted.items() if key in row} for row in rows])


def subgroup_rows(result: Evaluation, *, with_intervals: bool = False, digits: int = 3) -> list[Json]:
    """The main metrics of the last stage."""
    rows = []
    for name, own in result.by.items():
        intervals = own.intervals[own.last_stage]
        row: Json = {"by": name, f"{result.unit}s": own.units}
        for metric in _OF_SUBGROUPS["multilabel" if "auc" in intervals else own.kind]:
            if one := intervals.get(metric):
                row[metric] = with_interval(one, digits) if with_intervals else one.estimate
        rows.append(row | ({} if own.after is None else {"verdict": _short_verdict(own)}))
    return titled(rows)


def with_interval(one: Interval, digits: int) -> str:
    value = cell(one.estimate, digits)
    return value if math.isnan(one.low) else f"{value} ({span(one.low, one.high, digits)})"


def _short_verdict(result: Evaluation) -> str:
    return ", ".join(filter(None, (result.verdict, "still miscalibrated" if result.miscalibration else None))) or "-"


def titled(rows: Sequence[Mapping[str, object]]) -> list[Json]:
    return [{title_of(key): value for key, value in row.items()} for row in rows]


def title_of(column: str) -> str:
    """
    >>> title_of("recall_after"), title_of("foreground_ece"), title_of("average_precision")
    ('sensitivity after', 'foreground ECE', 'average precision')
    """
    for stage in ("before", "after"):
        if column.endswith(f"_{stage}"):
            return f"{title_of(column.removesuffix(f'_{stage}'))} {stage}"
    words = (word if word == "precision" else _SHORT_TITLES.get(word, word) for word in column.split("_"))
    return _SHORT_TITLES.get(column) or " ".join(words)


def _number(metric: str, value: float) -> float:
    return round(value) if metric == "flagged" and math.isfinite(value) else value
