"""Lets one change of state happen to a sandbox at a time: a pause, a resume, a save or a kill."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    def __init__(self) -> None:
        self._locks: dict[str, asyncio.Lock] = {}
        self._takers: Counter[str] = Counter()

    def __contains__(self, sandbox_id: str) -> bool:
        return sandbox_id in self._locks

    def __len__(self) -> int:
        return len(self._locks)

    @asynccontextmanager
    async def take(self, sandbox_id: str) -> AsyncIterator[None]:
        self._takers[sandbox_id] += 1
        try:
            async with self._locks.setdefault(sandbox_id, asyncio.Lock()):
                yield
        finally:
            self._takers[sandbox_id] -= 1
            if not self._takers[sandbox_id]:
                del self._takers[sandbox_id], self._locks[sandbox_id]
