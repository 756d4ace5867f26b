"""`apply_cases`: check and plan a run over files of cases."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calibrant.core.atomic import StrPath
from calibrant.core.errors import about, check_choice, listing, warn
from calibrant.core.progress import LOG
from calibrant.fitted.estimator import tile_map
from calibrant.fitted.maps import TileMap
from calibrant.io.cases import nnunet, settling
from calibrant.io.cases.unlabelled import NewCases, Reading, find_new_cases
from calibrant.io.formats.suffixes import is_table, split_name
from calibrant.io.writing.one_case import CaseWriter, Output, as_template
from calibrant.io.writing.outputs import check_outputs
from calibrant.io.writing.record import Record
from calibrant.io.writing.running import run_cases
from calibrant.review.result import unusual_remark
from calibrant.review.reviewer import promises_of


def apply_cases(
    calibrator: Any,
    predictions: StrPath | Sequence[StrPath],
    output: StrPath,
    mask: StrPath | None = None,
    *,
    like: StrPath | None = None,
    images: StrPath | None = None,
    members: Sequence[StrPath] = (),
    batch: bool | None = None,
    class_axis: settling.ClassAxis = None,
    reverse_axes: bool | None = None,
    check_axes: bool = True,
    key: str | None = None,
    input_type: str | None = None,
    upsample: int | None = None,
    spacing: Sequence[float] | None = None,
    dtype: str = "float32",
    decisions: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    client: Any = None,
) -> list[Path]:
    """Write calibrated probabilities for files or folders of cases, and return their paths.

    Each case appears whole or not at all. If one is rejected, those that this call added are removed, unless it is
    resuming. The layout is that of the files that the calibrator was fitted on, unless set here as in `read_cases`.
    Given a `Reviewer`, a warning names the cases that are unusual.

    Args:
        output: A folder; for a single file, also a file name with the extension that is written.
        like: A file or folder of images, whose size, geometry and format the outputs take.
        images: A file or folder of what the network saw, for a calibrator that was fitted with them. They also give
            the size and the spacing.
        members: Files or folders of further folds or models for the same cases. Their mean is what is calibrated.
        upsample: Enlarge the predictions by this factor first. Unset, as at the fit; 1 leaves them.
        spacing: The outputs' voxel size. Unset, that of the files, or else the usual one of the fitting data.
        dtype: "float32" or "float16".
        decisions: With a per-label calibrator, write 0 and 1 instead of probabilities.
        resume: Keep outputs that came from this calibrator, these options and the same inputs.
        overwrite: Also replace files in the folder that calibrant has no record of writing.
        client: A `dask.distributed.Client` whose workers read and write the files.
    """
    fitted = tile_map(calibrator)
    _check_options(fitted, dtype, decisions=decisions)
    reading = Reading(batch, class_axis, reverse_axes, check_axes, key, input_type, upsample, spacing, members)
    found = find_new_cases(fitted, predictions, mask, like or images, images, reading)
    layout, destination = found.layout, Path(output).absolute()
    is_named = found.alone and len(found.cases) == 1 and split_name(destination)[1] and not destination.is_dir()
    named = destination if is_named else None
    outputs = []
    for case in found.cases:
        template, suffix = as_template(case.image if like else None, layout) or (
            None,
            split_name(case.predictions.path)[1],
        )
        relative = case.relative if template is None else case.relative.with_name(case.name + suffix)
        outputs.append(Output(case, template, named or destination / relative, keeps_format=like is None))
        with about(case.predictions.path):
            _check_output(outputs[-1], suffix, dtype)

    options = {
        "layout": layout.describe(found.cases[0].predictions),
        "spacing": spacing,
        "dtype": dtype,
        "decisions": decisions,
    }
    record = Record.of(calibrator, {**options, "upsample": upsample}, named)
    writer = CaseWriter(fitted, calibrator.device, dtype, decisions, record, promises_of(calibrator))
    copies = _descriptions(outputs) if layout.nnunet and like is None else {}
    targets = [target for one in outputs for target in writer.files_of(one)]
    _check_targets(destination, targets, named, found.sources)
    check_outputs([*targets, *copies], [path for one in outputs for path in writer.inputs_of(one)])
    record.check_free([*targets, *copies], calibrator, overwrite=overwrite)
    LOG.info(_description(found, outputs[0]))
    todo = [one for one in outputs if not (resume and writer.is_finished(one))]
    with record.undoing(targets, on_bad_input=not resume):
        largest = max(case.largest_bytes for case in found.cases)
        unusual = [one for some in run_cases(writer.write, todo, largest, client, "Calibrating") for one in some]
        for copy, original in copies.items():
            with record.writing(copy, [original]) as partial:
                shutil.copyfile(original, partial)
    if unusual:
        warn(unusual_remark(unusual))
    return [one.target for one in outputs]


def _check_options(fitted: TileMap, dtype: str, *, decisions: bool) -> None:
    check_choice("dtype", dtype, ("float32", "float16"))
    if decisions and not fitted.per_label:
        raise ValueError("decisions=True needs a per-label calibrator, since it applies that one's thresholds.")
    if dtype == "float16" and fitted.per_label:
        raise ValueError(
            "dtype=float16 does not apply to a per-label calibrator: it would tie scores, and change AUCs."
        )


def _check_output(output: Output, suffix: str, dtype: str) -> None:
    placement = output.case.placement
    if output.keeps_format and placement.size != placement.grid:
        raise ValueError("it is a crop of its image, so the output needs that one's geometry. Pass like=FOLDER too.")
    if dtype == "float16" and (output.template or output.case.predictions).format != "numpy":
        raise ValueError(f"dtype=float16 applies to NumPy files only, and this is written as {suffix}.")
    if split_name(output.target)[1].removesuffix(".gz") != suffix.removesuffix(".gz"):
        raise ValueError(f"it is written as {suffix}, so {output.target.name} must end with that, or be a folder.")


def _check_targets(destination: Path, targets: Sequence[Path], named: Path | None, sources: Sequence[Path]) -> None:
    if named is None and (destination.is_file() or is_table(destination)):
        raise ValueError(f"{destination} is a file, but the cases need a folder.")
    if len(set(targets)) < len(targets):
        raise ValueError(
            f"Files of one name in {listing(sources)} would overwrite each other. Apply each folder by itself."
        )


def _descriptions(outputs: Sequence[Output]) -> dict[Path, Path]:
    folders = {one.target.parent: one.case.predictions.path.parent for one in outputs}
    return {a: b for target, source in folders.items() for a, b in nnunet.descriptions(source, target).items()}


def _description(found: NewCases, first: Output) -> str:
    text = f"Reading {found.description}"
    if first.case.image and not first.keeps_format and first.template is None:
        text += f". {split_name(first.case.image.path)[1]} cannot hold several channels, so the format stays"
    return f"{text}."
