"""`compare`: what users call."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from calibrant.core.errors import about, listing, warn
from calibrant.core.limits import DEFAULT_MEMORY
from calibrant.evaluation.comparing.comparison import Comparison, Entry
from calibrant.evaluation.measuring import measure
from calibrant.evaluation.opening import Options
from calibrant.evaluation.parts import RAW
from calibrant.evaluation.result import SELF_GRADED
from calibrant.inputs import frames
from calibrant.review.reviewer import without_reviewer


def compare(
    predictions: Any,
    targets: Any = None,
    calibrators: Mapping[str, Any] | None = None,
    *,
    input_type: str | None = None,
    mask: Any = None,
    ignore_index: int = -100,
    groups: Any = None,
    background: int | str | None = 0,
    images: Any = None,
    by: Any = None,
    n_bins: int = 15,
    names: Iterable[str] | None = None,
    per_label: bool = False,
    cross_fit: bool = False,
    device: Any = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Comparison:
    """Score several calibrators in one pass, or several models on the same cases, with paired intervals.

    Args:
        predictions: One model's, as for `evaluate`. Or a dict from each model's name to its predictions.
        calibrators: By name. For one model, each is compared with the others and with "raw". For several models, it is
            optional, and has each model's own calibrator under that model's name.
        The other arguments are those of `evaluate`.
    """
    if not (calibrators is None or isinstance(calibrators, Mapping)):
        raise ValueError('calibrators must be a dict that names each one, such as {"temperature": cal}.')
    calibrators = {str(name): without_reviewer(one) for name, one in (calibrators or {}).items()}
    if cross_fit and not calibrators:
        raise ValueError("Cross-fitting needs calibrators, whose settings it uses, but got none.")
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
        names=None if names is None else tuple(names),
        cross_fit=cross_fit,
        device=device,
        memory=memory,
        client=client,
    )
    if isinstance(predictions, Mapping):
        entries = _of_models({str(name): own for name, own in predictions.items()}, targets, calibrators, options)
    else:
        if not calibrators:
            raise ValueError("There is nothing to compare. Pass calibrators, or a dict of several models' predictions.")
        if RAW in calibrators:
            raise ValueError(f"The name {RAW!r} is that of the uncalibrated predictions. Give the calibrator another.")
        measured = measure(predictions, targets, calibrators, options)
        entries = {name: Entry(measured, name) for name in (RAW, *calibrators)}
    if flattered := [name for name, entry in entries.items() if entry.stage in entry.measured.self_graded]:
        warn(f"{listing(flattered)}: {SELF_GRADED}")
    return Comparison(entries, {name: entry.evaluation() for name, entry in entries.items()})


def calibrated_name(model: str) -> str:
    return f"{model} (calibrated)"


def _of_models(
    models: dict[str, Any], targets: Any, calibrators: Mapping[str, Any], options: Options
) -> dict[str, Entry]:
    if len(models) + len(calibrators) < 2:
        raise ValueError("There is nothing to compare: predictions has fewer than two models.")
    if unknown := [name for name in calibrators if name not in models]:
        raise ValueError(
            f"A dict of predictions has several models, and each calibrator needs the name of one of them: "
            f"{listing(models)}. But there is {listing(unknown)}. For one model's columns, pass a data frame."
        )
    first = next(iter(models.values()))
    entries: dict[str, Entry] = {}
    for name, predictions in models.items():
        stage = calibrated_name(name)
        own = {stage: calibrators[name]} if name in calibrators else {}
        if stage in models:
            raise ValueError(f"The name {stage!r} is that of {name!r} with its calibrator. Give the model another.")
        with about(f"model {name!r}"):
            frames.check_same_rows(first, predictions)
            measured = measure(_in_order_of(first, predictions), targets, own, options)
            if entries:
                _check_same_data(next(iter(entries.values())), Entry(measured, RAW))
        entries |= {name: Entry(measured, RAW)} | {one: Entry(measured, one) for one in own}
    return entries


def _in_order_of(first: Any, predictions: Any) -> Any:
    """A data frame gets the columns of the first model's."""
    if not (frames.is_frame(first) and frames.is_frame(predictions)):
        return predictions
    names = frames.column_names(first)
    if frames.column_names(predictions) == names or not frames.has_columns(predictions, names):
        return predictions
    return frames.renamed(predictions, frames.score_columns(predictions, names), names)


def _check_same_data(first: Entry, other: Entry) -> None:
    """Paired intervals need the same units with the same labels, in the same order."""
    if first.measured.per_label != other.measured.per_label:
        raise ValueError("one model has a column for each class, and another has yes/no scores. Give all in one form.")
    cases, other_cases = ([key.name for key in entry.results.keys] for entry in (first, other))
    if odd := sorted(set(cases) ^ set(other_cases)):
        raise ValueError(f"it has other cases than the first model: {listing(odd, 5)}.")
    counts, other_counts = first.results.label_counts, other.results.label_counts
    if cases != other_cases or counts.shape != other_counts.shape or not np.allclose(counts, other_counts):
        raise ValueError(
            "its labels differ from the first model's. All models need the same rows or cases in the same order, "
            "with the same classes and the same voxels left out."
        )
