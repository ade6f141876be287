"""Relays connections whose bytes pass through the daemon unread."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

READ_BYTES = 256 << 10

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@asynccontextmanager
async def streams_of(connection: socket.socket) -> AsyncIterator[Streams]:
    """Wraps a socket in asyncio's streams, and closes it afterwards."""
    reader, writer = await asyncio.open_connection(sock=connection, limit=READ_BYTES)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def take_over(transport: asyncio.Transport) -> Streams:
    """Wraps a transport in streams. Its earlier protocol hears no more of it."""
    reader = asyncio.StreamReader(READ_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    protocol.connection_made(transport)
    transport.set_protocol(protocol)
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


async def splice(one: Streams, other: Streams) -> None:
    """Copies bytes both ways, until either connection ends."""
    directions = [asyncio.create_task(_copy(a[0], b[1])) for a, b in ((one, other), (other, one))]
    try:
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for direction in directions:
            direction.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await reader.read(READ_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
