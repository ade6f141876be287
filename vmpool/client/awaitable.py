"""The client for asyncio. Cancelling a call stops its work in the sandbox."""

import asyncio
import builtins
import inspect
import socket
from collections.abc import Callable, Coroutine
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


async def deliver(call: Call[Any], stream: str, data: Any) -> None:
    """Passes an event on. The callback may be a coroutine function."""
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
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        may_start: bool = False,
        reconnect_s: float | None = None,
    ) -> None:
        self._connections = Connections[_Stream](url, token, reconnect_s)
        self.close = self._connections.close
        self._may_start = may_start
        self._opening = asyncio.Lock()

    async def open(self) -> None:
        connections = self._connections
        async with self._opening:
            if connections.was_reached:
                return
            if connections.is_remote:
                connections.add_first(await self._open())
                return
            place = (connections.url, self._may_start, connections.reconnect_s)
            connections.path, first = await asyncio.to_thread(locate, *place)
            connections.add_first(_Socket(first, 0))

    async def send(self, call: Call[T]) -> T:
        connections, reply = self._connections, None
        if not connections.was_reached:
            await self.open()
        tries = Tries(call, connections.token, connections.reconnect_s)
        while reply is None:
            try:
                stream = connections.take_idle() or await self._open()
            except (DaemonUnavailable, NotAllowed) as problem:
                await asyncio.sleep(tries.pause_after(problem, connections.daemon_may_return()))
                continue
            try:
                reply = await self._try(stream, call, tries)
            except Interrupted as problem:
                await asyncio.sleep(tries.pause_after(problem, connections.daemon_may_return()))
        for event in call.closing_events:
            await deliver(call, *event)
        return call.parse(outcome(reply))

    async def _try(self, stream: _Stream, call: Call[Any], tries: Tries) -> list[Any]:
        try:
            if await _patiently(stream.write(tries.request())):
                for frame in call.upload_frames():
                    if not await _patiently(stream.write(frame)):
                        break
            tries.check(reply := await _read_reply(stream, call, tries))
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

        return await AsyncWebSocketStream.open(connections.url or "", connections.token)


async def _patiently(step: Coroutine[Any, Any, T]) -> T:
    try:
        async with asyncio.timeout(SILENCE_S):
            return await step
    except TimeoutError:
        raise fell_silent() from None


async def _read_reply(stream: _Stream, call: Call[Any], tries: Tries) -> list[Any]:
    buffer = bytearray()
    while True:
        while (body := wire.take_frame(buffer)) is None:
            if not (data := await _patiently(stream.read())):
                raise Interrupted
            buffer += data
        message: list[Any] = wire.unpack(body)
        if message[0] in (wire.RESULT, wire.ERROR):
            return message
        if message[0] == wire.EVENT:
            await deliver(call, *tries.event(message))


def _method(
    describe: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    return _giving(lambda _, result: result, describe)


def _giving(
    wrap: Callable[[Any, T], H], describe: Callable[Concatenate[Any, P], Call[T]]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, H]]:
    @wraps(describe)
    async def method(self: Any, /, *arguments: P.args, **options: P.kwargs) -> H:
        return wrap(self, await self._transport.send(describe(self, *arguments, **options)))

    return method


class _AsyncJobHandle(calls.JobState):
    def __init__(self, box: "AsyncSandbox", info: calls.Info) -> None:
        super().__init__(box.id, info)
        self._transport = box._transport

    stop = _method(job_calls.stop_job)


class AsyncJob(_AsyncJobHandle):
    """`Job`, with `await`."""

    read = _method(job_calls.read_job)
    wait = _method(job_calls.wait_for_job)
    write = _method(job_calls.write_to_job)
    signal = _method(job_calls.signal_job)
    resize = _method(job_calls.resize_job)


class AsyncWatch(_AsyncJobHandle):
    """`Watch`, with `await`."""

    read = _method(job_calls.read_events)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(SandboxGone):
            await self.stop()


class AsyncSandbox(calls.SandboxState):
    """`Sandbox`, with `await`."""

    def __init__(self, owner: "AsyncClient | AsyncSandbox", info: calls.Info) -> None:
        super().__init__(info)
        self._transport: AsyncTransport = owner._transport

    run_code = _method(calls.run_code)
    run_command = _method(calls.run_command)
    start = _giving(AsyncJob, calls.start)
    start_code = _giving(AsyncJob, calls.start_code)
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
    watch = _giving(AsyncWatch, file_calls.watch)
    set_network = _method(calls.set_network)
    url = _method(calls.url)
    revoke_url = _method(calls.revoke_url)
    pause = _method(calls.pause)
    resume = _method(calls.resume)
    snapshot = _method(calls.snapshot)
    extend = _method(calls.extend)
    kill = _method(calls.kill)

    async def fork(self, count: int = 1) -> "list[AsyncSandbox]":
        """Gives independent copies, with this one's variables, files and processes: all of them or none."""
        return [
            AsyncSandbox(self, info)
            for info in await self._transport.send(raw("fork", sandbox=self.id, count=count))
        ]

    async def jobs(self) -> list[AsyncJob]:
        found = await self._transport.send(raw("job.list", sandbox=self.id))
        return [AsyncJob(self, info) for info in found if info["kind"] != "watch"]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(SandboxGone, DaemonUnavailable):
            await self.kill()


class AsyncClient:
    """`Client`, with `await`. It connects on entry or at its first call."""

    def __init__(
        self, url: str | None = None, token: str | None = None, *, reconnect_s: float | None = None
    ) -> None:
        self._transport = AsyncTransport(url, token, True, reconnect_s)

    status = _method(calls.status)
    run_code = _method(calls.run_once)
    create = _giving(AsyncSandbox, calls.create)
    get = _giving(AsyncSandbox, calls.get)
    list_snapshots = _method(calls.list_snapshots)
    get_snapshot = _method(calls.get_snapshot)
    remove_snapshot = _method(calls.remove_snapshot)
    create_token = _method(calls.create_token)
    revoke_token = _method(calls.revoke_token)

    async def list(
        self, *, tenant: str | None = None, labels: dict[str, str] | None = None
    ) -> builtins.list[AsyncSandbox]:
        found = await self._transport.send(raw("list", tenant=tenant, labels=labels))
        return [AsyncSandbox(self, info) for info in found]

    async def close(self) -> None:
        self._transport.close()

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
