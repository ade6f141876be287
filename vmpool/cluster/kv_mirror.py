"""Follows one bucket of NATS's key-value store, whose records are encrypted."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nats.js import JetStreamContext
from nats.js.errors import BucketNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from vmpool import deadlines
from vmpool.cluster.nats_connection import ANSWER_S, NatsConnection, NatsUnavailable, RecordTooLarge
from vmpool.cluster.secret import DecryptionError
from vmpool.errors import HostError
from vmpool.host.tasks import minding_cancellation
from vmpool.text import size

log = logging.getLogger(__name__)

_HEADER_BYTES = 512
"""More than the seal and NATS's headers add."""
_CATCH_UP_S = 1.5 * deadlines.SCALE


@dataclass
class KvMirror:
    """Keeps a copy of a bucket, or only passes its records on. It loads anew with each connection."""

    nats: NatsConnection
    kind: str
    ttl_s: float | None = None
    mirrored: bool = True
    on_load: Callable[[], object] = lambda: None
    """Is called before every record comes again."""
    on_record: Callable[[str, Any], object] = lambda *_: None
    """Is called with each key and value."""

    def __post_init__(self) -> None:
        self.records: dict[str, Any] = {}
        """If it is `mirrored`. They stay while NATS is away."""
        self.has_unreadable = False
        """Whether it holds a record that this node cannot open."""
        self._revisions: dict[str, int] = {}
        self._seen = 0
        self._progress = asyncio.Event()
        self._round = asyncio.Lock()
        self._rounds = self._last_whole_round = 0
        self.nats.on_connect.append(self._open)

    async def put(self, key: str, value: object) -> None:
        """Writes a record."""
        async with self.nats.request():
            await self._bucket.put(key, self._seal(key, value))

    async def swap(self, key: str, value: object) -> bool:
        """Writes a record unless it has changed unseen, and says whether it did.

        `records` is current afterwards.
        """
        async with self.nats.request():
            try:
                await self._bucket.update(key, self._seal(key, value), self._revisions.get(key))
                won = True
            except KeyWrongLastSequenceError:
                won = False
        await self._catch_up()
        return won

    async def try_to_amend(self, key: str, record: dict[str, Any], **fields: object) -> None:
        """Changes some fields of a record, unless it has been replaced or NATS is away."""
        with suppress(NatsUnavailable):
            if self.records.get(key) == record:
                await self.swap(key, record | fields)

    async def delete(self, key: str) -> None:
        """Deletes a record unless it has changed unseen."""
        with suppress(NatsUnavailable):
            async with self.nats.request():
                await self._bucket.delete(key, self._revisions.get(key))

    async def catch_up(self) -> None:
        """Returns once all that was written so far has come, or NATS is found to be away."""
        if self.nats.up_since:
            with suppress(NatsUnavailable):
                await self._catch_up()

    async def catch_up_patiently(self) -> None:
        """Does as `catch_up` does, but waits for a reconnection. Use it before calling a record unknown."""
        with suppress(NatsUnavailable):
            await self.nats.across_reconnections(self._catch_up)

    async def _catch_up(self) -> None:
        """Waits for the last write.

        Waiters share the next round, so that bad tokens cause one request at a time.
        """
        before = self._rounds
        async with self._round, self.nats.request(_CATCH_UP_S):
            if self._last_whole_round > before:
                return
            self._rounds += 1
            with minding_cancellation():
                state = (await self._bucket.status()).stream_info.state
            while state.messages and self._seen < state.last_seq:
                self._progress.clear()
                await self._progress.wait()
            self._last_whole_round = self._rounds

    def _seal(self, key: str, value: object) -> bytes:
        text = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
        if len(text) + _HEADER_BYTES > (most := self.nats.max_payload):
            raise RecordTooLarge(f"Its record is larger than the {size(most)} that NATS takes (max_payload).")
        return self.nats.secret.seal(f"{self.kind}/{key}", text)

    async def _open(self, stream: JetStreamContext) -> None:
        name = self.nats.bucket(self.kind)
        try:
            self._bucket = await stream.key_value(name)
        except BucketNotFoundError:
            replicas = self.nats.config.replicas
            self._bucket = await stream.create_key_value(bucket=name, ttl=self.ttl_s, replicas=replicas)
        self._seen = (await self._bucket.status()).stream_info.state.last_seq
        watcher = await self._bucket.watchall(inactive_threshold=10 * ANSWER_S)
        self._revisions, self.has_unreadable = {}, False
        records: dict[str, Any] = {}
        self.on_load()
        while entry := await watcher.updates(ANSWER_S):  # type: ignore[no-untyped-call]
            self._take(entry, records)
        self.records = records
        self.nats.watchers.start(self._follow(watcher))

    async def _follow(self, watcher: KeyValue.KeyWatcher) -> None:
        try:
            async for entry in watcher:
                if entry:
                    self._take(entry, self.records)
        except HostError as error:
            self.nats.drop(str(error))

    def _take(self, entry: KeyValue.Entry, records: dict[str, Any]) -> None:
        key, value = entry.key, None
        try:
            if not entry.operation:
                value = json.loads(self.nats.secret.unseal(f"{self.kind}/{key}", entry.value or b""))
        except DecryptionError:
            if not self.has_unreadable:
                log.warning("NATS holds %s that this node cannot open. They are ignored", self.kind)
            self.has_unreadable = True
        if self.mirrored:
            self._revisions[key] = entry.revision or 0
            records.pop(key, None)
        if value is not None:
            if self.mirrored:
                records[key] = value
            self.on_record(key, value)
        self._seen = max(self._seen, entry.revision or 0)
        self._progress.set()
