"""`read_cases`: pair files of predictions and labels, and settle how they are to be read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibrant.core.atomic import StrPath
from calibrant.core.errors import about, listing
from calibrant.core.limits import check_classes
from calibrant.core.progress import track
from calibrant.fitted.estimator import fitted_map
from calibrant.inputs.checks import check_same_input_type
from calibrant.io.cases import settling
from calibrant.io.cases.file_cases import CaseFiles, FileCases
from calibrant.io.cases.folders import find_predictions, member_files, partners
from calibrant.io.cases.images import check_image, find_images
from calibrant.io.cases.labels import NO_LABEL, LabelCoding, are_black_and_white, is_yes_or_no
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.nnunet import NnUNet
from calibrant.io.cases.placement import Placement, are_crops, place, under_each_order
from calibrant.io.formats.array_file import ArrayFile, has_other_affine, squeezed
from calibrant.io.formats.members import check_member
from calibrant.io.formats.opening import LABEL_KEYS, MASK_KEYS, PREDICTION_KEYS, open_array
from calibrant.io.formats.suffixes import split_name
from calibrant.io.groups import groups_of

# How many cases are read to tell two axis orders apart, where their shapes cannot.
_CASES_TRIED = 3


def read_cases(
    predictions: StrPath,
    labels: StrPath,
    mask: StrPath | None = None,
    *,
    images: StrPath | None = None,
    members: Sequence[StrPath] = (),
    raters: Sequence[StrPath] = (),
    input_type: str | None = None,
    class_axis: settling.ClassAxis = None,
    batch: bool | None = None,
    per_label: bool | None = None,
    upsample: bool | None = None,
    reverse_axes: bool | None = None,
    ignore_index: int = NO_LABEL,
    reduce_zero_label: bool = False,
    label_threshold: float | None = None,
    key: str | None = None,
    label_key: str | None = None,
    names: Sequence[str] | None = None,
    groups: str | None = None,
    check_axes: bool = True,
    fitting: bool = True,
    like: Any = None,
) -> FileCases:
    """Pair files or folders of predictions and labels by name, and check every header.

    The result goes to any `fit`, metric or `evaluate`. Its `input_type` and `description` say what was settled.

    Args:
        images: A file or folder of what the network saw, on the grid of the labels. `NeuralScaling` reads them.
        members: Files or folders of further folds or models for the same cases. Their mean is what is read.
        raters: Files or folders of further raters' labels. They may lack some cases.
        input_type: Unset, it is taken from the format, the key or the values.
        class_axis: Unset, the first of a NumPy case and the last of an image. "none" for a map without one.
        batch: Whether a file holds many rows or cases. Unset, the labels' shape settles it.
        per_label: Whether channels are independent labels. Unset, they are if the labels have channels too.
        upsample: Resize smaller logits to the labels. Unset, 2-D logits at a stride of 2, 4 or 8 are.
        reverse_axes: Whether the predictions' axes are the reverse of the labels', as SimpleITK's arrays are.
        ignore_index: The label of unlabelled voxels.
        reduce_zero_label: Label 0 is unlabelled, and the others are one too high, as in mmseg.
        label_threshold: In masks with grey edges, values above it mean yes.
        key: The array to take from each `.npz` of predictions; likewise `label_key`.
        names: Of the classes or labels.
        groups: Which cases belong together: a table, or a pattern on their names such as "^(.{8})".
        check_axes: Stop where labels line up far better under another order or direction of the axes.
        fitting: Refuse nnU-Net's `fold_all`, whose cases the network was trained on.
        like: A fitted calibrator. What is unset is then as for the files that it was fitted on.
    """
    hints = {} if like is None else fitted_map(like).hints
    files = _open(Path(predictions), Path(labels), mask, key, label_key, hints, fitting=fitting)
    others = open_members({case.name: case.predictions for case in files}, members, key, hints, fitting=fitting)
    files = [replace(case, members=own) for case, own in zip(files, others, strict=True)]
    first, scores = files[0], [case.predictions for case in files]
    if upsample is None and check_axes and are_crops(scores, [case.labels for case in files]):
        upsample = False
    elif upsample is None and hints.get("upsample") is True:
        upsample = True
    with about(first.predictions.path):
        layouts = settling.possible_layouts(scores[0], batch, class_axis, hints, alone=not Path(predictions).is_dir())
        if layouts[0].nnunet and reverse_axes is not None:
            raise ValueError(
                f"it is nnU-Net's, whose order of axes is known, so reverse_axes={reverse_axes} does not apply."
            )
    readings = _readings(files, layouts, reverse_axes, per_label, upsample, hints, use_affines=check_axes)
    with about(first.predictions.path):
        layout = readings[0][0]
        check_classes(layout.channels)
        stated = settling.stated_input_type(scores, input_type)
        input_type = stated or settling.input_type_by_values(scores[0], layout)
        if like is not None:
            check_same_input_type(input_type, like.input_type_)
            input_type = like.input_type_
    if images is not None:
        files = _with_images(files, Path(images), *readings[0], check_affines=check_axes)
    may_be_white = is_yes_or_no(layout) and not reduce_zero_label and label_threshold is None
    black_and_white = may_be_white and are_black_and_white(case.labels for case in files)
    for rater in [raters] if isinstance(raters, str | os.PathLike) else raters:
        files = _with_rater(files, Path(rater), label_key, check_affines=check_axes)
    of_raters = (filter(None, own) for own in zip(*(case.raters for case in files), strict=True))
    raters_in_white = [may_be_white and are_black_and_white(own) for own in of_raters]
    ignored = frozenset({ignore_index} - {NO_LABEL, None})
    options = [
        FileCases(
            files,
            placements,
            LabelCoding(
                replace(one, input_type=input_type), ignored, reduce_zero_label, label_threshold, black_and_white
            ),
            check_axes=check_axes,
            class_axis=class_axis if isinstance(class_axis, int) else None,
            raters_in_white=raters_in_white,
            names=_names(layout, names),
            groups=None if groups is None else groups_of_cases(files, groups, layout, "groups"),
        )
        for one, placements in readings
    ]
    # NIfTI and pictures have a usual order in NumPy. The formats of ITK have two.
    return _by_agreement(options) if len(options) > 1 and first.labels.format == "itk" else options[0]


def _open(
    predictions: Path,
    labels: Path,
    mask: StrPath | None,
    key: str | None,
    label_key: str | None,
    hints: Mapping[str, Any],
    *,
    fitting: bool,
) -> list[CaseFiles]:
    paths = find_predictions(predictions.absolute())
    if fitting:
        _check_not_trained_on(predictions, paths.values())
    label_paths = partners(paths, labels.absolute(), "labels")
    mask_paths = {} if mask is None else partners(paths, Path(mask).absolute(), "masks")
    files = [
        CaseFiles(
            name,
            open_array(path, key, usual_keys(hints)),
            open_array(label_paths[name], label_key, LABEL_KEYS, "label_key"),
            open_array(mask_paths[name], None, MASK_KEYS) if mask_paths else None,
        )
        for name, path in track(paths.items(), "Checking headers", len(paths))
    ]
    first = files[0]
    if first.predictions.path.samefile(first.labels.path) and first.predictions.key == first.labels.key:
        raise ValueError(f"{first.labels.path} is given both as the predictions and as the labels.")
    return files


def _check_not_trained_on(source: Path, paths: Iterable[Path]) -> None:
    if any("fold_all" in path.parts[-3:] for path in paths):
        raise ValueError(
            f"{source}: fold_all/validation holds cases that the network was trained on, on which it is far too "
            "good. Use the predictions of fold_0 to fold_4, or of cases that it never saw."
        )


def open_members(
    cases: dict[str, ArrayFile], members: Sequence[StrPath], key: str | None, hints: Mapping[str, Any], *, fitting: bool
) -> list[tuple[ArrayFile, ...]]:
    """For each case, the files of the further members."""
    if isinstance(members, str | os.PathLike):
        members = [members]
    found: dict[str, tuple[ArrayFile, ...]] = dict.fromkeys(cases, ())
    for source in (Path(member).absolute() for member in members):
        paths = member_files({name: file.path for name, file in cases.items()}, source)
        if fitting:
            _check_not_trained_on(source, paths.values())
        for name, path in paths.items():
            file = open_array(path, key, usual_keys(hints))
            check_member(file, cases[name], found[name])
            found[name] += (file,)
    first = next(iter(cases))
    _check_same_classes([cases[first], *found[first]])
    return list(found.values())


def _check_same_classes(members: Sequence[ArrayFile]) -> None:
    descriptions = ((file, NnUNet.beside(file)) for file in members)
    named = [(file, own.names) for file, own in descriptions if own and own.names]
    for file, names in named[1:]:
        if names != named[0][1]:
            raise ValueError(
                f"By their dataset.json, {file.path} has the classes {listing(names)}, "
                f"but {named[0][0].path} has {listing(named[0][1])}."
            )


def _with_rater(files: Sequence[CaseFiles], source: Path, key: str | None, *, check_affines: bool) -> list[CaseFiles]:
    paths = partners({case.name: case.predictions.path for case in files}, source.absolute(), "labels", may_lack=True)
    result = []
    for case in files:
        file = open_array(paths[case.name], key, LABEL_KEYS, "label_key") if case.name in paths else None
        if file is not None:
            _check_rater(file, case, check_affines=check_affines)
        result.append(replace(case, raters=(*case.raters, file)))
    return result


def _check_rater(file: ArrayFile, case: CaseFiles, *, check_affines: bool) -> None:
    first = case.labels
    with about(file.path):
        if any(other and file.path.samefile(other.path) for other in (first, *case.raters)):
            raise ValueError("it is given twice, so it would count twice.")
        if (file.format, squeezed(file.shape)) != (first.format, squeezed(first.shape)):
            raise ValueError(f"it needs the format of {first.path} and the shape {first.shape}, but has {file.shape}.")
        if check_affines and has_other_affine(file, first):
            raise ValueError(f"its affine is not that of {first.path}. Save both in one geometry.")


def _with_images(
    files: Sequence[CaseFiles],
    folder: Path,
    layout: FileLayout,
    placements: Sequence[Placement],
    *,
    check_affines: bool,
) -> list[CaseFiles]:
    paths = {case.name: case.predictions.path for case in files}
    found = find_images(paths, folder, layout.batch + len(placements[0].grid))
    for case, image, placement in zip(files, found, placements, strict=True):
        check_image(image, layout, (layout.shape_of(case.predictions)[0], *placement.grid), case.labels, check_affines)
    return [replace(case, image=image) for case, image in zip(files, found, strict=True)]


def usual_keys(hints: Mapping[str, Any]) -> list[str]:
    return [*filter(None, [hints.get("key")]), *PREDICTION_KEYS]


def _readings(
    files: Sequence[CaseFiles],
    layouts: Sequence[FileLayout],
    reverse_axes: bool | None,
    per_label: bool | None,
    upsample: bool | None,
    hints: Mapping[str, Any],
    *,
    use_affines: bool,
) -> list[tuple[FileLayout, list[Placement]]]:
    first, scores = files[0], [case.predictions for case in files]
    if reverse_axes is None and hints.get("format") == first.predictions.format:
        reverse_axes = hints.get("reverse_axes", {}).get(first.labels.format) or None
    orders = settling.axis_orders(first.predictions, first.labels, False if layouts[0].nnunet else reverse_axes)

    def read(order: frozenset[str]) -> tuple[FileLayout, Iterable[Placement]]:
        with about(first.predictions.path):
            turned = [replace(layout, reversed_formats=order) for layout in layouts]
            if (layout := settling.by_labels(scores, first.labels, turned, per_label, hints)) is None:
                raise ValueError(settling.shape_mismatch(first.predictions, first.labels))
        return layout, (_placed(case, first, layout, upsample, use_affines) for case in files)

    return under_each_order(orders, read)


def _placed(
    case: CaseFiles, first: CaseFiles, layout: FileLayout, upsample: bool | None, use_affines: bool
) -> Placement:
    with about(case.predictions.path):
        if case.predictions.format != first.predictions.format:
            raise ValueError(f"its format is not that of {first.predictions.path.name}.")
        if layout.regions and len(layout.regions) != layout.channels:
            raise ValueError(f"it has {layout.channels} channels, but dataset.json has {len(layout.regions)} regions.")
        placement = place(layout, case.predictions, case.labels, upsample, use_affines=use_affines)
        layout.check_mask(case.mask, (layout.shape_of(case.predictions)[0], *placement.grid))
    return placement


def _by_agreement(options: Sequence[FileCases]) -> FileCases:
    """The one order of the axes under which the labels line up with the predictions."""
    passed, errors = [], []
    for cases in options:
        try:
            # Reading a case checks its alignment.
            for index in range(min(len(cases), _CASES_TRIED)):
                cases.read(index)
            passed.append(cases)
        except ValueError as error:
            errors.append(error)
    if not passed:
        raise errors[0]
    if len(passed) > 1:
        raise ValueError(
            f"{options[0].files[0].predictions.path} fits its labels both as (X, Y, Z) and as (Z, Y, X), which is "
            "SimpleITK's order. Pass reverse_axes=False or reverse_axes=True."
        )
    return passed[0]


def _names(layout: FileLayout, given: Sequence[str] | None) -> tuple[str, ...] | None:
    if given is None:
        own = layout.nnunet.names if layout.nnunet else None
        return own if own and len(own) == layout.classes else None
    if not len(set(given)) == len(given) == layout.classes or not all(given):
        what = "labels" if layout.per_label else "classes, the background among them"
        raise ValueError(f"names=NAMES needs {layout.classes} distinct names for the {what}, but has {listing(given)}.")
    return tuple(given)


def groups_of_cases(files: Sequence[CaseFiles], rule: str, layout: FileLayout, option: str) -> list[str]:
    if layout.batch and len(files) == 1:
        raise ValueError(
            f"{option}=RULE does not apply to one file of rows. Give the labels as a table, with a column for it."
        )
    names = [case.name for case in files]
    stems = ([split_name(getattr(case, part).path)[0] for case in files] for part in ("predictions", "labels"))
    return groups_of([names, *stems], rule, option)
