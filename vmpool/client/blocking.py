"""The client for ordinary code. It is safe to share between threads."""

import builtins
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from vmpool.client import calls, directories, file_calls, image_calls, job_calls
from vmpool.client.call import Call, Steps, outcome
from vmpool.client.connections import SILENCE_S, Connections, Stream, UnixStream, fell_silent
from vmpool.client.locate import connect, locate
from vmpool.client.methods import document, name_methods
from vmpool.client.programs import Program
from vmpool.client.results import ProgramResult
from vmpool.client.retry import Interrupted, RetryState
from vmpool.errors import DaemonUnavailable, NotAllowed, SandboxGone
from vmpool.rpc import wire

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H")

_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)


class _Stream(Stream, Protocol):
    def write(self, data: bytes) -> bool:
        """Sends bytes. Returns False if the daemon hung up, as it does to refuse an upload.

        The daemon's reason may still be there to read.
        """

    def read(self) -> bytes:
        """Returns the next bytes, or none once the connection has ended."""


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
    """Sends calls to a daemon, and retries them across broken connections."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        may_start: bool = False,
        reconnect_s: float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        connections = Connections[_Stream](url, token, reconnect_s, ca_file)
        self._connections = connections
        self.close = connections.close
        self.has_lost_a_tie = connections.has_lost_a_tie
        self.is_remote = connections.is_remote
        self.settings = connections.url, connections.token, may_start, reconnect_s, ca_file
        if self.is_remote:
            connections.add_first(self._open())
        else:
            connections.path, first = locate(connections.url, may_start, connections.reconnect_s)
            connections.add_first(_Socket(first, SILENCE_S))

    def send(self, call: Call[T]) -> T:
        """Sends a call and returns its result, or raises the daemon's error."""
        connections = self._connections
        retry = RetryState(call, connections.token, connections.reconnect_s)
        reply = None
        while reply is None:
            try:
                stream = connections.take_idle() or self._open()
            except (DaemonUnavailable, NotAllowed) as problem:
                time.sleep(retry.pause_after(problem, connections.daemon_may_return()))
                continue
            try:
                reply = self._try(stream, call, retry)
            except Interrupted as problem:
                time.sleep(retry.pause_after(problem, connections.daemon_may_return()))
        for event in call.closing_events:
            assert call.on_event
            call.on_event(*event)
        return call.parse(outcome(reply))

    def run(self, steps: Steps[None]) -> None:
        """Sends each call of a piece of work."""
        with closing(steps), suppress(StopIteration):
            result = None
            while True:
                result = self.send(steps.send(result))

    def _try(self, stream: _Stream, call: Call[Any], retry: RetryState) -> list[Any]:
        try:
            if stream.write(retry.request()):
                for frame in call.upload_frames():
                    if not stream.write(frame):
                        break
            reply = _read_reply(stream, call, retry)
            retry.check(reply)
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

        return WebSocketStream(connections.url or "", connections.token, connections.ca_file)


def _read_reply(stream: _Stream, call: Call[Any], retry: RetryState) -> list[Any]:
    buffer = bytearray()
    while True:
        while not wire.has_frame(buffer):
            if not (data := stream.read()):
                raise Interrupted
            buffer += data
        message: list[Any] = wire.take_message(buffer)
        if message[0] in (wire.RESULT, wire.ERROR):
            return message
        if message[0] == wire.EVENT and call.on_event:
            call.on_event(*retry.event(message))


def _method(describe: Callable[Concatenate[Any, P], Call[T]]) -> Callable[Concatenate[Any, P], T]:
    """Makes a method that sends the call which `describe` builds, and returns its result."""

    def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        result: T = self._transport.send(describe(self, *arguments, **options))
        return result

    document(method, describe)
    return method


def _steps_method(
    describe: Callable[Concatenate[Any, P], Steps[None]],
) -> Callable[Concatenate[Any, P], None]:
    """Makes a method that runs the steps which `describe` gives."""

    def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> None:
        self._transport.run(describe(self, *arguments, **options))

    document(method, describe)
    return method


def _handle_method(
    handle: Callable[[Any, T], H], describe: Callable[Concatenate[Any, P], Call[T]]
) -> Callable[Concatenate[Any, P], H]:
    """Makes a method like `_method`'s, which wraps the result in a `handle` such as a sandbox or a job."""

    def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> H:
        return handle(self, self._transport.send(describe(self, *arguments, **options)))

    document(method, describe, returns=handle)
    return method


@name_methods
class _JobHandle(calls.JobState):
    def __init__(self, box: "Sandbox", info: calls.Info) -> None:
        super().__init__(box.id, info)
        self._transport = box._transport

    stop = _method(job_calls.stop_job)


@name_methods
class Job(_JobHandle):
    """A job is a command or a cell that runs in the background.

    `Sandbox.start`, `Sandbox.start_code` and `Sandbox.jobs` return jobs.
    """

    read = _method(job_calls.read_job)
    wait = _method(job_calls.wait_for_job)
    write = _method(job_calls.write_to_job)
    signal = _method(job_calls.signal_job)
    resize = _method(job_calls.resize_job)


@name_methods
class Watch(_JobHandle):
    """A watch records the changes in a directory until it is stopped.

    `Sandbox.watch` returns one. Leaving a `with` block stops it.
    """

    read = _method(job_calls.read_events)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(SandboxGone):
            self.stop()


@name_methods
class Sandbox(calls.SandboxState):
    """A sandbox is an isolated Linux machine that keeps its variables and files between calls.

    `Client.create`, `Client.get` and `Client.list` return sandboxes. Leaving a `with` block kills the
    sandbox, unless you have paused it. A relative path starts at the sandbox's working directory, which is
    `/home/user` in the built-in templates.
    """

    def __init__(self, owner: "Client | Sandbox", info: calls.Info) -> None:
        super().__init__(info)
        self._transport: Transport = owner._transport

    run_code = _method(calls.run_code)
    run_command = _method(calls.run_command)
    start = _handle_method(Job, calls.start)
    start_code = _handle_method(Job, calls.start_code)
    close_context = _method(calls.close_context)
    read_file = _method(file_calls.read_file)
    download = _method(file_calls.download)
    write_file = _method(file_calls.write_file)
    upload_directory = _steps_method(directories.upload_directory)
    download_directory = _steps_method(directories.download_directory)
    list_files = _method(file_calls.list_files)
    stat = _method(file_calls.stat)
    make_directory = _method(file_calls.make_directory)
    make_symlink = _method(file_calls.make_symlink)
    move = _method(file_calls.move)
    remove = _method(file_calls.remove)
    watch = _handle_method(Watch, file_calls.watch)
    set_network = _method(calls.set_network)
    url = _method(calls.url)
    revoke_url = _method(calls.revoke_url)
    pause = _method(calls.pause)
    resume = _method(calls.resume)
    snapshot = _method(calls.snapshot)
    extend = _method(calls.extend)
    kill = _method(calls.kill)

    def fork(self, count: int = 1) -> "list[Sandbox]":
        """Makes `count` independent copies of the sandbox, with its variables, files and processes.

        If one copy cannot start, the call fails and none is left.
        """
        copies = self._transport.send(calls.fork(self, count))
        return [Sandbox(self, info) for info in copies]

    def jobs(self) -> list[Job]:
        """Lists the background commands and cells that are running, and the latest that have ended."""
        found = self._transport.send(calls.list_jobs(self))
        return [Job(self, info) for info in found]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(SandboxGone, DaemonUnavailable):
            self._transport.send(calls.leave(self))


@name_methods
class Client:
    """A client connects to a vmpool daemon, and creates and finds its sandboxes.

    Threads and forked processes may share one client. Leaving a `with` block closes it.

    Args:
        url: The daemon's address, as `unix:///path` or `https://HOST:PORT`. The default is `VMPOOL_URL`, or
            else the local daemon, which the client starts if none is running.
        token: The token to act as. The default is `VMPOOL_TOKEN`. A remote daemon requires one.
        ca_file: A PEM file of the authorities to trust for `https`. The default is `VMPOOL_CA_FILE`, or else
            the system's.
        reconnect_s: How long a call waits for a restarting daemon. The default is 30 seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        *,
        reconnect_s: float | None = None,
    ) -> None:
        self._transport = Transport(url, token, may_start=True, reconnect_s=reconnect_s, ca_file=ca_file)

    status = _method(calls.status)
    run_code = _method(calls.run_once)
    create = _handle_method(Sandbox, calls.create)
    get = _handle_method(Sandbox, calls.get)
    list_snapshots = _method(calls.list_snapshots)
    get_snapshot = _method(calls.get_snapshot)
    remove_snapshot = _method(calls.remove_snapshot)
    build_template = _method(image_calls.build_template)
    list_templates = _method(image_calls.list_templates)
    remove_template = _method(image_calls.remove_template)
    create_volume = _method(image_calls.create_volume)
    list_volumes = _method(image_calls.list_volumes)
    remove_volume = _method(image_calls.remove_volume)
    create_token = _method(calls.create_token)
    revoke_token = _method(calls.revoke_token)

    def list(
        self, *, tenant: str | None = None, labels: dict[str, str] | None = None
    ) -> builtins.list[Sandbox]:
        """Lists the caller's sandboxes, or only those that have this tenant and all of these labels."""
        found = self._transport.send(calls.list_sandboxes(tenant, labels))
        return [Sandbox(self, info) for info in found]

    def run_batch(
        self,
        programs: Iterable[Program | str],
        pool: str | None = None,
        isolation: str = "sandbox",
        concurrency: int | None = None,
        *,
        labels: dict[str, str] | None = None,
        max_output_bytes: int | None = None,
    ) -> Iterator[ProgramResult]:
        """Runs many programs side by side, and yields their results in the same order.

        A program that fails, or that cannot be run, does not raise an exception: see its result. Leaving the
        loop stops the programs that still run.

        Args:
            programs: A string stands for `Program(code)`. A thread reads them only as far as needed.
            pool: The pool to take the sandboxes from. Leave it out for the default pool.
            isolation: With `"sandbox"`, each program gets a fresh sandbox. With `"process"`, it gets a fresh
                process in a sandbox that serves only this batch, which is much cheaper and protects less.
            concurrency: How many to run at once. The default keeps the daemon's or the cluster's CPUs busy.
            labels: Labels for the batch's sandboxes, by which the audit log finds them.
            max_output_bytes: How much of each stream a result keeps. The default is 8 MiB.
        """
        # These need asyncio, which is slow to import.
        from vmpool.client.awaitable import AsyncTransport
        from vmpool.client.batch import Batch, blocking_results_of
        from vmpool.client.batch_runner import BatchOptions

        options = BatchOptions(pool, isolation, concurrency, labels, max_output_bytes)
        return blocking_results_of(
            Batch(partial(AsyncTransport, *self._transport.settings), programs, options)
        )

    def close(self) -> None:
        """Closes the client's connections. Its sandboxes stay until they are killed."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
