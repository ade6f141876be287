"""Accepts TCP connections, and bounds those that no known caller is using."""

import asyncio
import errno
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from vmpool import deadlines, limits
from vmpool.host.tasks import Tasks

_PER_TURN = 16
_NO_DESCRIPTORS_S = 0.1


class Door:
    """Lets a front say whether a known caller is using a connection. Otherwise it may be closed for room."""

    def __init__(self, acceptor: "Acceptor", connection: socket.socket) -> None:
        self.transport: asyncio.Transport | None = None
        self._acceptor = acceptor
        self._socket = connection
        self._timer: asyncio.TimerHandle | None = None

    def note_in_use(self) -> None:
        """Keeps the connection open until further notice. Its end is reported in the same way."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._acceptor.strangers.pop(self, None)
        self._acceptor.idle.pop(self, None)

    def note_unused(self, for_s: float, was_known: bool = False) -> None:
        """Closes the connection after so long, or sooner if there are too many such."""
        self.note_in_use()
        self._timer = asyncio.get_running_loop().call_later(for_s, self.close)
        group = self._acceptor.idle if was_known else self._acceptor.strangers
        group[self] = None
        if len(group) > self._acceptor.most_unused:
            next(iter(group)).close()

    def close(self) -> None:
        """Ends the connection at once, with whatever it has not sent."""
        self.note_in_use()
        if self.transport:
            self.transport.abort()
            return
        # The loop owns the descriptor by now, and closes it when the handshake fails.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Acceptor:
    """Stands in for asyncio's server, which shows no connection before its TLS handshake has ended."""

    def __init__(
        self, listener: socket.socket, tls: ssl.SSLContext | None, serve: Callable[[Door], asyncio.Protocol]
    ) -> None:
        # Both are oldest first.
        self.strangers: dict[Door, None] = {}
        self.idle: dict[Door, None] = {}
        self.most_unused = min(
            limits.MAX_UNUSED_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
        )
        self._listener = listener
        self._tls = tls
        self._serve = serve
        self._openings = Tasks()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(2048)
        self._watch()

    def close(self) -> None:
        """Closes the listener. Open connections stay."""
        if self._retry:
            self._retry.cancel()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        # Their tasks are not cancelled: uvloop would close the transport, and never tell its protocol.
        for door in [door for door in self.strangers if not door.transport]:
            door.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_PER_TURN):
            try:
                connection = self._listener.accept()[0]
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    self._loop.remove_reader(self._listener.fileno())
                    self._retry = self._loop.call_later(_NO_DESCRIPTORS_S, self._watch)
                return
            door = Door(self, connection)
            door.note_unused(deadlines.FIRST_REQUEST_S)
            self._openings.start(self._open(connection, door))

    async def _open(self, connection: socket.socket, door: Door) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: self._serve(door), connection, ssl=self._tls)
        except OSError:
            door.note_in_use()
            connection.close()
