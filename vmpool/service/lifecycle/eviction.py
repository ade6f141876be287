"""Frees the host's memory before the kernel has to, and removes what was paused for too long."""

import asyncio
import logging
import time
from contextlib import suppress

from vmpool.host.tasks import in_thread
from vmpool.service.admission import Admission
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Cause, Frozen, Paused, Sandbox
from vmpool.service.sandboxes.table import SandboxTable

log = logging.getLogger(__name__)

_FASTEST_MIB_S = 4096
_SOONEST_S, _LATEST_S = 0.01, 1.0


async def watch_memory(manager: SandboxManager, table: SandboxTable, admission: Admission) -> None:
    """Keeps admission told of the host's capacity, and ends sandboxes while its memory is nearly gone.

    Admission counts what sandboxes may ask for, but disks in memory and other programs add to that.
    """
    tried_to_save: set[str] = set()
    while True:
        with suppress(OSError):
            admission.measure()
        spare_mib = admission.capacity.free_memory_mib - admission.reserve_memory_mib // 2
        if spare_mib >= 0:
            tried_to_save.clear()
        elif await _evict_one(manager, list(table.resident.values()), tried_to_save):
            continue
        wait_s = spare_mib / _FASTEST_MIB_S if table.resident else _LATEST_S / 4
        await asyncio.sleep(min(max(wait_s, _SOONEST_S), _LATEST_S))


async def _evict_one(manager: SandboxManager, resident: list[Sandbox], tried_to_save: set[str]) -> bool:
    """Ends the largest sandbox, and says whether there was one.

    Evidence goes last, and only after a try to save it.
    """
    candidates = [sandbox for sandbox in resident if not sandbox.lease.quarantine]
    is_evidence = not candidates
    for sandbox in resident:
        if not isinstance(sandbox.state, Frozen) or sandbox.lock.locked():
            continue
        if sandbox.id not in tried_to_save:
            tried_to_save.add(sandbox.id)
            manager.in_background(manager.save_evidence(sandbox))
        elif is_evidence:
            candidates.append(sandbox)
    if not candidates:
        return False
    largest = await in_thread(lambda: max(candidates, key=_memory_of))
    # Meanwhile it may have been paused or quarantined, and then the next look chooses anew.
    cause = Cause("host_memory", "the host ran out of memory, and it was the largest")
    if largest.resident and (removal := manager.end(largest, cause, force=is_evidence, awaited=True)):
        log.warning(
            "The host is out of memory, so its largest sandbox is ended", extra={"sandbox": largest.id}
        )
        await asyncio.wait([removal])
    return True


def _memory_of(sandbox: Sandbox) -> int:
    guest = sandbox.resident
    return guest.machine.usage()[0] if guest else 0


def end_long_paused(manager: SandboxManager, table: SandboxTable, most_s: float) -> None:
    """Ends the sandboxes that have been paused for more than `most_s`."""
    cutoff = time.time() - most_s
    for sandbox in table:
        is_due = isinstance(sandbox.state, Paused) and sandbox.state.saved.manifest.saved_at < cutoff
        if is_due and not sandbox.lock.locked():
            manager.end(sandbox, Cause("idle", f"it was paused for more than {most_s:g} s"))
