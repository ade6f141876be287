"""Serves an HTTP and SOCKS5 proxy to a guest that has no network device. One port serves both."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import ip_address

import h11

from vmpool import deadlines
from vmpool.gateway import forwarding
from vmpool.gateway.enforcer import Denied
from vmpool.gateway.forwarding import Hop, Peer, Refusal
from vmpool.gateway.outbound import Outbound
from vmpool.gateway.streams import SocketStream, Stream, linger, with_timeout
from vmpool.policy.hosts import Host, authority, parse_authority, parse_host
from vmpool.text import printable

_FIRST_BYTES_S = 60 * deadlines.SCALE
_SOCKS = b"\x05"
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4
_GRANTED, _NOT_ALLOWED, _UNREACHABLE, _BAD_COMMAND, _BAD_ADDRESS = 0, 2, 4, 7, 8


async def serve_proxy(guest: SocketStream, outbound: Outbound) -> None:
    """Serves one connection as SOCKS5, HTTP CONNECT or plain HTTP, as its first bytes show."""
    first = await with_timeout(_FIRST_BYTES_S, guest.read_exactly(1))
    if first == _SOCKS:
        await _serve_socks(guest, outbound)
        return
    guest.unread(first)
    opening = await with_timeout(_FIRST_BYTES_S, guest.read_exactly(len(b"CONNECT ")))
    guest.unread(opening)
    if opening == b"CONNECT ":
        await _serve_connect(guest, outbound)
    else:
        await forwarding.forward(guest, lambda request: _route(request, outbound))


def _parse_destination(text: str, default_port: int) -> tuple[Host, int]:
    try:
        return parse_authority(text, default_port)
    except ValueError as error:
        raise Refusal(400, f"Cannot connect to {printable(text, 80)}: {error}") from None


def _route(request: h11.Request, outbound: Outbound) -> Hop:
    if not (url := forwarding.split_url(request.target, b"http")):
        raise Refusal(400, "This is a proxy. Ask it for a whole http:// URL, or use CONNECT")
    host, port = _parse_destination(url[0], 80)

    @asynccontextmanager
    async def connect() -> AsyncIterator[Stream]:
        async with outbound.enforcer.connect(host, port) as (server, _):
            yield server

    named = authority(host, port).removesuffix(":80")
    return Hop((host, port), connect, named, url[1], forwarding.forwardable_headers(request))


async def _serve_connect(guest: SocketStream, outbound: Outbound) -> None:
    client = Peer(guest, h11.SERVER)

    async def accept() -> None:
        await client.send(h11.Response(status_code=200, reason=b"Connected", headers=[]))
        guest.unread(client.http.trailing_data[0])

    try:
        if request := await forwarding.next_request(client):
            if not isinstance(await with_timeout(_FIRST_BYTES_S, client.next()), h11.EndOfMessage):
                raise Refusal(400, "CONNECT takes no body")
            await outbound.relay(guest, *_parse_destination(request.target.decode("latin-1"), 443), accept)
    except Refusal as refusal:
        await forwarding.refuse(client, refusal)
    except OSError as error:
        if client.http.our_state is not h11.SEND_RESPONSE:
            raise
        await forwarding.refuse(client, forwarding.as_refusal(error))


async def _serve_socks(guest: SocketStream, outbound: Outbound) -> None:
    answered = False

    async def answer(code: int = _GRANTED) -> None:
        nonlocal answered
        answered = True
        await guest.write(_SOCKS + bytes([code, 0, _IPV4]) + bytes(6))

    try:
        command, host, port = await with_timeout(_FIRST_BYTES_S, _read_socks_request(guest))
        if command == _CONNECT:
            await outbound.relay(guest, host, port, answer)
            return
        await answer(_BAD_COMMAND)
    except (OSError, ValueError) as error:
        if answered:
            raise
        if isinstance(error, Denied):
            await answer(_NOT_ALLOWED)
        elif isinstance(error, OSError):
            await answer(_UNREACHABLE)
        else:
            await answer(_BAD_ADDRESS)
    await linger(guest)


async def _read_socks_request(guest: SocketStream) -> tuple[int, Host, int]:
    async def counted() -> bytes:
        return await guest.read_exactly((await guest.read_exactly(1))[0])

    # The client's ways to log in do not matter, since none is needed.
    await counted()
    await guest.write(_SOCKS + b"\0")
    _, command, _, kind = await guest.read_exactly(4)
    if kind == _NAME:
        text = (await counted()).decode("latin-1")
    elif kind in (_IPV4, _IPV6):
        text = str(ip_address(await guest.read_exactly(4 if kind == _IPV4 else 16)))
    else:
        raise ValueError
    if not (port := int.from_bytes(await guest.read_exactly(2))):
        raise ValueError
    return command, parse_host(text), port
