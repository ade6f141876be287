"""The client for ordinary code. It is safe to share between threads."""

import builtins
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from vmpool.client import calls, file_calls, job_calls, wire
from vmpool.client.call import Call, outcome, raw
from vmpool.client.connections import SILENCE_S, Connections, went_away
from vmpool.errors import DaemonUnavailable, SandboxGone

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H")


class Transport:
    def __init__(self, url: str | None = None, token: str | None = None, may_start: bool = False) -> None:
        self._connections = Connections(url, token, may_start, SILENCE_S)
        self._connections.locate()
        self.close = self._connections.close

    def send(self, call: Call[T]) -> T:
        request = call.request(self._connections.token)
        stream = self._connections.take()
        try:
            if _write(stream, request):
                all(_write(stream, frame) for frame in call.upload_frames())
            reply = _read_reply(stream, call)
        except BaseException:
            stream.close()
            raise
        self._connections.give_back(stream, call, reply)
        for event in call.closing_events:
            assert call.on_event
            call.on_event(*event)
        return call.parse(outcome(reply))


def _write(stream: socket.socket, data: bytes) -> bool:
    """A daemon that refuses an upload hangs up, and its reason is then waiting to be read."""
    try:
        stream.sendall(data, socket.MSG_NOSIGNAL)
    except ConnectionError:
        return False
    except TimeoutError:
        raise went_away() from None
    return True


def _read_reply(stream: socket.socket, call: Call[Any]) -> list[Any]:
    buffer = bytearray()
    while True:
        while (body := wire.take_frame(buffer)) is None:
            try:
                data = stream.recv(wire.BLOCK_BYTES)
            except OSError:
                data = b""
            if not data:
                raise went_away()
            buffer += data
        message: list[Any] = wire.unpack(body)
        if message[0] in (wire.RESULT, wire.ERROR):
            return message
        if message[0] == wire.EVENT and call.on_event:
            call.on_event(*message[1:])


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
    """Connects to `url`, else to VMPOOL_URL, else to the local daemon, which it starts if need be."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._transport = Transport(url, token, may_start=True)

    status = _method(calls.status)
    run_code = _method(calls.run_once)
    create = _giving(Sandbox, calls.create)
    get = _giving(Sandbox, calls.get)
    list_snapshots = _method(calls.list_snapshots)
    get_snapshot = _method(calls.get_snapshot)
    remove_snapshot = _method(calls.remove_snapshot)

    def list(self) -> builtins.list[Sandbox]:
        return [Sandbox(self, info) for info in self._transport.send(raw("list"))]

    def close(self) -> None:
        """Closes the connections. Sandboxes stay until they are killed or expire."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
