"""Starts host processes without forking the daemon, and watches them through pidfds."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# The shell joins the cgroups before it becomes the program. So whenever the daemon dies, the program
# is either inside them, where the next start finds it, or will fail to join and never run.
# It also offers itself to the OOM killer before the host's other processes, the daemon above all.
_JOIN_AND_RUN = (
    'while [ "$1" != -- ]; do echo $$ >"$1" || exit 125; shift; done; shift; '
    'echo 500 >/proc/self/oom_score_adj; exec "$@"'
)


def spawn(argv: Sequence[str | Path], stdio: Sequence[int], cgroup_entrances: list[str]) -> int:
    """Starts a program in a session of its own, with no environment, and gives its pid."""
    return os.posix_spawn(
        "/bin/sh",
        ("sh", "-c", _JOIN_AND_RUN, "sh", *cgroup_entrances, "--", *argv),
        {},
        file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(stdio)],
        setsid=True,
        setsigmask=[],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )


def _status(pid: int) -> list[bytes] | None:
    """The fields of its `stat` after the name. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == b"Z" else fields


def start_time(pid: int) -> int | None:
    """With the pid, this names a living process for as long as the host is up."""
    return int(fields[19]) if (fields := _status(pid)) else None


def cpu_s(pid: int) -> float:
    """With that of its children that have ended."""
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") if (fields := _status(pid)) else 0


def resident_bytes(pid: int) -> int:
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if (fields := _status(pid)) else 0


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def watch_exit(pid: int) -> asyncio.Future[int | None]:
    """Resolves when the process has ended: with its exit code if it is our child, which is then reaped."""
    loop = asyncio.get_running_loop()
    exited: asyncio.Future[int | None] = loop.create_future()
    try:
        pidfd = os.pidfd_open(pid)
    except ProcessLookupError:
        exited.set_result(None)
        return exited

    def reap() -> None:
        code = None
        with suppress(ChildProcessError):
            if status := os.waitid(os.P_PIDFD, pidfd, os.WEXITED):
                code = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
        loop.remove_reader(pidfd)
        os.close(pidfd)
        if not exited.done():
            exited.set_result(code)

    loop.add_reader(pidfd, reap)
    return exited
