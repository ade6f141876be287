"""Under Firecracker: ends the outside connections that a restored machine remembers and nobody else does."""

import os
from contextlib import suppress

from guest_agent import libc, processes

_LISTENING = "0A"
_TAKE_DESCRIPTOR = 438


def _is_outside(address: str) -> bool:
    """Takes the kernel's hexadecimal, in which the last byte is an IPv4 address's first."""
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


def reset_outside_connections() -> None:
    """Otherwise a program that only reads would wait for good."""
    if not (sockets := _outside_sockets()):
        return
    for pid, _ in processes.living():
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{name}") in sockets:
                        _disconnect(pid, int(name))


def _disconnect(pid: int, fd: int) -> None:
    with open(os.pidfd_open(pid), "rb", buffering=0) as process:
        ours = libc.call("syscall", _TAKE_DESCRIPTOR, process.fileno(), fd, 0)
    try:
        # Connecting to no address at all resets a TCP socket, for everybody who holds it.
        libc.call("connect", ours, bytes(16), 16)
    finally:
        os.close(ours)
