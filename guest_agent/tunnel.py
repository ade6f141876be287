"""Runs the guest's end of the tunnel to the gateway.

The gateway comes in through it to reach a port. Under gVisor it is also the way out: whatever connects to the
proxy's port is carried to the gateway, which does all the parsing.
"""

import errno
import itertools
import os
import socket
from contextlib import suppress
from typing import Any

from guest_agent import protocol, streams
from guest_agent.channel import Channel
from guest_agent.layout import GUEST_ADDRESS, PROXY_PORT, TUNNEL_DIR, TUNNEL_FIFOS
from guest_agent.loop import loop
from guest_agent.settings import settings

_WINDOW_BYTES = 2 << 20
_MAX_STREAMS = 6000
"""Leaves the agent descriptors for its other work."""
_GATEWAY_WAIT_S = 15
_OWN_ADDRESSES = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"), (socket.AF_INET, GUEST_ADDRESS))


class _Tunnel:
    """Carries streams between the guest's sockets and the gateway."""

    def __init__(self) -> None:
        self._channel: Channel | None = None
        self._has_fifos = self._suspended = False
        self._epoch = b""
        self._numbers = itertools.count(1, 2)
        self._dialling: dict[int, list[list[Any]]] = {}
        self._streams = streams.Streams(loop, self._send, self._backlog, self._dial, _WINDOW_BYTES)

    def accept(self, read_fd: int, write_fd: int) -> None:
        self._drop()
        channel = self._channel = Channel(read_fd, write_fd)
        loop.add_reader(read_fd, lambda: self._read(channel))

    def start_afresh(self) -> None:
        """Opens the FIFOs, or in a restored machine forgets what its original had under way on them."""
        if self._has_fifos and self._channel:
            self._end_epoch()
            self._channel.renew_writer()
            self._channel.reader = protocol.FrameReader()
        else:
            self.accept(*_open_fifos())
        self._has_fifos = True
        for stream in self._streams.open.values():
            stream.offer(0)

    def suspend(self) -> None:
        """Closes the FIFOs, since gVisor cannot save a machine that holds them."""
        if self._has_fifos and self._channel and not self._suspended:
            self._suspended = True
            self._channel.release_fds()

    def resume(self) -> None:
        if self._suspended and (channel := self._channel):
            read_fd, write_fd = _open_fifos()
            self._suspended = False
            channel.replace_fds(read_fd, write_fd)
            loop.add_reader(read_fd, lambda: self._read(channel))

    def forward(self, connection: socket.socket) -> None:
        if len(self._streams.open) >= _MAX_STREAMS:
            streams.abort(connection)
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = self._streams.add(next(self._numbers), connection)
        timeout = loop.call_later(_GATEWAY_WAIT_S * settings.time_scale, stream.reset)
        stream.on_accept = stream.on_reset = timeout.cancel
        # With no gateway there yet, these bytes make the host bring one. Its greeting repeats the offer.
        stream.offer(0)

    def _send(self, message: list[Any]) -> None:
        if self._channel:
            self._channel.writer.write(protocol.frame(self._epoch, message))

    def _backlog(self) -> int:
        return self._channel.writer.backlog if self._channel else 0

    def _read(self, channel: Channel) -> None:
        if (data := channel.read()) is None:
            self._drop()
            return
        for message in channel.reader.feed(data):
            if message[0] == protocol.HELLO:
                self._greet(channel)
            elif message[1] in self._dialling:
                self._dialling[message[1]].append(message)
            else:
                self._streams.receive(message)

    def _greet(self, channel: Channel) -> None:
        self._end_epoch()
        self._epoch = channel.reader.epoch
        channel.renew_writer()
        channel.writer.on_drain = self._streams.resume
        channel.writer.write(protocol.greeting(self._epoch, [protocol.HELLO, protocol.VERSIONS[-1]]))
        for stream in self._streams.open.values():
            stream.offer(0)

    def _drop(self) -> None:
        self._end_epoch()
        if self._channel:
            self._channel.close()
        self._channel = None

    def _end_epoch(self) -> None:
        self._dialling = {}
        for stream in list(self._streams.open.values()):
            if stream.accepted or stream.number % 2 == 0:
                stream.reset(tell=False)

    def _dial(self, number: int, port: int, attempt: int = 0) -> None:
        """Connects a stream to a port of the guest.

        A server may be bound to any one of its addresses.
        """
        dialling = self._dialling
        dialling.setdefault(number, [])

        def on_writable() -> None:
            loop.remove_writer(connection.fileno())
            finish(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

        def finish(error: int) -> None:
            if error or dialling is not self._dialling:
                connection.close()
                if dialling is self._dialling:
                    self._dial(number, port, attempt + 1)
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._streams.add(number, connection).grant()
            for message in dialling.pop(number):
                self._streams.receive(message)

        try:
            family, address = _OWN_ADDRESSES[attempt]
            connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        except (IndexError, OSError):
            del dialling[number]
            self._streams.refuse(number)
            return
        if (error := connection.connect_ex((address, port))) == errno.EINPROGRESS:
            loop.add_writer(connection.fileno(), on_writable)
        else:
            finish(error)


def _open_fifos() -> list[int]:
    # Each for both reading and writing, so that neither end of the tunnel ever looks closed.
    return [os.open(f"{TUNNEL_DIR}/{name}", os.O_RDWR | os.O_NONBLOCK) for name in TUNNEL_FIFOS]


tunnel = _Tunnel()


def offer_proxy() -> None:
    """Listens on the proxy's port, and forwards each connection to the gateway."""
    listener = socket.create_server(("127.0.0.1", PROXY_PORT), backlog=1024)
    listener.setblocking(False)

    def accept() -> None:
        with suppress(OSError):
            tunnel.forward(listener.accept()[0])

    loop.add_reader(listener.fileno(), accept)
