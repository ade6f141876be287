"""A cgroup for each machine, on cgroup v2 or v1. It holds the limits, and every process to kill."""

import errno
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vmpool import deadlines
from vmpool.errors import HostError

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("pids", "memory", "cpu")
_PERIOD_US = 100_000


@dataclass(frozen=True)
class Limits:
    memory_mib: int
    cpus: float
    tasks: int


@cache
def version() -> int:
    return 2 if (_ROOT / "cgroup.controllers").exists() else 1


@cache
def parents() -> tuple[Path, ...]:
    """Where machines' groups go, for each controller. Raises if the host lacks one."""
    if version() == 2:
        # A v2 group that holds processes, as the daemon's own does, cannot have limited children.
        found = dict.fromkeys((_ROOT / "cgroup.controllers").read_text().split(), _ROOT)
    else:
        found = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, own = line.split(":", 2)
            for name in names.split(","):
                if name and (_ROOT / name / own.lstrip("/")).is_dir():
                    found[name] = _ROOT / name / own.lstrip("/")
    missing = [name for name in _CONTROLLERS if name not in found or not os.access(found[name], os.W_OK)]
    if missing:
        raise HostError(
            f"Sandboxes need writable cgroups under {_ROOT}, and there are none for {', '.join(missing)}. "
            "Run as root; in a container, grant it the cgroup file system."
        )
    return tuple(found[name] for name in _CONTROLLERS)


class Cgroup:
    def __init__(self, directories: list[str]) -> None:
        self.directories = directories
        self._pids, self._memory, self._cpu = map(Path, directories)

    @classmethod
    def named(cls, name: str) -> "Cgroup":
        return cls([str(parent / name) for parent in parents()])

    @property
    def name(self) -> str:
        return self._pids.name

    @property
    def entrances(self) -> list[str]:
        """The files that a process writes its id to, to join."""
        return [f"{directory}/cgroup.procs" for directory in dict.fromkeys(self.directories)]

    def create(self, limits: Limits) -> None:
        if version() == 2:
            control = self._pids.parent / "cgroup.subtree_control"
            if off := set(_CONTROLLERS) - set(control.read_text().split()):
                control.write_text(" ".join(f"+{name}" for name in off))
        for directory in (self._pids, self._memory, self._cpu):
            directory.mkdir(exist_ok=True)
        (self._pids / "pids.max").write_text(str(limits.tasks))
        self.limit_memory(limits.memory_mib)
        with suppress(FileNotFoundError, PermissionError):
            (self._memory / ("memory.swap.max" if version() == 2 else "memory.swappiness")).write_text("0")
        quota_us = int(limits.cpus * _PERIOD_US)
        if version() == 2:
            (self._cpu / "cpu.max").write_text(f"{quota_us} {_PERIOD_US}")
        else:
            (self._cpu / "cpu.cfs_quota_us").write_text(str(quota_us))
        # One period's unused share may be spent later, so a short call is not throttled. The average holds.
        with suppress(OSError):
            (self._cpu / ("cpu.max.burst" if version() == 2 else "cpu.cfs_burst_us")).write_text(
                str(quota_us)
            )

    def limit_memory(self, memory_mib: int) -> None:
        file = "memory.max" if version() == 2 else "memory.limit_in_bytes"
        (self._memory / file).write_text(str(memory_mib << 20))

    def yield_cpu(self, yielding: bool) -> None:
        """A group that yields runs only where nothing else wants to. Linux before 5.15 cannot do that."""
        with suppress(OSError):
            (self._cpu / "cpu.idle").write_text(str(int(yielding)))

    def members(self) -> list[int]:
        # A process of another pid namespace shows as 0, which to `kill` means our own group.
        return [int(pid) for pid in (self._pids / "cgroup.procs").read_text().split() if int(pid)]

    def signal(self, number: int) -> None:
        for pid in self.members():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def ran_out_of_memory(self) -> bool:
        return (
            _count(self._memory / ("memory.events" if version() == 2 else "memory.oom_control"), "oom_kill")
            > 0
        )

    def ran_out_of_tasks(self) -> bool:
        return _count(self._pids / "pids.events", "max") > 0

    def remove(self) -> None:
        """Kills every member and removes the group. It blocks, and may be called again."""
        give_up = time.monotonic() + deadlines.TEARDOWN_S
        pause_s = 0.001
        for directory in map(Path, self.directories):
            while directory.exists():
                try:
                    # A process joins this group first, so none is in the others alone.
                    if directory == self._pids:
                        self.signal(signal.SIGKILL)
                    directory.rmdir()
                except OSError as error:
                    if error.errno != errno.EBUSY or time.monotonic() > give_up:
                        raise
                    time.sleep(pause_s)
                    pause_s = min(2 * pause_s, 0.02)


def _count(file: Path, key: str) -> int:
    with suppress(OSError):
        return int(dict(line.split() for line in file.read_text().splitlines()).get(key, 0))
    return 0
