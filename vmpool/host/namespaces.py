"""Enters namespaces on the calling thread, which the process that it starts then inherits.

Call these only on a thread that ends afterwards. Nothing pins such a namespace, so it vanishes with its last
process, together with its mounts and devices: there is nothing to clean up or to leak.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path

from vmpool.host.process import start_time

_libc = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_NETWORK = 0x0002_0000, 0x4000_0000
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND = 1, 2, 4, 8, 32, 4096
_RECURSIVE, _SLAVE = 1 << 14, 1 << 19
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def _check(result: int, subject: str | Path) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(subject))


def _mount(source: str | Path, target: str | Path, kind: str, flags: int, options: str = "") -> None:
    source_name, target_name = os.fsencode(source), os.fsencode(target)
    _check(
        _libc.mount(source_name, target_name, kind.encode(), ctypes.c_ulong(flags), options.encode()), source
    )


def enter_private_mounts() -> None:
    """Enters a new mount namespace, whose mounts the host does not see."""
    _check(_libc.unshare(_NEW_MOUNTS), "a mount namespace")
    _mount("none", "/", "", _RECURSIVE | _SLAVE)


def enter_private_network() -> None:
    """Enters a new, empty network namespace."""
    _check(_libc.unshare(_NEW_NETWORK), "a network namespace")


def enter_network_of(pid: int, started_at: int) -> None:
    """Enters the network namespace of the process with this pid and start time."""
    with open(f"/proc/{pid}/ns/net", "rb") as namespace:
        # Checked after opening, in case another process has the pid by now.
        if start_time(pid) != started_at:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        _check(_libc.setns(namespace.fileno(), _NEW_NETWORK), "a network namespace")


def listen_on_loopback() -> socket.socket:
    """Brings up the loopback of a new network namespace, and listens on a free port there."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return socket.create_server(("127.0.0.1", 0))


def bind_read_only(source: Path, target: Path) -> None:
    """Mounts a file at `target`, read-only and not executable."""
    target.touch()
    _mount(source, target, "", _BIND)
    _mount(source, target, "", _REMOUNT | _BIND | _READ_ONLY | _NO_SETUID | _NO_DEVICES | _NO_EXEC)


def mount_tmpfs(target: Path, size_mib: int) -> None:
    """Makes a directory, and mounts a private tmpfs of this size on it."""
    target.mkdir()
    _mount("tmpfs", target, "tmpfs", _NO_SETUID | _NO_DEVICES, f"size={size_mib}m,mode=700")
