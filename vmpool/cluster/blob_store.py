"""Stores encrypted pieces of files in NATS's object store."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from nats.js import JetStreamContext, api
from nats.js.errors import BucketNotFoundError, NotFoundError

from vmpool import deadlines
from vmpool.cluster import chunks
from vmpool.cluster.chunks import Listing, Sources
from vmpool.cluster.nats_connection import NatsConnection
from vmpool.cluster.secret import DecryptionError
from vmpool.errors import HostError
from vmpool.host.tasks import in_thread

_CHUNK_BYTES = 512 << 10
_MAX_CHUNKS = 64
_PIECE_S = 30 * deadlines.SCALE


class Incomplete(HostError):
    """Says that a piece is missing or damaged."""


class BlobStore:
    """Sends and receives files as pieces that are named for their content, so that each is stored once."""

    def __init__(self, nats: NatsConnection) -> None:
        self.users: list[Callable[[], Iterable[str] | None]] = []
        """Each gives the pieces that it needs, or None if it cannot tell."""
        self._nats = nats
        self._stream = f"OBJ_{nats.bucket('pieces')}"
        self._chunks_prefix = f"$O.{nats.bucket('pieces')}.C."
        self._orphans: set[str] = set()
        nats.on_connect.append(self._open)

    async def pack(self, paths: Iterable[Path], scratch: Path, sources: Sources) -> Listing:
        """Lists files as pieces, and adds to `sources` where each can be read."""
        return await in_thread(lambda: chunks.pack(paths, scratch, self._nats.secret, sources))

    async def has(self, name: str) -> bool:
        """Tells whether NATS has a piece."""
        async with self._nats.request():
            with suppress(NotFoundError):
                return bool(await self._store.get_info(name))
        return False

    async def send(self, sources: Sources) -> None:
        """Uploads the pieces that NATS lacks. A record must name them first, or a sweep may take them."""
        for name, source in sources.items():
            if not await self.has(name):
                sealed = await in_thread(partial(self._seal, name, *source))
                meta = api.ObjectMeta(name, options=api.ObjectMetaOptions(max_chunk_size=_CHUNK_BYTES))
                async with self._nats.request(_PIECE_S):
                    await self._store.put(name, sealed, meta)

    async def receive(self, listing: Listing, directory: Path) -> None:
        """Downloads files into a directory, or raises Incomplete.

        It goes on past a damaged piece and deletes each, so that one more upload mends them all.
        """
        is_whole = True
        for file_name, packed in listing.items():
            (file := directory / file_name).touch(exist_ok=False)
            for offset, name in packed["pieces"]:
                try:
                    await in_thread(partial(self._unseal, name, await self._get(name), file, offset))
                except DecryptionError:
                    await self._delete(name)
                    is_whole = False
            if is_whole:
                await in_thread(partial(chunks.finish, file, packed))
        if not is_whole:
            raise Incomplete("NATS lacks a piece of it, or has a damaged one.")

    async def sweep(self, among: Iterable[str] | None = None) -> None:
        """Deletes the pieces that no record names."""
        if among is None:
            await self._purge_orphans()
            async with self._nats.request(_PIECE_S):
                among = [info.name for info in await self._list()]
        for name in set(among) - (self._needed() or set()):
            # Again for each, since a record may have come meanwhile.
            if (needed := self._needed()) is not None and name not in needed:
                await self._delete(name)

    def _needed(self) -> set[str] | None:
        parts = [pieces() for pieces in self.users]
        return None if None in parts else {name for part in parts for name in part or ()}

    async def _get(self, name: str) -> bytes:
        """Returns a piece, or what is left of it. Its seal shows whether it is whole.

        The library's `get` leaves a consumer behind for each piece, and NATS allows a stream only so many.
        """
        parts, sequence = [], 0
        async with self._nats.request(_PIECE_S):
            with suppress(NotFoundError):
                info = await self._store.get_info(name)
                subject = self._chunks_prefix + (info.nuid or "")
                for _ in range(min(info.chunks or 0, _MAX_CHUNKS)):
                    message = await self._jetstream.get_msg(self._stream, sequence + 1, subject, next=True)
                    parts.append(message.data or b"")
                    sequence = message.seq or 0
        return b"".join(parts)

    async def _purge_orphans(self) -> None:
        """Deletes the chunks of uploads that were cut off. One that runs has ended by the next sweep."""
        async with self._nats.request(_PIECE_S):
            state = (await self._jetstream.stream_info(self._stream, f"{self._chunks_prefix}>")).state
            named = {self._chunks_prefix + (info.nuid or "") for info in await self._list()}
        orphans = set(state.subjects or ()) - named
        for subject in orphans & self._orphans:
            async with self._nats.request():
                await self._jetstream.purge_stream(self._stream, subject=subject)
        self._orphans = orphans

    async def _list(self) -> list[api.ObjectInfo]:
        with suppress(NotFoundError):
            return await self._store.list(ignore_deletes=True)
        return []

    async def _delete(self, name: str) -> None:
        async with self._nats.request():
            with suppress(NotFoundError):
                await self._store.delete(name)

    def _seal(self, name: str, file: Path, offset: int) -> bytes:
        if self._nats.secret.name_for(data := chunks.read_piece(file, offset)) != name:
            raise HostError(f"{file} changed while it was being shared.")
        return self._nats.secret.seal(f"pieces/{name}", data)

    def _unseal(self, name: str, sealed: bytes, file: Path, offset: int) -> None:
        chunks.write_piece(file, offset, self._nats.secret.unseal(f"pieces/{name}", sealed))

    async def _open(self, stream: JetStreamContext) -> None:
        name, self._jetstream = self._nats.bucket("pieces"), stream
        try:
            self._store = await stream.object_store(name)
        except BucketNotFoundError:
            self._store = await stream.create_object_store(name, replicas=self._nats.config.replicas)
