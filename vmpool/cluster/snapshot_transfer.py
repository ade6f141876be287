"""Moves a snapshot's files, and the images and programs that it needs, to and from the blob store."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from vmpool import paths
from vmpool.cluster.blob_store import BlobStore
from vmpool.cluster.chunks import Listing, Sources, are_same, pieces_in
from vmpool.host.files import flush_files
from vmpool.host.keyed_lock import KeyedLock
from vmpool.host.tasks import in_thread
from vmpool.saved.artifacts import ArtifactRef, link_or_copy
from vmpool.saved.store import Saved, SavedStore

OWN_FILES = ""
Listings = dict[str, Listing]
"""Under OWN_FILES, and under each part's key."""


class SnapshotTransfer:
    """Packs and receives snapshots. It moves no image or program that the other end has already."""

    def __init__(self, blobs: BlobStore, saved: SavedStore) -> None:
        self._blobs = blobs
        self._artifacts = saved.artifacts
        self._saved = saved
        self._locks = KeyedLock()
        self._packed: Listings = {}

    async def pack(self, saved: Saved, scratch: Path, sources: Sources) -> Listings:
        """Lists a snapshot's files as pieces, and adds to `sources` where each can be read."""
        await in_thread(partial(saved.verify, self._artifacts))
        files = [saved.directory / name for name in saved.manifest.checksums]
        listings = {OWN_FILES: await self._blobs.pack(files, scratch, sources)}
        return listings | {part.key: await self._pack_part(part, scratch, sources) for part in saved.parts}

    async def receive(self, staged: Saved, listings: Listings) -> None:
        """Fills a staging directory with a snapshot's files, and stores what they need."""

        for part in staged.parts:
            async with self._locks[part.key]:
                if not self._artifacts.entry_of(part).exists():
                    await self._receive_part(part, listings[part.key])
        await self._blobs.receive(listings[OWN_FILES], staged.directory)
        await in_thread(partial(flush_files, staged.directory))
        await in_thread(partial(staged.manifest.write, staged.directory))

    async def _pack_part(self, part: ArtifactRef, scratch: Path, sources: Sources) -> Listing:
        """Lists a program or an image.

        The listing is cached, since most snapshots have the same large ones.
        """
        known = self._packed.get(part.key)
        if not (known and all([await self._blobs.has(name) for name in pieces_in([known])])):
            files = sorted(self._artifacts.entry_of(part).iterdir())
            self._packed[part.key] = await self._blobs.pack(files, scratch, sources)
        return self._packed[part.key]

    async def _receive_part(self, part: ArtifactRef, listing: Listing) -> None:
        def keep(files: Iterable[Path]) -> None:
            with self._artifacts.adding(part) as entry:
                for file in files:
                    if file == own:
                        link_or_copy(str(file), str(entry / file.name))
                    else:
                        file.rename(entry / file.name)

        # Nodes that were set up from one bundle or container image have the very same images.
        own = Path(part.source)
        is_alike = own.is_relative_to(paths.cache_dir()) and own.is_file() and own.stat().st_size == part.size
        async with self._saved.staging_dir("store it") as arrived:
            if is_alike and are_same(await self._blobs.pack([own], arrived, {}), listing):
                await in_thread(partial(keep, [own]))
            else:
                await self._blobs.receive(listing, arrived)
                await in_thread(partial(keep, list(arrived.iterdir())))
