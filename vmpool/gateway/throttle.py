"""Limits the rate of something that a guest can cause."""

import asyncio
import time

_BURST_S = 0.25


class Throttle:
    """A throttle holds work to a rate.

    Work is paid for afterwards, and the next waits until the debt is gone.
    """

    def __init__(self, per_s: float) -> None:
        self.per_s = per_s
        self._paid_at = 0.0

    def spend(self, amount: float) -> None:
        """Records work that was done."""
        self._paid_at = max(self._paid_at, time.monotonic() - _BURST_S) + amount / self.per_s

    async def wait(self) -> None:
        """Waits until the work so far is within the rate."""
        while (debt_s := self._paid_at - time.monotonic()) > 0:
            await asyncio.sleep(max(debt_s, 0.001))
