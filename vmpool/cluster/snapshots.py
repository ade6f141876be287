"""Shares named snapshots. Their records are at once on every node, and their files go where they are used."""

import asyncio
import dataclasses
import logging
import platform
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vmpool.cluster.blob_store import BlobStore, Incomplete
from vmpool.cluster.chunks import Listing, Sources, pieces_in
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.members import Members
from vmpool.cluster.nats_connection import NatsConnection, NatsUnavailable, RecordTooLarge
from vmpool.cluster.reconciler import Reconciler
from vmpool.cluster.reports import Report, cpu_mark
from vmpool.cluster.snapshot_transfer import OWN_FILES, SnapshotTransfer
from vmpool.errors import BadRequest, HostError
from vmpool.host.cpu import cpu_identity, cpu_mismatch
from vmpool.host.keyed_lock import KeyedLock
from vmpool.host.tasks import Tasks
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.manifest import Manifest
from vmpool.saved.store import Saved
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

_LOOK_S = 5

Record = dict[str, Any]
"""`key`, `id`, `manifest` and `machine`; the `node` that sends the files, their `listings`, and `whole`."""


def could_restore(report: Report, saved: Saved, from_disk: bool) -> bool:
    """Tells whether another node has the runtime and the CPU that a snapshot needs."""
    manifest = saved.manifest
    runtimes = {pool.runtime for pool in report.pools.values()}
    return manifest.origin.runtime in runtimes and (from_disk or report.cpu == cpu_mark(manifest.cpu))


def _without_files(record: Record) -> Saved:
    return Saved(Path(), Manifest.parse(record["manifest"]))


def _id_of(saved: Saved) -> str:
    """Identifies a snapshot across a change of name, and apart from a later one of the same name."""
    return f"{saved.manifest.lease.id}-{round(saved.manifest.saved_at * 1e6)}"


class SharedCatalog(SnapshotCatalog):
    """Adds the snapshots of other nodes to this host's. `SnapshotCatalog` describes the methods."""

    def __init__(self, local: LocalState, nats: NatsConnection, members: Members, blobs: BlobStore) -> None:
        super().__init__(local.saved)
        self.transfers = Tasks()
        self.reconcilers = (
            Reconciler(nats, "snapshot", self._own_keys, self._register, _LOOK_S),
            Reconciler(nats, "snapshot", self._own_keys, self._send, _LOOK_S),
        )
        self._nats = nats
        self._members = members
        self._blobs = blobs
        self._tag = local.store.tag
        self._table = KvMirror(nats, "snapshots", on_record=self._wake)
        self._locks = KeyedLock()
        self._fetching: dict[str, asyncio.Task[HostError | None]] = {}
        self._transfer = SnapshotTransfer(blobs, local.saved)
        blobs.users.append(self._pieces)

    def snapshots(self) -> dict[str, Saved]:
        own = {key: saved for key, saved in super().snapshots().items() if not self.is_withdrawn(saved)}
        return {record["key"]: _without_files(record) for record in self._live()} | own

    def find(self, key: str) -> Saved | None:
        if (own := self._saved.get(key)) and not self.is_withdrawn(own):
            return own
        return _without_files(record) if (record := self._record(key)) else None

    def is_withdrawn(self, saved: Saved) -> bool:
        """Tells whether some node has removed the snapshot."""
        return f"removed.{_id_of(saved)}" in self._table.records

    def home_of(self, key: str) -> str | None:
        """Returns the tag of the node that sent the snapshot."""
        return record["node"] if (record := self._record(key)) else None

    def could_fetch(self, key: str, saved: Saved, from_disk: bool) -> bool:
        """Tells whether this node could download the snapshot, and has the CPU to restore it."""
        record = self._record(key)
        has_cpu = from_disk or not cpu_mismatch(saved.manifest.cpu, cpu_identity())
        can_download = record and record["whole"] and self._nats.up_since
        return bool(record and can_download and has_cpu and record["machine"] == platform.machine())

    async def catch_up(self) -> None:
        await self._table.catch_up()
        for key in self._own_keys():
            self._drop_if_withdrawn(key)

    async def look_up(self, key: str) -> Saved | None:
        await self.catch_up()
        if not self.find(key):
            await self._table.catch_up_patiently()
        return self.find(key)

    async def obtain(self, key: str) -> Saved | None:
        """Fetches the snapshot if need be. The transfer goes on if the caller leaves, for the next one."""
        if (own := self._saved.get(key)) and self.is_withdrawn(own):
            raise HostError("This node still uses a removed snapshot of that name. Try again.")
        if not own and (record := self._record(key)):
            self.begin_fetch(key)
            if error := await asyncio.shield(self._fetching[key]):
                name = record["manifest"]["name"]
                raise HostError(f"The snapshot `{name}` cannot be brought to this node. {error}")
        return self._saved.get(key)

    def begin_fetch(self, key: str) -> None:
        """Starts to download a snapshot's files, unless that is under way."""
        if key not in self._fetching and (record := self._record(key)):
            self._fetching[key] = self.transfers.start(self._fetch(key, record))

    async def announce(self, saved: Saved) -> bool:
        """Registers the name. While NATS is away it cannot be checked, and is registered later."""
        name = saved.manifest.name
        with suppress(NatsUnavailable):
            if self._nats.up_since:
                try:
                    await self._register(saved.directory.name)
                except RecordTooLarge as error:
                    self._saved.remove(saved.directory.name)
                    remedy = "Give the sandbox fewer labels, variables or rules."
                    raise BadRequest(
                        f"The snapshot cannot be shared, and was not kept. {error} {remedy}"
                    ) from None
        return saved.manifest.name == name

    async def withdraw(self, saved: Saved) -> None:
        key = next((record["key"] for record in self._live() if record["id"] == _id_of(saved)), None)
        for member in self._members.present():
            if key and any(pool.snapshot == key for pool in member.report.pools.values()):
                why = f"a pool of {member.report.name} is kept warm from it"
                raise BadRequest(f"The snapshot `{saved.manifest.name}` is in use: {why}.")
        record = self._record(key) if key else None
        try:
            await self._table.swap(f"removed.{_id_of(saved)}", True)
        except NatsUnavailable as error:
            raise HostError(f"A snapshot can be removed only while NATS answers. {error}") from None
        if key and record and not self._record(key):
            await self._table.delete(self._record_key(key))
            self.transfers.start(self._sweep(record["listings"].get(OWN_FILES, {})))

    def _record_key(self, key: str) -> str:
        return f"snapshot.{self._nats.secret.name_for(key.encode(errors='replace'))}"

    def _record(self, key: str) -> Record | None:
        record: Record | None = self._table.records.get(self._record_key(key))
        return None if not record or f"removed.{record['id']}" in self._table.records else record

    def _live(self) -> Iterable[Record]:
        records = self._table.records
        named = (record for record_key, record in records.items() if record_key.startswith("snapshot."))
        return [record for record in named if f"removed.{record['id']}" not in records]

    def _pieces(self) -> Iterable[str] | None:
        listings = (listing for record in self._live() for listing in record["listings"].values())
        return None if self._table.has_unreadable else pieces_in(listings)

    def _own_keys(self) -> list[str]:
        return list(self._saved.snapshots)

    def _wake(self, *_: object) -> None:
        for reconciler in self.reconcilers:
            reconciler.wake()

    def _drop_if_withdrawn(self, key: str) -> None:
        if (saved := self._saved.get(key)) and self.is_withdrawn(saved) and not saved.users:
            self._saved.remove(key)

    async def _register(self, key: str) -> None:
        """Sees to it that NATS has a record of this node's snapshot, under another name if need be."""
        async with self._locks[key]:
            self._drop_if_withdrawn(key)
            while (saved := self._saved.get(key)) and not self.is_withdrawn(saved):
                if not (record := self._record(key)):
                    about = {"key": key, "id": _id_of(saved), "manifest": dataclasses.asdict(saved.manifest)}
                    files = {"machine": platform.machine(), "node": self._tag, "listings": {}, "whole": False}
                    await self._table.swap(self._record_key(key), about | files)
                elif record["id"] == _id_of(saved) or saved.users:
                    return
                else:
                    suffix = self._nats.secret.name_for(_id_of(saved).encode())[:8]
                    name = f"{record['manifest']['name'][:55]}-{suffix}"
                    taken = saved.manifest.name
                    log.warning("Another node has a snapshot `%s`, so this one's is now `%s`", taken, name)
                    await self._saved.rename(saved, name)
                    self._wake()

    async def _send(self, key: str) -> None:
        def is_ours_to_send() -> Record | None:
            record = self._record(key)
            if not (saved and record and record["id"] == _id_of(saved) and not record["whole"]):
                return None
            return None if self._members.is_present(record["node"]) else record

        async def amend(**fields: Any) -> bool:
            record = is_ours_to_send()
            return bool(record and await self._table.swap(self._record_key(key), record | fields))

        saved = self._saved.get(key)
        if not (saved and is_ours_to_send()):
            return
        try:
            async with self._saved.staging_dir("pack it") as scratch:
                sources: Sources = {}
                listings = await self._transfer.pack(saved, scratch, sources)
                if await amend(node=self._tag, listings=listings):
                    await self._blobs.send(sources)
                    if not await amend(whole=True):
                        await self._sweep(listings[OWN_FILES])
        except HostError:
            # Unless it was removed meanwhile.
            if is_ours_to_send():
                raise

    async def _sweep(self, listing: Listing) -> None:
        with suppress(NatsUnavailable):
            await self._blobs.sweep(pieces_in([listing]))

    async def _fetch(self, key: str, record: Record) -> HostError | None:
        """Downloads a snapshot. It returns its error, since nobody may be waiting to catch it."""
        try:
            if not record["whole"]:
                raise HostError("Its node has not sent it all yet. Try again shortly.")
            async with self._saved.staging_dir("store it") as staged:
                saved = Saved(staged, Manifest.parse(record["manifest"]))
                await self._transfer.receive(saved, record["listings"])
                if key not in self._saved and not self.is_withdrawn(saved):
                    self._saved.publish(saved, key)
            await self._saved.flush()
        except HostError as error:
            log.warning("Cannot fetch the snapshot %s. %s", key, error)
            if isinstance(error, Incomplete):
                await self._table.try_to_amend(self._record_key(key), record, whole=False)
            return error
        finally:
            del self._fetching[key]
        return None
