"""A claimed guest: its lease, its clocks, and the calls to its agent."""

import asyncio
import errno
import time
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from vmpool.agent.link import OnOutput
from vmpool.agent.replies import Failure, Reply, parse
from vmpool.agent.ticket import Ticket
from vmpool.errors import BadRequest, FileError, HostError, NoSuchUser, NotFound, VmpoolError, call_lost
from vmpool.pool.guest import Guest
from vmpool.service.lease import Lease
from vmpool.text import printable

T = TypeVar("T")
R = TypeVar("R", bound=Reply)


class Sandbox:
    """Calls `on_end(reason, detail)` when its guest fails, or after `set_clock` when its time is up."""

    def __init__(self, lease: Lease, guest: Guest, on_end: Callable[["Sandbox", str, str], object]) -> None:
        self.lease = lease
        self.guest = guest
        self.news: list[str] = []
        """For the notes of its next result."""
        self.samples: list[dict[str, Any]] = []
        """Of its use, as far as callers asked for them."""
        self._on_end = on_end
        self._users = 0
        self._idle_since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        guest.on_failure = self._end

    def hold(self) -> None:
        """Keeps the sandbox from counting as idle until `release`."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self._idle_since = time.monotonic()

    @contextmanager
    def held(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self.release()

    @property
    def in_use(self) -> bool:
        return self._users > 0

    async def exclusively(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """For work on the machine itself, such as a save."""
        try:
            with self.held():
                return await self.guest.exclusively(work)
        finally:
            self.guest.rest_when_idle()

    def rest_when_idle(self) -> None:
        if not self.lease.once:
            self.guest.rest_when_idle()

    def restart_idle_clock(self) -> None:
        self._idle_since = time.monotonic()
        self.set_clock()

    def note_visit(self) -> None:
        """Traffic to a URL counts as use."""
        self._idle_since = time.monotonic()
        self.guest.wake()
        self.guest.rest_when_idle()

    def expect_a_call(self) -> None:
        """Brings the agent out of its sleep while the caller is still preparing the call."""
        if not self.guest.ended:
            self.note_visit()
            self.guest.link.nudge()

    def stop_clock(self) -> None:
        if self._timer:
            self._timer.cancel()

    def set_clock(self) -> None:
        """One timer serves both limits, and calls never touch it: it looks again when it fires."""
        self.stop_clock()
        self._timer = asyncio.get_running_loop().call_later(
            max(0.001, min(self._time_left())), self._check_clock
        )

    async def call(
        self,
        reply_type: type[R],
        kind: str,
        arguments: dict[str, Any],
        data: bytes = b"",
        more_data: AsyncIterable[bytes] | None = None,
        on_output: OnOutput | None = None,
        ticket: Ticket | None = None,
    ) -> R:
        self.guest.wake()
        self.hold()
        if self.lease.wants_sudo:
            arguments["wants_sudo"] = True
        try:
            result = await self.guest.link.call(kind, arguments, data, more_data, on_output, ticket)
        finally:
            self.release()
            self.rest_when_idle()
        if "failure" in result:
            raise self._explain(parse(Failure, result, self.guest.link), kind, arguments)
        return parse(reply_type, result, self.guest.link)

    def _explain(self, failure: Failure, kind: str, arguments: dict[str, Any]) -> VmpoolError:
        if failure.failure == "unknown_operation":
            return call_lost("The connection broke, and the sandbox no longer has the call's result")
        message = printable(failure.message)
        if failure.failure == "timeout":
            message = f"The call made no progress for {arguments['timeout_s']:g} s, and was stopped"
        if failure.failure == "bug":
            return HostError(
                f"The sandbox's agent failed in {kind}: {message}. Try again, or use a new sandbox."
            )
        path = arguments.get("work", arguments).get("path")
        if path is None or failure.failure == "refused":
            return {"missing": NotFound, "user": NoSuchUser}.get(failure.cause, BadRequest)(message)
        if message.startswith("No space left"):
            message += f" (the sandbox's disk holds {self.lease.disk_mib} MiB; remove files to make room)"
        return FileError(f"{printable(path)}: {message}.", failure.errno or errno.ETIMEDOUT)

    def _time_left(self) -> tuple[float, float]:
        """Of its life, and of its term or else its idle time."""
        idle_s = 0 if self._users else time.monotonic() - self._idle_since
        lease, now = self.lease, time.time()
        if lease.deadline is not None:
            return lease.expires_at - now, lease.deadline - now
        return lease.expires_at - now, max(lease.idle_timeout_s - idle_s, lease.idle_not_before - now)

    def _check_clock(self) -> None:
        life_s, idle_s = self._time_left()
        if life_s <= 0:
            lifetime_s = round(self.lease.lifetime_s, 1)
            self._end("lifetime", f"it reached the end of its lifetime of {lifetime_s:g} s")
        elif idle_s <= 0 and self.lease.deadline is not None:
            self._end("term", f"it reached the end of its time-out of {self.lease.term_s:g} s")
        elif idle_s <= 0:
            self._end("idle", f"it expired after {self.lease.idle_timeout_s:g} s without a call")
        else:
            self.set_clock()

    def _end(self, reason: str, detail: str) -> None:
        if reason == "out_of_memory":
            detail += f" (its limit was {self.lease.memory_mib} MiB)"
        self._on_end(self, reason, detail)
