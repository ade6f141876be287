"""Sandboxes as callers know them: running or paused, under one id."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from vmpool.config import LiveConfig
from vmpool.errors import CallInterrupted, HostError, SandboxGone, VmpoolError
from vmpool.host.tasks import Tasks, to_the_end
from vmpool.pool.saving import saved_into
from vmpool.pool.starts import Starts
from vmpool.saved.shelf import Saved, Shelf, paused_key
from vmpool.service.admission import Share
from vmpool.service.caller import DAEMON, Caller
from vmpool.service.lease import Lease, lease_of, term_of
from vmpool.service.roster import Roster
from vmpool.service.sandbox import Sandbox
from vmpool.service.save_queue import SaveQueue
from vmpool.service.turns import Turns

log = logging.getLogger(__name__)

_SHORTEST_RENEWAL_S = 300


class Pausing:
    def __init__(
        self, config: LiveConfig, roster: Roster, shelf: Shelf, starts: Starts, saves: SaveQueue
    ) -> None:
        self.turns = Turns()
        self.tasks = Tasks()
        self._config = config
        self._roster = roster
        self._shelf = shelf
        self._starts = starts
        self._saves = saves
        roster.pause_soon = self._pause_soon

    def all_paused(self) -> Iterator[Saved]:
        return (saved for saved in self._shelf if saved.manifest.name is None)

    def look_up(self, caller: Caller, sandbox_id: str) -> Sandbox | Saved:
        found = self._find(caller, sandbox_id)
        if not caller.admin:
            lease_in(found).check_not_quarantined()
        return found

    def _find(self, caller: Caller, sandbox_id: str) -> Sandbox | Saved:
        if sandbox_id not in self._roster.running:
            key = paused_key(sandbox_id)
            # With its manifest unreadable, nobody knows whose it is.
            saved = self._shelf.get(key) if caller.admin or key not in self._shelf.unreadable else None
            if saved and caller.may_reach(lease_of(saved)):
                return saved
        return self._roster.find(caller, sandbox_id)

    async def awake(
        self, caller: Caller, sandbox_id: str, old_runtime: bool = False, from_disk: bool = False
    ) -> Sandbox:
        """Gives the sandbox, which it resumes if need be. For one that just runs, this never suspends."""
        found = self.look_up(caller, sandbox_id)
        lease_in(found).check_not_quarantined()
        if isinstance(found, Sandbox) and sandbox_id not in self.turns:
            return found
        async with self.turns.take(sandbox_id):
            return await self.awake_in_turn(caller, sandbox_id, old_runtime, from_disk)

    async def awake_in_turn(
        self,
        caller: Caller,
        sandbox_id: str,
        old_runtime: bool = False,
        from_disk: bool = False,
        releases: bool = False,
    ) -> Sandbox:
        found = self.look_up(caller, sandbox_id)
        if not releases:
            lease_in(found).check_not_quarantined()
        if isinstance(found, Sandbox):
            return found
        if caller.by_key and not lease_of(found).keys_wake:
            raise is_paused(sandbox_id)
        return await to_the_end(self._resume(found, old_runtime, from_disk))

    async def pause(self, caller: Caller, sandbox_id: str, only_if_idle: bool = False) -> bool:
        """Says whether it was this call that paused it."""
        self.look_up(caller, sandbox_id)
        async with self.turns.take(sandbox_id):
            found = self.look_up(caller, sandbox_id)
            if isinstance(found, Sandbox) and not (only_if_idle and found.in_use):
                await to_the_end(self.pause_in_turn(found, urgent=False))
                return True
        return False

    async def pause_all(self) -> list[str]:
        """For the operator, so no quota applies. Gives what went wrong."""
        problems = []

        async def pause(sandbox_id: str) -> None:
            async with self.turns.take(sandbox_id):
                try:
                    if sandbox := self._roster.running.get(sandbox_id):
                        await to_the_end(self.pause_in_turn(sandbox, urgent=True))
                except SandboxGone:
                    pass
                except VmpoolError as error:
                    problems.append(f"{sandbox_id}: {error}")

        await asyncio.gather(
            *(pause(box.lease.id) for box in self._roster.running.values() if not box.lease.once)
        )
        return problems

    async def kill(self, caller: Caller, sandbox_id: str, detail: str, reason: str = "killed") -> None:
        """Returns once its machine or its files are gone. The daemon by itself never removes evidence."""
        if caller.admin and paused_key(sandbox_id) in self._shelf.unreadable:
            await asyncio.wait([self._shelf.remove(paused_key(sandbox_id))])
            return
        found = self.look_up(caller, sandbox_id)
        if caller is DAEMON:
            lease_in(found).check_not_quarantined()
        removal = None
        if isinstance(found, Saved):
            async with self.turns.take(sandbox_id):
                if isinstance(found := self.look_up(caller, sandbox_id), Saved):
                    removal = self._discard(found, reason, detail)
        if isinstance(found, Sandbox):
            removal = self._roster.end(found, reason, detail, awaited=True)
        if removal:
            await asyncio.wait([removal])

    async def amend(
        self, caller: Caller, sandbox_id: str, change: Callable[[Lease], dict[str, Any]]
    ) -> Lease:
        """Changes the fields of the lease that `change` gives. A paused sandbox stays paused."""
        self.look_up(caller, sandbox_id)
        async with self.turns.take(sandbox_id):
            found = self.look_up(caller, sandbox_id)
            if isinstance(found, Sandbox):
                self._roster.amend(found, change(found.lease))
                return found.lease
            lease = lease_of(found)
            if fields := change(lease):
                lease = dataclasses.replace(lease, **fields)
                await to_the_end(self._shelf.amend(found, vars(lease)))
            return lease

    def kill_soon(self, sandbox_id: str, detail: str) -> None:
        if sandbox := self._roster.running.get(sandbox_id):
            if not sandbox.lease.quarantine:
                self._roster.end(sandbox, "killed", detail)
        elif paused_key(sandbox_id) in self._shelf:
            self.tasks.start(_logged(self.kill(DAEMON, sandbox_id, detail)))

    def wake_for_visitor(self, sandbox_id: str) -> None:
        if sandbox_id not in self.turns and paused_key(sandbox_id) in self._shelf:
            self.tasks.start(_logged(self.awake(DAEMON, sandbox_id)))

    def expire(self) -> None:
        if most_s := self._config.now.limits.max_paused_s:
            for saved in self.all_paused():
                if (
                    time.time() > saved.manifest.saved_at + most_s
                    and saved.manifest.lease["id"] not in self.turns
                    and not lease_of(saved).quarantine
                ):
                    self._discard(saved, "idle", f"it was paused for more than {most_s:g} s")

    def _discard(self, saved: Saved, reason: str, detail: str) -> asyncio.Task[None]:
        removal = self._shelf.remove(saved.directory.name)
        self._roster.note_end(lease_of(saved), reason, detail)
        return removal

    def _pause_soon(self, sandbox: Sandbox, reason: str) -> None:
        # If the pause fails, the next try comes after another idle time or term.
        if reason == "term":
            _renew_term(sandbox.lease)
        sandbox.restart_idle_clock()
        self.tasks.start(_logged(self.pause(DAEMON, sandbox.lease.id, only_if_idle=reason == "idle")))

    async def pause_in_turn(self, sandbox: Sandbox, urgent: bool) -> None:
        """Pauses a sandbox whose turn the caller holds. An `urgent` pause ignores quotas and reserves."""
        lease, guest, shelf = sandbox.lease, sandbox.guest, self._shelf
        interruption = CallInterrupted(
            f"Sandbox {lease.id} was paused during this call. The work goes on when the sandbox is resumed, "
            "but its result is lost. Use a background job for work that must span a pause."
        )

        async def save() -> None:
            async with shelf.draft() as draft, saved_into(guest, shelf.kept, draft, lasting=True):
                saved = await shelf.seal(draft, None, dict(vars(lease)), guest.origin)
                check_quota(saved.manifest.stored_bytes)
                shelf.publish(saved, paused_key(lease.id))
                error = lease.quarantined() if lease.quarantine else interruption
                removals.append(self._roster.take_off(sandbox, error, awaited=True))

        def check_quota(more_bytes: int) -> None:
            if not urgent:
                self._roster.admission.check_storage(
                    lease.tenant, shelf.stored_bytes(lease.tenant), more_bytes
                )

        removals: list[asyncio.Task[None]] = []
        check_quota(1)
        async with self._saves.admitted(sandbox, lasting=True, urgent=urgent):
            await sandbox.exclusively(save)
            await shelf.flush()
            await asyncio.wait(removals)

    async def _resume(self, saved: Saved, old_runtime: bool, from_disk: bool) -> Sandbox:
        lease = lease_of(saved)
        with self._roster.admission.place(lease.tenant, Share.of(saved.manifest.origin), resuming=True):
            what = f"sandbox {lease.id}"
            guest = await self._starts.start_saved(saved, lease.pool, what, False, old_runtime, from_disk)
        # Time that it spent paused does not count towards its lifetime.
        paused_s = max(0.0, time.time() - saved.manifest.saved_at)
        lease.machine, lease.quarantine = guest.machine.id, None
        lease.paused_s += paused_s
        lease.expires_at += paused_s
        lease.idle_not_before += paused_s
        _renew_term(lease)
        sandbox = self._roster.enter(lease, guest)
        try:
            self._shelf.remove(saved.directory.name)
        except HostError as error:
            self._roster.take_off(sandbox, error, awaited=False)
            raise
        return sandbox


def _renew_term(lease: Lease) -> None:
    if lease.deadline is not None:
        vars(lease).update(term_of(max(lease.term_s, _SHORTEST_RENEWAL_S)))


def is_paused(sandbox_id: str) -> SandboxGone:
    return SandboxGone(f"Sandbox {sandbox_id} is paused. Connect to it to resume it.", "paused")


def lease_in(found: Sandbox | Saved) -> Lease:
    return found.lease if isinstance(found, Sandbox) else lease_of(found)


async def _logged(work: Any) -> None:
    """For work that no caller waits for."""
    try:
        await work
    except SandboxGone:
        pass
    except VmpoolError as error:
        log.warning("%s", error)
