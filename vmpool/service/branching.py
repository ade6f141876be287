"""Copies of a running sandbox: forks, and named snapshots."""

import asyncio
import dataclasses
import time
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.agent.ticket import Ticket
from vmpool.errors import BadRequest, NotFound, VmpoolError
from vmpool.host.tasks import to_the_end
from vmpool.pool.guest import Guest
from vmpool.pool.origin import versions_in
from vmpool.pool.removals import Removals
from vmpool.pool.saving import saved_into
from vmpool.pool.starts import Starts
from vmpool.saved.shelf import Saved, Shelf, snapshot_key
from vmpool.service.admission import Share
from vmpool.service.caller import Caller
from vmpool.service.keys import with_key
from vmpool.service.lease import Lease, lease_of, term_of
from vmpool.service.pausing import Pausing
from vmpool.service.requests import Fork
from vmpool.service.roster import Roster
from vmpool.service.sandbox import Sandbox
from vmpool.service.save_queue import SaveQueue
from vmpool.text import printable


class Branching:
    def __init__(
        self,
        roster: Roster,
        pausing: Pausing,
        shelf: Shelf,
        starts: Starts,
        saves: SaveQueue,
        removals: Removals,
    ) -> None:
        self._roster = roster
        self._pausing = pausing
        self._shelf = shelf
        self._starts = starts
        self._saves = saves
        self._removals = removals

    async def fork(self, caller: Caller, request: Fork, ticket: Ticket) -> list[Sandbox]:
        async def save(draft: Path) -> None:
            async with saved_into(parent.guest, self._shelf.kept, draft, lasting=False):
                # The children need not wait for the parent to go on.
                written.set()

        async def take_snapshot(draft: Path) -> None:
            async with self._pausing.turns.take(sandbox_id), self._saves.admitted(parent, lasting=False):
                await to_the_end(parent.exclusively(partial(save, draft)))

        sandbox_id, count = request.sandbox, request.count
        earlier = self._roster.made_by(caller, ticket.name) if ticket.is_repeat else []
        if len(earlier) == count:
            return earlier
        self._undo(earlier)
        parent, written = await self._pausing.awake(caller, sandbox_id), asyncio.Event()
        share = Share.of(parent.guest.origin, count)
        with self._roster.admission.place(parent.lease.tenant, share), parent.held():
            async with self._shelf.draft() as draft:
                saving = take_snapshot(draft)
                guests = await self._starts.start_forks(
                    parent.guest, parent.lease.pool, draft, count, saving, written
                )
        children: list[Sandbox] = []
        try:
            parent.lease.check_not_quarantined()
            while guests:
                guest = guests.pop()
                lease = _child_lease(parent.lease, self._roster.new_id(), guest, ticket.name)
                if (term_s := request.term_s) is not None or parent.lease.deadline is not None:
                    vars(lease).update(term_of(lease.term_s if term_s is None else term_s))
                lease.keys = with_key({}, caller, lease.id) if request.key else {}
                children.append(self._roster.enter(lease, guest))
        except VmpoolError:
            self._undo(children)
            for guest in guests:
                self._removals.start(guest)
            raise
        return children

    def _undo(self, children: list[Sandbox]) -> None:
        for child in children:
            self._roster.end(child, "killed", "its fork failed")

    async def snapshot(self, caller: Caller, sandbox_id: str, name: str, ticket: Ticket) -> Saved:
        async def save() -> Saved:
            async with shelf.draft() as draft:
                async with saved_into(sandbox.guest, shelf.kept, draft, lasting=True):
                    pass
                lease = dataclasses.replace(
                    sandbox.lease, urls={}, url_address=None, keys={}, call=ticket.name
                )
                saved = await shelf.seal(draft, name, vars(lease), sandbox.guest.origin)
                check(saved.manifest.stored_bytes)
                shelf.publish(saved, key)
            await shelf.flush()
            return saved

        async def save_and_announce() -> Saved:
            async with self._saves.admitted(sandbox, lasting=True):
                saved = await sandbox.exclusively(save)
            if not await shelf.catalog.announce(saved):
                await asyncio.wait([shelf.remove(saved.directory.name)])
                raise taken
            return saved

        def check(more_bytes: int) -> None:
            if key in shelf or key in shelf.catalog.listed():
                raise taken
            tenant = sandbox.lease.tenant
            self._roster.admission.check_storage(tenant, shelf.stored_bytes(tenant), more_bytes)

        shelf = self._shelf
        taken = BadRequest(f"There is a snapshot `{name}` already. Choose another name, or remove it.")
        self._pausing.look_up(caller, sandbox_id)
        await shelf.catalog.catch_up()
        async with self._pausing.turns.take(sandbox_id):
            sandbox = await self._pausing.awake_in_turn(caller, sandbox_id)
            key = snapshot_key(sandbox.lease.tenant, name)
            if ticket.is_repeat and (earlier := shelf.get(key)) and lease_of(earlier).call == ticket.name:
                return earlier
            check(1)
            return await to_the_end(save_and_announce())

    async def list_snapshots(self, caller: Caller) -> list[Saved]:
        await self._shelf.catalog.catch_up()
        found = (saved for saved in self._shelf.snapshots().values() if caller.may_reach(lease_of(saved)))
        return sorted(found, key=lambda saved: saved.manifest.saved_at)

    async def find_snapshot(self, caller: Caller, name: str) -> Saved:
        """Its files may be on another node."""
        shelf, key = self._shelf, key_of_snapshot(caller, name)
        await shelf.catalog.catch_up()
        if not (saved := shelf.get(key)) or shelf.catalog.is_withdrawn(saved):
            saved = shelf.catalog.listed().get(key)
        return _reached(caller, saved, name)

    async def obtain(self, caller: Caller, name: str) -> Saved:
        await self.find_snapshot(caller, name)
        return _reached(caller, await self._shelf.obtain(key_of_snapshot(caller, name)), name)

    async def remove_snapshot(self, caller: Caller, name: str) -> None:
        shelf, key = self._shelf, key_of_snapshot(caller, name)
        if key in shelf.unreadable:
            await asyncio.wait([shelf.remove(key)])
            return
        if (saved := await self.find_snapshot(caller, name)).users:
            raise BadRequest(
                f"The snapshot `{name}` is in use: a pool is kept warm from it, or a sandbox is starting."
            )
        await shelf.catalog.withdraw(saved)
        if shelf.get(key) is saved and not saved.users:
            await asyncio.wait([shelf.remove(key)])


def _reached(caller: Caller, saved: Saved | None, name: str) -> Saved:
    if not saved or not caller.may_reach(lease_of(saved)):
        raise NotFound(f"There is no snapshot `{printable(name, 140)}`. List them to see the names.")
    return saved


def key_of_snapshot(caller: Caller, name: str) -> str:
    """An admin names another tenant's as TENANT/NAME."""
    tenant, _, own_name = name.rpartition("/") if caller.admin else ("", "", name)
    return snapshot_key(tenant or caller.tenant, own_name)


def _child_lease(parent: Lease, own_id: str, guest: Guest, call: str) -> Lease:
    now = time.time()
    times = {"created_at": now, "expires_at": now + parent.lifetime_s, "idle_not_before": 0, "paused_s": 0}
    own: dict[str, Any] = {"id": own_id, "machine": guest.machine.id, "urls": {}, "url_address": None}
    return dataclasses.replace(parent, call=call, once=False, **own, **times)  # type: ignore[arg-type]


def describe_snapshot(saved: Saved) -> dict[str, Any]:
    manifest = saved.manifest
    lease, origin = manifest.lease, manifest.origin
    return {
        "name": manifest.name,
        "created_at": manifest.saved_at,
        "size": manifest.stored_bytes,
        "in_use": bool(saved.users),
        "sandbox_id": lease["id"],
        "versions": versions_in(origin),
        "template": origin["template"]["name"],
        **{key: lease[key] for key in ("tenant", "pool", "labels", "memory_mib", "disk_mib")},
        **{key: origin[key] for key in ("runtime", "runtime_version")},
    }
