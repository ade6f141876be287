"""Ends the outside connections that a restored microVM remembers and nobody else does."""

import os
import socket
from contextlib import suppress

from guest_agent import libc, processes

_LISTENING = "0A"
_TAKE_DESCRIPTOR = 438

_open_at_save: set[str] = set()


def _is_outside(address: str) -> bool:
    """Tells whether an IPv4 address is not loopback. In the kernel's hex, an address's first byte is last."""
    is_v4 = len(address) == 8 or address.startswith("0000000000000000FFFF0000")
    return is_v4 and not address.endswith("7F")


def _outside_sockets() -> set[str]:
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with open(table) as rows:
            for _, near, far, state, *rest in map(str.split, list(rows)[1:]):
                near, far = near.partition(":")[0], far.partition(":")[0]
                if state != _LISTENING and near != far and _is_outside(far):
                    found.add(f"socket:[{rest[5]}]")
    return found


def note_outside_connections() -> None:
    """Remembers, just before a save, which connections a restored machine will have lost."""
    global _open_at_save
    _open_at_save = _outside_sockets()


def reset_outside_connections() -> None:
    """Ends the lost connections, on which a program that only reads would wait for good.

    Programs run on during a save and a restore. So a newer connection may be lost or sound, and is probed.
    """
    if not (sockets := _outside_sockets()):
        return
    for pid, _ in processes.living():
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if (target := os.readlink(f"/proc/{pid}/fd/{name}")) in sockets:
                        _reset(pid, int(name), is_lost=target in _open_at_save)


def _reset(pid: int, fd: int, is_lost: bool) -> None:
    with open(os.pidfd_open(pid), "rb", buffering=0) as process:
        ours = libc.call("syscall", _TAKE_DESCRIPTOR, process.fileno(), fd, 0)
    with socket.socket(fileno=ours) as connection:
        if is_lost:
            # Connecting to no address at all resets a TCP socket, for everybody who holds it.
            libc.call("connect", ours, bytes(16), 16)
        else:
            # The host answers a keep-alive with a reset if it does not know the connection.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
