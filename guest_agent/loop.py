"""Provides the agent's event loop. asyncio would add megabytes to every clone, and time to every cell."""

import heapq
import itertools
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress

Callback = Callable[[], None]


class Timer:
    """Holds a callback that is due later."""

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        """Keeps the callback from running."""
        self.callback = None


def report_bug() -> None:
    """Writes the current exception to the console. The agent goes on: its death would end the sandbox."""
    with suppress(OSError):
        sys.excepthook(*sys.exc_info())


class Loop:
    """Runs callbacks when descriptors are ready and when timers are due."""

    def __init__(self) -> None:
        self.before_wait: Callback | None = None
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._masks: dict[int, int] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()

    def add_reader(self, fd: int, callback: Callback) -> None:
        """Calls `callback` whenever `fd` is readable."""
        self._readers[fd] = callback
        self._update(fd)

    def remove_reader(self, fd: int) -> None:
        """Stops watching `fd` for reading."""
        self._readers.pop(fd, None)
        self._update(fd)

    def add_writer(self, fd: int, callback: Callback) -> None:
        """Calls `callback` whenever `fd` is writable."""
        self._writers[fd] = callback
        self._update(fd)

    def remove_writer(self, fd: int) -> None:
        """Stops watching `fd` for writing."""
        self._writers.pop(fd, None)
        self._update(fd)

    def call_later(self, delay_s: float, callback: Callback) -> Timer:
        """Calls `callback` once, after a delay."""
        if len(self._timers) > 1024:
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._order), timer))
        return timer

    def run_forever(self) -> None:
        """Runs the loop for good. A callback's exception is reported, and does not end it."""
        while True:
            try:
                self.run_once()
            except Exception:
                report_bug()

    def run_once(self) -> None:
        """Waits for a descriptor or a timer, and runs the callbacks that are due."""
        if self.before_wait:
            self.before_wait()
        while self._timers and not self._timers[0][2].callback:
            heapq.heappop(self._timers)
        wait_s = min(3600, max(0, self._timers[0][0] - time.monotonic())) if self._timers else -1
        for fd, events in self._epoll.poll(wait_s, 64):
            if events & ~select.EPOLLOUT and (reader := self._readers.get(fd)):
                reader()
            if events & ~select.EPOLLIN and (writer := self._writers.get(fd)):
                writer()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()

    def _update(self, fd: int) -> None:
        mask = (select.EPOLLIN if fd in self._readers else 0) | (
            select.EPOLLOUT if fd in self._writers else 0
        )
        old = self._masks.pop(fd, 0)
        if mask:
            self._masks[fd] = mask
        if mask == old:
            return
        if not old:
            self._epoll.register(fd, mask)
        elif mask:
            self._epoll.modify(fd, mask)
        else:
            self._epoll.unregister(fd)


loop = Loop()
