"""A table for each model: lined up by id for a blend, and a submission written from them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant.backend.arrays import Array
from calibrant.core.atomic import StrPath, replacing
from calibrant.core.errors import listing
from calibrant.core.progress import LOG, track
from calibrant.fitted.estimator import fitted_map
from calibrant.io.formats.suffixes import check_table_output, table_name
from calibrant.io.formats.table_files import write_cells
from calibrant.io.tables.columns import Column
from calibrant.io.tables.fitted import columns_for
from calibrant.io.tables.ids import join, joined_texts, possible_ids
from calibrant.io.tables.reading import NamedScores, Scores, missing_values, read_schema
from calibrant.io.tables.schema import Choices, Schema, infer_schema
from calibrant.io.tables.scores import possible_scores, real_scores
from calibrant.io.tables.table import Table, TableOpener, names_of
from calibrant.io.writing.outputs import check_not_labels, check_outputs

_ROLE = r"(oof|test|val|valid|validation|train|sub|submission|pred|preds|predictions|new)"


@dataclass(frozen=True, eq=False)
class BlendFiles:
    """`predictions` and `targets` are what a blend takes, with rows in the order of the first file."""

    predictions: NamedScores
    targets: Any
    groups: Array | None
    target: str | None
    ids: Sequence[Column]


def model_names(paths: Sequence[StrPath], known: Collection[str] = ()) -> dict[str, Path]:
    """A model is named by its file, less words such as `oof` and `test`; or by its folder, if that leaves nothing.

    A name becomes a `known` one from which it differs only in such words, as `lgb_test_v1` does from `lgb_oof_v1`.
    """
    roles = re.compile(rf"^({_ROLE}([\W_]+|$))+|([\W_]+{_ROLE})+$", re.IGNORECASE)
    names = [roles.sub("", table_name(path)) for path in paths]
    if not all(names) or len(set(names)) == 1 < len(names):
        names = [
            name if len(set(names)) > 1 and name else Path(path).absolute().parent.name
            for name, path in zip(names, paths, strict=True)
        ]
    names = [name if name in known else _known_spelling(name, known) for name in names]
    if repeated := [str(path) for name, path in zip(names, paths, strict=True) if names.count(name) > 1]:
        raise ValueError(f"These files give the same model name: {listing(repeated)}. Rename one.")
    return dict(zip(names, map(Path, paths), strict=True))


def _known_spelling(name: str, known: Collection[str]) -> str:
    def bare(text: str) -> list[str]:
        return [word for word in re.split(r"[\W_]+", text) if not re.fullmatch(_ROLE, word, re.IGNORECASE)]

    alike = [other for other in known if bare(other) == bare(name)]
    return alike[0] if len(alike) == 1 else name


def check_same_models(found: Collection[str], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in found]:
        raise ValueError(
            f"There is no file for the model {listing(missing)}. "
            f"A model is named by its file, and these give {listing(found)}."
        )
    if extra := [name for name in found if name not in names]:
        raise ValueError(f"The blend has {listing(names, 20)}, but there is an unknown model {listing(extra)}.")


def read_blend(
    files: Sequence[StrPath],
    labels: StrPath | None = None,
    *,
    id: str | Sequence[str] | None = None,
    target: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    groups: str | None = None,
    positive: str | None = None,
    missing: Sequence[str] = (),
    ignore_index: int = -100,
    delimiter: str | None = None,
    sheet: str | None = None,
) -> BlendFiles:
    """Read a table for each model, or one table with a column for each. The options are those of `read_scores`.

    `labels` may be one of the files. With `target` and no `labels`, it is the first file that has that column.
    """
    opener = TableOpener([*files, *filter(None, [labels])], delimiter, sheet)
    first = opener.open(files[0])
    sources = [labels] if labels else files if target else []
    tables = (first if first.path.samefile(path) else opener.open(path, are_labels=True) for path in sources)
    wanted = target if isinstance(target, str) else next(iter(target or ()), "")
    right = next((table for table in tables if labels or table.get(wanted)), None)
    found: Scores | None = None
    if right is None:
        if target or groups or positive or missing:
            raise ValueError("target=NAME, groups=COLUMN and positive=VALUE need labels, but no file has them.")
        scores = first.find(columns, "columns") if columns else real_scores(possible_scores(first))
        if not scores:
            raise ValueError(f"{first.path} has no column of scores. It has {names_of(first.columns)}.")
        names, ids = [column.name for column in scores], _ids(first, id)
    else:
        choices = Choices(
            id, target, columns, groups, positive, missing_values(missing, ignore_index), are_models=len(files) == 1
        )
        schema = infer_schema(first, right, choices)
        input_type = _infer_input_type(first, schema)
        # Without probabilities, several 0/1 columns are binary labels even if they are one-hot.
        per_label = True if schema.classes is None and input_type != "probs" else None
        found = read_schema(first, right, schema, choices, per_label, input_type)
        LOG.info(f"Read {found.description}.")
        scores, names, ids = list(schema.names), list(found.predictions), schema.join.left or _ids(first, id)
    if len(files) == 1 < len(scores):
        predictions = NamedScores(zip(names, first.scores(scores), strict=True))
    else:
        predictions = _of_each_file(model_names(files), first, names, scores, id, columns, opener)
    if found is None:
        return BlendFiles(predictions, None, None, names[0] if len(names) == 1 else None, ids)
    predictions.hints = found.predictions.hints
    return BlendFiles(predictions, found.targets, found.groups, found.target, ids)


def read_for(
    blend: Any,
    files: Sequence[StrPath],
    *,
    id: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    delimiter: str | None = None,
    sheet: str | None = None,
) -> BlendFiles:
    """New tables for a fitted blend."""
    opener = TableOpener(files, delimiter, sheet)
    fitted, first = fitted_map(blend), opener.open(files[0])
    if len(files) == 1 < len(fitted.models) and (columns or all(map(first.get, fitted.models))):
        values = first.scores(columns_for(first, fitted.models, columns or fitted.models, ()))
        return BlendFiles(NamedScores(zip(fitted.models, values, strict=True)), None, None, None, _ids(first, id))
    check_same_models(model_names(files, fitted.models), fitted.models)
    count = fitted.classes
    names = fitted.names or ([fitted.target or "prediction"] if count == 1 else list(map(str, range(count))))
    scores = columns_for(first, names, columns, fitted.hints.get("columns", ()), any_name=True)
    predictions = _of_each_file(model_names(files, fitted.models), first, names, scores, id, columns, opener)
    return BlendFiles(predictions, None, None, None, _ids(first, id))


def write_blend(
    blend: Any, files: Sequence[StrPath] | BlendFiles, output: StrPath, *, decisions: bool = False, **options: Any
) -> None:
    """Blend one table for each model, and write the id and a column named like the target (or one for each label).

    With `decisions`, it writes 0 and 1 by the blend's thresholds or, for classes, the top one's name.
    The options are `id`, `columns`, `delimiter` and `sheet`, as in `read_scores`.
    """
    if decisions and not hasattr(blend, "predict"):
        raise ValueError("A RankBlend has no thresholds, so decisions=True needs a Blend.")
    check_table_output(output)
    check_outputs([output], () if isinstance(files, BlendFiles) else files)
    check_not_labels([output], blend)
    data = files if isinstance(files, BlendFiles) else read_for(blend, files, **options)
    fitted, values = fitted_map(blend), (blend.predict if decisions else blend.transform)(data.predictions)
    if decisions and fitted.one_of_k and fitted.names:
        values = np.array(fitted.names)[values]
    new = values if isinstance(values, dict) else {fitted.target or "prediction": np.asarray(values)}
    table = pa.table([*(column.cells for column in data.ids), *new.values()], [*(c.name for c in data.ids), *new])
    with replacing(output) as partial:
        write_cells(table, partial)


def _infer_input_type(table: Table, schema: Schema) -> str:
    """Return the input type to report. Binary scores may be on any scale, but only logits contain `-inf`."""
    if all(column.is_probability for column in schema.names):
        return "probs"
    if schema.classes is not None or any(np.isneginf(scores).any() for scores in table.scores(list(schema.names))):
        return "logits"
    return "scores"


def _ids(table: Table, id: str | Sequence[str] | None) -> Sequence[Column]:
    return possible_ids(table)[:1] if id in (None, "none") else join(table, table, id).left


def _of_each_file(
    paths: dict[str, Path],
    first: Table,
    names: Sequence[str],
    scores: Sequence[Column],
    id: str | Sequence[str] | None,
    columns: Sequence[str] | None,
    opener: TableOpener,
) -> NamedScores:
    """Each model's scores in the row order of the first file, whose own are `scores`."""
    predictions = NamedScores()
    for model, path in track(paths.items(), "Reading models", len(paths)):
        if not predictions:
            values = first.scores(scores)
        else:
            table = opener.open(path)
            joined = join(first, table, id)
            if table.size > first.size:
                extra = np.delete(joined_texts(joined.right).to_numpy(), joined.rows)
                raise ValueError(f"{len(extra):,} ids of {path} are not in {first.path}: {listing(extra[:5])}.")
            own = columns_for(table, names, columns, [column.name for column in scores], any_name=True)
            values = [numbers[joined.rows] for numbers in table.scores(own)]
        predictions[model] = values[0] if len(names) == 1 else dict(zip(names, values, strict=True))
    return predictions
