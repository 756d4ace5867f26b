"""Output that appears whole or not at all."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]
_NAME_LETTERS = 60


def is_partial(path: Path, target: Path) -> bool:
    """Whether `path` is an unfinished copy of `target`."""
    return path.name.startswith(_partial_prefix(target))


def _partial_prefix(target: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(target.name)):08x}-"


@contextmanager
def replacing(target: StrPath) -> Iterator[Path]:
    """Give a path beside `target` to write to, and rename it into place if all goes well."""
    target = Path(target)
    # The name ends like the target's, since writers choose their format by it.
    partial = target.with_name(f"{_partial_prefix(target)}{os.urandom(4).hex()}-{target.name[-_NAME_LETTERS:]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        if error.filename in (None, str(partial)) and error.errno:
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise
    finally:
        if partial.exists():
            partial.unlink()
