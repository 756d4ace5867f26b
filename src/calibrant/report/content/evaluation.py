"""The page of an `Evaluation`, and that of a `Comparison`."""

from functools import partial

import numpy as np

from calibrant import plots
from calibrant.core.saving import Json
from calibrant.evaluation.comparing.comparison import Comparison
from calibrant.evaluation.result import Evaluation
from calibrant.plots.style import series_of
from calibrant.report.content.tables import cards, tables_of
from calibrant.report.pictures import TITLE_HEIGHT, Picture, picture, picture_of_rows

_MOST_CLASSES, _MOST_LABELS = 3, 5
_FEW_POSITIVES = 20
_KINDS = {"multilabel": "Multi-label", "segmentation": "Segmentation", "classification": "Classifier"}
_OF_TOP_CLASS = (
    "On the dashed line, confidence matches accuracy. Below it, the model is over-confident. Bars are 95% intervals."
)
_OF_BOUNDARY = (
    "Errors gather at boundaries, which a pooled ECE hides. "
    "The true labels decide the bands, so even perfect probabilities score above zero here. Compare within a band."
)
_OF_SLICE = "The slice with the most errors. Good confidence is low (dark) where the errors are, and high elsewhere."
# In inches.
_SLICE_WIDTH, _SLICE_HEIGHTS = 9.0, (1.0, 3.0)
_SLICE_LEFT, _ROOM_FOR_KEY, _ROOM_FOR_SCALE = 0.1, 1.1, 1.0


def evaluation_page(result: Evaluation) -> Json:
    pictures = _calibration_pictures(result, result)
    if result.kind == "multilabel" and len(result.names) > 1:
        caption = "How well each label is ranked. Calibration cannot change this."
        pictures.append(picture_of_rows(caption, partial(plots.label_auc, result), result.names))
    if "per_case" in result.tables and result.bins:
        pictures += _case_pictures(result)
    if result.snapshot:
        pictures.append(_slice_picture(result))
    return {
        "title": f"{_kind(result)} calibration",
        "facts": {"Data": result.data, "Calibrator": result.calibrator or "none"},
        "sentence": result.sentence,
        "tone": "caveat" if _has_caveat(result) and result.verdict != "worse" else result.verdict,
        "remarks": result.remarks,
        "pictures": pictures,
        "tables": tables_of(result),
    }


def comparison_page(comparison: Comparison) -> Json:
    evaluations, best, metric = comparison.evaluations, comparison.best, comparison.main_metric
    first, methods = next(iter(evaluations.values())), comparison.methods
    caption = f"Paired, joint 95% intervals. One that crosses the dashed line is within noise of {best}."
    pictures = [picture_of_rows(caption, partial(plots.method_metric, comparison, metric, against=best), methods)]
    tables = [
        cards("Metrics", "Brackets hold 95% intervals.", comparison.shown_rows()),
        cards("Differences", "Brackets hold paired, joint 95% intervals.", comparison.shown_rows("differences")),
    ]
    if comparison.by:
        tables.append(cards("Each sub-group", "Brackets hold 95% intervals.", comparison.subgroup_rows()))
    facts = {"Data": "; ".join(dict.fromkeys(own.data for own in evaluations.values()))}
    facts |= {f"Calibrator “{name}”": own.calibrator for name, own in evaluations.items() if own.calibrator}
    return {
        "title": f"{_kind(first)} calibration: {len(methods)} methods",
        "facts": facts,
        "sentence": comparison.sentence,
        "tone": "caveat" if _has_caveat(evaluations[best]) else None,
        "remarks": comparison.remarks,
        "pictures": pictures + _calibration_pictures(comparison, evaluations[best]),
        "tables": tables,
    }


@np.errstate(all="ignore")
def least_calibrated(result: Evaluation) -> list[int]:
    """Those that the verdict names, and then by the gaps that noise does not explain, for each positive.

    A plain ECE would only find the commonest.
    """
    bins = result.bins[result.last_stage]
    distances = np.maximum(bins.low - bins.predicted, bins.predicted - bins.high)
    excess = np.nansum(bins.counts * np.maximum(distances, 0), axis=1)
    sizes = np.nansum(bins.counts * (bins.predicted + bins.observed), axis=1)
    found = [result.names.index(finding.name) for finding in result.miscalibration if finding.name is not None]
    return list(dict.fromkeys(found + np.argsort(-excess / (sizes + _FEW_POSITIVES), kind="stable").tolist()))


def _has_caveat(result: Evaluation) -> bool:
    is_off = any(own.miscalibration for own in (result, *result.by.values()))
    return result.self_graded or bool(result.after and (is_off or result.worse))


def _kind(result: Evaluation) -> str:
    return _KINDS["classification" if len(result.names) == 1 else result.kind]


def _calibration_pictures(shown: Evaluation | Comparison, result: Evaluation) -> list[Picture]:
    """`result` decides which classes or labels get a picture."""
    if not result.bins:
        return []
    pictures, legend, count = [], [one.name for one in series_of(shown)], len(result.names)
    if result.top_bins:
        pictures.append(picture(_OF_TOP_CLASS, partial(plots.reliability_diagram, shown), legend))
    if "by_distance" in result.tables:
        pictures.append(picture(_OF_BOUNDARY, partial(plots.boundary_ece, shown), legend))
    chosen = least_calibrated(result)[: _MOST_LABELS if result.kind == "multilabel" else _MOST_CLASSES]
    which = (
        f"One of the {len(chosen)} least calibrated of {count:,}, relative to how common it is. "
        if count > len(chosen)
        else ""
    )
    draw = plots.calibration_curve if result.cells else plots.reliability_diagram
    for label in [1] if count == 2 and result.kind != "multilabel" else chosen:
        caption = f"{which}Its own probability against how often it is true. The dashed line is ideal."
        pictures.append(picture(caption, partial(draw, shown, label=label), legend))
    return pictures


def _case_pictures(result: Evaluation) -> list[Picture]:
    overlap = "dice" if result.kind == "segmentation" else "f1"
    captions = {
        (overlap, "worst"): "The cases whose segmentation is worst.",
        ("nll", "worst"): "The cases whose probabilities are worst.",
    }
    if len(result.bins) > 1:
        captions["nll", "gain"] = "The cases that gained least from calibration, or lost most."
    names = [row["case"] for row in result.tables["per_case"]]
    return [
        picture_of_rows(caption, partial(plots.case_changes, result, metric, order=order), names, list(result.bins))
        for (metric, order), caption in captions.items()
    ]


def _slice_picture(result: Evaluation) -> Picture:
    assert result.snapshot
    (height, width), panels = result.snapshot.labels.shape, 2 + len(result.bins)
    margins = (_SLICE_LEFT, _ROOM_FOR_KEY, _ROOM_FOR_SCALE)
    panel_width = (_SLICE_WIDTH - _SLICE_LEFT - _ROOM_FOR_SCALE) / panels
    panel_height = np.clip(panel_width * height / width, *_SLICE_HEIGHTS)
    hint = " To see the scan under it, give evaluate the images." if result.snapshot.image is None else ""
    size = (_SLICE_WIDTH, panel_height + _ROOM_FOR_KEY + TITLE_HEIGHT)
    return picture(_OF_SLICE + hint, partial(plots.confidence_slice, result), size=size, margins=margins)
