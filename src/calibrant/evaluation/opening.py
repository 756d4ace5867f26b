"""From the arguments of a call to a stream and its settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import as_array, to_numpy
from calibrant.core.errors import check_choice, check_number, listing
from calibrant.core.limits import memory_bytes
from calibrant.evaluation.parts import Settings
from calibrant.fitted.estimator import is_per_label, tile_map
from calibrant.fitted.maps import TileMap
from calibrant.inputs import frames
from calibrant.inputs.binary import are_two_classes, as_one_column, as_two_columns
from calibrant.inputs.cases import Case, LazyCases
from calibrant.inputs.guessing import guess_input_type, has_labels, has_one_hot_classes, peek
from calibrant.inputs.raters import first_target
from calibrant.inputs.streams import as_items, is_stream


@dataclass(frozen=True, kw_only=True)
class Options:
    """As `evaluate` takes them."""

    input_type: str | None
    mask: Any
    ignore_index: int
    groups: Any
    background: int | str | None
    per_label: bool
    images: Any
    by: Any
    n_bins: int
    names: Iterable[str] | None
    cross_fit: bool
    device: Any
    memory: int | str
    client: Any


def opened(
    predictions: Any, targets: Any, calibrators: Mapping[str, Any], maps: Mapping[str, TileMap], options: Options
) -> tuple[Any, bool, Settings]:
    """The input as a stream, whether it has yes/no labels, and what the calibrators or its first values settle."""
    calibrator = next(iter(calibrators.values()), None)
    per_label = _are_label_columns(predictions, targets) if calibrator is None else is_per_label(calibrator)
    input_type, ignore_index, device = options.input_type, options.ignore_index, options.device
    for other in (options.groups, options.by):
        frames.check_same_rows(predictions, other)
    own = None if calibrator is None else _shared_input_type(calibrators, maps)
    if own and per_label and are_two_classes(predictions, targets):
        predictions = as_one_column(predictions, own)
    if options.names is not None and not per_label and not frames.is_frame(predictions):
        options = replace(options, names=tuple(map(str, options.names)))
        predictions, targets = frames.class_columns(predictions, targets, tuple(options.names or ()))
    predictions, targets, known = _without_frames(predictions, targets, maps, per_label=per_label)
    if calibrator is not None and own:
        if input_type not in (None, own):
            raise ValueError(f"input_type is {input_type!r}, but the calibrator takes {own!r}.")
        input_type, device = own, calibrator.device if device is None else device
        ignore_index = calibrator.ignore_index if ignore_index == -100 else ignore_index
        if not per_label:
            predictions = as_two_columns(predictions, own)
    first, items = peek(as_items(predictions, targets, options.mask, ignore_index=ignore_index, images=options.images))
    if calibrator is None:
        per_label = items.per_label if isinstance(items, LazyCases) else has_labels(first)
        input_type = input_type or getattr(items, "input_type", None) or guess_input_type(first, per_label=per_label)
        if per_label and not options.per_label and first is not None and has_one_hot_classes(first, input_type):
            items, per_label = _with_class_indices(predictions, targets, options), False
    check_choice("input_type", input_type, ("logits", "probs", "scores") if per_label else ("logits", "probs"))
    names = known or getattr(items, "class_names", None) if options.names is None else tuple(map(str, options.names))
    if names is None and options.cross_fit and calibrator and calibrator.__sklearn_is_fitted__():
        names = tile_map(calibrator).names
    memory, background = memory_bytes(options.memory), _background_position(options.background, names)
    settings = Settings(
        str(input_type),
        ignore_index,
        background,
        options.n_bins,
        names,
        device,
        memory,
        options.client,
        options.cross_fit,
    )
    return items, per_label, settings


def _background_position(background: int | str | None, names: tuple[str, ...] | None) -> int | None:
    if not isinstance(background, str):
        check_number("background", background, whole=True, optional=True)
        return background
    if not names:
        raise ValueError(f"background is {background!r}, but the classes have no names. Give its number.")
    check_choice("background", background, names)
    return names.index(background)


def _with_class_indices(predictions: Any, one_hot: Any, options: Options) -> Iterable[Any]:
    """Of a stream only the start is known, and yes/no labels can be one-hot there by chance."""
    if is_stream(predictions) or isinstance(predictions, Case):
        raise ValueError(
            "The first targets are one-hot. For one class of several, pass their argmax. "
            "For yes/no labels, pass per_label=True."
        )
    indices = to_numpy(as_array(one_hot, "targets")).argmax(axis=1)
    return as_items(predictions, indices, options.mask, images=options.images)


def _shared_input_type(calibrators: Mapping[str, Any], maps: Mapping[str, TileMap]) -> str:
    """Calibrators can share a pass only if they read the predictions alike."""

    def reading(name: str) -> tuple[Any, ...]:
        one = calibrators[name]
        input_type = maps[name].input_type if maps else one.input_type
        kind = "yes/no labels" if is_per_label(one) else "classes"
        return input_type, f"{maps[name].classes} {kind}" if maps else kind, f"ignore_index={one.ignore_index}"

    first, *others = calibrators
    for name in others:
        for own, other in zip(reading(first), reading(name), strict=True):
            if own != other:
                raise ValueError(f"The calibrator {first!r} takes {own}, but {name!r} takes {other}.")
    if len({fitted.names for fitted in maps.values()} - {None}) > 1:
        raise ValueError("The calibrators have different classes or labels, or have them in different orders.")
    return str(reading(first)[0])


def _are_label_columns(predictions: Any, targets: Any) -> bool:
    targets = first_target(targets)
    return frames.is_frame(targets) or (frames.is_frame(predictions) and np.ndim(targets) == 2)


def _without_frames(
    predictions: Any, targets: Any, maps: Mapping[str, TileMap], *, per_label: bool
) -> tuple[Any, Any, tuple[str, ...] | None]:
    """Arrays with the calibrators' columns in their order, and their names."""
    fitted = max(maps.values(), key=lambda one: one.names is not None, default=None)
    names = fitted.names if fitted else None
    if fitted and frames.is_frame(predictions):
        columns = list(fitted.columns_in(predictions))
        for name, other in maps.items():
            if other is not fitted and list(other.columns_in(predictions)) != columns:
                raise ValueError(
                    f"The calibrator {name!r} would take other columns than the rest, or take them in another order. "
                    f"Pass only {listing(columns)}, in that order."
                )
        names = names or tuple(columns)
        if tuple(columns) != names:
            predictions = frames.renamed(predictions, columns, names)
    return frames.as_arrays(predictions, targets, names, per_label=per_label)
