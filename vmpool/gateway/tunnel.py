"""Holds the gateway's end of the tunnel to an agent. Each stream in it appears here as a socket."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from typing import Any

from guest_agent import protocol
from guest_agent.protocol import ProtocolError
from guest_agent.streams import Stream, Streams
from vmpool import deadlines
from vmpool.agent.connection import Channel, Connection
from vmpool.gateway.enforcer import Unreachable

# Small, since each of a guest's connections can make the gateway hold this much.
_WINDOW_BYTES = 128 << 10
_SOCKET_BUFFER_BYTES = 256 << 10


class Tunnel:
    """A tunnel multiplexes a guest's connections, in both directions, over one channel to its agent."""

    def __init__(self, channel: Channel, on_open: Callable[[int], None], on_drop: Callable[[], None]) -> None:
        """`on_open` gets a stream's number, and must `accept` or `refuse` it."""
        self._on_open = on_open
        self._on_drop = on_drop
        self._numbers = itertools.count(2, 2)
        self._greeted = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._connection = Connection(channel, True, self._receive, lambda _: on_drop())
        self._streams = Streams(
            loop, self._send, lambda: self._connection.backlog, self._opened, _WINDOW_BYTES
        )
        self._connection.when_drained(self._streams.resume)
        self.refuse = self._streams.refuse

    def __len__(self) -> int:
        return len(self._streams.open)

    def accept(self, number: int) -> tuple[socket.socket, Stream]:
        """Accepts a stream that the guest has opened, and returns the socket that stands for it."""
        ours, stream = self._add(number)
        stream.grant()
        return ours, stream

    async def open(self, port: int) -> tuple[socket.socket, Stream]:
        """Connects to a port on the guest's loopback."""
        async with asyncio.timeout(deadlines.RECONNECT_S):
            await self._greeted.wait()
            ours, stream = self._add(next(self._numbers))
            answered = asyncio.Event()
            stream.on_accept = stream.on_reset = answered.set
            try:
                stream.offer(port)
                await answered.wait()
                if not stream.accepted:
                    raise Unreachable(f"Nothing listens on port {port} in the sandbox")
            except BaseException:
                ours.close()
                stream.reset()
                raise
        return ours, stream

    def close(self) -> None:
        """Resets every stream, and closes the channel."""
        for stream in list(self._streams.open.values()):
            stream.reset()
        self._connection.close()

    def _add(self, number: int) -> tuple[socket.socket, Stream]:
        ours, carried = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        return ours, self._streams.add(number, carried)

    def _send(self, message: list[Any]) -> None:
        self._connection.queue(message)
        self._connection.flush()

    def _opened(self, number: int, port: int) -> None:
        if number % 2 == 0 or port:
            raise ProtocolError("a stream that is not the guest's to open")
        self._on_open(number)

    def _receive(self, message: list[Any]) -> None:
        if self._connection.congested:
            raise ProtocolError("more than it reads")
        if self._greeted.is_set():
            self._streams.receive(message)
        elif message[0] == protocol.HELLO:
            self._greeted.set()
        else:
            raise ProtocolError("a message before its greeting")
