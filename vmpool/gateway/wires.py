"""Connections as the gateway reads and writes them. A read may be cancelled without losing a byte."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, Self, TypeVar

from guest_agent.streams import abort
from vmpool.gateway.pace import Pace

T = TypeVar("T")

_PIECE_BYTES = 256 << 10
_PIECES_PER_S = 20
_LINGER_S = 1


class Wire(Protocol):
    async def read(self) -> bytes:
        """Empty at the end."""

    async def write(self, data: bytes) -> None: ...

    async def end(self) -> None:
        """Says that nothing more will be written."""

    def has_news(self) -> bool:
        """Whether a read would return at once."""


async def _until(add: Callable[..., object], remove: Callable[[int], object], fd: int) -> None:
    ready = asyncio.Event()
    add(fd, ready.set)
    try:
        await ready.wait()
    finally:
        remove(fd)


async def readable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _until(loop.add_reader, loop.remove_reader, connection.fileno())


async def writable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _until(loop.add_writer, loop.remove_writer, connection.fileno())


class SocketWire:
    """As a context manager it closes the socket: with a reset, if the block failed."""

    def __init__(self, connection: socket.socket, paces: tuple[Pace, Pace] | None = None) -> None:
        """`paces` are for reading and for writing."""
        self.socket = connection
        self._paces = paces
        self._piece_bytes = min(_PIECE_BYTES, int(paces[0].per_s / _PIECES_PER_S)) if paces else _PIECE_BYTES
        self._unread = b""
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        (abort if failure else socket.socket.close)(self.socket)

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    def has_news(self) -> bool:
        with suppress(BlockingIOError):
            return bool(self._unread) or self.socket.recv(1, socket.MSG_PEEK) is not None
        return False

    async def read(self) -> bytes:
        # A connection that always has data must still let the others run.
        await asyncio.sleep(0)
        if data := self._unread:
            self._unread = b""
            return data
        while True:
            if self._paces:
                await self._paces[0].wait()
            try:
                data = self.socket.recv(self._piece_bytes)
            except BlockingIOError:
                await readable(self.socket)
                continue
            if self._paces:
                self._paces[0].spend(len(data))
            return data

    async def read_exactly(self, count: int) -> bytes:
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
            if self._paces:
                await self._paces[1].wait()
            try:
                sent = self.socket.send(rest[: self._piece_bytes], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                await writable(self.socket)
                continue
            if self._paces:
                self._paces[1].spend(sent)
            rest = rest[sent:]

    async def end(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)


class TlsWire:
    def __init__(self, carrier: Wire, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With `server_name`, this is the client's side."""
        self._carrier = carrier
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)

    async def shake_hands(self) -> Self:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._carrier.write(self._outgoing.read())
                await self._fill()
            else:
                await self._carrier.write(self._outgoing.read())
                return self

    def has_news(self) -> bool:
        return bool(self._incoming.pending or self._tls.pending()) or self._carrier.has_news()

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
            await self._carrier.write(self._outgoing.read())

    async def end(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        with suppress(OSError):
            await self._carrier.write(self._outgoing.read())
        await self._carrier.end()

    async def _fill(self) -> None:
        if data := await self._carrier.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()


async def together(*works: Coroutine[Any, Any, object]) -> None:
    """Waits for all. The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def pour(source: Wire, target: Wire, change: Callable[[bytes], bytes] | None = None) -> None:
    while data := await source.read():
        await target.write(change(data) if change else data)
    await target.end()


async def say_goodbye(wire: Wire) -> None:
    """Closing with input unread sends a reset, which could overtake the last answer."""
    await wire.end()
    with suppress(OSError):
        async with asyncio.timeout(_LINGER_S):
            while await wire.read():
                pass


async def within(seconds: float, work: Awaitable[T]) -> T:
    async with asyncio.timeout(seconds):
        return await work
