"""Shares tenants' templates and volumes. Every node knows of all, and fetches one when it first needs it."""

import logging
import platform
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vmpool.cluster.blob_store import BlobStore, Incomplete
from vmpool.cluster.chunks import Sources, pieces_in
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.members import Members
from vmpool.cluster.nats_connection import NatsConnection, NatsUnavailable
from vmpool.cluster.reconciler import Reconciler
from vmpool.errors import AtCapacity, HostError
from vmpool.host.keyed_lock import KeyedLock
from vmpool.images.catalog import ImageCatalog
from vmpool.images.templates import Templates
from vmpool.images.tenant_images import ImageKey, TenantImage
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

_LOOK_S = 2
_RETRY_S = 2

Record = dict[str, Any]
"""`at`; and unless it was removed, `image`, `machine`, `node`, `listing` and `whole`."""
_NEVER: Record = {"at": -1}


class SharedImages(ImageCatalog):
    """Adds the other nodes' images to this one's. The latest change wins. See `ImageCatalog`."""

    def __init__(self, local: LocalState, nats: NatsConnection, members: Members, blobs: BlobStore) -> None:
        super().__init__(local.tenant_images)
        self.reconciler = Reconciler(
            nats, "tenant's image", self._unsettled, self._reconcile_by_name, _LOOK_S
        )
        self.table = KvMirror(nats, "tenant-images", on_record=self.reconciler.wake)
        self._local = local
        self._nats = nats
        self._members = members
        self._blobs = blobs
        self._locks = KeyedLock()
        blobs.users.append(self._pieces)

    def images_of(self, tenant: str | None) -> dict[ImageKey, TenantImage]:
        own = super().images_of(tenant)
        found = {key: image for key, image in own.items() if image.saved_at >= self._record(key)["at"]}
        for record in self.table.records.values():
            is_wanted = "image" in record and tenant in (None, record["image"]["tenant"])
            if is_wanted and record["machine"] == _machine_for(record["image"]["kind"]):
                with suppress(HostError):
                    image = TenantImage.from_record(record["image"])
                    found.setdefault(image.key, image)
        return found

    async def catch_up(self) -> None:
        await self.table.catch_up()

    async def look_up(self, key: ImageKey) -> TenantImage | None:
        await self._catch_up_on(key)
        return self.images_of(key.tenant).get(key)

    async def obtain(self, key: ImageKey) -> TenantImage | None:
        await self._catch_up_on(key)
        if (own := self.store.get(key)) and own.saved_at >= self._record(key)["at"]:
            return own
        async with self._locks[key]:
            record, own = self._record(key), self.store.get(key)
            if own and own.saved_at >= record["at"]:
                return own
            if "image" not in record:
                return None
            if record["whole"]:
                return await self._fetch(record)
            # The build that replaces it has not ended yet.
            if own:
                return own
        problem = f"The {key.kind} `{key.name}` is still on its way from another node. Try again."
        raise AtCapacity(problem, _RETRY_S, "not_shared")

    async def announce(self, image: TenantImage) -> None:
        try:
            await self._reconcile(image.key)
        except HostError as error:
            log.warning("The %s `%s` works only on this node for now. %s", image.kind, image.name, error)

    async def remove(self, image: TenantImage) -> None:
        if not self._nats.up_since:
            raise NatsUnavailable(f"NATS is away, so nothing was removed: {self._nats.problem}.")
        before = self._record(image.key)
        while not await self.table.swap(self._name_of(image.key), {"at": self.time_for_change(image.key)}):
            before = self._record(image.key)
        if own := self.store.get(image.key):
            await self.store.remove(own)
        await self._drop_pieces(before)

    async def _catch_up_on(self, key: ImageKey) -> None:
        is_operators = key.kind == "template" and Templates(self._local.state_dir).has(key.name)
        is_known = is_operators or self.store.get(key) or "image" in self._record(key)
        await (self.table.catch_up() if is_known else self.table.catch_up_patiently())

    def _changed_at(self, key: ImageKey) -> float:
        return max(super()._changed_at(key), float(self._record(key)["at"]))

    def _name_of(self, key: ImageKey) -> str:
        return self._nats.secret.name_for(ascii((*key, _machine_for(key.kind))).encode())

    def _record(self, key: ImageKey) -> Record:
        record: Record = self.table.records.get(self._name_of(key), _NEVER)
        return record

    def _pieces(self) -> Iterable[str] | None:
        listings = (record["listing"] for record in self.table.records.values() if "listing" in record)
        return None if self.table.has_unreadable else pieces_in(listings)

    def _unsettled(self) -> list[str]:
        """Names the images of this node that NATS does not have as they are."""
        return [
            "/".join(image.key)
            for image in self.store
            if (record := self._record(image.key))["at"] != image.saved_at or not record["whole"]
        ]

    async def _reconcile_by_name(self, name: str) -> None:
        tenant, kind, own_name = name.rsplit("/", 2)
        await self._reconcile(ImageKey(tenant, "volume" if kind == "volume" else "template", own_name))

    async def _reconcile(self, key: ImageKey) -> None:
        async with self._locks[key]:
            if not (own := self.store.get(key)):
                return
            record = self._record(key)
            if own.saved_at < record["at"]:
                if record.get("whole", True):
                    await self.store.remove(own)
            elif own.saved_at > record["at"] or self._is_abandoned(record):
                await self._send(own)

    def _is_abandoned(self, record: Record) -> bool:
        return not (record["whole"] or self._members.is_present(record["node"]))

    async def _send(self, image: TenantImage) -> None:
        name, before = self._name_of(image.key), self._record(image.key)
        sources: Sources = {}
        with self.store.pinning() as pin:
            file = pin(self.store.path_of(image))
            listing = await self._blobs.pack([file], file.parent, sources)
            about = {"at": image.saved_at, "image": image.as_record(), "machine": _machine_for(image.kind)}
            sending = about | {"node": self._local.store.tag, "listing": listing, "whole": False}
            if self._record(image.key) == before and await self.table.swap(name, sending):
                await self._blobs.send(sources)
                if self._record(image.key)["at"] == image.saved_at:
                    await self.table.swap(name, sending | {"whole": True})
                await self._drop_pieces(before)

    async def _fetch(self, record: Record) -> TenantImage:
        image = TenantImage.from_record(record["image"])
        with self.store.pinning() as pin:
            # Several templates may share an image.
            async with self._locks[file := pin(self.store.path_of(image))]:
                if not file.exists():
                    await self._receive(image, record)
            await self.store.save(image)
        log.info("Got a tenant's %s `%s` from the cluster", image.kind, image.name)
        return image

    async def _receive(self, image: TenantImage, record: Record) -> None:
        async with self._local.saved.staging_dir(f"fetch the {image.kind} `{image.name}`") as arrived:
            try:
                await self._blobs.receive(record["listing"], arrived)
            except Incomplete as error:
                await self.table.try_to_amend(self._name_of(image.key), record, whole=False)
                raise HostError(f"Cannot fetch the {image.kind} `{image.name}`. {error} Try again.") from None
            with self.store.pinning() as pin:
                await self.store.add(image.tenant, None, arrived / image.file, pin, image.file)

    async def _drop_pieces(self, replaced: Record) -> None:
        """Frees NATS's space at once, so that removing and making images cannot get around the quota."""
        if "listing" in replaced:
            with suppress(NatsUnavailable):
                await self._blobs.sweep(pieces_in([replaced["listing"]]))


def _machine_for(kind: str) -> str:
    """Returns the architecture that an image is for. A volume suits any."""
    return platform.machine() if kind == "template" else ""
