"""`fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import calibrant as cb
from calibrant.cli.adjusting import Adjustments
from calibrant.cli.console import in_option_words, remark, result
from calibrant.cli.inputs import InputOptions, read_labelled
from calibrant.cli.options import AsJson, Flag, Memory, Output, RunOptions, refuse, threshold_metric_of
from calibrant.core.limits import DEFAULT_MEMORY
from calibrant.core.saving import Json
from calibrant.core.text import span, text_table
from calibrant.io.labelled import Labelled
from calibrant.io.writing.outputs import check_outputs
from calibrant.labels.reading import label_names
from calibrant.labels.table import default_names
from calibrant.registry import make_calibrator, needs_labels
from calibrant.review.reviewer import promises_of
from calibrant.softmax.estimator import method_of
from calibrant.softmax.neural.network import load_torch

_INPUTS, _RUN, _ADJUSTMENTS = InputOptions(), RunOptions(), Adjustments()
_USUAL_LEVEL = 0.9
_CLASSES_HAVE_NO_THRESHOLDS = (
    "one class of several, which has no thresholds. For a binary model, choose the positive class with --columns NAME. "
    "To take one-hot targets as yes/no labels, pass --per-label"
)


def fit(
    predictions: Path,
    labels: Path,
    /,
    *,
    output: Output,
    method: str = "auto",
    preserve: Literal["auto", "argmax", "order", "decision", "none"] = "auto",
    threshold_metric: Annotated[list[str] | None, Parameter(negative=())] = None,
    review: Flag = None,
    as_json: AsJson = False,
    adjustments: Adjustments = _ADJUSTMENTS,
    inputs: InputOptions = _INPUTS,
    memory: Memory = DEFAULT_MEMORY,
    run: RunOptions = _RUN,
) -> None:
    """Fit a calibrator on predictions that the model was not trained on.

    Example: calibrant fit calibration/logits calibration/labels -o cal.json

    Args:
        predictions: A file, or a folder of cases.
        labels: The matching file or folder.
        output: Where to save the calibrator.
        method: auto, ts, ets, vs, ms, msc, dc, cdc, cmsap, cmsop, spatial or neural; for yes/no labels auto,
            platt, beta or isotonic.
        preserve: Invariant to enforce. With auto, segmentations keep their argmax and sigmoid maps their decision at
            0.5; rows keep their top class unless cross-validation shows a clear and large gain without it.
        threshold_metric: For yes/no labels: f1, another F-score such as f2, youden, two costs such as 1,5, an
            operating point such as sensitivity=0.9, or none. Unset, f1. Repeat it as LABEL:METRIC for single labels.
        review: For segmentations: also learn what the review command needs.
    """
    check_outputs([output], [predictions, labels])
    if review:
        refuse(vars(adjustments), "--review, whose promises hold only for the calibrator as it was fitted")
    if method.lower() not in ("auto", "neural"):
        refuse({"images": inputs.images}, f"--method {method}, which does not read them")
    elif inputs.images or method.lower() == "neural":
        load_torch()
    data = read_labelled(predictions, labels, inputs, needs_labels(method), fitting=True)
    check_outputs([output], data.files)
    settings: dict[str, Any] = {
        "input_type": data.input_type,
        "ignore_index": data.ignore_index,
        "device": run.device,
    }
    if data.per_label:
        refuse({"images": inputs.images}, "yes/no labels")
    if not data.per_label:
        refuse({"threshold_metric": threshold_metric}, _CLASSES_HAVE_NO_THRESHOLDS)
    elif threshold_metric is not None:
        settings["threshold_metric"] = _threshold_metrics(threshold_metric, data)
        keeps_sides = preserve != "none" and (preserve != "auto" or data.has_spatial_axes)
        if keeps_sides and settings["threshold_metric"] is not None:
            refuse({"threshold_metric": threshold_metric}, "maps that keep their side of 0.5. Add --preserve none")
    calibrator = make_calibrator(method, preserve, per_label=data.per_label, **settings)
    fitted: Any = cb.Reviewer(calibrator) if review else calibrator
    with run.client() as client:
        fitted.fit(data.predictions, data.targets, groups=data.groups, memory=memory, client=client)
        data.report_left_out(client)
    fitted = adjustments.applied_to(fitted)
    fitted.save(output)
    calibrator = fitted.calibrator_ if review else fitted
    text, content = _of_labels(calibrator) if data.per_label else _of_classes(calibrator)
    if promises := promises_of(fitted):
        too_few = in_option_words(promises.too_few(_USUAL_LEVEL))
        text += "\n" + (too_few or f"The reviewer rests on {promises.count:,} cases or groups.")
        content["review_cases"] = promises.count
    result(
        text,
        {"calibrator": type(calibrator).__name__, "input_type": data.input_type, "output": str(output), **content},
        as_json=as_json,
    )
    remark(f"Saved {output}.")


def _threshold_metrics(entries: list[str], data: Labelled) -> Any:
    """One metric, or a dict by label if any entry names one."""
    by_label: dict[str, Any] = {}
    for label, _, metric in (entry.rpartition(":") for entry in entries):
        if label in by_label:
            raise ValueError(f"--threshold-metric is given twice for {label or 'all labels'}.")
        by_label[label] = threshold_metric_of(metric)
    if "" not in by_label:
        return by_label
    for_all = by_label.pop("")
    if not by_label:
        return for_all
    names = label_names(data.predictions, data.targets) or data.predictions.class_names
    return dict.fromkeys(names or default_names(data.predictions.layout.classes), for_all) | by_label


def _of_labels(calibrator: cb.PerLabelCalibration) -> tuple[str, Json]:
    methods, thresholds, points = calibrator.label_methods_, calibrator.thresholds_, calibrator.operating_points_
    rows = [{"label": name, "method": methods[name], "threshold": thresholds[name]} for name in methods]
    if points:
        for row, point in zip(rows, map(points.get, methods), strict=True):
            row |= {"reached": point and point.estimate, "95% interval": point and span(point.low, point.high)}
    reached = {name: asdict(point) for name, point in points.items()}
    return text_table(rows, 100), {"label_methods": methods, "thresholds": thresholds, "operating_points": reached}


def _of_classes(calibrator: Any) -> tuple[str, Json]:
    best, outcome = getattr(calibrator, "best_", calibrator), calibrator.result_
    text = (
        f"{type(best).__name__}: NLL on the fitting data went from {outcome.nll_before:.5f} to {outcome.nll_after:.5f}."
    )
    content = {"method": method_of(best).alias, **asdict(outcome)}
    if best is calibrator:
        return f"{best.summary()}\n{text}" if getattr(best, "has_network_", False) else text, content
    return f"{in_option_words(calibrator.summary())}\n{text}", {**content, "scores": calibrator.scores_}
