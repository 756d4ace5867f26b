"""A Dask worker's allocator is as its user configured it once calibrant's tasks have finished."""

import platform

import pytest
from distributed import Client, LocalCluster
from helpers import problem

import calibrant as cb
from calibrant.backend.process import undo_eager_trimming

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is configured")


def create_allocator_probe():
    """Return a closure, which Dask pickles by value: a worker cannot import this module."""

    def probe_allocator(enter_context=False):
        import contextlib
        import ctypes

        class MallocInfo(ctypes.Structure):
            _fields_ = [
                (name, ctypes.c_size_t)
                for name in ["arena", "ordblks", "smblks", "hblks", "hblkhd", "a", "b", "c", "d", "keepcost"]
            ]

        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = MallocInfo
        libc.malloc.restype = ctypes.c_void_p
        libc.free.argtypes = [ctypes.c_void_p]
        small_block_bytes = 100_000
        small_block_count = 300
        with undo_eager_trimming() if enter_context else contextlib.nullcontext():
            mapped_count = libc.mallinfo2().hblks
            large_block = libc.malloc(30_000_000)
            maps_large_blocks = libc.mallinfo2().hblks > mapped_count
            libc.free(large_block)
            for block in reversed([libc.malloc(small_block_bytes) for _ in range(small_block_count)]):
                libc.free(block)
            trims_heap = libc.mallinfo2().keepcost < small_block_bytes * small_block_count / 10
        return {"maps_large_blocks": maps_large_blocks, "trims_heap": trims_heap}

    return probe_allocator


def test_allocator_thresholds_are_restored_after_a_fit():
    probe_allocator = create_allocator_probe()
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):

        def probe_worker(**arguments):
            (result,) = client.run(probe_allocator, **arguments).values()
            return result

        expected = {"maps_large_blocks": True, "trims_heap": True}
        assert probe_worker() == expected
        assert probe_worker(enter_context=True) == {"maps_large_blocks": False, "trims_heap": False}
        cb.TemperatureScaling().fit(*problem(), client=client)
        assert probe_worker() == expected
