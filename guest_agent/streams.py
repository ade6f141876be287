"""Carries many sockets over one channel, for both ends of the tunnel. docs/agent-protocol.md describes it."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from guest_agent.protocol import CHUNK_BYTES, ProtocolError
from guest_agent.writer import Writer, WritingLoop

# Messages, by their first element. The second is the stream's number: odd if the guest opened it.
OPEN = 16  # the guest's port to connect to, or 0 for the gateway's proxy
CREDIT = 17  # how much more the other end may send. The first one also accepts the stream
DATA = 18  # bytes
END = 19  # no more data in this direction
RESET = 20

DATA_OVERHEAD = 256
"""Added to each DATA's size, so that credit also bounds their number."""
BACKLOG_BYTES = 1 << 20
"""While the channel is this far behind, no socket is read."""

_SHAPES = {OPEN: (int, int), CREDIT: (int, int), DATA: (int, bytes), END: (int,), RESET: (int,)}


class _Loop(WritingLoop, Protocol):
    def add_reader(self, fd: int, callback: Callable[[], None], /) -> object: ...

    def remove_reader(self, fd: int, /) -> object: ...


def abort(connection: socket.socket) -> None:
    """Closes so that the peer sees a failure, and not a complete answer."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Streams:
    """Multiplexes sockets over one channel, each as a numbered stream."""

    def __init__(
        self,
        loop: _Loop,
        send: Callable[[list[Any]], None],
        backlog: Callable[[], int],
        on_open: Callable[[int, int], None],
        window_bytes: int,
    ) -> None:
        """`on_open(number, port)` must lead to `add` or `refuse`."""
        self.loop = loop
        self.send = send
        self.backlog = backlog
        self.window_bytes = window_bytes
        self.open: dict[int, Stream] = {}
        self._on_open = on_open

    def add(self, number: int, connection: socket.socket) -> "Stream":
        """Takes over the socket."""
        stream = self.open[number] = Stream(self, number, connection)
        return stream

    def refuse(self, number: int) -> None:
        """Tells the other end to reset a stream."""
        self.send([RESET, number])

    def receive(self, message: list[Any]) -> None:
        """Checks a message from the other end, and passes it to its stream."""
        kind, *fields = message
        if tuple(map(type, fields)) != _SHAPES.get(kind) or (kind == OPEN and fields[0] in self.open):
            raise ProtocolError("a malformed or misplaced message")
        if kind == OPEN:
            self._on_open(*fields)
        elif stream := self.open.get(fields[0]):
            stream.receive(kind, *fields[1:])

    def resume(self) -> None:
        """Reads the sockets again, once the channel's backlog is gone."""
        for stream in self.open.values():
            stream.update_reading()


class Stream:
    """Relays one socket, with credit as the flow control in each direction."""

    def __init__(self, streams: Streams, number: int, connection: socket.socket) -> None:
        self.number = number
        self.accepted = False
        self.on_accept: Callable[[], object] = lambda: None
        self.on_reset: Callable[[], object] = lambda: None
        self._streams = streams
        self._connection = connection
        self._credit = 0
        self._room = 0
        self._reading = False
        self._sent_end = self._got_end = False
        connection.setblocking(False)
        self._writer = Writer(streams.loop, connection.fileno())
        self._writer.on_drain = self._written

    def offer(self, port: int) -> None:
        """Asks the other end to open this stream to a port."""
        self._room = 0
        self._streams.send([OPEN, self.number, port])
        self.grant()

    def grant(self) -> None:
        """Gives the other end credit up to a whole window."""
        window = self._streams.window_bytes
        self._streams.send([CREDIT, self.number, window - self._room])
        self._room = window

    def receive(self, kind: int, value: Any = None) -> None:
        """Handles a message for this stream."""
        if kind == CREDIT:
            self._credit = min(self._credit + value, 1 << 40)
            self.update_reading()
            if not self.accepted:
                self.accepted = True
                self.on_accept()
        elif kind == RESET:
            self.reset(tell=False)
        elif self._got_end:
            raise ProtocolError("data after its end")
        elif kind == END:
            self._got_end = True
            self._written()
        else:
            self._room -= len(value) + DATA_OVERHEAD
            if self._room < 0:
                raise ProtocolError("more data than it had credit for")
            self._writer.write(value)
            self._written()

    def reset(self, tell: bool = True) -> None:
        """Aborts the socket, and with `tell` has the other end do the same."""
        if self._streams.open.get(self.number) is self:
            self._release()
            abort(self._connection)
            if tell:
                self._streams.refuse(self.number)
            self.on_reset()

    def update_reading(self) -> None:
        """Reads the socket only while there is credit and the channel is not behind."""
        wanted = self._credit > DATA_OVERHEAD and not self._sent_end
        self._set_reading(wanted and self._streams.backlog() < BACKLOG_BYTES)

    def _set_reading(self, reading: bool) -> None:
        if reading and not self._reading:
            self._streams.loop.add_reader(self._connection.fileno(), self._readable)
        elif self._reading and not reading:
            self._streams.loop.remove_reader(self._connection.fileno())
        self._reading = reading

    def _readable(self) -> None:
        self.update_reading()
        if not self._reading:
            return
        try:
            data = self._connection.recv(min(self._credit - DATA_OVERHEAD, CHUNK_BYTES))
        except BlockingIOError:
            return
        except OSError:
            self.reset()
            return
        if data:
            self._credit -= len(data) + DATA_OVERHEAD
            self._streams.send([DATA, self.number, data])
        else:
            self._sent_end = True
            self._streams.send([END, self.number])
            self._close_if_done()

    def _written(self) -> None:
        if self._writer.broken:
            self.reset()
        elif self._writer.backlog:
            return
        elif self._got_end:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
            self._close_if_done()
        elif self._room <= self._streams.window_bytes // 2:
            self.grant()

    def _close_if_done(self) -> None:
        if self._sent_end and self._got_end and not self._writer.backlog:
            self._release()
            self._connection.close()

    def _release(self) -> None:
        del self._streams.open[self.number]
        self._set_reading(False)
        self._writer.stop()
