"""Serves the URLs that lead to ports in sandboxes.

Each URL's key is a host name of its own, so that no two pages share an origin. With no domain configured
that name ends in `.localhost`, which browsers resolve and many libraries do not. So the URL that callers get
has the key in its path instead, and a browser that opens it is sent on to the name.
"""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import h11

from vmpool import ids
from vmpool.gateway.forwarding import Hop, Refusal, forward, header_text, passed_on
from vmpool.gateway.post import CONNECTION_FAILURES, accept
from vmpool.gateway.secrets import Headers, basic_credentials
from vmpool.gateway.wires import SocketWire, Wire
from vmpool.host.tasks import Tasks

_MAX_STRANGERS = 1024
_API_TOKEN = re.compile(rb"(?:vm[pkt]|e2b)_[0-9a-f]{48}")
_KEY_IN_PATH = re.compile(rb"/([a-z0-9]+)([/?].*)?")
_PAGES = ("document", "iframe", "frame")


@dataclass(eq=False)
class _Door:
    sandbox_id: str
    port: int
    visitors: set[asyncio.Task[Any]] = field(default_factory=set)


class Ports:
    def __init__(
        self,
        url: str | None,
        visit: Callable[[str, int], AbstractAsyncContextManager[Wire]],
        passage_to: Callable[[str], Awaitable[socket.socket | None]] | None,
    ) -> None:
        """`passage_to` gives a connection to the node that has a key."""
        self._passage_to = passage_to
        self._visit = visit
        self._url = url
        self._doors: dict[str, _Door] = {}
        self._strangers: dict[asyncio.Task[Any], None] = {}
        self._tasks = Tasks()

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._tasks.start(self._accept_forever(listener))

    def admit(self, connection: socket.socket, sandbox_id: str, port: int) -> None:
        """For one request that the daemon has let in. A later one may be meant for somebody else."""
        has_asked = False

        def route(request: h11.Request) -> Hop:
            nonlocal has_asked
            if has_asked or not request.target.startswith(b"/"):
                raise Refusal(421, "Send this request as a path, on a connection of its own")
            has_asked = True
            host = header_text(request, b"host").encode("latin-1")
            headers = [*passed_on(request), (b"X-Forwarded-Host", host)]
            outside = (b"http://" + host.lower(), b"https://" + host.lower())
            return _hop(partial(self._visit, sandbox_id, port), port, request.target, headers, outside, b"")

        connection.setblocking(False)
        self._tasks.start(self._serve(connection, route))

    def take_from_a_node(self, connection: socket.socket) -> None:
        self._tasks.start(self._serve(connection, self._route))

    def set_doors(self, sandbox_id: str, ports: dict[str, int]) -> set[asyncio.Task[Any]]:
        """Takes the port of each key. Gives the tasks of the visitors that are turned out."""
        evicted = set()
        for key in [
            key for key, door in self._doors.items() if door.sandbox_id == sandbox_id and key not in ports
        ]:
            evicted |= self._doors.pop(key).visitors
        for task in evicted:
            task.cancel()
        for key, port in ports.items():
            self._doors.setdefault(key, _Door(sandbox_id, port))
        return evicted

    async def _accept_forever(self, listener: socket.socket) -> None:
        while True:
            connection = await accept(listener)
            # Those who have shown no key yet make room, oldest first.
            if len(self._strangers) >= _MAX_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.cancel()
            task = self._tasks.start(self._serve(connection, self._route))
            self._strangers[task] = None
            task.add_done_callback(lambda done: self._strangers.pop(done, None))

    async def _serve(self, connection: socket.socket, route: Callable[[h11.Request], Hop]) -> None:
        with suppress(*CONNECTION_FAILURES), SocketWire(connection) as wire:
            await forward(wire, route)

    def _route(self, request: h11.Request) -> Hop:
        host, target = header_text(request, b"host").lower(), request.target
        key, prefix = host.partition(".")[0], b""
        is_a_key = key in self._doors or ids.tag_in_url_key(key)
        if not is_a_key and not self._url and (in_path := _KEY_IN_PATH.fullmatch(target)):
            key, prefix = in_path[1].decode(), b"/" + in_path[1]
            target = b"/" + (in_path[2] or b"").removeprefix(b"/")
        if not (door := self._doors.get(key)):
            if self._passage_to and ids.tag_in_url_key(key):
                return Hop(key, partial(self._pass_over, key), host, request.target, passed_on(request))
            raise _no_such_door()
        if not target.startswith(b"/"):
            raise Refusal(400, "The request's target is not a path")
        if prefix and header_text(request, b"sec-fetch-dest") in _PAGES:
            port = re.search(r"(:[0-9]+)?$", host)
            own = f"http://{key}.localhost{port[0] if port else ''}".encode()
            raise Refusal(307, "This page has an origin of its own", [(b"Location", own + target)])
        task = asyncio.current_task()
        assert task
        self._strangers.pop(task, None)

        @asynccontextmanager
        async def connect() -> AsyncIterator[Wire]:
            if self._doors.get(key) is not door:
                raise ConnectionResetError("The URL was revoked")
            door.visitors.add(task)
            try:
                async with self._visit(door.sandbox_id, door.port) as wire:
                    yield wire
            finally:
                door.visitors.discard(task)

        outside = (self._url.replace("*", key) if self._url else f"http://{host}").encode("latin-1")
        return replace(_hop(connect, door.port, target, passed_on(request), (outside,), prefix), key=door)

    @asynccontextmanager
    async def _pass_over(self, key: str) -> AsyncIterator[Wire]:
        task = asyncio.current_task()
        assert task and self._passage_to
        if not (connection := await self._passage_to(key)):
            raise _no_such_door()
        self._strangers.pop(task, None)
        with SocketWire(connection) as wire:
            yield wire


def _no_such_door() -> Refusal:
    return Refusal(404, "No sandbox is at this URL. It may have ended, or the URL was revoked")


def _hop(
    connect: Callable[[], AbstractAsyncContextManager[Wire]],
    port: int,
    target: bytes,
    headers: Headers,
    outside: tuple[bytes, ...],
    prefix: bytes,
) -> Hop:
    """The server is addressed as if from inside, since development servers refuse any other name."""
    inside = f"localhost:{port}"
    headers = _for_the_guest(headers, outside, f"http://{inside}".encode())
    target = _API_TOKEN.sub(b"", target)
    return Hop(None, connect, inside, target, headers, lambda h: _for_the_visitor(h, port, prefix))


def _for_the_guest(headers: Headers, outside: tuple[bytes, ...], inside: bytes) -> Headers:
    return [
        (name, inside if name.lower() == b"origin" and value.lower() in outside else value)
        for name, value in headers
        if not _API_TOKEN.search(basic_credentials(value) or value)
    ]


def _for_the_visitor(headers: Headers, port: int, prefix: bytes) -> Headers:
    own = re.compile(rb"^(?:http://(?:localhost|127\.0\.0\.1):%d(?:/|$)|/)(?![/\\])" % port)
    edited = [
        (name, own.sub(prefix + b"/", value) if name.lower() == b"location" else value)
        for name, value in headers
    ]
    # The first keeps the key from other sites. The second keeps a page from running in the shared origin.
    edited.append((b"Referrer-Policy", b"same-origin"))
    return [*edited, (b"Content-Security-Policy", b"sandbox")] if prefix else edited
