"""Check the read options that a calibrator saves under "files" when it is fitted on files of cases."""

from collections.abc import Mapping
from types import NoneType
from typing import Any

from calibrant.core.saving import read_numbers

_READ_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "assumed_units": (list, tuple, NoneType),
    "axes": (int,),
    "channels": (int,),
    "class_axis": (int, NoneType),
    "format": (str,),
    "key": (str, NoneType),
    "labels": (list, tuple),
    "reverse_axes": (dict,),
    "upsample": (int, NoneType),
}
_MIN_LENGTH_UNIT = 1e-9


def check_read_options(options: Mapping[str, Any]) -> None:
    """Raise ValueError for an entry of `options` that the file readers cannot use."""
    for key, expected_types in _READ_OPTION_TYPES.items():
        if key in options and not isinstance(options[key], expected_types):
            raise ValueError(f"files.{key} must be of type {expected_types[0].__name__}, got {options[key]!r}")
    if not all(isinstance(digest, str) for digest in options.get("labels", ())):
        raise ValueError("files.labels must be a list of strings")
    if options.get("assumed_units") is not None:
        read_numbers(dict(options), "assumed_units", (3,), _MIN_LENGTH_UNIT)
