"""Serves the methods on named snapshots."""

import asyncio
from dataclasses import dataclass
from typing import Any

from vmpool.errors import BadRequest, NotAllowed
from vmpool.host.tasks import uncancellable
from vmpool.rpc import requests
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.store import snapshot_key
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method
from vmpool.service.api.views import describe_snapshot
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.saver import Saver
from vmpool.service.lifecycle.snapshots import find_snapshot, key_of_snapshot
from vmpool.service.state import LocalState


@dataclass(frozen=True)
class SnapshotHandlers:
    """Serves the methods that take, find and remove snapshots."""

    local: LocalState
    manager: SandboxManager
    saver: Saver
    catalog: SnapshotCatalog

    @Method("snapshot", who="tenant")
    async def take(self, context: Context, request: requests.Snapshot) -> dict[str, Any]:
        """Saves a sandbox under a name of its tenant's."""
        sandbox, call = self.local.sandboxes.find(context.caller, request.sandbox), context.call_id
        key = snapshot_key(sandbox.lease.tenant, request.name)
        await self.catalog.catch_up()
        async with self.manager.running(context.caller, sandbox):
            saved = self.local.saved.get(key) if call.is_repeat else None
            if not self.saver.is_taken(key):
                saved = await uncancellable(self.saver.snapshot(sandbox, request.name, call.name))
        if not saved or saved.manifest.lease.call != call.name:
            raise BadRequest(
                f"There is a snapshot `{request.name}` already. Choose another name, or remove it."
            )
        return describe_snapshot(saved)

    @Method("snapshot.list", who="tenant", audit=Audit.IF_FAILED)
    async def list_all(self, context: Context, request: requests.Request) -> list[dict[str, Any]]:
        """Lists the caller's snapshots, oldest first."""
        if not context.caller.may_list:
            raise NotAllowed("This token may not list snapshots. One made with `--allow-list` may.")
        await self.catalog.catch_up()
        found = sorted(self.catalog.snapshots().values(), key=lambda saved: saved.manifest.saved_at)
        return [describe_snapshot(saved) for saved in found if context.caller.may_reach(saved.manifest.lease)]

    @Method("snapshot.get", who="tenant", audit=Audit.IF_FAILED)
    async def get(self, context: Context, request: requests.Named) -> dict[str, Any]:
        """Describes one snapshot."""
        return describe_snapshot(await find_snapshot(self.catalog, context.caller, request.name))

    @Method("snapshot.remove", who="tenant", audit=Audit.BEST_EFFORT, idempotent=False)
    async def remove(self, context: Context, request: requests.Named) -> None:
        """Removes a snapshot that nothing uses, even one whose manifest cannot be read."""
        store, key = self.local.saved, key_of_snapshot(context.caller, request.name)
        if key not in store.unreadable:
            saved = await find_snapshot(self.catalog, context.caller, request.name)
            if saved.users:
                why = "a pool is kept warm from it, or a sandbox is starting"
                raise BadRequest(f"The snapshot `{request.name}` is in use: {why}.")
            await self.catalog.withdraw(saved)
            if store.get(key) is not saved or saved.users:
                return
        await asyncio.wait([store.remove(key)])
