"""Prunes what the state directory holds only to save time, before anything of a user's has to go."""

import asyncio
import logging
import time
from contextlib import suppress

from vmpool.host.tasks import Tasks, in_thread, logging_failure
from vmpool.images.store import ImageStore
from vmpool.pool.manager import PoolManager
from vmpool.service.state import LocalState
from vmpool.text import size

log = logging.getLogger(__name__)

_FRESH_S = 5
"""For how long after a pruning the caches count as empty."""
_LOW_DISK_RESERVES = 4


class Caches:
    """Owns the pruning of variants' snapshots, the build cache, and copies of images that nothing needs."""

    def __init__(self, local: LocalState, pools: PoolManager) -> None:
        self.tasks = Tasks()
        self._local = local
        self._pools = pools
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
            freed += await in_thread(lambda: self._prune_images(images))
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
