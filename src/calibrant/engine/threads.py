"""Apply a function to each item on threads, and add the results in a fixed order."""

import contextvars
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from calibrant.backend.process import computing
from calibrant.core import progress

_MOST_THREADS = 16
# Read once, as OpenMP does: starting a Dask cluster later sets it to 1 in this process too.
_ASKED = os.environ.get("OMP_NUM_THREADS", "")
_WINDOW = 16
_local = threading.local()


def thread_count() -> int:
    """The cores that this process may use, capped by OMP_NUM_THREADS; 1 inside a worker."""
    if getattr(_local, "serial", False):
        return 1
    cores = os.process_cpu_count() or 1
    return max(1, min(cores, _MOST_THREADS, int(_ASKED) if _ASKED.isdigit() else cores))


@contextmanager
def serial() -> Iterator[None]:
    """Keep the work inside on the calling thread."""
    before, _local.serial = getattr(_local, "serial", False), True
    try:
        yield
    finally:
        _local.serial = before


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS, "calibrant")


# A forked process has none of its parent's threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _copy_context() -> contextvars.Context:
    """Return the caller's context, such as its suppressed warnings, for a pool thread, which shows no progress."""
    context = contextvars.copy_context()
    context.run(progress.display.set, None)
    return context


def _share[T, R](function: Callable[[T], R], items: Sequence[T], threads: int, sink: Callable[[R], None]) -> None:
    """Threads, the caller's among them, each take the next item. `sink` gets the results in order.

    A future for each item makes fits and transforms of a few milliseconds up to 14% slower.
    """
    todo, lock = deque(range(len(items))), threading.Lock()
    finished: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    delivered = 0

    def work() -> None:
        nonlocal delivered
        with serial(), np.errstate(all="ignore"), suppress(IndexError):
            while True:
                index = todo.popleft()
                try:
                    finished[index] = function(items[index])
                    with lock:
                        while delivered in finished:
                            sink(finished.pop(delivered))
                            delivered += 1
                except Exception as error:
                    errors[index] = error
                    todo.clear()

    helpers = [_pool().submit(_copy_context().run, work) for _ in range(min(threads, len(items)) - 1)]
    try:
        work()
    finally:
        todo.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    if errors:
        raise errors[min(errors)]


def _for_each[T, R](function: Callable[[T], R], items: Iterable[T], threads: int, sink: Callable[[R], None]) -> None:
    """Items are drawn on the caller's thread, a few at a time, since a user's generator may rely on its state."""
    threads, items = min(threads, thread_count()), iter(items)
    with computing():
        while window := list(itertools.islice(items, _WINDOW * threads if threads > 1 else 1)):
            if len(window) == 1:
                sink(function(window.pop()))
            else:
                _share(function, window, threads, sink)
                window.clear()


def run_all[T, R](function: Callable[[T], R], items: Iterable[T], threads: int = _MOST_THREADS) -> list[R]:
    results: list[R] = []
    _for_each(function, items, threads, results.append)
    return results


def add(left: Any, right: Any) -> Any:
    """Add two results. None is zero, named tuples add by field and dicts by key; `left` may be reused."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, dict):
        for key, value in right.items():
            left[key] = add(left.get(key), value)
        return left
    if isinstance(left, tuple):
        return getattr(left, "_make", tuple)(map(add, left, right, strict=True))
    return left + right


def sum_over[T](items: Iterable[T], function: Callable[[T], Any], threads: int = _MOST_THREADS) -> Any:
    """The engine's one operation."""
    total = None

    def sink(result: Any) -> None:
        nonlocal total
        total = add(total, result)

    _for_each(function, items, threads, sink)
    return total
