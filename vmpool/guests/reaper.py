"""Removes machines in the background: a few at a time, and not during a burst."""

import asyncio

from vmpool.guests.burst_gate import BurstGate
from vmpool.guests.guest import Guest
from vmpool.host.cpu import parallel_tasks
from vmpool.host.tasks import Tasks


class Reaper:
    """Owns each guest from its end until its machine is gone."""

    def __init__(self, gate: BurstGate) -> None:
        self._gate = gate
        self.removals = Tasks()
        self._slots = asyncio.Semaphore(parallel_tasks())

    def remove(self, guest: Guest, awaited: bool = False) -> asyncio.Task[None]:
        """Stops a guest at once, and removes it soon. A removal that a caller awaits is not held back."""
        guest.end()
        return self.removals.start(self._remove(guest, awaited))

    async def _remove(self, guest: Guest, awaited: bool) -> None:
        guest.machine.suspend()
        if not awaited:
            await self._gate.wait()
        async with self._slots:
            await guest.remove()
