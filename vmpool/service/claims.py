"""Turns a request for a sandbox into one: a pool's clone, or a start from a named snapshot."""

import time
from typing import Any

from vmpool import traces
from vmpool.agent.ticket import Ticket
from vmpool.config import LimitsConfig, LiveConfig
from vmpool.errors import AtCapacity, BadRequest, NotAllowed, call_lost
from vmpool.pool.guest import Guest
from vmpool.pool.pools import Pools
from vmpool.pool.starts import Starts
from vmpool.saved.shelf import Saved
from vmpool.service.admission import Share
from vmpool.service.branching import Branching
from vmpool.service.caller import Caller
from vmpool.service.keys import with_key
from vmpool.service.lease import Lease, lease_of, term_of
from vmpool.service.network import Network
from vmpool.service.requests import Create
from vmpool.service.roster import Roster
from vmpool.service.sandbox import Sandbox
from vmpool.service.turns import Turns
from vmpool.service.watching import Watching
from vmpool.text import printable

_AS_ASKED = ("pauses_at_deadline", "keys_wake", "public_ports", "wants_sudo", "alias")


class Claims:
    def __init__(
        self,
        config: LiveConfig,
        roster: Roster,
        pools: Pools,
        starts: Starts,
        branching: Branching,
        network: Network,
        watching: Watching,
    ) -> None:
        self.repeats = Turns()
        """For callers whose repeats may overlap: one claim at a time under each ticket."""
        self._config = config
        self._roster = roster
        self._pools = pools
        self._starts = starts
        self._branching = branching
        self._network = network
        self._watching = watching

    async def create(self, caller: Caller, request: Create, ticket: Ticket, once: bool = False) -> Sandbox:
        """A sandbox that is used `once` is never paused, and its caller ends it."""
        _check_scope(caller, request)
        if ticket.is_repeat and (earlier := self._roster.made_by(caller, ticket.name)):
            return earlier[0]
        if ticket.is_repeat and once:
            raise call_lost("The connection broke, and the call's sandbox is gone or was never made")
        if request.from_disk and request.snapshot is None:
            raise BadRequest("from_disk is for a sandbox that is created from a snapshot.")
        saved = None if request.snapshot is None else await self._branching.obtain(caller, request.snapshot)
        model = lease_of(saved) if saved else None
        pool = self.pool_name(caller, request.pool, model.pool if model else None)
        self._watching.check(pool)
        lifetime_s = self._within("max_lifetime_s", request.max_lifetime_s)
        check_term(self._config.now.limits, request.term_s)
        origin = saved.manifest.origin if saved else self._pools.supplies[pool].source.origin_fields
        _check_size(request, pool, origin["sizes"])
        terms = {
            "idle_timeout_s": self._within("idle_timeout_s", request.idle_timeout_s),
            "env": (model.env if model else self._pools.supplies[pool].env) | (request.env or {}),
            "labels": {**(request.labels or {}), **caller.labels},
            "pauses_when_idle": not once and self._pools[pool].config.on_idle == "pause",
            "cut": model and model.cut,
            **self._rules(pool, request, model),
            **{key: getattr(request, key) for key in _AS_ASKED},
        }
        guest = await (
            self._start_saved(caller, request, saved, pool) if saved else self._claim(caller, pool)
        )
        now, sizes = time.time(), guest.origin["sizes"]
        lease = Lease(
            id=self._roster.new_id(),
            machine=guest.machine.id,
            tenant=caller.tenant,
            pool=pool,
            created_at=now,
            expires_at=now + lifetime_s,
            memory_mib=sizes["memory_mib"],
            disk_mib=sizes["disk_mib"],
            max_processes=sizes["max_processes"],
            call=ticket.name,
            once=once,
            **terms,
        )
        if request.term_s is not None:
            vars(lease).update(term_of(request.term_s))
        if request.key:
            lease.keys = with_key({}, caller, lease.id)
        traces.annotate(sandbox=lease.id, pool=pool)
        return self._roster.enter(lease, guest)

    def _rules(self, pool: str, request: Create, model: Lease | None) -> dict[str, Any]:
        """A snapshot's two lists are inherited each by itself."""
        rules = self._network.policies.narrow(pool, request.allow, request.deny)
        return rules | {key: getattr(model, key) for key in rules if model and getattr(request, key) is None}

    async def _claim(self, caller: Caller, name: str) -> Guest:
        admission, pool = self._roster.admission, self._pools[name]
        share = Share.of(self._pools.supplies[name].source.origin_fields)
        waits = not pool.ready_count
        with admission.place(caller.tenant, share, queued=True):
            while (guest := await pool.claim(caller.tenant)).ended:
                self._pools.removals.start(guest)
                waits = True
        if waits:
            try:
                admission.check_host(caller.tenant, Share.of(guest.origin), fairly=False)
            except AtCapacity:
                pool.put_back(guest)
                raise
        return guest

    async def _start_saved(self, caller: Caller, request: Create, saved: Saved, pool: str) -> Guest:
        what, old_runtime = (
            f"the snapshot `{saved.manifest.name}`",
            caller.consents(request.accept_old_runtime),
        )
        with self._roster.admission.place(caller.tenant, Share.of(saved.manifest.origin)):
            return await self._starts.start_saved(saved, pool, what, True, old_runtime, request.from_disk)

    def pool_name(self, caller: Caller, wanted: str | None, preferred: str | None) -> str:
        usable = [name for name in self._pools if caller.may_use(name)]
        usual = next((name for name in (preferred, "default", *usable) if name in usable), "default")
        name = usual if wanted is None else wanted
        if name in usable:
            return name
        choices = f"Use one of: {', '.join(usable)}." if usable else "Ask the operator for another token."
        if not caller.may_use(name):
            raise NotAllowed(f"This token may not use the pool `{printable(name, 64)}`. {choices}")
        raise BadRequest(f"There is no pool `{printable(name, 64)}`. {choices}")

    def _within(self, key: str, wanted: float | None) -> float:
        most: float = getattr(self._config.now.limits, key)
        if wanted and wanted > most:
            raise BadRequest(f"{key} may be at most {most:g} (limits.{key}).")
        return wanted or most


def check_term(limits: LimitsConfig, term_s: float | None) -> None:
    if term_s and term_s > limits.max_lifetime_s:
        raise BadRequest(f"The time-out may be at most {limits.max_lifetime_s:g} s (limits.max_lifetime_s).")


def _check_size(request: Create, pool: str, sizes: dict[str, Any]) -> None:
    if request.min_vcpus > sizes["vcpus"] or request.min_memory_mib > sizes["memory_mib"]:
        raise BadRequest(
            f"This sandbox would have {sizes['vcpus']} vCPU and {sizes['memory_mib']} MiB, less than was "
            f"asked for. Its pool, `{pool}`, fixes the size: use one with larger vcpus and memory_mib."
        )


def _check_scope(caller: Caller, request: Create) -> None:
    if caller.sandbox is not None:
        raise NotAllowed(f"This token reaches only sandbox {caller.sandbox}, and may not make another.")
    if caller.labels and request.snapshot is not None:
        raise NotAllowed("A token for a label may not use its tenant's snapshots.")
    for name, value in caller.labels.items():
        if (request.labels or {}).get(name, value) != value:
            raise NotAllowed(f"This token sets the label `{printable(name, 128)}` itself. Leave it out.")
