"""The monitor's process: it gives up root, and then does as the daemon says until the daemon is gone."""

import asyncio
import os
import socket
from functools import partial
from typing import Any

import uvloop

from vmpool.host.journal import start_logging
from vmpool.monitor.events import Event
from vmpool.monitor.rules import Judge, Rule
from vmpool.monitor.watch import Watch
from vmpool.sidecar.control import Control
from vmpool.sidecar.privileges import MONITOR_UID, drop_privileges


class Monitor:
    """It only reports. What follows from an alert is for the daemon to say."""

    def __init__(self, end: socket.socket) -> None:
        self._control = Control(end, self._obey, lambda: os._exit(0))
        self._watches: dict[str, Watch] = {}

    def _obey(self, message: list[Any], fds: list[int]) -> None:
        number, kind, arguments = message
        getattr(self, f"_on_{kind}")(arguments, fds)
        if number:
            self._control.send([number, None])

    def _on_configure(self, settings: dict[str, Any], _: list[int]) -> None:
        self._events_per_s = settings["max_events_per_s"]
        self._rules = [Rule(name, fields) for name, fields in settings["rules"].items()]
        for watch in self._watches.values():
            watch.judge.follow(self._rules)

    def _on_ping(self, *_: object) -> None:
        pass

    def _on_attach(self, arguments: dict[str, Any], fds: list[int]) -> None:
        if (key := arguments["key"]) not in self._watches:
            judge = Judge(arguments["pool"], self._rules)
            self._watches[key] = Watch(judge, self._events_per_s, partial(self._report, key))
        for fd in fds:
            self._watches[key].read_from(socket.socket(fileno=fd))

    def _on_event(self, arguments: dict[str, Any], _: list[int]) -> None:
        if watch := self._watches.get(arguments["key"]):
            watch.see(Event(*arguments["event"]))

    def _on_finish(self, arguments: dict[str, Any], _: list[int]) -> None:
        self._watches[arguments["key"]].finish()
        self._report(arguments["key"], "finished")

    def _on_detach(self, arguments: dict[str, Any], _: list[int]) -> None:
        del self._watches[arguments["key"]]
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
