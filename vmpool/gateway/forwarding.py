"""Forwards HTTP/1.1 request by request: for the proxy, for hosts that get secrets, and for ports."""

import re
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import h11

from vmpool import deadlines
from vmpool.gateway.enforcer import Denied
from vmpool.gateway.secrets import Headers, Mask
from vmpool.gateway.streams import Stream, linger, pipe, run_together, with_timeout
from vmpool.text import printable

MAX_HEAD_BYTES = 64 << 10
_HEAD_S = 60 * deadlines.SCALE
_HOP_HEADERS = (b"host", b"proxy-connection", b"proxy-authorization")


class Refusal(Exception):
    """A refusal is a response that the gateway sends itself, in place of forwarding the request."""

    def __init__(self, status: int, text: str, headers: Headers | None = None) -> None:
        self.status = status
        self.text = text
        self.headers = headers or []


class Peer:
    """A peer is the client or the server at the far end of a stream, with the state of its HTTP."""

    def __init__(self, stream: Stream, our_role: Any) -> None:
        self.stream = stream
        self.http = h11.Connection(our_role, MAX_HEAD_BYTES)

    async def next(self) -> Any:
        """Returns the peer's next h11 event, reading as much as that takes."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
        return event

    async def send(self, event: Any) -> None:
        """Writes one h11 event to the peer."""
        await self.stream.write(self.http.send(event) or b"")

    @property
    def reusable(self) -> bool:
        return self.http.our_state is h11.DONE and self.http.their_state is h11.DONE


@dataclass
class Hop:
    """A hop says where one request goes, and how it and its response are rewritten."""

    key: Hashable
    """Requests with the same key may share a connection."""
    connect: Callable[[], AbstractAsyncContextManager[Stream]]
    host: str
    target: bytes
    headers: Headers
    edit_response: Callable[[Headers], Headers] = lambda headers: headers
    mask: Mask = field(default_factory=lambda: Mask([]))


def header_text(request: h11.Request, name: bytes) -> str:
    """Returns the first value of a header, or an empty string. `name` is in lower case."""
    return next((value for key, value in request.headers if key == name), b"").decode("latin-1")


def forwardable_headers(request: h11.Request) -> Headers:
    """Returns a request's headers without those that are addressed to the gateway."""
    return [header for header in request.headers.raw_items() if header[0].lower() not in _HOP_HEADERS]


def split_url(target: bytes, scheme: bytes) -> tuple[str, bytes] | None:
    """Splits a target in absolute form into its authority and the rest. Returns None for any other target."""
    match = re.fullmatch(scheme + rb"://([^/?#@]+)([/?].*)?", target, re.IGNORECASE)
    if not match:
        return None
    rest = match[2] or b""
    return match[1].decode("latin-1"), b"/" + rest.removeprefix(b"/")


async def forward(stream: Stream, route: Callable[[h11.Request], Hop]) -> None:
    """Forwards each request on a stream to where `route` says, until the client is done or is refused."""
    client = Peer(stream, h11.SERVER)
    try:
        await _forward_all(client, route)
    except Refusal as refusal:
        await refuse(client, refusal)
    else:
        await linger(stream)


async def next_request(client: Peer) -> h11.Request | None:
    """Returns the head of the client's next request, or None if it has closed or stays silent."""
    try:
        request = await with_timeout(_HEAD_S, client.next())
    except TimeoutError:
        return None
    except h11.RemoteProtocolError as error:
        raise Refusal(error.error_status_hint, "The request is malformed") from None
    if not isinstance(request, h11.Request):
        return None
    if {b"content-length", b"transfer-encoding"} <= {name for name, _ in request.headers}:
        raise Refusal(400, "The request has both Content-Length and Transfer-Encoding")
    return request


def as_refusal(error: OSError) -> Refusal:
    """Turns a failure to connect into a 403 if the policy caused it, and otherwise a 502."""
    return Refusal(403 if isinstance(error, Denied) else 502, str(error))


async def refuse(client: Peer, refusal: Refusal) -> None:
    """Sends a refusal to the client, and ends the connection."""
    text = printable(refusal.text, 500).encode("ascii", "replace")
    headers = [
        *refusal.headers,
        (b"Content-Type", b"text/plain"),
        (b"Content-Length", b"%d" % (len(text) + 2)),
        (b"Connection", b"close"),
    ]
    # Of a refused CONNECT, most programs show only the status line.
    reason = text if refusal.status in (403, 502) else HTTPStatus(refusal.status).phrase.encode()
    await client.send(h11.Response(status_code=refusal.status, reason=reason, headers=headers))
    # The answer to HEAD has no body.
    with suppress(h11.LocalProtocolError):
        await client.send(h11.Data(text + b".\n"))
    await linger(client.stream)


async def _forward_all(client: Peer, route: Callable[[h11.Request], Hop]) -> None:
    server, key = None, None
    async with AsyncExitStack() as upstream:
        while request := await next_request(client):
            if request.method == b"CONNECT":
                raise Refusal(405, "CONNECT is not possible here")
            hop = route(request)
            fresh = not (server and key == hop.key and server.reusable and not server.stream.is_readable())
            if server and not fresh:
                server.http.start_next_cycle()
            else:
                await upstream.aclose()
                try:
                    stream = await upstream.enter_async_context(hop.connect())
                except OSError as error:
                    raise as_refusal(error) from None
                server, key = Peer(stream, h11.CLIENT), hop.key
            try:
                await _exchange(client, server, request, hop)
            except (OSError, h11.ProtocolError):
                # On a connection that was used before, a client tries again if it hears nothing.
                if fresh and client.http.our_state is h11.SEND_RESPONSE:
                    raise Refusal(502, f"{hop.host} gave no proper answer") from None
                raise
            if not client.reusable:
                return
            client.http.start_next_cycle()


async def _exchange(client: Peer, server: Peer, request: h11.Request, hop: Hop) -> None:
    headers = [(b"Host", hop.host.encode()), *hop.headers]
    await server.send(h11.Request(method=request.method, target=hop.target, headers=headers))

    async def pass_request() -> None:
        await _pass_request_body(client, server)
        # A response may stream for hours, so the server is told when the client leaves or stops writing.
        if not header_text(request, b"upgrade") and not client.http.trailing_data[0]:
            client.http.receive_data(data := await client.stream.read())
            if not data:
                await server.stream.end()

    async def pass_response() -> None:
        await _pass_response(server, client, hop)
        raise _Answered

    with suppress(_Answered):
        await run_together(pass_request(), pass_response())
    if client.http.our_state is h11.SWITCHED_PROTOCOL:
        await server.stream.write(client.http.trailing_data[0])
        await client.stream.write(hop.mask.apply(server.http.trailing_data[0]))
        await run_together(
            pipe(client.stream, server.stream), pipe(server.stream, client.stream, hop.mask.apply)
        )


class _Answered(Exception):
    """The response is complete, so reading from the client can stop."""


async def _pass_request_body(client: Peer, server: Peer) -> None:
    # A server may answer and hang up before it has read it all. That answer still goes back.
    while isinstance(event := await client.next(), h11.Data):
        with suppress(OSError):
            await server.send(h11.Data(event.data))
    with suppress(OSError):
        await server.send(h11.EndOfMessage())


async def _pass_response(server: Peer, client: Peer, hop: Hop) -> None:
    mask = hop.mask
    while not isinstance(event := await server.next(), h11.EndOfMessage):
        if isinstance(event, h11.Data):
            if data := mask.feed(bytes(event.data)):
                await client.send(h11.Data(data))
        elif isinstance(event, h11.Response | h11.InformationalResponse):
            headers = [(mask.apply(name), mask.apply(value)) for name, value in event.headers.raw_items()]
            head = type(event)(
                status_code=event.status_code,
                reason=mask.apply(event.reason),
                headers=hop.edit_response(headers),
            )
            await client.send(head)
            if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return
        else:
            raise ConnectionResetError
    if rest := mask.flush():
        await client.send(h11.Data(rest))
    await client.send(h11.EndOfMessage())
