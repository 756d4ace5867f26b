"""A hook through which long loops report progress. Nothing is shown unless a display is set."""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

# What was settled about the input goes here, at level INFO.
LOG = logging.getLogger("calibrant")

Display = Callable[[Iterable[Any], str, int | None], Iterable[Any]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


def track[T](items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
    show = display.get()
    return items if show is None else show(items, description, total)
