"""Brings this node in line with NATS: after each change, and now and then."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from vmpool.cluster.nats_connection import NatsConnection
from vmpool.errors import HostError

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 1, 60


class Reconciler:
    """Calls `work` for each of the `items`, and backs off from those that fail."""

    def __init__(
        self,
        nats: NatsConnection,
        what: str,
        items: Callable[[], Iterable[str]],
        work: Callable[[str], Awaitable[None]],
        every_s: float,
    ) -> None:
        self._nats = nats
        self._what = what
        self._items = items
        self._work = work
        self._every_s = every_s
        self._due = asyncio.Event()
        self._failed: dict[str, tuple[float, float, str]] = {}
        nats.on_up += [self._failed.clear, self.wake]

    def wake(self, *_: object) -> None:
        """Starts the next round at once."""
        self._due.set()

    async def run(self) -> None:
        """Does rounds for ever. An item that fails waits a while, and keeps no other waiting."""
        while True:
            self._due.clear()
            items = list(self._items())
            for gone in self._failed.keys() - items:
                del self._failed[gone]
            for item in items:
                if self._nats.up_since:
                    await self._try(item)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._every_s):
                    await self._due.wait()

    async def _try(self, item: str) -> None:
        clock = asyncio.get_running_loop().time
        retry_at, wait_s, problem = self._failed.get(item, (0, _FIRST_RETRY_S, ""))
        if clock() < retry_at:
            return
        try:
            await self._work(item)
            self._failed.pop(item, None)
        except Exception as error:
            if str(error) != problem:
                is_a_bug = not isinstance(error, HostError | OSError)
                log.warning("Cannot share the %s %s yet. %s", self._what, item, error, exc_info=is_a_bug)
            self._failed[item] = clock() + wait_s, min(2 * wait_s, _LONGEST_RETRY_S), str(error)
