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
    return (
        b""
        if value == b"(null)"
        else value[1:-1]
        if value.startswith(b'"')
        else bytes.fromhex(value.decode())
    )


def parse(line: bytes) -> Event | None:
    """Raises ValueError or KeyError for a malformed one."""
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
    directory = next((_string(record[b"cwd"]) for record in others if b"cwd" in record and is_from_cwd), b"")
    return Event(
        "open" if name in OPENS else "exec",
        absolute_path(_string(paths[0][b"name"]), directory),
        _SOURCE,
        process,
    )


class AuditReader:
    source = _SOURCE

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.dropped = 0
        self._rest = b""

    def read(self) -> list[bytes]:
        """Some reports, if any are waiting. Raises EOFError at the end."""
        try:
            if not (data := self.stream.recv(_READ_BYTES)):
                raise EOFError
        except BlockingIOError:
            return []
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:_MAX_LINE_BYTES]
        # Something, so that a line without an end is paid for too.
        return lines or [b""]

    def parse(self, line: bytes) -> Event | None:
        if line.startswith(b"lost "):
            self.dropped = max(self.dropped, min(int(line[5:24]), 1 << 62))
            return None
        return parse(line) if line else None
