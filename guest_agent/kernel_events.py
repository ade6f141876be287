"""Passes a microVM's audit records on to the host's monitor, which parses them.

A line is one system call: its records, with tabs between. The kernel writes in hex whatever is not plain.
"""

import os
import socket
import struct
from contextlib import suppress

from guest_agent import libc
from guest_agent.channel import Channel, listen_on_vsock
from guest_agent.layout import EVENTS_VSOCK_PORT
from guest_agent.loop import loop
from guest_agent.system_calls import WATCHED

_NETLINK_AUDIT, _FORCE_RECEIVE_BUFFER = 9, 33
_SET, _ADD_RULE, _REQUEST = 1001, 1011, 1
_CALL, _PATH, _ADDRESS, _DIRECTORY, _ARGUMENTS, _END, _TITLE = 1300, 1302, 1306, 1307, 1309, 1320, 1327
_AT_EXIT, _EXCLUDE, _ALWAYS = 4, 5, 2
_PID, _RECORD_TYPE, _RESULT, _IS, _IS_NOT = 0, 12, 103, 0x4000_0000, 0x3000_0000
_ENABLED_PID_AND_BACKLOG, _BACKLOG = 0x15, 2048
_DROP_FROM_BOUNDING_SET, _CAP_AUDIT_CONTROL = 24, 30
_NO_SUCH_FILE = -2 & 0xFFFF_FFFF
_MAX_WAITING_BYTES = 1 << 20


def _rule(where: int, numbers: list[int], *conditions: tuple[int, int, int]) -> bytes:
    mask = sum(1 << number for number in numbers).to_bytes(256, "little")
    fields, operators, values = (
        [*column, *[0] * (64 - len(column))] for column in zip(*conditions, strict=True)
    )
    return struct.pack("3I256s192II", where, _ALWAYS, len(conditions), mask, *fields, *values, *operators, 0)


class _KernelEvents:
    """Reads the kernel's audit records, and buffers them for the host."""

    def __init__(self) -> None:
        self._kernel: socket.socket | None = None
        self._has_rules = False
        self._channel: Channel | None = None
        self._begun: dict[bytes, list[bytes]] = {}
        self._waiting = bytearray()
        self._lost = self._told_lost = 0

    def start(self) -> None:
        """Turns auditing on. It runs at boot, since Linux audits only processes that start later."""
        with suppress(OSError):
            self._kernel = socket.socket(
                socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETLINK_AUDIT
            )
            self._kernel.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, 2 << 20)
            self._tell(
                _SET, struct.pack("10I", _ENABLED_PID_AND_BACKLOG, 1, 0, os.getpid(), 0, _BACKLOG, *[0] * 4)
            )
            loop.add_reader(self._kernel.fileno(), self._read_kernel)
        libc.call("prctl", _DROP_FROM_BOUNDING_SET, _CAP_AUDIT_CONTROL, 0, 0, 0)
        listen_on_vsock(EVENTS_VSOCK_PORT, self._accept)

    def hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def forget(self) -> None:
        """Drops the records so far, since a copy's past is its parent's."""
        self._read_kernel()
        self._waiting.clear()
        self._lost = self._told_lost = 0

    def _tell(self, kind: int, body: bytes) -> None:
        assert self._kernel
        self._kernel.sendto(struct.pack("IHHII", 16 + len(body), kind, _REQUEST, 0, 0) + body, (0, 0))

    def _add_rules(self) -> None:
        self._has_rules = True
        # Arguments may hold code and secrets.
        for kind in (_ARGUMENTS, _TITLE):
            self._tell(_ADD_RULE, _rule(_EXCLUDE, [], (_RECORD_TYPE, _IS, kind)))
        numbers = list(WATCHED[os.uname().machine])
        self._tell(_ADD_RULE, _rule(_AT_EXIT, numbers, (_PID, _IS_NOT, 1), (_RESULT, _IS_NOT, _NO_SUCH_FILE)))

    def _accept(self, read_fd: int, write_fd: int) -> None:
        channel = Channel(read_fd, write_fd)
        loop.add_reader(read_fd, lambda: self._read_host(channel))

    def _read_host(self, channel: Channel) -> None:
        """Answers the host's greeting.

        The host sends `0` to start afresh, or `1`. The answer is `+`, or `-` without audit.
        """
        if (greeting := channel.read()) is None:
            channel.close()
            if channel is self._channel:
                self._channel = None
        elif greeting and channel is not self._channel:
            self.hang_up()
            if greeting.startswith(b"0"):
                self.forget()
            if self._kernel and not self._has_rules:
                self._add_rules()
            self._channel = channel
            channel.writer.write(b"+" if self._kernel else b"-")
            channel.writer.on_drain = self._flush
            self._flush()

    def _read_kernel(self) -> None:
        if not self._kernel:
            self._flush()
            return
        with suppress(OSError):
            for _ in range(1024):
                packet, (sender, _) = self._kernel.recvfrom(1 << 14)
                kind = int.from_bytes(packet[4:6], "little")
                serial, _, record = packet[16:].partition(b": ")
                if sender:
                    continue
                if kind == _CALL:
                    if len(self._begun) > 256:
                        self._lost += len(self._begun)
                        self._begun.clear()
                    self._begun[serial] = [record]
                elif kind in (_PATH, _ADDRESS, _DIRECTORY) and serial in self._begun:
                    self._begun[serial].append(record)
                elif kind == _END and (records := self._begun.pop(serial, None)):
                    self._add(b"\t".join(records))
        self._flush()

    def _add(self, line: bytes) -> None:
        if len(self._waiting) > _MAX_WAITING_BYTES:
            self._lost += 1
        else:
            self._waiting += line + b"\n"

    def _flush(self) -> None:
        if (
            self._channel
            and (self._waiting or self._lost > self._told_lost)
            and not (self._channel.writer.backlog or self._channel.writer.broken)
        ):
            if self._lost > self._told_lost:
                self._waiting += b"lost %d\n" % self._lost
                self._told_lost = self._lost
            self._channel.writer.write(bytes(self._waiting))
            self._waiting.clear()


kernel_events = _KernelEvents()
