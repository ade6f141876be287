"""Bounds the cache of the snapshots that variants were restored from."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vmpool.host.disk_usage import disk_usage
from vmpool.host.tasks import in_thread
from vmpool.pool.snapshot_cache import CachedSnapshot

DIRECTORY = "variants"
_KEPT_S = 86400


class VariantSnapshots:
    """Deletes snapshots that no open variant uses, the least recently used first."""

    def __init__(self, state_dir: Path, in_use: Callable[[], set[Path]]) -> None:
        self.directory = state_dir / DIRECTORY
        self._in_use = in_use

    async def trim(self, free_bytes: int) -> None:
        """Deletes those unused for a day, and more until they take no more than the disk has free."""
        found = await in_thread(self._list)
        total = sum(size for _, size, _ in found)
        for used_at, size, path in found:
            if (total > free_bytes or time.time() - used_at > _KEPT_S) and await self._delete(path):
                total, free_bytes = total - size, free_bytes + size

    async def clear(self) -> int:
        """Deletes all that it can, and returns how many bytes that was."""
        return sum([size for _, size, path in await in_thread(self._list) if await self._delete(path)])

    def _list(self) -> list[tuple[float, int, Path]]:
        found = []
        for path in self.directory.glob("*"):
            with suppress(FileNotFoundError):
                # An unfinished one has its name with a suffix.
                found.append((path.stat().st_mtime, disk_usage(path), path.with_suffix("")))
        return sorted(found)

    async def _delete(self, path: Path) -> bool:
        snapshot = CachedSnapshot(path)
        if path in self._in_use() or snapshot.lock.locked():
            return False
        # A variant that opens meanwhile waits here, and then builds it again.
        async with snapshot.lock:
            await in_thread(snapshot.discard)
        return True
