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
from vmpool.audit.log import AuditLog
from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity, HostError
from vmpool.host.tasks import Tasks
from vmpool.monitor import messages
from vmpool.monitor.settings import monitor_settings
from vmpool.service.baselines import Baselines
from vmpool.saved.lease import Lease
from vmpool.service.lifecycle.sandbox import Sandbox
from vmpool.sidecar.supervisor import Supervisor
from vmpool.text import printable

log = logging.getLogger(__name__)

_PING_EVERY_S = 2 * deadlines.SCALE
_RESTART_PAUSE_S = 0.1
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 30
_MAX_SUBJECT = 500


class _Post:
    def __init__(self, sandbox: Sandbox, learns: bool) -> None:
        self.sandbox = sandbox
        self.learns = learns
        self.key = sandbox.guest.machine.id
        self.template: str = sandbox.guest.origin["template"]["name"]
        self.attached = self.reading = self.left = False
        self.watched_fd: int | None = None
        self.reopening: asyncio.Task[None] | None = None


class Watching:
    def __init__(self, config: LiveConfig, audit: AuditLog, baselines: Baselines) -> None:
        self.enabled = config.now.monitor.enabled
        self.is_up = False
        self.monitor = Supervisor[messages.Order, messages.Report](
            "monitor", messages.Report, lambda: None, self._on_report, self._on_exit
        )
        self.on_alert: Callable[[Lease, str, dict[str, str]], None] = lambda *_: None
        self.baselines = baselines
        self._config = config
        self._audit = audit
        self._posts: dict[str, _Post] = {}
        self._tasks = Tasks()
        self._went_down = asyncio.Event()
        self._came_up = asyncio.Event()
        self._down_since: float | None = None
        self._openings = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))

    def start(self) -> None:
        self.follow_config()
        if self.enabled:
            self._tasks.start(self._keep_running())

    async def wait_until_up(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(deadlines.RECONNECT_S if self.enabled else 0):
                await self._came_up.wait()

    def follow_config(self) -> None:
        settings = monitor_settings(self._config.now)
        if settings != self.monitor.settings and self.monitor.pid:
            self.monitor.tell(settings)
        self.monitor.settings = settings

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()
        # Twice, since what the last events lead to takes another turn.
        for _ in range(2):
            with suppress(HostError):
                await self.monitor.ask(messages.Ping()) if self.is_up else None
        self.enabled = False
        await self.monitor.close()

    def check(self, pool: str, sandbox: Sandbox | None = None) -> None:
        settings = self._config.now.pools.get(pool)
        if (
            settings
            and settings.require_monitor
            and not (self.is_up and (not sandbox or sandbox.guest.machine.events))
        ):
            raise AtCapacity(
                f"The pool `{pool}` takes no work while it is unobserved. Try again shortly.", 1, "unobserved"
            )

    def watch(self, sandbox: Sandbox, adopted: bool) -> None:
        if not self.enabled:
            return
        template = sandbox.guest.origin["template"]["name"]
        learns = self.baselines.is_learning(template) if adopted else self.baselines.count_sandbox(template)
        post = _Post(sandbox, learns)
        self._posts[post.key] = post
        if adopted:
            self._gap(post, "no daemon was running")
        self._wait_for_events(post)

    def forget(self, sandbox: Sandbox) -> None:
        if not (post := self._posts.get(sandbox.guest.machine.id)) or post.left:
            return
        if post.reopening:
            post.reopening.cancel()
        if post.watched_fd is not None and _is_readable(post.watched_fd):
            self._hand_over(post)
        self._stop_waiting(post)
        post.left = True
        if post.attached:
            self.monitor.tell(messages.Finish(post.key))
        else:
            del self._posts[post.key]

    def on_decision(self, sandbox: Sandbox, destination: str, reason: str | None, skipped: int) -> None:
        """From the gateway, which leaves out repeats, and `skipped` others that were past its rate."""
        verdict, subject = "denied" if reason else "allowed", printable(destination, _MAX_SUBJECT)
        about = {"verdict": verdict, "subject": subject, "why": reason and printable(reason, 80)}
        self._audit.add("network", **_of(sandbox.lease), source="gateway", **about, skipped=skipped or None)
        if post := self._posts.get(sandbox.guest.machine.id):
            self._pass_on(post, verdict, subject, "gateway")
            if skipped:
                self._pass_on(post, "flood", "destinations", "gateway")
            if not reason and self._is_unseen(post, "destination", subject):
                self._pass_on(post, "unseen_destination", subject, "gateway")

    def _wait_for_events(self, post: _Post) -> None:
        if not (events := post.sandbox.guest.machine.events):
            if not post.reopening:
                post.reopening = self._tasks.start(self._reopen(post))
        elif self.is_up and post.watched_fd is None and not post.reading:
            post.watched_fd = events.fileno()
            asyncio.get_running_loop().add_reader(post.watched_fd, self._hand_over, post)

    def _stop_waiting(self, post: _Post) -> None:
        if post.watched_fd is not None:
            asyncio.get_running_loop().remove_reader(post.watched_fd)
        post.watched_fd = None

    def _hand_over(self, post: _Post) -> None:
        """The daemon keeps the socket too, so that events wait in it while there is no monitor."""
        self._stop_waiting(post)
        if self.is_up:
            events = post.sandbox.guest.machine.events
            fds = [os.dup(events.fileno())] if events else []
            self.monitor.tell(messages.Attach(post.key, post.sandbox.lease.pool), fds)
            post.attached, post.reading = True, bool(fds)

    def _pass_on(self, post: _Post, kind: str, subject: str, source: str) -> None:
        if not post.attached:
            self._hand_over(post)
        if post.attached:
            self.monitor.tell(messages.CheckEvent(post.key, kind, subject, source))

    def _is_unseen(self, post: _Post, kind: str, subject: str) -> bool:
        with suppress(HostError):
            return self.baselines.is_unseen(post.template, kind, subject, post.learns)
        return False

    async def _reopen(self, post: _Post) -> None:
        pause_s = _FIRST_PAUSE_S
        while not post.sandbox.guest.machine.events:
            # A guest can close its end at will, and must not keep the daemon busy that way.
            await asyncio.sleep(pause_s)
            try:
                async with self._openings:
                    await post.sandbox.guest.open_events()
            except (OSError, HostError) as error:
                if pause_s == 4 * _FIRST_PAUSE_S:
                    self._gap(post, f"its events cannot be had: {printable(str(error) or repr(error), 200)}")
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)
            post.sandbox.suspend_when_idle()
        post.reopening = None
        self._wait_for_events(post)

    def _gap(self, post: _Post, why: str, **more: Any) -> None:
        metrics.MONITOR_GAPS.inc()
        self._audit.add("gap", **_of(post.sandbox.lease), **{"source": "monitor", **more}, why=why)

    def _on_report(self, report: messages.Report) -> None:
        match report:
            case messages.Alert(key, rule, kind, subject, source, process) if key in self._posts:
                texts = {"event": kind, "subject": subject, "source": source, "process": process}
                shown = {name: printable(text, _MAX_SUBJECT) for name, text in texts.items() if text}
                self.on_alert(self._posts[key].sandbox.lease, rule, shown)
            case messages.ProgramStarted(key, path, source) if post := self._posts.get(key):
                path, source = printable(path, _MAX_SUBJECT), printable(source, 20)
                self._audit.add("program", **_of(post.sandbox.lease), subject=path, source=source)
                if self._is_unseen(post, "program", path):
                    self._pass_on(post, "unseen_program", path, source)
            case messages.EventsLost(key, source, lost, read) if (post := self._posts.get(key)) and lost > 0:
                metrics.EVENTS_LOST.inc(lost)
                self._gap(post, "events were dropped", source=printable(source, 20), lost=lost, read=read)
            case messages.SourceClosed(key) if (
                (post := self._posts.get(key)) and post.reading and not post.left
            ):
                post.reading = False
                post.sandbox.guest.machine.close_events()
                self._wait_for_events(post)
            case messages.Finished(key) if (post := self._posts.get(key)) and post.left:
                self.monitor.tell(messages.Detach(key))
            case messages.Detached(key) if (post := self._posts.get(key)) and post.left:
                del self._posts[key]

    def _on_exit(self) -> None:
        self.is_up = False
        self._down_since = self._down_since or time.monotonic()
        self._went_down.set()
        for post in list(self._posts.values()):
            self._stop_waiting(post)
            post.attached = post.reading = False
            if self.enabled:
                self._gap(post, "the monitor stopped")
            if post.left:
                del self._posts[post.key]
        if self.enabled:
            log.warning("The monitor stopped or did not answer, and is started again")
            metrics.MONITOR_GAPS.inc()
            self._audit.add("gap", source="monitor", why="the monitor stopped")

    async def _keep_running(self) -> None:
        pause_s = _RESTART_PAUSE_S
        while True:
            self._went_down.clear()
            try:
                await self.monitor.ask(messages.Ping())
            except HostError:
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _PING_EVERY_S)
                continue
            if not self.is_up and self.monitor.pid:
                self._on_up()
                pause_s = _RESTART_PAUSE_S
            with suppress(TimeoutError):
                async with asyncio.timeout(_PING_EVERY_S):
                    await self._went_down.wait()

    def _on_up(self) -> None:
        self.is_up = True
        self._came_up.set()
        if self._down_since:
            self._audit.add("monitor", outcome="back", down_s=round(time.monotonic() - self._down_since, 3))
        self._down_since = None
        for post in self._posts.values():
            self._wait_for_events(post)


def _of(lease: Lease) -> dict[str, str]:
    return {"sandbox": lease.id, "tenant": lease.tenant}


def _is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))
