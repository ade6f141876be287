"""The client for ordinary code. It is safe to share between threads."""

import builtins
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from vmpool.client import calls, file_calls, job_calls, wire
from vmpool.client.call import Call, outcome, raw
from vmpool.client.connections import SILENCE_S, Connections, Stream, UnixStream, fell_silent
from vmpool.client.locate import connect, locate
from vmpool.client.tries import Interrupted, Tries
from vmpool.errors import DaemonUnavailable, NotAllowed, SandboxGone

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H")

_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)


class _Stream(Stream, Protocol):
    def write(self, data: bytes) -> bool:
        """False if the daemon hung up, as it does to refuse an upload. Its reason may be there to read."""

    def read(self) -> bytes:
        """Empty at the end."""


class _Socket(UnixStream):
    def write(self, data: bytes) -> bool:
        try:
            self.socket.sendall(data, _NO_SIGPIPE)
        except ConnectionError:
            return False
        except TimeoutError:
            raise fell_silent() from None
        return True

    def read(self) -> bytes:
        try:
            return self.socket.recv(wire.BLOCK_BYTES)
        except TimeoutError:
            raise fell_silent() from None
        except OSError:
            return b""


class Transport:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        may_start: bool = False,
        reconnect_s: float | None = None,
    ) -> None:
        self._connections = connections = Connections[_Stream](url, token, reconnect_s)
        self.close = connections.close
        self.has_lost_a_tie = connections.has_lost_a_tie
        self.is_remote = connections.is_remote
        if self.is_remote:
            connections.add_first(self._open())
        else:
            connections.path, first = locate(connections.url, may_start, connections.reconnect_s)
            connections.add_first(_Socket(first, SILENCE_S))

    def send(self, call: Call[T]) -> T:
        connections, reply = self._connections, None
        tries = Tries(call, connections.token, connections.reconnect_s)
        while reply is None:
            try:
                stream = connections.take_idle() or self._open()
            except (DaemonUnavailable, NotAllowed) as problem:
                time.sleep(tries.pause_after(problem, connections.daemon_may_return()))
                continue
            try:
                reply = self._try(stream, call, tries)
            except Interrupted as problem:
                time.sleep(tries.pause_after(problem, connections.daemon_may_return()))
        for event in call.closing_events:
            assert call.on_event
            call.on_event(*event)
        return call.parse(outcome(reply))

    def _try(self, stream: _Stream, call: Call[Any], tries: Tries) -> list[Any]:
        try:
            if stream.write(tries.request()):
                all(map(stream.write, call.upload_frames()))
            tries.check(reply := _read_reply(stream, call, tries))
        except BaseException:
            stream.close()
            raise
        self._connections.give_back(stream, call, reply)
        return reply

    def _open(self) -> _Stream:
        connections = self._connections
        if connections.path:
            return _Socket(connect(connections.path), SILENCE_S)
        from vmpool.client.remote import WebSocketStream

        return WebSocketStream(connections.url or "", connections.token)


def _read_reply(stream: _Stream, call: Call[Any], tries: Tries) -> list[Any]:
    buffer = bytearray()
    while True:
        while (body := wire.take_frame(buffer)) is None:
            if not (data := stream.read()):
                raise Interrupted
            buffer += data
        message: list[Any] = wire.unpack(body)
        if message[0] in (wire.RESULT, wire.ERROR):
            return message
        if message[0] == wire.EVENT and call.on_event:
            call.on_event(*tries.event(message))


def _method(describe: Callable[Concatenate[Any, P], Call[T]]) -> Callable[Concatenate[Any, P], T]:
    return _giving(lambda _, result: result, describe)


def _giving(
    wrap: Callable[[Any, T], H], describe: Callable[Concatenate[Any, P], Call[T]]
) -> Callable[Concatenate[Any, P], H]:
    @wraps(describe)
    def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> H:
        return wrap(self, self._transport.send(describe(self, *arguments, **options)))

    return method


class _JobHandle(calls.JobState):
    def __init__(self, box: "Sandbox", info: calls.Info) -> None:
        super().__init__(box.id, info)
        self._transport = box._transport

    stop = _method(job_calls.stop_job)


class Job(_JobHandle):
    """A command or a cell that runs in the background."""

    read = _method(job_calls.read_job)
    wait = _method(job_calls.wait_for_job)
    write = _method(job_calls.write_to_job)
    signal = _method(job_calls.signal_job)
    resize = _method(job_calls.resize_job)


class Watch(_JobHandle):
    """Records a directory's changes until it is stopped."""

    read = _method(job_calls.read_events)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(SandboxGone):
            self.stop()


class Sandbox(calls.SandboxState):
    def __init__(self, owner: "Client | Sandbox", info: calls.Info) -> None:
        super().__init__(info)
        self._transport: Transport = owner._transport

    run_code = _method(calls.run_code)
    run_command = _method(calls.run_command)
    start = _giving(Job, calls.start)
    start_code = _giving(Job, calls.start_code)
    close_context = _method(calls.close_context)
    read_file = _method(file_calls.read_file)
    download = _method(file_calls.download)
    write_file = _method(file_calls.write_file)
    list_files = _method(file_calls.list_files)
    stat = _method(file_calls.stat)
    make_directory = _method(file_calls.make_directory)
    make_symlink = _method(file_calls.make_symlink)
    move = _method(file_calls.move)
    remove = _method(file_calls.remove)
    watch = _giving(Watch, file_calls.watch)
    set_network = _method(calls.set_network)
    url = _method(calls.url)
    revoke_url = _method(calls.revoke_url)
    pause = _method(calls.pause)
    resume = _method(calls.resume)
    snapshot = _method(calls.snapshot)
    extend = _method(calls.extend)
    kill = _method(calls.kill)

    def fork(self, count: int = 1) -> "list[Sandbox]":
        """Gives independent copies, with this one's variables, files and processes: all of them or none."""
        return [
            Sandbox(self, info) for info in self._transport.send(raw("fork", sandbox=self.id, count=count))
        ]

    def jobs(self) -> list[Job]:
        """The background commands and cells that run, and the latest that have ended."""
        found = self._transport.send(raw("job.list", sandbox=self.id))
        return [Job(self, info) for info in found if info["kind"] != "watch"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(SandboxGone, DaemonUnavailable):
            self.kill()


class Client:
    """Connects to `url`, else to VMPOOL_URL, else to the local daemon, which it starts if need be.

    If the daemon restarts, a call waits up to `reconnect_s` for it, 30 by default, and is then picked up.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, reconnect_s: float | None = None
    ) -> None:
        self._transport = Transport(url, token, True, reconnect_s)

    status = _method(calls.status)
    run_code = _method(calls.run_once)
    create = _giving(Sandbox, calls.create)
    get = _giving(Sandbox, calls.get)
    list_snapshots = _method(calls.list_snapshots)
    get_snapshot = _method(calls.get_snapshot)
    remove_snapshot = _method(calls.remove_snapshot)
    create_token = _method(calls.create_token)
    revoke_token = _method(calls.revoke_token)

    def list(
        self, *, tenant: str | None = None, labels: dict[str, str] | None = None
    ) -> builtins.list[Sandbox]:
        """The sandboxes that the caller reaches, or only those with this tenant and all these labels."""
        return [
            Sandbox(self, info) for info in self._transport.send(raw("list", tenant=tenant, labels=labels))
        ]

    def close(self) -> None:
        """Closes the connections. Sandboxes stay until they are killed or expire."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
