"""Turns a request into a new sandbox: a pool's clone, or a start from a named snapshot."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from vmpool import ids, traces
from vmpool.agent.call_id import CallId
from vmpool.config import LimitsConfig
from vmpool.errors import AtCapacity, BadRequest, NotAllowed, call_lost
from vmpool.guests.guest import Guest
from vmpool.guests.restore import GuestStarter, RestoreOptions
from vmpool.images.templates import Template
from vmpool.images.tenant_images import Pin
from vmpool.pool.manager import PoolManager
from vmpool.pool.variants import SIZES, TenantParts, Variant, choose_variant
from vmpool.rpc.requests import Create
from vmpool.saved.lease import Lease, Reach
from vmpool.saved.origin import Origin
from vmpool.service.admission import Resources
from vmpool.service.auth.keys import with_key
from vmpool.service.caller import Caller
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.snapshots import obtain_snapshot
from vmpool.service.lifecycle.tenant_parts import PartFinder
from vmpool.service.peers import Peers
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.state import LocalState
from vmpool.text import printable

_AS_REQUESTED = {"pauses_at_deadline", "keys_wake", "public_ports", "wants_sudo", "alias"}
"""The fields of a request that go into the lease as they are."""


@dataclass(frozen=True)
class SandboxFactory:
    """Checks a request, gets a guest for it, and writes its lease."""

    local: LocalState
    manager: SandboxManager
    pools: PoolManager
    peers: Peers
    starter: GuestStarter
    gateway: GatewayClient
    monitor: MonitorClient
    parts: PartFinder

    async def create(
        self,
        caller: Caller,
        request: Create,
        call_id: CallId,
        once: bool = False,
        preloaded: bool = False,
        given: Template | None = None,
    ) -> Sandbox:
        """Makes a sandbox. One that is used `once` is never paused, and its caller ends it.

        `preloaded` says that its first cell may well import pandas. With a clone ready, this never suspends.
        A template that is `given` is a build's, and is not looked up by its name.
        """
        _check_scope(caller, request)
        if call_id.is_repeat and (earlier := self.local.sandboxes.made_by(caller, call_id.name)):
            return earlier[0]
        if call_id.is_repeat and once:
            raise call_lost("The connection broke, and the call's sandbox is gone or was never made")
        if request.from_disk and request.snapshot is None:
            raise BadRequest("from_disk is for a sandbox that is created from a snapshot.")
        name = request.snapshot
        saved = None if name is None else await obtain_snapshot(self.peers.catalog, caller, name)
        pool = self.pool_name(caller, request.pool, saved.manifest.lease.pool if saved else None)
        self.monitor.check_observed(pool)
        limits, source = self.local.config.now.limits, self.pools.sources[pool]
        lifetime_s = _within(limits.max_lifetime_s, "max_lifetime_s", request.max_lifetime_s)
        idle_timeout_s = _within(limits.idle_timeout_s, "idle_timeout_s", request.idle_timeout_s)
        check_timeout(limits, request.term_s)
        snapshot = None if given else saved or source.saved
        if snapshot:
            _check_suits_snapshot(request, snapshot.manifest.origin)
        allow, deny = self.gateway.policies.narrow(pool, request.allow, request.deny)
        env = (snapshot.manifest.lease.env if snapshot else {}) | (request.env or {})
        if saved:
            options = RestoreOptions(request.from_disk, caller.consents(request.accept_old_runtime))
            wanted = Resources.of(saved.manifest.origin)
            with saved.in_use():
                await self.manager.make_room(caller.tenant, wanted)
            with self.local.admission.reserve(caller.tenant, wanted):
                guest = await self.starter.start_saved(saved, pool, options)
        elif request.may_need_variant and not snapshot:
            with self.local.tenant_images.pinning() as pin:
                variant = await self._variant(caller, request, pool, given, pin)
                guest = await (
                    self._claim_variant(caller, variant) if variant else self._claim(caller, pool, preloaded)
                )
        else:
            guest = await self._claim(caller, pool, preloaded)
        now, sizes, sandbox_id = time.time(), guest.origin.sizes, ids.new_id(self.local.store.tag)
        lease = Lease(
            id=sandbox_id,
            machine=guest.machine.id,
            tenant=caller.tenant,
            pool=pool,
            created_at=now,
            expires_at=now + lifetime_s,
            idle_timeout_s=idle_timeout_s,
            env=env,
            labels={**(request.labels or {}), **caller.labels},
            memory_mib=sizes.memory_mib,
            disk_mib=sizes.disk_mib,
            max_processes=sizes.max_processes,
            allow=allow,
            deny=deny,
            secrets=None if self.local.pool_access.may_have_secrets(caller, pool) else [],
            named_lifetime=request.max_lifetime_s is not None,
            port_secret=ids.new_port_secret() if request.key else "",
            call=call_id.name,
            once=once,
            deadline=None if request.term_s is None else now + request.term_s,
            term_s=request.term_s or 0,
            keys=with_key({}, caller, sandbox_id) if request.key else {},
            **request.model_dump(include=_AS_REQUESTED),
        )
        if saved:
            lease = _inherit_network(lease, saved.manifest.lease, request)
        traces.annotate(sandbox=sandbox_id, pool=pool)
        return self.manager.add(lease, guest)

    def pool_name(self, caller: Caller, wanted: str | None, preferred: str | None = None) -> str:
        """Returns the pool that a caller named, or else the first that it may use, from `preferred` on."""
        may_claim = partial(self.local.pool_access.may_claim, caller)
        usable = list(filter(may_claim, self.pools))
        usual = next((name for name in (preferred, "default", *usable) if name in usable), "default")
        name = usual if wanted is None else wanted
        if name in usable:
            return name
        choices = f"Use one of: {', '.join(usable)}." if usable else "Ask the operator for another token."
        if name in self.pools.sources and caller.pools is None:
            raise NotAllowed(
                f"The pool `{name}` has secrets or a snapshot, so a token must be granted it by name, with "
                f"`vmpool token create --pool {name}` or oauth.pools. {choices}"
            )
        if not caller.may_use(name):
            raise NotAllowed(f"This token may not use the pool `{printable(name, 64)}`. {choices}")
        raise BadRequest(f"There is no pool `{printable(name, 64)}`. {choices}")

    async def _variant(
        self, caller: Caller, request: Create, name: str, given: Template | None, pin: Pin
    ) -> Variant | None:
        at_least = Counter({"vcpus": request.min_vcpus, "memory_mib": request.min_memory_mib})
        if not given and (own := await self.parts.own_template(caller, request.template, pin)):
            given = self.local.tenant_images.template_of(own)
            at_least |= Counter(own.min_sizes)
        parts = TenantParts(given, await self.parts.mounts(caller, request.volumes or {}, pin))
        # A reload may have removed it during those waits.
        pool = self.local.config.now.pools[self.pool_name(caller, name)]
        sizes = {size: amount for size, amount in at_least.items() if amount > getattr(pool, size)}
        sizes |= request.model_dump(include=set(SIZES), exclude_none=True)
        return choose_variant(name, pool, request.template, sizes, caller.admin, parts)

    async def _claim_variant(self, caller: Caller, variant: Variant) -> Guest:
        wanted = Resources.of(variant.resize(self.pools.sources[variant.pool].restorer.origin))
        if not variant.parts.template:
            await self.parts.require_operators(variant.pool, variant.template)
        await self.manager.make_room(caller.tenant, wanted)
        with self.local.admission.reserve(caller.tenant, wanted, queued=True):
            while (guest := await self.pools.variants.claim(variant, caller.tenant)).ended:
                self.local.reaper.remove(guest)
        try:
            self.local.admission.check_host(caller.tenant, wanted, fairly=False)
        except AtCapacity:
            self.local.reaper.remove(guest)
            raise
        return guest

    async def _claim(self, caller: Caller, name: str, preloaded: bool) -> Guest:
        pool, wanted = self.pools[name], Resources.of(self.pools.sources[name].restorer.origin)
        await self.manager.make_room(caller.tenant, wanted)
        if preloaded and name in self.pools.sources:
            pool = self.pools.preferring_preloaded(name)
        has_waited = not pool.ready_count
        with self.local.admission.reserve(caller.tenant, wanted, queued=True):
            while (guest := await pool.claim(caller.tenant)).ended:
                self.local.reaper.remove(guest)
                has_waited = True
        if has_waited:
            try:
                self.local.admission.check_host(caller.tenant, Resources.of(guest.origin), fairly=False)
            except AtCapacity:
                pool.offer(guest)
                raise
        return guest


def check_timeout(limits: LimitsConfig, term_s: float | None) -> None:
    """Raises if a sandbox's time-out is longer than any lifetime."""
    if term_s and term_s > limits.max_lifetime_s:
        raise BadRequest(f"The time-out may be at most {limits.max_lifetime_s:g} s (limits.max_lifetime_s).")


def _within(most: float, key: str, wanted: float | None) -> float:
    if wanted and wanted > most:
        raise BadRequest(f"{key} may be at most {most:g} (limits.{key}).")
    return wanted or most


def _inherit_network(lease: Lease, original: Lease, request: Create) -> Lease:
    """Gives a sandbox from a snapshot the network and secrets that it had, unless the request names more.

    Its pool may have been widened since, or be gone, or be another on this node.
    """
    allow = original.allow if request.allow is None else lease.allow
    deny = original.deny if request.deny is None else lease.deny
    lease = replace(lease, allow=allow, deny=deny, cut=original.cut)
    reach = original.saved_reach
    if not reach and lease.pool != original.pool:
        reach = Reach(allow=original.allow or [], deny=[], secrets=[])
    if not reach or request.pool not in (None, original.pool):
        return lease
    if request.allow is None:
        lease = replace(lease, allow=reach["allow"], deny=list(dict.fromkeys([*deny, *reach["deny"]])))
    return replace(lease, secrets=reach["secrets"] if lease.secrets is None else lease.secrets)


def _check_suits_snapshot(request: Create, origin: Origin) -> None:
    sizes = origin.sizes
    wanted = request.model_dump(include=set(SIZES), exclude_none=True)
    differs = any(amount != getattr(sizes, size) for size, amount in wanted.items())
    is_too_small = request.min_vcpus > sizes.vcpus or request.min_memory_mib > sizes.memory_mib
    if differs or is_too_small or request.template not in (None, origin.template.name):
        raise BadRequest(
            f"This sandbox comes from a snapshot, which fixes its template and its size: {sizes.vcpus} vCPU, "
            f"{sizes.memory_mib} MiB of memory and {sizes.disk_mib} MiB of disk."
        )
    if request.volumes and request.volumes != origin.volumes:
        raise BadRequest("This sandbox comes from a snapshot, which fixes its volumes. Leave them out.")


def _check_scope(caller: Caller, request: Create) -> None:
    if caller.sandbox is not None:
        raise NotAllowed(f"This token reaches only sandbox {caller.sandbox}, and may not make another.")
    if caller.labels and request.snapshot is not None:
        raise NotAllowed("A token for a label may not use its tenant's snapshots.")
    for name, value in caller.labels.items():
        if (request.labels or {}).get(name, value) != value:
            raise NotAllowed(f"This token sets the label `{printable(name, 128)}` itself. Leave it out.")
