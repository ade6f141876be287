"""Reads one sandbox's events.

Each sandbox has a socket and a rate of its own, so it can crowd out no other.
"""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from vmpool import deadlines
from vmpool.host.token_bucket import TokenBucket
from vmpool.monitor.events import Event
from vmpool.monitor.linux_audit import AuditReader
from vmpool.monitor.messages import Alert, EventsLost, ProgramStarted, Report, SourceClosed
from vmpool.monitor.rules import RuleEngine
from vmpool.monitor.sentry import SentryReader

_BATCH_S = 0.005
"""The pause between reads. Waking for each event would cost the guest more than the event does."""
_BURST_S = 2
_MAX_PROGRAMS = 500
_REPORT_LOSSES_EVERY_S = 10
_LAST_READS = 64
_HIDDEN_AFTER_S = 1 * deadlines.SCALE
"""A guest that is throttled may pause between a call's two points."""
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, struct.error)


class SandboxWatcher:
    """A watcher reads one sandbox's events at a bounded rate, and reports programs, alerts and losses."""

    def __init__(
        self, key: str, engine: RuleEngine, events_per_s: float, report: Callable[[Report], None]
    ) -> None:
        self._key = key
        self.engine = engine
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._reader: SentryReader | AuditReader | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._rate_limit = TokenBucket(events_per_s, _BURST_S * events_per_s)
        self._programs: set[int] = set()
        self._read_count = self._malformed = self._hidden = 0
        self._hidden_timer: asyncio.TimerHandle | None = None
        self._flood_noted = False
        self._last_loss_report: tuple[float, int] = (-_REPORT_LOSSES_EVERY_S, 0)

    def read_from(self, stream: socket.socket) -> None:
        """Starts to read events from a socket, after finishing with the previous one."""
        self.finish()
        stream.setblocking(False)
        self._reader = SentryReader(stream) if stream.type == socket.SOCK_SEQPACKET else AuditReader(stream)
        self._poll()

    def handle(self, event: Event) -> None:
        """Reports an event's program if that is new, and each rule that the event breaks."""
        if (
            event.kind == "exec"
            and len(self._programs) < _MAX_PROGRAMS
            and hash(event.subject) not in self._programs
        ):
            self._programs.add(hash(event.subject))
            self._report(ProgramStarted(self._key, event.subject, event.source))
        for rule in self.engine.evaluate(event):
            self._report(Alert(self._key, rule, event.kind, event.subject, event.source, event.process))

    def finish(self) -> None:
        """Reads what is left, and closes the socket. A sandbox may end right after it breaks a rule."""
        if not (reader := self._reader):
            return
        with suppress(EOFError, OSError):
            for _ in range(_LAST_READS):
                if not self._read_once(reader):
                    break
        if isinstance(reader, SentryReader):
            # No more points can come, so the first look begins a count that the second ends.
            for _ in range(2):
                self._count_hidden(reader)
        self._report_losses(reader, at_once=True)
        for timer in (self._timer, self._hidden_timer):
            if timer:
                timer.cancel()
        self._hidden_timer = None
        self._loop.remove_reader(reader.stream.fileno())
        reader.stream.close()
        self._reader = None

    def _poll(self) -> None:
        reader = self._reader
        assert reader
        self._loop.remove_reader(reader.stream.fileno())
        try:
            if not self._rate_limit.take(0):
                self._note_flood()
            elif count := self._read_once(reader):
                self._rate_limit.take(count)
            else:
                self._loop.add_reader(reader.stream.fileno(), self._poll)
                return
        except (EOFError, OSError):
            self.finish()
            self._report(SourceClosed(self._key))
            return
        self._report_losses(reader)
        self._timer = self._loop.call_later(_BATCH_S, self._poll)

    def _read_once(self, reader: SentryReader | AuditReader) -> int:
        records = reader.read()
        self._read_count += len(records)
        for raw in records:
            try:
                event = reader.parse(raw)
            except _MALFORMED:
                self._malformed += 1
                continue
            if event:
                self.handle(event)
        if not isinstance(reader, SentryReader):
            return len(records)
        if not self._hidden_timer and any(reader.awaited.values()):
            self._look_for_hidden(reader)
        return reader.count_events(records)

    def _look_for_hidden(self, reader: SentryReader) -> None:
        self._count_hidden(reader)
        self._report_losses(reader)
        self._hidden_timer = None
        if any(reader.awaited.values()) or self._lost(reader) > self._last_loss_report[1]:
            self._hidden_timer = self._loop.call_later(_HIDDEN_AFTER_S, self._look_for_hidden, reader)

    def _count_hidden(self, reader: SentryReader) -> None:
        for kind, count in reader.take_hidden().items():
            # In a flood, gVisor drops either point of a call for lack of room.
            if not self._flood_noted:
                self.handle(Event("hidden", kind, "monitor"))
            self._hidden += count

    def _lost(self, reader: SentryReader | AuditReader) -> int:
        return reader.dropped + self._malformed + self._hidden

    def _note_flood(self) -> None:
        """Raises the `flood` event, once.

        While nothing is read, the source waits a little, and then drops and counts the rest.
        """
        if not self._flood_noted:
            self._flood_noted = True
            self.handle(Event("flood", "events", "monitor"))

    def _report_losses(self, reader: SentryReader | AuditReader, at_once: bool = False) -> None:
        reported_at, reported = self._last_loss_report
        lost = self._lost(reader)
        if lost > reported and (at_once or time.monotonic() > reported_at + _REPORT_LOSSES_EVERY_S):
            self._last_loss_report = time.monotonic(), lost
            self._report(EventsLost(self._key, reader.source, lost - reported, self._read_count))
