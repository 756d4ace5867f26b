"""`evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import calibrant as cb
from calibrant.cli.adjusting import Adjustments
from calibrant.cli.console import in_option_words, remark, result
from calibrant.cli.inputs import InputOptions, read_labelled
from calibrant.cli.options import AsJson, Flag, Memory, RunOptions, background_class, given, names, refuse
from calibrant.core.atomic import replacing
from calibrant.core.limits import DEFAULT_MEMORY
from calibrant.evaluation.comparing.compare import calibrated_name
from calibrant.evaluation.parts import RAW
from calibrant.fitted.estimator import is_blend, is_per_label, tile_map
from calibrant.io.comparing import as_one_model, in_order_of, names_of_paths
from calibrant.io.labelled import Labelled
from calibrant.io.writing.outputs import check_not_labels, check_outputs
from calibrant.io.writing.sheets import sheet_bytes
from calibrant.registry import make_calibrator

_INPUTS, _RUN, _ADJUSTMENTS = InputOptions(), RunOptions(), Adjustments()
_TABLE_FORMATS = (".md", ".tex", ".csv")
Paths = Annotated[list[Path] | None, Parameter(negative=())]


def evaluate(
    predictions: Path,
    labels: Path,
    /,
    *,
    calibrator: Paths = None,
    versus: Paths = None,
    report: Path | None = None,
    table: Path | None = None,
    differences: Path | None = None,
    by: str | None = None,
    cross_fit: Flag = None,
    background: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    bins: int = 15,
    level: float | None = None,
    sensitivity: float | None = None,
    as_json: AsJson = False,
    adjustments: Adjustments = _ADJUSTMENTS,
    inputs: InputOptions = _INPUTS,
    memory: Memory = DEFAULT_MEMORY,
    run: RunOptions = _RUN,
) -> None:
    """Measure probabilities before and after a calibrator, with intervals and a verdict. Or compare several.

    Example: calibrant evaluate test/logits test/labels --calibrator cal.json --report report.html

    Args:
        predictions: A file, or a folder of cases.
        labels: The matching file or folder.
        calibrator: A file from fit. Give it several times to compare calibrators.
        versus: Another model's predictions for the same cases, to compare with. Then give no calibrator, or one for
            each model, in order.
        report: Also write one offline HTML file.
        table: Also write the table of metrics, as .md, .tex or .csv.
        differences: Likewise, in a comparison, the table of paired differences.
        by: Also give the figures of each site or sub-group: a column, a table or a pattern, as for --groups.
        cross_fit: Calibrate each fifth of the data by a fit on the rest, with the calibrator's settings or else auto.
        background: The class that foreground metrics leave out, by number or name, or -1 for none. Unset, 0.
        bins: How many bins the calibration errors use.
        level: For a file from fit --review, the level at which its promises are checked. Unset, 0.9.
        sensitivity: Likewise, that of its masks. Unset, 0.9.
    """
    saved, models, outputs = calibrator or [], [predictions, *(versus or ())], [report, table, differences]
    check_outputs(outputs, [*models, labels, *saved])
    tables = given({"metrics": table, "differences": differences})
    for path in tables.values():
        if path.suffix.lower() not in _TABLE_FORMATS:
            raise ValueError(f"A table's file must end in .md, .tex or .csv, but is {path}.")
    if versus and len(saved) not in (0, len(models)):
        raise ValueError(f"With --versus, give no --calibrator, or one for each of the {len(models)} models.")
    if versus:
        refuse({"member": inputs.arrays.member}, "--versus")
    if not saved or cross_fit:
        refuse(vars(adjustments), "--cross-fit" if cross_fit else "an evaluation without --calibrator")
    fitted = [adjustments.applied_to(_load(path, run.device, outputs)) for path in saved]
    compares, of_reviewer = bool(versus) or len(saved) > 1, {"level": level, "sensitivity": sensitivity}
    if cross_fit or compares:
        refuse(of_reviewer, "--cross-fit" if cross_fit else "a comparison")
    if not compares:
        refuse({"differences": differences}, "an evaluation of one method")
    if not any(isinstance(one, cb.Reviewer) for one in fitted):
        refuse(of_reviewer, "a calibrator that was fitted without --review")

    # One table is read for all calibrators, and so by one that knows the names of its columns.
    named = max(fitted, key=lambda one: tile_map(one).names is not None, default=None)
    likes = fitted if versus and fitted else [named] * len(models)
    read = [
        _read(path, labels, inputs, like, by, fitting=bool(cross_fit)) for path, like in zip(models, likes, strict=True)
    ]
    data = read[0]
    check_outputs(outputs, [path for one in read for path in one.files])
    if data.per_label:
        refuse({"background": background}, "yes/no labels")
    if cross_fit and not fitted:
        fitted = [
            make_calibrator("auto", "auto", per_label=one.per_label, input_type=one.input_type, device=run.device)
            for one in read
        ]
    with run.client() as client:
        options: dict[str, Any] = {
            "ignore_index": data.ignore_index,
            "groups": data.groups,
            "background": _background(background),
            "per_label": data.per_label,
            "by": data.by,
            "n_bins": bins,
            "names": names(inputs.names) if data.targets is None else None,
            "cross_fit": bool(cross_fit),
            "device": run.device,
            "memory": memory,
            "client": client,
        }
        found: Any
        if versus:
            found = _compare_models(read, models, fitted, saved, options | {"input_type": inputs.input_type})
        elif compares:
            found = _compare_calibrators(data, fitted, saved, options)
        else:
            found = _evaluate_one(data, fitted, saved, options | given(of_reviewer))
        data.report_left_out(client)
    found = _with_data_files(found, f"{' and '.join(map(str, models))}, with the labels {labels}")
    _write(found, report, tables)
    result(found, found.to_dict() if as_json else {}, as_json=as_json)


def _evaluate_one(data: Labelled, fitted: list[Any], saved: list[Path], options: dict[str, Any]) -> cb.Evaluation:
    found = cb.evaluate(data.predictions, data.targets, next(iter(fitted), None), data.input_type, **options)
    found = replace(found, promises=found.promises and in_option_words(found.promises))
    return _with_calibrator_file(found, saved[0]) if saved else found


def _compare_calibrators(
    data: Labelled, fitted: list[Any], saved: list[Path], options: dict[str, Any]
) -> cb.Comparison:
    titles, predictions = names_of_paths(saved, taken=[RAW]), as_one_model(data.predictions)
    by_title = dict(zip(titles, fitted, strict=True))
    found = cb.compare(predictions, data.targets, by_title, input_type=data.input_type, **options)
    for title, path in zip(titles, saved, strict=True):
        found.evaluations[title] = _with_calibrator_file(found.evaluations[title], path)
    return found


def _compare_models(
    read: list[Labelled], models: list[Path], fitted: list[Any], saved: list[Path], options: dict[str, Any]
) -> cb.Comparison:
    """`fitted` and `saved` are each empty, or have an entry for each model."""
    titles = names_of_paths(models)
    scores = [in_order_of(read[0], one, path).predictions for one, path in zip(read, models, strict=True)]
    by_model, calibrators = dict(zip(titles, scores, strict=True)), dict(zip(titles, fitted, strict=False))
    found = cb.compare(by_model, read[0].targets, calibrators, **options)
    for title, path in zip(map(calibrated_name, titles), saved, strict=False):
        found.evaluations[title] = _with_calibrator_file(found.evaluations[title], path)
    return found


def _background(option: str | None) -> int | str | None:
    if option is None or option.removeprefix("-").isdecimal():
        return background_class(None if option is None else int(option))
    return option


def _load(path: Path, device: str | None, outputs: list[Path | None]) -> Any:
    fitted = cb.load_calibrator(path, map_location=device)
    if is_blend(fitted):
        raise ValueError(f"{path} is a blend. Apply it, and evaluate the table that it writes.")
    check_not_labels(outputs, fitted)
    return fitted


def _read(
    predictions: Path, labels: Path, inputs: InputOptions, like: Any, by: str | None, *, fitting: bool
) -> Labelled:
    if like is not None and inputs.ignore_index == -100:
        inputs = replace(inputs, ignore_index=like.ignore_index)
    per_label = None if like is None else is_per_label(like)
    return read_labelled(predictions, labels, inputs, per_label, fitting=fitting, like=like, by=by)


def _with_calibrator_file(found: cb.Evaluation, path: Path) -> cb.Evaluation:
    return replace(found, calibrator=f"{path}: {found.calibrator}")


def _with_data_files(found: Any, files: str) -> Any:
    """The report names the files that were typed."""
    if isinstance(found, cb.Evaluation):
        return replace(found, data=f"{files} ({found.data})")
    found.evaluations = {name: _with_data_files(own, files) for name, own in found.evaluations.items()}
    return found


def _write(found: Any, report: Path | None, tables: dict[str, Path]) -> None:
    if report:
        cb.write_report(found, report)
    for table, path in tables.items():
        with replacing(path) as partial:
            if (suffix := path.suffix.lower()) == ".csv":
                partial.write_bytes(sheet_bytes(found.rows(table)))
            else:
                text = found.to_markdown(table) if suffix == ".md" else found.to_latex(table)
                partial.write_text(text, encoding="utf-8")
    for path in filter(None, (report, *tables.values())):
        remark(f"Wrote {path}.")
