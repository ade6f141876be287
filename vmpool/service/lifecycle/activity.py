"""Measures on the host what sandboxes do between calls: their use of the CPU, and of disks in memory."""

import asyncio
from collections.abc import Iterable
from functools import partial

from vmpool.deadlines import SCALE
from vmpool.guests.guest import Guest
from vmpool.host.tasks import in_thread
from vmpool.runtimes.cpu_sample import CpuSample
from vmpool.runtimes.machine import Machine
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.state import LocalState

_GLANCE_S = 0.5 * SCALE
WINDOW_S = 5 * SCALE
"""A busy sandbox is never idle for longer than this."""
_BUSY_SHARE = 0.05
"""Of one core."""
_BUSY_SHARE_IF_IT_SPINS = 0.15
"""Such a runtime uses up to 7% with nothing to do."""
_STARVED_SHARE = 0.3
"""A thread that waits for a CPU this much of the time has work, however little a crowded host gives it."""


async def busy_among(sandboxes: Iterable[Sandbox], window_s: float | None = None) -> list[Sandbox]:
    """Returns the sandboxes that want CPU in the next moment or `window_s`, and counts that as their use."""
    machines = {sandbox: guest.machine for sandbox in sandboxes if (guest := _guest_that_may_work(sandbox))}
    if not machines:
        return []

    def sample_all() -> dict[Sandbox, CpuSample]:
        return {sandbox: CpuSample.of(machine) for sandbox, machine in machines.items()}

    before = await in_thread(sample_all)
    await asyncio.sleep(window_s or _GLANCE_S)
    after = await in_thread(sample_all)
    busy = [box for box, machine in machines.items() if _was_busy(machine, before[box], after[box])]
    for sandbox in busy:
        sandbox.restart_idle_time()
    return busy


def _was_busy(machine: Machine, before: CpuSample, after: CpuSample) -> bool:
    elapsed_s = after.at - before.at
    least = _BUSY_SHARE_IF_IT_SPINS if machine.spins else _BUSY_SHARE
    is_starved = max(after.waits_since(before), default=0) > _STARVED_SHARE * elapsed_s
    return is_starved or after.used_s - before.used_s > least * elapsed_s


async def watch_activity(local: LocalState) -> None:
    """Keeps busy sandboxes from being idle, and tells admission of the disks that are in memory."""
    resident = local.sandboxes.resident
    while True:
        await asyncio.gather(busy_among(resident.values(), WINDOW_S), asyncio.sleep(WINDOW_S))
        guests = {box.id: guest for box in resident.values() if (guest := box.resident) and box.was_used}
        if not guests:
            continue
        for sandbox_id, mib in (await in_thread(partial(_disks_in_memory_mib, guests))).items():
            if sandbox_id in resident:
                local.admission.note_disk_in_memory(sandbox_id, mib)


def _guest_that_may_work(sandbox: Sandbox) -> Guest | None:
    guest = sandbox.resident
    return guest if guest and sandbox.was_used and not guest.machine.suspended else None


def _disks_in_memory_mib(guests: dict[str, Guest]) -> dict[str, int]:
    return {key: guest.runtime.disk_in_memory(guest.machine) >> 20 for key, guest in guests.items()}
