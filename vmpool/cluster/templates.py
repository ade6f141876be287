"""Shares the operator's templates with every node of the same architecture. The latest change wins."""

import dataclasses
import logging
import platform
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vmpool.cluster.blob_store import BlobStore, Incomplete
from vmpool.cluster.chunks import Sources, pieces_in
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.members import Members
from vmpool.cluster.nats_connection import NatsConnection
from vmpool.cluster.reconciler import Reconciler
from vmpool.errors import HostError, host_error
from vmpool.host.keyed_lock import KeyedLock
from vmpool.host.tasks import in_thread
from vmpool.images.store import ImageStore
from vmpool.images.templates import BUILT_IN
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

_LOOK_S = 2

Record = dict[str, Any]
"""`name`, `machine` and `at`; and unless it was removed, `template`, `node`, `listing` and `whole`."""


class SharedTemplates:
    """Sends this node's templates, and fetches those of the others."""

    def __init__(self, local: LocalState, nats: NatsConnection, members: Members, blobs: BlobStore) -> None:
        self.reconciler = Reconciler(nats, "template", self._names, self._reconcile, _LOOK_S)
        self._local = local
        self._nats = nats
        self._members = members
        self._blobs = blobs
        self._images = ImageStore(local.state_dir)
        self._templates = self._images.templates
        self._locks = KeyedLock()
        self.table = KvMirror(nats, "templates", on_record=self.reconciler.wake)
        blobs.users.append(self._pieces)

    async def fetch_missing(self, names: Iterable[str]) -> None:
        """Fetches those of these templates that this node lacks.

        A pool whose template is here already starts on that, and moves to a newer one later.
        """
        await self.table.catch_up()
        for name in set(names) - {*BUILT_IN, *self._templates.own_names()}:
            try:
                await self._reconcile(name)
            except OSError as error:
                raise host_error(error, f"fetch the template `{name}`") from None
            except HostError as error:
                raise HostError(f"Cannot fetch the template `{name}`. {error}") from None

    def _names(self) -> list[str]:
        listed = (r["name"] for r in self.table.records.values() if r["machine"] == platform.machine())
        return sorted({*self._templates.own_names(), *self._templates.removed_names(), *listed})

    def _record_key(self, name: str) -> str:
        return f"template.{self._nats.secret.name_for(f'{platform.machine()}/{name}'.encode())}"

    def _pieces(self) -> Iterable[str] | None:
        listings = (record["listing"] for record in self.table.records.values() if "listing" in record)
        return None if self.table.has_unreadable else pieces_in(listings)

    async def _reconcile(self, name: str) -> None:
        async with self._locks[name]:
            record: Record = self.table.records.get(self._record_key(name), {"at": -1})
            own_at = self._templates.changed_at(name)
            is_abandoned = not (record.get("whole", True) or self._members.is_present(record["node"]))
            if own_at > record["at"] or (own_at == record["at"] and is_abandoned):
                await self._send(name)
            elif own_at < record["at"] and "template" not in record:
                await self._remove(name, record)
            elif own_at < record["at"] and record["whole"]:
                await self._fetch(name, record)

    async def _send(self, name: str) -> None:
        record_key, record = self._record_key(name), {"name": name, "machine": platform.machine()}
        if name not in self._templates.own_names():
            await self.table.swap(record_key, record | {"at": self._templates.changed_at(name)})
            return
        template, before = self._templates.find(name), self.table.records.get(record_key)
        sources: Sources = {}
        async with self._local.saved.staging_dir("pack it") as scratch:
            listing = await self._blobs.pack([Path(template.image)], scratch, sources)
        about = {"at": template.saved_at, "template": self._templates.as_record(template)}
        sending: Record = record | about | {"node": self._local.store.tag, "listing": listing, "whole": False}
        if self.table.records.get(record_key) == before and await self.table.swap(record_key, sending):
            await self._blobs.send(sources)
            if self.table.records.get(record_key, {}).get("at") == template.saved_at:
                await self.table.swap(record_key, sending | {"whole": True})

    async def _remove(self, name: str, record: Record) -> None:
        """Removes a template, unless a pool of this node uses it."""
        if name in self._templates.own_names() and name not in self._local.config.now.pool_templates:
            with suppress(BlockingIOError), self._images.locked(None):
                if self._templates.changed_at(name) < record["at"]:
                    self._templates.remove(name, record["at"])

    async def _fetch(self, name: str, record: Record) -> None:
        def move(target: Path, _: Path) -> None:
            next(arrived.iterdir()).rename(target)

        def store() -> None:
            image = cached or self._images.add(key, move)
            if self._templates.changed_at(name) < record["at"]:
                self._templates.save(name, dataclasses.replace(template, image=str(image)), record["at"])

        template = self._templates.from_record(record["template"], f"The template `{name}`")
        key = self._nats.secret.name_for(" ".join(pieces_in([record["listing"]])).encode())
        with ExitStack() as stack:
            try:
                await in_thread(lambda: stack.enter_context(self._images.locked(None)))
            except BlockingIOError:
                # `vmpool template` is at work here.
                return
            async with self._local.saved.staging_dir("store it") as arrived:
                try:
                    if not (cached := self._images.cached(key)):
                        await self._blobs.receive(record["listing"], arrived)
                except Incomplete:
                    await self.table.try_to_amend(self._record_key(name), record, whole=False)
                    raise
                await in_thread(store)
        log.info("Got the template `%s` from the cluster", name)
