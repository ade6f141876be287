"""Reads gVisor's trace points: in each packet a header, and then one message of protobuf."""

import errno
import socket
import struct
from typing import Any

from guest_agent.system_calls import OPENS, STARTS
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
_KIND_OF_CALL = {**dict.fromkeys(OPENS, "open"), **dict.fromkeys(STARTS, "exec"), "connect": "connect"}
_KIND_OF_POINT = {_OPEN: "open", _EXECVE: "exec", _CONNECT: "connect"}
_MAX_NAMES = 1024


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
            if at + value > len(data):
                raise ValueError
            found[field] = data[at : at + value]
            at += value
        else:
            found[field] = value
    return found


class SentryReader:
    """A reader takes packets from gVisor's Sentry, and counts those that were dropped or hidden."""

    source = _SOURCE

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.dropped = 0
        self.awaited = dict.fromkeys(_KIND_OF_POINT.values(), 0)
        """By kind, the calls that a bare point has announced, and whose full point has not come."""
        self._least_awaited = dict(self.awaited)
        self._names: dict[int, str] = {}

    def take_hidden(self) -> dict[str, int]:
        """Returns by kind how many points have been awaited all the time since the last call."""
        hidden = {kind: count for kind, count in self._least_awaited.items() if count}
        for kind, count in hidden.items():
            self.awaited[kind] -= count
        self._least_awaited = dict(self.awaited)
        return hidden

    def parse(self, packet: bytes) -> Event | None:
        """Parses one trace point, and returns None if it is of no interest.

        Raises ValueError, IndexError, TypeError or struct.error for a malformed one.
        """
        start, point, _ = _HEADER.unpack_from(packet)
        fields = _fields(packet, start, _RAW_ARGUMENT if point == _RAW else _SUBJECT)
        # Programs look for many files that are not there.
        if (
            point not in (_RAW, *_KIND_OF_POINT)
            or _fields(fields.get(_EXIT, b"")).get(_ERRNO) == errno.ENOENT
        ):
            return None
        context = _fields(fields.get(_CONTEXT, b""))
        pid = context.get(_PID, 0)
        if point == _RAW:
            return self._bare_event(SYSCALL_NAMES.get(fields.get(_RAW_NUMBER, 0)), fields, pid)
        kind = _KIND_OF_POINT[point]
        self.awaited[kind] = max(0, self.awaited[kind] - 1)
        self._least_awaited[kind] = min(self._least_awaited[kind], self.awaited[kind])
        if pid == _AGENT_PID:
            return None
        process, subject = decode_text(context.get(_PROCESS, b"")), fields.get(_SUBJECT, b"")
        if len(self._names) > _MAX_NAMES:
            self._names.clear()
        self._names[pid] = process[:16]
        if point == _CONNECT:
            return Event(kind, address, _SOURCE, process) if (address := format_sockaddr(subject)) else None
        path = absolute_path(subject, fields.get(_DIRECTORY) or context.get(_CWD, b""))
        return Event(kind, path, _SOURCE, process)

    def _bare_event(self, name: str | None, fields: dict[int, Any], pid: int) -> Event | None:
        if name in _KIND_OF_CALL:
            self.awaited[_KIND_OF_CALL[name]] += 1
        elif name and pid != _AGENT_PID:
            return syscall_event(
                name, fields.get(_RAW_ARGUMENT, 0), _SOURCE, self._names.get(pid, f"pid {pid}")
            )
        return None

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

    @staticmethod
    def count_events(packets: list[bytes]) -> int:
        """Counts packets for the rate. A bare point without a context only announces the next one."""
        return sum(packet[2:4] != b"\x06\x00" or packet[8:9] == b"\x0a" for packet in packets) or len(packets)
