"""Wraps the Linux calls that `os` lacks in a Python built against an old C library, as conda-forge's is."""

from guest_agent import libc

_PIDFD_OPEN = 434  # On every architecture.
_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    """Opens a descriptor that becomes readable when the process ends."""
    return libc.call("syscall", _PIDFD_OPEN, pid, 0)


def memfd_create(name: str) -> int:
    """Opens a new file that exists only in memory."""
    return libc.call("memfd_create", name.encode(), _MFD_CLOEXEC)
