"""Accepts one sandbox's connections at the gateway, within its pool's limits."""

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
from vmpool.gateway.dns import MAX_QUERY_BYTES, DnsServer
from vmpool.gateway.enforcer import Unreachable
from vmpool.gateway.forwarding import Refusal
from vmpool.gateway.outbound import Outbound
from vmpool.gateway.proxy import serve_proxy
from vmpool.gateway.streams import SocketStream, Stream, readable
from vmpool.gateway.throttle import Throttle
from vmpool.gateway.tunnel import Tunnel
from vmpool.host.tasks import Tasks
from vmpool.policy.decision import Reason

CONNECTION_FAILURES = (OSError, ssl.SSLError, h11.ProtocolError)

_CONNECTS_PER_S = 500
_QUERIES_PER_S = 500
_MAX_QUERIES = 64
_NO_DESCRIPTORS_S = 0.1


async def accept(listener: socket.socket) -> socket.socket:
    """Waits for a listener's next connection. It backs off while the process is out of descriptors."""
    while True:
        await readable(listener)
        try:
            return listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:
            await asyncio.sleep(_NO_DESCRIPTORS_S)


class SandboxSession:
    """A session is all that the gateway holds for one sandbox: its tunnel, tap, connections and limits."""

    def __init__(self, outbound: Outbound, on_tunnel_drop: Callable[[], None]) -> None:
        self.enforcer = outbound.enforcer
        self.outbound = outbound
        self._max_connections = 0
        self._throttles: tuple[Throttle, Throttle] | None = None
        self._on_tunnel_drop = on_tunnel_drop
        self._dns = DnsServer(self.enforcer)
        self._connect_throttle = Throttle(_CONNECTS_PER_S)
        self._tunnel: Tunnel | None = None
        self._listening, self._connections, self._queries = Tasks(), Tasks(), Tasks()
        self._inbound_count = 0

    @property
    def has_tunnel(self) -> bool:
        return self._tunnel is not None

    def set_limits(self, max_connections: int, bytes_per_s: float | None) -> None:
        """Sets the limits on connections and bandwidth. Connections that are open keep their rate."""
        self._max_connections = max_connections
        if not bytes_per_s:
            self._throttles = None
        elif not self._throttles or self._throttles[0].per_s != bytes_per_s:
            self._throttles = Throttle(bytes_per_s), Throttle(bytes_per_s)

    def set_tunnel(self, channel: Channel) -> None:
        """Replaces the tunnel to the guest's agent.

        A tunnel may drop, as at a microVM's snapshot, while the tap's connections go on.
        """

        def dropped() -> None:
            self.close_tunnel()
            self._on_tunnel_drop()

        self.close_tunnel()
        self._tunnel = Tunnel(channel, self._serve_tunnel_stream, dropped)

    def watch_tap(self, connections: socket.socket, queries: socket.socket) -> None:
        """Starts to serve the TCP connections and DNS queries that come from the guest's network device."""
        connections.setblocking(False)
        queries.setblocking(False)
        self._listening.start(self._serve_tap(connections)).add_done_callback(lambda _: connections.close())
        self._listening.start(self._serve_dns(queries)).add_done_callback(lambda _: queries.close())

    def watch_proxy(self, listener: socket.socket) -> None:
        """Starts to serve a listener's connections as those to the guest's proxy are served."""
        listener.setblocking(False)
        serving = self._accept(listener, lambda stream: serve_proxy(stream, self.outbound))
        self._listening.start(serving).add_done_callback(lambda _: listener.close())

    def close(self) -> None:
        """Ends all of the sandbox's connections, and stops listening."""
        for tasks in (self._listening, self._connections, self._queries):
            tasks.cancel()
        self.close_tunnel()

    def close_tunnel(self) -> None:
        """Closes the tunnel, if there is one, and resets the streams in it."""
        if self._tunnel is not None:
            self._tunnel.close()
        self._tunnel = None

    @asynccontextmanager
    async def connect_inbound(self, port: int, on_use: Callable[[], None]) -> AsyncIterator[Stream]:
        """Connects to a port in the guest, and calls `on_use` at each read and write.

        Inbound connections have a limit of their own, as large as that on outgoing ones.
        """
        if self._inbound_count >= self._max_connections:
            raise Refusal(503, f"The sandbox is at its limit of {self._max_connections} visitors at once")
        self._inbound_count += 1
        try:
            assert self._tunnel is not None
            try:
                connection, tunnel_stream = await self._tunnel.open(port)
            except TimeoutError:
                raise Unreachable("The sandbox did not answer") from None
            try:
                with _InboundStream(connection, self._throttles, on_use) as stream:
                    tunnel_stream.on_reset = stream.note_reset
                    yield stream
            finally:
                tunnel_stream.reset()
        finally:
            self._inbound_count -= 1

    def _is_full(self) -> bool:
        # A stream outlasts its task until the guest has read the last of it.
        outgoing_streams = len(self._tunnel or ()) - self._inbound_count
        if max(len(self._connections), outgoing_streams) < self._max_connections:
            return False
        self.enforcer.deny(f"a connection beyond the limit of {self._max_connections}", Reason.LIMIT)
        return True

    def _serve(
        self, connection: socket.socket, serve: Callable[[SocketStream], Awaitable[None]]
    ) -> asyncio.Task[bool]:
        """Serves a connection in a task, whose result says whether it ended properly."""

        async def run() -> bool:
            with suppress(*CONNECTION_FAILURES):
                await self._connect_throttle.wait()
                self._connect_throttle.spend(1)
                await serve(SocketStream(connection, self._throttles))
                return True
            return False

        def close(done: asyncio.Task[bool]) -> None:
            if _succeeded(done):
                connection.close()
            else:
                abort(connection)

        task = self._connections.start(run())
        task.add_done_callback(close)
        return task

    def _serve_tunnel_stream(self, number: int) -> None:
        assert self._tunnel is not None
        try:
            if self._is_full():
                raise OSError
            connection, tunnel_stream = self._tunnel.accept(number)
        except OSError:
            self._tunnel.refuse(number)
            return

        def reset_if_failed(done: asyncio.Task[bool]) -> None:
            if not _succeeded(done):
                tunnel_stream.reset()

        task = self._serve(connection, lambda stream: serve_proxy(stream, self.outbound))
        task.add_done_callback(reset_if_failed)
        tunnel_stream.on_reset = task.cancel

    async def _serve_tap(self, listener: socket.socket) -> None:
        async def relay(stream: SocketStream) -> None:
            # The listener is transparent: a connection's local address is the one that the guest dialled.
            address, port = stream.socket.getsockname()
            await self.outbound.relay(stream, self._dns.host_for(IPv4Address(address)), port)

        await self._accept(listener, relay)

    async def _accept(
        self, listener: socket.socket, serve: Callable[[SocketStream], Awaitable[None]]
    ) -> None:
        while True:
            await self._connect_throttle.wait()
            connection = await accept(listener)
            if self._is_full():
                self._connect_throttle.spend(1)
                abort(connection)
            else:
                self._serve(connection, serve)

    async def _serve_dns(self, listener: socket.socket) -> None:
        async def answer(packet: bytes, sender: Any) -> None:
            if reply := await self._dns.answer(packet):
                with suppress(OSError):
                    listener.sendto(reply, sender)

        throttle = Throttle(_QUERIES_PER_S)
        while True:
            await throttle.wait()
            await readable(listener)
            throttle.spend(1)
            with suppress(OSError):
                question = listener.recvfrom(MAX_QUERY_BYTES)
                if len(self._queries) < _MAX_QUERIES:
                    self._queries.start(answer(*question))


def _succeeded(task: asyncio.Task[bool]) -> bool:
    return not task.cancelled() and not task.exception() and task.result()


class _InboundStream(SocketStream):
    """An inbound stream is a connection to a port in the guest, which reports each use."""

    def __init__(
        self,
        connection: socket.socket,
        throttles: tuple[Throttle, Throttle] | None,
        on_use: Callable[[], None],
    ) -> None:
        super().__init__(connection, throttles)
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
