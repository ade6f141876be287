"""Defines the event that every source's records are turned into."""

import platform
import posixpath
import socket
from typing import NamedTuple

from guest_agent.system_calls import FORKS, WATCHED

SYSCALL_NAMES = WATCHED.get(platform.machine(), {})
_MAX_SUBJECT = 4096
_CLONE_THREAD = 0x10000


class Event(NamedTuple):
    """An event is one thing that a sandbox did, such as opening a file or starting a program."""

    kind: str
    subject: str
    source: str
    """`sentry`, `guest kernel`, `gateway` or `monitor`."""
    process: str = ""


def decode_text(data: bytes) -> str:
    """Decodes bytes from a guest, cut to the longest subject."""
    return data[:_MAX_SUBJECT].decode(errors="replace")


def absolute_path(name: bytes, directory: bytes) -> str:
    """Returns the normalized path of `name` in `directory`.

    Links are not followed, since only the guest could.
    """
    return decode_text(posixpath.normpath(posixpath.join(directory, name)).replace(b"//", b"/"))


def format_sockaddr(raw: bytes) -> str | None:
    """Formats a `sockaddr` as address and port. Returns None unless it is IPv4 or IPv6."""
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET and len(raw) >= 8:
        return f"{socket.inet_ntop(family, raw[4:8])}:{port}"
    if family == socket.AF_INET6 and len(raw) >= 24:
        address = socket.inet_ntop(family, raw[8:24])
        if address.startswith("::ffff:") and "." in address:
            return f"{address[7:]}:{port}"
        return f"[{address}]:{port}"
    return None


def syscall_event(name: str, first_argument: int, source: str, process: str) -> Event | None:
    """Returns the event for a watched system call, or None if the call only starts a thread."""
    if name not in FORKS:
        return Event("syscall", name, source, process)
    if name == "clone" and first_argument & _CLONE_THREAD:
        return None
    return Event("fork", process, source, process)
