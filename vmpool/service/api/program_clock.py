"""Counts a program's time as a quiet host would give it, so that a busy host causes no time-out."""

import asyncio
from collections.abc import Awaitable, Callable

from vmpool.deadlines import SCALE
from vmpool.host.tasks import in_thread
from vmpool.runtimes.cpu_sample import CpuSample
from vmpool.runtimes.machine import Machine

_UNMEASURED_S = 0.2
"""Most programs end within this, and so cost no measurement."""
_SOONEST_S, _LATEST_S = 0.05 * SCALE, 1.0
_THREADS_IN_A_CHAIN = 3
"""A runtime hands work from thread to thread, and each may wait in turn. More would let a guest buy time."""


def counted_s(before: CpuSample, after: CpuSample, vcpus: int) -> float:
    """Returns the time between two samples, less what the machine spent waiting for a CPU."""
    elapsed_s, waits_s = after.at - before.at, after.waits_since(before)
    waited_s = min(sum(waits_s), _THREADS_IN_A_CHAIN * max(waits_s, default=0))
    # Threads that only wait for each other, or for the sandbox's own limit, are charged for their CPU.
    return min(elapsed_s, max(elapsed_s - waited_s, (after.used_s - before.used_s) / vcpus, 0))


class ProgramClock:
    """Watches one program's time-out."""

    def __init__(self, machine: Machine, vcpus: int, timeout_s: float) -> None:
        self.has_run_out = False
        self._machine = machine
        self._vcpus = vcpus
        self._timeout_s = timeout_s

    async def run(self, stop: Callable[[], Awaitable[object]]) -> None:
        """Waits until the time is up, and then calls `stop` again and again. The owner cancels it."""
        await asyncio.sleep(spent_s := min(_UNMEASURED_S, self._timeout_s / 10))
        before = await self._sample()
        while spent_s < self._timeout_s:
            await asyncio.sleep(min(max(self._timeout_s - spent_s, _SOONEST_S), _LATEST_S))
            after = await self._sample()
            spent_s += counted_s(before, after, self._vcpus)
            before = after
        self.has_run_out = True
        while True:
            await stop()
            await asyncio.sleep(_SOONEST_S)

    async def _sample(self) -> CpuSample:
        return await in_thread(lambda: CpuSample.of(self._machine))
