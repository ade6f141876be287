"""The sandboxes that run, from their admission until their machines are gone."""

import asyncio
import base64
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vmpool.errors import AtCapacity, HostError, SandboxGone, VmpoolError
from vmpool.pool.guest import Guest
from vmpool.pool.removals import Removals
from vmpool.service.caller import Caller
from vmpool.service.network import Network
from vmpool.service.sandbox import Sandbox
from vmpool.service.store import Lease, Store
from vmpool.text import printable

log = logging.getLogger(__name__)

_REMEMBERED_ENDS = 10_000


def new_id() -> str:
    """A DNS label of 26 characters, with 120 random bits."""
    return "sb" + base64.b32encode(os.urandom(15)).decode().lower()


class Roster:
    def __init__(self, max_sandboxes: int, store: Store, network: Network, removals: Removals) -> None:
        self.running: dict[str, Sandbox] = {}
        self.arriving = 0
        self.closed = False
        self.pause_idle: Callable[[Sandbox], None] = lambda _: None
        self._max_sandboxes = max_sandboxes
        self._store = store
        self._network = network
        self._removals = removals
        self._ends: dict[str, tuple[str, str, str, str]] = {}

    @contextmanager
    def room_for(self, count: int) -> Iterator[None]:
        """Holds places for sandboxes that are on their way."""
        if self.closed:
            raise AtCapacity("The daemon is stopping. Try again once it is back.", 5)
        if len(self.running) + self.arriving + count > self._max_sandboxes:
            raise AtCapacity(
                f"The host is at capacity, with room for {self._max_sandboxes} sandboxes "
                "(limits.max_sandboxes). Kill one that you no longer need, or try again shortly."
            )
        self.arriving += count
        try:
            yield
        finally:
            self.arriving -= count

    def enter(self, lease: Lease, guest: Guest) -> Sandbox:
        """Until it is stored, a crash removes the sandbox."""
        sandbox = self.running[lease.id] = Sandbox(lease, guest, self._time_is_up)
        self._network.watch(sandbox)
        return sandbox

    def store(self, sandbox: Sandbox, or_end: bool = True) -> None:
        try:
            self._store.save_lease(sandbox.lease)
        except HostError:
            if or_end and not sandbox.stored:
                self.end(sandbox, "lost", "its lease could not be stored")
            raise
        sandbox.stored = True
        sandbox.guest.rest_when_idle()

    def amend(self, sandbox: Sandbox, fields: dict[str, Any]) -> None:
        """Changes the lease, unless that cannot be stored."""
        if sandbox.stored:
            self._store.save_lease(dataclasses.replace(sandbox.lease, **fields))
        vars(sandbox.lease).update(fields)
        sandbox.set_clock()

    def find(self, caller: Caller, sandbox_id: str) -> Sandbox:
        """Another tenant's sandbox looks exactly like none."""
        sandbox = self.running.get(sandbox_id)
        if sandbox and caller.may_reach(sandbox.lease.tenant, sandbox.lease.pool):
            return sandbox
        if (end := self._ends.get(sandbox_id)) and caller.may_reach(*end[:2]):
            raise _gone(sandbox_id, *end[2:])
        raise SandboxGone(
            f"There is no sandbox {printable(sandbox_id, 40)}. Check the id, or create a new sandbox.",
            "not_found",
        )

    def end(
        self, sandbox: Sandbox, reason: str, detail: str, awaited: bool = False
    ) -> asyncio.Task[None] | None:
        """The sandbox is gone at once. The task, given the first time only, removes its machine."""
        lease = sandbox.lease
        if self.running.get(lease.id) is not sandbox:
            return None
        self.note_end(lease, reason, detail)
        return self.take_off(sandbox, _gone(lease.id, reason, detail), awaited)

    def take_off(self, sandbox: Sandbox, error: VmpoolError, awaited: bool) -> asyncio.Task[None]:
        """Fails its calls with `error`, and removes its machine."""
        del self.running[sandbox.lease.id]
        sandbox.stop_clock()
        sandbox.guest.end(error)
        self._network.forget(sandbox)
        if sandbox.stored:
            self.forget(sandbox.lease)
        return self._removals.start(sandbox.guest, awaited)

    def note_end(self, lease: Lease, reason: str, detail: str) -> None:
        log.log(
            logging.DEBUG if reason == "killed" else logging.INFO, "Sandbox %s ended: %s", lease.id, detail
        )
        if lease.urls:
            self._network.set_urls(lease.id, {})
        self._ends[lease.id] = (lease.tenant, lease.pool, reason, detail)
        if len(self._ends) > _REMEMBERED_ENDS:
            del self._ends[next(iter(self._ends))]

    def forget(self, lease: Lease) -> None:
        try:
            self._store.delete_lease(lease.id)
        except HostError as error:
            # The machine goes all the same, and the next start drops a lease that has none.
            log.error("%s", error)

    def _time_is_up(self, sandbox: Sandbox, reason: str, detail: str) -> None:
        if reason == "idle" and sandbox.lease.pauses_when_idle:
            self.pause_idle(sandbox)
        else:
            self.end(sandbox, reason, detail)


def _gone(sandbox_id: str, reason: str, detail: str) -> SandboxGone:
    return SandboxGone(
        f"Sandbox {sandbox_id} is gone: {detail}. Its variables and files are lost; create a new sandbox.",
        reason,
    )
