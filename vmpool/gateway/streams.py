"""Reads and writes the gateway's connections. A read may be cancelled without losing a byte."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, Self, TypeVar

from guest_agent.streams import abort
from vmpool.gateway.throttle import Throttle

T = TypeVar("T")

_CHUNK_BYTES = 256 << 10
_CHUNKS_PER_S = 20
_LINGER_S = 1


class Stream(Protocol):
    """A stream is a connection that carries bytes both ways, and whose directions end separately."""

    async def read(self) -> bytes:
        """Returns the next bytes, or no bytes at the end."""

    async def write(self, data: bytes) -> None:
        """Writes all of `data`."""

    async def end(self) -> None:
        """Tells the peer that nothing more will be written."""

    def is_readable(self) -> bool:
        """Returns whether a read would return at once."""


async def _until(add: Callable[..., object], remove: Callable[[int], object], fd: int) -> None:
    ready = asyncio.Event()
    add(fd, ready.set)
    try:
        await ready.wait()
    finally:
        remove(fd)


async def readable(connection: socket.socket) -> None:
    """Waits until a socket can be read."""
    loop = asyncio.get_running_loop()
    await _until(loop.add_reader, loop.remove_reader, connection.fileno())


async def writable(connection: socket.socket) -> None:
    """Waits until a socket can be written."""
    loop = asyncio.get_running_loop()
    await _until(loop.add_writer, loop.remove_writer, connection.fileno())


class SocketStream:
    """This is a `Stream` over a socket, perhaps throttled.

    As a context manager it closes the socket: with a reset, if the block failed.
    """

    def __init__(self, connection: socket.socket, throttles: tuple[Throttle, Throttle] | None = None) -> None:
        """The first of `throttles` is for reading, and the second for writing."""
        self.socket = connection
        self._throttles = throttles
        self._chunk_bytes = _CHUNK_BYTES
        if throttles:
            self._chunk_bytes = min(_CHUNK_BYTES, int(throttles[0].per_s / _CHUNKS_PER_S))
        self._unread = b""
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            abort(self.socket)
        else:
            self.socket.close()

    def unread(self, data: bytes) -> None:
        """Puts bytes back, so that the next read returns them."""
        self._unread = data + self._unread

    def is_readable(self) -> bool:
        if self._unread:
            return True
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        return True

    async def read(self) -> bytes:
        # A connection that always has data must still let the others run.
        await asyncio.sleep(0)
        if data := self._unread:
            self._unread = b""
            return data
        while True:
            if self._throttles:
                await self._throttles[0].wait()
            try:
                data = self.socket.recv(self._chunk_bytes)
            except BlockingIOError:
                await readable(self.socket)
                continue
            if self._throttles:
                self._throttles[0].spend(len(data))
            return data

    async def read_exactly(self, count: int) -> bytes:
        """Returns `count` bytes, or raises ConnectionResetError if the stream ends before that."""
        data = b""
        while len(data) < count:
            if not (more := await self.read()):
                raise ConnectionResetError
            data += more
        self.unread(data[count:])
        return data[:count]

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._throttles:
                await self._throttles[1].wait()
            try:
                sent = self.socket.send(rest[: self._chunk_bytes], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                await writable(self.socket)
                continue
            if self._throttles:
                self._throttles[1].spend(sent)
            rest = rest[sent:]

    async def end(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)


class TlsStream:
    """This is a `Stream` that runs TLS over another."""

    def __init__(self, transport: Stream, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With `server_name`, this is the client's side."""
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)

    async def handshake(self) -> Self:
        """Completes the TLS handshake, and returns the stream."""
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._transport.write(self._outgoing.read())
                await self._fill()
            else:
                await self._transport.write(self._outgoing.read())
                return self

    def is_readable(self) -> bool:
        return bool(self._incoming.pending or self._tls.pending()) or self._transport.is_readable()

    async def read(self) -> bytes:
        while True:
            records = []
            try:
                while record := self._tls.read(16 << 10):
                    records.append(record)
            except ssl.SSLWantReadError:
                if not records:
                    await self._fill()
                    continue
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                # Many servers just hang up. HTTP's own framing shows whether anything is missing.
                pass
            return b"".join(records)

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._transport.write(self._outgoing.read())

    async def end(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        with suppress(OSError):
            await self._transport.write(self._outgoing.read())
        await self._transport.end()

    async def _fill(self) -> None:
        if data := await self._transport.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()


async def run_together(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs coroutines concurrently, and waits for all.

    The first failure cancels the rest, and is raised as it is.
    """
    try:
        async with asyncio.TaskGroup() as group:
            for work in coroutines:
                group.create_task(work)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def pipe(source: Stream, target: Stream, change: Callable[[bytes], bytes] | None = None) -> None:
    """Copies one stream to another, through `change` if that is given, and then ends the target."""
    while data := await source.read():
        await target.write(change(data) if change else data)
    await target.end()


async def linger(stream: Stream) -> None:
    """Ends a stream, and discards its input for a moment.

    Closing with input unread sends a reset, which could overtake the last answer.
    """
    await stream.end()
    with suppress(OSError):
        async with asyncio.timeout(_LINGER_S):
            while await stream.read():
                pass


async def with_timeout(seconds: float, work: Awaitable[T]) -> T:
    """Awaits `work`, and raises TimeoutError if it takes longer than `seconds`."""
    async with asyncio.timeout(seconds):
        return await work
