"""Removes machines in the background: a few at a time, and not during a burst."""

import asyncio
import os

from vmpool.host.tasks import Tasks
from vmpool.pool.guest import Guest
from vmpool.pool.lull import Lull


class Removals:
    def __init__(self, lull: Lull) -> None:
        self._lull = lull
        self._tasks = Tasks()
        # Twice the cores, since much of a removal is waiting for the kernel.
        self._turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, guest: Guest, awaited: bool = False) -> asyncio.Task[None]:
        """The guest stops running at once. A removal that a caller awaits is not held back."""
        guest.end()
        return self._tasks.start(self._remove(guest, awaited))

    async def wait(self) -> None:
        await self._tasks.wait()

    async def _remove(self, guest: Guest, awaited: bool) -> None:
        guest.machine.halt()
        if not awaited:
            await self._lull.wait()
        async with self._turns:
            await guest.remove()
