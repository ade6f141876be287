"""Starts processes, reaps them, and finds all that descend from one piece of work.

Each piece of work has a tag, which its processes carry as their limit on resident memory. No kernel
enforces that limit, and unlike a process group or a parent it survives setsid and double forks.
"""

import errno
import itertools
import os
import resource
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from guest_agent.accounts import Account, acting_as
from guest_agent.libc import system_info
from guest_agent.loop import loop
from guest_agent.settings import settings
from guest_agent.task import Refusal

_UNLIMITED = resource.RLIM_INFINITY
_SPARE_PROCESSES = 32
_THREADS_AT_BOOT = system_info().threads
"""The agent, and Linux's own, whose number depends on the kernel's options."""


class Exit(NamedTuple):
    """Says how a process ended, and what it used together with the children that it waited for."""

    status: int
    """The exit code, or the negated signal."""
    cpu_s: float
    peak_bytes: int


_tags = itertools.count(1 << 60)
_on_exit: dict[int, Callable[[Exit], None]] = {}


def new_tag() -> int:
    """Returns a tag that no other work has."""
    return next(_tags)


def set_tag(pid: int, tag: int) -> None:
    """Tags a process. Its later children inherit the tag."""
    resource.prlimit(pid, resource.RLIMIT_RSS, (tag, _UNLIMITED))


def tag_of(pid: int) -> int | None:
    """Returns a process's tag, or None if that cannot be read."""
    try:
        return resource.prlimit(pid, resource.RLIMIT_RSS)[0]
    except OSError:
        return None


def start_reaping() -> None:
    """Reaps every child from now on, and reports the exits of those that `spawn` started."""
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    # gVisor does not shield the first process from root's signals. Handlers do not pass to children.
    for name in ("CHLD", "INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "TSTP"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)

    def reap() -> None:
        with suppress(ChildProcessError, BlockingIOError):
            os.read(wake_read, 4096)
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, used = child
                if callback := _on_exit.pop(pid, None):
                    cpu_s, peak_bytes = used.ru_utime + used.ru_stime, used.ru_maxrss << 10
                    ending = Exit(os.waitstatus_to_exitcode(status), cpu_s, peak_bytes)
                    loop.call_later(0, partial(callback, ending))

    loop.add_reader(wake_read, reap)


def _find_program(name: str, search_path: str) -> str:
    if "/" in name:
        return name
    for directory in search_path.split(":"):
        path = os.path.join(directory, name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    raise FileNotFoundError(errno.ENOENT, "command not found")


def spawn(
    argv: list[Any],
    account: Account,
    env: Mapping[str, str],
    cwd: str,
    descriptors: Sequence[int | str],
    tag: int,
    on_exit: Callable[[Exit], None],
    as_bash_would: bool = False,
) -> int:
    """Starts a session leader. `descriptors` become its 0, 1, 2 and so on; a string is a path to open.

    posix_spawn cannot set a user, a directory or a limit, so the agent takes them on for a moment: far
    cheaper than forking itself.
    """
    actions: list[tuple[Any, ...]] = [
        (os.POSIX_SPAWN_OPEN, target, source, os.O_RDWR, 0)
        if isinstance(source, str)
        else (os.POSIX_SPAWN_DUP2, source, target)
        for target, source in enumerate(descriptors)
    ]
    # Code that used up its processes must not keep the next command from cleaning up.
    ceiling = 2 * settings.max_processes + _SPARE_PROCESSES
    in_use = system_info().threads - _THREADS_AT_BOOT
    allowed = min(max(settings.max_processes, in_use + _SPARE_PROCESSES), ceiling)
    resource.setrlimit(resource.RLIMIT_NPROC, (allowed, allowed))
    set_tag(0, tag)
    try:
        # As root, since `sudo -u` keeps a directory that the new user may not enter.
        _enter(cwd)
        with acting_as(account, really=True):
            program = _find_program(argv[0], env.get("PATH", ""))
            if as_bash_would:
                env = {**env, "PWD": os.getcwd(), "SHLVL": "0", "_": program}
            restored = (signal.SIGPIPE, signal.SIGXFSZ)
            pid = os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=restored)
    except BlockingIOError:
        raise Refusal(
            f"The sandbox is at its limit of {settings.max_processes} processes and threads. Stop some first."
        ) from None
    finally:
        set_tag(0, _UNLIMITED)
        os.chdir("/")
    _on_exit[pid] = on_exit
    return pid


def _enter(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        raise Refusal(f"Cannot use {directory} as the working directory: {error.strerror}.") from None


def living() -> Iterator[tuple[int, int]]:
    """Gives the pid and session of every user process that has not exited."""
    for entry in os.listdir("/proc"):
        if entry.isdigit() and entry != "1":
            try:
                with open(f"/proc/{entry}/stat", "rb", buffering=0) as file:
                    state, _, _, session = file.read(1024).rpartition(b")")[2].split()[:4]
            except (OSError, ValueError):
                continue
            if state not in b"ZX" and int(session):
                yield int(entry), int(session)


def cpu_s(pid: int) -> float:
    """Returns a process's seconds of CPU with those of its reaped children, or 0 if it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return sum(map(int, file.read(1024).rpartition(b")")[2].split()[11:15])) / os.sysconf("SC_CLK_TCK")
    return 0


def name_of(pid: int) -> str:
    """Returns a process's name, or the empty text if it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        return file.read(64).strip().decode(errors="replace")
    return ""


def send_signal(pid: int, number: int) -> None:
    """Signals a process, unless it is gone."""
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def members(tag: int, session: int | None = None) -> set[int]:
    """Returns the pids of the living processes that have the tag or are in the session."""
    return {pid for pid, its_session in living() if its_session == session or tag_of(pid) == tag}


def kill_tree(tag: int, session: int | None = None, spare: int | None = None) -> None:
    """Kills every process with the tag or in the session, however fast they multiply."""
    caught: set[int] = set()
    # None dies until none can fork, or a fork bomb would refill each slot that is freed.
    for _ in range(50):
        found = members(tag, session) - caught - {spare}
        if not found:
            break
        for pid in found:
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_NPROC, (0, 0))
                # Linux exempts root from that limit. But when a stopped process dies, gVisor hangs up
                # on its whole group.
                if os.getsid(pid) != spare:
                    os.kill(pid, signal.SIGSTOP)
        caught |= found
    for pid in caught:
        send_signal(pid, signal.SIGKILL)
