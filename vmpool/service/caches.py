"""Prunes what the state directory holds only to save time, before anything of a user's has to go."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from vmpool.host.tasks import Tasks, in_thread, logging_failure
from vmpool.images.store import ImageStore
from vmpool.pool.manager import PoolManager
from vmpool.service.peers import Peers
from vmpool.service.state import LocalState
from vmpool.text import size

log = logging.getLogger(__name__)

_FRESH_S = 5
"""For how long after a pruning the caches count as empty."""
_LOW_DISK_RESERVES = 4


class Caches:
    """Owns the pruning of variants' snapshots, the build caches, and copies of images that nothing needs."""

    def __init__(self, local: LocalState, pools: PoolManager, peers: Peers) -> None:
        self.tasks = Tasks()
        self._local = local
        self._pools = pools
        self._peers = peers
        self._builders: set[str] = set()
        self._images = ImageStore(local.state_dir)
        self._pruning: asyncio.Task[None] | None = None
        self._pruned_at = -float("inf")

    async def tidy(self) -> None:
        """Keeps the caches within their bounds, and empties them once the disk is nearly full."""
        free_mib = self._local.admission.capacity.free_disk_mib
        if free_mib < _LOW_DISK_RESERVES * self._local.config.now.limits.reserve_disk_mib:
            await self._delete_unused()
        else:
            await self._pools.variants.snapshots.trim(free_mib << 20)
        self.count_retained_images()
        for tenant in {*self._local.tenant_images.by_tenant, *self._builders}:
            await self._trim_cache_of(tenant)

    async def tidy_tenant(self, tenant: str) -> None:
        """Frees what a tenant's build or removal left unused, but for the cache that fits its quota."""
        store = self._local.tenant_images
        named = {store.path_of(image) for image in store.by_tenant.get(tenant, {}).values()}
        for image in self._pools.variants.tenants_images() - named:
            if image.is_relative_to(store.directory_of(tenant)):
                self._pools.variants.retire_users_of(image)
        self._builders.add(tenant)
        self.count_retained_images()
        await self._trim_cache_of(tenant)

    def make_room(self) -> asyncio.Task[None] | None:
        """Returns a pruning to wait for, or None if one has just ended and there is no more to gain."""
        may_gain = self._pools.variants.has_idle() or time.monotonic() - self._pruned_at > _FRESH_S
        if may_gain and not self.tasks:
            self._pruning = self.tasks.start(self._prune_for_room())
        return self._pruning if self.tasks else None

    async def prune(self) -> int:
        """Deletes all that is cached and not in use this moment, and returns how many bytes that was."""
        if closing := self._pools.variants.retire_idle():
            await asyncio.wait(closing)
        return await self._delete_unused()

    def drop_unused_parts(self) -> None:
        """Deletes the copies of programs and images that nothing runs on."""
        local, in_use = self._local, self._pools.parts_in_use()
        if in_use is None or local.admission.arriving:
            return
        for sandbox in local.sandboxes.resident.values():
            in_use.update(part.key for part in sandbox.origin.parts.values())
        local.saved.drop_unused_parts(in_use)

    def count_retained_images(self) -> None:
        """Charges tenants for the removed images that they keep, or removing one would dodge the quota."""
        local, retained = self._local, Counter[str]()
        holders = [(box.lease.tenant, box.origin) for box in local.sandboxes]
        holders += [
            (each.manifest.lease.tenant, each.manifest.origin) for each in local.saved.snapshots.values()
        ]
        held: dict[str, dict[str, int]] = {}
        for tenant, origin in holders:
            for part in origin.tenants_images:
                held.setdefault(tenant, {})[part.source] = part.size or 0
        for tenant, sizes in held.items():
            # What a build has pinned is its cache, or is about to be named.
            counted = {image.file for image in self._peers.images.images_of(tenant).values()}
            counted.update(image.name for image in local.tenant_images.pinned)
            # A pool's snapshot may have given it another tenant's.
            own = local.tenant_images.directory_of(tenant).name
            removed = (path for path in map(Path, sizes) if path.name not in counted and own in path.parts)
            retained[tenant] = sum(sizes[str(path)] for path in removed)
        self._peers.images.retained_bytes = retained

    async def _trim_cache_of(self, tenant: str) -> None:
        room = -self._local.quotas.excess_bytes(tenant, self._peers.stored_bytes(tenant))
        await self._local.tenant_images.trim(self._tenants_images_in_use, room, tenant)

    def _tenants_images_in_use(self) -> set[Path]:
        """Returns the images that variants and running sandboxes need. A save has its own copies."""
        origins = (sandbox.origin for sandbox in self._local.sandboxes.resident.values())
        sources = {part.source for origin in origins for part in origin.tenants_images}
        return self._pools.variants.tenants_images() | set(map(Path, sources))

    async def _prune_for_room(self) -> None:
        try:
            with logging_failure():
                if freed := await self.prune():
                    log.info("The disk is full, so %s of caches were deleted", size(freed))
        finally:
            self._pruned_at = time.monotonic()

    async def _delete_unused(self) -> int:
        freed = await self._pools.variants.snapshots.clear()
        if (images := self._pools.images_in_use()) is not None:
            images |= {image.name for image in self._local.tenant_images.pinned}
            freed += await in_thread(lambda: self._prune_images(images))
        freed += await self._local.tenant_images.trim(self._tenants_images_in_use, cache_bytes=0)
        self.drop_unused_parts()
        await self._local.saved.finish_deletions()
        return freed

    def _prune_images(self, in_use: set[str]) -> int:
        directory = self._images.templates.directory
        # Through a link they are another daemon's, whose machines this one cannot see.
        if directory.is_dir() and not directory.is_symlink():
            # A build holds the lock.
            with suppress(BlockingIOError), self._images.locked(None):
                return self._images.prune(in_use)
        return 0
