"""For `evaluate` with several calibrators or several models: their names, and their data in one order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.errors import listing
from calibrant.io.labelled import Labelled


def names_of_paths(paths: Sequence[Path], taken: Sequence[str] = ()) -> list[str]:
    """The parts of the paths in which they differ: `unet/logits` and `segformer/logits` give `unet` and `segformer`."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"One file or folder is given twice among {listing(paths)}.")
    stems = [path.absolute().with_name(path.absolute().name.removesuffix(".gz")) for path in paths]
    parts = [(path if path.is_dir() else path.with_suffix("")).parts[::-1] for path in stems]
    for names in zip(*parts, strict=False):
        if len({*names, *taken}) == len(names) + len(taken):
            return list(names)
    return list(map(str, paths))


def as_one_model(predictions: Any) -> Any:
    """`compare` would take a table's dict of columns for several models."""
    if not isinstance(predictions, dict):
        return predictions
    import pyarrow

    return pyarrow.table(predictions)


def in_order_of(first: Labelled, other: Labelled, path: Path) -> Labelled:
    """Each table has its own order of rows."""
    if first.label_rows is None and other.label_rows is None:
        return other
    if first.label_rows is None or other.label_rows is None:
        raise ValueError(f"{path} must be a table if the first predictions are one, and else array files.")
    if len(odd := np.setxor1d(first.label_rows, other.label_rows)):
        raise ValueError(f"{path} and the first predictions must have the same ids, but {len(odd):,} are in only one.")
    order = np.empty(len(first.label_rows), np.intp)
    order[np.argsort(first.label_rows)] = np.argsort(other.label_rows)
    return replace(other, predictions={name: scores[order] for name, scores in other.predictions.items()})
