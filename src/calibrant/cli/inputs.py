"""The options for the predictions and labels that `fit` and `evaluate` are given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from calibrant.cli.options import (
    ArrayOptions,
    Groups,
    IgnoreIndex,
    InputType,
    LabelOptions,
    Names,
    TableOptions,
    TargetOptions,
    given,
    names,
    refuse,
)
from calibrant.io.labelled import Labelled, are_cases, labelled_cases, labelled_rows

_TABLES, _TARGETS, _ARRAYS, _LABELS = TableOptions(), TargetOptions(), ArrayOptions(), LabelOptions()


@Parameter(name="*")
@dataclass(frozen=True)
class InputOptions:
    input_type: InputType = None
    ignore_index: IgnoreIndex = -100
    names: Names = None
    groups: Groups = None
    per_label: bool | None = None
    """Whether the channels or columns are independent yes/no labels, and not one-hot classes."""
    rater: Annotated[list[Path] | None, Parameter(negative=())] = None
    """A file or folder of another rater's labels for the same cases or rows. Give it once for each."""
    images: Path | None = None
    """A file or folder of what the network saw, for --method neural, which auto then also tries."""
    tables: TableOptions = _TABLES
    targets: TargetOptions = _TARGETS
    arrays: ArrayOptions = _ARRAYS
    labels: LabelOptions = _LABELS


def read_labelled(
    predictions: Path,
    labels: Path,
    options: InputOptions,
    per_label: bool | None,
    *,
    fitting: bool,
    like: Any = None,
    by: str | None = None,
) -> Labelled:
    """`per_label` is what the method or the calibrator needs."""
    if per_label is not None and options.per_label is (not per_label):
        refuse({"per_label": options.per_label}, f"a {'per-label' if per_label else 'softmax'} calibrator")
    shared: dict[str, Any] = {
        "input_type": options.input_type,
        "ignore_index": options.ignore_index,
        "names": names(options.names),
        "groups": options.groups,
        "per_label": options.per_label,
        "like": like,
        "raters": options.rater or (),
    }
    if are_cases(predictions, labels):
        refuse(vars(options.tables) | vars(options.targets), "array files")
        own = options.arrays.keywords() | given(vars(options.labels)) | {"fitting": fitting, "images": options.images}
        return labelled_cases(predictions, labels, per_label, shared | own, by)
    refuse(vars(options.arrays) | vars(options.labels) | {"key": None, "images": options.images}, "tables")
    own = options.tables.keywords() | options.targets.keywords() | {"key": options.arrays.key, "by": by}
    return labelled_rows(predictions, labels, per_label, shared | own)
