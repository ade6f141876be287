"""Defines the wire format between the host and the agent. docs/agent-protocol.md describes it.

A frame is a 4-byte length, a msgpack array, and the 8-byte epoch of its connection.
"""

from collections.abc import Iterator
from typing import Any

import msgpack

VERSIONS = [1, 2]
"""In version 2 the agent's greeting lists its features, and it refuses an unknown argument."""

CHUNK_BYTES = 256 << 10
MAX_FRAME_BYTES = CHUNK_BYTES + (4 << 10)
WINDOW_BYTES = 4 << 20
"""How far either end may send ahead of what the other has taken, for each operation."""
RECORD_OVERHEAD = 128
"""Added to each output record's size, so that the window also bounds their number."""
MAX_OPERATIONS = 64
MAX_JOBS = 64
"""That run at once."""
MAX_ITEMS = 1024
"""In one array or map."""
MAX_DISPLAYS = 512
"""Of one cell, counting each MIME type of each display."""
MAX_DISPLAY_BYTES = 32 << 20
MAX_METADATA_BYTES = 4096
"""Of one file, counting names and values."""

# Messages, by their first element. Both ends send HELLO and QUIESCE.
HELLO = 0  # host: versions. agent: version, {name: first unacknowledged offset}, {kind: arguments}
START = 1  # host: name, kind, arguments, offset to send output from
INPUT = 2  # host: name, offset, data, whether the input ends here
ACK = 3  # host: name, offset up to which output was taken
CANCEL = 4  # host: name
RELEASE = 5  # host: name
QUIESCE = 6
OUTPUT = 7  # agent: name, offset, stream, data or a count of bytes left out
TAKEN = 8  # agent: name, offset up to which input was taken
DONE = 9  # agent: name, result
NUDGE = [RELEASE, ""]
"""Names no operation, and so does nothing."""

EPOCH_BYTES = 8
_MAGIC = b"\xffvmpool-hello\xff"
_SLACK_BYTES = 4 + EPOCH_BYTES

PADDING_BYTES = MAX_FRAME_BYTES + _SLACK_BYTES
"""This many zeros complete any half-sent frame, which is then dropped for lacking its epoch."""


class ProtocolError(Exception):
    """Says how the other end broke the protocol."""


def record_size(data: bytes | int) -> int:
    """Returns how much of the window an output record takes."""
    return RECORD_OVERHEAD + (len(data) if isinstance(data, bytes) else 0)


def pack(value: object) -> bytes:
    """Encodes a value as msgpack."""
    packed: bytes = msgpack.packb(value, unicode_errors="replace")
    return packed


def unpack(data: bytes | memoryview) -> Any:
    """Decodes msgpack within the protocol's limits, or raises ProtocolError."""
    try:
        return msgpack.unpackb(data, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS, max_ext_len=0)
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"bad msgpack ({type(error).__name__})") from None


def frame(epoch: bytes, message: list[Any]) -> bytes:
    """Encodes a message as a frame, or raises ProtocolError if it is too large."""
    body = pack(message)
    if len(body) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {len(body)} bytes, above the limit of {MAX_FRAME_BYTES}")
    return b"".join((len(body).to_bytes(4, "big"), body, epoch))


def greeting(epoch: bytes, message: list[Any]) -> bytes:
    """Opens an epoch. A zero length makes the reader search for the marker that follows."""
    return bytes(4) + _MAGIC + epoch + frame(epoch, message)


class FrameReader:
    """Splits a stream into the messages of its current epoch.

    The host knows the epoch that it waits for, and treats any damage after that as an error.
    The agent passes none: it follows each greeting, and after damage skips to the next one.
    """

    def __init__(self, epoch: bytes | None = None) -> None:
        self.epoch = epoch or b""
        self._strict = epoch is not None
        self._marker = _MAGIC + self.epoch
        self._searching = True
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[list[Any]]:
        """Takes the next bytes, and yields each message that they complete."""
        buffer = self._buffer
        buffer += data
        while (not self._searching or self._find_greeting()) and len(buffer) >= 4:
            size = int.from_bytes(buffer[:4], "big")
            if not 0 < size <= MAX_FRAME_BYTES:
                self._lose_track(f"a frame of {size} bytes, outside the limit of {MAX_FRAME_BYTES}")
                continue
            end = size + _SLACK_BYTES
            if len(buffer) < end:
                return
            if buffer[4 + size : end] != self.epoch:
                del buffer[:end]
                if self._strict:
                    raise ProtocolError("a damaged frame")
                continue
            with memoryview(buffer) as view, view[4 : 4 + size] as body:
                message = unpack(body)
            del buffer[:end]
            if type(message) is not list or not message or type(message[0]) is not int:
                raise ProtocolError("a frame that is not a message")
            yield message

    def _lose_track(self, problem: str) -> None:
        if self._strict:
            raise ProtocolError(problem)
        self._searching = True

    def _find_greeting(self) -> bool:
        whole = len(_MAGIC) + EPOCH_BYTES
        start = self._buffer.find(self._marker)
        if start < 0:
            del self._buffer[:-whole]
            return False
        if len(self._buffer) < start + whole:
            return False
        self.epoch = bytes(self._buffer[start + len(_MAGIC) : start + whole])
        del self._buffer[: start + whole]
        self._searching = False
        return True
