"""Adds to uvicorn's HTTP/1.1 the bounds on a connection that is silent, unread, or sends what was refused."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h11
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from guest_agent.protocol import WINDOW_BYTES
from vmpool import deadlines, limits
from vmpool.fronts.accepting import Door
from vmpool.service.buffers import Buffers
from vmpool.service.caller import Caller

KEEP_ALIVE_S = 330
"""Longer than E2B's SDKs keep a connection, or one could be closed as they send on it."""
_KEY = "vmpool.connection"


class HttpConnection(H11Protocol):
    """Serves one TCP connection. A request's scope leads to it through `connection_of`."""

    def __init__(self, door: Door, buffers: Buffers, **for_uvicorn: Any) -> None:
        super().__init__(app_state={_KEY: self}, **for_uvicorn)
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
        # The rest of a refused request is read for a while, since most clients write it all before they read.
        if self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY:
            self._discarded_bytes += len(data)
            if self._discarded_bytes > limits.MAX_BODY_BYTES + (1 << 20):
                self.transport.pause_reading()
                self.door.note_unused(deadlines.LINGER_S)
                return
        super().data_received(data)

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
