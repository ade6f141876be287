"""The client for asyncio. Cancelling a call stops its work in the sandbox."""

import asyncio
import builtins
import inspect
import os
import socket
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

from vmpool.client import calls, directories, file_calls, image_calls, job_calls
from vmpool.client.batch import Batch, results_of
from vmpool.client.batch_runner import BatchOptions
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


async def deliver(call: Call[Any], stream: str, data: Any) -> None:
    """Passes an event to the call's callback, which may be a coroutine function."""
    if call.on_event and inspect.isawaitable(pending := call.on_event(stream, data)):
        await pending


class _Stream(Stream, Protocol):
    async def write(self, data: bytes) -> bool: ...

    async def read(self) -> bytes: ...


class _Socket(UnixStream):
    async def write(self, data: bytes) -> bool:
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self.socket, data)
            return True
        return False

    async def read(self) -> bytes:
        with suppress(OSError):
            return await asyncio.get_running_loop().sock_recv(self.socket, wire.BLOCK_BYTES)
        return b""

    def close(self) -> None:
        # Ends the call at once, even while the loop still holds on to the descriptor.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


class AsyncTransport:
    """Sends calls to a daemon, and retries them across broken connections."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        may_start: bool = False,
        reconnect_s: float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connections = Connections[_Stream](url, token, reconnect_s, ca_file)
        self.close = self._connections.close
        self.has_lost_a_tie = self._connections.has_lost_a_tie
        self.settings = self._connections.url, self._connections.token, may_start, reconnect_s, ca_file
        self._may_start = may_start
        self._openings: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    async def open(self) -> None:
        """Finds the daemon and opens the first connection, unless that has been done."""
        connections = self._connections
        async with self._openings.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if connections.was_reached:
                return
            if connections.is_remote:
                connections.add_first(await self._open())
                return
            connections.path, first = await asyncio.to_thread(
                locate, connections.url, self._may_start, connections.reconnect_s
            )
            connections.add_first(_Socket(first, 0))

    async def send(self, call: Call[T]) -> T:
        """Sends a call and returns its result, or raises the daemon's error."""
        connections = self._connections
        if not connections.was_reached:
            await self.open()
        retry = RetryState(call, connections.token, connections.reconnect_s)
        reply = None
        while reply is None:
            try:
                stream = connections.take_idle() or await self._open()
            except (DaemonUnavailable, NotAllowed) as problem:
                await asyncio.sleep(retry.pause_after(problem, connections.daemon_may_return()))
                continue
            try:
                reply = await self._try(stream, call, retry)
            except Interrupted as problem:
                await asyncio.sleep(retry.pause_after(problem, connections.daemon_may_return()))
        for event in call.closing_events:
            await deliver(call, *event)
        return call.parse(outcome(reply))

    async def run(self, steps: Steps[None]) -> None:
        """Sends each call of a piece of work."""
        with closing(steps), suppress(StopIteration):
            result = None
            while True:
                result = await self.send(steps.send(result))

    async def _try(self, stream: _Stream, call: Call[Any], retry: RetryState) -> list[Any]:
        try:
            if await _unless_silent(stream.write(retry.request())):
                for frame in call.upload_frames():
                    if not await _unless_silent(stream.write(frame)):
                        break
            reply = await _read_reply(stream, call, retry)
            retry.check(reply)
        except BaseException:
            stream.close()
            raise
        self._connections.give_back(stream, call, reply)
        return reply

    async def _open(self) -> _Stream:
        connections = self._connections
        if connections.path:
            return _Socket(connect(connections.path), 0)
        from vmpool.client.remote import AsyncWebSocketStream

        return await AsyncWebSocketStream.open(connections.url or "", connections.token, connections.ca_file)


async def _unless_silent(step: Coroutine[Any, Any, T]) -> T:
    """Awaits one read or write, and raises `CallLost` if the daemon stays silent for too long."""
    try:
        async with asyncio.timeout(SILENCE_S):
            return await step
    except TimeoutError:
        raise fell_silent() from None


async def _read_reply(stream: _Stream, call: Call[Any], retry: RetryState) -> list[Any]:
    buffer = bytearray()
    while True:
        while not wire.has_frame(buffer):
            if not (data := await _unless_silent(stream.read())):
                raise Interrupted
            buffer += data
        message: list[Any] = wire.take_message(buffer)
        if message[0] in (wire.RESULT, wire.ERROR):
            return message
        if message[0] == wire.EVENT:
            await deliver(call, *retry.event(message))


def _method(
    describe: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Makes a method that sends the call which `describe` builds, and returns its result."""

    async def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        result: T = await self._transport.send(describe(self, *arguments, **options))
        return result

    document(method, describe)
    return method


def _steps_method(
    describe: Callable[Concatenate[Any, P], Steps[None]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, None]]:
    """Makes a method that runs the steps which `describe` gives."""

    async def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> None:
        await self._transport.run(describe(self, *arguments, **options))

    document(method, describe)
    return method


def _handle_method(
    handle: Callable[[Any, T], H], describe: Callable[Concatenate[Any, P], Call[T]]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, H]]:
    """Makes a method like `_method`'s, which wraps the result in a `handle` such as a sandbox or a job."""

    async def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> H:
        return handle(self, await self._transport.send(describe(self, *arguments, **options)))

    document(method, describe, returns=handle)
    return method


@name_methods
class _AsyncJobHandle(calls.JobState):
    def __init__(self, box: "AsyncSandbox", info: calls.Info) -> None:
        super().__init__(box.id, info)
        self._transport = box._transport

    stop = _method(job_calls.stop_job)


@name_methods
class AsyncJob(_AsyncJobHandle):
    """This is the asyncio form of `Job`: a command or a cell that runs in the background."""

    read = _method(job_calls.read_job)
    wait = _method(job_calls.wait_for_job)
    write = _method(job_calls.write_to_job)
    signal = _method(job_calls.signal_job)
    resize = _method(job_calls.resize_job)


@name_methods
class AsyncWatch(_AsyncJobHandle):
    """This is the asyncio form of `Watch`. Leaving an `async with` block stops it."""

    read = _method(job_calls.read_events)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(SandboxGone):
            await self.stop()


@name_methods
class AsyncSandbox(calls.SandboxState):
    """This is the asyncio form of `Sandbox`. Leaving an `async with` block kills it, unless you paused it."""

    def __init__(self, owner: "AsyncClient | AsyncSandbox", info: calls.Info) -> None:
        super().__init__(info)
        self._transport: AsyncTransport = owner._transport

    run_code = _method(calls.run_code)
    run_command = _method(calls.run_command)
    start = _handle_method(AsyncJob, calls.start)
    start_code = _handle_method(AsyncJob, calls.start_code)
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
    watch = _handle_method(AsyncWatch, file_calls.watch)
    set_network = _method(calls.set_network)
    url = _method(calls.url)
    revoke_url = _method(calls.revoke_url)
    pause = _method(calls.pause)
    resume = _method(calls.resume)
    snapshot = _method(calls.snapshot)
    extend = _method(calls.extend)
    kill = _method(calls.kill)

    async def fork(self, count: int = 1) -> "list[AsyncSandbox]":
        """Makes `count` independent copies of the sandbox, with its variables, files and processes.

        If one copy cannot start, the call fails and none is left.
        """
        copies = await self._transport.send(calls.fork(self, count))
        return [AsyncSandbox(self, info) for info in copies]

    async def jobs(self) -> list[AsyncJob]:
        """Lists the background commands and cells that are running, and the latest that have ended."""
        found = await self._transport.send(calls.list_jobs(self))
        return [AsyncJob(self, info) for info in found]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(SandboxGone, DaemonUnavailable):
            await self._transport.send(calls.leave(self))


@name_methods
class AsyncClient:
    """This is the asyncio form of `Client`, and it takes the same arguments.

    It connects when an `async with` block begins, or at its first call. Cancelling a call stops its work in
    the sandbox. An `on_output` callback may be a coroutine function.
    Several event loops may share one client.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        *,
        reconnect_s: float | None = None,
    ) -> None:
        self._transport = AsyncTransport(url, token, may_start=True, reconnect_s=reconnect_s, ca_file=ca_file)

    status = _method(calls.status)
    run_code = _method(calls.run_once)
    create = _handle_method(AsyncSandbox, calls.create)
    get = _handle_method(AsyncSandbox, calls.get)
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

    async def list(
        self, *, tenant: str | None = None, labels: dict[str, str] | None = None
    ) -> builtins.list[AsyncSandbox]:
        """Lists the caller's sandboxes, or only those that have this tenant and all of these labels."""
        found = await self._transport.send(calls.list_sandboxes(tenant, labels))
        return [AsyncSandbox(self, info) for info in found]

    def run_batch(
        self,
        programs: Iterable[Program | str] | AsyncIterable[Program | str],
        pool: str | None = None,
        isolation: str = "sandbox",
        concurrency: int | None = None,
        *,
        labels: dict[str, str] | None = None,
        max_output_bytes: int | None = None,
    ) -> AsyncIterator[ProgramResult]:
        """Does as `Client.run_batch` does, for `async for`. `programs` may be asynchronous too."""
        options = BatchOptions(pool, isolation, concurrency, labels, max_output_bytes)
        return results_of(Batch(partial(AsyncTransport, *self._transport.settings), programs, options))

    async def close(self) -> None:
        """Closes the client's connections. Its sandboxes stay until they are killed."""
        self._transport.close()

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
