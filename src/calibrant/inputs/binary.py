"""One binary model's output comes as one score, or as a column for each of its two classes. Both are accepted."""

from typing import Any

import numpy as np

from calibrant.backend.arrays import (
    as_array,
    beside,
    cast,
    exact_float,
    is_in_graph,
    is_tensor,
    namespace,
    to_numpy,
)
from calibrant.backend.shortcuts import filled_like
from calibrant.backend.tails import within_unit_range
from calibrant.core.errors import check_choice
from calibrant.inputs import frames
from calibrant.inputs.cases import Case
from calibrant.inputs.checks import DOZENS, TOLERANCE, check_unit_range, looks_like_probabilities, unexplained_sum
from calibrant.inputs.names import bare_name
from calibrant.inputs.raters import first_target
from calibrant.inputs.streams import is_stream


def two_channel_from_binary(scores: Any, input_type: str = "logits") -> Any:
    """Make `[0, z]` from logits, or `[1 - p, p]` from probabilities, of shape `(B, 1, *spatial)`.

    >>> two_channel_from_binary([[0.25]], input_type="probs").tolist()
    [[0.75, 0.25]]
    """
    check_choice("input_type", input_type, ("logits", "probs"))
    # A tensor stays one, so that this step can be part of a traced graph.
    values = scores if is_tensor(scores) else as_array(scores, "scores")
    if values.ndim < 2 or values.shape[1] != 1:
        raise ValueError(f"scores must have shape (B, 1, *spatial), but has {tuple(values.shape)}.")
    xp, values = namespace(values), cast(values, exact_float(values))
    if input_type == "probs":
        if not is_in_graph(scores) and bool((outside := (values < -TOLERANCE) | (values > 1 + TOLERANCE)).any()):
            worst = float(values[outside][0])
            raise ValueError(f"scores must lie in [0, 1] for input_type='probs', but has {worst:g}.")
        values = within_unit_range(values)
    return xp.concat([filled_like(values, 0) if input_type == "logits" else 1 - values, values], axis=1)


def is_one_column(values: Any) -> bool:
    return len(_shape_of(values)) == 1


def is_two_columns(values: Any) -> bool:
    """An (N, 2) array, or a data frame whose two columns are named for the classes 0 and 1."""
    return bool(_class_columns(values)) if frames.is_frame(values) else _shape_of(values)[1:] == (2,)


def are_two_classes(predictions: Any, targets: Any) -> bool:
    return is_two_columns(predictions) and is_one_column(first_target(targets))


def as_two_columns(predictions: Any, input_type: str) -> Any:
    """(N,) scores as (N, 2). Anything else stays as it is."""
    if not is_one_column(predictions):
        return predictions
    scores = predictions.detach() if is_tensor(predictions) else as_array(predictions, "predictions")
    return two_channel_from_binary(scores[:, None], input_type)


def as_one_column(predictions: Any, input_type: str | None, argument: str = "predictions") -> Any:
    """The second class's probability, or its score less the first's. With no `input_type`, the values tell which."""
    if frames.is_frame(predictions):
        values = frames.read_columns(predictions, _class_columns(predictions), argument).T
        return frames.like_series(predictions, as_one_column(values, input_type, argument))
    values = predictions.detach() if is_tensor(predictions) else as_array(predictions, argument)
    values = cast(values, exact_float(values))
    are_in_unit_range = looks_like_probabilities(values)
    known = to_numpy(values[(values == values).all(1)]).T
    sum_to_one = are_in_unit_range and (not known.size or unexplained_sum(known) is None)
    if input_type == "logits" and sum_to_one and known.shape[1] >= DOZENS:
        raise ValueError(f"input_type is 'logits', but each row of {argument} sums to 1, so it holds probabilities.")
    if input_type in ("logits", "scores") or (input_type is None and not are_in_unit_range):
        return values[:, 1] - values[:, 0]
    if are_in_unit_range and not sum_to_one:
        raise ValueError(
            f"{argument} has two columns of probabilities that do not sum to 1, so they are two labels and not one "
            "binary model's two classes. Pass one column, or targets for both."
        )
    if known.size:
        check_unit_range(float(known.min()), float(known.max()), argument)
    return values[:, 1]


def like_two_columns(original: Any, probs: Any, mask: Any) -> Any:
    """The probabilities of both classes, in the form of `original`. Masked rows are zero in both."""
    both = as_two_columns(probs, "probs")
    if mask is not None:
        both = both * beside(to_numpy(mask)[:, None] != 0, both)
    return frames.with_columns(original, _class_columns(original), both.T) if frames.is_frame(original) else both


def _class_columns(frame: Any) -> list[str]:
    by_class = {bare_name(name): name for name in frames.column_names(frame)}
    has_both = by_class.keys() == {"0", "1"} and len(frames.column_names(frame)) == 2
    return [by_class["0"], by_class["1"]] if has_both else []


def _shape_of(values: Any) -> tuple[int, ...]:
    """That of one array. Anything else has none."""
    if values is None or frames.is_frame(values) or isinstance(values, Case) or is_stream(values):
        return ()
    return tuple(values.shape if hasattr(values, "shape") else np.asarray(values, object).shape)
