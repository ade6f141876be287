"""Lays out the memory in which a Python interpreter keeps what it has printed and not yet sent.

The agent shares that memory, and so gets the last words of an interpreter that crashes. stdout and stderr
each have a region of three 32-bit marks, and then the bytes.
"""

from __future__ import annotations

import os
import struct

FD = 5
CAPACITY = 64 << 10
MARKS = struct.Struct("3I")
START, END, IS_SENDING = range(3)
REGION_BYTES = MARKS.size + CAPACITY


def new_memory() -> int:
    """Returns a descriptor for the memory of one interpreter."""
    fd = os.memfd_create("unsent")
    os.ftruncate(fd, 2 * REGION_BYTES)
    return fd


def read(fd: int, region: int) -> bytes | None:
    """Returns what a dead interpreter had not sent, or None if it died while it was sending."""
    data = os.pread(fd, REGION_BYTES, region * REGION_BYTES).ljust(MARKS.size, b"\0")
    start, end, is_sending = MARKS.unpack_from(data)
    return None if is_sending else data[MARKS.size :][start:end]
