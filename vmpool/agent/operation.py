"""Keeps the host's record of one operation, to check what arrives and to pick up after a reconnect."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from guest_agent import protocol
from guest_agent.protocol import WINDOW_BYTES, ProtocolError, record_size
from vmpool import deadlines
from vmpool.agent.call_id import CallId

_GRACE_TICKS = 10
_ACK_STEP_BYTES = WINDOW_BYTES // 4


class Operation:
    """Tracks an operation's input, output, result and deadline."""

    def __init__(
        self, kind: str, arguments: Mapping[str, Any], call_id: CallId, on_overdue: Callable[[], None]
    ) -> None:
        self.name = call_id.name
        self.call_id = call_id
        self.kind = kind
        self.arguments = arguments
        self.unread: deque[tuple[str, bytes | int]] = deque()
        self.result: dict[str, Any] | None = None
        self.abandoned = False
        self.caller_is_behind = False
        self.changed = asyncio.Event()
        self.input_taken = asyncio.Event()
        self._received = self._read = self._next_acknowledged = self._acknowledged = call_id.start
        self._untaken: deque[list[Any]] = deque()
        self._input_end = 0
        self._taken = 0
        self._on_overdue = on_overdue
        self._loop = asyncio.get_running_loop()
        self._moved_at = self._loop.time()
        self._late_ticks = 0
        self._timer = self._loop.call_later(arguments["timeout_s"], self._tick)

    def opening_messages(self) -> list[list[Any]]:
        """Returns what a new connection needs to hear. The agent ignores whatever it has seen before."""
        messages = [[protocol.START, self.name, self.kind, self.arguments, self._received], *self._untaken]
        if self._acknowledged:
            messages.append([protocol.ACK, self.name, self._acknowledged])
        if self.abandoned:
            messages.append([protocol.CANCEL, self.name])
        return messages

    @property
    def input_has_room(self) -> bool:
        return self._input_end - self._taken < WINDOW_BYTES

    def add_input(self, data: bytes, ends: bool) -> list[Any]:
        """Returns the message for more input, and keeps it until the agent has taken it."""
        message = [protocol.INPUT, self.name, self._input_end, data, ends]
        self._input_end += len(data)
        if ends or self._input_end > self._taken:
            self._untaken.append(message)
        self._moved_at = self._loop.time()
        return message

    def on_taken(self, offset: int) -> None:
        """Drops the input that the agent has taken, up to `offset`."""
        # An operation that is picked up may have had more input from the earlier daemon.
        if offset < self._taken or (offset > self._input_end and not self.call_id.is_repeat):
            raise ProtocolError("a receipt for input that was not sent")
        self._taken = offset
        while (
            self._untaken
            and not self._untaken[0][4]
            and self._untaken[0][2] + len(self._untaken[0][3]) <= offset
        ):
            self._untaken.popleft()
        self.input_taken.set()

    def on_output(self, offset: int, stream: str, data: bytes | int) -> None:
        """Checks an output record, and queues it for the caller."""
        if offset != self._received or offset >= self._acknowledged + WINDOW_BYTES:
            raise ProtocolError("output out of order or past its window")
        if not data or len(stream) > 128 or (isinstance(data, int) and data < 0):
            raise ProtocolError("a malformed output record")
        self._received += record_size(data)
        self._moved_at = self._loop.time()
        self.unread.append((stream, data))
        self.changed.set()

    def next_record(self) -> tuple[str, bytes | int]:
        """Returns the oldest unread record, and notes its end in the call's id."""
        self.call_id.position = self._read + record_size(self.unread[0][1])
        return self.unread[0]

    def mark_read(self) -> list[Any] | None:
        """Drops the oldest unread record. Gives an acknowledgement when one is worth sending.

        That lags by a step, since the latest output may be in a write buffer, which a restart loses.
        """
        self._read += record_size(self.unread.popleft()[1])
        if self.result is not None or self._read - self._next_acknowledged < _ACK_STEP_BYTES:
            return None
        self._acknowledged, self._next_acknowledged = self._next_acknowledged, self._read
        return [protocol.ACK, self.name, self._acknowledged]

    def abandon(self) -> None:
        """Notes that the caller has left, and starts the agent's grace period."""
        self.abandoned = True
        self._timer.cancel()
        self._tick()

    def restart_clock(self) -> None:
        """Starts the time-out anew."""
        self._timer.cancel()
        self._moved_at, self._late_ticks = self._loop.time(), 0
        self._timer = self._loop.call_later(0 if self.abandoned else self.arguments["timeout_s"], self._tick)

    def end(self, result: dict[str, Any] | None) -> None:
        """Records the result, or None if the link was closed, and wakes the caller."""
        self.result = result
        self._timer.cancel()
        self._untaken.clear()
        self.changed.set()

    def _tick(self) -> None:
        """Catches an agent that does not enforce the time-out, as it should."""
        wait_s = deadlines.AGENT_GRACE_S / _GRACE_TICKS
        left_s = self._moved_at + self.arguments["timeout_s"] - self._loop.time()
        if self.arguments.get("while_moving") and not self.abandoned and left_s > 0:
            wait_s, self._late_ticks = left_s, 0
        elif self.abandoned or not self.caller_is_behind:
            # While output waits for a slow caller, the delay is not the agent's.
            self._late_ticks += 1
        if self._late_ticks > _GRACE_TICKS:
            self._on_overdue()
        else:
            self._timer = self._loop.call_later(wait_s, self._tick)
