"""From a table of out-of-fold scores to each label's map and threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves, Knots
from calibrant.backend.tails import LOG_ZERO, logit
from calibrant.core.errors import CalibrationWarning, RareLabelWarning, listing, suppress_warnings, warn
from calibrant.engine.folds import FOLDS, is_held_out
from calibrant.labels.histograms import Ranges, condensed
from calibrant.labels.table import MISSING, LabelTable, default_names
from calibrant.metrics.rules import Rule
from calibrant.metrics.runs import sorted_runs
from calibrant.multilabel.bounds import LabelBounds
from calibrant.multilabel.choice import choose_methods, fold_losses
from calibrant.multilabel.direction import check_direction
from calibrant.multilabel.isotonic import isotonic_knots, limit_confidence
from calibrant.multilabel.logistic import Logistic
from calibrant.multilabel.maps import PerLabelMap
from calibrant.multilabel.outliers import exclude_cells, fit_cell_filter
from calibrant.multilabel.scale import Scale
from calibrant.multilabel.shrinkage import count_inseparable_cells, shrink_parameters
from calibrant.multilabel.thresholds.choosing import Cut, cut_of, with_tuned_thresholds

# Smooth maps are fitted on bins' means, which moves their coefficients by about 1e-5.
FIT_BINS = 1024
CHOICE_BINS = 192
_SMOOTH_METHODS = ("platt", "beta")
_IDENTITY = (1.0, 1.0, 0.0)
_MAX_FILTERED_CELLS = 3 * FIT_BINS
# With fewer overlapping cells, cross-validation rewards any model that raises the confidence.
_MIN_FLEXIBLE_OVERLAP = 10


@dataclass(frozen=True)
class LabelSettings:
    method: str
    input_type: str
    rules: Sequence[Rule | None]  # what each label's threshold is tuned for
    max_iter: int
    keeps_decision: bool
    case_count: int = 0  # 0 for rows


@dataclass(frozen=True, eq=False)
class _FitCells:
    table: LabelTable
    histogram: LabelTable  # `table` itself if that is small, or if no step needs a histogram
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class _Selection:
    methods: Array
    coefficients: Array  # (L, 3)
    has_failed: Array  # whether the smooth fit did not converge
    reference_lines: Array | None  # (L, 2): the Platt slope and intercept that limit an isotonic curve's confidence


def fit_labels(
    table: LabelTable, ranges: Ranges, settings: LabelSettings, names: tuple[str, ...] | None
) -> PerLabelMap:
    if table.weight is not None and (mean := float(table.weight[table.weight > 0].mean())) < 1:
        # Weights that sum to 1 must not leave the priors with the last word.
        table = replace(table, weight=table.weight / mean)
    count = len(table)
    tunes_thresholds = any(settings.rules)
    needs_histogram = settings.method != "isotonic" or tunes_thresholds or (ranges.low < LOG_ZERO).any()
    histogram = condensed(table, ranges, FIT_BINS) if needs_histogram else table
    # A histogram has no groups.
    check_direction(histogram if table.units is None else table, names)
    inliers = _select_inliers(_FitCells(table, histogram, ranges), settings)
    scale = Scale.fit(settings.input_type, inliers.ranges)
    targets = inliers.histogram.targets
    usable = (targets == 0).any(axis=1) & (targets == 1).any(axis=1) & (inliers.ranges.high > inliers.ranges.low)
    selection = _select_methods(inliers, scale, usable, settings)
    methods = selection.methods
    _warn_of(np.array(names or default_names(count)), ~usable, selection.has_failed)

    curves, cuts = _from_order(table, inliers, selection, scale, settings)
    # A curve is flat beyond its knots, so it needs bounds only to recognize masked logits.
    is_bounded = np.isin(methods, _SMOOTH_METHODS) | ((methods == "isotonic") & (settings.input_type == "logits"))
    fitted = PerLabelMap(
        classes=count,
        names=names,
        keeps="decision" if settings.keeps_decision else None,
        methods=tuple(methods),
        scale=scale,
        coefficients=selection.coefficients,
        curves=curves,
        input_bounds=LabelBounds.from_ranges(inliers.ranges, scale, is_bounded) if is_bounded.any() else None,
        thresholds=np.full(count, 0.5),
        prevalence=np.nan_to_num(histogram.prevalence()),
    )
    return with_tuned_thresholds(fitted, settings.rules, cuts, histogram) if tunes_thresholds else fitted


def fold_maps(table: LabelTable, ranges: Ranges, settings: LabelSettings) -> list[PerLabelMap]:
    """For each fold, the maps that the cells of the others give, if they have any."""
    small, maps = condensed(table, ranges, FIT_BINS, FOLDS), []
    for fold in range(FOLDS):
        rest = replace(small, targets=np.where(is_held_out(small.folds(), fold), np.int8(MISSING), small.targets))
        # The whole fit has said all that deserves a look.
        with suppress_warnings(CalibrationWarning):
            maps.append(fit_labels(rest, ranges, settings, None))
    return maps


def _select_inliers(cells: _FitCells, settings: LabelSettings) -> _FitCells:
    """Return the cells that the models are fitted on. Thresholds and prevalences use all cells."""
    # Isotonic regression uses only ranks, so one cell's influence on a large table is negligible.
    if settings.method == "unchanged" or cells.histogram.size > _MAX_FILTERED_CELLS:
        return cells
    cell_filter = fit_cell_filter(cells.histogram, cells.ranges, settings.input_type)
    if cell_filter is None:
        return cells
    table, ranges = exclude_cells(cells.table, cells.ranges, cell_filter.find_excluded(cells.table))
    return _FitCells(table, condensed(table, ranges, FIT_BINS), ranges)


def _select_methods(cells: _FitCells, scale: Scale, usable: Array, settings: LabelSettings) -> _Selection:
    """Fit the smooth models that `settings.method` needs, and select each label's method."""
    has_identity = settings.input_type != "scores"
    # For segmentations, "auto" limits the confidence of the flexible model, which only a curve can represent.
    limits_confidence = settings.method == "auto" and settings.case_count > 0
    fits = {}
    fitted_coefficients = {}
    for name in _SMOOTH_METHODS if has_identity and not limits_confidence else ("platt",):
        if settings.method not in (name, "auto"):
            continue
        spread = scale.compute_spread(cells.ranges)
        family = Logistic(name == "beta", settings.keeps_decision, scale, spread, settings.max_iter)
        fit = family.fit(cells.histogram, usable)
        fits[name] = (family, fit)
        theta = shrink_parameters(family, fit, cells.histogram, usable) if has_identity else fit.theta
        fitted_coefficients[name] = family.coefficients(theta)

    methods = np.full(len(usable), settings.method, object)
    if settings.method == "auto":
        is_identity = (
            has_identity & (fitted_coefficients["platt"] == _IDENTITY).all(axis=1) & fits["platt"][1].converged
        )
        coarse = condensed(cells.table, cells.ranges, CHOICE_BINS, FOLDS)
        losses = fold_losses(coarse, scale, fits, usable, keeps_decision=settings.keeps_decision)
        methods = choose_methods(losses, is_identity, count_inseparable_cells(cells.histogram) >= _MIN_FLEXIBLE_OVERLAP)
        if settings.input_type == "probs":
            # Folds score a floored 0 or 1. Passed through as it is, it would be a certainty that one new row can ruin.
            methods[(methods == "unchanged") & ((cells.ranges.low <= 0) | (cells.ranges.high >= 1))] = "platt"
    methods[~usable] = "skipped"
    coefficients = np.tile(_IDENTITY, (len(usable), 1))
    has_failed = np.zeros(len(usable), bool)
    for name, (_, fit) in fits.items():
        has_failed |= (methods == name) & ~fit.converged
        is_selected = (methods == name) & fit.converged
        coefficients[is_selected] = fitted_coefficients[name][is_selected]
    methods[has_failed] = "isotonic"
    if not has_identity and not usable.all():
        coefficients[~usable] = _base_rates(cells.histogram.part(~usable))
    reference_lines = fitted_coefficients["platt"][:, 1:] if limits_confidence else None
    return _Selection(methods, coefficients, has_failed, reference_lines)


def _base_rates(table: LabelTable) -> Array:
    """Coefficients that give each label its smoothed share of positives."""
    weight = table.weights()
    rate = (np.vecdot(weight, table.targets == 1) + 1.0) / (weight.sum(axis=1) + 2.0)
    return np.outer(logit(rate.astype(np.float64)), [0, 0, 1])


def _warn_of(names: Array, is_skipped: Array, has_failed: Array) -> None:
    if is_skipped.any():
        skipped = listing(names[is_skipped], 50)
        warn(f"These labels have one class or constant scores, and are not calibrated: {skipped}.", RareLabelWarning)
    if has_failed.any():
        warn(f"The fit did not converge, so isotonic took over, for {listing(names[has_failed], 50)}.")


def _from_order(
    table: LabelTable, inliers: _FitCells, selection: _Selection, scale: Scale, settings: LabelSettings
) -> tuple[Curves | None, dict[int, Cut]]:
    """What takes a sort: the isotonic curves, and the best cut of each label that has a rule and both classes."""
    methods = selection.methods
    cuts = {}

    def of_label(label: int) -> Knots | None:
        cells, rule = table.cells(label), settings.rules[label]
        runs = sorted_runs(*cells)
        if rule and 0 < np.count_nonzero(cells[1]) < len(cells[1]):
            needs_units = rule.is_operating_point or table.units is not None
            cuts[label] = cut_of(runs, rule, cells, table.units_of(label) if needs_units else None)
        if methods[label] != "isotonic":
            return None
        if inliers.table is not table:
            runs = sorted_runs(*inliers.table.cells(label))
        to_x = scale.of_label(label)
        knots = isotonic_knots(runs, to_x, keeps_decision=settings.keeps_decision)
        if selection.reference_lines is None or selection.has_failed[label]:
            return knots
        scores, is_positive, weight = inliers.histogram.cells(label)
        x = to_x(scores.astype(np.float64))
        return limit_confidence(knots, selection.reference_lines[label], x, is_positive, weight, settings.case_count)

    needs_sort = [label for label, rule in enumerate(settings.rules) if rule or methods[label] == "isotonic"]
    knots = [one for one in table.for_each_label(of_label, needs_sort) if one is not None]
    return Curves(knots) if knots else None, dict(sorted(cuts.items()))
