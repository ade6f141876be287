"""Serves the native RPC on the Unix socket and on WebSockets. vmpool/rpc/wire.py describes it."""

import asyncio
import logging
import os
import re
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from vmpool import errors
from vmpool.agent.call_id import CallId
from vmpool.fronts.accepting import Acceptor
from vmpool.fronts.frames import BadFrame, FramedConnection
from vmpool.host.tasks import Tasks
from vmpool.rpc import wire
from vmpool.rpc.bounds import malformed
from vmpool.service.api.context import Context
from vmpool.service.api.dispatch import Api
from vmpool.service.caller import Caller

log = logging.getLogger(__name__)

_CALL_NAME = re.compile(r"[0-9a-f]{16,64}")


class RpcFront:
    """Accepts RPC connections, and tells the busy ones now and then that the daemon is alive."""

    alive_every_s: float = wire.ALIVE_EVERY_S

    def __init__(self, api: Api) -> None:
        self.api = api
        self.connections: set[Connection] = set()
        self.tasks = Tasks()
        self._server: asyncio.Server | Acceptor | None = None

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

    async def _listen(self, listener: socket.socket) -> asyncio.Server | Acceptor:
        loop = asyncio.get_running_loop()
        return await loop.create_unix_server(lambda: Connection(self), sock=listener, backlog=4096)

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(self.alive_every_s)
            for connection in list(self.connections):
                if connection.busy:
                    connection.send([wire.ALIVE])


class Connection(FramedConnection):
    """Serves one client's calls, one at a time."""

    is_a_node = False

    def __init__(self, front: RpcFront, owner: Caller | None = None, is_local: bool = True) -> None:
        """Without `owner`, the transport is a Unix socket, and its peer's user is the owner."""
        super().__init__(front.api.service.local.buffers)
        self._owner = owner
        self._is_local = is_local
        self._front = front
        self._on_leaving: list[Callable[[], object]] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._front.connections.add(self)
        self._task = self._front.tasks.start(self._serve(self._owner or _peer_of(transport)))

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._front.connections.discard(self)
        self._task.cancel()
        # The task would keep its frames, with all that the call held, until a full collection.
        del self._task
        for callback in self._on_leaving:
            callback()

    def hang_up(self) -> None:
        """Closes the connection, and leaves alone the sandboxes that are tied to it."""
        self._on_leaving.clear()
        self._transport.close()

    def _emit(self, call_id: CallId, stream: str, data: Any) -> Awaitable[None] | None:
        if call_id.position > call_id.delivered:
            self.send([wire.EVENT, stream, data, call_id.position])
        return self.wait_while_behind()

    async def _serve(self, owner: Caller) -> None:
        # The listener has counted a WebSocket, and another node its own callers.
        try:
            with nullcontext() if self._owner else self._buffers.connection(owner):
                self.tenant = None if self.is_a_node else owner.tenant
                while await self._serve_one(owner):
                    pass
        except (BadFrame, errors.AtCapacity) as refusal:
            error = refusal.error if isinstance(refusal, BadFrame) else refusal
            self.send([wire.ERROR, errors.to_wire(error)])
        finally:
            self.close()

    async def _serve_one(self, owner: Caller) -> bool:
        """Answers one request, and says whether the connection can carry another."""
        request, request_bytes = await self.receive()
        match request:
            case [wire.VERSION, str(method), parameters, str() | None as token, bool(uploading), dict(about)]:
                call_id = _call_id_in(about)
            case _:
                raise BadFrame(malformed())

        async def upload() -> AsyncIterator[bytes]:
            nonlocal uploading
            while uploading and (block := (await self.receive(is_upload=True))[0]) is not None:
                if not isinstance(block, bytes):
                    raise BadFrame(malformed())
                yield block
            uploading = False

        self.busy = True
        try:
            caller, front = await self._identify(owner, token, about)
            if about.get("for_a_model"):
                caller = caller.as_a_model()
            context = Context(
                caller, partial(self._emit, call_id), call_id, front, upload(), self._on_leaving
            )
            context.is_local, context.trace = self._is_local, str(about.get("trace", ""))[:128]
            context.for_a_model = bool(about.get("for_a_model"))
            context.request_bytes, context.takes_long_text = request_bytes, True
            reply = [wire.RESULT, await self._call(context, method, parameters, about)]
        except errors.VmpoolError as error:
            reply = [wire.ERROR, errors.to_wire(error, self.is_a_node)]
        except BadFrame:
            raise
        except Exception as error:
            reply = _failure(method, error)
        del request, parameters
        self.busy = False
        try:
            await self.send_reply([*reply, call_id.name])
        except (TypeError, ValueError) as error:
            self.send(_failure(method, error))
        return not (uploading or self._transport.is_closing())

    async def _identify(self, owner: Caller, token: str | None, about: dict[str, Any]) -> tuple[Caller, str]:
        """Gives the caller, and the front by which it came."""
        if (token := owner.token or token) is None:
            return owner, "socket"
        return await self._front.api.service.identify(token), "websocket" if owner.token else "socket"

    async def _call(self, context: Context, method: str, parameters: Any, about: dict[str, Any]) -> Any:
        return await self._front.api.call(context, method, parameters)


def _peer_of(transport: asyncio.BaseTransport) -> Caller:
    stream = transport.get_extra_info("socket")
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.SOCKET_BUFFER_BYTES)
    uid = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    # No token's tenant can hold a colon.
    return Caller(f"uid:{uid}", admin=uid in (0, os.geteuid()))


def _failure(method: str, error: Exception) -> list[Any]:
    log.error("The call %r failed", method, exc_info=error)
    return [wire.ERROR, errors.to_wire(errors.HostError(f"The daemon failed ({error!r}). See its log."))]


def _call_id_in(about: dict[str, Any]) -> CallId:
    match about.get("call"), about.get("sent_ago_s"), about.get("delivered", 0):
        # The name becomes part of a path in the sandbox.
        case str(name), float() | None as sent_ago_s, int(delivered) if _CALL_NAME.fullmatch(name):
            return CallId(name, sent_ago_s, delivered)
    raise BadFrame(malformed())
