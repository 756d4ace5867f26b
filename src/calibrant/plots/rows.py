"""Pictures with a row for each case, label, method or model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.core.errors import check_choice
from calibrant.evaluation.comparing.comparison import Comparison
from calibrant.evaluation.result import Evaluation
from calibrant.fitted.estimator import fitted_map
from calibrant.metrics.intervals import UNKNOWN
from calibrant.plots.style import COLOURS, GREY, LONGEST_TITLE, as_text, axes, series_of, style_of, with_heading

_MOST_ROWS = 25
# Beside the longest bar, as a share of it.
_ROOM_FOR_NOTES = 0.6


def case_changes(
    result: Evaluation | Comparison,
    metric: str = "nll",
    *,
    order: str = "worst",
    most: int = _MOST_ROWS,
    ax: Any = None,
) -> Any:
    """A metric of each case, before and after or for each method.

    Args:
        order: "worst" starts with the cases whose last value is worst, and "gain" with those that gained least.
    """
    check_choice("order", order, ("worst", "gain"))
    series = series_of(result)
    tables = [one.result.rows("per_case") for one in series]
    if (
        not series
        or f"{metric}_{series[0].stage}" not in tables[0][0]
        or metric not in series[0].result.intervals[series[0].stage]
    ):
        raise ValueError(f"metric must be one such as 'nll', 'brier' or 'ece', but is {metric!r}.")
    described = series[0].result.metric(metric)
    values = np.array(
        [[row[f"{metric}_{one.stage}"] for row in rows] for one, rows in zip(series, tables, strict=True)], float
    )
    badness = described.loss(values[-1]) - (described.loss(values[0]) if order == "gain" else 0)
    shown, lines = np.argsort(-badness, kind="stable")[:most], []
    ax = _rows_axes(ax, [tables[0][index]["case"] for index in shown])
    ax.hlines(range(len(shown)), values[:, shown].min(axis=0), values[:, shown].max(axis=0), color=GREY, linewidth=1)
    for one, own in zip(series, values, strict=True):
        lines += ax.plot(own[shown], range(len(shown)), linestyle="", markersize=4.5, label=one.name, **one.style)
    ax.set_xlabel(as_text(described.title, LONGEST_TITLE))
    which = "Least gain" if order == "gain" else "Lowest" if described.best == "highest" else "Highest"
    return with_heading(ax, _some_of(which, shown, badness, "cases"), lines, [one.name for one in series])


def label_auc(result: Evaluation, *, most: int = _MOST_ROWS, ax: Any = None) -> Any:
    """Each label's AUC with its 95% interval, lowest first."""
    if isinstance(result, Comparison):
        raise ValueError("label_auc draws one method. Pass comparison.evaluations[name].")
    rows = [row for row in result.rows("per_label") if np.isfinite(row["auc"])]
    shown = sorted(rows, key=lambda row: row["auc"])[:most]
    ax = _rows_axes(ax, [row["label"] for row in shown])
    aucs, lows, highs = ([row[key] for row in shown] for key in ("auc", "auc_low", "auc_high"))
    ax.hlines(range(len(shown)), lows, highs, color=GREY, linewidth=1)
    ax.plot(aucs, range(len(shown)), linestyle="", markersize=4.5, **style_of(1))
    ax.set_xlabel("AUC, with its 95% interval")
    return with_heading(ax, _some_of("Lowest", shown, rows, "labels"), (), ())


def method_metric(comparison: Comparison, metric: str = "nll", *, against: str | None = None, ax: Any = None) -> Any:
    """One metric of each method with its 95% interval or, `against` one of them, the joint paired differences."""
    methods, intervals = comparison.methods, comparison.intervals
    check_choice("metric", metric, dict.fromkeys(name for own in intervals.values() for name in own))
    title = as_text(comparison.evaluations[methods[0]].metric(metric).title, LONGEST_TITLE)
    ax = _rows_axes(ax, methods)
    for row, method in enumerate(methods):
        by_metric = intervals[method] if against is None else comparison.difference(method, against, joint=True)
        one = by_metric.get(metric, UNKNOWN)
        ax.hlines(row, one.low, one.high, color=style_of(row)["color"], linewidth=1.5)
        ax.plot(one.estimate, row, linestyle="", markersize=6, **style_of(row))
    if against is not None:
        ax.axvline(0, color=GREY, linestyle="--", linewidth=1)
    ax.locator_params(axis="x", nbins=5)
    ax.set_xlabel(
        f"{title}, with its 95% interval" if against is None else f"{title}: difference to {as_text(against)}"
    )
    return ax


def blend_weights(blend: Any, *, most: int = _MOST_ROWS, ax: Any = None) -> Any:
    """Each model's weight, largest first, with its out-of-fold AUC where that is known."""
    models, verdict = fitted_map(blend).models, blend.verdict_
    weights = np.array(list(verdict.weights.values())) if verdict else fitted_map(blend).weights.mean(axis=0)
    shown = np.argsort(-abs(weights), kind="stable")[:most]
    ax = _rows_axes(ax, [models[index] for index in shown])
    ax.barh(range(len(shown)), weights[shown], color=COLOURS[1], height=0.6)
    for row, index in enumerate(shown):
        note = f"{weights[index]:.3f}" + (f"  (AUC {verdict.aucs[models[index]]:.4f})" if verdict else "")
        ax.annotate(note, (max(weights[index], 0), row), (4, 0), textcoords="offset points", va="center", fontsize=8)
    low, high = min(weights.min(), 0), weights.max()
    ticks = [tick for tick in ax.get_xticks() if low <= tick <= high]
    ax.set(xlabel="Weight", xticks=ticks, xlim=(low, high + _ROOM_FOR_NOTES * (high - low)))
    ax.grid(visible=False)
    return with_heading(ax, _some_of("Largest", shown, weights, "models"), (), ())


def rows_height(count: int) -> float:
    """Inches for a plot with a row for each name."""
    return 1.5 + 0.2 * min(count, _MOST_ROWS)


def _some_of(which: str, shown: Any, every: Any, what: str) -> str | None:
    return f"{which}: {len(shown)} of {len(every):,} {what}" if len(shown) < len(every) else None


def _rows_axes(ax: Any, names: Sequence[str]) -> Any:
    ax = axes(ax, (5.2, rows_height(len(names))))
    ax.set_yticks(range(len(names)), list(map(as_text, names)), fontsize=8)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.grid(axis="y", color="#eeeeee")
    ax.set_axisbelow(True)
    return ax
