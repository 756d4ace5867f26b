"""The record of what calibrant wrote into a folder. Only files that are in it are ever replaced or removed.

Each written file has an entry in `.calibrant` beside it, named for the file's name, size and time. A file that anyone
else has written or changed therefore has none. No entry is ever edited, so runs can share a folder without a lock.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibrant import __version__
from calibrant.core.atomic import is_partial, replacing
from calibrant.core.errors import listing
from calibrant.core.saving import Json, plain
from calibrant.fitted.estimator import document_of
from calibrant.io.writing.outputs import check_not_labels

FOLDER = ".calibrant"


@dataclass(frozen=True)
class Record:
    """One run's part in the record. `named` is a file that the user named as the output, which needs no entry."""

    recipe: Json
    named: Path | None
    run: str = field(default_factory=lambda: os.urandom(8).hex())

    @classmethod
    def of(cls, calibrator: Any, options: Mapping[str, Any], named: Path | None) -> Record:
        saved = json.dumps(plain(document_of(calibrator)))
        return cls({"calibrator": _digest(saved), "options": plain(dict(options)), "version": __version__}, named)

    def check_free(self, targets: Iterable[Path], calibrator: Any, *, overwrite: bool) -> None:
        foreign = [target for target in targets if os.path.lexists(target) and _entry(target) is None]
        check_not_labels(foreign, calibrator)
        if not overwrite and (in_the_way := [target for target in foreign if target != self.named]):
            raise ValueError(
                f"calibrant has no record of writing {listing(in_the_way, 3)}, which would be overwritten. "
                "It is someone else's, or was changed since. Choose another output, or pass overwrite=True."
            )

    def is_finished(self, target: Path, inputs: Sequence[Path]) -> bool:
        """Whether `target` is what this run would write."""
        entry = _entry(target) or {}
        return entry.get("recipe") == self.recipe and entry.get("inputs") == _identity(inputs)

    @contextmanager
    def writing(self, target: Path, inputs: Sequence[Path]) -> Iterator[Path]:
        """As `replacing`. The entry is written before the file appears, so no file is ever without one."""
        entry = {"file": target.name, "recipe": self.recipe, "inputs": _identity(inputs), "run": self.run}
        replaced = _entry_path(target, target) if target.exists() else None
        is_recorded = target != self.named or _entry(target) is not None
        with replacing(target) as partial:
            yield partial
            path = _entry_path(target, partial)
            if is_recorded:
                with replacing(path) as written:
                    written.write_text(json.dumps(entry) + "\n")
        if replaced not in (None, path):
            replaced.unlink(missing_ok=True)

    @contextmanager
    def undoing(self, targets: Sequence[Path], *, on_bad_input: bool) -> Iterator[None]:
        """Clear what a killed run left of these files. If the input is rejected, remove those that are new."""
        _remove_partial_files(targets)
        new = [target for target in targets if not target.exists()]
        folders = {above for target in new for above in (target.parent / FOLDER / "entry").parents}
        created = sorted((folder for folder in folders if not folder.exists()), reverse=True)
        try:
            yield
        except ValueError:
            for target in new if on_bad_input else ():
                if (_entry(target) or {}).get("run") == self.run:
                    remove_if_recorded(target)
            for folder in created:
                # It may hold another run's files by now.
                with suppress(OSError):
                    folder.rmdir()
            raise


def remove_if_recorded(target: Path) -> None:
    if _entry(target) is not None:
        entry = _entry_path(target, target)
        target.unlink()
        entry.unlink()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _identity(inputs: Sequence[Path]) -> str:
    statuses = ((str(path.resolve()), path.stat()) for path in inputs)
    return _digest(json.dumps([(path, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for path, one in statuses]))


def _entry_path(target: Path, content: Path) -> Path:
    status = content.stat()
    return target.parent / FOLDER / f"{_digest(f'{target.name} {status.st_size} {status.st_mtime_ns}')}.json"


def _entry(target: Path) -> Json | None:
    try:
        return dict(json.loads(_entry_path(target, target).read_bytes()))
    except FileNotFoundError, NotADirectoryError, ValueError:
        return None


def _remove_partial_files(targets: Sequence[Path]) -> None:
    by_folder = defaultdict(list)
    for target in targets:
        by_folder[target.parent].append(target)
    for folder, own in by_folder.items():
        for path in folder.glob(".partial-*"):
            if any(is_partial(path, target) for target in own):
                path.unlink(missing_ok=True)
