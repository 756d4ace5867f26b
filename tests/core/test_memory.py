"""A container's memory limit counts, as read from a cgroup tree that each test writes."""

import tracemalloc
from types import SimpleNamespace

import pytest
from helpers import problem

import calibrant as cb
from calibrant.core.limits import check_case_size, check_table_size
from calibrant.core.memory import get_available_memory

GB = 10**9
HOST_AVAILABLE_BYTES = 100 * GB
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr("calibrant.core.memory.FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST_AVAILABLE_BYTES))
    return tmp_path


def write_files(directory, contents):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (directory / name).write_text(f"{content}\n")


def write_membership(root, version, group):
    v1_lines = f"5:cpu,cpuacct:/other\n4:memory:/{group}\n0::/"
    write_files(root / "proc/self", {"cgroup": v1_lines if version == 1 else f"0::/{group}"})


def write_cgroup(root, version, group, limit, usage=0, page_cache=0):
    if version == 1:
        contents = {
            "memory.limit_in_bytes": limit or V1_UNLIMITED,
            "memory.usage_in_bytes": usage,
            "memory.stat": f"active_file 0\ntotal_active_file {page_cache // 2}\ntotal_inactive_file {page_cache // 2}",
        }
        write_files(root / "sys/fs/cgroup/memory" / group, contents)
    else:
        contents = {
            "memory.max": limit or "max",
            "memory.current": usage,
            "memory.stat": f"anon 1\nactive_file {page_cache // 2}\ninactive_file {page_cache // 2}",
        }
        write_files(root / "sys/fs/cgroup" / group, contents)


both_versions = pytest.mark.parametrize("version", [1, 2])


@both_versions
@pytest.mark.parametrize("group", ["", "docker/path-on-the-host"])
def test_container_limit_minus_usage_plus_page_cache(root, version, group):
    write_membership(root, version, group)
    write_cgroup(root, version, "", limit=4 * GB, usage=3 * GB, page_cache=2 * GB)
    assert get_available_memory() == 3 * GB


@both_versions
def test_limit_of_an_ancestor_group_applies(root, version):
    write_membership(root, version, "slurm/job/step")
    write_cgroup(root, version, "slurm/job/step", limit=None, usage=GB)
    write_cgroup(root, version, "slurm/job", limit=8 * GB, usage=2 * GB)
    write_cgroup(root, version, "slurm", limit=50 * GB, usage=2 * GB)
    assert get_available_memory() == 6 * GB


@both_versions
@pytest.mark.parametrize("limit", [None, 200 * GB])
def test_host_memory_applies_below_the_limit(root, version, limit):
    write_membership(root, version, "")
    write_cgroup(root, version, "", limit)
    assert get_available_memory() == HOST_AVAILABLE_BYTES


def test_host_memory_applies_without_cgroups(root):
    assert get_available_memory() == HOST_AVAILABLE_BYTES


@both_versions
def test_inputs_above_the_limit_are_rejected(root, version):
    write_membership(root, version, "")
    write_cgroup(root, version, "", limit=2 * GB)
    check_case_size(GB, in_memory=True)
    with pytest.raises(ValueError, match=r"3\.0 GB, but only 2\.0 GB"):
        check_case_size(3 * GB, in_memory=True)
    with pytest.raises(ValueError, match=r"only 2\.0 GB"):
        check_table_size(GB)


def test_a_stream_is_spooled_to_disk_below_the_default_budget(root):
    logits, labels = problem((1, 4, 256, 256))
    batch_count = 100
    limit = batch_count * logits.nbytes // 2
    write_membership(root, 2, "")
    write_cgroup(root, 2, "", limit)
    allocated_bytes = []

    def generate_batches():
        yield from [(logits, labels)] * batch_count
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        raise KeyboardInterrupt

    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            cb.TemperatureScaling().fit(generate_batches())
    finally:
        tracemalloc.stop()
    assert allocated_bytes[0] < limit
