"""Observed frequency against predicted probability, in bins or as a smooth curve, and ECE by distance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, to_numpy
from calibrant.backend.tails import logit
from calibrant.evaluation.comparing.comparison import Comparison
from calibrant.evaluation.evaluate import evaluate
from calibrant.evaluation.result import Bins, Evaluation
from calibrant.labels.table import default_names
from calibrant.metrics.calibration import SMALLEST_PROBABILITY, ReliabilityCurve
from calibrant.metrics.intervals import quantile_for, wilson
from calibrant.plots.style import GREY, Series, as_text, axes, series_of, style_of, with_heading

_SIZE = (4.4, 4.8)
_ROOT_TICKS = (0.01, 0.1, 0.3, 0.6, 1)
_RAREST = 1e-4
# In logits.
_SHORT_AXIS, _AXIS_MARGIN = 8, 0.3
_FINE_TICKS = (0.0001, 0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999)
_COARSE_TICKS = (0.0001, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)
# As shares of the height of the axes that are given.
_STRIP, _GAP = 0.16, 0.05


def reliability_diagram(
    data: Any, targets: Any = None, *, label: str | int | None = None, ax: Any = None, **options: Any
) -> Any:
    """Observed frequency against predicted probability, with 95% intervals and, below, the count in each bin.

    Args:
        data: An `Evaluation`, a `Comparison`, a `ReliabilityCurve`, or predictions, which `evaluate` gets.
        label: A class or label, by name or position. Unset, the top class's confidence, or the only label.
    """
    if isinstance(data, ReliabilityCurve):
        counts, predicted, observed = map(to_numpy, (data.bin_counts, data.bin_confidence, data.bin_accuracy))
        low, high = wilson(observed, np.maximum(counts, 1), quantile_for())
        ax = axes(ax, _SIZE)
        lines = _of_top_class(ax, [Bins(counts, predicted, observed, low, high).filled()], [style_of(0)])
        return with_heading(ax, "Top class", lines, [""])
    series, ax = _series(data, targets, options), axes(ax, _SIZE)
    first, styles = series[0].result, [one.style for one in series]
    if label is None and first.top_bins:
        title: str | None = "Top class"
        lines = _of_top_class(ax, [one.result.top_bins[one.stage].filled(0) for one in series], styles)
    else:
        index = first.position(label)
        bins = [one.result.bins[one.stage].filled(index) for one in series]
        title, lines = _title(first, index), _of_one_class(ax, bins, styles, spreads_zero=first.kind == "multilabel")
    return with_heading(ax, title, lines, [one.name for one in series])


def calibration_curve(
    data: Any, targets: Any = None, *, label: str | int | None = None, ax: Any = None, **options: Any
) -> Any:
    """A smooth curve of observed against predicted, with its 95% band. The axes are logits, so rare labels show.

    Args:
        data: An `Evaluation` or a `Comparison` of yes/no labels or of two classes, or predictions for `evaluate`.
        label: By name or position. Unset, the only label, or the second of two classes.
    """
    series = _series(data, targets, options)
    curves, ax, lines = [one.result.curves(label)[one.stage] for one in series], axes(ax, _SIZE), []
    shown = np.concat([values for curve in curves for values in (curve.predicted, curve.observed)])
    ends = np.clip([shown.min(initial=0.4), shown.max(initial=0.6)], _RAREST, 1 - _RAREST)
    low, high = logit(ends) + np.array([-_AXIS_MARGIN, _AXIS_MARGIN])
    ax.plot([low, high], [low, high], color=GREY, linestyle="--", linewidth=1)
    for one, curve in zip(series, curves, strict=True):
        limits = SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY
        x, y, bottom, top = (logit(values.clip(*limits)) for values in vars(curve).values())
        ax.fill_between(x, bottom, top, color=one.style["color"], alpha=0.18, linewidth=0)
        lines += ax.plot(x, y, label=one.name, markevery=12, markersize=4, **one.style)
    ticks = np.array(_FINE_TICKS if high - low < _SHORT_AXIS else _COARSE_TICKS)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(logit(ticks), [f"{tick:g}" for tick in ticks], fontsize="small")
    ax.tick_params(axis="x", labelrotation=45)
    ax.set(
        xlim=(low, high), ylim=(low, high), xlabel="Predicted probability (logit scale)", ylabel="Observed frequency"
    )
    first = series[0].result
    return with_heading(ax, _title(first, first.position(label)), lines, [one.name for one in series])


def boundary_ece(result: Evaluation | Comparison, *, ax: Any = None) -> Any:
    """ECE against the distance to the true boundary."""
    series, ax, lines = series_of(result), axes(ax, (4.6, 3.8)), []
    for one in series:
        rows = one.result.rows("by_distance")
        lines += ax.plot([row[f"ece_{one.stage}"] for row in rows], label=one.name, **one.style)
    ax.set_xticks(range(len(rows)), [row["distance"] for row in rows])
    ax.set(xlabel="Distance to the true boundary (voxels)", ylabel="ECE", ylim=(0, None))
    return with_heading(ax, None, lines, [one.name for one in series])


def _series(data: Any, targets: Any, options: dict[str, Any]) -> list[Series]:
    if not (
        series := series_of(data if isinstance(data, Evaluation | Comparison) else evaluate(data, targets, **options))
    ):
        raise ValueError("These are raw scores, so they have no calibration to draw. Pass a calibrator.")
    return series


def _title(result: Evaluation, index: int) -> str | None:
    return None if result.names == default_names(1) else as_text(result.called(result.names[index]))


def _of_top_class(ax: Any, curves: Sequence[Bins], styles: Sequence[dict[str, str]]) -> list[Any]:
    lowest = min(values.min(initial=0.9) for bins in curves for values in (bins.predicted, bins.observed))
    lines, strip = _draw_bins(ax, curves, styles, np.floor(10 * lowest) / 10)
    ax.set_ylabel("Accuracy")
    strip.set_xlabel("Confidence")
    return lines


def _of_one_class(
    ax: Any, curves: Sequence[Bins], styles: Sequence[dict[str, str]], *, spreads_zero: bool
) -> list[Any]:
    lines, strip = _draw_bins(ax, curves, styles, 0)
    ax.set_ylabel("Observed frequency")
    strip.set_xlabel(f"Predicted probability{' (square-root scale)' if spreads_zero else ''}")
    # Most bins of a rare label lie near zero.
    if spreads_zero:
        for set_scale, axis in ((ax.set_xscale, ax.xaxis), (ax.set_yscale, ax.yaxis)):
            set_scale("function", functions=(_signed_root, lambda values: np.sign(values) * values**2))
            axis.set_ticks(_ROOT_TICKS, [f"{tick:g}" for tick in _ROOT_TICKS])
    return lines


def _signed_root(values: Array) -> Array:
    return np.sign(values) * np.sqrt(abs(values))


def _draw_bins(ax: Any, curves: Sequence[Bins], styles: Sequence[dict[str, str]], low: float) -> tuple[list[Any], Any]:
    """The lines, and the strip of counts."""
    strip, lines = _strip_within(ax), []
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    for bins, style in zip(curves, styles, strict=True):
        ax.vlines(bins.predicted, bins.low, bins.high, color=style["color"], linewidth=1, alpha=0.55)
        lines += ax.plot(bins.predicted, bins.observed, markersize=4, linewidth=1.3, clip_on=False, **style)
        strip.plot(
            bins.predicted, np.log10(np.maximum(bins.counts, 1)), markersize=3, linewidth=1, clip_on=False, **style
        )
    ax.set(xlim=(low, 1), ylim=(low, 1))
    ax.tick_params(labelbottom=False)
    # A real log axis takes longer to lay out than all the rest.
    most = int(np.ceil(max(strip.get_ylim()[1], 1)))
    powers = range(0, most + 1, -(-most // 2))
    strip.set_yticks(powers, [f"{10 ** (power % 3)}{['', 'k', 'M', 'G', 'T'][power // 3]}" for power in powers])
    strip.set(ylabel="Count", ylim=(0, most))
    strip.spines[["top", "right"]].set_visible(False)
    return lines, strip


def _strip_within(ax: Any) -> Any:
    """New axes in the lowest part of the room that `ax` had, so that they stay clear of a panel below."""
    if (place := ax.get_subplotspec()) is not None:
        upper, lower = place.subgridspec(2, 1, height_ratios=(1 - _STRIP - _GAP, _STRIP), hspace=2 * _GAP)
        ax.set_subplotspec(upper)
        return ax.figure.add_subplot(lower, sharex=ax)
    left, bottom, width, height = ax.get_position().bounds
    ax.set_position((left, bottom + height * (_STRIP + _GAP), width, height * (1 - _STRIP - _GAP)))
    return ax.figure.add_axes((left, bottom, width, height * _STRIP), sharex=ax)
