"""Options that several commands share. One that is left out is None, so that one that cannot apply can be refused."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from calibrant.core.errors import import_extra

Flag = Annotated[bool | None, Parameter(negative=())]
Output = Annotated[Path, Parameter(name=["--output", "-o"])]
AsJson = Annotated[bool, Parameter(name="--json", negative=(), help="Print the result as one JSON object.")]
InputType = Annotated[
    Literal["logits", "probs", "scores"] | None,
    Parameter(help="What the predictions are. Unset, it is settled from the format, the key and the values."),
]
IgnoreIndex = Annotated[
    int, Parameter(allow_leading_hyphen=True, help="The label of unlabelled voxels, or of unknown targets.")
]
Background = Annotated[int | None, Parameter(allow_leading_hyphen=True)]
Names = Annotated[str | None, Parameter(help="The names of the classes or labels, in order, with commas between them.")]
Groups = Annotated[
    str | None,
    Parameter(
        help="What stays together in folds and intervals, such as a patient: a column, a table (FILE or FILE:COLUMN), "
        "or a pattern on the id or case name, such as '^(.{8})'."
    ),
]


def names(text: str | None) -> list[str] | None:
    """A name that has a comma can be put in double quotes."""
    return None if text is None else [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [""])]


def numbers(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError as error:
        raise ValueError(f"{option} must be numbers with commas between them, but is {text!r}.") from error


def threshold_metric_of(text: str) -> Any:
    if "," in text and "=" not in text:
        return numbers(text, "--threshold-metric")
    return None if text == "none" else text


def background_class(option: int | None) -> int | None:
    """Unset, it is 0; and -1 is none."""
    return 0 if option is None else None if option < 0 else option


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def refuse(options: Mapping[str, Any], what: str) -> None:
    """An option that would be ignored is an error."""
    if unused := given(options):
        name, value = next(iter(unused.items()))
        raise ValueError(f"--{'no-' if value is False else ''}{name.replace('_', '-')} does not apply to {what}.")


@Parameter(name="*", group="Tables")
@dataclass(frozen=True)
class TableOptions:
    id: str | None = None
    """The column or columns to join by, or 'none' to pair rows by position."""
    columns: str | None = None
    """The score columns, in order, with commas between them."""
    delimiter: str | None = None
    """The character between the cells of text tables, or 'tab'."""
    sheet: str | None = None
    """The sheet to read from an .xlsx file."""

    def keywords(self) -> dict[str, Any]:
        delimiter = "\t" if self.delimiter in ("tab", r"\t") else self.delimiter
        return given(vars(self) | {"columns": names(self.columns), "delimiter": delimiter})


@Parameter(name="*", group="Tables")
@dataclass(frozen=True)
class TargetOptions:
    target: str | None = None
    """The target columns, with commas between them."""
    positive: str | None = None
    """The value that means yes, where targets are not 0/1, True/False or Yes/No."""
    missing: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """Targets that count as missing, such as Unknown, with commas between them."""

    def keywords(self) -> dict[str, Any]:
        return given(vars(self) | {"target": names(self.target), "missing": names(self.missing)})


@Parameter(name="*", group="Array files")
@dataclass(frozen=True)
class ArrayOptions:
    mask: Path | None = None
    """A file or folder of masks. Voxels where a mask is zero are left out."""
    member: Annotated[list[Path] | None, Parameter(negative=())] = None
    """A file or folder of another fold's or model's predictions for the same cases. Give it once for each."""
    class_axis: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """The axis of the classes, such as -1 for the last, or 'none' for a map without one."""
    batch: bool | None = None
    """Whether one file holds many rows or cases."""
    reverse_axes: bool | None = None
    """Whether the predictions' axes are the reverse of the images', as SimpleITK's arrays are."""
    check_axes: bool | None = None
    """Stop where headers or labels show that the axes do not line up. It is on unless turned off."""
    key: str | None = None
    """The array to take from each .npz of predictions."""

    def keywords(self) -> dict[str, Any]:
        options = given(vars(self) | {"member": None, "members": self.member})
        if self.class_axis in (None, "none"):
            return options
        if not str(self.class_axis).removeprefix("-").isdigit():
            raise ValueError(f"--class-axis must be a whole number or none, but is {self.class_axis!r}.")
        return options | {"class_axis": int(str(self.class_axis))}


@Parameter(name="*", group="Array files")
@dataclass(frozen=True)
class LabelOptions:
    label_key: str | None = None
    """The array to take from each .npz of labels."""
    upsample: bool | None = None
    """Resize smaller logits to the labels. 2-D logits at a stride of 2, 4 or 8 are, unless this is off."""
    reduce_zero_label: Flag = None
    """Label 0 is unlabelled and the others are one too high, as in mmseg."""
    label_threshold: float | None = None
    """In masks with grey edges, values above this mean yes."""


@Parameter(name="*", group="Where it runs")
@dataclass(frozen=True)
class RunOptions:
    device: str | None = None
    """cpu or cuda. Unset, CUDA where it is available."""
    scheduler: str | None = None
    """The address of a Dask scheduler whose workers can reach the files."""

    @contextmanager
    def client(self) -> Iterator[Any]:
        if self.scheduler is None:
            yield None
            return
        with import_extra("distributed", "dask").Client(self.scheduler, timeout=10, set_as_default=False) as client:
            yield client


Memory = Annotated[
    str, Parameter(group="Where it runs", help="How much decoded data to keep in memory. The rest is spooled to disk.")
]
