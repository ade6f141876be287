"""Measures how much memory and disk the host has left."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vmpool.host import cgroups

_NO_LIMIT = 1 << 60


class HostCapacity(NamedTuple):
    """Holds the host's memory, and its free memory and disk."""

    memory_mib: int
    free_memory_mib: int
    """With the page cache, which gives way."""
    free_disk_mib: int


def measure_capacity(state_dir: Path) -> HostCapacity:
    """Measures the host now.

    A limit on a cgroup above the machines, as in a container, counts as the host's size.
    """
    with open("/proc/meminfo", "rb") as lines:
        total, _, free = (int(next(lines).split()[1]) << 10 for _ in range(3))
    for group in cgroups.memory_ancestors():
        with suppress(OSError, ValueError):
            if (limit := cgroups.memory_limit(group)) < _NO_LIMIT:
                total, free = min(total, limit), min(free, limit - cgroups.memory_in_use(group))
    disk = os.statvfs(state_dir)
    return HostCapacity(total >> 20, free >> 20, disk.f_bavail * disk.f_frsize >> 20)
