"""Writes to a non-blocking descriptor without waiting, on the agent's loop or on asyncio's."""

import os
from collections import deque
from collections.abc import Callable
from typing import Protocol


class WritingLoop(Protocol):
    """Names what a `Writer` needs of an event loop."""

    def add_writer(self, fd: int, callback: Callable[[], None], /) -> object: ...

    def remove_writer(self, fd: int, /) -> object: ...


class Writer:
    """Buffers what a descriptor cannot take yet.

    Calls `on_drain` when a backlog is gone. Once the reader has left, it drops what it is given.
    """

    def __init__(self, loop: WritingLoop, fd: int, piece_bytes: int | None = None) -> None:
        self.on_drain: Callable[[], None] | None = None
        self._piece_bytes = piece_bytes
        self.backlog = 0
        self.broken = False
        self._loop = loop
        self._fd = fd
        self._chunks: deque[memoryview] = deque()
        self._waiting = False

    def write(self, data: bytes) -> None:
        """Writes what it can now, and the rest when the descriptor is ready."""
        if data and not self.broken:
            self._chunks.append(memoryview(data))
            self.backlog += len(data)
            if not self._waiting:
                self._flush()

    def hold(self) -> None:
        """Lets go of the descriptor, and keeps the backlog for `move_to`."""
        self._loop.remove_writer(self._fd)
        self._waiting = True
        self._fd = -1

    def move_to(self, fd: int) -> None:
        """Goes on writing the backlog, to another descriptor."""
        self._fd = fd
        self._loop.add_writer(fd, self._flush)

    def stop(self) -> None:
        """Drops the backlog. The descriptor stays with its owner."""
        self.broken = True
        self._chunks.clear()
        self.backlog = 0
        if self._waiting:
            self._waiting = False
            self._loop.remove_writer(self._fd)

    def _flush(self) -> None:
        was_waiting = self._waiting
        try:
            while self._chunks:
                written = os.write(self._fd, self._chunks[0][: self._piece_bytes])
                self.backlog -= written
                if rest := self._chunks.popleft()[written:]:
                    self._chunks.appendleft(rest)
        except BlockingIOError:
            if not self._waiting:
                self._waiting = True
                self._loop.add_writer(self._fd, self._flush)
            return
        except OSError:
            self.stop()
        if self._waiting:
            self._waiting = False
            self._loop.remove_writer(self._fd)
        if was_waiting and self.on_drain:
            self.on_drain()
