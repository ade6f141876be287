"""Makes running copies of a sandbox, from one save."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from vmpool import ids
from vmpool.agent.call_id import CallId
from vmpool.errors import VmpoolError
from vmpool.guests.guest import Guest
from vmpool.guests.restore import GuestStarter
from vmpool.guests.save import saved_into
from vmpool.host.tasks import uncancellable
from vmpool.rpc.requests import Fork
from vmpool.saved.lease import Lease
from vmpool.service.admission import Resources
from vmpool.service.auth.keys import with_key
from vmpool.service.caller import Caller
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.save_queue import SaveQueue
from vmpool.service.sandboxes.sandbox import Cause, Sandbox
from vmpool.service.state import LocalState


@dataclass(frozen=True)
class Forker:
    """Forks sandboxes."""

    local: LocalState
    manager: SandboxManager
    starter: GuestStarter
    queue: SaveQueue

    async def fork(self, caller: Caller, request: Fork, call_id: CallId) -> list[Sandbox]:
        """Returns all the copies, or raises and leaves none."""
        earlier = self.local.sandboxes.made_by(caller, call_id.name) if call_id.is_repeat else []
        if len(earlier) == request.count:
            return earlier
        self._undo(earlier)
        parent = self.local.sandboxes.find(caller, request.sandbox)
        guests = await self._start_copies(caller, parent, request.count)
        children: list[Sandbox] = []
        try:
            parent.lease.check_not_quarantined()
            while guests:
                guest = guests.pop()
                lease = self._child_lease(caller, parent.lease, request, guest, call_id.name)
                children.append(child := self.manager.add(lease, guest))
                # It may come to hold the only copy of its parent's work.
                child.was_used = True
        except VmpoolError:
            self._undo(children)
            for guest in guests:
                self.local.reaper.remove(guest)
            raise
        return children

    async def _start_copies(self, caller: Caller, parent: Sandbox, count: int) -> list[Guest]:
        written = asyncio.Event()

        async def write(directory: Path) -> None:
            async with saved_into(parent.guest, directory, lasting=False):
                # The copies need not wait for the parent to resume.
                written.set()

        async def save(directory: Path) -> None:
            # This takes the parent's lock over, so that its calls need not wait for the copies.
            async with locked.pop_all(), self.queue.admitted(parent, lasting=False):
                await uncancellable(parent.exclusively(partial(write, directory)))

        async with AsyncExitStack() as locked:
            await locked.enter_async_context(self.manager.running(caller, parent))
            wanted = Resources.of(parent.origin, count)
            await self.manager.make_room(parent.lease.tenant, wanted)
            with self.local.admission.reserve(parent.lease.tenant, wanted), parent.held():
                async with self.local.saved.staging_dir() as directory:
                    return await self.starter.start_forks(
                        parent.origin, parent.lease.pool, directory, count, save(directory), written
                    )

    def _child_lease(self, caller: Caller, parent: Lease, request: Fork, guest: Guest, call: str) -> Lease:
        now, child_id = time.time(), ids.new_id(self.local.store.tag)
        lease = replace(
            parent.without_access(),
            id=child_id,
            machine=guest.machine.id,
            call=call,
            once=False,
            created_at=now,
            expires_at=now + parent.lifetime_s,
            idle_not_before=0,
            paused_s=0,
            port_secret=ids.new_port_secret() if request.key or parent.port_secret else "",
            keys=with_key({}, caller, child_id) if request.key else {},
        )
        if request.term_s is None and parent.deadline is None:
            return lease
        return lease.with_deadline_in(parent.term_s if request.term_s is None else request.term_s)

    def _undo(self, children: list[Sandbox]) -> None:
        for child in children:
            self.manager.end(child, Cause("killed", "its fork failed"))
