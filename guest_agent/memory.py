"""Ends the largest process when memory runs out, before the sandbox itself suffers.

gVisor has no such killer of its own, and Linux's lets the machine thrash first.
"""

import os
import signal
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from guest_agent import processes
from guest_agent.libc import system_info
from guest_agent.loop import Timer, loop
from guest_agent.settings import settings

_RESERVE_BYTES = 12 << 20
_FASTEST_BYTES_PER_S = 4 << 30
_AFTER_KILL_S = 0.3
_MANY_CHILDREN = 32

_timer: Timer | None = None
_killed_tags: set[int | None] = set()
_open_checks: "set[OomCheck]" = set()
_releases: set[Callable[[], None]] = set()


def start_watching() -> None:
    """Starts checking free memory. Only user code starts this, so a clone in the pool never wakes."""
    global _timer
    _timer = _timer or loop.call_later(0.02, _check)


def when_half_is_used(release: Callable[[], None]) -> None:
    """Has something that the agent keeps only for speed released, well before a user's work runs short."""
    _releases.add(release)


def user_code_has_run() -> bool:
    """Tells whether any work but a warm-up has begun."""
    return _timer is not None


def _counter(path: str, name: bytes) -> int:
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            if line.startswith(name):
                return int(line.split()[1])
    return 0


def _available_bytes() -> int:
    info = system_info()
    not_ours: int = max(0, info.total_bytes - settings.memory_bytes)
    free: int = info.free_bytes - not_ours
    return (
        free if free > 8 * _RESERVE_BYTES else (_counter("/proc/meminfo", b"MemAvailable:") << 10) - not_ours
    )


def usage() -> dict[str, int]:
    """Returns the bytes of memory in use, and those of the page cache."""
    total, available, cached = (
        _counter("/proc/meminfo", name) << 10 for name in (b"MemTotal:", b"MemAvailable:", b"Cached:")
    )
    return {"memory_bytes": max(0, total - available), "cache_bytes": cached}


def resident_bytes(pid: int) -> int:
    """Returns a process's resident memory, or 0 if it is gone."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0


def _choose_victims() -> list[int]:
    """Returns the largest process, or the children of one piece of work if they are many and hold more.

    One at a time is too slow for a fork bomb.
    """
    living = dict(processes.living())
    sizes = {pid: resident_bytes(pid) for pid in living}
    children: defaultdict[int | None, list[int]] = defaultdict(list)
    for pid, session in living.items():
        if pid != session:
            children[processes.tag_of(pid)].append(pid)
    choices = [[pid] for pid in living] + [pids for pids in children.values() if len(pids) > _MANY_CHILDREN]
    return max(choices, key=lambda pids: sum(sizes[pid] for pid in pids), default=[])


def _check() -> None:
    global _timer
    # Freed memory comes back with a delay; looking too soon would cost a second process its life.
    wait_s = _AFTER_KILL_S * settings.time_scale
    try:
        spare = _available_bytes() - _RESERVE_BYTES
        while _releases and spare < settings.memory_bytes // 2:
            _releases.pop()()
        if spare > 0:
            wait_s = min(max(spare / _FASTEST_BYTES_PER_S, 0.01) * settings.time_scale, 1)
        else:
            for pid in _choose_victims():
                _killed_tags.add(processes.tag_of(pid))
                processes.send_signal(pid, signal.SIGKILL)
    finally:
        _timer = loop.call_later(wait_s, _check)


def has_killed() -> bool:
    """Tells whether any process has ever been killed for lack of memory."""
    return bool(_killed_tags or _kernel_kills())


class OomCheck:
    """Tells whether a piece of work lost a process for lack of memory."""

    def __init__(self, tag: int) -> None:
        self._tag = tag
        self._kernel_kills = _kernel_kills()
        _open_checks.add(self)

    def saw_kill(self, failed: bool) -> bool:
        """Ends the check, and returns whether the work lost a process."""
        _open_checks.discard(self)
        # The kernel does not say whom it killed, so its kills are laid to work that failed or ran alone.
        suspect = failed or not _open_checks
        return self._tag in _killed_tags or (suspect and _kernel_kills() > self._kernel_kills)


@cache
def _kernel_counts_kills() -> bool:
    return os.path.exists("/proc/vmstat")


def _kernel_kills() -> int:
    return _counter("/proc/vmstat", b"oom_kill ") if _kernel_counts_kills() else 0
