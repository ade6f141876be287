"""The callers that wait for a clone: bounded in number, and served one tenant after another."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from vmpool.errors import AtCapacity

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lines: dict[str, deque[asyncio.Future[T]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def join(self, tenant: str, refusal: AtCapacity) -> asyncio.Future[T]:
        """In a full queue, the tenant with the most places gives one up, so none can shut the others out."""
        if len(self) >= self.limit:
            greediest = max(self._lines, key=lambda name: len(self._lines[name]))
            if len(self._lines[greediest]) <= len(self._lines.get(tenant, ())) + 1:
                raise refusal
            if not (displaced := self._lines[greediest].pop()).done():
                displaced.set_exception(refusal)
        place: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._lines.setdefault(tenant, deque()).append(place)
        return place

    def leave(self, tenant: str, place: asyncio.Future[T]) -> None:
        if place in self._lines.get(tenant, ()):
            self._lines[tenant].remove(place)
            if not self._lines[tenant]:
                del self._lines[tenant]

    def next(self) -> asyncio.Future[T] | None:
        while self._lines:
            tenant = next(iter(self._lines))
            line = self._lines.pop(tenant)
            place = line.popleft()
            if line:
                self._lines[tenant] = line
            if not place.done():
                return place
        return None
