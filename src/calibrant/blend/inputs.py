"""Several models' scores for the same rows, however they were passed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_array, is_tensor, move, to_numpy
from calibrant.backend.softmax import normalised_exp, shifted
from calibrant.blend.masking import MASK_SCORE, find_masked_cells, format_exclusion, is_finite_floor, is_logit_scale
from calibrant.core.errors import about, listing, warn
from calibrant.core.limits import MAX_MODELS, check_classes
from calibrant.engine.duplicates import group_duplicate_rows
from calibrant.inputs import frames
from calibrant.inputs.checks import check_scores, looks_like_probabilities
from calibrant.inputs.targets.classes import encode_classes, encode_frame_classes
from calibrant.inputs.targets.text import parse_targets
from calibrant.labels.reading import LabelReader, read_table, score_rows, target_rows
from calibrant.labels.table import MISSING, LabelTable

# Rows are compared in at most this many score columns, spread over the models and labels, to find duplicates.
_MAX_COMPARED_COLUMNS = 16


@dataclass(frozen=True, eq=False)
class ModelScores:
    names: tuple[str, ...]
    labels: tuple[str, ...] | None
    scores: Sequence[Array]  # (L, N) for each model
    # What the caller passed for one model, which the output is to resemble.
    example: Any

    def softmaxed(self, names: Collection[str]) -> ModelScores:
        """With these models' logits as probabilities. A row's logits have an offset that ranks must not see."""
        pairs = zip(self.names, self.scores, strict=True)
        return replace(self, scores=[normalised_exp(shifted(checked(n, s))) if n in names else s for n, s in pairs])

    def with_scores(self, scores: Sequence[Array]) -> ModelScores:
        return replace(self, scores=scores)

    def rows(self, chosen: Array) -> ModelScores:
        return self.with_scores([scores[:, chosen] for scores in self.scores])

    def find_masked_cells(self, logit_models: Collection[str], *, one_of_k: bool) -> Array | None:
        """Return an (L, n) mask of the cells that every model masks, or None. Call it after `softmaxed`."""
        return find_masked_cells(self.names, self.scores, logit_models, one_of_k=one_of_k)

    def like_column(self, values: Array) -> Any:
        """One value a row."""
        if is_tensor(self.example):
            return move(values, self.example.device)
        return frames.like_series(self.example, values)

    def like_input(self, probs: Array) -> Any:
        if self.labels and frames.is_frame(self.example) and frames.has_columns(self.example, self.labels):
            return frames.with_columns(self.example, frames.score_columns(self.example, self.labels), probs)
        flat = len(probs) == 1 and (frames.is_frame(self.example) or as_array(self.example, "scores").ndim == 1)
        result = probs[0] if flat else np.ascontiguousarray(probs.T)
        return (
            move(result, self.example.device) if is_tensor(self.example) else frames.like_series(self.example, result)
        )


def read_models(
    predictions: Any, names: tuple[str, ...] | None = None, labels: tuple[str, ...] | None = None
) -> ModelScores:
    """`names` and `labels` are the fitted ones, to which named input is matched."""
    if isinstance(predictions, Mapping):
        given = {str(name): values for name, values in predictions.items()}
        names = names or tuple(given)
        if not given or set(given) != set(names):
            odd = listing(sorted(set(given) ^ set(names)))
            raise ValueError(f"The blend has the models {listing(names)}, but these are on one side only: {odd}.")
        example = given[names[0]]
        labels = labels or next(
            (tuple(frames.column_names(one)) for one in given.values() if frames.is_frame(one)), None
        )
        scores = []
        for name in names:
            with about(f"model {name!r}"):
                frames.check_same_rows(example, given[name])
                if not frames.is_frame(given[name]) and as_array(given[name], "scores").ndim > 2:
                    raise ValueError(f"scores must be (N,) or (N, L), but has shape {tuple(given[name].shape)}.")
                scores.append(score_rows(given[name], labels, "scores"))
    elif frames.is_frame(predictions):
        names, example = names or tuple(frames.column_names(predictions)), predictions
        scores = [frames.read_columns(predictions, [name], "predictions") for name in names]
    elif _is_list_of_models(predictions):
        raise ValueError("predictions is a list of models. Pass a dict from each model's name to its scores.")
    else:
        array = as_array(predictions, "predictions")
        if array.ndim != 2 or not array.shape[1] or (names and array.shape[1] != len(names)):
            raise ValueError(
                f"predictions must be a dict of models, a data frame, or (N, {len(names) if names else 'M'}) with a "
                f"column for each model, but has shape {tuple(array.shape)}."
            )
        names = names or tuple(f"model_{index}" for index in range(array.shape[1]))
        example, scores = predictions[:, 0] if is_tensor(predictions) else array[:, 0], list(to_numpy(array).T[:, None])
    if len(names) > MAX_MODELS:
        raise ValueError(f"predictions has {len(names):,} models, past the limit of {MAX_MODELS:,}.")
    check_classes(len(scores[0]))
    for name, values in zip(names, scores, strict=True):
        if values.shape != scores[0].shape:
            raise ValueError(
                f"model {name!r} has (rows, labels) {values.shape[::-1]}, but {names[0]!r} has {scores[0].shape[::-1]}."
            )
    return ModelScores(names, labels, scores, example)


def _is_list_of_models(predictions: Any) -> bool:
    """Its first entry is too long to be a row."""
    first = predictions[0] if isinstance(predictions, list | tuple) and predictions else None
    return getattr(first, "ndim", 0) > 0 and len(predictions[0]) > MAX_MODELS


def checked(name: str, scores: Array) -> Array:
    """One model's scores of one label, contiguous, in float64 and finite: `-inf` becomes `MASK_SCORE`."""
    values = np.ascontiguousarray(scores, np.float64)
    if values.size and check_scores(values, f"model {name!r}")[0] < MASK_SCORE:
        return np.maximum(values, MASK_SCORE)
    return values


def read_labelled(
    models: ModelScores, targets: Any, groups: Any, ignore_index: int
) -> tuple[ModelScores, LabelTable, dict[str, Any]]:
    """Return the models, the targets, and the fields of a `ModelsMap` together with "excluded_count" for its verdict.

    The models have their labels' names, and a softmax where they need one.
    """
    count, rows = models.scores[0].shape
    if not rows:
        raise ValueError("predictions has no row.")
    table, one_of_k = _read_targets(models, targets, groups, ignore_index)
    if count > 1 and models.labels is None and frames.is_frame(targets):
        models = replace(models, labels=tuple(frames.column_names(targets)))
    if groups is None:
        table = replace(table, units=_group_duplicates(models, table))
    input_scores = models.scores
    pairs = zip(models.names, input_scores, strict=True)
    if one_of_k:
        logit_models = tuple(name for name, scores in pairs if not looks_like_probabilities(scores))
        models = models.softmaxed(logit_models)
    else:
        logit_models = tuple(name for name, scores in pairs if is_logit_scale(scores))
    has_finite_floor = False
    excluded_count = 0
    is_masked = models.find_masked_cells(logit_models, one_of_k=one_of_k)
    if is_masked is not None:
        is_positive = table.targets == 1
        is_masked_target = is_masked & is_positive
        has_finite_floor = is_finite_floor(input_scores, is_masked_target, int(is_positive.sum()))
        if is_masked_target.any() and not has_finite_floor:
            excluded_count = int(is_masked_target.sum())
            table = _exclude_targets(table, is_masked_target, one_of_k=one_of_k)
    fields: dict[str, Any] = {"classes": count, "names": models.labels, "models": models.names}
    fields |= {"one_of_k": one_of_k, "logit_models": logit_models, "has_finite_floor": has_finite_floor}
    return models, table, fields | {"excluded_count": excluded_count}


def _group_duplicates(models: ModelScores, table: LabelTable) -> Array | None:
    columns = [column for scores in models.scores for column in scores]
    indices = np.linspace(0, len(columns) - 1, min(len(columns), _MAX_COMPARED_COLUMNS)).astype(int)
    return group_duplicate_rows(np.stack([columns[index] for index in indices]), table.targets)


def _exclude_targets(table: LabelTable, is_masked_target: Array, *, one_of_k: bool) -> LabelTable:
    """Mark a target as missing if every model masks it. Its loss is infinite for any weights, so it informs none."""
    warn(format_exclusion(int(is_masked_target.sum())))
    is_excluded = is_masked_target.any(axis=0) if one_of_k else is_masked_target
    return replace(table, targets=np.where(is_excluded, np.int8(MISSING), table.targets))


def _read_targets(models: ModelScores, targets: Any, groups: Any, ignore_index: int) -> tuple[LabelTable, bool]:
    """A table of the targets, with no scores yet, and whether they are one of K classes."""
    count, rows = models.scores[0].shape
    frames.check_same_rows(models.example, targets)
    one_of_k = count > 1 and not frames.is_frame(targets) and to_numpy(targets).ndim == 1
    if one_of_k:
        encode = encode_frame_classes if models.labels else encode_classes
        classes = to_numpy(as_array(encode(models.scores[0].T, targets, models.labels or ()), "targets"))
        missing = np.isin(classes, (ignore_index, -100)) | (classes != classes)
        if (unknown := ~np.isin(classes, np.arange(count)) & ~missing).any():
            raise ValueError(f"targets has the value {classes[unknown][0]:g}, but the models have {count} classes.")
        targets, ignore_index = np.where(missing[:, None], np.int8(-100), classes[:, None] == np.arange(count)), -100
    elif frames.is_frame(targets):
        targets = target_rows(targets, models.labels if count > 1 else None, "targets").T
    blank = np.zeros((count, rows), np.float32).T
    return read_table(
        blank, as_array(parse_targets(targets), "targets"), LabelReader(ignore_index, models.labels), groups=groups
    ), one_of_k
