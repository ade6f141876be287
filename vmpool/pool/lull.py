"""Lets refill and teardown wait until a burst of callers has been served."""

import asyncio
import time

from vmpool.deadlines import SCALE

_QUIET_S = 0.05 * SCALE
_LONGEST_BURST_S = 0.5 * SCALE


class Lull:
    def __init__(self) -> None:
        self._burst_began = self._disturbed_at = 0.0

    def disturb(self) -> None:
        now = time.monotonic()
        if now - self._disturbed_at > _QUIET_S:
            self._burst_began = now
        self._disturbed_at = now

    def due_in_s(self) -> float:
        """Demand that lasts is no burst, and holds nothing back."""
        due = min(self._disturbed_at + _QUIET_S, self._burst_began + _LONGEST_BURST_S)
        return max(0, due - time.monotonic())

    async def wait(self) -> None:
        while wait_s := self.due_in_s():
            await asyncio.sleep(max(wait_s, 0.001))
