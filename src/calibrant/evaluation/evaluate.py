"""`evaluate`: what users call."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from calibrant.core.errors import warn
from calibrant.core.limits import DEFAULT_MEMORY
from calibrant.evaluation.measuring import measure
from calibrant.evaluation.opening import Options
from calibrant.evaluation.result import SELF_GRADED, Evaluation
from calibrant.review.checking import check_promises
from calibrant.review.conformal import check_level
from calibrant.review.masks import sensitivity_index
from calibrant.review.reviewer import promises_of
from calibrant.review.table import LabelledTable

_CALIBRATED = "calibrated"


def evaluate(
    predictions: Any,
    targets: Any = None,
    calibrator: Any = None,
    input_type: str | None = None,
    mask: Any = None,
    ignore_index: int = -100,
    groups: Any = None,
    background: int | str | None = 0,
    *,
    images: Any = None,
    by: Any = None,
    n_bins: int = 15,
    names: Iterable[str] | None = None,
    per_label: bool = False,
    cross_fit: bool = False,
    level: float = 0.9,
    sensitivity: float = 0.9,
    device: Any = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Evaluation:
    """Every metric before and after `calibrator`, with intervals and a verdict.

    Targets of the predictions' own shape are independent labels, unless they are one-hot. Others are class indices.

    Args:
        predictions: As for `fit`: arrays, a data frame, a stream, or `read_cases(...)`.
        input_type: Unset, the calibrator's; without one, it is settled from the first values, as for files.
        ignore_index: Left at its default, the calibrator's.
        groups: For each row or case. Intervals then treat whole groups as the independent units.
        background: The class that foreground ECE, mean Dice and volume error leave out, by number or name; or None.
        images: For a calibrator that reads them, unless the cases hold them.
        by: A site or another category for each row or case. Each then gets an evaluation of its own, in `by`.
        names: Of the classes or labels, where neither the input nor the calibrator has any.
        per_label: Take one-hot targets for independent labels too.
        cross_fit: Use only the calibrator's settings, and calibrate each of five folds by a fit on the others.
        level: For a `Reviewer`, the level at which its promises are checked, with masks of this `sensitivity`.
    """
    if isinstance(calibrator, Mapping):
        raise ValueError("evaluate takes one calibrator. For a dict of several, use compare.")
    check_level(level)
    sensitivity_index(sensitivity)
    promises = None if cross_fit else promises_of(calibrator)
    if cross_fit and promises_of(calibrator):
        warn("Cross-fitting scores only the calibrator. To check the reviewer's promises, evaluate on other cases.")
        calibrator = calibrator.calibrator_
    if cross_fit and calibrator is None:
        raise ValueError("Cross-fitting needs a calibrator, whose settings it uses, but got None.")
    options = Options(
        input_type=input_type,
        mask=mask,
        ignore_index=ignore_index,
        groups=groups,
        background=background,
        per_label=per_label,
        images=images,
        by=by,
        n_bins=n_bins,
        names=names,
        cross_fit=cross_fit,
        device=device,
        memory=memory,
        client=client,
    )
    calibrators = {} if calibrator is None else {_CALIBRATED: calibrator}
    measured = measure(predictions, targets, calibrators, options, reviews=promises is not None)
    if measured.self_graded:
        warn(SELF_GRADED)
    result = measured.evaluation(next(iter(calibrators), None))
    if promises and measured.totals.of_reviewer:
        table = LabelledTable.of(measured.totals.of_reviewer)
        left_out = None if measured.per_label else measured.settings.background
        rows, text = check_promises(promises, table, measured.settings.names, left_out, level, sensitivity)
        result = replace(result, tables=result.tables | {"promises": rows}, promises=text)
    return result
