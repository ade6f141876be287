"""Runs the monitor's process, which gives up root and then follows orders until the daemon is gone."""

import asyncio
import os
import socket
from typing import Any, assert_never

import uvloop

from vmpool.host.journal import start_logging
from vmpool.monitor import messages
from vmpool.monitor.events import Event
from vmpool.monitor.rules import Rule, RuleEngine
from vmpool.monitor.watch import SandboxWatcher
from vmpool.sidecar.link import DaemonLink
from vmpool.sidecar.privileges import MONITOR_UID, drop_privileges


class Monitor:
    """The monitor follows the daemon's orders, and holds a watcher for each sandbox that is attached.

    It only reports. What follows from an alert is for the daemon to say.
    """

    def __init__(self, end: socket.socket) -> None:
        self._daemon = DaemonLink[messages.Order, messages.Report](end, messages.Order, self._on_order)
        self._watchers: dict[str, SandboxWatcher] = {}

    def _on_order(self, order: messages.Order, fds: list[int], number: int) -> None:
        match order:
            case messages.Configure():
                self._configure(order)
            case messages.Ping():
                pass
            case messages.Attach(key, pool):
                self._attach(key, pool, fds)
            case messages.CheckEvent(key, kind, subject, source):
                if watcher := self._watchers.get(key):
                    watcher.handle(Event(kind, subject, source))
            case messages.Finish(key):
                self._watchers[key].finish()
                self._daemon.report(messages.Finished(key))
            case messages.Detach(key):
                del self._watchers[key]
                self._daemon.report(messages.Detached(key))
            case _:
                assert_never(order)
        if number:
            self._daemon.reply(number)

    def _configure(self, settings: messages.Configure) -> None:
        self._events_per_s = settings.max_events_per_s
        self._rules = [Rule(name, fields) for name, fields in settings.rules.items()]
        for watcher in self._watchers.values():
            watcher.engine.set_rules(self._rules)

    def _attach(self, key: str, pool: str, fds: list[int]) -> None:
        if key not in self._watchers:
            engine = RuleEngine(pool, self._rules)
            self._watchers[key] = SandboxWatcher(key, engine, self._events_per_s, self._daemon.report)
        for fd in fds:
            self._watchers[key].read_from(socket.socket(fileno=fd))


async def _run() -> None:
    def give_up(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The next monitor starts clean, and the gap is recorded.
        loop.default_exception_handler(context)
        os._exit(1)

    asyncio.get_running_loop().set_exception_handler(give_up)
    drop_privileges(MONITOR_UID)
    Monitor(socket.socket(fileno=0))
    await asyncio.Event().wait()


def main() -> None:
    """Runs the monitor, whose standard input is its channel to the daemon."""
    start_logging(prefix="monitor: ")
    uvloop.run(_run())
