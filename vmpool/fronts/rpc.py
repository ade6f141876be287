"""Serves the native RPC on the Unix socket. vmpool/client/wire.py describes it."""

import asyncio
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import msgpack

from vmpool import errors, limits
from vmpool.client import wire
from vmpool.host.tasks import Tasks
from vmpool.service import methods
from vmpool.service.caller import Caller
from vmpool.service.context import Context
from vmpool.service.service import Service
from vmpool.service.tokens import Tokens

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 1 << 20


class RpcFront:
    def __init__(self, service: Service, tokens: Tokens, request_stop: Callable[[], None]) -> None:
        self.service = service
        self.tokens = tokens
        self.request_stop = request_stop
        self.connections: set[_Connection] = set()
        self.tasks = Tasks()
        self._server: asyncio.Server | None = None

    async def start(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(lambda: _Connection(self), sock=listener, backlog=4096)
        self.tasks.start(self._show_life())

    def stop_accepting(self) -> None:
        if self._server:
            self._server.close()

    async def close(self) -> None:
        self.tasks.cancel()
        await self.tasks.wait()

    async def _show_life(self) -> None:
        while True:
            await asyncio.sleep(wire.ALIVE_EVERY_S)
            for connection in self.connections:
                if connection.busy:
                    connection.send([wire.ALIVE])


class _Connection(asyncio.Protocol):
    def __init__(self, front: RpcFront) -> None:
        self.busy = False
        self._front = front
        self._buffer = bytearray()
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._tied: list[str] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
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
        for sandbox_id in self._tied:
            self._front.service.pausing.kill_soon(sandbox_id, "the client that it belonged to left")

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
        if not self._transport.is_closing():
            self._transport.write(wire.frame(message))

    def _emit(self, stream: str, data: Any) -> Awaitable[None] | None:
        self.send([wire.EVENT, stream, data])
        return None if self._writable.is_set() else self._catch_up()

    async def _catch_up(self) -> None:
        await self._writable.wait()

    async def _receive(self) -> Any:
        while (body := wire.take_frame(self._buffer)) is None:
            if len(self._buffer) >= 4 and int.from_bytes(self._buffer[:4], "big") > limits.MAX_REQUEST_BYTES:
                raise _Garbled
            self._arrived.clear()
            self._transport.resume_reading()
            await self._arrived.wait()
        try:
            return wire.unpack(body, max_array_len=4096, max_map_len=4096)
        except (ValueError, msgpack.UnpackException):
            raise _Garbled from None

    async def _serve(self) -> None:
        try:
            while await self._serve_one():
                await self._writable.wait()
        except _Garbled:
            problem = "The request is malformed, too large, or from a newer client. Upgrade the daemon if so."
            self.send([wire.ERROR, errors.to_wire(errors.BadRequest(problem))])
        finally:
            self._transport.close()

    async def _serve_one(self) -> bool:
        """Answers one request, and says whether the connection can carry another."""
        match await self._receive():
            case [wire.VERSION, str(method), parameters, str() | None as token, bool(uploading)]:
                pass
            case _:
                raise _Garbled

        async def upload() -> AsyncIterator[bytes]:
            nonlocal uploading
            while uploading and (block := await self._receive()) is not None:
                if not isinstance(block, bytes):
                    raise _Garbled
                yield block
            uploading = False

        self.busy = True
        try:
            context = Context(self._front.service, self._caller(token), self._emit, upload(), self._tied)
            result = (
                self._stop(context) if method == "stop" else await methods.call(context, method, parameters)
            )
            self.send([wire.RESULT, result])
        except errors.VmpoolError as error:
            self.send([wire.ERROR, errors.to_wire(error)])
        except _Garbled:
            raise
        except Exception as error:
            log.exception("The call %r failed", method)
            self.send(
                [wire.ERROR, errors.to_wire(errors.HostError(f"The daemon failed ({error!r}). See its log."))]
            )
        self.busy = False
        return not uploading

    def _caller(self, token: str | None) -> Caller:
        if token is None:
            return self._user
        if verified := self._front.tokens.verify(token):
            return verified[1]
        raise errors.NotAllowed("The token is unknown or revoked. Make one with `vmpool token create NAME`.")

    def _stop(self, context: Context) -> int:
        if not context.caller.admin:
            raise errors.NotAllowed("Only root or an admin token may stop the daemon.")
        self._front.request_stop()
        return os.getpid()


class _Garbled(Exception):
    pass
