"""Keeps the end of what a machine's runtime and guest kernel print, to explain a failure."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path

from vmpool.text import printable

_READ_BYTES = 64 << 10
_KEPT_BYTES = 4 << 10
_READ_EVERY_S = 0.05
_SHOWN_LINES, _LINE_CHARACTERS = 6, 400

# How Go, Rust and Linux begin the report of a fatal error.
_PANICS = (b"panic: ", b"fatal error: ", b"panicked at ", b"Kernel panic - ")
_GO_FRAME = re.compile(rb"\s*(created by )?(gvisor\.dev|runtime|main)[/.]|\t")


class Console:
    """Reads the FIFO that a machine prints to.

    A guest controls how much is printed. So this reads a bounded amount each second, and keeps little of it.
    """

    def __init__(self, path: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._fd: int | None = open_fifo(path)
        self._tail = b""
        self._panic = b""
        self._timer: asyncio.TimerHandle | None = None
        self._listen()

    def has_printed(self, text: bytes) -> bool:
        """Tells whether the last lines hold this text, in any case."""
        self._read()
        return text.lower() in (self._panic + self._tail).lower()

    def summary(self) -> str:
        """Gives one line for an error message: the start of a panic, or else the last lines."""
        self._read()
        # Go's stack frames would bury the cause.
        report = self._panic or self._tail
        lines = [line for line in report.splitlines() if line.strip() and not _GO_FRAME.match(line)]
        shown = lines[:_SHOWN_LINES] if self._panic else lines[-_SHOWN_LINES:]
        return " | ".join(printable(line.strip(), _LINE_CHARACTERS) for line in shown)

    def transcript(self) -> str:
        """Gives all that is kept, stack frames included, as one line for the log."""
        self._read()
        report = self._tail if self._panic in self._tail else self._panic
        lines = (line.strip() for line in report.splitlines())
        return " | ".join(printable(line, _LINE_CHARACTERS) for line in lines if line)

    def clear(self) -> None:
        """Forgets what was printed so far, so that it is not taken for the cause of a later failure."""
        self._read()
        self._tail = self._panic = b""

    def close(self) -> None:
        """Stops reading, and closes the FIFO. What was kept can still be asked for."""
        if self._timer:
            self._timer.cancel()
        if self._fd is not None:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = None

    def _listen(self) -> None:
        assert self._fd is not None
        self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        assert self._fd is not None
        self._read()
        self._loop.remove_reader(self._fd)
        self._timer = self._loop.call_later(_READ_EVERY_S, self._listen)

    def _read(self) -> None:
        if self._fd is not None:
            with suppress(BlockingIOError):
                self._keep(os.read(self._fd, _READ_BYTES))

    def _keep(self, data: bytes) -> None:
        # A panic's first lines matter, and a dump of every stack may follow them.
        text = self._tail + data
        start = max(map(text.rfind, _PANICS))
        if start >= 0:
            self._panic = text[start : start + _KEPT_BYTES]
        elif self._panic:
            self._panic = (self._panic + data)[:_KEPT_BYTES]
        self._tail = text[-_KEPT_BYTES:]


def open_fifo(path: Path) -> int:
    """Opens a console so that it never looks closed, and a writer never waits for a reader."""
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)
