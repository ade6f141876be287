"""Lets refill and teardown wait until a burst of callers has been served."""

import asyncio
import time

from vmpool.deadlines import SCALE

_QUIET_S = 0.05 * SCALE
_LONGEST_BURST_S = 0.5 * SCALE


class BurstGate:
    """Tells background work how long to wait, from the times of recent claims."""

    def __init__(self) -> None:
        self._burst_began = self._demand_at = 0.0

    def note_demand(self) -> None:
        """Records that a caller was served just now."""
        now = time.monotonic()
        if now - self._demand_at > _QUIET_S:
            self._burst_began = now
        self._demand_at = now

    def due_in_s(self) -> float:
        """Returns how long background work should still wait. Demand that lasts holds nothing back."""
        due = min(self._demand_at + _QUIET_S, self._burst_began + _LONGEST_BURST_S)
        return max(0, due - time.monotonic())

    async def wait(self) -> None:
        """Returns once the burst is over."""
        while wait_s := self.due_in_s():
            await asyncio.sleep(max(wait_s, 0.001))
