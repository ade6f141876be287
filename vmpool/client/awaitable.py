"""The client for asyncio. Cancelling a call stops its work in the sandbox."""

import asyncio
import builtins
import inspect
import socket
from collections.abc import Callable, Coroutine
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


async def deliver(call: Call[Any], stream: str, data: Any) -> None:
    """Passes an event on. The callback may be a coroutine function."""
    if call.on_event and inspect.isawaitable(pending := call.on_event(stream, data)):
        await pending


class AsyncTransport:
    def __init__(self, url: str | None = None, token: str | None = None, may_start: bool = False) -> None:
        self.connections = Connections(url, token, may_start, timeout_s=0)
        self._locating = asyncio.Lock()

    async def open(self) -> None:
        async with self._locating:
            if not self.connections.located:
                await asyncio.to_thread(self.connections.locate)

    async def send(self, call: Call[T]) -> T:
        request = call.request(self.connections.token)
        if not self.connections.located:
            await self.open()
        stream = self.connections.take()
        try:
            if await _write(stream, request):
                for frame in call.upload_frames():
                    if not await _write(stream, frame):
                        break
            reply = await _read_reply(stream, call)
        except BaseException:
            # Ends the call at once, even while the loop still holds on to the descriptor.
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)
            stream.close()
            raise
        self.connections.give_back(stream, call, reply)
        for event in call.closing_events:
            await deliver(call, *event)
        return call.parse(outcome(reply))


async def _write(stream: socket.socket, data: bytes) -> bool:
    """A daemon that refuses an upload hangs up, and its reason is then waiting to be read."""
    try:
        async with asyncio.timeout(SILENCE_S):
            await asyncio.get_running_loop().sock_sendall(stream, data)
    except ConnectionError:
        return False
    except TimeoutError:
        raise went_away() from None
    return True


async def _read_reply(stream: socket.socket, call: Call[Any]) -> list[Any]:
    buffer = bytearray()
    while True:
        while (body := wire.take_frame(buffer)) is None:
            try:
                async with asyncio.timeout(SILENCE_S):
                    data = await asyncio.get_running_loop().sock_recv(stream, wire.BLOCK_BYTES)
            except OSError:
                data = b""
            if not data:
                raise went_away()
            buffer += data
        message: list[Any] = wire.unpack(body)
        if message[0] in (wire.RESULT, wire.ERROR):
            return message
        if message[0] == wire.EVENT:
            await deliver(call, *message[1:])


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

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._transport = AsyncTransport(url, token, may_start=True)

    status = _method(calls.status)
    run_code = _method(calls.run_once)
    create = _giving(AsyncSandbox, calls.create)
    get = _giving(AsyncSandbox, calls.get)
    list_snapshots = _method(calls.list_snapshots)
    get_snapshot = _method(calls.get_snapshot)
    remove_snapshot = _method(calls.remove_snapshot)

    async def list(self) -> builtins.list[AsyncSandbox]:
        return [AsyncSandbox(self, info) for info in await self._transport.send(raw("list"))]

    async def close(self) -> None:
        self._transport.connections.close()

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
