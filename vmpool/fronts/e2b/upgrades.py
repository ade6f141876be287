"""WebSockets to a guest's port. Their bytes pass through the daemon unread."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from vmpool.errors import VmpoolError
from vmpool.fronts.e2b import failures
from vmpool.fronts.e2b.addresses import Address, address_of
from vmpool.fronts.e2b.exchange import as_json
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.e2b.ports import READ_BYTES, gateway_for
from vmpool.host.tasks import Tasks
from vmpool.service.service import Service


def upgrade_protocol(service: Service, tasks: Tasks) -> type[asyncio.Protocol]:
    """uvicorn gives it the head of each request for a WebSocket, and it picks the connection's next owner."""

    class Upgrade(asyncio.Protocol):
        def __init__(self, **for_uvicorn: Any) -> None:
            self._for_uvicorn = for_uvicorn

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self._transport = cast(asyncio.Transport, transport)

        def data_received(self, data: bytes) -> None:
            lines = (line.partition(": ") for line in data.decode("latin-1").split("\r\n")[1:])
            headers = {name: value for name, _, value in lines}
            if (address := address_of(service, headers)) and address.is_the_guests:
                reader = asyncio.StreamReader(READ_BYTES)
                protocol = asyncio.StreamReaderProtocol(reader)
                writer = asyncio.StreamWriter(self._transport, protocol, reader, asyncio.get_running_loop())
                tasks.start(_splice(service, address, headers, reader, writer))
                self._hand_to(protocol, data)
            else:
                self._hand_to(WebSocketsSansIOProtocol(**self._for_uvicorn), data)

        def _hand_to(self, protocol: asyncio.Protocol, head: bytes) -> None:
            protocol.connection_made(self._transport)
            self._transport.set_protocol(protocol)
            protocol.data_received(head)

    return Upgrade


async def _splice(
    service: Service,
    address: Address,
    headers: dict[str, str],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    directions: list[asyncio.Task[None]] = []
    try:
        async with gateway_for(service, address, headers) as (from_guest, to_guest):
            directions += map(asyncio.create_task, (_pour(reader, to_guest), _pour(from_guest, writer)))
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    except (Failure, VmpoolError) as error:
        if not (directions or writer.is_closing()):
            writer.write(_refusal(error if isinstance(error, Failure) else failures.of_sandbox(error)))
    finally:
        for direction in directions:
            direction.cancel()
        writer.close()


async def _pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await reader.read(READ_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()


def _refusal(failure: Failure) -> bytes:
    body = as_json({"code": failure.status, "message": failure.message})
    head = f"HTTP/1.1 {failure.status} {HTTPStatus(failure.status).phrase}\r\nconnection: close\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
