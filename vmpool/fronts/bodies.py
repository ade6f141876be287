"""Reads a request's JSON within the limits on its size, its depth and its number of values."""

import asyncio
import re
from collections.abc import AsyncIterable
from contextlib import AsyncExitStack

from vmpool import deadlines, limits
from vmpool.errors import BadRequest
from vmpool.service.buffers import Buffers
from vmpool.text import size

_BRACKETS = re.compile(rb"[][{}]")
_MAX_BYTES_OUTSIDE_STRINGS = 1 << 20


class TooLarge(BadRequest):
    """Says that a body is past its limit. HTTP's status for that is 413."""


def check_size(count: int) -> None:
    """Raises for a size above the limit for a body."""
    if count > limits.MAX_BODY_BYTES:
        raise TooLarge(f"The request is larger than the limit of {size(limits.MAX_BODY_BYTES)}.")


class JsonCheck:
    """Follows a JSON text block by block, and counts what lies outside its strings. It validates nothing."""

    def __init__(self) -> None:
        self._is_in_a_string = self._is_escaped = False
        self._bytes = self._bytes_outside = self._values = self._depth = 0

    def feed(self, block: bytes) -> None:
        """Takes the next bytes, and raises BadRequest once the text is past a limit."""
        self._bytes += len(block)
        check_size(self._bytes)
        if self._is_escaped and block:
            block, self._is_escaped = block[1:], False
        if b"\\" in block:
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._is_escaped = block.endswith(b"\\")
        parts = block.split(b'"', 2 * limits.MAX_VALUES + 2)
        outside = b"".join(parts[self._is_in_a_string :: 2])
        self._is_in_a_string ^= len(parts) % 2 == 0
        self._bytes_outside += len(outside)
        self._values += sum(map(outside.count, b",:[{"))
        is_too_long = (
            self._bytes_outside > _MAX_BYTES_OUTSIDE_STRINGS or len(parts) > 2 * limits.MAX_VALUES + 2
        )
        if self._values > limits.MAX_VALUES or is_too_long:
            raise BadRequest(f"A request may hold at most {limits.MAX_VALUES:,} names and values.")
        for bracket in _BRACKETS.finditer(outside):
            self._depth += 1 if bracket[0] in b"[{" else -1
            if not 0 <= self._depth <= limits.MAX_DEPTH:
                raise BadRequest(
                    f"Invalid JSON: brackets must match, and be at most {limits.MAX_DEPTH} deep."
                )


async def read_json(blocks: AsyncIterable[bytes], length: int | None, buffers: Buffers, tenant: str) -> bytes:
    """Returns a body of the declared `length`, if any. A large one waits its turn among the tenant's."""
    check_size(length or 0)
    check, kept, count = JsonCheck(), [], 0
    try:
        async with AsyncExitStack() as turn, asyncio.timeout(deadlines.STALLED_REQUEST_S) as stall:
            async for block in blocks:
                check.feed(block)
                if count <= limits.SMALL_REQUEST_BYTES < count + len(block):
                    stall.reschedule(None)
                    await turn.enter_async_context(buffers.receiving(tenant, length or limits.MAX_BODY_BYTES))
                stall.reschedule(asyncio.get_running_loop().time() + deadlines.STALLED_REQUEST_S)
                kept.append(block)
                count += len(block)
    except TimeoutError:
        raise BadRequest(f"No more of the request came for {deadlines.STALLED_REQUEST_S:g} s.") from None
    return b"".join(kept)
