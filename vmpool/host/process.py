"""Starts host processes without forking the daemon, and watches them through pidfds."""

import asyncio
import fcntl
import os
import signal
import struct
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vmpool.host.syscalls import pidfd_open

# The shell joins the cgroups before it becomes the program. So whenever the daemon dies, the program
# is either inside them, where the next start finds it, or will fail to join and never run.
# It also offers itself to the OOM killer before the host's other processes, the daemon above all.
# That takes the highest score, since Kubernetes gives the daemon itself up to 999.
_JOIN_AND_RUN = (
    'while [ "$1" != -- ]; do echo $$ >"$1" || exit 125; shift; done; shift; '
    'echo 1000 >/proc/self/oom_score_adj; exec "$@"'
)

Child = subprocess.Popen[bytes]
Exit = asyncio.Future[int | None]
"""Gives a process's exit status as `Popen.returncode` has it, or None where Linux no longer knows it."""

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")


def spawn(
    argv: Sequence[str | Path], stdio: Sequence[int], procs_files: list[str], env: Mapping[str, str]
) -> Child:
    """Starts a program inside cgroups, with no other environment than `env`."""
    joining = ["/bin/sh", "-c", _JOIN_AND_RUN, "sh", *procs_files, "--"]
    return start_in_session([*joining, *argv], stdio, env)


def start_in_session(argv: Sequence[str | Path], stdio: Sequence[int], env: Mapping[str, str]) -> Child:
    """Starts a program in a session of its own, so that no signal from a terminal reaches it."""
    stdin, stdout, stderr = stdio
    # With these options `Popen` uses vfork, so the daemon's size does not slow it.
    return subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True)


def _stat_fields(pid: int) -> list[bytes] | None:
    """Reads the fields of a process's `stat` that follow its name."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None


def _status(pid: int) -> list[bytes] | None:
    """Reads as `_stat_fields` does, but gives None for a zombie too."""
    fields = _stat_fields(pid)
    return fields if fields and fields[0] != b"Z" else None


def start_time(pid: int) -> int | None:
    """Returns when a living process started, or None. With the pid, that names it while the host is up."""
    return int(fields[19]) if (fields := _status(pid)) else None


def cpu_s(pid: int) -> float:
    """Returns a process's seconds of CPU, with those of its children that have ended."""
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") if (fields := _status(pid)) else 0


def cpu_waits_s(pid: int) -> dict[int, float]:
    """Returns how long each of a process's threads has waited for a CPU so far."""
    waits = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(FileNotFoundError, ProcessLookupError):
                fields = Path(f"/proc/{pid}/task/{thread}/schedstat").read_bytes().split()
                waits[int(thread)] = int(fields[1]) / 1e9
    return waits


def resident_bytes(pid: int) -> int:
    """Returns a process's resident memory, or 0 if it has ended."""
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if (fields := _status(pid)) else 0


def is_busy(pid: int) -> bool:
    """Tells whether one of its threads runs, or waits for a CPU or a disk."""
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = (_stat_fields(int(thread)) for thread in os.listdir(f"/proc/{pid}/task"))
        return any(fields and fields[0] in (b"R", b"D") for fields in threads)
    return False


def arguments_of(pid: int) -> list[bytes]:
    """Returns a process's command line, or nothing if that cannot be read."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    return []


def boot_id() -> str:
    """Returns the id of the host's current boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def describe_exit(status: int | None) -> str:
    """Words an exit status to follow a program's name, as in "exited with status 2"."""
    if status is None:
        return "stopped"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def watch_child(child: Child) -> Exit:
    """Resolves when a child has ended, and reaps it."""
    return _watch(child.pid, lambda _: child.wait())


def watch_exit(pid: int) -> Exit:
    """Resolves when a process that is not our child has ended."""
    return _watch(pid, lambda pidfd: _exit_status(pid, pidfd))


def _watch(pid: int, read_status: Callable[[int], int | None]) -> Exit:
    loop = asyncio.get_running_loop()
    exited: Exit = loop.create_future()
    try:
        pidfd = pidfd_open(pid)
    except ProcessLookupError:
        exited.set_result(None)
        return exited

    def on_exit() -> None:
        status = read_status(pidfd)
        loop.remove_reader(pidfd)
        os.close(pidfd)
        if not exited.done():
            exited.set_result(status)

    loop.add_reader(pidfd, on_exit)
    return exited


def _exit_status(pid: int, pidfd: int) -> int | None:
    """Reads the status from the zombie, or from the pidfd, which keeps it since Linux 6.15."""
    fields = _stat_fields(pid)
    if fields and fields[0] == b"Z":
        # A daemon that has replaced itself is still the parent of the machines that it adopted.
        with suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(int(fields[49]))
    with suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        known, status = _PIDFD_INFO.unpack(info)
        if known & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None
