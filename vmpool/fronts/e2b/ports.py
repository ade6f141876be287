"""Passes a request for a guest's port to the gateway, which alone reads what the guest answers."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import h11

from vmpool.errors import NotAllowed
from vmpool.fronts.e2b.addresses import Address
from vmpool.fronts.e2b.exchange import ClientLeft, Exchange
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.http_connection import connection_of
from vmpool.host.streams import READ_BYTES, Streams
from vmpool.service.ports import connect_to_port
from vmpool.service.service import Service

TRAFFIC_HEADER = "e2b-traffic-access-token"

_OF_ONE_HOP = (b"connection", b"keep-alive", b"upgrade", b"expect", b"te")
# The listener adds these to an answer itself.
_OF_THE_LISTENER = (*_OF_ONE_HOP, b"transfer-encoding", b"date")
_MAX_HEAD_BYTES = 128 << 10


@asynccontextmanager
async def gateway_for(
    service: Service, address: Address, headers: Mapping[str, str]
) -> AsyncIterator[Streams]:
    """Connects to a guest's port through the gateway, with the request's traffic token."""
    if not address.port:
        raise Failure(400, "The port must be a number from 1 to 65535.")
    traffic_key = headers.get(TRAFFIC_HEADER, "")
    try:
        async with connect_to_port(service, address.sandbox, address.port, traffic_key) as streams:
            yield streams
    except NotAllowed as error:
        raise Failure(403, str(error)) from None


async def pass_on(exchange: Exchange, address: Address) -> None:
    """Proxies one HTTP request to a guest's port, and its answer back."""
    async with gateway_for(exchange.service, address, exchange.headers) as (reader, writer):
        # The gateway bounds each sandbox's visitors.
        connection_of(exchange.scope).door.note_in_use()
        http = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
        scope, query = exchange.scope, exchange.scope["query_string"]
        headers = [(name, value) for name, value in scope["headers"] if name not in _OF_ONE_HOP]
        try:
            target = scope["raw_path"] + (b"?" + query if query else b"")
            writer.write(http.send(h11.Request(method=exchange.method, target=target, headers=headers)))
        except h11.LocalProtocolError as error:
            raise Failure(400, f"The request cannot be passed on ({error}).") from None
        sending = asyncio.create_task(_pass_body(exchange, http, writer))
        try:
            await _pass_answer(exchange, http, reader)
        except (OSError, h11.ProtocolError):
            raise Failure(502, "The sandbox's server gave no whole answer.") from None
        finally:
            sending.cancel()


async def _pass_body(exchange: Exchange, http: h11.Connection, writer: asyncio.StreamWriter) -> None:
    try:
        # A server may answer and hang up before it has read it all.
        with suppress(OSError, RuntimeError, h11.ProtocolError):
            async for block in exchange.blocks():
                writer.write(http.send(h11.Data(block)))
                await writer.drain()
            writer.write(http.send(h11.EndOfMessage()))
    except ClientLeft:
        writer.transport.abort()


async def _pass_answer(exchange: Exchange, http: h11.Connection, reader: asyncio.StreamReader) -> None:
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(READ_BYTES))
        elif isinstance(event, h11.Data):
            await exchange.write(bytes(event.data))
            # A guest chooses how small the pieces are, and must not hold the loop with them.
            await asyncio.sleep(0)
        elif isinstance(event, h11.Response) and event.status_code < 600:
            await exchange.begin(event.status_code, _headers_for_client(event))
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionResetError
    await exchange.end()


def _headers_for_client(response: h11.Response) -> list[tuple[bytes, bytes]]:
    """Returns the headers to pass back. A length beside chunks is not the body's."""
    is_chunked = any(name == b"transfer-encoding" for name, _ in response.headers)
    dropped = (*_OF_THE_LISTENER, b"content-length") if is_chunked else _OF_THE_LISTENER
    return [(name, value) for name, value in response.headers if name not in dropped]
