"""Writes a cell's stdout and stderr line by line, except in a flood.

Each line costs a system call, which in a sandbox is ten times the cost of the `print`. So lines that come by
the thousand are gathered for a moment. A flush, a new process and the cell's end send them at once. What
waits, an unfinished line included, is in memory that the agent reads after a crash.
"""

from __future__ import annotations

import _thread
import ctypes
import io
import os
import sys
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from guest_agent import unsent
from guest_agent.unsent import CAPACITY, END, IS_SENDING, START

_FLOOD_LINES, _FLOOD_WITHIN_S = 2000, 0.5
_GATHER_S = 0.02
_STARTS_A_PROCESS = frozenset(("os.exec", "os.posix_spawn", "os.system", "subprocess.Popen"))
_READ_AND_WRITE, _SHARED = 3, 1


def _write(fd: int, data: memoryview) -> int:
    try:
        return os.write(fd, data)
    except BlockingIOError:
        # An earlier cell, or a child process, has changed the pipe's mode.
        os.set_blocking(fd, True)
        return 0


class _Sender:
    """Holds what waits for one descriptor, and decides when it is sent."""

    def __init__(self, fd: int, region: memoryview) -> None:
        self._fd = fd
        self._is_hooked = False
        self._reset(region)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _reset(self, region: memoryview) -> None:
        self._marks = region[: unsent.MARKS.size].cast("I")
        self._waiting = region[unsent.MARKS.size :]
        self._is_flooding = self._has_written = self._is_due = False
        self._lines, self._counting_since = 0, monotonic()
        self._lock = _thread.RLock()
        self._timer_runs = _thread.allocate_lock()

    @property
    def has_waiting(self) -> bool:
        return self._marks[END] > 0

    def write(self, data: Any) -> int:
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        with self._lock:
            start = self._marks[END]
            end = start + len(data)
            if end > CAPACITY:
                return self._write_past_the_end(data)
            self._waiting[start:end] = data
            self._marks[END] = end
            if self._is_flooding:
                self._has_written = True
                if self._is_due:
                    self.send()
            elif b"\n" in data or b"\r" in data:
                self.send()
                self._count_line()
        return len(data)

    def send(self) -> None:
        with self._lock:
            marks, self._is_due = self._marks, False
            try:
                marks[IS_SENDING] = marks[START] < marks[END]
                while marks[START] < marks[END]:
                    marks[START] += _write(self._fd, self._waiting[marks[START] : marks[END]])
                marks[END] = marks[START] = 0
            finally:
                marks[IS_SENDING] = False

    def _write_past_the_end(self, data: bytes) -> int:
        self.send()
        if len(data) <= CAPACITY:
            return self.write(data)
        rest = memoryview(data)
        while rest:
            rest = rest[_write(self._fd, rest) :]
        return len(data)

    def _count_line(self) -> None:
        self._lines += 1
        if self._lines == _FLOOD_LINES:
            if monotonic() - self._counting_since < _FLOOD_WITHIN_S:
                self._begin_flood()
            self._lines, self._counting_since = 0, monotonic()

    def _begin_flood(self) -> None:
        if not self._is_hooked:
            self._is_hooked = True
            sys.addaudithook(self._on_audit_event)
        if self._timer_runs.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._watch_flood, ())
                self._is_flooding = True
            except RuntimeError:
                self._timer_runs.release()

    def _watch_flood(self) -> None:
        """Has the writer send now and then, and sends only after a silence itself.

        A crash in the middle of another thread's send would leave it unknown how much had gone.
        """
        sleep(_GATHER_S)
        while self._has_written and self._is_flooding:
            self._has_written, self._is_due = False, True
            sleep(_GATHER_S)
        self._end_flood()
        self._timer_runs.release()

    def _end_flood(self) -> None:
        with self._lock, suppress(OSError):
            self._is_flooding = False
            self.send()

    def _on_audit_event(self, event: str, _: object) -> None:
        if event in _STARTS_A_PROCESS:
            self.send()

    def _before_fork(self) -> None:
        self._end_flood()
        # Python warns of a fork while another thread lives.
        with self._timer_runs:
            pass

    def _after_fork(self) -> None:
        self._reset(memoryview(bytearray(unsent.REGION_BYTES)))


class _Buffer(io.BufferedWriter):
    """Is `sys.stdout.buffer` or `sys.stderr.buffer`. It leaves the buffering to a sender."""

    def __init__(self, fd: int, sender: _Sender) -> None:
        self._sender = sender
        super().__init__(io.FileIO(fd, "w", closefd=False), 1)

    def write(self, data: Any) -> int:
        return self._sender.write(data)

    def flush(self) -> None:
        self._sender.send()


class Streams:
    """Opens the interpreter's standard streams."""

    def __init__(self) -> None:
        memory, size = _map_unsent(), unsent.REGION_BYTES
        self._senders = {1: _Sender(1, memory[:size]), 2: _Sender(2, memory[size:])}

    def send(self) -> None:
        """Sends what waits for stdout and stderr."""
        for sender in self._senders.values():
            if sender.has_waiting:
                with suppress(OSError):
                    sender.send()

    def open(self, fd: int) -> io.TextIOWrapper:
        """Opens the text stream for descriptor 0, 1 or 2."""
        if fd == 0:
            return open(fd, encoding="utf-8", errors="backslashreplace", closefd=False)
        buffer = _Buffer(fd, self._senders[fd])
        return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", write_through=True)


def _map_unsent() -> memoryview:
    """Maps the memory that the agent shares. The module `mmap` would keep a low descriptor open."""
    size, mmap = 2 * unsent.REGION_BYTES, ctypes.CDLL(None).mmap
    mmap.restype = ctypes.c_void_p
    address = mmap(None, ctypes.c_size_t(size), _READ_AND_WRITE, _SHARED, unsent.FD, ctypes.c_long(0))
    os.close(unsent.FD)
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
