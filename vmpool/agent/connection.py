"""Runs one connection to an agent, from its handshake until it drops."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from guest_agent import protocol
from guest_agent.protocol import ProtocolError
from guest_agent.writer import Writer

_LOOP_SHARE_S = 0.002
_MAX_BACKLOG_BYTES = 2 * protocol.WINDOW_BYTES


@dataclass(frozen=True)
class Channel:
    """Holds non-blocking descriptors, which the connection takes over."""

    read_fd: int
    write_fd: int
    outlives_connections: bool
    """True of FIFOs, where an earlier connection may have left half a frame."""


class Connection:
    """Greets an agent over a channel, and then sends and receives its frames."""

    def __init__(
        self,
        channel: Channel,
        pad: bool,
        on_message: Callable[[list[Any]], None],
        on_drop: Callable[[ProtocolError | None], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._on_message = on_message
        self._on_drop = on_drop
        # No zero byte, so that padding can never complete an epoch.
        self._epoch = os.urandom(protocol.EPOCH_BYTES).replace(b"\0", b"\1")
        self._reader = protocol.FrameReader(self._epoch)
        self._writer = Writer(self._loop, channel.write_fd)
        self._queued: list[bytes] = []
        self._closed = False
        self._rest: asyncio.TimerHandle | None = None
        self._loop.add_reader(channel.read_fd, self._readable)
        padding = bytes(protocol.PADDING_BYTES if pad and channel.outlives_connections else 0)
        self._writer.write(padding + protocol.greeting(self._epoch, [protocol.HELLO, protocol.VERSIONS]))

    @property
    def backlog(self) -> int:
        return self._writer.backlog

    @property
    def congested(self) -> bool:
        return self._writer.backlog > _MAX_BACKLOG_BYTES

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Calls `callback` each time that a backlog has been written."""
        self._writer.on_drain = callback

    def queue(self, message: list[Any]) -> None:
        """Adds a message to the next `flush`."""
        self._queued.append(protocol.frame(self._epoch, message))

    def flush(self) -> None:
        """Sends the queued messages in one write."""
        self._writer.write(b"".join(self._queued))
        self._queued.clear()

    def close(self) -> None:
        """Closes the channel, without calling `on_drop`. It may be called again."""
        if not self._closed:
            self._closed = True
            if self._rest:
                self._rest.cancel()
            self._writer.stop()
            self._loop.remove_reader(self._channel.read_fd)
            for fd in {self._channel.read_fd, self._channel.write_fd}:
                os.close(fd)

    def _readable(self) -> None:
        try:
            data = os.read(self._channel.read_fd, protocol.MAX_FRAME_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop(None)
            return
        began = time.thread_time()
        try:
            for message in self._reader.feed(data):
                self._on_message(message)
                if self._closed:
                    return
        except ProtocolError as error:
            self._drop(error)
            return
        # A guest that sends what is slow to parse waits for it, and the other guests do not.
        if (spent_s := time.thread_time() - began) > _LOOP_SHARE_S:
            self._loop.remove_reader(self._channel.read_fd)
            self._rest = self._loop.call_later(
                4 * spent_s, self._loop.add_reader, self._channel.read_fd, self._readable
            )

    def _drop(self, error: ProtocolError | None) -> None:
        self.close()
        self._on_drop(error)
