"""Runs operations on one agent, across however many connections it takes."""

import asyncio
import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from guest_agent import features, protocol
from guest_agent.protocol import CHUNK_BYTES, MAX_OPERATIONS, ProtocolError
from vmpool import deadlines
from vmpool.agent.call_id import CallId
from vmpool.agent.connection import Channel, Connection
from vmpool.agent.operation import Operation
from vmpool.errors import AtCapacity, BadRequest, VmpoolError, call_lost

OnOutput = Callable[[str, bytes | int], Awaitable[None] | None]

_RELEASE_DELAY_S = 0.25
_REDIAL_PAUSE_S = 0.02
_SHAPES: dict[int, list[tuple[type, ...]]] = {
    protocol.HELLO: [(int, dict), (int, dict, dict)],
    protocol.QUIESCE: [()],
    protocol.OUTPUT: [(str, int, str, bytes), (str, int, str, int)],
    protocol.TAKEN: [(str, int)],
    protocol.DONE: [(str, dict)],
}


class AgentLink:
    """Makes calls to one agent, and reconnects when the connection drops.

    Calls `on_failure(reason, detail)` if the agent misbehaves. Its owner must then `close` it.
    """

    def __init__(
        self, dial: Callable[[], Awaitable[Channel]], on_failure: Callable[[str, str], None]
    ) -> None:
        self._dial = dial
        self._on_failure = on_failure
        self._features = features.CURRENT
        self._operations: dict[str, Operation] = {}
        self._connection: Connection | None = None
        self._greeted = False
        self._reply: asyncio.Future[bool] | None = None
        self._redial: asyncio.Task[None] | None = None
        self._release_timer: asyncio.TimerHandle | None = None
        self._gone: VmpoolError | None = None
        self._quiesced = False
        self._adopting = False
        self._orphans: dict[str, int] = {}
        """The calls of an earlier daemon, each with the offset from which the agent has its output."""

    @property
    def busy(self) -> bool:
        return bool(self._operations)

    @property
    def free_slots(self) -> int:
        return MAX_OPERATIONS - len(self._operations)

    def knows(self, kind: str, argument: str) -> bool:
        """Tells whether the agent's operation takes this argument."""
        return argument in self._features.get(kind, ())

    def has_begun(self, call_id: CallId) -> bool:
        """Tells whether the agent had this call from an earlier daemon."""
        return call_id.name in self._orphans

    async def connect(self, within_s: float, quiesced: bool = False) -> None:
        """Greets the agent, or raises TimeoutError.

        `quiesced` promises that the channel holds no half-sent frame.
        """
        attempt_s = deadlines.HANDSHAKE_S
        pause_s = 0.002
        async with asyncio.timeout(within_s):
            while not self._greeted:
                self.check_open()
                try:
                    async with asyncio.timeout(attempt_s):
                        await self._handshake(pad=not quiesced)
                except TimeoutError:
                    attempt_s *= 2
                except OSError:
                    await asyncio.sleep(pause_s)
                    pause_s = min(2 * pause_s, 0.05 * deadlines.SCALE)

    def nudge(self) -> None:
        """Sends a message that asks for nothing."""
        self._send(protocol.NUDGE)

    def keep_orphans(self) -> None:
        """Leaves the calls that the next handshake finds for their callers to pick up."""
        self._adopting = True

    def release_orphans(self) -> None:
        """Drops the results of calls that no client came back for. Their processes keep running."""
        if self._orphans:
            self._send(*([protocol.RELEASE, name] for name in self._orphans))
            self._orphans.clear()

    async def quiesce(self) -> None:
        """Returns once the agent has stopped using the channel. `connect` resumes."""
        self._reply = asyncio.get_running_loop().create_future()
        self._quiesced = True
        self._send([protocol.QUIESCE])
        async with asyncio.timeout(deadlines.AGENT_GRACE_S):
            try:
                answered = await self._reply
            finally:
                # So that `connect` greets anew, however this ended.
                self._disconnect()
        self.check_open()
        if not answered:
            raise ConnectionResetError("the agent hung up")

    def close(self, error: VmpoolError) -> None:
        """Fails every call, running or yet to come, with `error`."""
        self._gone = self._gone or error
        self._disconnect()
        if self._redial:
            self._redial.cancel()
        while self._operations:
            self._operations.popitem()[1].end(None)

    async def call(
        self,
        kind: str,
        arguments: Mapping[str, Any],
        data: bytes = b"",
        more_data: AsyncIterable[bytes] | None = None,
        on_output: OnOutput | None = None,
        call_id: CallId | None = None,
    ) -> dict[str, Any]:
        """Runs one operation. `arguments` must hold `timeout_s`. Leaving early stops the work."""
        self.check_open()
        if self._features is not features.CURRENT and (
            unknown := features.first_unknown(self._features, kind, arguments)
        ):
            raise BadRequest(
                f"This sandbox was saved by an older vmpool, and its agent does not know {unknown}. "
                "Create a new sandbox for this call."
            )
        if self.free_slots <= 0:
            raise AtCapacity(f"The sandbox is at its limit of {MAX_OPERATIONS} calls at once. Wait for one.")
        if call_id:
            arguments = self._resume_call(call_id, arguments)
        operation = Operation(kind, arguments, call_id or CallId.new(), lambda: self._overdue(kind))
        self._operations[operation.name] = operation
        feeder = None
        try:
            if more_data is None and len(data) <= CHUNK_BYTES:
                operation.add_input(data, ends=True)
            else:
                feeder = asyncio.create_task(self._feed(operation, data, more_data))
                feeder.add_done_callback(lambda _: operation.changed.set())
            self._send(*operation.opening_messages())
            return await self._follow(operation, on_output, feeder)
        except ProtocolError as error:
            raise self.reject(error) from None
        finally:
            if feeder:
                feeder.cancel()
            if operation.name in self._operations:
                operation.abandon()
                self._send([protocol.CANCEL, operation.name])
                self._discard(operation)

    def reject(self, error: ProtocolError) -> VmpoolError:
        """Ends the sandbox of an agent that broke the protocol, and gives the error for its caller."""
        self._on_failure("protocol_error", f"its agent sent {error}")
        return self._error()

    def _resume_call(self, call_id: CallId, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if call_id.name in self._operations:
            raise call_lost("The call's earlier connection has not ended yet")
        call_id.start = self._orphans.pop(call_id.name, 0)
        if call_id.start > call_id.delivered:
            self._send([protocol.RELEASE, call_id.name])
            raise call_lost("The daemon restarted, and some of the call's output was lost with it")
        return {**arguments, "sent_ago_s": call_id.sent_ago_s} if call_id.is_repeat else arguments

    async def _follow(
        self, operation: Operation, on_output: OnOutput | None, feeder: asyncio.Task[None] | None
    ) -> dict[str, Any]:
        while True:
            operation.changed.clear()
            while operation.unread:
                if not on_output:
                    raise ProtocolError("output that was not asked for")
                if (delivery := on_output(*operation.next_record())) is not None:
                    operation.caller_is_behind = True
                    await delivery
                    operation.caller_is_behind = False
                self._mark_read(operation)
            if operation.result is not None:
                return operation.result
            self.check_open()
            if feeder and feeder.done():
                feeder.result()
            await operation.changed.wait()

    async def _feed(self, operation: Operation, data: bytes, more_data: AsyncIterable[bytes] | None) -> None:
        async def send(block: bytes) -> None:
            for start in range(0, len(block), CHUNK_BYTES):
                while not operation.input_has_room or (self._connection and self._connection.congested):
                    operation.input_taken.clear()
                    await operation.input_taken.wait()
                self._send(operation.add_input(block[start : start + CHUNK_BYTES], ends=False))

        await send(data)
        if more_data is not None:
            async for block in more_data:
                await send(block)
        self._send(operation.add_input(b"", ends=True))

    def _mark_read(self, operation: Operation) -> None:
        if acknowledgement := operation.mark_read():
            self._send(acknowledgement)

    def _discard(self, operation: Operation) -> None:
        while operation.unread:
            self._mark_read(operation)

    def _overdue(self, kind: str) -> None:
        # A guest's clock may stand still while it is being saved.
        if not self._quiesced:
            self._on_failure("unresponsive", f"its agent did not end a call ({kind}) that was out of time")

    def _error(self) -> VmpoolError:
        assert self._gone
        return copy.copy(self._gone)

    def check_open(self) -> None:
        """Raises the error that the link was closed with, if it was."""
        if self._gone:
            raise self._error()

    def _send(self, *messages: list[Any]) -> None:
        """Sends messages.

        Without a connection it does nothing: the next handshake repeats all that matters.
        """
        if self._release_timer:
            self._release_timer.cancel()
            self._release_timer = None
        if self._connection and self._greeted:
            for message in messages:
                self._connection.queue(message)
            self._connection.flush()

    async def _handshake(self, pad: bool) -> None:
        channel = await self._dial()
        reply = self._reply = asyncio.get_running_loop().create_future()
        connection = self._connection = Connection(channel, pad, self._on_message, self._on_drop)
        connection.when_drained(self._wake_feeders)
        try:
            # A restored guest can reset a vsock connection that has just opened, and says so only
            # when it is written to again.
            while not (channel.outlives_connections or reply.done()):
                await asyncio.wait([reply], timeout=deadlines.NUDGE_S)
                if not reply.done():
                    connection.queue(protocol.NUDGE)
                    connection.flush()
            if not await reply:
                raise ConnectionResetError
        finally:
            if not self._greeted:
                self._disconnect()

    def _wake_feeders(self) -> None:
        for operation in self._operations.values():
            operation.input_taken.set()

    def _answer(self, answered: bool) -> None:
        reply, self._reply = self._reply, None
        if reply and not reply.done():
            reply.set_result(answered)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._greeted = False
        self._answer(False)

    def _on_drop(self, error: ProtocolError | None) -> None:
        was_greeted = self._greeted
        self._disconnect()
        if error:
            self.reject(error)
        elif was_greeted and not self._quiesced:
            if self._redial:
                self._redial.cancel()
            self._redial = asyncio.create_task(self._reconnect())

    async def _reconnect(self) -> None:
        await asyncio.sleep(_REDIAL_PAUSE_S)
        with suppress(VmpoolError):
            try:
                await self.connect(deadlines.RECONNECT_S)
            except TimeoutError:
                self._on_failure("unresponsive", "its agent hung up and did not answer again")

    def _on_message(self, message: list[Any]) -> None:
        kind, *fields = message
        if tuple(map(type, fields)) not in _SHAPES.get(kind, ()) or self._greeted == (kind == protocol.HELLO):
            raise ProtocolError("a malformed or misplaced message")
        if kind == protocol.HELLO:
            self._on_hello(*fields)
        elif kind == protocol.QUIESCE and self._reply:
            self._answer(True)
            self._disconnect()
        elif not fields or not (operation := self._operations.get(fields[0])):
            raise ProtocolError("a message that was not asked for")
        elif kind == protocol.OUTPUT:
            operation.on_output(*fields[1:])
            if operation.abandoned:
                self._discard(operation)
        elif kind == protocol.TAKEN:
            operation.on_taken(fields[1])
        else:
            self._operations.pop(operation.name).end(fields[1])
            self._release(operation.name)

    def _on_hello(self, version: int, known: dict[str, int], offered: dict[str, Any] | None = None) -> None:
        if version not in protocol.VERSIONS:
            raise ProtocolError(f"version {version}, which this vmpool does not speak")
        if any(
            len(name) > 64 or type(offset) is not int or not 0 <= offset < 1 << 62
            for name, offset in known.items()
        ):
            raise ProtocolError("a malformed operation name")
        self._features = features.OF_VERSION_1 if offered is None else _features_in(offered)
        self._greeted = True
        if self._adopting:
            self._orphans, self._adopting = known, False
        # These are results whose release was lost, and calls that ended with a save.
        unwanted = known.keys() - self._operations.keys() - self._orphans.keys()
        self._send(*([protocol.RELEASE, name] for name in unwanted))
        for operation in self._operations.values():
            self._send(*operation.opening_messages())
            if self._quiesced:
                operation.restart_clock()
        self._quiesced = False
        self._wake_feeders()
        self._answer(True)

    def _release(self, name: str) -> None:
        """Queues a release to go with the next message if one comes soon, which saves waking the guest."""
        assert self._connection
        self._connection.queue([protocol.RELEASE, name])
        if not self._release_timer:
            self._release_timer = asyncio.get_running_loop().call_later(_RELEASE_DELAY_S, self._send)


def _features_in(offered: dict[str, Any]) -> features.Features:
    """Keeps of an agent's offer only what this host could ask for, which bounds its size."""
    found = {}
    for kind, known in features.CURRENT.items():
        if isinstance(names := offered.get(kind), list):
            found[kind] = known.intersection(name for name in names if isinstance(name, str))
    return features.CURRENT if found == features.CURRENT else found
