"""Finds each program of a batch a sandbox, and waits out a host that has no room."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from vmpool import deadlines, errors
from vmpool.client.call import Call, raw
from vmpool.client.calls import SandboxAddress, leave
from vmpool.client.programs import run_program, unjudged
from vmpool.client.results import ProgramResult
from vmpool.errors import AtCapacity, BadRequest, CallLost, HostError, SandboxGone, VmpoolError

T = TypeVar("T")

_PATIENCE_S = 120 * deadlines.SCALE
"""How long a batch may be refused while none of its programs runs."""
_MAX_FRESH_SANDBOXES = 3
"""For one program, if each ends before the program has begun."""


class Transport(Protocol):
    """Sends calls over connections of its own."""

    async def send(self, call: Call[T]) -> T:
        """Makes a call."""

    @property
    def close(self) -> Callable[[], None]:
        """Closes the connections."""

    @property
    def has_lost_a_tie(self) -> Callable[[], bool]:
        """Says whether a connection that kept a sandbox alive has ended."""


class BatchOptions(NamedTuple):
    """Holds the arguments of `run_batch` that apply to every program."""

    pool: str | None
    isolation: str
    concurrency: int | None
    labels: dict[str, str] | None
    max_output_bytes: int | None

    def check(self) -> None:
        """Raises for what the daemon is never shown."""
        if self.isolation not in ("sandbox", "process"):
            raise BadRequest('Bad isolation: it must be "sandbox" or "process".')
        if not (self.concurrency is None or (isinstance(self.concurrency, int) and self.concurrency > 0)):
            raise BadRequest("Bad concurrency: it must be a whole number from 1 up.")


class _Worker(NamedTuple):
    """Names a sandbox that serves only this batch, and ends with its transport."""

    transport: Transport
    sandbox: str

    async def close(self) -> None:
        """Ends the sandbox, which a restart of the daemon may have untied."""
        try:
            if self.transport.has_lost_a_tie():
                with suppress(VmpoolError, TimeoutError):
                    async with asyncio.timeout(deadlines.LINGER_S):
                        await self.transport.send(leave(SandboxAddress(self.sandbox)))
        finally:
            self.transport.close()


class BatchRunner:
    """Runs single programs, any number at once."""

    def __init__(self, connect: Callable[[], Transport], options: BatchOptions) -> None:
        self._connect = connect
        self._options = options
        self._shared = connect()
        self._idle: list[_Worker] = []
        self._one_has_ended = asyncio.Event()
        self._calls = 0
        self._moved_at = time.monotonic()

    async def plan(self) -> int:
        """Checks the options with the daemon, and returns how many programs to run at once."""
        options = self._options
        wanted = {
            "pool": options.pool,
            "labels": options.labels,
            "max_output_bytes": options.max_output_bytes,
        }
        nodes = await self._shared.send(raw("batch.plan", isolation=options.isolation, **wanted))
        if not (busy := sum(node["busy"] for node in nodes)):
            raise errors.from_wire(nodes[0]["refusal"])
        # With fresh sandboxes, half of the programs wait for a restore.
        return options.concurrency or (busy if options.isolation == "process" else 2 * busy)

    async def run(self, entry: object) -> ProgramResult:
        """Returns a program's result. It raises only what would befall every other program too."""
        losses = 0
        self._moved_at = time.monotonic()
        while True:
            needs_a_sandbox = not self._idle
            try:
                return await self._try(entry)
            except AtCapacity as refusal:
                # One of the batch's own may have come free meanwhile.
                if not (needs_a_sandbox and self._idle):
                    await self._wait_for_room(refusal)
            except SandboxGone as error:
                losses += needs_a_sandbox
                # A lost node may have begun the program, and none is ever run twice.
                if losses == _MAX_FRESH_SANDBOXES or error.reason == "node_lost":
                    return unjudged(error)
            except (BadRequest, CallLost, HostError) as error:
                return unjudged(error)

    async def close(self) -> None:
        """Ends the batch's sandboxes. No program may be running."""
        self._shared.close()
        idle, self._idle = self._idle, []
        await asyncio.gather(*(worker.close() for worker in idle))

    async def _try(self, entry: object) -> ProgramResult:
        options = self._options
        call = run_program(entry, max_output_bytes=options.max_output_bytes)
        if options.isolation == "sandbox":
            call.parameters |= self._claim()
            return (await self._send(self._shared, call))[0]
        worker = self._idle.pop() if self._idle else await self._open_worker()
        call.parameters["sandbox"] = worker.sandbox
        is_reusable = False
        try:
            result, is_reusable = await self._send(worker.transport, call)
        except AtCapacity:
            is_reusable = True
            raise
        finally:
            if is_reusable:
                self._idle.append(worker)
            else:
                await worker.close()
        return result

    def _claim(self) -> dict[str, Any]:
        claim = {"pool": self._options.pool, "labels": self._options.labels}
        return {name: value for name, value in claim.items() if value is not None}

    async def _open_worker(self) -> _Worker:
        transport = self._connect()
        try:
            made = await transport.send(raw("create", tied=True, once=True, **self._claim()))
        except BaseException as error:
            transport.close()
            if isinstance(error, CallLost):
                raise SandboxGone(str(error), "lost") from None
            raise
        return _Worker(transport, made["id"])

    async def _send(self, transport: Transport, call: Call[T]) -> T:
        self._calls += 1
        try:
            result = await transport.send(call)
        finally:
            self._calls -= 1
        self._moved_at = time.monotonic()
        ended, self._one_has_ended = self._one_has_ended, asyncio.Event()
        ended.set()
        return result

    async def _wait_for_room(self, refusal: AtCapacity) -> None:
        if not self._calls and time.monotonic() - self._moved_at > _PATIENCE_S:
            raise refusal
        if refusal.reason == "rate":
            await asyncio.sleep(refusal.retry_after_s)
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(refusal.retry_after_s):
                    await self._one_has_ended.wait()
