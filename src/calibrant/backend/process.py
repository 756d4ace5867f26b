"""Settings of the whole process that speed depends on: BLAS's threads, and the allocator."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import threadpoolctl

from calibrant.core.shared_context import SharedContext

_REUSED_BYTES = 32_000_000
# The parameters of mallopt(3), and the default of the second.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_DEFAULT_MMAP_THRESHOLD = 128 * 1024
# The values that glibc reaches by itself in a process that was started without allocator settings.
_RAISED_THRESHOLDS = {_M_TRIM_THRESHOLD: 2 * _REUSED_BYTES, _M_MMAP_THRESHOLD: _REUSED_BYTES}


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@functools.cache
def _keep_freed_memory() -> None:
    """Once a block this large has been freed, glibc reuses tiles' memory instead of returning it to the system and
    faulting it in again, which takes a third of a pass. The block is never touched, so it costs nothing."""
    np.empty(_REUSED_BYTES, np.uint8)


@functools.cache
def _read_startup_thresholds() -> dict[int, int]:
    """Return glibc's thresholds if this process was started with a low trim threshold, and otherwise nothing.

    glibc has no getter, and reads its variables only at startup. `os.environ` does not show those values, because
    Dask also sets them in the process that starts the workers.
    """
    if platform.libc_ver()[0] != "glibc" or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return {}
    import psutil

    environment = psutil.Process().environ()
    try:
        trim_threshold = int(environment["MALLOC_TRIM_THRESHOLD_"])
        mmap_threshold = int(environment.get("MALLOC_MMAP_THRESHOLD_", _DEFAULT_MMAP_THRESHOLD))
    except KeyError, ValueError:
        return {}
    if not 0 <= trim_threshold < _RAISED_THRESHOLDS[_M_TRIM_THRESHOLD]:
        return {}
    return {_M_TRIM_THRESHOLD: trim_threshold, _M_MMAP_THRESHOLD: mmap_threshold}


@contextmanager
def _raise_allocator_thresholds() -> Iterator[None]:
    startup_thresholds = _read_startup_thresholds()
    if not startup_thresholds:
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _RAISED_THRESHOLDS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in startup_thresholds.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


_single_blas_thread = SharedContext(lambda: _blas().limit(limits=1))
_raised_allocator_thresholds = SharedContext(_raise_allocator_thresholds)


def undo_eager_trimming() -> SharedContext:
    """Return a context in which glibc reuses freed memory.

    Dask starts its workers with `MALLOC_TRIM_THRESHOLD_` set to release memory at once, which halves their speed.
    """
    return _raised_allocator_thresholds


@contextmanager
def computing() -> Iterator[None]:
    """Hold BLAS to one thread until the last concurrent user leaves, and silence floating-point warnings:
    results are checked for finiteness instead."""
    _keep_freed_memory()
    with _single_blas_thread, np.errstate(all="ignore"):
        yield
