"""Serves the protocol: connections come and go, and the operations stay."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from guest_agent import features, protocol
from guest_agent.channel import Channel
from guest_agent.loop import loop
from guest_agent.operation import Operation
from guest_agent.settings import settings
from guest_agent.task import Refusal, describe_failure

Handler = Callable[[Operation], None]

_REMEMBERED_NAMES = 4096
_OWN_FEATURES = {kind: sorted(names) for kind, names in features.CURRENT.items()}


class Server:
    """Dispatches the host's messages to operations, and starts each new one with its handler."""

    def __init__(
        self, handlers: Mapping[str, Handler], on_quiesce: Callable[[], None], on_greeting: Callable[[], None]
    ) -> None:
        self._on_quiesce = on_quiesce
        self._on_greeting = on_greeting
        self._handlers = handlers
        self._operations: dict[str, Operation] = {}
        self._released: dict[str, float] = {}
        self._remembers_since = time.monotonic()
        self._connection: Channel | None = None
        self._version = protocol.VERSIONS[-1]
        self._outbox: list[bytes] = []
        # All that one turn of the loop produced goes out in one write: system calls are dear here.
        loop.before_wait = self._flush

    def accept(self, read_fd: int, write_fd: int) -> None:
        """Takes over a channel. It replaces the current one only when a greeting arrives on it."""
        connection = Channel(read_fd, write_fd)
        loop.add_reader(read_fd, lambda: self._read(connection))

    def _read(self, connection: Channel) -> None:
        if (data := connection.read()) is None:
            if connection is self._connection:
                self._disconnect()
            connection.close()
            return
        for kind, *fields in connection.reader.feed(data):
            if kind == protocol.HELLO:
                self._greet(connection, fields[0])
            elif connection is self._connection:
                self._dispatch(kind, fields)

    def _greet(self, connection: Channel, versions: list[int]) -> None:
        previous = self._connection
        self._disconnect()
        if previous and previous is not connection:
            previous.close()
        self._connection = connection
        connection.renew_writer()
        self._version = max(set(versions) & set(protocol.VERSIONS), default=protocol.VERSIONS[-1])
        offsets = {name: operation.acknowledged for name, operation in self._operations.items()}
        hello = [protocol.HELLO, self._version, offsets]
        if self._version > 1:
            hello.append(_OWN_FEATURES)
        self._outbox.append(protocol.greeting(connection.reader.epoch, hello))
        self._on_greeting()

    def _disconnect(self) -> None:
        self._connection = None
        self._outbox.clear()
        for operation in self._operations.values():
            operation.detach()

    def _dispatch(self, kind: int, fields: list[Any]) -> None:
        if kind == protocol.START:
            self._start(*fields[:4])
        elif kind == protocol.QUIESCE:
            self._on_quiesce()
            self._send([protocol.QUIESCE])
            self._flush()
            self._disconnect()
        elif not fields or not (operation := self._operations.get(fields[0])):
            return
        elif kind == protocol.INPUT:
            operation.receive(*fields[1:4])
        elif kind == protocol.ACK:
            operation.acknowledge(fields[1])
        elif kind == protocol.CANCEL:
            operation.stop("cancelled")
        elif kind == protocol.RELEASE:
            self._operations.pop(operation.name).release()
            self._released[operation.name] = time.monotonic()
            if len(self._released) > _REMEMBERED_NAMES:
                self._remembers_since = self._released.pop(next(iter(self._released)))

    def _may_have_run(self, name: str, arguments: dict[str, Any]) -> bool:
        """Tells whether a call may have run before.

        A repeated call says how long ago it was first sent, which may be further back than is known.
        """
        if "sent_ago_s" in arguments and time.monotonic() - arguments["sent_ago_s"] < self._remembers_since:
            return True
        return name in self._released

    def _start(self, name: str, kind: str | None, arguments: dict[str, Any], offset: int) -> None:
        if known := self._operations.get(name):
            known.attach(offset)
        elif kind is None or self._may_have_run(name, arguments):
            self._send([protocol.DONE, name, {"failure": "unknown_operation"}])
        else:
            operation = self._operations[name] = Operation(name, arguments, self._send)
            operation.attach(0)
            operation.on_input = lambda: self._begin(operation, kind)
            operation.on_input()

    def _begin(self, operation: Operation, kind: str) -> None:
        """Starts the work once its source, which leads the input, has arrived whole."""
        size = operation.arguments.get("source_bytes", 0)
        if size:
            operation.gathered += operation.take_input()
            if len(operation.gathered) < size:
                return
            operation.input += operation.gathered[size:]
            del operation.gathered[size:]
            operation.source, operation.gathered = bytes(operation.gathered), bytearray()
        operation.on_input = lambda: None
        if "wants_sudo" in operation.arguments:
            settings.owner_wants_sudo = True
        try:
            if kind not in self._handlers:
                raise Refusal(f"This sandbox's agent does not know the operation {kind!r}.")
            if self._version > 1 and (
                unknown := features.first_unknown(features.CURRENT, kind, operation.arguments)
            ):
                raise Refusal(f"This sandbox's agent does not know {unknown}.")
            self._handlers[kind](operation)
        except Exception as error:
            operation.finish(describe_failure(error))

    def _send(self, message: list[Any]) -> None:
        if self._connection:
            self._outbox.append(protocol.frame(self._connection.reader.epoch, message))

    def _flush(self) -> None:
        if self._outbox and self._connection:
            self._connection.writer.write(b"".join(self._outbox))
            self._outbox.clear()
