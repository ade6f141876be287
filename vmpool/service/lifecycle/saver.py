"""Writes a running sandbox to disk, as a pause or as a named snapshot."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from vmpool.guests.save import saved_into
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.store import Saved, SavedStore, paused_key, snapshot_key
from vmpool.service.lifecycle.save_queue import SaveQueue
from vmpool.service.quotas import Quotas
from vmpool.service.sandboxes.sandbox import Sandbox


@dataclass(frozen=True)
class Saver:
    """Makes the saves that last, within the tenant's quota. Its callers hold the sandbox's lock."""

    saved: SavedStore
    catalog: SnapshotCatalog
    quotas: Quotas
    queue: SaveQueue

    async def pause(
        self, sandbox: Sandbox, urgent: bool, on_saved: Callable[[Saved], asyncio.Task[None]]
    ) -> None:
        """Saves a sandbox, and calls `on_saved` at the instant of publishing, to remove its machine.

        An `urgent` pause ignores quotas and reserves.
        """

        async def save() -> asyncio.Task[None]:
            async with self.saved.staging_dir() as staged, saved_into(sandbox.guest, staged, lasting=True):
                saved = await self.saved.write_manifest(staged, None, sandbox.lease, sandbox.origin)
                # Cutting the network does not wait for the lock.
                while saved.manifest.lease is not sandbox.lease:
                    await self.saved.replace_lease(saved, sandbox.lease)
                if not urgent:
                    self._check_quota(sandbox, saved.manifest.stored_bytes)
                self.saved.publish(saved, paused_key(sandbox.id))
                return on_saved(saved)

        if not urgent:
            self._check_quota(sandbox, 1)
        async with self.queue.admitted(sandbox, lasting=True, urgent=urgent):
            removal = await sandbox.exclusively(save)
            await self.saved.flush()
            await asyncio.wait([removal])

    async def snapshot(self, sandbox: Sandbox, name: str, call: str) -> Saved | None:
        """Saves a sandbox under a name, and lets it go on. Returns None if the name was taken meanwhile."""
        key = snapshot_key(sandbox.lease.tenant, name)

        async def save() -> Saved | None:
            async with self.saved.staging_dir() as directory:
                async with saved_into(sandbox.guest, directory, lasting=True):
                    pass
                lease = replace(sandbox.lease, urls={}, url_address=None, keys={}, call=call)
                saved = await self.saved.write_manifest(directory, name, lease, sandbox.origin)
                if self.is_taken(key):
                    return None
                self._check_quota(sandbox, saved.manifest.stored_bytes)
                self.saved.publish(saved, key)
            await self.saved.flush()
            return saved

        self._check_quota(sandbox, 1)
        async with self.queue.admitted(sandbox, lasting=True):
            saved = await sandbox.exclusively(save)
        if saved and not await self.catalog.announce(saved):
            await asyncio.wait([self.saved.remove(saved.directory.name)])
            return None
        return saved

    def is_taken(self, key: str) -> bool:
        """Tells whether a snapshot has this key, here or on another node."""
        return key in self.saved or key in self.catalog.snapshots()

    def _check_quota(self, sandbox: Sandbox, more_bytes: int) -> None:
        tenant = sandbox.lease.tenant
        self.quotas.check_storage(tenant, self.catalog.stored_bytes(tenant), more_bytes)
