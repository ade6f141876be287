"""Sends what a hostile tenant would, on each front of the benchmark's own daemon.

Usage: python -m vmpool.bench.hostile TARGET-AS-JSON FRONT
"""

import base64
import json
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgpack

from vmpool import deadlines, limits, paths
from vmpool.rpc import wire

FRONTS = ("socket", "websocket", "mcp", "e2b")
FLOOD = "head -c 8M /dev/urandom; head -c 8M /dev/urandom >&2"
_PIECE_BYTES = 256 << 10
_AT_ONCE = 8
_GIVE_UP_S = 0.3 * deadlines.SCALE

Body = tuple[int, Iterable[bytes]]
"""A length, and the pieces that make it up."""


def repeated(start: bytes, unit: bytes, count: int, end: bytes = b"") -> Body:
    """Returns a body with `unit` so many times in its middle, which is never in memory as a whole."""
    whole, rest = divmod(count, per_piece := _PIECE_BYTES // len(unit))
    piece = unit * per_piece
    pieces = chain([start], (piece for _ in range(whole)), [unit * rest, end])
    return len(start) + count * len(unit) + len(end), pieces


def _rpc_head(method: str) -> bytes:
    return b"\x96" + b"".join(map(msgpack.packb, (wire.VERSION, method)))


@dataclass(frozen=True)
class Target:
    """Names a daemon, and the token, sandbox and E2B key of the tenant that misbehaves."""

    socket_path: str
    address: str
    token: str
    sandbox: str
    key: str

    def send(self, front: str, body: Body, leave_out: int = 0, path: str = "/v2/sandboxes") -> socket.socket:
        """Sends a request for as long as the daemon takes it, but for its last `leave_out` pieces."""
        length, pieces = body
        if front == "socket":
            connection = socket.socket(socket.AF_UNIX)
            with paths.socket_address(self.socket_path) as address:
                connection.connect(address)
        else:
            host, _, port = self.address.rpartition(":")
            connection = socket.create_connection((host, int(port)))
        if front == "websocket":
            key = base64.b64encode(os.urandom(16)).decode()
            upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
            connection.sendall(self._head("GET", wire.WEBSOCKET_PATH, upgrade | {"Sec-WebSocket-Key": key}))
            connection.recv(4096)
        is_rpc = front in ("socket", "websocket")
        head = length.to_bytes(4, "big") if is_rpc else self._http_head(front, path, length)
        connection.settimeout(_GIVE_UP_S)
        with suppress(OSError):
            for piece in filter(None, chain([head], list(pieces)[:-leave_out] if leave_out else pieces)):
                # A binary message, whose mask of zeros changes nothing.
                connection.sendall(_websocket_head(len(piece)) + piece if front == "websocket" else piece)
        return connection

    def answer_to(self, front: str, body: Body) -> bytes:
        """Sends a request, and returns the start of the answer."""
        with self.send(front, body) as connection, suppress(OSError):
            connection.settimeout(deadlines.RUNTIME_CALL_S)
            answer = connection.recv(1 << 16)
            # The body may follow the head.
            return answer + connection.recv(1 << 16) if answer.endswith(b"\r\n\r\n") else answer
        return b""

    def large(self, front: str, count: int, name: str = "code") -> Body:
        """Returns a request with one text of this many bytes."""
        if front in ("mcp", "e2b"):
            return repeated(b'{"a":"', b"a", count - 8, b'"}')
        start = _rpc_head("run_command") + b"\x81" + msgpack.packb(name) + b"\xdb" + count.to_bytes(4, "big")
        return repeated(start, b"a", count, self._rpc_end())

    def wide(self, front: str, count: int) -> Body:
        """Returns a request with about this many empty arrays."""
        if front in ("mcp", "e2b"):
            return repeated(b'{"metadata":[', b"[],", count, b"[]]}")
        rows = count // 2000
        start = _rpc_head("create") + b"\x81\xa6labels\xdd" + rows.to_bytes(4, "big")
        return repeated(start, b"\xdc\x07\xd0" + b"\x90" * 2000, rows, self._rpc_end())

    def deep(self, front: str, depth: int) -> Body:
        """Returns a request whose arrays are nested this deep."""
        if front in ("mcp", "e2b"):
            return repeated(b'{"metadata":', b"[", depth, b"]" * min(depth, 1000) + b"}")
        return repeated(_rpc_head("create") + b"\x81\xa6labels", b"\x91", depth, b"\x90" + self._rpc_end())

    def start_flood(self, front: str, stream: bool = False) -> socket.socket:
        """Starts a command that writes random bytes to both streams, and leaves its answer unread."""
        if front == "e2b":
            text = json.dumps({"process": {"cmd": "/bin/bash", "args": ["-c", FLOOD]}}).encode()
            body = b"\0" + len(text).to_bytes(4, "big") + text
        elif front == "mcp":
            call = {"name": "run_command", "arguments": {"command": FLOOD, "sandbox_id": self.sandbox}}
            meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}
            call["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}
            body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}).encode()
        else:
            parameters = {"sandbox": self.sandbox, "command": FLOOD, "stream": stream}
            if stream:
                parameters["max_output_bytes"] = 0
            body = _rpc_head("run_command") + msgpack.packb(parameters) + self._rpc_end()
        return self.send(front, (len(body), [body]), path="/process.Process/Start")

    def _rpc_end(self) -> bytes:
        return b"".join(map(msgpack.packb, (self.token, False, {"call": os.urandom(12).hex()})))

    def _http_head(self, front: str, path: str, length: int) -> bytes:
        headers: dict[str, Any] = {"Content-Type": "application/json", "Content-Length": length}
        if front == "mcp":
            path = "/mcp"
            headers |= {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2026-07-28"}
            headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "run_command"}
        elif path.startswith("/process."):
            headers |= {"Content-Type": "application/connect+json", "X-Access-Token": self.key}
            headers |= {"E2b-Sandbox-Id": self.sandbox, "E2b-Sandbox-Port": 49983}
        return self._head("POST", path, headers)

    def _head(self, method: str, path: str, headers: dict[str, Any]) -> bytes:
        headers = {"Host": self.address, "Authorization": f"Bearer {self.token}", **headers}
        lines = (f"{name}: {value}" for name, value in headers.items())
        return "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode()


def _websocket_head(length: int) -> bytes:
    if length < 126:
        return bytes([0x82, 0x80 | length, 0, 0, 0, 0])
    marker, width = (0xFE, 2) if length < 1 << 16 else (0xFF, 8)
    return bytes([0x82, marker]) + length.to_bytes(width, "big") + bytes(4)


def refusable(target: Target, front: str) -> Iterator[Body]:
    """Yields requests that are just past each limit or at ten times it, and large ones of only arrays."""
    is_json = front in ("mcp", "e2b")
    most_bytes = limits.MAX_BODY_BYTES if is_json else limits.MAX_CODE_BYTES
    for times in (1, 10):
        yield target.large(front, times * most_bytes + 1)
        yield target.wide(front, times * limits.MAX_VALUES + 2000)
        yield target.deep(front, times * limits.MAX_DEPTH + 1)
    yield target.wide(front, most_bytes // (3 if is_json else 1) - 4000)
    yield target.deep(front, most_bytes - 2000)


def misbehave(target: Target, front: str) -> None:
    """Sends oversized, nested, unfinished and unread requests, and a flood that it does read."""
    for body in refusable(target, front):
        target.answer_to(front, body)
    is_json = front in ("mcp", "e2b")
    with ExitStack() as left_open:
        for _ in range(_AT_ONCE):
            body_bytes = limits.MAX_BODY_BYTES if is_json else limits.MAX_STDIN_BYTES
            left_open.enter_context(target.send(front, target.large(front, body_bytes, "stdin"), leave_out=3))
    for stream in (False,) if is_json else (False, True):
        with ExitStack() as left_open:
            for _ in range(_AT_ONCE):
                connection = left_open.enter_context(target.start_flood(front, stream))
                connection.settimeout(deadlines.RUNTIME_CALL_S)
                connection.recv(1, socket.MSG_PEEK)
            time.sleep(_GIVE_UP_S)
    with target.start_flood(front) as connection, suppress(TimeoutError):
        connection.settimeout(deadlines.RUNTIME_CALL_S)
        while connection.recv(1 << 20):
            connection.settimeout(2 * _GIVE_UP_S)


if __name__ == "__main__":
    # It stands for another host, so it takes only the CPU that nothing here wants.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    misbehave(Target(**json.loads(sys.argv[1])), sys.argv[2])
