"""Connects sandboxes to the monitor, and records what it and the gateway report.

As with the gateway, the monitor first hears of a sandbox when that has an event, so a claim sends nothing.
"""

import asyncio
import logging
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vmpool import deadlines, metrics
from vmpool.errors import AtCapacity, HostError
from vmpool.gateway.messages import Decision
from vmpool.guests.guest import Guest
from vmpool.host.cpu import parallel_tasks
from vmpool.host.tasks import Tasks, wait_at_most
from vmpool.monitor import messages
from vmpool.monitor.settings import monitor_settings
from vmpool.saved.lease import Lease
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sidecars.baselines import Baselines
from vmpool.service.state import LocalState
from vmpool.sidecar.supervisor import Supervisor
from vmpool.text import printable

log = logging.getLogger(__name__)

_PING_EVERY_S = 2 * deadlines.SCALE
_RESTART_PAUSE_S = 0.1
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 30
_MAX_SUBJECT = 500


class _Watch:
    """Holds what the daemon knows of one guest's events."""

    def __init__(self, sandbox: Sandbox, learns: bool) -> None:
        self.sandbox = sandbox
        self.guest = sandbox.guest
        self.key = self.guest.machine.id
        self.learns = learns
        self.attached = self.reading = self.left = False
        self.watched_fd: int | None = None
        self.reopening: asyncio.Task[None] | None = None


class MonitorClient:
    """Is the daemon's end of the monitor. It calls `on_alert` with a sandbox, a rule's name and the event."""

    def __init__(self, local: LocalState, on_alert: Callable[[Sandbox, str, dict[str, str]], None]) -> None:
        self.enabled = local.config.now.monitor.enabled
        self.is_up = False
        self.process = Supervisor[messages.Order, messages.Report](
            "monitor", messages.Report, lambda: None, self._on_report, self._on_exit
        )
        self._on_alert = on_alert
        self.baselines = Baselines(local.config, local.store)
        self._config = local.config
        self._audit = local.audit
        self._watches: dict[str, _Watch] = {}
        self._tasks = Tasks()
        self._went_down = asyncio.Event()
        self._came_up = asyncio.Event()
        self._down_since: float | None = None
        self._openings = asyncio.Semaphore(parallel_tasks())

    def start(self) -> None:
        """Starts the monitor, and keeps it running."""
        self.follow_config()
        if self.enabled:
            self._tasks.start(self._keep_running())

    async def wait_until_up(self) -> None:
        """Waits a short while for the monitor to answer."""
        await wait_at_most(deadlines.RECONNECT_S if self.enabled else 0, self._came_up.wait())

    def follow_config(self) -> None:
        """Gives the monitor the configured rules."""
        settings = monitor_settings(self._config.now)
        if settings != self.process.settings and self.process.pid:
            self.process.tell(settings)
        self.process.settings = settings

    async def close(self) -> None:
        """Lets the monitor report its last events, and stops it."""
        self._tasks.cancel()
        await self._tasks.wait()
        # Twice, since what the last events lead to takes another turn.
        for _ in range(2):
            if self.is_up:
                with suppress(HostError):
                    await self.process.ask(messages.Ping())
        self.enabled = False
        await self.process.close()

    def check_observed(self, pool: str, guest: Guest | None = None) -> None:
        """Raises if the pool requires the monitor, and that is down or does not see the guest."""
        settings = self._config.now.pools.get(pool)
        is_observed = self.is_up and (not guest or guest.machine.events)
        if settings and settings.require_monitor and not is_observed:
            problem = f"The pool `{pool}` takes no work while it is unobserved. Try again shortly."
            raise AtCapacity(problem, 1, "unobserved")

    def watch(self, sandbox: Sandbox, is_new: bool) -> None:
        """Hands a running sandbox's events to the monitor, when it first has one."""
        if not self.enabled:
            return
        template, counts = sandbox.origin.template.name, is_new and not sandbox.origin.tenant_made
        learns = self.baselines.count_sandbox(template) if counts else self.baselines.is_learning(template)
        watch = self._watches[sandbox.guest.machine.id] = _Watch(sandbox, learns)
        self._wait_for_events(watch)

    def record_gap(self, guest: Guest, why: str) -> None:
        """Records that some of a guest's events were not seen."""
        if watch := self._watches.get(guest.machine.id):
            self._gap(watch, why)

    def forget(self, guest: Guest) -> None:
        """Has the monitor read a guest's last events, when it stops running."""
        if not (watch := self._watches.get(guest.machine.id)) or watch.left:
            return
        if watch.reopening:
            watch.reopening.cancel()
        if watch.watched_fd is not None and _is_readable(watch.watched_fd):
            self._hand_over(watch)
        self._stop_waiting(watch)
        watch.left = True
        if watch.attached:
            self.process.tell(messages.Finish(watch.key))
        else:
            del self._watches[watch.key]

    def record_decision(self, sandbox: Sandbox, decision: Decision) -> None:
        """Records what the gateway allowed or denied, and holds it against the rules."""
        reason, skipped = decision.reason, decision.skipped
        verdict, subject = "denied" if reason else "allowed", printable(decision.destination, _MAX_SUBJECT)
        about = {"verdict": verdict, "subject": subject, "why": reason and printable(reason, 80)}
        self._audit.add("network", **_of(sandbox.lease), source="gateway", **about, skipped=skipped or None)
        if watch := self._watches.get(sandbox.lease.machine):
            self._pass_on(watch, verdict, subject, "gateway")
            if skipped:
                self._pass_on(watch, "flood", "destinations", "gateway")
            if not reason and self._is_unseen(watch, "destination", subject):
                self._pass_on(watch, "unseen_destination", subject, "gateway")

    def _wait_for_events(self, watch: _Watch) -> None:
        if not (events := watch.guest.machine.events):
            if not watch.reopening:
                watch.reopening = self._tasks.start(self._reopen(watch))
        elif self.is_up and watch.watched_fd is None and not watch.reading:
            watch.watched_fd = events.fileno()
            asyncio.get_running_loop().add_reader(watch.watched_fd, self._hand_over, watch)

    def _stop_waiting(self, watch: _Watch) -> None:
        if watch.watched_fd is not None:
            asyncio.get_running_loop().remove_reader(watch.watched_fd)
        watch.watched_fd = None

    def _hand_over(self, watch: _Watch) -> None:
        """Gives the monitor the socket.

        The daemon keeps it too, so that events wait while there is no monitor.
        """
        self._stop_waiting(watch)
        if self.is_up:
            events = watch.guest.machine.events
            fds = [os.dup(events.fileno())] if events else []
            self.process.tell(messages.Attach(watch.key, watch.sandbox.lease.pool), fds)
            watch.attached, watch.reading = True, bool(fds)

    def _pass_on(self, watch: _Watch, kind: str, subject: str, source: str) -> None:
        if not watch.attached:
            self._hand_over(watch)
        if watch.attached:
            self.process.tell(messages.CheckEvent(watch.key, kind, subject, source))

    def _is_unseen(self, watch: _Watch, kind: str, subject: str) -> bool:
        # Its tenant would decide what is usual, and might do so under the name of an operator's template.
        if watch.sandbox.origin.tenant_made:
            return False
        with suppress(HostError):
            return self.baselines.is_unseen(watch.sandbox.origin.template.name, kind, subject, watch.learns)
        return False

    async def _reopen(self, watch: _Watch) -> None:
        pause_s = _FIRST_PAUSE_S
        while not watch.guest.machine.events:
            # A guest can close its end at will, and must not keep the daemon busy that way.
            await asyncio.sleep(pause_s)
            try:
                async with self._openings:
                    await watch.guest.open_events()
            except (OSError, HostError) as error:
                if pause_s == 4 * _FIRST_PAUSE_S:
                    self._gap(watch, f"its events cannot be had: {printable(str(error) or repr(error), 200)}")
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)
            watch.sandbox.suspend_when_idle()
        watch.reopening = None
        self._wait_for_events(watch)

    def _gap(self, watch: _Watch, why: str, **more: Any) -> None:
        metrics.MONITOR_GAPS.inc()
        self._audit.add("gap", **_of(watch.sandbox.lease), **{"source": "monitor", **more}, why=why)

    def _on_report(self, report: messages.Report) -> None:
        if not (watch := self._watches.get(report.key)):
            return
        match report:
            case messages.Alert(_, rule, kind, subject, source, process):
                texts = {"event": kind, "subject": subject, "source": source, "process": process}
                shown = {name: printable(text, _MAX_SUBJECT) for name, text in texts.items() if text}
                self._on_alert(watch.sandbox, rule, shown)
            case messages.ProgramStarted(_, path, source):
                path, source = printable(path, _MAX_SUBJECT), printable(source, 20)
                self._audit.add("program", **_of(watch.sandbox.lease), subject=path, source=source)
                if self._is_unseen(watch, "program", path):
                    self._pass_on(watch, "unseen_program", path, source)
            case messages.EventsLost(_, source, lost, read) if lost > 0:
                metrics.EVENTS_LOST.inc(lost)
                self._gap(watch, "events were dropped", source=printable(source, 20), lost=lost, read=read)
            case messages.SourceClosed() if watch.reading and not watch.left:
                watch.reading = False
                watch.guest.machine.close_events()
                self._wait_for_events(watch)
            case messages.Finished() if watch.left:
                self.process.tell(messages.Detach(watch.key))
            case messages.Detached() if watch.left:
                del self._watches[watch.key]

    def _on_exit(self) -> None:
        self.is_up = False
        self._down_since = self._down_since or time.monotonic()
        self._went_down.set()
        for watch in list(self._watches.values()):
            self._stop_waiting(watch)
            watch.attached = watch.reading = False
            if self.enabled:
                self._gap(watch, "the monitor stopped")
            if watch.left:
                del self._watches[watch.key]
        if self.enabled:
            log.warning("The monitor stopped or did not answer, and is started again")
            metrics.MONITOR_GAPS.inc()
            self._audit.add("gap", source="monitor", why="the monitor stopped")

    async def _keep_running(self) -> None:
        pause_s = _RESTART_PAUSE_S
        while True:
            self._went_down.clear()
            try:
                await self.process.ask(messages.Ping())
            except HostError:
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _PING_EVERY_S)
                continue
            if not self.is_up and self.process.pid:
                self._on_up()
                pause_s = _RESTART_PAUSE_S
            await wait_at_most(_PING_EVERY_S, self._went_down.wait())

    def _on_up(self) -> None:
        self.is_up = True
        self._came_up.set()
        if self._down_since:
            self._audit.add("monitor", outcome="back", down_s=round(time.monotonic() - self._down_since, 3))
        self._down_since = None
        for watch in self._watches.values():
            self._wait_for_events(watch)


def _of(lease: Lease) -> dict[str, str]:
    return {"sandbox": lease.id, "tenant": lease.tenant}


def _is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))
