"""The saved-calibrator format: one JSON object, checked as it is read."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.core.atomic import StrPath, replacing

FORMAT_VERSION = 3
# With room for a product with a logit.
_LARGEST_FLOAT32 = 1e30
Json = dict[str, Any]


def plain(value: Any) -> Any:
    """Turn arrays, NumPy numbers and tuples into what JSON holds."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def write_document(path: StrPath, content: Json) -> None:
    text = json.dumps({"format": "calibrant", "format_version": FORMAT_VERSION, **plain(content)}, allow_nan=False)
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def read_document(path: StrPath) -> Json:
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not a saved calibrator, or is damaged: not valid JSON ({error}).") from error
    if not isinstance(document, dict) or document.get("format") != "calibrant":
        raise ValueError("it is JSON, but not a saved calibrator.")
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, from a newer calibrant; this one reads up to {FORMAT_VERSION}. "
            "Upgrade calibrant."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"it is damaged: format_version is {version!r}.")
    return document


def read_numbers(state: Json, key: str, shape: tuple[int | None, ...], least: Any = -np.inf) -> Any:
    """Read finite numbers of a known shape (None: any length but 0), none of them below `least`."""
    values = np.asarray(state[key])
    if values.dtype.kind not in "iuf" or not values.size or not np.isfinite(values).all():
        raise ValueError(f"{key} must hold finite numbers")
    if values.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, values.shape, strict=True)):
        raise ValueError(f"{key} has shape {values.shape}, not {shape}")
    if (values < least).any():
        raise ValueError(f"{key} has a value below its bound")
    return values.astype(np.float64)


def read_float32(state: Json, key: str, shape: tuple[int | None, ...]) -> Any:
    values = read_numbers(state, key, shape)
    if abs(values).max() > _LARGEST_FLOAT32:
        raise ValueError(f"{key} does not fit in float32")
    return values.astype(np.float32)


def read_names(state: Json, key: str, count: int | None = None) -> tuple[str, ...]:
    names = state[key]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} must be a list of names")
    if len(set(names)) != len(names) or count not in (None, len(names)):
        raise ValueError(f"{key} has repeated names, or the wrong number of them")
    return tuple(names)
