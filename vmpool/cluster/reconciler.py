"""Brings this node in line with NATS: after each change, and now and then."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from vmpool.cluster.nats_connection import NatsConnection
from vmpool.errors import HostError
from vmpool.host.tasks import wait_at_most

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 1, 60


@dataclass
class Reconciler:
    """Calls `work` for each of the `items`, and backs off from those that fail."""

    nats: NatsConnection
    what: str
    items: Callable[[], Iterable[str]]
    work: Callable[[str], Awaitable[None]]
    every_s: float

    def __post_init__(self) -> None:
        self._due = asyncio.Event()
        self._failed: dict[str, tuple[float, float, str]] = {}
        self.nats.on_up += [self._failed.clear, self.wake]

    def wake(self, *_: object) -> None:
        """Starts the next round at once."""
        self._due.set()

    async def run(self) -> None:
        """Does rounds for ever. An item that fails waits a while, and keeps no other waiting."""
        while True:
            self._due.clear()
            items = list(self.items())
            for gone in self._failed.keys() - items:
                del self._failed[gone]
            for item in items:
                if self.nats.up_since:
                    await self._try(item)
            await wait_at_most(self.every_s, self._due.wait())

    async def _try(self, item: str) -> None:
        clock = asyncio.get_running_loop().time
        retry_at, wait_s, problem = self._failed.get(item, (0, _FIRST_RETRY_S, ""))
        if clock() < retry_at:
            return
        try:
            await self.work(item)
            self._failed.pop(item, None)
        except Exception as error:
            if str(error) != problem:
                is_a_bug = not isinstance(error, HostError | OSError)
                log.warning("Cannot share the %s %s yet. %s", self.what, item, error, exc_info=is_a_bug)
            self._failed[item] = clock() + wait_s, min(2 * wait_s, _LONGEST_RETRY_S), str(error)
