"""`blend`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import calibrant as cb
from calibrant.cli.console import remark, result
from calibrant.cli.options import (
    AsJson,
    Flag,
    Groups,
    IgnoreIndex,
    TableOptions,
    TargetOptions,
    given,
    numbers,
    refuse,
    threshold_metric_of,
)
from calibrant.core.text import text_table
from calibrant.io.formats.suffixes import NUMPY, check_table_output, split_name
from calibrant.io.groups import group_table
from calibrant.io.writing.outputs import check_outputs

_TABLES, _TARGETS = TableOptions(), TargetOptions()


def blend(
    *files: Path,
    labels: Path | None = None,
    test: Annotated[list[Path] | None, Parameter(consume_multiple=True, negative=())] = None,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
    save: Path | None = None,
    report: Path | None = None,
    method: Literal["auto", "rank", "mean", "stack"] | None = None,
    metric: Literal["auc", "nll", "brier", "f1"] | None = None,
    decisions: Flag = None,
    threshold_metric: str | None = None,
    weights: str | None = None,
    reference: str | None = None,
    bins: int | None = None,
    calibrate: Literal["labels", "reference"] | None = None,
    per_label_weights: Flag = None,
    groups: Groups = None,
    ignore_index: IgnoreIndex = -100,
    as_json: AsJson = False,
    tables: TableOptions = _TABLES,
    targets: TargetOptions = _TARGETS,
) -> None:
    """Blend models into one calibrated probability, by whatever does best on held-out folds.

    Example: calibrant blend oof_a.csv oof_b.csv --labels train.csv --test test_a.csv test_b.csv -o submission.csv

    Without labels: calibrant blend test_a.csv test_b.csv --weights 0.99,0.01 --reference a -o submission.csv

    Args:
        files: A table for each model, or one with a column for each. Out of fold, unless there are no labels.
        labels: A table with the targets, which may be one of the files.
        test: A table for each model, paired with the files by the model's name.
        output: Where to write the blend of the test tables or, without any, of the files.
        save: Where to save the blend, for apply.
        report: Also write one offline HTML file.
        method: Unset, auto, which mixes the other three. The last five options here imply rank.
        metric: What the blend is chosen and judged by. Unset, auc.
        decisions: Write 0 and 1 by the blend's thresholds or, for classes, the top one.
        threshold_metric: What the thresholds are tuned for, as in fit. Unset, f1.
        weights: Of the ranks, in the order of the files, with commas between them.
        reference: The model whose probabilities set the scale. Unset, the best.
        bins: For the reference's curve.
        calibrate: Unset, to the labels if there are any.
        per_label_weights: Tune weights for each label.
    """
    from calibrant.io.blends import check_same_models, model_names, read_for

    if not files:
        raise ValueError("Name a table of scores for each model.")
    if any(path.is_dir() or split_name(path)[1] not in ("", *NUMPY) for path in files):
        raise ValueError(
            "blend is for tables. For segmentations, give fit the first model's predictions, and each further "
            "model's with --member."
        )
    of_ranks = {
        "weights": weights,
        "reference": reference,
        "bins": bins,
        "calibrate": calibrate,
        "per_label_weights": per_label_weights,
    }
    of_mixed: dict[str, Any] = {"metric": metric, "threshold_metric": threshold_metric}
    if method not in (None, "rank"):
        refuse(of_ranks, f"--method {method}")
    if given(of_ranks):
        refuse(
            of_mixed | {"decisions": decisions}, f"a rank blend with --{next(iter(given(of_ranks))).replace('_', '-')}"
        )
    if output is None:
        refuse({"decisions": decisions}, "a run without -o")
    has_labels = labels is not None or targets.target is not None
    if not has_labels and (weights is None or reference is None):
        raise ValueError(
            "Give --labels, or else both --weights and --reference. "
            "With --target, the labels may be in one of the files."
        )
    if output is None and (test or (not has_labels and save is None)):
        raise ValueError("Say where to write the blended table, with -o.")
    check_outputs([output, save, report], [*files, labels, group_table(groups), *(test or ())])
    if output:
        check_table_output(output)
    models = model_names(files)
    if test and len(files) > 1:
        check_same_models(model_names(test, models), list(models))
    if reference and reference not in models:
        reference = next(
            (name for name, path in models.items() if reference in (str(path), path.name, path.stem)), reference
        )
    keywords = tables.keywords() | targets.keywords()
    data = cb.read_blend(files, labels, groups=groups, ignore_index=ignore_index, **keywords)
    fitted: Any
    if given(of_ranks) or (method == "rank" and not given(of_mixed | {"decisions": decisions})):
        fitted = cb.RankBlend(numbers(weights, "--weights"), calibrate, reference, bins, bool(per_label_weights))
    else:
        fitted = cb.Blend(method or "auto", metric or "auc", threshold_metric_of(threshold_metric or "f1"))
    fitted.fit(data.predictions, data.targets, data.groups, target_name=data.target)
    if output:
        cb.write_blend(
            fitted, read_for(fitted, test, **tables.keywords()) if test else data, output, decisions=bool(decisions)
        )
    if save:
        fitted.save(save)
    if report:
        cb.write_report(fitted, report)
    verdict = fitted.verdict_
    text = verdict or text_table([{"model": name, "weight": weight} for name, weight in fitted.weights_.items()])
    content = (verdict.to_dict() if verdict else {}) | {"weights": fitted.weights_}
    content |= {name: getattr(fitted, f"{name}_", None) for name in ("reference", "thresholds")}
    result(text, content, as_json=as_json)
    for path in filter(None, (output, save, report)):
        remark(f"Wrote {path}.")
