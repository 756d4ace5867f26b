"""pandas, Polars and Arrow data frames, read and written by column name."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, to_numpy
from calibrant.core.errors import listing
from calibrant.inputs.checks import DOZENS
from calibrant.inputs.names import PREDICTION_WORDS, closest, similar_names, words_of
from calibrant.inputs.raters import Raters, Shares, each_target, first_target
from calibrant.inputs.targets.classes import encode_classes, encode_frame_classes
from calibrant.inputs.targets.text import parse_targets

_LIBRARIES = ("pandas", "polars", "pyarrow")


@functools.lru_cache
def _is_library_type(value_type: type) -> bool:
    """Whether `value_type` is, or inherits from, a type of one of `_LIBRARIES`."""
    return any(base.__module__.partition(".")[0] in _LIBRARIES for base in value_type.__mro__)


def _is_native(value: Any) -> bool:
    value_type: type = type(value)
    # Another library's frame must be matched by name or rejected, although NumPy could read it by position.
    return _is_library_type(value_type) or (hasattr(value_type, "columns") and hasattr(value_type, "__array__"))


def _is_record_batch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyarrow"), "RecordBatch", ()))


def _wrapped(value: Any) -> Any:
    """Wrapping takes longer than a small AUC, so names and kinds are found without it."""
    if not _is_native(value):
        return None
    import narwhals

    if _is_record_batch(value):
        value = sys.modules["pyarrow"].Table.from_batches([value])
    wrapped = narwhals.from_native(value, pass_through=True, allow_series=True, eager_only=True)
    if wrapped is value and is_frame(value):
        raise ValueError(
            f"A {type(value).__module__.partition('.')[0]} {type(value).__name__} is not supported. "
            "Collect it into a pandas or Polars data frame, or an Arrow table."
        )
    return None if wrapped is value else wrapped


def is_frame(value: Any) -> bool:
    """Named columns: a data frame, or a dict of columns."""
    return isinstance(value, Mapping) or (hasattr(type(value), "columns") and _is_native(value))


def _is_pandas_frame(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _create_pandas_frame(template: Any, data: Any, columns: Any = None) -> Any:
    """Return `data` with `template`'s index, in the type that pandas' own operations on `template` return."""
    # `_constructor` is pandas' documented hook for subclasses, whose `__init__` may take other arguments.
    return template._constructor(data, index=template.index, columns=columns, copy=False)


def _columns(frame: Any) -> dict[str, Any]:
    if isinstance(frame, Mapping):
        return {str(name): column for name, column in frame.items()}
    return {str(column.name): column for column in _wrapped(frame).iter_columns()}


def column_names(frame: Any) -> list[str]:
    if isinstance(frame, Mapping):
        return list(map(str, frame))
    return list(map(str, frame.columns.tolist() if _is_pandas_frame(frame) else _wrapped(frame).columns))


def has_columns(frame: Any, names: Sequence[str]) -> bool:
    available = column_names(frame)
    return set(names) <= set(available) or len(similar_names(names, available)) == len(names)


def score_columns(
    frame: Any, names: Sequence[str] | None, argument: str = "predictions", remembered: Sequence[str] = ()
) -> list[str]:
    """The columns that hold the scores of these labels or classes: as `remembered` from a fit on files, or by name."""
    columns = functools.cache(lambda: _columns(frame))

    def values_of(column: str) -> Array:
        own = columns()[column]
        return to_numpy(own.to_numpy() if hasattr(own, "to_numpy") else own)

    def holds_scores(column: str) -> bool:
        """Beside its scores, a column of zeros and ones is a copy of the target."""
        return bool((values := values_of(column)).dtype.kind == "f" and (values > np.floor(values)).any())

    def is_binary(column: str) -> bool:
        return bool(np.isin(values_of(column), (0, 1)).all())

    available = column_names(frame)
    if remembered and set(remembered) <= set(available) and any(map(holds_scores, remembered)):
        return list(remembered)
    matched = _matching_columns(frame, names, argument, holds_scores)
    others = set(available) - set(matched)
    is_doubtful = others and set(matched) <= set(available) and len(columns()[matched[0]]) >= DOZENS
    if is_doubtful and all(map(is_binary, matched)) and any(map(holds_scores, others)):
        raise ValueError(
            f"{listing(matched)} of {argument} hold only 0 and 1, like targets. Pass only the score columns."
        )
    return matched


def target_columns(frame: Any, names: Sequence[str] | None, argument: str = "targets") -> list[str]:
    """The columns that hold the targets of these labels; without `names`, all."""
    return _matching_columns(frame, names, argument, lambda column: not PREDICTION_WORDS & set(words_of(column)))


def names_of_labels(scores: Any, targets: Any) -> tuple[str, ...]:
    """One name for each column of the scores: that of its target, if the targets have named columns too."""
    names = column_names(scores if is_frame(scores) else targets)
    if is_frame(scores) and is_frame(targets) and has_columns(targets, names):
        return tuple(target_columns(targets, names))
    return tuple(names)


def _matching_columns(
    frame: Any, names: Sequence[str] | None, argument: str, is_preferred: Callable[[str], bool]
) -> list[str]:
    """A name without a match is left as it is, for `read_columns` to report."""
    available = column_names(frame)
    if not names or list(names) == available:
        return available
    similar, matched = similar_names(names, available), []
    own_columns = set(names)
    for name in names:
        # The column of another label, such as pred_x beside x, is not a candidate.
        found = [at for at in similar.get(name, ()) if available[at] == name or available[at] not in own_columns]
        if len(found) > 1:
            found = closest(name, [at for at in found if is_preferred(available[at])] or found, available)
        if len(found) > 1:
            several = listing(available[at] for at in found)
            raise ValueError(f"{argument} has several columns for {name!r}: {several}. Pass only one of them.")
        matched.append(available[found[0]] if found else name)
    if repeated := [column for column, count in Counter(matched).items() if count > 1]:
        raise ValueError(f"Several labels match the column {listing(repeated)} of {argument}. Pass only one for each.")
    return matched


def read_columns(frame: Any, names: Sequence[str], argument: str, *, parse_text: bool = False) -> Array:
    """The named columns as one (columns, rows) array. Nulls become NaN; `parse_text` converts "Yes" and "No"."""
    available = column_names(frame)
    if missing := set(names) - set(available):
        raise ValueError(f"{argument} lacks the columns {listing(sorted(missing))}; it has {listing(available)}.")
    if not names:
        raise ValueError(f"{argument} has no column.")
    # A pandas frame of numbers is often one NumPy block, which saves a call and a copy for each column.
    if _is_pandas_frame(frame) and available == list(names) and (block := frame.to_numpy()).dtype.kind in "biuf":
        return block.T
    columns = _columns(frame)
    if parse_text:
        columns = {name: parse_targets(columns[name], f"{argument}[{name!r}]") for name in names}
    arrays = [_numbers(columns[name], f"Column {name!r} of {argument}") for name in names]
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 1:
        raise ValueError(
            f"The columns of {argument} must be flat and of one length, but have {listing(a.shape for a in arrays)}."
        )
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def _numbers(column: Any, what: str) -> Array:
    values = to_numpy(column.to_numpy() if hasattr(column, "to_numpy") else column)
    if values.dtype.kind in "biuf":
        return values
    try:
        nulls = column.is_null().to_numpy() if hasattr(column, "is_null") else np.zeros(len(values), bool)
        if any(isinstance(value, str) for value in values[~nulls][:1]):
            raise ValueError
        return np.where(nulls, np.nan, values).astype(np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{what} must hold numbers, but has {values[0]!r}. Pass only the columns to be used."
        ) from error


def with_columns(frame: Any, names: Sequence[str], values: Array) -> Any:
    """A copy of `frame`, with its index and other columns, in which `names` hold the rows of `values`."""
    new = dict(zip(names, values, strict=True))
    if isinstance(frame, Mapping):
        return {name: new.get(str(name), column) for name, column in frame.items()}
    if _is_pandas_frame(frame):
        # narwhals would insert the columns one by one, which takes pandas a second for a thousand.
        if column_names(frame) == list(names):
            return _create_pandas_frame(frame, values.T, frame.columns)
        columns = {name: new[str(name)] if str(name) in new else frame[name].array for name in frame.columns}
        return _create_pandas_frame(frame, columns).copy()
    import narwhals

    wrapped = _wrapped(frame)
    added = narwhals.from_dict(new, backend=wrapped.implementation)
    others = [wrapped.drop(*names)] if len(names) < len(wrapped.columns) else []
    result = narwhals.concat([*others, added], how="horizontal")[:, wrapped.columns].to_native()
    if _is_record_batch(frame):
        return frame.from_arrays([column.combine_chunks() for column in result.columns], schema=result.schema)
    return result


def renamed(frame: Any, columns: Sequence[str], names: Sequence[str]) -> Any:
    """Only these columns, under other names. A pandas frame keeps its index, by which its rows are checked."""
    values = read_columns(frame, columns, "predictions")
    if _is_pandas_frame(frame):
        return _create_pandas_frame(frame, values.T, list(names))
    return dict(zip(names, values, strict=True))


def series_name(value: Any) -> str | None:
    """The name of a pandas or Polars series, if that is what `value` is."""
    name = getattr(value, "name", None) if _is_native(value) else None
    return None if name in (None, "") else str(name)


def like_series(original: Any, values: Array, name: str | None = None) -> Any:
    """`values` as a series of `original`'s library and index, if that is a series or a frame."""
    wrapped = _wrapped(original)
    if wrapped is None:
        return values
    name = getattr(wrapped, "name", None) if name is None and not hasattr(wrapped, "columns") else name
    if hasattr(original, "iloc"):
        return wrapped.implementation.to_native_namespace().Series(values, index=original.index, name=name)
    import narwhals

    return narwhals.new_series(name or "", values, backend=wrapped.implementation).to_native()


def check_same_rows(first: Any, second: Any) -> None:
    """Rows are paired by position, so refuse two pandas objects whose indexes show another order."""
    both = hasattr(first, "iloc") and hasattr(second, "iloc") and len(first) == len(second)
    if both and not first.index.equals(second.index) and first.index.isin(second.index).all():
        raise ValueError(
            "Two pandas inputs have the same index in different orders. Align them with "
            ".loc[...], or drop the index with .reset_index(drop=True) if the rows already match."
        )


def class_columns(predictions: Any, targets: Any, names: Sequence[str] | None) -> tuple[Any, Any]:
    """Arrays for a data frame with a column for each class, and for targets that may be class names."""
    if not is_frame(predictions):
        return predictions, each_target(functools.partial(encode_classes, predictions, class_names=names), targets)
    if isinstance(targets, Raters | Shares):
        return as_arrays(predictions, targets, names, per_label=False)[:2]
    columns = score_columns(predictions, names)
    check_same_rows(predictions, targets)
    values = read_columns(predictions, columns, "predictions").T
    return values, None if targets is None else encode_frame_classes(values, targets, names or columns)


def as_arrays(
    predictions: Any, targets: Any, names: Sequence[str] | None, *, per_label: bool
) -> tuple[Any, Any, tuple[str, ...] | None]:
    """Rows-first arrays in place of any data frames, with the names of their columns."""
    if isinstance(targets, Raters | Shares):
        # Shares have a column for each class, as yes/no labels do.
        of_one = functools.partial(as_arrays, predictions, per_label=per_label or isinstance(targets, Shares))
        values, _, names = of_one(first_target(targets), names)
        return values, each_target(lambda one: of_one(one, names)[1], targets), names
    check_same_rows(predictions, targets)
    if not (is_frame(predictions) or is_frame(targets)):
        targets = parse_targets(targets) if per_label else encode_classes(predictions, targets, names)
        return predictions, targets, None if names is None else tuple(names)
    names = tuple(names or names_of_labels(predictions, targets))
    if not per_label:
        return *class_columns(predictions, targets, names), names
    if is_frame(targets):
        own = column_names(targets)
        columns = own if len(own) == len(names) == 1 else target_columns(targets, names)
        targets = read_columns(targets, columns, "targets", parse_text=True).T
    if is_frame(predictions):
        predictions = read_columns(predictions, score_columns(predictions, names), "predictions").T
    return predictions, parse_targets(targets), names
