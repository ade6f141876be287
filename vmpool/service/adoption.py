"""Takes over the claimed sandboxes of a daemon that died, and removes all else that it left."""

import asyncio
import logging
from pathlib import Path

from vmpool import deadlines
from vmpool.errors import VmpoolError
from vmpool.pool.guest import Guest
from vmpool.runtimes.machine import Machine
from vmpool.saved.shelf import Shelf, paused_key
from vmpool.service.lease import Lease
from vmpool.service.network import Network
from vmpool.service.roster import Roster
from vmpool.service.sandbox import Sandbox

log = logging.getLogger(__name__)


async def adopt(directory: Path, leases: list[Lease], roster: Roster, shelf: Shelf, network: Network) -> None:
    async def greet(sandbox: Sandbox) -> None:
        try:
            # It may have been in the middle of a save.
            sandbox.guest.link.keep_orphans()
            await sandbox.guest.resume()
            await network.resume(sandbox)
        except (OSError, VmpoolError):
            roster.end(sandbox, "lost", "its agent did not answer the restarted daemon")

    found = [Machine.found(path) for path in directory.iterdir()] if directory.exists() else []
    machines = {machine.id: machine for machine in found}
    greetings = []
    for lease in leases:
        key = paused_key(lease.id)
        saved = shelf.paused(lease.id)
        # Both exist if the daemon died at the end of a pause or a resume. The newer one counts.
        was_paused = saved and saved.manifest.lease["machine"] == lease.machine
        if not was_paused and lease.machine in machines and not machines[lease.machine].exited.done():
            sandbox = roster.enter(lease, Guest(machines.pop(lease.machine)), stored=True)
            # Until callers can connect, it is not idle.
            sandbox.hold()
            greetings.append(greet(sandbox))
            if saved:
                shelf.remove(key)
        else:
            roster.forget(lease)
            if key not in shelf:
                roster.note_end(lease, "lost", "it stopped while the daemon was away")
    await asyncio.gather(*greetings, *(machine.remove() for machine in machines.values()))
    if found:
        adopted = len(roster.running)
        log.info("Adopted %d sandboxes and removed %d leftovers", adopted, len(found) - adopted)


async def wait_for_callers(roster: Roster, adopted: list[Sandbox]) -> None:
    """Starts when callers can connect. What they have not picked up after a while is left to itself."""
    for sandbox in adopted:
        sandbox.release()
    await asyncio.sleep(deadlines.PICK_UP_S)
    for sandbox in adopted:
        sandbox.guest.link.release_orphans()
        if sandbox.lease.once and not sandbox.in_use:
            roster.end(sandbox, "killed", "its caller did not come back after a restart")
