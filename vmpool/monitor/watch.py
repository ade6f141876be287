"""One sandbox at the monitor. It has a socket and a rate of its own, so it can crowd out no other."""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from vmpool.host.bucket import Bucket
from vmpool.monitor.events import Event
from vmpool.monitor.linux_audit import AuditReader
from vmpool.monitor.rules import Judge
from vmpool.monitor.sentry import SentryReader

_GATHER_S = 0.005
"""Between reads. Waking for each event would cost the guest more than the event does."""
_BURST_S = 2
_MAX_PROGRAMS = 500
_TELL_COUNTS_EVERY_S = 10
_LAST_READS = 64
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, struct.error)


class Watch:
    def __init__(self, judge: Judge, events_per_s: float, report: Callable[..., None]) -> None:
        self.judge = judge
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._reader: SentryReader | AuditReader | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._allowance = Bucket(events_per_s, _BURST_S * events_per_s)
        self._programs: set[int] = set()
        self._read = self._malformed = 0
        self._held_back = False
        self._told: tuple[float, int] = (-_TELL_COUNTS_EVERY_S, 0)

    def read_from(self, stream: socket.socket) -> None:
        self.finish()
        stream.setblocking(False)
        self._reader = (SentryReader if stream.type == socket.SOCK_SEQPACKET else AuditReader)(stream)
        self._take_some()

    def see(self, event: Event) -> None:
        if (
            event.kind == "exec"
            and len(self._programs) < _MAX_PROGRAMS
            and hash(event.subject) not in self._programs
        ):
            self._programs.add(hash(event.subject))
            self._report("program", *event[1:])
        for rule in self.judge.broken_by(event):
            self._report("alert", rule, *event)

    def finish(self) -> None:
        """Reads what is left, since a sandbox may end right after its deed."""
        if not (reader := self._reader):
            return
        with suppress(EOFError, OSError):
            for _ in range(_LAST_READS):
                if not self._read_once(reader):
                    break
        self._tell_counts(reader, at_once=True)
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(reader.stream.fileno())
        reader.stream.close()
        self._reader = None

    def _take_some(self) -> None:
        reader = self._reader
        assert reader
        self._loop.remove_reader(reader.stream.fileno())
        try:
            if not self._allowance.take(0):
                self._hold_back()
            elif count := self._read_once(reader):
                self._allowance.take(count)
            else:
                self._loop.add_reader(reader.stream.fileno(), self._take_some)
                return
        except (EOFError, OSError):
            self.finish()
            self._report("closed")
            return
        self._tell_counts(reader)
        self._timer = self._loop.call_later(_GATHER_S, self._take_some)

    def _read_once(self, reader: SentryReader | AuditReader) -> int:
        reports = reader.read()
        self._read += len(reports)
        for raw in reports:
            try:
                event = reader.parse(raw)
            except _MALFORMED:
                self._malformed += 1
                continue
            if event:
                self.see(event)
        return len(reports)

    def _hold_back(self) -> None:
        """The source then waits a little, and drops and counts the rest."""
        if not self._held_back:
            self._held_back = True
            self.see(Event("flood", "events", "monitor"))

    def _tell_counts(self, reader: SentryReader | AuditReader, at_once: bool = False) -> None:
        told_at, told = self._told
        lost = reader.dropped + self._malformed
        if lost > told and (at_once or time.monotonic() > told_at + _TELL_COUNTS_EVERY_S):
            self._told = time.monotonic(), lost
            self._report("lost", reader.source, lost - told, self._read)
