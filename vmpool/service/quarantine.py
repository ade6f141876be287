"""Cuts a sandbox off, and keeps it as evidence."""

import asyncio
import logging
from typing import Any

from vmpool.audit.log import AuditLog
from vmpool.errors import SandboxGone, VmpoolError
from vmpool.host.tasks import to_the_end
from vmpool.pool.guest import Guest
from vmpool.service.caller import DAEMON
from vmpool.service.lease import Lease
from vmpool.service.network import Network
from vmpool.service.pausing import Pausing
from vmpool.service.roster import Roster

log = logging.getLogger(__name__)


class Quarantine:
    def __init__(self, roster: Roster, pausing: Pausing, network: Network, audit: AuditLog) -> None:
        self._roster = roster
        self._pausing = pausing
        self._network = network
        self._audit = audit

    async def cut_network(self, sandbox_id: str, why: str, **more: Any) -> None:
        """Ends its connections and URLs. Only an admin can give it rules again."""

        def change(lease: Lease) -> dict[str, Any]:
            if lease.quarantine or (lease.cut and not more):
                return {}
            kind = "quarantine" if more else "cut_network"
            self._audit.add(kind, sandbox=lease.id, tenant=lease.tenant, why=why)
            return {"cut": why, "urls": {}, **more}

        if sandbox := self._roster.running.get(sandbox_id):
            # Not in turn, since a guest can make a save take long.
            self._roster.amend(sandbox, change(lease := sandbox.lease))
            sandbox.news.append(f"This sandbox's network was cut, because {lease.cut}.")
            await self._network.enforce(lease)
            await self._network.publish(lease)
        await self._network.publish(await self._pausing.amend(DAEMON, sandbox_id, change))

    async def put_in(self, sandbox_ids: list[str], why: str) -> dict[str, str | None]:
        """Gives for each that still existed why it could not be saved, or None."""

        async def one(sandbox_id: str) -> None:
            try:
                await self.cut_network(sandbox_id, why, quarantine=why, once=False)
                outcomes[sandbox_id] = await self.save(sandbox_id)
            except SandboxGone:
                pass

        outcomes: dict[str, str | None] = {}
        await to_the_end(asyncio.gather(*map(one, sandbox_ids)))
        return outcomes

    async def save(self, sandbox_id: str) -> str | None:
        """If that fails, as a hostile agent can make it, the machine is frozen where it is."""
        async with self._pausing.turns.take(sandbox_id):
            if not (sandbox := self._roster.running.get(sandbox_id)) or not sandbox.lease.quarantine:
                return None
            try:
                await self._pausing.pause_in_turn(sandbox, urgent=True)
            except VmpoolError as error:
                if self._roster.running.get(sandbox_id) is not sandbox:
                    raise
                self._roster.freeze(sandbox)
                log.error("Sandbox %s is frozen, and could not be saved. %s", sandbox_id, error)
                return str(error)
        return None

    async def release(self, sandbox_id: str, old_runtime: bool, from_disk: bool) -> None:
        """Its tenant can use it again. Its network stays cut."""
        async with self._pausing.turns.take(sandbox_id):
            if not (sandbox := self._roster.running.get(sandbox_id)):
                await self._pausing.awake_in_turn(DAEMON, sandbox_id, old_runtime, from_disk, releases=True)
                return
            self._roster.amend(sandbox, {"quarantine": None})
            if sandbox.guest.ended:
                guest = self._roster.replace_guest(sandbox, Guest(sandbox.guest.machine)).guest
                guest.wake()
                await to_the_end(guest.resume())
                await guest.open_egress()
                self._network.watch(self._roster.running[sandbox_id])
