"""Tell arrays from streams of batches or cases, and make a stream of either."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from calibrant.backend.arrays import is_tensor
from calibrant.inputs.cases import Case, LazyCases, StackedCases
from calibrant.inputs.raters import Raters, Shares, each_target


def is_stream(value: Any) -> bool:
    """Tell an iterable of batches or cases from an array, which may come as nested lists."""
    if isinstance(value, str | os.PathLike):
        raise ValueError(f"predictions is the path {str(value)!r}. Read files with read_cases(predictions, labels).")
    if isinstance(value, list | tuple):
        first = value[0] if value else Case(None)
        if isinstance(first, list | tuple):
            return bool(first) and getattr(first[0], "ndim", 0) >= 1
        return isinstance(first, Case | Mapping) or getattr(first, "ndim", 0) >= 2
    return isinstance(value, Iterable) and not (is_tensor(value) or hasattr(value, "__array__"))


def as_items(
    predictions: Any,
    targets: Any = None,
    mask: Any = None,
    weight: Any = None,
    ignore_index: int | None = None,
    images: Any = None,
) -> Iterable[Any]:
    """The arguments of a call as a stream. A list of arrays is a list of cases, as `np.stack` would take it."""
    others = {"targets": targets, "mask": mask, "sample_weight": weight, "images": images}
    if isinstance(predictions, Case):
        predictions = [predictions]
    if not is_stream(predictions):
        arrays = (predictions, targets, mask, weight)
        return [arrays if images is None else StackedCases(*arrays, image=images)]
    if isinstance(predictions, list | tuple) and predictions and hasattr(predictions[0], "ndim"):
        if isinstance(targets, Raters | Shares):
            targets = each_target(functools.partial(_with_count, "targets", len(predictions)), targets)
            others["targets"] = [each_target(operator.itemgetter(case), targets) for case in range(len(predictions))]
        for name, value in others.items():
            _with_count(name, len(predictions), value)
        columns = [[None] * len(predictions) if value is None else value for value in others.values()]
        return [Case(z, y, mask, weight, image=x) for z, y, mask, weight, x in zip(predictions, *columns, strict=True)]
    for name, value in others.items():
        if value is not None:
            place = "each Case, as image=" if name == "images" else "each batch or Case."
            raise ValueError(f"{name} cannot be passed beside a stream: put it into {place}")
    items: Iterable[Any] = predictions.ignoring(ignore_index) if isinstance(predictions, LazyCases) else predictions
    return items


def _with_count(name: str, count: int, value: Any) -> Any:
    if value is not None and len(value) != count:
        raise ValueError(f"{name} has {len(value)} cases, but predictions has {count}.")
    return value


def predictions_of(item: Any) -> Any:
    """The predictions in one item of a stream, as they were given."""
    if isinstance(item, Case):
        return item.predictions
    return item[0] if isinstance(item, tuple | list) and item else item
