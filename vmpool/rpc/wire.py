"""Defines the RPC between a client and the daemon, for both ends.

Each frame is a 4-byte length and msgpack. A connection carries one call at a time, so the socket's own
back-pressure is the flow control, and closing it cancels the call.

    client: [VERSION, method, parameters, token, whether an upload follows, about], then bytes..., nil
    daemon: [EVENT, stream, data, position]... and [ALIVE]...,
            then [RESULT, value, call] or [ERROR, error, call]

`about` is a map, in which unknown keys are ignored. `call` is the client's name for the call, and `trace` a
W3C traceparent. A repeat also has `sent_ago_s`, and as `delivered` the position of the last event it got.
A reply names its call, unless the request could not be read.
"""

from typing import Any

import msgpack

VERSION = 1
RESULT, ERROR, EVENT, ALIVE = range(4)
ALIVE_EVERY_S = 10
WEBSOCKET_PATH = "/rpc"
MESSAGE_BYTES = 1 << 20
"""The most in one WebSocket message."""
BLOCK_BYTES = 256 << 10
SOCKET_BUFFER_BYTES = 1 << 20
"""With the default, which holds less than a block, the two ends would take turns."""


def frame(message: object) -> bytes:
    """Encodes a message with its length before it."""
    body: bytes = msgpack.packb(message)
    return len(body).to_bytes(4, "big") + body


def has_frame(buffer: bytearray) -> bool:
    """Tells whether the first frame in `buffer` is all there."""
    return len(buffer) >= 4 + int.from_bytes(buffer[:4], "big")


def take_message(buffer: bytearray) -> Any:
    """Removes the first frame from `buffer`, and decodes it."""
    end = 4 + int.from_bytes(buffer[:4], "big")
    with memoryview(buffer) as view, view[4:end] as body:
        message = unpack(body)
    del buffer[:end]
    return message


def unpack(body: bytes | memoryview) -> Any:
    """Decodes a frame's body."""
    return msgpack.unpackb(body, max_ext_len=0)
