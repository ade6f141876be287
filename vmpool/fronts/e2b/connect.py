"""Speaks the Connect protocol in JSON, in which the SDKs call processes and the file system."""

import asyncio
import base64
import binascii
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from vmpool.fronts.bodies import read_json
from vmpool.fronts.e2b.exchange import Exchange, as_json, parse
from vmpool.fronts.e2b.failures import Failure

_STREAM = "application/connect+json"
_LAST = 2
_KEEP_ALIVE_S = 50
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "resource_exhausted",
    504: "deadline_exceeded",
}


class Message(BaseModel):
    """Parses a request, whose bytes are in base64."""

    model_config = ConfigDict(val_json_bytes="base64")


class Procedure(NamedTuple):
    """Pairs a handler with the message that it takes."""

    takes: type[Message] | None
    """None for one that reads a stream of messages itself."""
    handler: Callable[[Exchange, Any], Awaitable[Any]]
    streams: bool = False


async def answer(exchange: Exchange, procedure: Procedure) -> None:
    """Parses a request, runs its procedure, and sends the reply or ends the stream."""
    kind = exchange.headers.get("content-type", "").partition(";")[0].strip()
    if kind != (expected := _STREAM if procedure.streams else "application/json"):
        raise Failure(415, f"This procedure takes {expected}.")
    if not procedure.streams:
        assert procedure.takes
        result = await procedure.handler(exchange, parse(procedure.takes, await exchange.body()))
        if not exchange.has_begun:
            await exchange.reply(200, result or {})
        return
    exchange.reply_headers["content-type"] = _STREAM
    request = None
    if procedure.takes:
        async for text in messages(exchange):
            if request is not None:
                raise Failure(400, "This procedure takes one message.")
            request = parse(procedure.takes, text)
        if request is None:
            raise Failure(400, "The request holds no message.")
    await procedure.handler(exchange, request)
    await exchange.end(frame({}, _LAST))


async def refuse(exchange: Exchange, failure: Failure) -> None:
    """Sends a failure as Connect's error: in a reply, or at the end of a stream."""
    code = _CODES.get(failure.status, "internal")
    if not exchange.headers.get("content-type", "").startswith(_STREAM):
        if not exchange.has_begun:
            await exchange.refuse(failure, code)
        return
    exchange.reply_headers["content-type"] = _STREAM
    await exchange.end(frame({"error": {"code": code, "message": failure.message}}, _LAST))


def frame(message: object, flags: int = 0) -> bytes:
    """Encodes one message of a stream."""
    body = as_json(message)
    return bytes([flags]) + len(body).to_bytes(4, "big") + body


async def messages(exchange: Exchange) -> AsyncIterator[bytes]:
    """Yields the messages of a request's stream as they arrive."""
    blocks, rest = exchange.blocks(), b""

    async def next_bytes(count: int) -> AsyncIterator[bytes]:
        nonlocal rest
        while count:
            if not (rest := rest or await anext(blocks, b"")):
                raise Failure(400, "The request ends inside a message.")
            block, rest = rest[:count], rest[count:]
            count -= len(block)
            yield block

    while rest := rest or await anext(blocks, b""):
        head = b"".join([block async for block in next_bytes(5)])
        if head[0]:
            raise Failure(400, "Messages must not be compressed.")
        length, buffers = int.from_bytes(head[1:], "big"), exchange.service.local.buffers
        yield await read_json(next_bytes(length), length, buffers, exchange.caller.tenant)
        # A body may hold very many small messages.
        await asyncio.sleep(0)


def kept_alive(exchange: Exchange, keep_alive: object) -> AbstractContextManager[None]:
    """Sends the message `keep_alive` during the block, as often as the client asked."""
    return exchange.kept_alive(exchange.number("keepalive-ping-interval") or _KEEP_ALIVE_S, frame(keep_alive))


def timeout_s(exchange: Exchange) -> float | None:
    """Returns the time-out that the client asked for, if any."""
    milliseconds = exchange.number("connect-timeout-ms")
    return min(milliseconds / 1000, 1e9) if milliseconds else None


def user_of(exchange: Exchange) -> str | None:
    """Returns the account that Basic credentials name. They prove nothing here."""
    scheme, _, credentials = exchange.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        return base64.b64decode(credentials.encode("latin-1")).decode().partition(":")[0] or None
    except (binascii.Error, UnicodeDecodeError):
        raise Failure(400, "The header Authorization does not hold a user's name in base64.") from None
