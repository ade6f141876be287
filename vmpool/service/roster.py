"""The sandboxes that run, from their admission until their machines are gone."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vmpool import ids, metrics
from vmpool.audit.log import AuditLog
from vmpool.errors import HostError, SandboxGone, VmpoolError, call_lost
from vmpool.pool.guest import Guest
from vmpool.pool.origin import versions_in
from vmpool.pool.removals import Removals
from vmpool.service.admission import Admission, Share
from vmpool.service.caller import Caller
from vmpool.service.lease import End, Lease
from vmpool.service.network import Network
from vmpool.service.sandbox import Sandbox
from vmpool.service.store import Store
from vmpool.service.watching import Watching
from vmpool.text import printable

log = logging.getLogger(__name__)

_QUICK_CALL_S = 0.005
_LOG_LEVELS = {"killed": logging.DEBUG, "crashed": logging.WARNING}


def no_such_sandbox(sandbox_id: str) -> SandboxGone:
    return SandboxGone(
        f"There is no sandbox {printable(sandbox_id, 40)}. Check the id, or create a new sandbox.",
        "not_found",
    )


class Roster:
    def __init__(
        self,
        admission: Admission,
        store: Store,
        network: Network,
        watching: Watching,
        audit: AuditLog,
        removals: Removals,
    ) -> None:
        self.running: dict[str, Sandbox] = {}
        self.admission = admission
        self.has_let_go = False
        self.pause_soon: Callable[[Sandbox, str], None] = lambda *_: None
        self._unsettled: dict[str, asyncio.Handle] = {}
        self._store = store
        self._network = network
        self._watching = watching
        self._audit = audit
        self._removals = removals

    def new_id(self) -> str:
        return ids.new_id(self._store.tag)

    def enter(self, lease: Lease, guest: Guest, stored: bool = False) -> Sandbox:
        """Stores the lease first, unless it is `stored`. If that fails, the guest is removed."""
        if not (stored or lease.once):
            try:
                self._store.save_lease(lease)
            except HostError:
                self._removals.start(guest)
                raise
        sandbox = self.running[lease.id] = Sandbox(lease, guest, self._time_is_up)
        self.admission.count(lease.tenant, Share.of(guest.origin))
        loop = asyncio.get_running_loop()
        if stored:
            self._look_after(sandbox, adopted=True)
        elif lease.once:
            # Work in the daemon holds up a guest that is waking, and a quick call then needs no stored lease.
            self._unsettled[lease.id] = loop.call_later(_QUICK_CALL_S, self.settle, sandbox)
        else:
            # The rest can wait until the reply is on its way.
            self._unsettled[lease.id] = loop.call_soon(self.settle, sandbox)
        return sandbox

    def settle(self, sandbox: Sandbox, is_ending: bool = False) -> None:
        """Does now what `enter` has put off, if anything."""
        lease, origin = sandbox.lease, sandbox.guest.origin
        if not (put_off := self._unsettled.pop(lease.id, None)):
            return
        put_off.cancel()
        if lease.once and not is_ending:
            # Without its lease, the call is merely lost in a restart.
            with suppress(HostError):
                self._store.save_lease(lease)
        metrics.TENANT_CLAIMS.labels(metrics.tenant_label(lease.tenant)).inc()
        made = {"resumed": True} if lease.paused_s else {"call": lease.call}
        runs_on = {"pool": lease.pool, "template": origin["template"]["name"], "machine": lease.machine}
        self._audit.add(
            "start", sandbox=lease.id, tenant=lease.tenant, **runs_on, versions=versions_in(origin), **made
        )
        self._look_after(sandbox, adopted=False)

    def _look_after(self, sandbox: Sandbox, adopted: bool) -> None:
        sandbox.set_clock()
        self._network.watch(sandbox)
        self._watching.watch(sandbox, adopted)
        sandbox.rest_when_idle()

    def amend(self, sandbox: Sandbox, fields: dict[str, Any]) -> None:
        """Changes the lease, unless that cannot be stored."""
        self.settle(sandbox)
        self._store.save_lease(dataclasses.replace(sandbox.lease, **fields))
        vars(sandbox.lease).update(fields)
        sandbox.set_clock()

    def find(self, caller: Caller, sandbox_id: str) -> Sandbox:
        """Another tenant's sandbox looks exactly like none."""
        sandbox = self.running.get(sandbox_id)
        if sandbox and caller.may_reach(sandbox.lease):
            return sandbox
        if (end := self._store.find_end(sandbox_id)) and caller.may_reach(end):
            raise end.as_error()
        raise no_such_sandbox(sandbox_id)

    def made_by(self, caller: Caller, call: str) -> list[Sandbox]:
        return [
            box for box in self.running.values() if box.lease.call == call and caller.may_reach(box.lease)
        ]

    def end(
        self, sandbox: Sandbox, reason: str, detail: str, awaited: bool = False
    ) -> asyncio.Task[None] | None:
        """The sandbox is gone at once. The task, given the first time only, removes its machine."""
        lease = sandbox.lease
        if self.running.get(lease.id) is not sandbox:
            return None
        self.settle(sandbox, is_ending=True)
        return self.take_off(sandbox, self.note_end(lease, reason, detail).as_error(), awaited)

    def take_off(self, sandbox: Sandbox, error: VmpoolError, awaited: bool) -> asyncio.Task[None]:
        """Fails its calls with `error`, and removes its machine."""
        self._leave(sandbox, error)
        self._network.forget(sandbox)
        self.forget(sandbox.lease)
        return self._removals.start(sandbox.guest, awaited)

    def freeze(self, sandbox: Sandbox) -> None:
        """It keeps its place and its memory, and nothing in it runs."""
        sandbox.stop_clock()
        sandbox.guest.end(sandbox.lease.quarantined())
        sandbox.guest.machine.halt()
        self._network.forget(sandbox)
        self._watching.forget(sandbox)

    def replace_guest(self, sandbox: Sandbox, guest: Guest) -> Sandbox:
        self._leave(sandbox, sandbox.lease.quarantined())
        return self.enter(sandbox.lease, guest, stored=True)

    def let_go(self) -> None:
        """Leaves every sandbox, and the work of its calls, to the next daemon."""
        self.has_let_go = True
        for sandbox in list(self.running.values()):
            self._leave(sandbox, call_lost("The daemon restarted during the call"))

    def note_end(self, lease: Lease, reason: str, detail: str) -> End:
        about = {"sandbox": lease.id, "tenant": lease.tenant, "pool": lease.pool, "reason": reason}
        level = _LOG_LEVELS.get(reason, logging.INFO)
        log.log(level, "Sandbox %s ended: %s", lease.id, detail, extra=about)
        self._audit.add("end", sandbox=lease.id, tenant=lease.tenant, outcome=reason, why=detail)
        metrics.SANDBOX_ENDS.labels(reason).inc()
        if lease.urls:
            self._network.set_urls(lease.id, {})
        end = End(lease.id, lease.tenant, lease.pool, lease.labels, reason, detail, lease.keys)
        # Nobody has the id of a sandbox that is used once.
        if not lease.once:
            try:
                self._store.save_end(end)
            except HostError as error:
                log.error("%s", error)
        return end

    def _leave(self, sandbox: Sandbox, error: VmpoolError) -> None:
        self.settle(sandbox)
        del self.running[sandbox.lease.id]
        self.admission.count(sandbox.lease.tenant, Share.of(sandbox.guest.origin, -1))
        sandbox.stop_clock()
        sandbox.guest.end(error)
        self._watching.forget(sandbox)

    def forget(self, lease: Lease) -> None:
        try:
            self._store.delete_lease(lease.id)
        except HostError as error:
            # The machine goes all the same, and the next start drops a lease that has none.
            log.error("%s", error)

    def _time_is_up(self, sandbox: Sandbox, reason: str, detail: str) -> None:
        if sandbox.lease.quarantine and not sandbox.guest.machine.exited.done():
            # Neither its time nor its agent may destroy the evidence.
            if reason not in ("idle", "lifetime", "term"):
                self.freeze(sandbox)
        elif {"idle": sandbox.lease.pauses_when_idle, "term": sandbox.lease.pauses_at_deadline}.get(reason):
            self.pause_soon(sandbox, reason)
        else:
            self.end(sandbox, "lifetime" if reason == "term" else reason, detail)
