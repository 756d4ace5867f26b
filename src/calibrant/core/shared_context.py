"""A reference-counted context for process-wide settings."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class SharedContext:
    """Enter `create_context()` when the first thread enters, and exit it when the last thread exits.

    If each thread saved and restored a process-wide setting itself, one could save another's temporary value.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._create_context = create_context
        self._reset()
        # A forked process has none of its parent's other threads, one of which may hold the lock.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._stack.close()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._stack = ExitStack()
