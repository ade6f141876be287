"""Writes a running sandbox to disk, as a pause or as a named snapshot."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from vmpool.guests.save import saved_into
from vmpool.host.tasks import in_thread
from vmpool.saved.lease import Lease
from vmpool.saved.store import Saved, paused_key, snapshot_key
from vmpool.service.lifecycle.save_queue import FreeStorage, SaveQueue
from vmpool.service.peers import Peers
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.state import LocalState

EVIDENCE_TENANT = "vmpool:evidence"
"""No token's tenant can hold a colon."""


@dataclass(frozen=True)
class Saver:
    """Makes the saves that last, within the tenant's quota. Its callers hold the sandbox's lock."""

    local: LocalState
    peers: Peers
    gateway: GatewayClient
    queue: SaveQueue
    free_storage: FreeStorage

    async def pause(
        self, sandbox: Sandbox, by_user: bool, urgent: bool, on_saved: Callable[[Saved], asyncio.Task[None]]
    ) -> None:
        """Saves a sandbox, and calls `on_saved` at the instant of publishing, to remove its machine.

        An `urgent` pause ignores quotas and reserves.
        """
        store = self.local.saved

        def to_store(lease: Lease) -> Lease:
            return replace(lease, paused_by_user=by_user or lease.paused_by_user)

        async def save() -> asyncio.Task[None]:
            async with store.staging_dir() as staged, saved_into(sandbox.guest, staged, lasting=True):
                saved = await store.write_manifest(staged, None, to_store(sandbox.lease), sandbox.origin)
                # Cutting the network does not wait for the lock.
                while saved.manifest.lease != (latest := to_store(sandbox.lease)):
                    await store.replace_lease(saved, latest)
                if not urgent:
                    self._fit_in_quota(sandbox, saved.manifest.stored_bytes)
                store.publish(saved, paused_key(sandbox.id))
                return on_saved(saved)

        if not urgent:
            self._check_quota_has_room(sandbox)
        async with self.queue.admitted(sandbox, lasting=True, urgent=urgent):
            removal = await sandbox.exclusively(save)
            await store.flush()
            await asyncio.wait([removal])

    async def copy_into(self, sandbox: Sandbox, directory: Path) -> None:
        """Writes what a pause would, into a new directory of the caller's, and lets the sandbox go on."""

        async def save() -> None:
            async with saved_into(sandbox.guest, directory, lasting=True):
                pass
            await self.local.saved.write_manifest(directory, None, sandbox.lease, sandbox.origin)

        async with self.queue.admitted(sandbox, lasting=True, evicts=False):
            directory.mkdir(0o700)
            await sandbox.exclusively(save)

    async def snapshot(self, sandbox: Sandbox, name: str, call: str) -> Saved | None:
        """Saves a sandbox under a name, and lets it go on. Returns None if the name was taken meanwhile."""
        key = snapshot_key(sandbox.lease.tenant, name)

        async def save() -> Saved | None:
            async with self.local.saved.staging_dir() as directory:
                async with saved_into(sandbox.guest, directory, lasting=True):
                    pass
                reach = self.gateway.policies.reach_of(sandbox.lease)
                lease = replace(sandbox.lease.without_access(), call=call, saved_reach=reach)
                saved = await self.local.saved.write_manifest(directory, name, lease, sandbox.origin)
                if self.is_taken(key):
                    return None
                self._fit_in_quota(sandbox, saved.manifest.stored_bytes)
                self.local.saved.publish(saved, key)
            await self.local.saved.flush()
            return saved

        self._check_quota_has_room(sandbox)
        async with self.queue.admitted(sandbox, lasting=True):
            saved = await sandbox.exclusively(save)
        if saved and not await self.peers.catalog.announce(saved):
            await asyncio.wait([self.local.saved.remove(saved.directory.name)])
            return None
        return saved

    async def keep_evidence(self, paused: Saved) -> None:
        """Keeps a copy of a quarantined sandbox's save, as a snapshot that only an admin reaches."""
        store, lease = self.local.saved, paused.manifest.lease
        name = f"{lease.id}-{round(paused.manifest.saved_at * 1000)}"
        kept = replace(lease.without_access(), tenant=EVIDENCE_TENANT, quarantine=None)
        if (key := snapshot_key(EVIDENCE_TENANT, name)) in store:
            return
        async with store.staging_dir("keep the evidence") as directory:
            await store.link_into(paused.directory.name, directory)
            saved = Saved(directory, replace(paused.manifest, name=name, lease=kept))
            await in_thread(lambda: saved.manifest.write(directory))
            store.publish(saved, key)
        await store.flush()

    def is_taken(self, key: str) -> bool:
        """Tells whether a snapshot has this key, here or on another node."""
        return key in self.local.saved or key in self.peers.catalog.snapshots()

    def _check_quota_has_room(self, sandbox: Sandbox) -> None:
        """Refuses a save before it is written, if not even an empty one would fit."""
        tenant, quotas = sandbox.lease.tenant, self.local.quotas
        stored_bytes = self.peers.stored_bytes(tenant)
        if quotas.excess_bytes(tenant, stored_bytes - self.local.sandboxes.evictable_bytes[tenant]) >= 0:
            raise quotas.storage_refusal(tenant, stored_bytes)

    def _fit_in_quota(self, sandbox: Sandbox, more_bytes: int) -> None:
        tenant, quotas = sandbox.lease.tenant, self.local.quotas
        stored_bytes = self.peers.stored_bytes(tenant)
        excess_bytes = quotas.excess_bytes(tenant, stored_bytes + more_bytes)
        if excess_bytes > 0 and not self.free_storage(excess_bytes, tenant):
            raise quotas.storage_refusal(tenant, stored_bytes)
