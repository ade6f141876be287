"""Serves the native RPC on the Unix socket and on WebSockets. vmpool/rpc/wire.py describes it."""

import asyncio
import logging
import os
import re
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, cast

import msgpack

from vmpool import errors, limits
from vmpool.agent.call_id import CallId
from vmpool.host.tasks import Tasks
from vmpool.rpc import wire
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import Api
from vmpool.service.caller import Caller

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 1 << 20
_CALL_NAME = re.compile(r"[0-9a-f]{16,64}")


class RpcFront:
    """Accepts RPC connections, and tells the busy ones now and then that the daemon is alive."""

    alive_every_s: float = wire.ALIVE_EVERY_S

    def __init__(self, api: Api) -> None:
        self.api = api
        self.connections: set[Connection] = set()
        self.tasks = Tasks()
        self._server: asyncio.Server | None = None

    async def start(self, listener: socket.socket) -> None:
        """Starts accepting on the listener."""
        self._server = await self._listen(listener)
        self.tasks.start(self._heartbeat())

    def stop_accepting(self) -> None:
        """Closes the listener. Open connections stay."""
        if self._server:
            self._server.close()

    def hang_up(self) -> None:
        """Leaves the clients to pick their calls up from the next daemon."""
        for connection in list(self.connections):
            connection.hang_up()

    async def close(self) -> None:
        """Cancels every connection's task, and waits for them."""
        self.tasks.cancel()
        await self.tasks.wait()

    async def _listen(self, listener: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_unix_server(lambda: Connection(self), sock=listener, backlog=4096)

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(self.alive_every_s)
            for connection in self.connections:
                if connection.busy:
                    connection.send([wire.ALIVE])


class Connection(asyncio.Protocol):
    """Serves one client's calls, one at a time."""

    is_a_node = False

    def __init__(self, front: RpcFront, token: str | None = None, is_local: bool = True) -> None:
        """Without `token`, the transport is a Unix socket, and its peer's user is the caller."""
        self._token = token
        self._is_local = is_local
        self.busy = False
        self._front = front
        self._buffer = bytearray()
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._on_leaving: list[Callable[[], object]] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._token is None:
            stream = transport.get_extra_info("socket")
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.SOCKET_BUFFER_BYTES)
            credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            uid = struct.unpack("iII", credentials)[1]
            # No token's tenant can hold a colon.
            self._user = Caller(f"uid:{uid}", admin=uid in (0, os.geteuid()))
        self._front.connections.add(self)
        self._task = self._front.tasks.start(self._serve())

    def connection_lost(self, error: Exception | None) -> None:
        self._front.connections.discard(self)
        self._task.cancel()
        for callback in self._on_leaving:
            callback()

    def hang_up(self) -> None:
        """Closes the connection, and leaves alone the sandboxes that are tied to it."""
        self._on_leaving.clear()
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._arrived.set()
        if self.busy and len(self._buffer) > _READ_AHEAD_BYTES:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def send(self, message: list[Any]) -> None:
        """Writes a frame, unless the connection is closing."""
        if not self._transport.is_closing():
            self._transport.write(wire.frame(message))

    def _emit(self, call_id: CallId, stream: str, data: Any) -> Awaitable[None] | None:
        if call_id.position > call_id.delivered:
            self.send([wire.EVENT, stream, data, call_id.position])
        return None if self._writable.is_set() else self._catch_up()

    async def _catch_up(self) -> None:
        await self._writable.wait()

    async def _receive(self) -> Any:
        while (body := wire.take_frame(self._buffer)) is None:
            if len(self._buffer) >= 4 and int.from_bytes(self._buffer[:4], "big") > limits.MAX_REQUEST_BYTES:
                raise _Malformed
            self._arrived.clear()
            self._transport.resume_reading()
            await self._arrived.wait()
        try:
            return wire.unpack(body, max_array_len=4096, max_map_len=4096)
        except (ValueError, msgpack.UnpackException):
            raise _Malformed from None

    async def _serve(self) -> None:
        try:
            while await self._serve_one():
                await self._writable.wait()
        except _Malformed:
            problem = "The request is malformed, too large, or from a newer client. Upgrade the daemon if so."
            self.send([wire.ERROR, errors.to_wire(errors.BadRequest(problem))])
        finally:
            self._transport.close()

    async def _serve_one(self) -> bool:
        """Answers one request, and says whether the connection can carry another."""
        match await self._receive():
            case [wire.VERSION, str(method), parameters, str() | None as token, bool(uploading), dict(about)]:
                call_id = _call_id_in(about)
            case _:
                raise _Malformed

        async def upload() -> AsyncIterator[bytes]:
            nonlocal uploading
            while uploading and (block := await self._receive()) is not None:
                if not isinstance(block, bytes):
                    raise _Malformed
                yield block
            uploading = False

        self.busy = True
        try:
            caller, front = await self._identify(token, about)
            if about.get("for_a_model"):
                caller = caller.as_a_model()
            emit = partial(self._emit, call_id)
            context = Context(
                caller, emit, call_id, front, upload(), self._on_leaving, is_local=self._is_local
            )
            context.trace = str(about.get("trace", ""))[:128]
            self.send([wire.RESULT, await self._call(context, method, parameters, about)])
        except errors.VmpoolError as error:
            self.send([wire.ERROR, errors.to_wire(error, self.is_a_node)])
        except _Malformed:
            raise
        except Exception as error:
            log.exception("The call %r failed", method)
            self.send(
                [wire.ERROR, errors.to_wire(errors.HostError(f"The daemon failed ({error!r}). See its log."))]
            )
        self.busy = False
        return not (uploading or self._transport.is_closing())

    async def _identify(self, token: str | None, about: dict[str, Any]) -> tuple[Caller, str]:
        """Gives the caller, and the front by which it came."""
        if (token := self._token or token) is None:
            return self._user, "socket"
        return await self._front.api.service.identify(token), "websocket" if self._token else "socket"

    async def _call(self, context: Context, method: str, parameters: Any, about: dict[str, Any]) -> Any:
        return await self._front.api.call(context, method, parameters)


def _call_id_in(about: dict[str, Any]) -> CallId:
    match about.get("call"), about.get("sent_ago_s"), about.get("delivered", 0):
        # The name becomes part of a path in the sandbox.
        case str(name), float() | None as sent_ago_s, int(delivered) if _CALL_NAME.fullmatch(name):
            return CallId(name, sent_ago_s, delivered)
    raise _Malformed


class _Malformed(Exception):
    """Says that a request is malformed or too large."""
