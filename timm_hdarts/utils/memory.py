"""The memory that this process can still allocate."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# By the controller field of the membership file, which is empty in cgroup v2: the limit file, the usage file, and the
# prefix of the counters in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_available_memory() -> int:
    """Returns the available RAM in bytes, within the limits of the process's cgroups, plus the free swap."""
    return min([psutil.virtual_memory().available, *_read_cgroup_available_memory()]) + psutil.swap_memory().free


def _read_cgroup_available_memory() -> Iterator[int]:
    memberships = CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []
    for _, controller, group in (line.split(":", 2) for line in memberships):
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        for ancestor in (PurePosixPath(group), *PurePosixPath(group).parents):
            directory = CGROUP_ROOT / controller / ancestor.relative_to("/")
            with suppress(OSError, ValueError, KeyError):  # the cgroup is not mounted, or its limit is "max"
                limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache = int(counters[f"{prefix}active_file"]) + int(counters[f"{prefix}inactive_file"])
                yield max(0, limit - usage + page_cache)
