"""Connections to a daemon's listener. A WebSocket's binary messages carry the bytes that a socket would."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio import client as awaitable
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.sync import client as blocking

from vmpool.client import wire
from vmpool.client.connections import SILENCE_S, fell_silent
from vmpool.errors import BadRequest, DaemonUnavailable, NotAllowed
from vmpool.text import printable

_OPEN_S = 10


@cache
def _tls(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise BadRequest(f"VMPOOL_CA_FILE is {ca_file}, which is no file of PEM certificates.") from None


def _options(url: str, token: str | None) -> dict[str, Any]:
    if not token:
        raise NotAllowed("A remote daemon needs a token. Set VMPOOL_TOKEN, or pass one to the client.")
    if not (token.isascii() and token.isprintable()):
        raise NotAllowed("The token holds a character that no token has. Copy it again.")
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix("/mcp") + wire.WEBSOCKET_PATH
    is_tls = parts.scheme == "https"
    return {
        "uri": f"{'wss' if is_tls else 'ws'}://{parts.netloc}{path}",
        "ssl": _tls(os.environ.get("VMPOOL_CA_FILE") or None) if is_tls else None,
        "additional_headers": {"Authorization": f"Bearer {token}"},
        "proxy": None if parts.hostname in ("localhost", "127.0.0.1", "::1") else True,
        "compression": None,
        "open_timeout": _OPEN_S,
        "close_timeout": 0.2,
        "ping_interval": None,
        "max_size": wire.MESSAGE_BYTES,
        "max_queue": 4,
    }


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except InvalidStatus as error:
        status, said = error.response.status_code, printable(bytes(error.response.body).strip(), 300)
        if status in (401, 403, 421):
            raise NotAllowed(said or f"{url} refuses the client, with HTTP {status}.") from None
        raise DaemonUnavailable(f"No daemon answers at {url}: it gave HTTP {status}. {said}") from None
    except ssl.SSLCertVerificationError as error:
        raise NotAllowed(
            f"The certificate of {url} is not trusted: {error.verify_message.rstrip('.')}. "
            "For a private authority, set VMPOOL_CA_FILE."
        ) from None
    except (OSError, EOFError, WebSocketException) as error:
        problem = printable(str(error) or type(error).__name__, 200)
        raise DaemonUnavailable(f"No daemon answers at {url} ({problem}). Check the URL.") from None


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + wire.MESSAGE_BYTES] for start in range(0, len(data), wire.MESSAGE_BYTES))


class WebSocketStream:
    def __init__(self, url: str, token: str | None) -> None:
        with _explained(url):
            self._connection = blocking.connect(**_options(url, token)).__enter__()

    def write(self, data: bytes) -> bool:
        with suppress(ConnectionClosed):
            for piece in _pieces(data):
                self._connection.send(piece)
            return True
        return False

    def read(self) -> bytes:
        try:
            return bytes(self._connection.recv(SILENCE_S, decode=False))
        except ConnectionClosed:
            return b""
        except TimeoutError:
            raise fell_silent() from None

    def is_stale(self) -> bool:
        return self._connection.state is not State.OPEN

    def close(self) -> None:
        self._connection.close()


class AsyncWebSocketStream:
    def __init__(self, connection: awaitable.ClientConnection) -> None:
        self._connection = connection

    @classmethod
    async def open(cls, url: str, token: str | None) -> "AsyncWebSocketStream":
        with _explained(url):
            return cls(await awaitable.connect(**_options(url, token)))

    async def write(self, data: bytes) -> bool:
        with suppress(ConnectionClosed):
            for piece in _pieces(data):
                await self._connection.send(piece)
            return True
        return False

    async def read(self) -> bytes:
        with suppress(ConnectionClosed):
            return await self._connection.recv(decode=False)
        return b""

    def is_stale(self) -> bool:
        return self._connection.state is not State.OPEN

    def close(self) -> None:
        self._connection.transport.abort()
