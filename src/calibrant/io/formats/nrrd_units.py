"""The `space units` field of a NRRD header, which ITK neither reads nor writes."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

# `units` belongs to `spacings`, which headers without `space directions` use.
_UNIT_FIELDS = (b"space units: ", b"units: ")
_QUOTED_NAME = re.compile(r'"([^"]*)"')


def is_nrrd(path: Path) -> bool:
    return path.suffix.lower() == ".nrrd"


def read_unit_names(path: Path) -> list[str]:
    """Return the unit of each axis, or an empty list if the header has no such field."""
    with path.open("rb") as file:
        # An empty line ends the header.
        lines = list(itertools.takewhile(bytes.strip, file))
    fields = (line for prefix in _UNIT_FIELDS for line in lines if line.lower().startswith(prefix))
    return _QUOTED_NAME.findall(next(fields, b"").decode(errors="replace"))


def add_space_units(path: Path, unit_names: Sequence[str]) -> None:
    """Append the `space units` field to the header of the file at `path`."""
    header, _, data = path.read_bytes().partition(b"\n\n")
    quoted_names = " ".join(f'"{name}"' for name in unit_names)
    with path.open("wb") as file:
        file.writelines([header, f"\nspace units: {quoted_names}\n\n".encode(), data])
