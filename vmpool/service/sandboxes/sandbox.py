"""Defines the sandbox and its states. docs/architecture.md has the diagram."""

import asyncio
import copy
import errno
import time
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from vmpool.agent.call_id import CallId
from vmpool.agent.link import OnOutput
from vmpool.agent.replies import Failure, Reply, parse
from vmpool.errors import (
    BadRequest,
    CallInterrupted,
    FileError,
    HostError,
    NoSuchUser,
    NotFound,
    SandboxGone,
    VmpoolError,
    call_lost,
)
from vmpool.guests.guest import Guest
from vmpool.saved.lease import Lease
from vmpool.saved.origin import Origin
from vmpool.saved.store import Saved
from vmpool.text import printable

T = TypeVar("T")
R = TypeVar("R", bound=Reply)

_MAX_NOTES = 8


@dataclass(frozen=True)
class Running:
    """The sandbox has a machine, and takes calls."""

    guest: Guest


@dataclass(frozen=True)
class Paused:
    """The sandbox is on disk, and has no process."""

    saved: Saved


@dataclass(frozen=True)
class Frozen:
    """The sandbox is quarantined and could not be saved. Its machine is stopped, and keeps its memory."""

    guest: Guest


@dataclass(frozen=True)
class Ended:
    """The sandbox is gone, or belongs to the next daemon."""

    error: VmpoolError


State = Running | Paused | Frozen | Ended


class Cause(NamedTuple):
    """Says why a sandbox is to end."""

    reason: str
    """As `SandboxGone.reason` has it."""
    detail: str
    """A clause for people, such as "it was killed on request"."""


def is_paused(sandbox_id: str) -> SandboxGone:
    """Returns the error for a call that needs a running sandbox and may not resume it."""
    return SandboxGone(f"Sandbox {sandbox_id} is paused. Connect to it to resume it.", "paused")


class Sandbox:
    """Stands for one sandbox from its claim to its end, across pauses.

    Only `SandboxManager` replaces `lease` and `state`. Either may change at any `await`, so read them anew.
    """

    def __init__(self, lease: Lease, origin: Origin, state: State) -> None:
        self.id = lease.id
        self.lease = lease
        self.origin = origin
        self.state = state
        self.lock = asyncio.Lock()
        """Is held while the state or the lease changes, and during a save."""
        self.timer: asyncio.TimerHandle | None = None
        self.retry_pause_at = 0.0
        self.was_used = False
        """Whether it has had a call or a visitor. After a user's pause, only a new call counts."""
        self.has_resumed = False
        self.is_confined = False
        """Whether it is known to be prepared for a batch's programs."""
        self.pending_notes: list[str] = []
        """For its next result."""
        self.samples: list[dict[str, Any]] = []
        """Of its use, as far as callers asked for them."""
        self._holds = 0
        self._idle_since = time.monotonic()

    @property
    def guest(self) -> Guest:
        """Gives the running guest, or raises the error that a call gets in any other state."""
        if isinstance(self.state, Running):
            return self.state.guest
        self.check_exists()
        self.lease.check_not_quarantined()
        raise is_paused(self.id)

    @property
    def resident(self) -> Guest | None:
        """Gives the guest that takes up the host's memory, whether it runs or is frozen."""
        return self.state.guest if isinstance(self.state, Running | Frozen) else None

    @property
    def is_paused(self) -> bool:
        return isinstance(self.state, Paused)

    @property
    def in_use(self) -> bool:
        return self._holds > 0

    @property
    def is_evictable(self) -> bool:
        """Tells whether it is paused by the daemon's own choice, and so may go when storage is full."""
        return self.is_paused and not (self.lease.paused_by_user or self.lease.quarantine)

    @property
    def looks_running(self) -> bool:
        """Tells whether it runs, or the daemon has paused it within the time-out that its owner gave it."""
        return not self.is_paused or (self.is_evictable and (self.lease.deadline or 0) > time.time())

    @property
    def is_in_a_call(self) -> bool:
        return isinstance(self.state, Running) and self.state.guest.link.busy

    @property
    def idle_s(self) -> float:
        return 0 if self.in_use else time.monotonic() - self._idle_since

    def add_note(self, note: str) -> None:
        """Keeps a remark for the sandbox's next result."""
        if note not in self.pending_notes:
            self.pending_notes = [*self.pending_notes[1 - _MAX_NOTES :], note]

    def check_exists(self) -> None:
        """Raises if the sandbox has ended."""
        if isinstance(self.state, Ended):
            raise copy.copy(self.state.error)

    def hold(self) -> None:
        """Keeps the sandbox from counting as idle until `release`."""
        self._holds += 1

    def release(self) -> None:
        """Undoes one `hold`."""
        self._holds -= 1
        self.restart_idle_time()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the sandbox from counting as idle during the block."""
        self.hold()
        try:
            yield
        finally:
            self.release()

    def restart_idle_time(self) -> None:
        """Counts this moment as the sandbox's last use."""
        self._idle_since = time.monotonic()

    def suspend_when_idle(self) -> None:
        """Lets a lasting sandbox's machine be suspended while nothing runs in it."""
        if isinstance(self.state, Running) and not self.lease.once:
            self.state.guest.suspend_when_idle()

    def note_visit(self) -> None:
        """Counts traffic to a port as use."""
        if isinstance(self.state, Running):
            self.restart_idle_time()
            self.was_used |= not self.lease.paused_by_user
            self._wake(self.state.guest)

    def expect_a_call(self) -> None:
        """Brings the agent out of its sleep while the caller is still preparing the call."""
        if isinstance(self.state, Running):
            self._wake(self.state.guest)
            self.state.guest.link.nudge()

    async def exclusively(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs work on the machine itself, such as a save. The caller holds the lock."""
        try:
            with self.held():
                return await self.guest.exclusively(work)
        finally:
            self.suspend_when_idle()

    async def call(
        self,
        call_id: CallId,
        reply_type: type[R],
        kind: str,
        arguments: Mapping[str, Any],
        data: bytes = b"",
        more_data: AsyncIterable[bytes] | None = None,
        on_output: OnOutput | None = None,
    ) -> R:
        """Runs one operation in the agent, and returns its checked reply."""
        guest = self.guest
        guest.unsuspend()
        self.hold()
        self.was_used |= kind != "usage"
        if self.lease.wants_sudo:
            arguments = {**arguments, "wants_sudo": True}
        try:
            result = await guest.link.call(kind, arguments, data, more_data, on_output, call_id)
        except CallInterrupted:
            if kind != "file.write":
                raise
            remedy = "The file is as it was, or else whole. Write it again."
            raise CallInterrupted(f"Sandbox {self.id} was paused during this upload. {remedy}") from None
        finally:
            self.release()
            self.suspend_when_idle()
        if "failure" in result:
            raise self._explain(parse(Failure, result, guest.link), kind, arguments)
        return parse(reply_type, result, guest.link)

    def _wake(self, guest: Guest) -> None:
        guest.unsuspend()
        guest.suspend_when_idle()

    def _explain(self, failure: Failure, kind: str, arguments: Mapping[str, Any]) -> VmpoolError:
        if failure.failure == "unknown_operation":
            return call_lost("The connection broke, and the sandbox no longer has the call's result")
        message = printable(failure.message)
        if failure.failure == "timeout":
            message = f"The call made no progress for {arguments['timeout_s']:g} s, and was stopped"
        if failure.failure == "bug":
            remedy = "Try again, or use a new sandbox."
            return HostError(f"The sandbox's agent failed in {kind}: {message}. {remedy}")
        path = arguments.get("work", arguments).get("path")
        if path is None or failure.failure == "refused":
            return {"missing": NotFound, "user": NoSuchUser}.get(failure.cause, BadRequest)(message)
        if message.startswith("No space left"):
            message += f" (the sandbox's disk holds {self.lease.disk_mib} MiB; remove files to make room)"
        return FileError(f"{printable(path)}: {message}.", failure.errno or errno.ETIMEDOUT)
