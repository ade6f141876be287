"""Finds named snapshots. A cluster extends this with those of other nodes."""

from vmpool.saved.store import Saved, SavedStore


class SnapshotCatalog:
    """Knows the snapshots of a single host, which are those in its store."""

    def __init__(self, saved: SavedStore) -> None:
        self._saved = saved

    def snapshots(self) -> dict[str, Saved]:
        """Returns every snapshot by its key."""
        return dict(self._saved.snapshots)

    def find(self, key: str) -> Saved | None:
        """Returns a snapshot, whose files may be on another node."""
        return self._saved.get(key)

    async def look_up(self, key: str) -> Saved | None:
        """Does as `find` does, once this host knows of all snapshots that were made or removed so far."""
        return self.find(key)

    async def obtain(self, key: str) -> Saved | None:
        """Returns a snapshot with its files on this host."""
        return self._saved.get(key)

    def stored_bytes(self, tenant: str) -> int:
        """Adds up a tenant's snapshots, and its paused sandboxes on this host."""
        manifests = (saved.manifest for saved in self.snapshots().values())
        in_snapshots = sum(each.stored_bytes for each in manifests if each.lease.tenant == tenant)
        return in_snapshots + self._saved.paused_bytes[tenant]

    async def catch_up(self) -> None:
        """Returns once this host knows of all snapshots that were made or removed so far."""

    async def announce(self, saved: Saved) -> bool:
        """Tells other nodes of a new snapshot. Returns False if one of them took the name first."""
        return True

    async def withdraw(self, saved: Saved) -> None:
        """Tells other nodes that a snapshot is removed."""
