"""Holds the interpreter's end of its channel to the agent."""

from __future__ import annotations

import _thread
import fcntl
import os
import struct
from json import dumps, loads  # By name, since cells patch these in the module.
from time import monotonic, sleep
from typing import Any

_LENGTHS = struct.Struct(">II")
_TEXT_PIECE = 1 << 18
_FIONREAD = 0x541B
_READ_WITHIN_S = 1


def copy_aside(fd: int) -> int:
    """Copies a descriptor to where neither cells, which use the low ones by number, nor children see it."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 900)


def wait_until_read(pipe: int) -> None:
    """Waits until the agent has emptied a pipe. It gives up soon, since a child may keep on filling it."""
    give_up = monotonic() + _READ_WITHIN_S
    while any(fcntl.ioctl(pipe, _FIONREAD, bytes(4))) and monotonic() < give_up:
        sleep(0.0002)


def _move_aside(fd: int) -> int:
    moved = copy_aside(fd)
    os.close(fd)
    return moved


class Channel:
    """Receives requests from the agent, and sends it messages in batches."""

    def __init__(self) -> None:
        self._requests = open(_move_aside(3), "rb")  # noqa: SIM115
        self._reply_fd = _move_aside(4)
        self._queued: list[bytes] = []
        self._lock = _thread.allocate_lock()
        self.sending = False
        """While this is set, an interrupt would tear a message."""
        self.forked = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))

    def receive(self) -> tuple[dict[str, Any], bytes]:
        """Waits for a request, and returns its header and payload. It exits if the agent has left."""
        lengths = self._requests.read(_LENGTHS.size)
        if not lengths:
            os._exit(0)
        header_size, payload_size = _LENGTHS.unpack(lengths)
        return loads(self._requests.read(header_size)), self._requests.read(payload_size)

    def queue(self, header: dict[str, Any], payload: bytes = b"") -> None:
        """Adds a message to the next `flush`."""
        encoded = dumps(header).encode()
        self._queued.append(_LENGTHS.pack(len(encoded), len(payload)) + encoded + payload)

    def queue_text(self, stream: str, text: str) -> None:
        """Queues text in pieces, and flushes between them."""
        for start in range(0, len(text), _TEXT_PIECE):
            if start:
                self.flush()
            piece = text[start : start + _TEXT_PIECE].encode(errors="backslashreplace")
            self.queue({"type": "text", "stream": stream}, piece)

    def deliver(self) -> None:
        """Sends what is queued, and returns once the agent has read it."""
        self.flush()
        wait_until_read(self._reply_fd)

    def flush(self) -> None:
        """Sends what is queued. In a forked child it does nothing."""
        if self.forked:
            return
        with self._lock:
            self.sending = True
            try:
                queued, self._queued = self._queued, []
                data = memoryview(b"".join(queued))
                while data:
                    data = data[os.write(self._reply_fd, data) :]
            finally:
                self.sending = False
