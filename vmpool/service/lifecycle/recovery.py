"""Takes over the sandboxes of an earlier daemon, and removes all else that it left."""

import asyncio
import logging

from vmpool import deadlines
from vmpool.errors import VmpoolError
from vmpool.guests.guest import Guest
from vmpool.runtimes.machine import Machine
from vmpool.saved.origin import Origin
from vmpool.saved.store import paused_key
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.records import record_end
from vmpool.service.sandboxes.sandbox import Cause, Paused, Running, Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)


async def recover(
    local: LocalState, manager: SandboxManager, gateway: GatewayClient, monitor: MonitorClient
) -> None:
    """Adopts every running and paused sandbox. The running ones are held until `wait_for_callers`."""

    async def greet(sandbox: Sandbox, guest: Guest) -> None:
        try:
            guest.link.keep_orphans()
            # It may have been in the middle of a save.
            await guest.resume()
            await gateway.reconnect(sandbox)
        except (OSError, VmpoolError):
            manager.end(sandbox, Cause("lost", "its agent did not answer the restarted daemon"))
        else:
            if sandbox.lease.quarantine:
                manager.in_background(manager.save_evidence(sandbox))

    found = [Machine.found(path) for path in local.state_dir.glob("machines/*")]
    leftovers = {machine.id: machine for machine in found}
    paused = {saved.manifest.lease.id: saved for saved in local.saved if not saved.manifest.name}
    greetings = []
    for lease in local.store.leases():
        machine, saved = leftovers.get(lease.machine), paused.get(lease.id)
        # Both exist if the daemon died at the end of a pause or a resume. The newer one counts.
        was_paused = saved and saved.manifest.lease.machine == lease.machine
        if was_paused or not machine or machine.exited.done():
            local.store.delete_lease(lease.id)
            if paused_key(lease.id) not in local.saved:
                cause = Cause("lost", "it stopped while the daemon was away")
                record_end(local, lease, cause)
            continue
        del leftovers[machine.id]
        if paused.pop(lease.id, None):
            local.saved.remove(paused_key(lease.id))
        guest = Guest(machine, Origin.parse(machine.record["origin"]))
        sandbox = manager.adopt(lease, Running(guest))
        monitor.record_gap(guest, "no daemon was running")
        sandbox.hold()
        greetings.append(greet(sandbox, guest))
    for saved in sorted(paused.values(), key=lambda saved: saved.manifest.saved_at):
        manager.adopt(saved.manifest.lease, Paused(saved))
    await asyncio.gather(*greetings, *(machine.remove() for machine in leftovers.values()))
    if found:
        adopted = len(local.sandboxes.resident)
        log.info("Adopted %d sandboxes and removed %d leftovers", adopted, len(found) - adopted)


async def wait_for_callers(manager: SandboxManager, adopted: list[Sandbox]) -> None:
    """Gives callers a while to pick their calls up, and then drops the results that nobody came for."""
    for sandbox in adopted:
        sandbox.release()
    await asyncio.sleep(deadlines.PICK_UP_S)
    for sandbox in adopted:
        if guest := sandbox.resident:
            guest.link.release_orphans()
            if sandbox.lease.once and not sandbox.in_use:
                manager.end(sandbox, Cause("killed", "its caller did not come back after a restart"))
