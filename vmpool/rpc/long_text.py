"""Sends a reply with megabytes of a guest's output, in flat memory and without holding up the event loop."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

_PIECE_BYTES = 16 << 10
"""Random bytes take a third of a millisecond to decode, for this many."""


@dataclass(frozen=True)
class LongText:
    """Stands for a text in a result, as the bytes that the guest wrote. It travels as an ordinary string."""

    parts: list[bytes | bytearray]

    def pieces(self) -> Iterator[bytes]:
        """Yields it as valid UTF-8."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for part in self.parts:
            for start in range(0, len(part), _PIECE_BYTES):
                yield decoder.decode(part[start : start + _PIECE_BYTES]).encode()
        yield decoder.decode(b"", final=True).encode()


async def frame_in_pieces(message: list[Any]) -> AsyncIterator[bytes]:
    """Yields what `wire.frame` would give for the decoded texts. It reads each twice: first to measure it."""
    parts: list[bytes | LongText] = []
    total = 0
    for part in _flatten(message):
        if isinstance(part, LongText):
            length = 0
            for piece in part.pieces():
                length += len(piece)
                await asyncio.sleep(0)
            parts.append(b"\xdb" + length.to_bytes(4, "big"))
            total += 5 + length
        else:
            total += len(part)
        parts.append(part)
    yield total.to_bytes(4, "big")
    for part in parts:
        for piece in part.pieces() if isinstance(part, LongText) else [part]:
            yield piece
            await asyncio.sleep(0)


def unsent_bytes(message: list[Any]) -> int:
    """Returns how much memory a message holds until it has been sent."""
    parts = (part.parts if isinstance(part, LongText) else [part] for part in _flatten(message))
    return sum(len(piece) for pieces in parts for piece in pieces)


def _flatten(value: Any) -> Iterator[bytes | LongText]:
    if isinstance(value, dict):
        yield msgpack.Packer().pack_map_header(len(value))
        for pair in value.items():
            for item in pair:
                yield from _flatten(item)
    elif isinstance(value, list):
        yield msgpack.Packer().pack_array_header(len(value))
        for item in value:
            yield from _flatten(item)
    else:
        yield value if isinstance(value, LongText) else msgpack.packb(value)
