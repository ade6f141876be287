"""Serves the methods on named snapshots."""

from dataclasses import dataclass
from typing import Any

from vmpool.errors import NotAllowed
from vmpool.rpc import requests
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, method
from vmpool.service.api.views import describe_snapshot
from vmpool.service.lifecycle.snapshots import Snapshots
from vmpool.service.sandboxes.table import SandboxTable


@dataclass(frozen=True)
class SnapshotHandlers:
    """Serves the methods that take, find and remove snapshots."""

    sandboxes: SandboxTable
    snapshots: Snapshots

    @method("snapshot", who="tenant")
    async def take(self, context: Context, request: requests.Snapshot) -> dict[str, Any]:
        """Saves a sandbox under a name."""
        sandbox = self.sandboxes.find(context.caller, request.sandbox)
        return describe_snapshot(
            await self.snapshots.take(context.caller, sandbox, request.name, context.call_id)
        )

    @method("snapshot.list", who="tenant", audit=Audit.IF_FAILED)
    async def list_all(self, context: Context, request: requests.Request) -> list[dict[str, Any]]:
        """Lists the caller's snapshots."""
        if not context.caller.may_list:
            raise NotAllowed("This token may not list snapshots. One made with `--allow-list` may.")
        return [describe_snapshot(saved) for saved in await self.snapshots.list_all(context.caller)]

    @method("snapshot.get", who="tenant", audit=Audit.IF_FAILED)
    async def get(self, context: Context, request: requests.Named) -> dict[str, Any]:
        """Describes one snapshot."""
        return describe_snapshot(await self.snapshots.find(context.caller, request.name))

    @method("snapshot.remove", who="tenant", audit=Audit.BEST_EFFORT, idempotent=False)
    async def remove(self, context: Context, request: requests.Named) -> None:
        """Removes a snapshot."""
        await self.snapshots.remove(context.caller, request.name)
