"""Takes, finds and removes named snapshots, for callers who may reach them."""

import asyncio
from dataclasses import dataclass

from vmpool.agent.call_id import CallId
from vmpool.errors import BadRequest, NotFound
from vmpool.host.tasks import uncancellable
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.store import Saved, SavedStore, snapshot_key
from vmpool.service.caller import Caller
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.saver import Saver
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.text import printable


@dataclass(frozen=True)
class Snapshots:
    """Manages the snapshots that callers name."""

    manager: SandboxManager
    saver: Saver
    saved: SavedStore
    catalog: SnapshotCatalog

    async def take(self, caller: Caller, sandbox: Sandbox, name: str, call_id: CallId) -> Saved:
        """Saves a sandbox under a name of its tenant's."""
        key = snapshot_key(sandbox.lease.tenant, name)
        await self.catalog.catch_up()
        async with self.manager.running(caller, sandbox):
            earlier = self.saved.get(key) if call_id.is_repeat else None
            if earlier and earlier.manifest.lease.call == call_id.name:
                return earlier
            if not self.saver.is_taken(key) and (
                saved := await uncancellable(self.saver.snapshot(sandbox, name, call_id.name))
            ):
                return saved
        raise BadRequest(f"There is a snapshot `{name}` already. Choose another name, or remove it.")

    async def list_all(self, caller: Caller) -> list[Saved]:
        """Returns the caller's snapshots, oldest first."""
        await self.catalog.catch_up()
        found = (
            saved for saved in self.catalog.snapshots().values() if caller.may_reach(saved.manifest.lease)
        )
        return sorted(found, key=lambda saved: saved.manifest.saved_at)

    async def find(self, caller: Caller, name: str) -> Saved:
        """Returns a snapshot, whose files may be on another node."""
        await self.catalog.catch_up()
        return _if_reachable(caller, self.catalog.find(key_of_snapshot(caller, name)), name)

    async def obtain(self, caller: Caller, name: str) -> Saved:
        """Returns a snapshot with its files on this host."""
        await self.find(caller, name)
        return _if_reachable(caller, await self.catalog.obtain(key_of_snapshot(caller, name)), name)

    async def remove(self, caller: Caller, name: str) -> None:
        """Removes a snapshot that nothing uses, even one whose manifest cannot be read."""
        key = key_of_snapshot(caller, name)
        if key in self.saved.unreadable:
            await asyncio.wait([self.saved.remove(key)])
            return
        saved = await self.find(caller, name)
        if saved.users:
            raise BadRequest(
                f"The snapshot `{name}` is in use: a pool is kept warm from it, or a sandbox is starting."
            )
        await self.catalog.withdraw(saved)
        if self.saved.get(key) is saved and not saved.users:
            await asyncio.wait([self.saved.remove(key)])


def key_of_snapshot(caller: Caller, name: str) -> str:
    """Returns the key of a caller's snapshot. An admin names another tenant's as TENANT/NAME."""
    if caller.admin:
        tenant, _, own_name = name.rpartition("/")
        return snapshot_key(tenant or caller.tenant, own_name)
    return snapshot_key(caller.tenant, name)


def _if_reachable(caller: Caller, saved: Saved | None, name: str) -> Saved:
    if not saved or not caller.may_reach(saved.manifest.lease):
        raise NotFound(f"There is no snapshot `{printable(name, 140)}`. List them to see the names.")
    return saved
