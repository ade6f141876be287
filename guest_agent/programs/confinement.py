"""Turns a sandbox into one that runs many programs, one after another, with nothing left between them.

The agent moves for good into a read-only view of the root, where only three scratch directories can be
written. Each program is a user of its own. When it ends, its processes are killed and the directories are
emptied. This needs no namespaces, which a microVM's kernel lacks.
"""

import ctypes
import itertools
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from guest_agent import files, libc, mounts
from guest_agent.accounts import Account, find_account
from guest_agent.layout import AGENT_DIR
from guest_agent.loop import loop
from guest_agent.settings import settings

DIRECTORY = "/tmp/program"
"""A program's working directory and its home."""
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")
_OWN = "/.batch"
_MESSAGE_QUEUES = f"{_OWN}/queues"
_CLEAN_UP_S = 2
_SHM_INFO, _SEM_INFO, _MSG_INFO = 14, 19, 12
_SEMAPHORE_SETS_FIELD = 7
_UNUSED_UID = 99_999

_uids = itertools.count(_UNUSED_UID + 1)


def confine() -> None:
    """Builds the read-only view, and enters it."""
    root = f"{_OWN}/root"
    settings.confined = True
    os.mkdir(_OWN, 0o700)
    for path in (root, _MESSAGE_QUEUES, *_SCRATCH):
        os.makedirs(path, exist_ok=True)
    mounts.mount("/", root, flags=mounts.BIND)
    mounts.mount("", root, flags=mounts.REMOUNT | mounts.BIND | mounts.READ_ONLY | mounts.NO_SETUID)
    for path in filter(os.path.isdir, ("/proc", "/sys", "/dev", AGENT_DIR)):
        mounts.mount(path, root + path, flags=mounts.BIND | mounts.RECURSIVE)
    for number, path in enumerate(_SCRATCH):
        os.mkdir(scratch := f"{_OWN}/{number}")
        os.chmod(scratch, 0o1777)
        # A link that is absolute would lead out of the view.
        mounts.mount(scratch, root + os.path.realpath(path), flags=mounts.BIND)
    mounts.mount("mqueue", root + _MESSAGE_QUEUES, "mqueue")
    os.chroot(root)
    os.chdir("/")


def new_account() -> Account:
    """Returns a user that nothing has been before."""
    uid = next(_uids)
    return Account("program", uid, uid, [], DIRECTORY)


def variables() -> dict[str, str]:
    """Returns the variables by which a program still finds what the template's user has installed."""
    return {"PYTHONUSERBASE": f"{find_account(None).home.rstrip('/')}/.local"}


def pids_of(account: Account) -> list[int]:
    """Returns a user's processes, with those that have exited and are not yet reaped."""
    found, own = [], b"\nUid:\t%d\t" % account.uid
    for entry in os.listdir("/proc"):
        if entry.isdigit() and entry != "1":
            with suppress(OSError), open(f"/proc/{entry}/status", "rb", buffering=0) as file:
                if own in file.read(4096):
                    found.append(int(entry))
    return found


def kill_all_of(account: Account) -> None:
    """Kills a user's processes in one step, which no fork can outrun."""
    # With root as the real user this would reach root's processes. With that user, it could signal back.
    os.setresuid(_UNUSED_UID, account.uid, 0)
    try:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(-1, signal.SIGKILL)
    finally:
        os.setresuid(0, 0, 0)


def clean_up_after(account: Account, then: Callable[[bool], None]) -> None:
    """Removes what a program has left, and tells `then` whether the sandbox is fit for another."""
    give_up_at = time.monotonic() + _CLEAN_UP_S * settings.time_scale

    def once_they_are_gone() -> None:
        kill_all_of(account)
        if not pids_of(account):
            then(_empty_scratch(give_up_at) and not _has_ipc_objects())
        elif time.monotonic() > give_up_at:
            then(False)
        else:
            loop.call_later(0.002, once_they_are_gone)

    once_they_are_gone()


def _empty_scratch(give_up_at: float) -> bool:
    try:
        steps = (step for path in _SCRATCH for step in files.empty_directory(os.fsencode(path)))
        return all(time.monotonic() < give_up_at for _ in steps)
    except OSError:
        return False


def _has_ipc_objects() -> bool:
    """Tells whether there is a System V object or a POSIX message queue. They outlive their processes."""
    shared, semaphores, queues = ((ctypes.c_int * 32)() for _ in range(3))
    libc.call("shmctl", 0, _SHM_INFO, shared)
    libc.call("semctl", 0, 0, _SEM_INFO, semaphores)
    libc.call("msgctl", 0, _MSG_INFO, queues)
    return bool(shared[0] or semaphores[_SEMAPHORE_SETS_FIELD] or queues[0] or os.listdir(_MESSAGE_QUEUES))
