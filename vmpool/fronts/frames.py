"""Reads and writes the RPC's frames on one connection, within its tenant's limits on buffers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, cast

import msgpack

from guest_agent.protocol import WINDOW_BYTES
from vmpool import deadlines, limits
from vmpool.errors import BadRequest, VmpoolError
from vmpool.rpc import wire
from vmpool.rpc.bounds import FrameCheck, malformed, needs_no_check
from vmpool.rpc.long_text import frame_in_pieces, unsent_bytes
from vmpool.service.buffers import Buffers

_UPLOAD_FRAME_BYTES = 2 * wire.BLOCK_BYTES


class BadFrame(Exception):
    """Says that the connection cannot go on, and carries the reason for the client."""

    def __init__(self, error: VmpoolError) -> None:
        self.error = error


class FramedConnection(asyncio.Protocol):
    """Reads only a little ahead of what it is asked for, so that it is the client that holds the rest."""

    def __init__(self, buffers: Buffers) -> None:
        self.busy = False
        self.tenant: str | None = None
        """Whose limits apply, if anybody's."""
        self._buffers = buffers
        self._buffer = bytearray()
        self._wanted_bytes = limits.SMALL_REQUEST_BYTES
        self._refusal: VmpoolError | None = None
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        # The connection is in a cycle, which the collector may not find for long.
        self._buffer = bytearray()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._arrived.set()
        if len(self._buffer) > self._wanted_bytes:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def close(self) -> None:
        """Closes the connection. What the client has not read after a moment is dropped."""
        self._transport.close()
        if self._transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(deadlines.LINGER_S, self._transport.abort)

    def refuse_more(self, error: VmpoolError) -> None:
        """Makes `receive` fail where it would wait. A client whose request is on its way then learns why."""
        self._refusal = error
        self._arrived.set()

    def send(self, message: list[Any]) -> None:
        """Writes a frame, unless the connection is closing."""
        self._write(wire.frame(message))

    async def send_reply(self, message: list[Any]) -> None:
        """Writes a frame that may have long texts in it, and waits until the client has nearly all of it."""
        try:
            self._write(wire.frame(message))
        except TypeError:
            held_bytes = unsent_bytes(message)
            async for piece in frame_in_pieces(message):
                self._write(piece)
                await self._wait_until_read(held_bytes, is_a_stream=False)
        await self._wait_until_read(self._transport.get_write_buffer_size(), is_a_stream=False)

    def wait_while_behind(self) -> Awaitable[None] | None:
        """Returns something to await if the client is behind with a stream."""
        return None if self._writable.is_set() else self._wait_until_read(WINDOW_BYTES, is_a_stream=True)

    async def receive(self, is_upload: bool = False) -> tuple[Any, int]:
        """Returns the next message and its size, or raises BadFrame."""
        if self._buffer and not is_upload:
            # A client that sends many requests at once must let the others have their turn.
            await asyncio.sleep(0)
        while len(self._buffer) < 4:
            await self._read_more()
        size = int.from_bytes(self._buffer[:4], "big")
        try:
            if not (wire.has_frame(self._buffer) and needs_no_check(self._buffer)):
                await self._read_and_check(size, is_upload)
            self._wanted_bytes = _UPLOAD_FRAME_BYTES if is_upload else limits.SMALL_REQUEST_BYTES
            message = wire.take_message(self._buffer)
        except BadRequest as error:
            raise BadFrame(error) from None
        except (ValueError, msgpack.UnpackException):
            raise BadFrame(malformed()) from None
        # Only by reading does the daemon learn that the client has left.
        if len(self._buffer) <= self._wanted_bytes and not self._transport.is_closing():
            self._transport.resume_reading()
        return message, size

    async def _read_and_check(self, size: int, is_upload: bool) -> None:
        check = FrameCheck(size)
        check.advance(self._buffer)
        if not wire.has_frame(self._buffer):
            is_small = size <= (_UPLOAD_FRAME_BYTES if is_upload else limits.SMALL_REQUEST_BYTES)
            tenant = None if is_small else self.tenant
            async with self._buffers.receiving(tenant, size) if tenant else nullcontext():
                await self._read_rest(size, check)

    async def _read_rest(self, size: int, check: FrameCheck) -> None:
        self._wanted_bytes = max(self._wanted_bytes, 4 + size)
        while not wire.has_frame(self._buffer):
            try:
                async with asyncio.timeout(deadlines.STALLED_REQUEST_S):
                    await self._read_more()
            except TimeoutError:
                raise BadRequest(
                    f"No more of the request came for {deadlines.STALLED_REQUEST_S:g} s."
                ) from None
            check.advance(self._buffer)

    async def _read_more(self) -> None:
        if self._refusal:
            raise BadFrame(self._refusal)
        self._arrived.clear()
        if not self._transport.is_closing():
            self._transport.resume_reading()
        await self._arrived.wait()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def _wait_until_read(self, held_bytes: int, is_a_stream: bool) -> None:
        if self._writable.is_set():
            return
        forget: Callable[[], None] | None = None
        if self.tenant:
            forget = self._buffers.unread(self.tenant, held_bytes, is_a_stream, self._transport.abort)
        try:
            await self._writable.wait()
        finally:
            if forget:
                forget()
