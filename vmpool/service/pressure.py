"""Keeps admission told of the host's room, and frees memory before the kernel has to."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from vmpool.host.room import measure_room
from vmpool.host.tasks import in_thread
from vmpool.service.roster import Roster
from vmpool.service.sandbox import Sandbox

log = logging.getLogger(__name__)

_FASTEST_MIB_S = 4096
_SOONEST_S, _LATEST_S = 0.01, 1.0


async def watch_room(roster: Roster, state_dir: Path) -> None:
    """Admission counts what sandboxes may ask for, but disks in memory and other programs add to that."""
    admission = roster.admission
    while True:
        with suppress(OSError):
            admission.room = measure_room(state_dir)
        spare_mib = admission.room.free_memory_mib - admission.reserve_memory_mib // 2
        if spare_mib < 0 and roster.running:
            await _end_the_largest(roster)
        else:
            wait_s = spare_mib / _FASTEST_MIB_S if roster.running else _LATEST_S / 4
            await asyncio.sleep(min(max(wait_s, _SOONEST_S), _LATEST_S))


async def _end_the_largest(roster: Roster) -> None:
    def memory_of(sandbox: Sandbox) -> int:
        return sandbox.guest.machine.usage()[0]

    candidates = list(roster.running.values())
    largest = await in_thread(lambda: max(candidates, key=memory_of))
    log.warning(
        "The host is out of memory, so its largest sandbox is ended", extra={"sandbox": largest.lease.id}
    )
    detail = "the host ran out of memory, and it was the largest"
    if removal := roster.end(largest, "host_memory", detail, awaited=True):
        await asyncio.wait([removal])
