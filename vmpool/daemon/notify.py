"""Tells systemd how the daemon is, if systemd started it."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

_STATUS_EVERY_S = 10


class Notifier:
    """Sends notifications to systemd's socket, if there is one."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks for the daemon.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_s = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6

    @property
    def is_supervised(self) -> bool:
        return bool(self._address)

    def tell(self, *lines: str) -> None:
        """Sends lines such as `READY=1`, and ignores a failure."""
        if self._address:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            with suppress(OSError), socket.socket(socket.AF_UNIX, kind) as systemd:
                systemd.sendto("\n".join(lines).encode(), self._address)

    async def heartbeat(self, describe: Callable[[], str]) -> None:
        """Feeds the watchdog from the event loop, so that a loop that hangs gets the daemon restarted."""
        while self._address:
            self.tell("WATCHDOG=1", f"STATUS={describe()}")
            await asyncio.sleep(min(self._watchdog_s / 3 or _STATUS_EVERY_S, _STATUS_EVERY_S))
