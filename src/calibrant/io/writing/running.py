"""Share out the files of a run: to threads, or to Dask's workers."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from calibrant.backend.process import undo_eager_trimming
from calibrant.core.progress import track
from calibrant.engine.dataset import TINY_BYTES
from calibrant.engine.threads import run_all, serial

# Up to this size, whole cases go to the threads. Larger ones share them, tile by tile.
_PARALLEL_BYTES = 64 * 10**6
_MOST_AT_ONCE = 16
# Tiny cases are stacked instead.
_TINY_AT_ONCE = 256


def run_cases[T, R](
    function: Callable[[Sequence[T]], R], cases: Sequence[T], largest_bytes: int, client: Any, title: str
) -> Iterator[R]:
    """`function` gets one case at a time, or several tiny ones."""
    are_tiny = largest_bytes < TINY_BYTES
    size = _TINY_AT_ONCE if are_tiny else 1
    runs = [cases[start : start + size] for start in range(0, len(cases), size)]
    if client is not None:
        futures = deque(client.submit(functools.partial(_on_worker, function, run), pure=False) for run in runs)
        for _ in track(runs, title, len(runs)):
            if futures[0].exception():
                # Every worker must have finished before anything is removed.
                for future in futures:
                    future.exception()
            yield futures.popleft().result()
        return
    step = 1 if are_tiny else int(np.clip(_PARALLEL_BYTES // largest_bytes, 1, _MOST_AT_ONCE))
    for start in track(range(0, len(runs), step), title, math.ceil(len(runs) / step)):
        yield from run_all(function, runs[start : start + step])


def _on_worker[T, R](function: Callable[[Sequence[T]], R], cases: Sequence[T]) -> R:
    with serial(), undo_eager_trimming():
        return function(cases)
