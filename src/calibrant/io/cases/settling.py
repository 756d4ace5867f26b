"""Settle the layout of a set of files from their shapes: by their labels, or by a fitted calibrator.

A convention says what is possible, and the shapes must then leave one reading. nnU-Net has its classes first and its
own order of axes. MONAI writes images with their classes last. Plain NumPy files have them first, and may be batches.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from calibrant.inputs.checks import input_type_of
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.nnunet import NnUNet
from calibrant.io.formats.array_file import ArrayFile, squeezed

ClassAxis = int | Literal["none"] | None
_KEY_TYPES = {"logits": "logits", "probabilities": "probs", "probs": "probs", "softmax": "probs"}
# An axis up to this long could hold channels or slices. A longer one holds slices, unless the labels are one-hot on it.
_FEW_CHANNELS = 16
# Pictures that never pass this grey value hold class indices.
_DARKEST_MAP = 32
_PROBES = 50_000
_SAVE_PROBABILITIES = "Save the model's logits or probabilities as floats; nnU-Net does so with --save_probabilities."


def possible_layouts(
    file: ArrayFile, batch: bool | None, class_axis: ClassAxis, hints: Mapping[str, Any], *, alone: bool
) -> list[FileLayout]:
    """What the format and the caller allow. Unasked, a NumPy file is a batch only if named `alone`, or of one case."""
    nnunet, axes = NnUNet.beside(file), len(file.shape)
    if class_axis is None and hints.get("format") == file.format:
        class_axis = hints.get("class_axis")
    if isinstance(class_axis, int) and (file.class_axis is None or not -axes <= class_axis < axes):
        raise ValueError(f"its shape {file.shape} has no axis of classes at class_axis={class_axis}.")
    may_be_batch = file.format == "numpy" and not nnunet and (alone or (file.shape[0] == 1 and axes > 2))
    layouts = []
    for is_batch in [False, True] if batch is None and may_be_batch else [bool(batch)]:
        for axis in _class_axes(file, class_axis, is_batch):
            layout = FileLayout(is_batch, axis, 0, nnunet)
            layouts.append(replace(layout, channels=layout.shape_of(file)[1]))
    if not layouts:
        raise ValueError(f"its shape {file.shape} does not fit batch and class_axis as they are given.")
    return layouts


def axis_orders(file: ArrayFile, image: ArrayFile, reverse_axes: bool | None) -> list[frozenset[str]]:
    """The values that `reversed_formats` can have for these two files, the conventional one first."""
    same, reverse = frozenset[str](), frozenset([image.format])
    if reverse_axes is not None:
        return [reverse if reverse_axes else same]
    if image.format == "numpy" or (file.format != "numpy" and file.x_first == image.x_first):
        return [same]
    # MONAI reads a picture as (W, H), and saves it as (W, H, 1, C).
    return [reverse, same] if file.x_first and len(file.shape) == 4 else [same, reverse]


def by_labels(
    files: Sequence[ArrayFile],
    labels: ArrayFile,
    layouts: Sequence[FileLayout],
    per_label: bool | None,
    hints: Mapping[str, Any],
) -> FileLayout | None:
    """The layout of `files` under which the first has the shape of its `labels`, or else their number of axes."""
    file = files[0]
    if nnunet := layouts[0].nnunet:
        if per_label not in (None, bool(nnunet.regions)) and (layouts[0].channels > 1 or nnunet.regions):
            raise ValueError(
                f"its dataset.json makes its channels {'yes/no regions' if nnunet.regions else 'classes'}."
            )
        return replace(layouts[0], per_label=bool(nnunet.regions))
    truth = layouts[0].turned_shape(labels)
    if squeezed(file.shape) == squeezed(truth):
        return _with_a_target_for_each_score(files, labels, layouts, per_label, hints)

    def without_channels(layout: FileLayout) -> tuple[int, ...]:
        count, _, *spatial = layout.shape_of(file)
        return squeezed((count, *spatial))

    # Any array can be read as one map, so that reading needs an affine or an option to speak for it.
    layouts = [one for one in layouts if one.class_axis is not None or file.affine is not None or len(layouts) == 1]
    exact = [one for one in layouts if without_channels(one) == squeezed(truth)]
    resized = [one for one in layouts if len(without_channels(one)) == len(squeezed(truth))]
    resized = [one for one in resized if not one.batch or file.shape[0] in (1, truth[0])]
    if not (exact or resized):
        return None
    layout = _only(file, exact or _preferring(resized, lambda one: one.batch == (file.shape[0] == truth[0])))
    if per_label and layout.channels > 1:
        raise ValueError(
            f"its {layout.channels} channels are the classes of one label in {labels.path}, not yes/no labels of their "
            "own, so a per-label method does not apply."
        )
    return replace(layout, per_label=bool(per_label))


def by_calibrator(
    file: ArrayFile, layouts: Sequence[FileLayout], classes: int, hints: Mapping[str, Any], *, per_label: bool
) -> FileLayout:
    """The layout that gives the calibrator's number of classes, and is most like the files that it was fitted on."""
    layouts = [replace(one, per_label=per_label) for one in layouts]
    fitting = [one for one in layouts if one.classes == classes]
    # Any array at all can be read as one channel, so that must look like what the calibrator was fitted on.
    if len(layouts) > 1:
        fitting = [one for one in fitting if one.class_axis is not None or _is_plain_map(file, one, hints)]
    if not fitting:
        raise ValueError(
            f"its shape {file.shape} does not have the calibrator's {classes} classes or labels on the class axis. "
            "If they are on another axis, pass class_axis=AXIS; for a map without one, class_axis=none."
        )
    as_fitted = hints.get("channels"), hints.get("axes")
    fitting = _preferring(fitting, lambda one: (one.channels, _axes(one, file)) == as_fitted)
    fitting = _preferring(fitting, lambda one: one.channels == classes > 1)
    fitting = _preferring(fitting, lambda one: one.class_axis is not None)
    return _only(file, _preferring(fitting, lambda one: one.class_axis is None and one.batch == (len(file.shape) == 1)))


def stated_input_type(files: Sequence[ArrayFile], given: str | None) -> str | None:
    """What the option, the format or the key says. Segmentations are refused."""
    file = files[0]
    if file.white:
        if given not in (None, "probs"):
            raise ValueError(f"it is a grey picture, so it holds probabilities, and input_type={given} cannot apply.")
        if given is None and _are_class_indices(files):
            raise ValueError(
                f"its grey values look like class indices. {_SAVE_PROBABILITIES} "
                "If it is a faint map, pass input_type=probs."
            )
        return "probs"
    if file.dtype.kind in "bu" or (file.dtype.kind == "i" and file.format != "numpy" and given is None):
        raise ValueError(
            f"it holds {file.dtype} values, so it is a segmentation or an 8-bit map. {_SAVE_PROBABILITIES}"
        )
    return given or _KEY_TYPES.get(file.key or "")


def input_type_by_values(file: ArrayFile, layout: FileLayout) -> str:
    values = layout.arrange(file.load())
    step = max(round((values.size / layout.channels / _PROBES) ** (1 / max(values.ndim - 2, 1))), 1)
    rows, *spatial = (slice(None, None, step if size > 2 * step else 1) for size in values[:, 0].shape)
    probes = np.moveaxis(values[(rows, slice(None), *spatial)], 1, 0).reshape(layout.channels, -1)
    # Maps must have a side of 0.5 to keep, which raw scores have not.
    found = input_type_of(probes, per_label=layout.per_label)
    return "logits" if found == "scores" and values.ndim > 2 else found


def shape_mismatch(file: ArrayFile, labels: ArrayFile, *, nnunet: bool = False) -> str:
    message = f"the predictions have shape {file.shape}, which does not fit the {labels.shape} of {labels.path}."
    sizes = sorted(squeezed(labels.shape))
    if file.key == "softmax" and (nnunet or sizes != sorted(squeezed(file.shape[1:]))):
        return f"{message} nnU-Net v1 saves its softmax cropped, with the box only in a pickle: export it uncropped."
    if squeezed(file.shape[:-1]) in (squeezed(labels.shape), squeezed(labels.shape)[::-1]):
        return f"{message} If the classes are on the last axis, pass class_axis=-1."
    if squeezed(file.shape[1:]) == squeezed(labels.shape) and not nnunet:
        return f"{message} If the classes are on the first axis, pass class_axis=0."
    if sizes == sorted(squeezed(file.shape)):
        return f"{message} Give both their channels on the same axis, named by class_axis=AXIS, or save class indices."
    if any(
        squeezed(np.delete(file.shape, axis).tolist()) == squeezed(labels.shape) for axis in range(1, len(file.shape))
    ):
        return f"{message} If the classes are on another axis, pass class_axis=AXIS."
    if len(sizes) > len(squeezed(file.shape)):
        return f"{message} Are the two swapped? The predictions come first."
    if sizes in (sorted(squeezed(file.shape[1:])), sorted(squeezed(file.shape[:-1]))):
        return (
            f"{message} The axis order differs: transpose one of them or, if it is the exact reverse, pass "
            "reverse_axes=True. nnU-Net's files are known by the .pkl or the image beside each."
        )
    return f"{message} If both cover the same field of view, upsample=True resizes the predictions when fitting."


def _class_axes(file: ArrayFile, class_axis: ClassAxis, is_batch: bool) -> list[int | None]:
    """Within a case. The last axis is called -1, so that cases may differ in their number of axes."""
    axes = len(file.shape)
    if class_axis is None:
        return [None] if file.class_axis is None or axes == is_batch else [file.class_axis, None]
    if class_axis == "none":
        return [None]
    axis = class_axis % axes - is_batch
    return [] if axis < 0 else [-1 if 0 < axis == axes - 1 - is_batch else axis]


def _with_a_target_for_each_score(
    files: Sequence[ArrayFile],
    labels: ArrayFile,
    layouts: Sequence[FileLayout],
    per_label: bool | None,
    hints: Mapping[str, Any],
) -> FileLayout:
    """Rows of labels, a one-channel map, maps of independent labels, or one-hot classes."""
    file, has_choice = files[0], len(layouts) > 1

    def is_one_hot(layout: FileLayout) -> bool:
        truth = layout.arrange(layout.turned(labels.load(), labels).reshape(file.shape))
        return layout.channels > 1 and bool((np.count_nonzero(truth, axis=1) == 1).all())

    layouts = _preferring(layouts, lambda one: one.batch and not _axes(one, file) and labels.format == "numpy")
    layouts = _preferring(layouts, lambda one: _axes(one, file) in (2, 3))
    if labels.format != "numpy":
        layouts = _preferring(layouts, lambda one: not one.batch)
    if file.shape[0] == 1 and len(file.shape) > 3:
        # (1, C, H, W) with one-hot labels is a batch of one, and otherwise (1, X, Y, Z) is a volume with one channel.
        layouts = _preferring(layouts, lambda one: one.batch and is_one_hot(one))
    layout = _only(file, layouts)
    as_map = [one for one in layouts if one.batch == layout.batch and one.class_axis is None]
    # Three axes are left: channels of a 2-D case, or one volume.
    if as_map and layout.channels > 1 and not layout.batch and not is_one_hot(layout):
        layout = layout if _has_channels(files, labels, layout, per_label, hints) else as_map[0]
    if layout.channels == 1:
        return replace(layout, per_label=not _axes(layout, file) if per_label is None else per_label)
    if not is_one_hot(layout) and has_choice and layout.class_axis == 0 and _axes(layout, file):
        _check_last_axis(file, hints)
    per_label = not is_one_hot(layout) if per_label is None else per_label
    return replace(layout, per_label=per_label, one_hot=not per_label)


def _has_channels(
    files: Sequence[ArrayFile], labels: ArrayFile, layout: FileLayout, per_label: bool | None, hints: Mapping[str, Any]
) -> bool:
    file = files[0]
    if "channels" in hints:
        return bool(hints["channels"] > 1)
    if file.x_first or labels.x_first or len({one.shape[0] for one in files}) > 1:
        return False
    _check_last_axis(file, hints)
    if layout.channels > _FEW_CHANNELS:
        return False
    if per_label:
        return True
    raise ValueError(
        f"its shape {file.shape} could be {layout.channels} channels of a 2-D case, or one volume. "
        "Pass class_axis=0 or class_axis=none."
    )


def _check_last_axis(file: ArrayFile, hints: Mapping[str, Any]) -> None:
    if 1 < file.shape[-1] <= _FEW_CHANNELS and "channels" not in hints:
        raise ValueError(
            f"its shape {file.shape} could have its channels on the last axis. "
            "Pass class_axis=-1, or else class_axis=0 or class_axis=none."
        )


def _is_plain_map(file: ArrayFile, layout: FileLayout, hints: Mapping[str, Any]) -> bool:
    axes = _axes(layout, file)
    if "axes" in hints:
        return bool(axes == hints["axes"] and (hints.get("channels") == 1 or file.format != "numpy"))
    return axes == 0 or (axes in (2, 3) and not layout.batch and min(file.shape) > _FEW_CHANNELS)


def _are_class_indices(files: Iterable[ArrayFile]) -> bool:
    brightest = 0
    for file in files:
        if (brightest := max(brightest, int(file.load().max()))) > _DARKEST_MAP:
            return False
    return brightest > 0


def _axes(layout: FileLayout, file: ArrayFile) -> int:
    return len(layout.shape_of(file)) - 2


def _preferring(layouts: Sequence[FileLayout], test: Callable[[FileLayout], bool]) -> list[FileLayout]:
    return list(filter(test, layouts)) or list(layouts)


def _only(file: ArrayFile, layouts: Sequence[FileLayout]) -> FileLayout:
    if len({layout.batch for layout in layouts}) > 1 and file.shape[0] > 1:
        raise ValueError(f"its shape {file.shape} could be one case or a batch. Pass batch=True or batch=False.")
    return layouts[0]
