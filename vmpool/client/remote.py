"""Connections to a daemon's listener. A WebSocket's binary messages carry the bytes that a socket would."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

from websockets.asyncio import client as awaitable
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State
from websockets.uri import parse_uri

from vmpool.client.connections import SILENCE_S, fell_silent
from vmpool.errors import AtCapacity, BadRequest, DaemonUnavailable, NotAllowed
from vmpool.rpc import wire
from vmpool.text import printable

_OPEN_S = 10
_inherited: list[object] = []


@cache
def _tls(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise BadRequest(
            f"ca_file or VMPOOL_CA_FILE is {ca_file}, which is no file of PEM certificates."
        ) from None


class _Endpoint:
    """Holds the URI, headers and TLS settings for a WebSocket to the daemon."""

    def __init__(self, url: str, token: str | None, ca_file: str | None) -> None:
        if not token:
            raise NotAllowed("A remote daemon needs a token. Set VMPOOL_TOKEN, or pass one to the client.")
        if not (token.isascii() and token.isprintable()):
            raise NotAllowed("The token holds a character that no token has. Copy it again.")
        parts = urlsplit(url)
        path = parts.path.rstrip("/").removesuffix("/mcp") + wire.WEBSOCKET_PATH
        self.tls = _tls(ca_file) if parts.scheme == "https" else None
        self.uri = f"{'wss' if self.tls else 'ws'}://{parts.netloc}{path}"
        self.headers = {"Authorization": f"Bearer {token}"}


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """Turns a failure to connect into an error that says what to do."""
    try:
        yield
    except InvalidStatus as error:
        status = error.response.status_code
        said = printable(bytes(error.response.body).strip(), 300)
        if status == 429:
            raise AtCapacity(said, 1, "quota") from None
        if status in (401, 403, 421):
            raise NotAllowed(said or f"{url} refuses the client, with HTTP {status}.") from None
        raise DaemonUnavailable(f"No daemon answers at {url}: it gave HTTP {status}. {said}") from None
    except ssl.SSLCertVerificationError as error:
        raise NotAllowed(
            f"The certificate of {url} is not trusted: {error.verify_message.rstrip('.')}. "
            "For a private authority, set VMPOOL_CA_FILE or pass ca_file."
        ) from None
    except (OSError, EOFError, WebSocketException) as error:
        problem = printable(str(error) or type(error).__name__, 200)
        raise DaemonUnavailable(f"No daemon answers at {url} ({problem}). Check the URL.") from None


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + wire.MESSAGE_BYTES] for start in range(0, len(data), wire.MESSAGE_BYTES))


class WebSocketStream:
    """Connects to a remote daemon, for the blocking client.

    The library's own blocking client reads on a second thread, which is not safe on a TLS socket.
    """

    def __init__(self, url: str, token: str | None, ca_file: str | None) -> None:
        endpoint = _Endpoint(url, token, ca_file)
        with _explained(url), ExitStack() as opened:
            uri = parse_uri(endpoint.uri)
            protocol = ClientProtocol(uri, max_size=wire.MESSAGE_BYTES)
            self._protocol = protocol
            self._socket = opened.enter_context(socket.create_connection((uri.host, uri.port), _OPEN_S))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.tls:
                self._socket = opened.enter_context(
                    endpoint.tls.wrap_socket(self._socket, server_hostname=uri.host)
                )
            request = protocol.connect()
            request.headers.update(endpoint.headers)
            protocol.send_request(request)
            self._flush()
            while protocol.state is State.CONNECTING and not protocol.handshake_exc:
                self._receive()
            if protocol.handshake_exc:
                raise protocol.handshake_exc
            self._socket.settimeout(SILENCE_S)
            opened.pop_all()

    def write(self, data: bytes) -> bool:
        with _until_it_breaks():
            for piece in _pieces(data):
                self._protocol.send_binary(piece)
                self._flush()
            return True
        return False

    def read(self) -> bytes:
        with _until_it_breaks():
            while self._protocol.state is State.OPEN:
                if data := self._receive():
                    return data
        return b""

    def is_stale(self) -> bool:
        self._socket.settimeout(0)
        try:
            # An idle connection gets nothing but pings.
            while self._protocol.state is State.OPEN and not self._receive():
                pass
        except (BlockingIOError, ssl.SSLWantReadError):
            self._socket.settimeout(SILENCE_S)
            return False
        except OSError:
            pass
        return True

    def close(self) -> None:
        self._socket.close()

    def disown(self) -> None:
        self._socket.close()

    def _receive(self) -> bytes:
        if data := self._socket.recv(wire.BLOCK_BYTES):
            self._protocol.receive_data(data)
        else:
            self._protocol.receive_eof()
        frames = [event for event in self._protocol.events_received() if isinstance(event, Frame)]
        with suppress(OSError):
            self._flush()
        return b"".join(frame.data for frame in frames if frame.opcode in DATA_OPCODES)

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)


@contextmanager
def _until_it_breaks() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise fell_silent() from None
    except (OSError, WebSocketException):
        pass


class AsyncWebSocketStream:
    """Connects to a remote daemon, for the asyncio client."""

    def __init__(self, connection: awaitable.ClientConnection) -> None:
        self._connection = connection

    @classmethod
    async def open(cls, url: str, token: str | None, ca_file: str | None) -> "AsyncWebSocketStream":
        """Opens a WebSocket to the daemon at `url`."""
        endpoint = _Endpoint(url, token, ca_file)
        with _explained(url):
            connection = await awaitable.connect(
                endpoint.uri,
                ssl=endpoint.tls,
                additional_headers=endpoint.headers,
                proxy=None,
                compression=None,
                open_timeout=_OPEN_S,
                ping_interval=None,
                max_size=wire.MESSAGE_BYTES,
                max_queue=4,
            )
        return cls(connection)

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
        return (
            self._connection.state is not State.OPEN
            or self._connection.loop is not asyncio.get_running_loop()
        )

    def close(self) -> None:
        if self._connection.loop is asyncio.get_running_loop():
            self._connection.transport.abort()
            return
        # Its own loop has ended, or is another thread's.
        with suppress(AttributeError, OSError, RuntimeError):
            self._connection.transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        # Closing it, or its finalizer, would take the descriptor out of the parent's selector.
        _inherited.append(self)
