"""Queues the callers that wait for a clone."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import filterfalse
from typing import Generic, TypeVar

from vmpool.errors import AtCapacity

T = TypeVar("T")


class FairQueue(Generic[T]):
    """Holds a bounded number of waiters, and serves one tenant after another."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._queues: dict[str, deque[asyncio.Future[T]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def join(self, tenant: str, refusal: AtCapacity) -> asyncio.Future[T]:
        """Adds a waiter, or raises `refusal`.

        In a full queue, the tenant with the most waiters loses one, so that none can shut the others out.
        """
        if len(self) >= self.limit:
            greediest = max(self._queues, key=lambda name: len(self._queues[name]))
            if len(self._queues[greediest]) <= len(self._queues.get(tenant, ())) + 1:
                raise refusal
            if not (displaced := self._queues[greediest].pop()).done():
                displaced.set_exception(refusal)
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(tenant, deque()).append(waiter)
        return waiter

    def leave(self, tenant: str, waiter: asyncio.Future[T]) -> None:
        """Takes out a waiter that has given up."""
        if waiter in self._queues.get(tenant, ()):
            self._queues[tenant].remove(waiter)
            if not self._queues[tenant]:
                del self._queues[tenant]

    def next(self, must_wait: Callable[[str], bool] = lambda _: False) -> asyncio.Future[T] | None:
        """Takes out the oldest waiter of the next tenant in turn, other than those that `must_wait`."""
        while (tenant := next(filterfalse(must_wait, self._queues), None)) is not None:
            queue = self._queues.pop(tenant)
            waiter = queue.popleft()
            if queue:
                self._queues[tenant] = queue
            if not waiter.done():
                return waiter
        return None
