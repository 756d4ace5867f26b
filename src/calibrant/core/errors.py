"""Errors, warnings and the helpers that word them."""

import importlib
import math
import numbers
import sys
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any


class NotFittedError(ValueError, AttributeError):
    """A calibrator was used before `fit`."""


class NothingCountsError(ValueError):
    """Masks, weights and missing labels leave nothing to work on."""


class CalibrationWarning(UserWarning):
    """The work finished, but something about the data or the fit deserves a look."""


class RareLabelWarning(CalibrationWarning):
    """A class or label has too few rows for something."""


_suppressed_categories: ContextVar[tuple[type[CalibrationWarning], ...]] = ContextVar("suppressed", default=())
_warning_filters_lock = threading.RLock()


@contextmanager
def suppress_warnings(category: type[CalibrationWarning]) -> Iterator[None]:
    """Make `warn` drop `category` in this context only. `warnings.catch_warnings` would affect every thread."""
    token = _suppressed_categories.set((*_suppressed_categories.get(), category))
    try:
        yield
    finally:
        _suppressed_categories.reset(token)


@contextmanager
def ignore_library_warnings(message_pattern: str = "") -> Iterator[None]:
    """Ignore other libraries' warnings. Overlapping threads would restore each other's filters, so hold a lock."""
    with _warning_filters_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message_pattern)
        yield


def warn(message: str, category: type[CalibrationWarning] = CalibrationWarning) -> None:
    """Warn, pointing at the first caller outside this package."""
    if issubclass(category, _suppressed_categories.get()):
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("calibrant."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Start the message of any ValueError raised inside with the case or file at fault."""
    try:
        yield
    except ValueError as error:
        if subject is None or str(error).startswith(f"{subject}: "):
            raise
        raise ValueError(f"{subject}: {error}") from error


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise ValueError(f"{name} must be one of {listing(map(repr, choices), 20)}, but is {value!r}.")


def check_number(
    name: str,
    value: Any,
    least: float = 0,
    most: float = math.inf,
    *,
    whole: bool = False,
    strict: bool = False,
    optional: bool = False,
) -> None:
    """Require a finite number from `least` to `most`; `strict` excludes both ends."""
    if value is None and optional:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, kind) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (least < number < most if strict else least <= number <= most):
            return
    words = ("above", "below") if strict else ("at least", "at most")
    ends = [f"{word} {end:,}" for word, end in zip(words, (least, most), strict=True) if math.isfinite(end)]
    rule = ("a whole number" if whole else "a finite number") + (f", {' and '.join(ends)}" if ends else "")
    raise ValueError(f"{name} must be {rule}, but is {value!r}.")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which is not installed. "
            f'Run pip install ".[{extra}]" in a clone of calibrant, to get calibrant[{extra}].'
        ) from error
