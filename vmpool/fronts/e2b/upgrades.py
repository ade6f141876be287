"""Proxies WebSockets to a guest's port. Their bytes pass through the daemon unread."""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from vmpool import deadlines
from vmpool.errors import VmpoolError
from vmpool.fronts.accepting import Door
from vmpool.fronts.e2b import failures
from vmpool.fronts.e2b.addresses import Address, address_of
from vmpool.fronts.e2b.exchange import as_json
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.e2b.ports import gateway_for
from vmpool.fronts.http_connection import connection_in
from vmpool.host.streams import Streams, splice, take_over
from vmpool.host.tasks import Tasks
from vmpool.service.service import Service


def upgrade_protocol(service: Service, tasks: Tasks) -> type[asyncio.Protocol]:
    """Returns the protocol that uvicorn gives each WebSocket request, which routes it by its head."""

    class Upgrade(asyncio.Protocol):
        def __init__(self, **for_uvicorn: Any) -> None:
            self._for_uvicorn = for_uvicorn

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self._transport = cast(asyncio.Transport, transport)

        def data_received(self, data: bytes) -> None:
            lines = (line.partition(": ") for line in data.decode("latin-1").split("\r\n")[1:])
            headers = {name: value for name, _, value in lines}
            if (address := address_of(service, headers)) and address.is_the_guests:
                client = take_over(self._transport)
                client[0].feed_data(data)
                door = connection_in(self._for_uvicorn["app_state"]).door
                tasks.start(_pass_on(service, address, headers, client, door))
            else:
                protocol = WebSocketsSansIOProtocol(**self._for_uvicorn)
                protocol.connection_made(self._transport)
                self._transport.set_protocol(protocol)
                protocol.data_received(data)

    return Upgrade


async def _pass_on(
    service: Service, address: Address, headers: dict[str, str], client: Streams, door: Door
) -> None:
    writer, was_connected = client[1], False
    try:
        async with gateway_for(service, address, headers) as guest:
            was_connected = True
            door.note_in_use()
            await splice(client, guest)
    except (Failure, VmpoolError) as error:
        if not (was_connected or writer.is_closing()):
            writer.write(_refusal(error if isinstance(error, Failure) else failures.of_sandbox(error)))
    finally:
        writer.close()
        door.note_unused(deadlines.STALLED_REQUEST_S)


def _refusal(failure: Failure) -> bytes:
    body = as_json({"code": failure.status, "message": failure.message})
    head = f"HTTP/1.1 {failure.status} {HTTPStatus(failure.status).phrase}\r\nconnection: close\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
