"""Writes a cell's stdout and stderr line by line, except in a flood.

Each line costs a system call, which in a sandbox is ten times the cost of the `print`. So lines that come by
the thousand are gathered for a moment. A flush, a new process and the cell's end send them at once.
"""

from __future__ import annotations

import _thread
import io
import os
import sys
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

_FLOOD_WRITES, _FLOOD_WITHIN_S = 2000, 0.5
_GATHER_S, _GATHER_BYTES = 0.02, 256 << 10
_STARTS_A_PROCESS = frozenset(("os.exec", "os.posix_spawn", "os.system", "subprocess.Popen"))


class _BatchingFile(io.FileIO):
    """Writes straight through, and in a flood gathers writes for a moment."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd, "w", closefd=False)
        self._hooked = False
        self._reset()

    def _reset(self) -> None:
        self._gathered = bytearray()
        self._flooding = False
        self._writes, self._counting_since = 0, monotonic()
        self._sending = _thread.RLock()
        self._timer_runs = _thread.allocate_lock()

    def write(self, data: Any) -> int:
        with self._sending:
            if self._flooding:
                self._gathered += data
                if len(self._gathered) > _GATHER_BYTES:
                    self.send()
                return len(data)
            self._writes += 1
            if self._writes == _FLOOD_WRITES:
                if monotonic() - self._counting_since < _FLOOD_WITHIN_S:
                    self._begin_flood()
                self._writes, self._counting_since = 0, monotonic()
            return super().write(data)

    def send(self) -> None:
        with self._sending:
            while self._gathered:
                del self._gathered[: super().write(bytes(self._gathered))]

    def end_flood(self) -> None:
        with self._sending:
            self._flooding = False
            self.send()

    def _begin_flood(self) -> None:
        if not self._hooked:
            self._hooked = True
            sys.addaudithook(self._on_audit_event)
            os.register_at_fork(before=self._before_fork, after_in_child=self._reset)
        if self._timer_runs.acquire(blocking=False):
            try:
                _thread.start_new_thread(self._send_in_time, ())
                self._flooding = True
            except RuntimeError:
                self._timer_runs.release()

    def _send_in_time(self) -> None:
        with suppress(OSError, ValueError):
            sleep(_GATHER_S)
            while self._gathered:
                self.send()
                sleep(_GATHER_S)
        with suppress(OSError, ValueError):
            self.end_flood()
        self._timer_runs.release()

    def _on_audit_event(self, event: str, _: object) -> None:
        if event in _STARTS_A_PROCESS:
            self.send()

    def _before_fork(self) -> None:
        self.end_flood()
        # Python warns of a fork while another thread lives.
        with self._timer_runs:
            pass


class _Output(io.TextIOWrapper):
    """Sends what was gathered on an explicit `flush`. Line buffering does not come through that method."""

    def __init__(self, fd: int) -> None:
        self._raw = _BatchingFile(fd)
        super().__init__(io.BufferedWriter(self._raw), "utf-8", "backslashreplace", line_buffering=True)

    def flush(self) -> None:
        super().flush()
        self._raw.send()


def open_stream(fd: int) -> io.TextIOWrapper:
    """Opens the text stream for descriptor 0, 1 or 2."""
    return _Output(fd) if fd else open(fd, encoding="utf-8", errors="backslashreplace", closefd=False)
