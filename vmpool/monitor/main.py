"""The monitor's process: it gives up root, and then does as the daemon says until the daemon is gone."""

import asyncio
import os
import socket
from functools import partial
from typing import Any

import uvloop

from vmpool.host.journal import start_logging
from vmpool.monitor.events import Event
from vmpool.monitor.rules import Rule, RuleEngine
from vmpool.monitor.watch import SandboxWatcher
from vmpool.sidecar.control import ControlChannel
from vmpool.sidecar.privileges import MONITOR_UID, drop_privileges


class Monitor:
    """It only reports. What follows from an alert is for the daemon to say."""

    def __init__(self, end: socket.socket) -> None:
        self._control = ControlChannel(end, self._obey, lambda: os._exit(0))
        self._watchers: dict[str, SandboxWatcher] = {}

    def _obey(self, message: list[Any], fds: list[int]) -> None:
        number, kind, arguments = message
        getattr(self, f"_on_{kind}")(arguments, fds)
        if number:
            self._control.send([number, None])

    def _on_configure(self, settings: dict[str, Any], _: list[int]) -> None:
        self._events_per_s = settings["max_events_per_s"]
        self._rules = [Rule(name, fields) for name, fields in settings["rules"].items()]
        for watcher in self._watchers.values():
            watcher.engine.set_rules(self._rules)

    def _on_ping(self, *_: object) -> None:
        pass

    def _on_attach(self, arguments: dict[str, Any], fds: list[int]) -> None:
        if (key := arguments["key"]) not in self._watchers:
            engine = RuleEngine(arguments["pool"], self._rules)
            self._watchers[key] = SandboxWatcher(engine, self._events_per_s, partial(self._report, key))
        for fd in fds:
            self._watchers[key].read_from(socket.socket(fileno=fd))

    def _on_event(self, arguments: dict[str, Any], _: list[int]) -> None:
        if watcher := self._watchers.get(arguments["key"]):
            watcher.handle(Event(*arguments["event"]))

    def _on_finish(self, arguments: dict[str, Any], _: list[int]) -> None:
        self._watchers[arguments["key"]].finish()
        self._report(arguments["key"], "finished")

    def _on_detach(self, arguments: dict[str, Any], _: list[int]) -> None:
        del self._watchers[arguments["key"]]
        self._report(arguments["key"], "detached")

    def _report(self, key: str, event: str, *details: object) -> None:
        self._control.send([event, key, *details])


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
    start_logging(prefix="monitor: ")
    uvloop.run(_run())
