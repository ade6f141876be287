"""Reads gVisor's trace points: in each packet a header, and then one message of protobuf."""

import errno
import socket
import struct
from typing import Any

from vmpool.monitor.events import (
    SYSCALL_NAMES,
    Event,
    absolute_path,
    decode_text,
    format_sockaddr,
    syscall_event,
)

_SOURCE = "sentry"
_HEADER = struct.Struct("<HHI")
_RAW, _OPEN, _CONNECT, _EXECVE = 6, 7, 10, 11
_CONTEXT, _EXIT, _RAW_NUMBER, _DIRECTORY, _RAW_ARGUMENT, _SUBJECT = 1, 2, 4, 5, 5, 6
_PID, _CWD, _PROCESS, _ERRNO = 4, 8, 9, 2
_MAX_PACKET_BYTES = 16 << 10
"""A longer one is cut, in its arguments, which come last and are not used."""
_AGENT_PID = 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError


def _fields(data: bytes, at: int = 0, last: int = 15) -> dict[int, Any]:
    """Parses a protobuf message up to the field `last`. These messages hold only numbers and bytes."""
    found: dict[int, Any] = {}
    while at < len(data) and (field := data[at] >> 3) <= last and field not in found:
        is_bytes = data[at] & 7 == 2
        # Most numbers fit in one byte, and this runs for every field of every event.
        if data[at + 1] < 0x80:
            value, at = data[at + 1], at + 2
        else:
            value, at = _varint(data, at + 1)
        if is_bytes:
            found[field] = data[at : at + value]
            at += value
        else:
            found[field] = value
    return found


def parse(packet: bytes) -> Event | None:
    """Parses one trace point, and returns None if it is of no interest.

    Raises ValueError, IndexError, TypeError or struct.error for a malformed one.
    """
    start, kind, _ = _HEADER.unpack_from(packet)
    fields = _fields(packet, start, _SUBJECT)
    context = _fields(fields.get(_CONTEXT, b""))
    if context.get(_PID) == _AGENT_PID:
        return None
    process = decode_text(context.get(_PROCESS, b""))
    if kind == _RAW:
        name = SYSCALL_NAMES.get(fields.get(_RAW_NUMBER, 0))
        return syscall_event(name, fields.get(_RAW_ARGUMENT, 0), _SOURCE, process) if name else None
    subject = fields.get(_SUBJECT, b"")
    if kind == _CONNECT:
        return Event("connect", address, _SOURCE, process) if (address := format_sockaddr(subject)) else None
    # Programs look for many files that are not there.
    if kind not in (_OPEN, _EXECVE) or _fields(fields.get(_EXIT, b"")).get(_ERRNO) == errno.ENOENT:
        return None
    path = absolute_path(subject, fields.get(_DIRECTORY) or context.get(_CWD, b""))
    return Event("open" if kind == _OPEN else "exec", path, _SOURCE, process)


class SentryReader:
    """A reader takes packets from gVisor's Sentry, and keeps its count of dropped events."""

    source = _SOURCE

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.dropped = 0

    def read(self) -> list[bytes]:
        """Returns some packets, if any are waiting. Raises EOFError at the end."""
        packets: list[bytes] = []
        try:
            while len(packets) < 128 and (packet := self.stream.recv(_MAX_PACKET_BYTES)):
                packets.append(packet)
            if not packets:
                raise EOFError
        except BlockingIOError:
            pass
        if packets:
            self.dropped = max(self.dropped, int.from_bytes(packets[-1][4:8], "little"))
        return packets

    parse = staticmethod(parse)
