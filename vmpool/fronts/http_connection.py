"""Adds to uvicorn's HTTP/1.1 the bounds on a connection that is silent, unread, or sends what was refused."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h11
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from guest_agent.protocol import WINDOW_BYTES
from vmpool import deadlines, limits
from vmpool.fronts.accepting import Door
from vmpool.service.buffers import Buffers
from vmpool.service.caller import Caller

KEEP_ALIVE_S = 330
"""Longer than E2B's SDKs keep a connection, or one could be closed as they send on it."""
_MAX_DISCARDED_BYTES = limits.MAX_BODY_BYTES + (1 << 20)
"""So much of a refused request is still read, since most clients write it all before they read."""
_KEY = "vmpool.connection"


class HttpConnection(H11Protocol):
    """Serves one TCP connection. A request's scope leads to it through `connection_of`."""

    def __init__(self, door: Door, buffers: Buffers, **for_uvicorn: Any) -> None:
        super().__init__(app_state={_KEY: self}, **for_uvicorn)
        self.app = self._run_app
        self.door = door
        self._buffers = buffers
        self._tenant: str | None = None
        self._was_known = False
        self._discarded_bytes = 0
        self._forget_unread: Callable[[], None] | None = None

    @contextmanager
    def serving(self, caller: Caller) -> Iterator[None]:
        """Counts a request against its caller's tenant during the block, or raises AtCapacity."""
        with self._buffers.connection(caller):
            self.door.note_in_use()
            self._tenant, self._was_known = caller.tenant, True
            cycle = self.cycle
            try:
                yield
            finally:
                # An answer that was cut short closes the connection only once the client has read it.
                if cycle and not (cycle.response_complete or cycle.disconnected):
                    self.door.note_unused(KEEP_ALIVE_S, was_known=True)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.door.transport = transport
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.door.note_in_use()
        self._note_read()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Only now is it known whether these bytes ended the body, and perhaps began the next request.
        if self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY:
            self._discarded_bytes += len(data)
            if self._discarded_bytes > _MAX_DISCARDED_BYTES:
                self.transport.pause_reading()
                self.door.note_unused(deadlines.LINGER_S)

    async def _run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app. A refusal that leaves too long a body unread says that the connection will close."""

        async def send_with_warning(message: Message) -> None:
            if message.get("status", 0) >= 400 and self.conn.their_state is h11.SEND_BODY:
                message = {**message, "headers": [*message.get("headers", []), (b"connection", b"close")]}
            await send(message)

        is_long = int(Headers(scope=scope).get("content-length", 0)) > _MAX_DISCARDED_BYTES
        await self.config.loaded_app(scope, receive, send_with_warning if is_long else send)

    def on_response_complete(self) -> None:
        if not self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.door.note_unused(KEEP_ALIVE_S, self._was_known)
        self._tenant, self._discarded_bytes = None, 0
        super().on_response_complete()

    def pause_writing(self) -> None:
        if self._tenant and not self._forget_unread:
            self._forget_unread = self._buffers.unread(self._tenant, WINDOW_BYTES, True, self.door.close)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._note_read()
        super().resume_writing()

    def _note_read(self) -> None:
        if self._forget_unread:
            self._forget_unread()
        self._forget_unread = None


def connection_of(scope: Scope) -> HttpConnection:
    """Returns the connection that a request came on."""
    return connection_in(scope["state"])


def connection_in(app_state: dict[str, Any]) -> HttpConnection:
    """Returns the connection from the state that uvicorn passes on with an upgrade."""
    connection: HttpConnection = app_state[_KEY]
    return connection
