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
from vmpool.gateway.forwarding import Hop, Refusal, forward, forwardable_headers, header_text
from vmpool.gateway.secrets import Headers, basic_credentials
from vmpool.gateway.session import CONNECTION_FAILURES, accept
from vmpool.gateway.streams import SocketStream, Stream
from vmpool.host.tasks import Tasks

_MAX_UNIDENTIFIED = 1024
_API_TOKEN = re.compile(rb"(?:vm[pkt]|e2b)_[0-9a-f]{48}")
_KEY_IN_PATH = re.compile(rb"/([a-z0-9]+)([/?].*)?")
_INSIDE_NAME = rb"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]|sandbox-[0-9a-f]{8})"
_INSIDE_DOMAIN = re.compile(rb"; ?domain=\.?%s(?=;|$)" % _INSIDE_NAME, re.IGNORECASE)
_PAGES = ("document", "iframe", "frame")


@dataclass(eq=False)
class _PublishedPort:
    """A published port is what a URL's key leads to, with the tasks that serve its clients."""

    sandbox_id: str
    port: int
    clients: set[asyncio.Task[Any]] = field(default_factory=set)


class Ports:
    """This is the reverse proxy in front of all sandboxes' published ports."""

    def __init__(
        self,
        url: str | None,
        connect_inbound: Callable[[str, int], AbstractAsyncContextManager[Stream]],
        connect_to_owner: Callable[[str], Awaitable[socket.socket | None]] | None,
    ) -> None:
        """In a cluster, `connect_to_owner` returns a connection to the node that has a URL's key."""
        self._connect_to_owner = connect_to_owner
        self._connect_inbound = connect_inbound
        self._url = url
        self._published: dict[str, _PublishedPort] = {}
        self._unidentified: dict[asyncio.Task[Any], None] = {}
        self._tasks = Tasks()

    def listen(self, listener: socket.socket) -> None:
        """Starts to accept clients from a listening socket."""
        listener.setblocking(False)
        self._tasks.start(self._accept_forever(listener))

    def serve_authorized(self, connection: socket.socket, sandbox_id: str, port: int) -> None:
        """Serves one request that the daemon has authorized.

        A second is refused, since it may be meant for another sandbox.
        """
        has_asked = False

        def route(request: h11.Request) -> Hop:
            nonlocal has_asked
            if has_asked or not request.target.startswith(b"/"):
                raise Refusal(421, "Send this request as a path, on a connection of its own")
            has_asked = True
            host = header_text(request, b"host").encode("latin-1")
            headers = [*forwardable_headers(request), (b"X-Forwarded-Host", host)]
            outside = (b"http://" + host.lower(), b"https://" + host.lower())
            return _hop(
                partial(self._connect_inbound, sandbox_id, port), port, request.target, headers, outside, b""
            )

        connection.setblocking(False)
        self._tasks.start(self._serve(connection, route))

    def serve_forwarded(self, connection: socket.socket) -> None:
        """Serves a client whose connection another node has forwarded."""
        self._tasks.start(self._serve(connection, self._route))

    def publish(self, sandbox_id: str, ports: dict[str, int]) -> set[asyncio.Task[Any]]:
        """Replaces a sandbox's URLs, given as the port of each key.

        Returns the cancelled tasks of the clients whose URL is now revoked.
        """
        evicted = set()
        for key, published in list(self._published.items()):
            if published.sandbox_id == sandbox_id and key not in ports:
                evicted |= published.clients
                del self._published[key]
        for task in evicted:
            task.cancel()
        for key, port in ports.items():
            self._published.setdefault(key, _PublishedPort(sandbox_id, port))
        return evicted

    async def _accept_forever(self, listener: socket.socket) -> None:
        while True:
            connection = await accept(listener)
            # Clients that have shown no key yet are dropped to make room, oldest first.
            if len(self._unidentified) >= _MAX_UNIDENTIFIED:
                oldest = next(iter(self._unidentified))
                del self._unidentified[oldest]
                oldest.cancel()
            task = self._tasks.start(self._serve(connection, self._route))
            self._unidentified[task] = None
            task.add_done_callback(lambda done: self._unidentified.pop(done, None))

    async def _serve(self, connection: socket.socket, route: Callable[[h11.Request], Hop]) -> None:
        with suppress(*CONNECTION_FAILURES), SocketStream(connection) as stream:
            await forward(stream, route)

    def _route(self, request: h11.Request) -> Hop:
        host, target = header_text(request, b"host").lower(), request.target
        key, prefix = host.partition(".")[0], b""
        is_a_key = key in self._published or ids.tag_in_url_key(key)
        if not is_a_key and not self._url and (in_path := _KEY_IN_PATH.fullmatch(target)):
            key, prefix = in_path[1].decode(), b"/" + in_path[1]
            target = b"/" + (in_path[2] or b"").removeprefix(b"/")
        if not (published := self._published.get(key)):
            if self._connect_to_owner and ids.tag_in_url_key(key):
                return Hop(
                    key,
                    partial(self._forward_to_owner, key),
                    host,
                    request.target,
                    forwardable_headers(request),
                )
            raise _not_found()
        if not target.startswith(b"/"):
            raise Refusal(400, "The request's target is not a path")
        if prefix and header_text(request, b"sec-fetch-dest") in _PAGES:
            port = re.search(r"(:[0-9]+)?$", host)
            own = f"http://{key}.localhost{port[0] if port else ''}".encode()
            raise Refusal(307, "This page has an origin of its own", [(b"Location", own + target)])
        task = asyncio.current_task()
        assert task
        self._unidentified.pop(task, None)

        @asynccontextmanager
        async def connect() -> AsyncIterator[Stream]:
            if self._published.get(key) is not published:
                raise ConnectionResetError("The URL was revoked")
            published.clients.add(task)
            try:
                async with self._connect_inbound(published.sandbox_id, published.port) as stream:
                    yield stream
            finally:
                published.clients.discard(task)

        outside = (self._url.replace("*", key) if self._url else f"http://{host}").encode("latin-1")
        return replace(
            _hop(connect, published.port, target, forwardable_headers(request), (outside,), prefix),
            key=published,
        )

    @asynccontextmanager
    async def _forward_to_owner(self, key: str) -> AsyncIterator[Stream]:
        task = asyncio.current_task()
        assert task and self._connect_to_owner
        if not (connection := await self._connect_to_owner(key)):
            raise _not_found()
        self._unidentified.pop(task, None)
        with SocketStream(connection) as stream:
            yield stream


def _not_found() -> Refusal:
    return Refusal(404, "No sandbox is at this URL. It may have ended, or the URL was revoked")


def _hop(
    connect: Callable[[], AbstractAsyncContextManager[Stream]],
    port: int,
    target: bytes,
    headers: Headers,
    outside: tuple[bytes, ...],
    prefix: bytes,
) -> Hop:
    """Returns the hop to a port in a guest.

    The server is addressed as if from inside, since development servers refuse any other name.
    """
    inside = f"localhost:{port}"
    headers = _request_headers(headers, outside, f"http://{inside}".encode())
    target = _API_TOKEN.sub(b"", target)
    return Hop(None, connect, inside, target, headers, lambda h: _response_headers(h, port, prefix))


def _request_headers(headers: Headers, outside: tuple[bytes, ...], inside: bytes) -> Headers:
    def from_inside(url: bytes) -> bytes:
        origin = b"/".join(url.split(b"/", 3)[:3])
        return inside + url[len(origin) :] if origin.lower() in outside else url

    return [
        (name, from_inside(value) if name.lower() in (b"origin", b"referer") else value)
        for name, value in headers
        if not _API_TOKEN.search(basic_credentials(value) or value)
    ]


def _response_headers(headers: Headers, port: int, prefix: bytes) -> Headers:
    own = re.compile(rb"^(?:http://%s:%d(?:/|$)|/)(?![/\\])" % (_INSIDE_NAME, port))
    edited = []
    for name, value in headers:
        if name.lower() == b"location":
            value = own.sub(prefix + b"/", value)
        elif name.lower() == b"set-cookie":
            # Without it, the cookie belongs to the name that the client used.
            value = _INSIDE_DOMAIN.sub(b"", value)
        edited.append((name, value))
    # Keeps the URL's key from other sites.
    edited.append((b"Referrer-Policy", b"same-origin"))
    if prefix:
        # Keeps a page from running in the origin that all sandboxes share.
        edited.append((b"Content-Security-Policy", b"sandbox"))
    return edited
