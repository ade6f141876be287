"""Tracks one named request of the host's, which outlives connections."""

from collections import deque
from collections.abc import Callable
from typing import Any

from guest_agent.protocol import CHUNK_BYTES, DONE, OUTPUT, TAKEN, WINDOW_BYTES, record_size
from guest_agent.task import Task

_Record = tuple[int, str, bytes | int]


class Operation(Task):
    """Buffers a request's input, and keeps its output until the host has acknowledged it."""

    def __init__(self, name: str, arguments: dict[str, Any], send: Callable[[list[Any]], None]) -> None:
        super().__init__(name, arguments)
        self.acknowledged = 0
        self.input = bytearray()
        self.input_ended = False
        self.gathered = bytearray()
        """As much of the source as has arrived."""
        self._send = send
        self._attached = False
        self._released = False
        self._end = 0
        self._unsent: deque[_Record] = deque()
        self._sent: deque[_Record] = deque()
        self._received = 0
        self._reported_taken = 0

    @property
    def full(self) -> bool:
        return self._end - self.acknowledged >= WINDOW_BYTES

    def emit(self, stream: str, data: bytes | int) -> None:
        if self._released or self.result is not None:
            return
        pieces: list[bytes | int] = [data] if data else []
        if isinstance(data, bytes) and len(data) > CHUNK_BYTES:
            pieces = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
        for piece in pieces:
            self._unsent.append((self._end, stream, piece))
            self._end += record_size(piece)
        self._pump()

    def take_input(self) -> bytes:
        """Returns the input so far, and now and then tells the host that it may send more."""
        data = bytes(self.input)
        self.input.clear()
        if self._received - self._reported_taken >= WINDOW_BYTES // 4:
            self._report_taken()
        return data

    def attach(self, offset: int) -> None:
        """Sends everything from `offset` on, over the current connection."""
        while self._sent and self._sent[-1][0] >= offset:
            self._unsent.appendleft(self._sent.pop())
        self._attached = True
        if self._reported_taken:
            self._send([TAKEN, self.name, self._reported_taken])
        self._pump()

    def detach(self) -> None:
        """Stops sending until the next `attach`."""
        self._attached = False

    def receive(self, offset: int, data: bytes, ends: bool) -> None:
        """Takes input. After a reconnect the host repeats some, which the offset shows."""
        if self.result is None and offset <= self._received:
            fresh = data[self._received - offset :]
            self._received += len(fresh)
            self.input += fresh
            self.input_ended |= ends
            self.on_input()

    def acknowledge(self, offset: int) -> None:
        """Drops the output before `offset`, which makes room for more."""
        self.acknowledged = max(self.acknowledged, offset)
        while self._sent and self._sent[0][0] < self.acknowledged:
            self._sent.popleft()
        self._pump()
        if not self.full:
            self.on_drain()

    def release(self) -> None:
        """Drops all output from now on. The work keeps running, unless it only follows a job."""
        self._released = True
        self.detach()
        self._unsent.clear()
        self.acknowledge(self._end)
        if self.arguments.get("follow"):
            self.stop("cancelled")

    def _report_taken(self) -> None:
        self._reported_taken = self._received
        if self._attached and self.result is None:
            self._send([TAKEN, self.name, self._received])

    def _finished(self) -> None:
        self.source = b""
        self.input.clear()
        self.gathered.clear()
        self._pump()

    def _pump(self) -> None:
        if not self._attached:
            return
        while self._unsent and self._unsent[0][0] < self.acknowledged + WINDOW_BYTES:
            self._sent.append(self._unsent.popleft())
            self._send([OUTPUT, self.name, *self._sent[-1]])
        if self.result is not None and not self._unsent:
            self._send([DONE, self.name, self.result])
            self.detach()
