"""Check where results are to go, before any long work."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from calibrant.core.atomic import StrPath
from calibrant.engine.threads import run_all
from calibrant.fitted.estimator import fitted_map

_DIGEST_LENGTH = 12


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """No output may be an input, another output or a folder, and each must be in a place that can be written."""
    taken = {_identity(Path(path)): "an input" for path in inputs if path is not None}
    for path in (Path(path) for path in outputs if path is not None):
        if (identity := _identity(path)) in taken:
            raise ValueError(f"{path} is {taken[identity]}, and would be overwritten. Choose another output.")
        taken[identity] = "given for two outputs"
        if path.is_dir():
            raise ValueError(f"{path} is a folder, but a file name is needed.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"{path} cannot be written: {folder} is not a folder that you may write to.")


def label_digests(paths: Sequence[Path]) -> list[str]:
    """What a calibrator keeps to know its labels again: hashes, and no name or value.

    They follow a file that was moved. One file alone is also known by its place, which holds after an edit.
    """
    digests = set(run_all(_of_content, paths))
    return sorted(digests | {_of_place(paths[0])} if len(paths) == 1 else digests)


def check_not_labels(outputs: Iterable[StrPath | None], calibrator: Any) -> None:
    digests = set(fitted_map(calibrator).hints.get("labels", ()))
    for path in (Path(path) for path in outputs if path is not None and digests):
        if path.is_file() and (_of_place(path) in digests or _of_content(path) in digests):
            raise ValueError(
                f"{path} holds the labels that the calibrator was fitted on, and would be overwritten. "
                "Choose another output."
            )


def _identity(path: Path) -> object:
    """The same for two names of one file, be they links or spelled in another case."""
    return (status.st_dev, status.st_ino) if path.exists() and (status := path.stat()) else path.resolve()


def _of_content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def _of_place(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:_DIGEST_LENGTH]
