"""Carries messages between the daemon and a sidecar: one msgpack value a packet, with descriptors."""

import array
import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

_MAX_MESSAGE_BYTES = 2 << 20
_MAX_DESCRIPTORS = 8
_SEND_BUFFER_AS_ROOT = 32


def channel_pair() -> tuple[socket.socket, socket.socket]:
    """Returns the two ends of a new channel, with room for the largest message."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        try:
            end.setsockopt(socket.SOL_SOCKET, _SEND_BUFFER_AS_ROOT, _MAX_MESSAGE_BYTES)
        except PermissionError:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAX_MESSAGE_BYTES)
    return ends


def close_all(fds: Sequence[int]) -> None:
    """Closes each descriptor once, even if it is listed twice."""
    for fd in set(fds):
        os.close(fd)


class ControlChannel:
    """This is one end of the channel between the daemon and a sidecar.

    A message's descriptors belong to whoever it is given to. `on_close` is called once, however the channel
    ends.
    """

    def __init__(
        self,
        end: socket.socket,
        on_message: Callable[[Any, list[int]], None],
        on_close: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._end = end
        self._on_message = on_message
        self._on_close = on_close
        self._buffer = memoryview(bytearray(_MAX_MESSAGE_BYTES))
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self.closed = False
        end.setblocking(False)
        self._loop.add_reader(end.fileno(), self.poll)

    def send(self, message: list[Any], fds: Sequence[int] = ()) -> None:
        """Queues a message without blocking. Its descriptors are closed here once they are sent."""
        if self.closed:
            close_all(fds)
            return
        self._outbox.append((msgpack.packb(message), fds))
        if len(self._outbox) == 1:
            self._flush()

    def poll(self) -> None:
        """Delivers the messages that have arrived."""
        for _ in range(256):
            if self.closed:
                return
            try:
                size, extras, _, _ = self._end.recvmsg_into(
                    [self._buffer], socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            except OSError:
                size, extras = 0, []
            fds = [fd for _, _, data in extras for fd in array.array("i", data)]
            try:
                message = msgpack.unpackb(self._buffer[:size], max_ext_len=0)
            except (ValueError, msgpack.UnpackException):
                close_all(fds)
                self.close()
            else:
                self._on_message(message, fds)

    def close(self) -> None:
        """Closes the channel, and drops the messages that are not yet sent."""
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._end.fileno())
            self._loop.remove_writer(self._end.fileno())
            self._end.close()
            while self._outbox:
                close_all(self._outbox.pop()[1])
            self._on_close()

    def _flush(self) -> None:
        try:
            while self._outbox:
                data, fds = self._outbox[0]
                socket.send_fds(self._end, [data], fds)
                close_all(self._outbox.popleft()[1])
        except BlockingIOError:
            self._loop.add_writer(self._end.fileno(), self._flush)
        except OSError:
            self._loop.call_soon(self.close)
        else:
            self._loop.remove_writer(self._end.fileno())
