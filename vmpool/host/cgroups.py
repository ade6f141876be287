"""Gives each machine a cgroup, on v2 or v1. It holds the limits, and every process to kill."""

import errno
import os
import signal
import threading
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
_SLACK_MIB = 16
_LEAF = "vmpool-own"
_rearranging = threading.Lock()


@dataclass(frozen=True)
class Limits:
    """Holds a group's limits on memory, CPU and tasks."""

    memory_mib: int
    cpus: float
    tasks: int


@dataclass(frozen=True)
class MemoryUse:
    """Tells what kinds of memory a group holds."""

    anonymous_bytes: int = 0
    shared_bytes: int = 0
    """In memfds and on tmpfs."""
    unwritten_bytes: int = 0
    """Page cache that has yet to reach the disk."""


@cache
def version() -> int:
    """Returns the host's version of cgroups, 1 or 2."""
    return 2 if (_ROOT / "cgroup.controllers").exists() else 1


def _own_groups() -> dict[str, Path]:
    """Returns this process's groups by controller. Version 2 has one for all, under the empty name."""
    found: dict[str, Path] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, own = line.split(":", 2)
        found |= {name: Path(own) for name in names.split(",")}
    return found


def _under(top: Path, group: Path) -> Path:
    return top / os.path.normpath(group / os.environ.get("VMPOOL_CGROUP", "")).lstrip("/")


@cache
def _systemds_groups() -> list[str]:
    """Returns the groups by which systemd tells whose a process is, under version 1."""
    if version() == 2 or not os.environ.get("VMPOOL_CGROUP"):
        return []
    own, tops = _own_groups(), {"name=systemd": "systemd", "": "unified"}
    groups = (_under(_ROOT / top, own[name]) for name, top in tops.items() if name in own)
    return [str(group) for group in groups if group.is_dir()]


@cache
def _writable_parents() -> dict[str, Path]:
    """Returns the group under which machines' groups may go, for each controller that has one."""
    chosen, own = os.environ.get("VMPOOL_CGROUP", ""), _own_groups()
    if version() == 1:
        found = {name: _under(_ROOT / name, own[name]) for name in _CONTROLLERS if name in own}
    else:
        # Root's own group is usually a login session's, which is not vmpool's to rearrange.
        group = Path("/") if os.geteuid() == 0 and not chosen else own[""]
        parent, found = _under(_ROOT, group.parent if group.name == _LEAF else group), {}
        with suppress(OSError):
            found = dict.fromkeys((parent / "cgroup.controllers").read_text().split(), parent)
    return {name: found[name] for name in _CONTROLLERS if name in found and os.access(found[name], os.W_OK)}


def available() -> bool:
    """Tells whether every controller that a machine needs is writable."""
    return len(_writable_parents()) == len(_CONTROLLERS)


def parents() -> tuple[Path, ...]:
    """Returns where machines' groups go, for each controller. It raises if the host lacks one."""
    if missing := ", ".join(name for name in _CONTROLLERS if name not in _writable_parents()):
        if os.environ.get("VMPOOL_CGROUP"):
            remedy = "Correct VMPOOL_CGROUP; under systemd, check vmpool-sandboxes.service."
        elif os.geteuid() == 0:
            remedy = "In a container, grant it the cgroup file system."
        else:
            remedy = (
                "Start it with `systemd-run --user --scope -p Delegate=yes vmpool serve`, or with sudo; "
                "or set gvisor.without_limits = true, and a sandbox can use up the host."
            )
        raise HostError(f"Sandboxes need writable cgroups, and there are none for {missing}. {remedy}")
    return tuple(_writable_parents().values())


def memory_ancestors() -> list[Path]:
    """Returns the groups whose limits hold for all machines together."""
    if not (parent := _writable_parents().get("memory")):
        return []
    return [group for group in (parent, *parent.parents) if group.is_relative_to(_ROOT)]


def memory_limit(group: Path) -> int:
    """Returns a group's limit in bytes. If it has none, this raises ValueError or gives a huge number."""
    return int((group / ("memory.max" if version() == 2 else "memory.limit_in_bytes")).read_text())


def memory_in_use(group: Path) -> int:
    """Returns the bytes that a group uses, without the page cache."""
    usage, prefix = ("memory.current", "") if version() == 2 else ("memory.usage_in_bytes", "total_")
    counts = _counts(group / "memory.stat")
    cache_bytes = sum(counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
    return max(0, int((group / usage).read_text()) - cache_bytes)


def _allow_children(group: Path) -> None:
    """Turns the controllers on for a group's children.

    Under version 2, a group other than the top cannot hold both processes and limited children.
    """
    control = group / "cgroup.subtree_control"
    with _rearranging:
        if off := set(_CONTROLLERS) - set(control.read_text().split()):
            if (group / "cgroup.type").exists():
                (group / _LEAF).mkdir(exist_ok=True)
                for pid in set((group / "cgroup.procs").read_text().split()) - {"0"}:
                    with suppress(ProcessLookupError):
                        (group / _LEAF / "cgroup.procs").write_text(pid)
            control.write_text(" ".join(f"+{name}" for name in off))


class Cgroup:
    """Controls one machine's group, by its directory for each controller."""

    def __init__(self, directories: list[str]) -> None:
        self.directories = directories
        self._pids, self._memory, self._cpu = map(Path, directories)

    @classmethod
    def named(cls, name: str) -> "Cgroup":
        """Returns the group of this name under vmpool's parents. It need not exist."""
        return cls([str(parent / name) for parent in parents()])

    @property
    def name(self) -> str:
        """Gives its name as the runtimes take it. Under version 2, that is its path from the top."""
        return str(self._pids.relative_to(_ROOT)) if version() == 2 else self._pids.name

    @property
    def procs_files(self) -> list[str]:
        """Lists the files that a process writes its id to, to join."""
        directories = dict.fromkeys([*self.directories, *_systemds_groups()])
        return [f"{directory}/cgroup.procs" for directory in directories]

    def create(self, limits: Limits) -> None:
        """Makes the group with these limits, and turns its swap off where that is possible."""
        if version() == 2:
            _allow_children(self._pids.parent)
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

    @property
    def memory_limit_file(self) -> Path:
        return self._memory / ("memory.max" if version() == 2 else "memory.limit_in_bytes")

    def limit_memory(self, memory_mib: int) -> None:
        """Sets the limit on memory."""
        self.memory_limit_file.write_text(str(memory_mib << 20))

    def lower_memory_limit(self, memory_mib: int) -> int:
        """Lowers the limit as near to `memory_mib` as is safe now, and gives the new one. Blocks.

        Linux kills to meet a lower limit if it cannot drop pages soon enough, so unwritten ones keep room.
        """
        current_mib = memory_limit(self._memory) >> 20
        wanted_mib = min(current_mib, memory_mib + (self.memory_use().unwritten_bytes >> 20))
        try:
            self.limit_memory(wanted_mib)
        except OSError as error:
            # Version 1 refuses instead. The group must still not grow.
            if error.errno != errno.EBUSY:
                raise
            used_mib = int((self._memory / "memory.usage_in_bytes").read_text()) >> 20
            self.limit_memory(wanted_mib := min(current_mib, used_mib + _SLACK_MIB))
        return wanted_mib

    def memory_use(self) -> MemoryUse:
        """Returns the kinds of memory that the group holds now."""
        counts = _counts(self._memory / "memory.stat")
        names = (
            ("anon", "shmem", "file_dirty", "file_writeback")
            if version() == 2
            else ("total_rss", "total_shmem", "total_dirty", "total_writeback")
        )
        anonymous, shared, dirty, under_writeback = (counts.get(name, 0) for name in names)
        return MemoryUse(anonymous, shared, dirty + under_writeback)

    def yield_cpu(self, yielding: bool) -> None:
        """Sets whether the group runs only where nothing else wants to. Linux before 5.15 cannot do that."""
        with suppress(OSError):
            (self._cpu / "cpu.idle").write_text(str(int(yielding)))

    def members(self) -> list[int]:
        """Returns the pids of the group's processes."""
        # A process of another pid namespace shows as 0, which to `kill` means our own group.
        return [int(pid) for pid in (self._pids / "cgroup.procs").read_text().split() if int(pid)]

    def signal(self, number: int) -> None:
        """Signals every member."""
        for pid in self.members():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def memory_bytes(self) -> int:
        """Returns the memory in use, without the page cache."""
        return memory_in_use(self._memory)

    def ran_out_of_memory(self) -> bool:
        """Tells whether Linux has killed a member for lack of memory."""
        events = self._memory / ("memory.events" if version() == 2 else "memory.oom_control")
        return _counts(events).get("oom_kill", 0) > 0

    def ran_out_of_tasks(self) -> bool:
        """Tells whether the limit on tasks has refused a new one."""
        return _counts(self._pids / "pids.events").get("max", 0) > 0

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


def _counts(file: Path) -> dict[str, int]:
    with suppress(OSError):
        return {key: int(count) for key, count in map(str.split, file.read_text().splitlines())}
    return {}
