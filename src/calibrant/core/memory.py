"""The memory that this process can still allocate, on the host and within its Linux control groups."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

FILESYSTEM_ROOT = Path("/")


class _CgroupLayout(NamedTuple):
    mount_point: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat


_CGROUP_V1 = _CgroupLayout(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupLayout("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


def get_available_memory() -> int:
    """Return the available bytes. In a container, psutil alone reports those of the host."""
    import psutil

    available_bytes = [int(psutil.virtual_memory().available)]
    for directory, layout in _list_memory_cgroups():
        try:
            available_bytes.append(_read_available_bytes(directory, layout))
        except OSError, ValueError:
            # The group is not visible in this container, or its limit is "max".
            continue
    return min(available_bytes)


def _list_memory_cgroups() -> Iterator[tuple[Path, _CgroupLayout]]:
    """Yield this process's groups and their ancestors, whose limits apply too. A container mounts its own as root."""
    try:
        lines = (FILESYSTEM_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group_path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _CGROUP_V1 if controllers else _CGROUP_V2
        group = PurePosixPath(group_path.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield FILESYSTEM_ROOT / layout.mount_point / ancestor, layout


def _read_available_bytes(directory: Path, layout: _CgroupLayout) -> int:
    limit = int((directory / layout.limit_file).read_text())
    usage = int((directory / layout.usage_file).read_text())
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    # The usage includes the page cache, which the kernel reclaims before it kills a process.
    page_cache = sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)
    return max(limit - usage + page_cache, 0)
