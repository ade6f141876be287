"""One sandbox's post at the gateway: it takes the guest's connections in, within its pool's limits."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from ipaddress import IPv4Address
from typing import Any

import h11

from guest_agent.streams import abort
from vmpool.agent.connection import Channel
from vmpool.gateway.forwarding import Refusal
from vmpool.gateway.names import MAX_QUESTION_BYTES, Names
from vmpool.gateway.outbound import Outbound
from vmpool.gateway.pace import Pace
from vmpool.gateway.proxy import serve_proxy
from vmpool.gateway.tunnel import Tunnel
from vmpool.gateway.warden import Unreachable
from vmpool.gateway.wires import SocketWire, Wire, readable
from vmpool.host.tasks import Tasks
from vmpool.policy.decision import Reason

CONNECTION_FAILURES = (OSError, ssl.SSLError, h11.ProtocolError)

_OPENINGS_PER_S = 500
_QUESTIONS_PER_S = 500
_MAX_QUESTIONS = 64
_NO_DESCRIPTORS_S = 0.1


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        await readable(listener)
        try:
            return listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:
            await asyncio.sleep(_NO_DESCRIPTORS_S)


class Post:
    def __init__(self, outbound: Outbound, report: Callable[[str], None]) -> None:
        self.warden = outbound.warden
        self.outbound = outbound
        self._max_connections = 0
        self._paces: tuple[Pace, Pace] | None = None
        self._report = report
        self._names = Names(self.warden)
        self._openings = Pace(_OPENINGS_PER_S)
        self._tunnel: Tunnel | None = None
        self._listening, self._connections, self._questions = Tasks(), Tasks(), Tasks()
        self._visits = 0

    @property
    def has_tunnel(self) -> bool:
        return self._tunnel is not None

    def set_limits(self, max_connections: int, bytes_per_s: float | None) -> None:
        """Connections that are open keep their rate."""
        self._max_connections = max_connections
        if bytes_per_s != (self._paces and self._paces[0].per_s):
            self._paces = (Pace(bytes_per_s), Pace(bytes_per_s)) if bytes_per_s else None

    def set_tunnel(self, channel: Channel) -> None:
        """It may drop and be replaced, as at a microVM's snapshot, while the tap's connections go on."""

        def dropped() -> None:
            self.close_tunnel()
            self._report("dropped")

        self.close_tunnel()
        self._tunnel = Tunnel(channel, self._take_stream, dropped)

    def watch_tap(self, connections: socket.socket, questions: socket.socket) -> None:
        for listener, serve in ((connections, self._take_connections), (questions, self._take_questions)):
            listener.setblocking(False)
            self._listening.start(serve(listener)).add_done_callback(lambda _, own=listener: own.close())  # type: ignore[misc]

    def close(self) -> None:
        for tasks in (self._listening, self._connections, self._questions):
            tasks.cancel()
        self.close_tunnel()

    def close_tunnel(self) -> None:
        if self._tunnel is not None:
            self._tunnel.close()
        self._tunnel = None

    @asynccontextmanager
    async def visit(self, port: int, on_use: Callable[[], None]) -> AsyncIterator[Wire]:
        """Connects to a port in the guest. Visitors have a limit of their own, as large as the guest's."""
        if self._visits >= self._max_connections:
            raise Refusal(503, f"The sandbox is at its limit of {self._max_connections} visitors at once")
        self._visits += 1
        try:
            assert self._tunnel is not None
            try:
                connection, stream = await self._tunnel.open(port)
            except TimeoutError:
                raise Unreachable("The sandbox did not answer") from None
            try:
                with _VisitorsWire(connection, self._paces, on_use) as wire:
                    stream.on_reset = wire.note_reset
                    yield wire
            finally:
                stream.reset()
        finally:
            self._visits -= 1

    def _is_full(self) -> bool:
        # A stream outlasts its task until the guest has read the last of it.
        if max(len(self._connections), len(self._tunnel or ()) - self._visits) < self._max_connections:
            return False
        self.warden.deny(f"a connection beyond the limit of {self._max_connections}", Reason.LIMIT)
        return True

    def _serve(
        self, connection: socket.socket, serve: Callable[[SocketWire], Awaitable[None]]
    ) -> asyncio.Task[bool]:
        """The task says whether the connection ended properly."""

        async def run() -> bool:
            with suppress(*CONNECTION_FAILURES):
                await self._openings.wait()
                self._openings.spend(1)
                await serve(SocketWire(connection, self._paces))
                return True
            return False

        task = self._connections.start(run())
        task.add_done_callback(lambda _: connection.close() if _succeeded(task) else abort(connection))
        return task

    def _take_stream(self, number: int) -> None:
        assert self._tunnel is not None
        try:
            if self._is_full():
                raise OSError
            connection, stream = self._tunnel.accept(number)
        except OSError:
            self._tunnel.refuse(number)
            return
        task = self._serve(connection, lambda wire: serve_proxy(wire, self.outbound))
        task.add_done_callback(lambda _: None if _succeeded(task) else stream.reset())
        stream.on_reset = task.cancel

    async def _take_connections(self, listener: socket.socket) -> None:
        async def carry(wire: SocketWire) -> None:
            # The listener is transparent: a connection's local address is the one that the guest dialled.
            address, port = wire.socket.getsockname()
            await self.outbound.carry(wire, self._names.meant_by(IPv4Address(address)), port)

        while True:
            await self._openings.wait()
            connection = await accept(listener)
            if self._is_full():
                self._openings.spend(1)
                abort(connection)
            else:
                self._serve(connection, carry)

    async def _take_questions(self, listener: socket.socket) -> None:
        async def answer(packet: bytes, sender: Any) -> None:
            if reply := await self._names.answer(packet):
                with suppress(OSError):
                    listener.sendto(reply, sender)

        pace = Pace(_QUESTIONS_PER_S)
        while True:
            await pace.wait()
            await readable(listener)
            pace.spend(1)
            with suppress(OSError):
                question = listener.recvfrom(MAX_QUESTION_BYTES)
                if len(self._questions) < _MAX_QUESTIONS:
                    self._questions.start(answer(*question))


def _succeeded(task: asyncio.Task[bool]) -> bool:
    return not task.cancelled() and not task.exception() and task.result()


class _VisitorsWire(SocketWire):
    def __init__(
        self, connection: socket.socket, paces: tuple[Pace, Pace] | None, on_use: Callable[[], None]
    ) -> None:
        super().__init__(connection, paces)
        self._on_use = on_use
        self._was_reset = False

    def note_reset(self) -> None:
        self._was_reset = True

    async def read(self) -> bytes:
        # A socket pair shows a reset as an ordinary end.
        if not (data := await super().read()) and self._was_reset:
            raise ConnectionResetError
        self._on_use()
        return data

    async def write(self, data: bytes) -> None:
        self._on_use()
        await super().write(data)
