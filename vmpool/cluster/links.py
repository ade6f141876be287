"""Keeps connections to other nodes. Each carries one call at a time, as vmpool/rpc/wire.py describes."""

import asyncio
import socket
import ssl
import time
from typing import Any

from vmpool import deadlines
from vmpool.cluster.certificates import server_name
from vmpool.cluster.members import SILENT_S, Member
from vmpool.config import split_address
from vmpool.host.streams import READ_BYTES, Streams
from vmpool.rpc import wire

DIAL_S = 1.5 * deadlines.SCALE
_LOOK_S = 0.5
_MAX_IDLE = 16
_MAX_IDLE_S = 60


class ConnectionLost(Exception):
    """Says that a link broke, or could not be made."""


def keep_alive(connection: socket.socket) -> None:
    """Has the kernel end an idle connection to a host that has died."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 5)


class Link:
    """Is one TLS connection to another node. Its methods raise ConnectionLost."""

    def __init__(self, member: Member, streams: Streams) -> None:
        self.member = member
        self.streams = self._reader, self._writer = streams
        self.used_at = time.monotonic()

    @property
    def is_stale(self) -> bool:
        return self._writer.is_closing() or self._reader.at_eof()

    def close(self) -> None:
        """Drops the connection at once."""
        self._writer.transport.abort()

    def write(self, frame: bytes) -> None:
        """Queues a frame."""
        if self._writer.is_closing():
            raise ConnectionLost
        self._writer.write(frame)

    async def drain(self) -> None:
        """Waits until the other node has taken enough."""
        try:
            await self._writer.drain()
        except OSError:
            raise ConnectionLost from None

    async def read(self) -> list[Any]:
        """Returns the next message, and waits as long as the node counts as alive."""
        size = int.from_bytes(await self._read_exactly(4))
        message: list[Any] = wire.unpack(await self._read_exactly(size))
        self.member.note_alive()
        return message

    async def _read_exactly(self, count: int) -> bytes:
        began = time.monotonic()
        while True:
            try:
                async with asyncio.timeout(_LOOK_S):
                    return await self._reader.readexactly(count)
            except TimeoutError:
                if self._reader.exception():
                    raise ConnectionLost from None
            except (OSError, EOFError):
                raise ConnectionLost from None
            if (silent_s := time.monotonic() - began) > SILENT_S:
                self.member.note_silence(began)
            if self.member.is_lost or silent_s > deadlines.PICK_UP_S:
                raise ConnectionLost


class Links:
    """Pools the idle links to each node."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._idle: dict[str, list[Link]] = {}

    async def take(self, member: Member) -> Link:
        """Returns an idle link or a new one. It raises ConnectionLost if the node cannot be reached."""
        idle = self._idle.get(member.report.tag, [])
        while idle:
            if not ((link := idle.pop()).is_stale or member.silent_since):
                return link
            link.close()
        (host, port), name = split_address(member.report.address), server_name(member.report.tag)
        began = time.monotonic()
        try:
            async with asyncio.timeout(DIAL_S):
                streams = await asyncio.open_connection(
                    host, port, ssl=self._tls, server_hostname=name, limit=READ_BYTES
                )
            keep_alive(streams[1].get_extra_info("socket"))
        except OSError:
            member.note_silence(began)
            raise ConnectionLost from None
        return Link(member, streams)

    def give_back(self, link: Link) -> None:
        """Keeps a link whose call has ended, for the next one."""
        idle = self._idle.setdefault(link.member.report.tag, [])
        link.used_at = time.monotonic()
        if len(idle) < _MAX_IDLE:
            idle.append(link)
        else:
            link.close()

    def close_idle(self, for_s: float = _MAX_IDLE_S) -> None:
        """Closes the links that have been idle for this long."""
        for tag, idle in list(self._idle.items()):
            while idle and time.monotonic() - idle[0].used_at >= for_s:
                idle.pop(0).close()
            if not idle:
                del self._idle[tag]
