"""Makes a WebSocket look like a socket to the RPC front."""

import asyncio
from collections import deque
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from vmpool import deadlines
from vmpool.errors import NotAllowed
from vmpool.fronts.gate import caller_of, is_local
from vmpool.fronts.http_connection import connection_of
from vmpool.fronts.rpc import Connection, RpcFront
from vmpool.rpc.wire import BLOCK_BYTES

_PIECE_BYTES = BLOCK_BYTES + 1024
"""A block of a file and its frame."""


class _Transport(asyncio.Transport):
    """Adapts a WebSocket to asyncio's transport interface."""

    def __init__(self, websocket: WebSocket, connection: Connection) -> None:
        self._websocket = websocket
        self._connection = connection
        self._outbox: deque[bytes] = deque()
        self._backlog = 0
        self._closing = False
        self._changed = asyncio.Event()
        self._may_read = asyncio.Event()
        self._may_read.set()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._outbox += (bytes(data[at : at + _PIECE_BYTES]) for at in range(0, len(data), _PIECE_BYTES))
        self._backlog += len(data)
        self._changed.set()
        if self._backlog > _PIECE_BYTES:
            self._connection.pause_writing()

    def close(self) -> None:
        self._closing = True
        self._changed.set()

    def abort(self) -> None:
        self._closing = True
        connection_of(self._websocket.scope).door.close()

    def get_write_buffer_size(self) -> int:
        return self._backlog

    def is_closing(self) -> bool:
        return self._closing

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    async def send_all(self) -> None:
        # Starlette raises the second if the other direction has seen the end first.
        with suppress(WebSocketDisconnect, RuntimeError):
            while self._outbox or not self._closing:
                if not self._outbox:
                    self._connection.resume_writing()
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                self._backlog -= len(self._outbox[0])
                await self._websocket.send_bytes(self._outbox.popleft())
            await self._websocket.close()

    async def receive_all(self) -> None:
        while (data := (await self._websocket.receive()).get("bytes")) is not None:
            self._connection.data_received(data)
            await self._may_read.wait()


async def serve_websocket(front: RpcFront, websocket: WebSocket) -> None:
    """Accepts a WebSocket, and serves RPC calls on it until either end closes or its token lapses."""
    await websocket.accept()
    caller = caller_of(websocket)
    connection = Connection(front, caller, is_local(websocket))
    transport = _Transport(websocket, connection)
    connection.connection_made(transport)
    directions = [asyncio.create_task(transport.send_all()), asyncio.create_task(transport.receive_all())]
    try:
        async with front.api.service.local.auth.while_valid(caller.token or ""):
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    except NotAllowed:
        # A call that runs is stopped too, and its client is to learn why.
        connection.refuse_more(NotAllowed("The token has expired or was revoked. Get a new one."))
        await asyncio.wait(directions[:1], timeout=deadlines.LINGER_S)
    finally:
        door = connection_of(websocket.scope).door
        door.note_unused(deadlines.LINGER_S)
        # uvicorn would read the rest of a refused request while it waits for the client to close.
        if door.transport and not door.transport.is_closing():
            door.transport.pause_reading()
        transport.close()
        connection.connection_lost(None)
        for direction in directions:
            direction.cancel()
