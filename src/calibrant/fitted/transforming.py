"""`transform` for any kind of input: what comes out is of the kind and layout that went in."""

from collections.abc import Iterator, Sequence
from typing import Any

from calibrant.backend.arrays import Array, as_array, is_tensor, move
from calibrant.fitted.applying import apply_to_batches
from calibrant.fitted.maps import TileFunction, TileMap
from calibrant.inputs import frames
from calibrant.inputs.batches import Batch, BatchReader
from calibrant.inputs.binary import as_two_columns, is_one_column
from calibrant.inputs.cases import Case, StackedCases
from calibrant.inputs.streams import as_items, is_stream, predictions_of


def transform_input(
    fitted: TileMap,
    predictions: Any,
    mask: Any,
    device: Any,
    function: TileFunction | None = None,
    dtype: str = "float32",
    *,
    images: Any = None,
) -> Any:
    """`apply_to_batch` for an array, a data frame or a Case, for each of a list, or lazily for a stream."""
    if frames.is_frame(predictions):
        names = fitted.columns_in(predictions)
        values = frames.read_columns(predictions, names, "predictions").T
        return frames.with_columns(predictions, names, transform_input(fitted, values, mask, device, function, dtype).T)
    if fitted.classes == 2 and not fitted.per_label and is_one_column(predictions):
        both = transform_input(fitted, as_two_columns(predictions, fitted.input_type), mask, device, function, dtype)
        # Logits mean something only against each other.
        second = both[:, 1] if function is None else both[:, 1] - both[:, 0]
        return frames.like_series(predictions, second)
    reader = BatchReader(fitted.per_label, labelled=False)

    def of_items(items: Sequence[Any]) -> list[Array]:
        batches = [reader.batch(item, position) for position, item in enumerate(items)]
        outputs = apply_to_batches(fitted, batches, device, function, dtype)
        return [_like_item(*each, per_label=fitted.per_label) for each in zip(outputs, batches, items, strict=True)]

    items = as_items(predictions, mask=mask, images=images)
    if not isinstance(items, list | tuple):
        return (of_items([item])[0] for item in items)
    return of_items(items) if is_stream(predictions) else frames.like_series(predictions, of_items(items)[0])


def top_classes(fitted: TileMap, predictions: Any, mask: Any, device: Any, images: Any) -> Any:
    """The index of each voxel's most probable class, in the form that targets have. Masked voxels are zero."""
    values = predictions
    if frames.is_frame(predictions):
        values = frames.read_columns(predictions, fitted.columns_in(predictions), "predictions").T
    items = as_items(as_two_columns(values, fitted.input_type), mask=mask, images=images)

    def of_item(item: Any) -> Array:
        has_batch_axis = isinstance(item, StackedCases) or not isinstance(item, Case)
        probs = transform_input(fitted, [item if isinstance(item, Case) else _as_batch(item)], None, device)[0]
        return probs.argmax(int(has_batch_axis))

    if not isinstance(items, list | tuple):
        return map(of_item, items)
    return list(map(of_item, items)) if is_stream(values) else frames.like_series(predictions, of_item(items[0]))


def _as_batch(item: Any) -> tuple[Any, ...]:
    first, *others = item if isinstance(item, tuple | list) else (item,)
    return (first if is_tensor(first) else as_array(first, "predictions"), *others)


def check_readable_twice(predictions: Any) -> None:
    if isinstance(predictions, Iterator):
        raise ValueError("fit_transform reads predictions twice, so it cannot take a generator. Pass a list.")


def _like_item(out: Array, batch: Batch, item: Any, *, per_label: bool) -> Array:
    given, out = predictions_of(item), batch.as_given(out)
    if is_tensor(given):
        out = move(out, given.device)
    if isinstance(item, Case) and not isinstance(item, StackedCases):
        out = out[0]
    elif per_label and _is_flat(given):
        out = out[:, 0]
    return _with_metadata(out, given)


def _with_metadata(out: Array, given: Any) -> Array:
    """MONAI's MetaTensor keeps its affine and history, which hold as long as the shape does."""
    if is_tensor(given) and hasattr(given, "copy_meta_from") and out.shape == given.shape:
        return type(given)(out).copy_meta_from(given)
    return out


def _is_flat(values: Any) -> bool:
    return bool(values.ndim == 1) if hasattr(values, "ndim") else not len(values) or not hasattr(values[0], "__len__")
