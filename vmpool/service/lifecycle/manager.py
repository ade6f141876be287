"""Changes the state and the lease of every sandbox. Nothing else does.

A change takes the sandbox's lock, and then looks at its state. Two changes do not wait for the lock, because
a hostile guest can make a save hold it for long: ending a sandbox that has a machine, and cutting a network.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vmpool.errors import CallInterrupted, HostError, SandboxGone, VmpoolError, call_lost
from vmpool.guests.guest import Guest
from vmpool.guests.restore import AS_SAVED, GuestStarter, RestoreOptions
from vmpool.host.tasks import Tasks, logging_failure, uncancellable
from vmpool.saved.lease import Lease
from vmpool.saved.origin import Origin
from vmpool.saved.store import Saved
from vmpool.service.admission import Resources
from vmpool.service.caller import Caller
from vmpool.service.lifecycle import expiry
from vmpool.service.lifecycle.records import record_end, record_pause, record_start
from vmpool.service.lifecycle.saver import Saver
from vmpool.service.sandboxes.sandbox import Cause, Ended, Frozen, Paused, Running, Sandbox, State, is_paused
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

_QUICK_CALL_S = 0.005
_AGENT_FAILURES = ("unresponsive", "protocol_error", "lost")


@dataclass
class SandboxManager:
    """Moves sandboxes between their states, and keeps the store, the gateway and the monitor in step."""

    local: LocalState
    gateway: GatewayClient
    monitor: MonitorClient
    starter: GuestStarter
    saver: Saver
    on_timer: Callable[[Sandbox], Coroutine[Any, Any, None]]
    """As `Timekeeper.expire`."""
    on_shortage: Callable[[str, Resources], Awaitable[None]]
    """As `Evictor.make_room`."""
    tasks: Tasks = field(default_factory=Tasks)
    """The changes that no caller waits for."""
    _deferred_starts: dict[str, asyncio.Handle] = field(default_factory=dict)

    # Entering

    def add(self, lease: Lease, guest: Guest) -> Sandbox:
        """Makes a sandbox of a new guest. If its lease cannot be stored, the guest is removed."""
        if not lease.once:
            self._store_or_remove(lease, guest)
        sandbox = self._enter(lease, guest.origin, Running(guest))
        if guest.copied_processes:
            sandbox.add_note(
                f"This sandbox is a copy, and these processes were copied with it: {guest.copied_processes}. "
                "They have the original's keys and random state. Restart any that must differ."
            )
        self._defer_start(sandbox)
        return sandbox

    def adopt(self, lease: Lease, state: Running | Paused) -> Sandbox:
        """Takes over a sandbox that an earlier daemon stored."""
        origin = state.guest.origin if isinstance(state, Running) else state.saved.manifest.origin
        sandbox = self._enter(lease, origin, state)
        sandbox.was_used = not lease.paused_by_user
        if isinstance(state, Running):
            self._watch(sandbox, is_new=False)
        return sandbox

    async def make_room(self, tenant: str, wanted: Resources) -> None:
        """Lets others give way if the host is too full for more sandboxes. Otherwise it never suspends."""
        if self.local.admission.shortage_for(wanted):
            await self.on_shortage(tenant, wanted)

    def finish_start(self, sandbox: Sandbox, is_ending: bool = False) -> None:
        """Does now what a start has put off until after its reply, if anything."""
        if not (deferred := self._deferred_starts.pop(sandbox.id, None)):
            return
        deferred.cancel()
        if sandbox.lease.once and not is_ending:
            # Without its lease, the call is merely lost in a restart.
            with suppress(HostError):
                self.local.store.save_lease(sandbox.lease)
        record_start(self.local, sandbox)
        self._watch(sandbox, is_new=True)

    # Using and resuming

    async def use(self, caller: Caller, sandbox_id: str) -> Sandbox:
        """Returns a running sandbox, which it resumes if need be. If it just runs, this never suspends."""
        sandbox = self.local.sandboxes.find(caller, sandbox_id)
        if isinstance(sandbox.state, Running) and not (sandbox.lock.locked() or sandbox.lease.quarantine):
            return sandbox
        async with self.running(caller, sandbox):
            return sandbox

    @asynccontextmanager
    async def running(
        self, caller: Caller, sandbox: Sandbox, options: RestoreOptions = AS_SAVED
    ) -> AsyncIterator[bool]:
        """Holds the lock of a sandbox that runs. It gives True if it had to resume the sandbox first."""
        sandbox.lease.check_not_quarantined()
        async with sandbox.lock:
            sandbox.check_exists()
            sandbox.lease.check_not_quarantined()
            state = sandbox.state
            if isinstance(state, Paused):
                if caller.by_key and not (sandbox.lease.keys_wake or sandbox.looks_running):
                    raise is_paused(sandbox.id)
                await uncancellable(self._resume(sandbox, state.saved, caller, options))
                sandbox.lease.check_not_quarantined()
            yield isinstance(state, Paused)

    # Changing the lease

    async def update(self, sandbox: Sandbox, change: Callable[[Lease], Lease]) -> None:
        """Replaces the lease, unless that cannot be stored. It returns once the gateway has followed.

        A paused sandbox stays paused. `change` may raise, and may be called again if the lease changes.
        """
        async with sandbox.lock:
            await uncancellable(self.update_locked(sandbox, change))

    async def update_locked(self, sandbox: Sandbox, change: Callable[[Lease], Lease]) -> None:
        """Does as `update` does, for a caller that holds the lock."""
        sandbox.check_exists()
        self.finish_start(sandbox)
        while True:
            before, state = sandbox.lease, sandbox.state
            after = change(before)
            if not isinstance(state, Paused):
                self.local.store.save_lease(after)
            elif after != state.saved.manifest.lease:
                await self.local.saved.replace_lease(state.saved, after)
            # Otherwise the network was cut during the write.
            if sandbox.lease is before:
                break
        sandbox.lease = after
        sandbox.was_used |= before.paused_by_user and not after.paused_by_user
        self.local.sandboxes.index(sandbox)
        self.set_timer(sandbox)
        await self.gateway.follow(sandbox, before)

    async def cut_network(self, sandbox: Sandbox, why: str, quarantine: bool = False) -> None:
        """Ends a sandbox's connections and URLs, even if that cannot be stored. Only an admin can undo it."""
        sandbox.check_exists()
        before = sandbox.lease
        if before.quarantine or (before.cut and not quarantine):
            return
        self.finish_start(sandbox)
        kind = "quarantine" if quarantine else "cut_network"
        self.local.audit.add(kind, sandbox=sandbox.id, tenant=before.tenant, why=why)
        sandbox.lease = replace(before, cut=why, urls={}, url_holders={})
        if quarantine:
            sandbox.lease = replace(sandbox.lease, quarantine=why, once=False)
        self.local.sandboxes.index(sandbox)
        sandbox.add_note(f"This sandbox's network was cut, because {why}.")
        if sandbox.resident:
            with logging_failure():
                self.local.store.save_lease(sandbox.lease)
        await self.gateway.follow(sandbox, before)
        if sandbox.is_paused:
            await self.update(sandbox, lambda lease: lease)

    # Pausing and quarantine

    async def pause(self, sandbox: Sandbox, reason: str | None = None, urgent: bool = False) -> bool:
        """Saves a sandbox and removes its machine. Returns False if its owner would say that it was paused.

        With a `reason` the pause is the daemon's own. Without, it is a user's, and is never evicted.
        """
        async with sandbox.lock:
            looked_running = sandbox.looks_running
            if not sandbox.is_paused:
                await self.pause_locked(sandbox, reason, urgent)
            elif not reason:
                await uncancellable(self.update_locked(sandbox, partial(replace, paused_by_user=True)))
            if not reason:
                sandbox.was_used = False
        return looked_running

    async def pause_locked(self, sandbox: Sandbox, reason: str | None, urgent: bool = False) -> None:
        """Does as `pause` does, for a caller that holds the lock of a running sandbox."""

        def on_saved(saved: Saved) -> asyncio.Task[None]:
            error: VmpoolError = CallInterrupted(
                f"Sandbox {sandbox.id} was paused during this call. The work goes on when the sandbox is "
                "resumed, but its result is lost. Use a background job for work that must span a pause."
            )
            if sandbox.lease.quarantine:
                error = sandbox.lease.quarantined()
            self.finish_start(sandbox)
            sandbox.lease = saved.manifest.lease
            if reason:
                record_pause(self.local, sandbox.lease, reason)
            return self._remove_machine(sandbox, Paused(saved), error, awaited=True)

        try:
            await uncancellable(self.saver.pause(sandbox, not reason, urgent, on_saved))
        except VmpoolError as error:
            if reason:
                sandbox.add_note(f"The daemon tried to pause this sandbox, and could not. {error}")
            raise

    async def let_go(self, sandbox: Sandbox) -> None:
        """Pauses a sandbox whose client has vanished, or ends it if it was never used."""
        async with sandbox.lock:
            if not isinstance(sandbox.state, Running) or sandbox.in_use or sandbox.lease.quarantine:
                return
            if sandbox.was_used or sandbox.lease.paused_by_user:
                await self.pause_locked(sandbox, "client_lost")
            else:
                self.end(sandbox, Cause("killed", "its client left without having used it"))

    async def quarantine(self, sandbox: Sandbox, why: str) -> str | None:
        """Cuts a sandbox off, and keeps it as evidence. Returns why it could not be saved, if so."""
        await self.cut_network(sandbox, why, quarantine=True)
        return await self.save_evidence(sandbox)

    async def save_evidence(self, sandbox: Sandbox) -> str | None:
        """Pauses a quarantined sandbox. If that fails, it freezes the sandbox and returns the reason."""
        async with sandbox.lock:
            if not (sandbox.resident and sandbox.lease.quarantine):
                return None
            try:
                await uncancellable(self._thaw(sandbox))
                await self.pause_locked(sandbox, None, urgent=True)
            except VmpoolError as error:
                if not sandbox.resident:
                    raise
                self._freeze(sandbox)
                log.error("Sandbox %s is frozen, and could not be saved. %s", sandbox.id, error)
                return str(error)
        return None

    async def release(self, sandbox: Sandbox, caller: Caller, options: RestoreOptions) -> None:
        """Gives a quarantined sandbox back to its tenant, running. Its network stays cut.

        Its save is kept as a snapshot. A frozen sandbox that still cannot be saved just runs on.
        """

        async def run_and_release() -> None:
            if isinstance(sandbox.state, Paused):
                if sandbox.lease.quarantine:
                    await self.saver.keep_evidence(sandbox.state.saved)
                await self._resume(sandbox, sandbox.state.saved, caller, options)
            await self._thaw(sandbox)
            await self.update_locked(sandbox, partial(replace, quarantine=None, paused_by_user=False))

        await self.save_evidence(sandbox)
        async with sandbox.lock:
            await uncancellable(run_and_release())

    # Ending

    def end(
        self, sandbox: Sandbox, cause: Cause, force: bool = False, awaited: bool = False
    ) -> asyncio.Task[None] | None:
        """Ends a sandbox at once, and returns the task that frees its machine or its files.

        It returns None if the sandbox had ended or is kept as evidence. A quarantined one ends only by
        `force`, which stands for an admin, or when its machine has died. The caller of this for a paused
        sandbox holds its lock.
        """
        state, guest = sandbox.state, sandbox.resident
        if isinstance(state, Ended):
            return None
        if sandbox.lease.quarantine and not force and not (guest and guest.machine.exited.done()):
            if cause.reason in _AGENT_FAILURES:
                self._freeze(sandbox)
            return None
        if isinstance(state, Paused):
            removal = self.local.saved.remove(state.saved.directory.name)
        self.finish_start(sandbox, is_ending=True)
        error = record_end(self.local, sandbox.lease, cause).as_error()
        if sandbox.lease.urls:
            self.gateway.set_urls(sandbox.id, {})
        if isinstance(state, Paused):
            self._set_state(sandbox, Ended(error))
            return removal
        return self._remove_machine(sandbox, Ended(error), error, awaited)

    async def kill(self, sandbox: Sandbox, cause: Cause, force: bool = False) -> bool:
        """Ends a sandbox in any state, and waits until it is freed. Returns whether this call ended it."""
        async with sandbox.lock if sandbox.is_paused else nullcontext():
            removal = self.end(sandbox, cause, force, awaited=True)
        if removal:
            await asyncio.wait([removal])
        return removal is not None

    def kill_soon(self, sandbox: Sandbox, cause: Cause) -> None:
        """Does as `kill` does, for a caller that cannot wait."""
        if sandbox.is_paused:
            self.in_background(self.kill(sandbox, cause))
        else:
            self.end(sandbox, cause)

    def detach_all(self) -> None:
        """Leaves every sandbox, and the work of its calls, to the next daemon."""
        error = call_lost("The daemon restarted during the call")
        for sandbox in list(self.local.sandboxes.resident.values()):
            self._stop_guest(sandbox, Ended(error), error)
        for sandbox in self.local.sandboxes:
            if sandbox.timer:
                sandbox.timer.cancel()

    def in_background(self, change: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Runs a change that no caller waits for, and logs its failure."""

        async def run() -> None:
            try:
                await change
            except SandboxGone:
                pass
            except VmpoolError as error:
                log.warning("%s", error)

        return self.tasks.start(run())

    def set_timer(self, sandbox: Sandbox, at_least_s: float = 0.001) -> None:
        """Sets the one timer that serves all clocks. Calls never touch it: it looks again when it fires."""
        if sandbox.timer:
            sandbox.timer.cancel()
        if not self.local.phase.has_detached and (due := expiry.next_expiry(sandbox, self.local.config.now)):
            loop, wait_s = asyncio.get_running_loop(), max(at_least_s, due.in_s)
            sandbox.timer = loop.call_later(wait_s, lambda: self.in_background(self.on_timer(sandbox)))

    # The transitions

    def _enter(self, lease: Lease, origin: Origin, state: State) -> Sandbox:
        sandbox = self.local.sandboxes.by_id[lease.id] = Sandbox(lease, origin, state)
        self._set_state(sandbox, state)
        return sandbox

    def _set_state(self, sandbox: Sandbox, state: State) -> None:
        """Changes the state, together with the table, the count of resources and the guest's owner."""
        sandbox.state = state
        if sandbox.timer:
            sandbox.timer.cancel()
        resident = self.local.sandboxes.resident
        if sandbox.resident and sandbox.id not in resident:
            resident[sandbox.id] = sandbox
            self.local.admission.count(sandbox.lease.tenant, Resources.of(sandbox.origin))
        elif not sandbox.resident and sandbox.id in resident:
            del resident[sandbox.id]
            self.local.admission.note_disk_in_memory(sandbox.id, 0)
            self.local.admission.count(sandbox.lease.tenant, Resources.of(sandbox.origin, -1))
        self.local.sandboxes.index(sandbox)
        if isinstance(state, Running):
            state.guest.set_owner(partial(self._on_guest_failure, sandbox))
        elif isinstance(state, Paused):
            self.set_timer(sandbox)
        elif isinstance(state, Ended):
            del self.local.sandboxes.by_id[sandbox.id]

    def _store_or_remove(self, lease: Lease, guest: Guest) -> None:
        try:
            self.local.store.save_lease(lease)
        except HostError:
            self.local.reaper.remove(guest)
            raise

    def _defer_start(self, sandbox: Sandbox) -> None:
        loop = asyncio.get_running_loop()
        if sandbox.lease.once:
            # Work in the daemon holds up a guest that is waking, and a quick call then needs no stored lease.
            self._deferred_starts[sandbox.id] = loop.call_later(_QUICK_CALL_S, self.finish_start, sandbox)
        else:
            self._deferred_starts[sandbox.id] = loop.call_soon(self.finish_start, sandbox)

    def _watch(self, sandbox: Sandbox, is_new: bool) -> None:
        self.set_timer(sandbox)
        self.gateway.watch(sandbox)
        self.monitor.watch(sandbox, is_new)
        sandbox.suspend_when_idle()

    def _stop_guest(self, sandbox: Sandbox, state: State, error: VmpoolError) -> Guest:
        """Leaves a state that has a machine, and fails the calls in it with `error`."""
        guest = sandbox.resident
        assert guest
        self.finish_start(sandbox)
        self._set_state(sandbox, state)
        guest.end(error)
        self.monitor.forget(guest)
        return guest

    def _remove_machine(
        self, sandbox: Sandbox, state: State, error: VmpoolError, awaited: bool
    ) -> asyncio.Task[None]:
        guest = self._stop_guest(sandbox, state, error)
        self.gateway.forget(sandbox)
        # The machine goes all the same, and the next start drops a lease that has none.
        with logging_failure():
            self.local.store.delete_lease(sandbox.id)
        return self.local.reaper.remove(guest, awaited)

    async def _resume(self, sandbox: Sandbox, saved: Saved, caller: Caller, options: RestoreOptions) -> None:
        expiry.check_may_resume(sandbox.lease, saved.manifest.saved_at, caller, self.local.config.now)
        tenant, wanted = sandbox.lease.tenant, Resources.of(sandbox.origin)
        await self.make_room(tenant, wanted)
        with self.local.admission.reserve(tenant, wanted, resuming=True):
            guest = await self.starter.start_saved(saved, sandbox.lease.pool, options)
        lease = expiry.resumed(sandbox.lease, saved.manifest.saved_at, caller, self.local.config.now)
        lease = replace(lease, machine=guest.machine.id)
        self._store_or_remove(lease, guest)
        try:
            self.local.saved.remove(saved.directory.name)
        except HostError:
            self.local.reaper.remove(guest)
            self.local.store.delete_lease(sandbox.id)
            raise
        sandbox.lease, sandbox.has_resumed = lease, True
        sandbox.restart_idle_time()
        self._set_state(sandbox, Running(guest))
        self._defer_start(sandbox)

    def _freeze(self, sandbox: Sandbox) -> None:
        def on_exit(_: object) -> None:
            if sandbox.state is frozen:
                self.end(sandbox, Cause("crashed", machine.describe_crash()))

        if isinstance(sandbox.state, Running):
            frozen, machine = Frozen(sandbox.guest), sandbox.guest.machine
            self._stop_guest(sandbox, frozen, sandbox.lease.quarantined())
            self.gateway.forget(sandbox)
            machine.suspend()
            machine.exited.add_done_callback(on_exit)

    async def _thaw(self, sandbox: Sandbox) -> None:
        """Lets a frozen machine run again. If its agent does not answer, it is frozen anew."""
        if not isinstance(sandbox.state, Frozen):
            return
        guest = Guest(sandbox.state.guest.machine, sandbox.origin)
        self._set_state(sandbox, Running(guest))
        guest.unsuspend()
        with suppress(OSError, SandboxGone):
            await guest.resume()
            await guest.open_egress()
        sandbox.check_exists()
        if guest.ended:
            raise HostError(f"The agent of sandbox {sandbox.id} does not answer, so it stays frozen.")
        self._watch(sandbox, is_new=False)

    def _on_guest_failure(self, sandbox: Sandbox, reason: str, detail: str) -> None:
        if reason == "out_of_memory":
            detail += f" (its limit was {sandbox.lease.memory_mib} MiB)"
        self.end(sandbox, Cause(reason, detail))
