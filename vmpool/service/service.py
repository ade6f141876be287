"""Puts the service's parts together, starts and stops them, and serves claims."""

import asyncio
import logging
import os
import time
from pathlib import Path
from typing import Any

from vmpool import __version__
from vmpool.config import Config
from vmpool.errors import BadRequest, NotAllowed, VmpoolError
from vmpool.host.tasks import Tasks, in_thread
from vmpool.pool.guest import Guest
from vmpool.pool.pools import Pools
from vmpool.saved.shelf import Saved, Shelf
from vmpool.service.adoption import adopt
from vmpool.service.branching import Branching
from vmpool.service.caller import Caller
from vmpool.service.network import Network
from vmpool.service.pausing import Pausing
from vmpool.service.requests import Create
from vmpool.service.roster import Roster, new_id
from vmpool.service.sandbox import Sandbox
from vmpool.service.store import Lease, Store
from vmpool.service.urls import Urls
from vmpool.text import printable

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY_S = 30
_SHOWN = ("id", "tenant", "pool", "labels", "created_at", "expires_at", "idle_timeout_s", "deny")


class Service:
    def __init__(self, config: Config, state_dir: Path, store: Store) -> None:
        self.limits = config.limits
        self.http_address: str | None = None
        self._shelf = Shelf(state_dir, config.limits.max_stored_mib)
        self.pools = Pools(config, state_dir, self._shelf)
        self.lull = self.pools.lull
        self.network = Network(config, state_dir)
        self.urls = Urls(config, self.network.gateway)
        self.roster = Roster(config.limits.max_sandboxes, store, self.network, self.pools.removals)
        self.pausing = Pausing(config, self.roster, self._shelf, self.pools)
        self.branching = Branching(self.roster, self.pausing, self._shelf, self.pools)
        self.network.on_visit = self._on_visit
        self._state_dir = state_dir
        self._store = store
        self._upkeep = Tasks()
        self._started_at = time.time()

    def __len__(self) -> int:
        return len(self.roster.running)

    async def start(self) -> None:
        """If this fails, `detach` leaves adopted sandboxes for the next daemon."""
        self._store.keep_off_the_disk()
        await in_thread(self._shelf.load)
        await self.network.start()
        await adopt(
            self._state_dir / "machines", self._store.leases(), self.roster, self._shelf, self.network
        )
        await self.pools.removals.wait()
        await self.pools.open()
        with_urls = [lease for lease, _ in self._all() if lease.urls]
        for lease in with_urls:
            self.network.set_urls(lease.id, lease.urls)
        self.urls.start(with_urls)
        self._tidy()
        self._upkeep.start(self._keep_up_forever())

    async def close(self) -> None:
        self.roster.closed = True
        closing = asyncio.create_task(self.pools.close())
        # A pause that has begun may finish, since its sandbox then outlives the daemon.
        while self.pausing.turns or self.pausing.tasks:
            await asyncio.sleep(0.01)
        # Claims that already hold a clone become sandboxes, and are ended as well.
        while self.roster.running or self.roster.arriving:
            for sandbox in list(self.roster.running.values()):
                self.roster.end(sandbox, "daemon_stopped", "the daemon was stopped")
            await asyncio.sleep(0.001)
        await closing
        await self.detach()

    async def detach(self) -> None:
        for sandbox in self.roster.running.values():
            sandbox.stop_clock()
            sandbox.guest.end()
        self._upkeep.cancel()
        await self.network.close()
        await self.pools.close()
        await self._upkeep.wait()
        await self.pools.removals.wait()
        await self._shelf.close()

    async def create(self, caller: Caller, request: Create, lasting: bool = True) -> Sandbox:
        """A sandbox that is not lasting is never paused, and after a crash it is removed."""
        if request.from_disk and request.snapshot is None:
            raise BadRequest("from_disk is for a sandbox that is created from a snapshot.")
        saved = None if request.snapshot is None else self.branching.find_snapshot(caller, request.snapshot)
        inherited = saved.manifest.lease if saved else {}
        pool = self.pools[self._pool_name(caller, request.pool, inherited.get("pool"))]
        idle_timeout_s = self._within("idle_timeout_s", request.idle_timeout_s)
        lifetime_s = self._within("max_lifetime_s", request.max_lifetime_s)
        if saved and request.allow is None and request.deny is None:
            rules = {key: inherited[key] for key in ("allow", "deny")}
        else:
            rules = self.network.policies.narrow(pool.name, request.allow, request.deny)
        with self.roster.room_for(1):
            guest = await (
                self._start_saved(caller, request, saved, pool.name)
                if saved
                else self._claim(caller, pool.name)
            )
        now, sizes = time.time(), guest.machine.record["origin"]["sizes"]
        lease = Lease(
            id=new_id(),
            machine=guest.machine.id,
            tenant=caller.tenant,
            pool=pool.name,
            created_at=now,
            expires_at=now + lifetime_s,
            idle_timeout_s=idle_timeout_s,
            env=(inherited["env"] if saved else self.pools.env_of(pool.name)) | (request.env or {}),
            labels=request.labels or {},
            memory_mib=sizes["memory_mib"],
            disk_mib=sizes["disk_mib"],
            max_processes=sizes["max_processes"],
            pauses_when_idle=lasting and pool.config.on_idle == "pause",
            **rules,
        )
        sandbox = self.roster.enter(lease, guest)
        if lasting:
            self.roster.store(sandbox)
        return sandbox

    def describe(self, found: Sandbox | Saved) -> dict[str, Any]:
        if isinstance(found, Sandbox):
            lease, state = found.lease, {"runtime": found.guest.runtime, "paused": False}
        else:
            lease, state = (
                Lease(**found.manifest.lease),
                {"runtime": found.manifest.origin["runtime"], "paused": True},
            )
        shown = {key: getattr(lease, key) for key in _SHOWN}
        return {
            **state,
            **shown,
            "allow": self.network.policies.allowed(lease),
            "pauses": lease.pauses_when_idle,
        }

    def list_for(self, caller: Caller) -> list[Sandbox | Saved]:
        if not caller.may_list:
            raise NotAllowed("This token may not list sandboxes. One made with `--allow-list` may.")
        return [found for lease, found in self._all() if caller.may_reach(lease.tenant, lease.pool)]

    def extension(self, lease: Lease, seconds: float) -> dict[str, Any]:
        """The lease's fields that make it last at least `seconds` from now, used or not."""
        until = time.time() + seconds
        if until > lease.created_at + lease.paused_s + self.limits.max_lifetime_s:
            raise BadRequest(
                f"That would take the sandbox past {self.limits.max_lifetime_s:g} s (limits.max_lifetime_s)."
            )
        return {
            "expires_at": max(lease.expires_at, until),
            "idle_not_before": max(lease.idle_not_before, until),
        }

    def status(self, caller: Caller) -> dict[str, Any]:
        own = [pair for pair in self._all() if caller.may_reach(pair[0].tenant, pair[0].pool)]
        running = [lease for lease, found in own if isinstance(found, Sandbox)]
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_s": time.time() - self._started_at,
            "listen": self.http_address,
            "ports_listen": self.urls.address,
            "gateway_pid": self.network.gateway.pid,
            "sandboxes": len(running),
            "paused": len(own) - len(running),
            "stored_bytes": self._shelf.stored_bytes(caller.tenant),
            "pools": {
                name: {**status, "sandboxes": sum(lease.pool == name for lease in running)}
                for name, status in self.pools.status().items()
                if caller.may_use(name)
            },
        }

    def _all(self) -> list[tuple[Lease, Sandbox | Saved]]:
        paused = [(Lease(**saved.manifest.lease), saved) for saved in self.pausing.all_paused()]
        return [*((sandbox.lease, sandbox) for sandbox in self.roster.running.values()), *paused]

    async def _claim(self, caller: Caller, pool: str) -> Guest:
        while (guest := await self.pools[pool].claim(caller.tenant)).ended:
            self.pools.removals.start(guest)
        return guest

    async def _start_saved(self, caller: Caller, request: Create, saved: Saved, pool: str) -> Guest:
        what = f"the snapshot `{saved.manifest.name}`"
        return await self.pools.start_saved(
            saved, pool, what, True, caller.consents(request.accept_old_runtime), request.from_disk
        )

    def _pool_name(self, caller: Caller, wanted: str | None, preferred: str | None) -> str:
        usable = [name for name in self.pools if caller.may_use(name)]
        usual = next((name for name in (preferred, "default", *usable) if name in usable), "default")
        name = usual if wanted is None else wanted
        if name in usable:
            return name
        choices = f"Use one of: {', '.join(usable)}." if usable else "Ask the operator for another token."
        if not caller.may_use(name):
            raise NotAllowed(f"This token may not use the pool `{printable(name, 64)}`. {choices}")
        raise BadRequest(f"There is no pool `{printable(name, 64)}`. {choices}")

    def _within(self, key: str, wanted: float | None) -> float:
        most: float = getattr(self.limits, key)
        if wanted and wanted > most:
            raise BadRequest(f"{key} may be at most {most:g} (limits.{key}).")
        return wanted or most

    def _on_visit(self, sandbox_id: str) -> None:
        if sandbox := self.roster.running.get(sandbox_id):
            sandbox.note_visit()
            self.network.attach(sandbox)
        else:
            self.pausing.wake_for_visitor(sandbox_id)

    def _tidy(self) -> None:
        self.pausing.expire()
        if not self.roster.arriving:
            origins = [box.guest.machine.record.get("origin", {}) for box in self.roster.running.values()]
            self.pools.drop_unused(
                {part["key"] for origin in origins for part in origin.get("parts", {}).values()}
            )

    async def _keep_up_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_EVERY_S)
            try:
                await in_thread(self._store.checkpoint)
                self._tidy()
            except (OSError, VmpoolError) as error:
                log.error("%s", error)
