"""Lets a few saves run at once, each with the disk and memory that it needs."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity, VmpoolError, disk_full
from vmpool.guests.save import cost_of_saving
from vmpool.host.tasks import in_thread
from vmpool.runtimes.interface import SaveCost
from vmpool.service.admission import Admission
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.text import size

FreeStorage = Callable[[int, str | None], list[asyncio.Task[None]]]
"""As `Evictor.free_storage`."""

_REFUSED = "Cannot save the sandbox, which is still running"
_RETRY_S = 5.0


def saves_per_tenant() -> int:
    """Gives how many saves a tenant may have under way. More would only share the same disk."""
    return min(max(2, len(os.sched_getaffinity(0))), 4)


class SaveQueue:
    """Admits pauses, forks and snapshots in order. A sandbox runs on while it waits.

    The host has one slot more than a tenant may take, so a tenant whose guests stall holds up nobody else.
    """

    def __init__(self, config: LiveConfig, admission: Admission, free_storage: FreeStorage) -> None:
        self._free_storage = free_storage
        self._config = config
        self._admission = admission
        self._slots = asyncio.Semaphore(saves_per_tenant() + 1)
        self._tenant_slots: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()
        self._under_way: list[SaveCost] = []
        self._one_ended = asyncio.Event()

    @asynccontextmanager
    async def admitted(
        self, sandbox: Sandbox, lasting: bool, urgent: bool = False, evicts: bool = True
    ) -> AsyncIterator[None]:
        """Waits until the sandbox may be saved, or raises if the host has no room for that.

        An `urgent` save is the operator's: it skips the tenant's queue, and may use the host's reserves.
        With `evicts`, a full disk first loses the oldest sandboxes that the daemon paused.
        """
        owner = None if urgent else sandbox.lease.tenant
        slots = self._tenant_slots.setdefault(owner, asyncio.Semaphore(saves_per_tenant()))
        with sandbox.held():
            async with slots, self._slots:
                cost = await self._wait_for_room(sandbox, lasting, urgent, evicts)
                self._under_way.append(cost)
                try:
                    yield
                finally:
                    self._under_way.remove(cost)
                    self._one_ended.set()
                    # A resume may follow at once, and must not be judged by what the save took for a moment.
                    self._admission.measure()

    async def _wait_for_room(self, sandbox: Sandbox, lasting: bool, urgent: bool, evicts: bool) -> SaveCost:
        while True:
            cost = await in_thread(partial(cost_of_saving, sandbox.guest, lasting))
            refusal = self._refusal(sandbox, cost)
            if not refusal:
                return cost
            if not self._under_way:
                # An urgent save uses the reserve up before anything is removed for it.
                kept_mib = 0 if urgent else self._config.now.limits.reserve_disk_mib
                short_mib = (
                    self._needed_mib(sandbox, cost) + kept_mib - self._admission.capacity.free_disk_mib
                )
                if evicts and short_mib > 0 and (removals := self._free_storage(short_mib << 20, None)):
                    await asyncio.wait(removals)
                    continue
                if urgent:
                    return cost
                raise refusal
            self._one_ended.clear()
            await self._one_ended.wait()

    def _needed_mib(self, sandbox: Sandbox, cost: SaveCost) -> int:
        # What is saved must also find room for its own disk when it comes back.
        return cost.disk_mib + int(sandbox.origin.host_disk_mib / self._config.now.limits.overcommit)

    def _refusal(self, sandbox: Sandbox, cost: SaveCost) -> VmpoolError | None:
        """Says why the save does not fit beside those under way, if it does not."""
        limits, capacity = self._config.now.limits, self._admission.measure()
        free_disk_mib = capacity.free_disk_mib - sum(other.disk_mib for other in self._under_way)
        free_memory_mib = capacity.free_memory_mib - sum(other.memory_mib for other in self._under_way)
        needed_mib = self._needed_mib(sandbox, cost)
        if needed_mib > free_disk_mib - limits.reserve_disk_mib:
            return disk_full(
                _REFUSED,
                f" (it may need {size(needed_mib << 20)}, and of the {size(free_disk_mib << 20)} that is "
                f"free, limits.reserve_disk_mib keeps {size(limits.reserve_disk_mib << 20)})",
            )
        if cost.memory_mib > free_memory_mib:
            return AtCapacity(
                f"{_REFUSED}: that may take {size(cost.memory_mib << 20)} of the host's memory, and "
                f"{size(max(0, free_memory_mib) << 20)} is free. Kill another sandbox, or try again later.",
                _RETRY_S,
                "host_memory",
            )
        return None
