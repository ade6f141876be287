"""Makes room when the host is short of it, in the order that costs users least.

Ready clones and caches go first. Then sandboxes are paused, the idle ones first. Work is lost only when
a disk or a quota is full, and never that of a sandbox which a user paused.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from vmpool.errors import AtCapacity, DiskFull, VmpoolError
from vmpool.host.tasks import in_thread
from vmpool.pool.manager import PoolManager
from vmpool.service.admission import Resources
from vmpool.service.caches import Caches
from vmpool.service.lifecycle.activity import WINDOW_S, busy_among
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Cause, Paused, Sandbox
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

_FASTEST_MIB_S = 4096
_SOONEST_S, _LATEST_S = 0.01, 1.0
_RELIEF_S = 2
"""How long one pause may take before the next begins, since a hostile guest can stall its own."""


@dataclass(frozen=True)
class Evictor:
    """Chooses what gives way for memory, for storage, and for a tenant that has less than its share."""

    local: LocalState
    manager: SandboxManager
    pools: PoolManager
    caches: Caches

    # Storage

    def free_storage(self, wanted_bytes: int, tenant: str | None) -> list[asyncio.Task[None]]:
        """Ends the oldest sandboxes that the daemon paused, if together they free that much.

        With a `tenant` it is that one's quota that is full, and else the disk. The tasks delete the files.
        For the disk it first prunes the caches instead, and the caller asks again if that was not enough.
        """
        if tenant is None and (pruning := self.caches.make_room()):
            return [pruning]
        removals = []
        for sandbox in self.local.sandboxes.oldest_evictable(wanted_bytes, tenant):
            assert isinstance(sandbox.state, Paused)
            full = "its tenant's quota for saved sandboxes (max_stored_mib)" if tenant else "the host's disk"
            detail = (
                f"the daemon paused it at {_moment(sandbox.state.saved.manifest.saved_at)}, and removed it "
                f"at {_moment(time.time())} as the oldest such sandbox, because {full} was full"
            )
            removals.append(self.manager.end(sandbox, Cause("storage", detail)))
        return [removal for removal in removals if removal]

    # Admission

    async def make_room(self, tenant: str, wanted: Resources) -> None:
        """Tries to make room for sandboxes that the host has none for. Admission then decides."""
        admission = self.local.admission
        admission.check_caller(tenant, wanted)
        tried: set[str] = set()
        while refusal := admission.shortage_for(wanted):
            if refusal.reason == "host_disk":
                if not (removals := self.free_storage(admission.disk_shortfall_mib(wanted) << 20, None)):
                    return
                await asyncio.wait(removals)
            elif not await self._pause_one_for(tenant, wanted, refusal, tried):
                return
            admission.measure()

    async def _pause_one_for(
        self, tenant: str, wanted: Resources, refusal: AtCapacity, tried: set[str]
    ) -> bool:
        """Pauses an idle sandbox of the tenant that is furthest over its share. Says if there was one."""
        admission, resident = self.local.admission, self.local.sandboxes.resident.values()
        for other in admission.tenants_that_yield_to(tenant, wanted, refusal):
            idle = [box for box in resident if box.lease.tenant == other and _may_pause(box, tried)]
            if not (idle := [sandbox for sandbox in idle if not sandbox.is_in_a_call]):
                continue
            tried.update(sandbox.id for sandbox in await busy_among(idle))
            still_idle = [box for box in idle if _may_pause(box, tried) and not box.is_in_a_call]
            if not still_idle or other not in admission.tenants_that_yield_to(tenant, wanted, refusal):
                return True
            # The refusal makes the room that comes free this tenant's.
            with suppress(AtCapacity):
                admission.check_host(tenant, wanted)
                return True
            longest_idle = max(still_idle, key=lambda sandbox: sandbox.idle_s)
            tried.add(longest_idle.id)
            with suppress(VmpoolError):
                await self.manager.pause(longest_idle, "fair_share", urgent=True)
            return True
        return False

    # Memory

    async def watch_memory(self) -> None:
        """Keeps admission told of the host's capacity, and frees memory before the kernel has to.

        Admission counts what sandboxes may ask for, but the runtimes and other programs add to that.
        """
        admission = self.local.admission
        tried: set[str] = set()
        while True:
            with suppress(OSError):
                admission.measure()
            spare_mib = admission.capacity.free_memory_mib - admission.reserve_memory_mib // 2
            if spare_mib >= 0:
                tried.clear()
                wait_s = spare_mib / _FASTEST_MIB_S if self.local.sandboxes.resident else _LATEST_S / 4
            elif relief := self.pools.drop_ready_clones() or await self._relieve_memory(-spare_mib, tried):
                await asyncio.wait(relief, timeout=_RELIEF_S)
                continue
            else:
                wait_s = _LATEST_S / 4
            await asyncio.sleep(min(max(wait_s, _SOONEST_S), _LATEST_S))

    async def _relieve_memory(self, short_mib: int, tried: set[str]) -> list[asyncio.Task[None]]:
        """Begins to move one sandbox out of memory, unless all of them together would not be enough."""
        guests = {box: guest for box in self.local.sandboxes.resident.values() if (guest := box.resident)}
        if not guests:
            return []
        used = await in_thread(
            lambda: {sandbox: guest.machine.usage()[0] for sandbox, guest in guests.items()}
        )
        candidates = [box for box in used if box.resident and box.id not in tried and not box.lock.locked()]
        if not candidates or sum(used.values()) < short_mib << 20:
            return []
        chosen = max(candidates, key=lambda box: (not box.is_in_a_call, box.idle_s > WINDOW_S, used[box]))
        tried.add(chosen.id)
        log.warning(
            "The host is short of memory, so sandbox %s gives way", chosen.id, extra={"sandbox": chosen.id}
        )
        return [self.manager.in_background(self._move_out_of_memory(chosen))]

    async def _move_out_of_memory(self, sandbox: Sandbox) -> None:
        if sandbox.lease.quarantine:
            await self.manager.save_evidence(sandbox)
            return
        why = "it was made for one call"
        if not sandbox.lease.once:
            with suppress(DiskFull):
                await self.manager.pause(sandbox, "host_memory", urgent=True)
                return
            why = "the disk was too full to pause it"
        await self.manager.kill(sandbox, Cause("host_memory", f"the host ran out of memory, and {why}"))


def _may_pause(sandbox: Sandbox, tried: set[str]) -> bool:
    is_lasting = not (sandbox.lease.once or sandbox.lease.quarantine)
    return is_lasting and bool(sandbox.resident) and sandbox.id not in tried and not sandbox.lock.locked()


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
