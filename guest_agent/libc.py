"""Makes the system calls that Python does not wrap."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Calls a function of the C library, and raises OSError if it returns -1."""
    result: int = getattr(_libc, name)(*arguments)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


class SystemInfo(ctypes.Structure):
    """Mirrors Linux's `struct sysinfo`."""

    _fields_ = (
        ("_times", ctypes.c_long * 4),
        ("total_bytes", ctypes.c_ulong),
        ("free_bytes", ctypes.c_ulong),
        ("_other_memory", ctypes.c_ulong * 4),
        ("threads", ctypes.c_ushort),
        ("_rest", ctypes.c_ulong * 4),
    )


def system_info() -> SystemInfo:
    """Returns the machine's memory and its number of threads."""
    info = SystemInfo()
    call("sysinfo", ctypes.byref(info))
    return info


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory.

    Otherwise each buffer for a read is mapped, faulted in and unmapped, which costs more than the read.
    """
    trim_threshold, mmap_threshold = -1, -3
    if tune := getattr(_libc, "mallopt", None):
        tune(mmap_threshold, 4 << 20)
        tune(trim_threshold, 8 << 20)
