"""Mounts file systems."""

import ctypes
import os

from guest_agent import libc

READ_ONLY, NO_SETUID, NO_DEVICES, REMOUNT = 1, 2, 4, 32
NO_ACCESS_TIME, BIND, MOVE, RECURSIVE = 1024, 4096, 8192, 16384


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    """Mounts on a target, which it makes as a directory if it is missing."""
    if not os.path.exists(target):
        os.makedirs(target)
    libc.call(
        "mount", source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
