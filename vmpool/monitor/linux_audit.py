"""Reads the audit records of a microVM's kernel, as guest_agent/kernel_events.py sends them."""

import socket

from guest_agent.system_calls import OPENS, STARTS
from vmpool.monitor.events import (
    SYSCALL_NAMES,
    Event,
    absolute_path,
    decode_text,
    format_sockaddr,
    syscall_event,
)

_SOURCE = "guest kernel"
_READ_BYTES, _MAX_LINE_BYTES = 64 << 10, 32 << 10
_CURRENT_DIRECTORY = b"ffffff9c"


def _fields(record: bytes) -> dict[bytes, bytes]:
    return dict(word.split(b"=", 1) for word in record.split() if b"=" in word)


def _string(value: bytes) -> bytes:
    if value == b"(null)":
        return b""
    if value.startswith(b'"'):
        return value[1:-1]
    return bytes.fromhex(value.decode())


def parse(line: bytes) -> Event | None:
    """Parses the records of one system call, and returns None if they are of no interest.

    Raises ValueError or KeyError for a malformed line.
    """
    call, *others = map(_fields, line.split(b"\t", 8))
    if not (name := SYSCALL_NAMES.get(int(call[b"syscall"]))):
        return None
    process = decode_text(_string(call[b"comm"]))
    if name == "connect":
        raw = next((record[b"saddr"] for record in others if b"saddr" in record), b"")
        return (
            Event("connect", address, _SOURCE, process)
            if (address := format_sockaddr(_string(raw)))
            else None
        )
    if name not in (*OPENS, *STARTS):
        return syscall_event(name, int(call[b"a0"], 16), _SOURCE, process)
    # A new file's directory comes before it. Without the file, its name is in that record.
    paths = sorted(
        (record for record in others if b"name" in record), key=lambda r: r[b"nametype"] == b"PARENT"
    )
    if not paths:
        return None
    is_from_cwd = "at" not in name[-3:] or name == "creat" or call[b"a0"].endswith(_CURRENT_DIRECTORY)
    directory = b""
    if is_from_cwd:
        directory = next((_string(record[b"cwd"]) for record in others if b"cwd" in record), b"")
    path = absolute_path(_string(paths[0][b"name"]), directory)
    return Event(
        "open" if name in OPENS else "exec",
        path,
        _SOURCE,
        process,
    )


class AuditReader:
    """A reader splits a guest kernel's stream into lines, and keeps its count of dropped events."""

    source = _SOURCE

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.dropped = 0
        self._rest = b""

    def read(self) -> list[bytes]:
        """Returns some lines, if any are waiting. Raises EOFError at the end."""
        try:
            if not (data := self.stream.recv(_READ_BYTES)):
                raise EOFError
        except BlockingIOError:
            return []
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:_MAX_LINE_BYTES]
        # An empty line makes data that has no line break count against the rate too.
        return lines or [b""]

    def parse(self, line: bytes) -> Event | None:
        """Returns the event in a line, if it has one. A line may instead give the count of dropped events."""
        if line.startswith(b"lost "):
            self.dropped = max(self.dropped, min(int(line[5:24]), 1 << 62))
            return None
        return parse(line) if line else None
