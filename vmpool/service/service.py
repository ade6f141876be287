"""Owns the pools and every sandbox, from its claim until its machine is gone."""

import asyncio
import base64
import dataclasses
import logging
import os
import time
from pathlib import Path
from typing import Any

from vmpool import __version__, deadlines
from vmpool.config import Config
from vmpool.errors import AtCapacity, BadRequest, HostError, NotAllowed, SandboxGone
from vmpool.host.tasks import Tasks, in_thread
from vmpool.pool.guest import Guest
from vmpool.pool.pools import Pools
from vmpool.runtimes.machine import Machine
from vmpool.service.caller import Caller
from vmpool.service.network import Network
from vmpool.service.requests import Create
from vmpool.service.sandbox import Sandbox
from vmpool.service.store import Lease, Store
from vmpool.service.urls import Urls
from vmpool.text import printable

log = logging.getLogger(__name__)

_REMEMBERED_ENDS = 10_000
_CHECKPOINT_EVERY_S = 30


def _new_id() -> str:
    """A DNS label of 26 characters, with 120 random bits."""
    return "sb" + base64.b32encode(os.urandom(15)).decode().lower()


class Service:
    def __init__(self, config: Config, state_dir: Path, store: Store) -> None:
        self.limits = config.limits
        self.http_address: str | None = None
        self._pools = Pools(config, state_dir)
        self.network = Network(config, state_dir)
        self.urls = Urls(config, self.network.gateway)
        self._machines = state_dir / "machines"
        self._store = store
        self._sandboxes: dict[str, Sandbox] = {}
        self._claiming = 0
        self._ends: dict[str, tuple[str, str, str, str]] = {}
        self._removals = self._pools.removals
        self.lull = self._pools.lull
        self._upkeep = Tasks()
        self._started_at = time.time()

    def __len__(self) -> int:
        return len(self._sandboxes)

    async def start(self) -> None:
        """If this fails, `detach` leaves adopted sandboxes for the next daemon."""
        self._store.keep_off_the_disk()
        await self.network.start()
        await self._adopt()
        self.urls.start([sandbox.lease for sandbox in self._sandboxes.values()])
        await self._pools.open()
        self._upkeep.start(self._checkpoint_forever())

    async def close(self) -> None:
        closing = asyncio.create_task(self._pools.close())
        # Lets claims that already hold a clone become sandboxes, so that they are ended below.
        await asyncio.sleep(0)
        while self._sandboxes or self._claiming:
            for sandbox in list(self._sandboxes.values()):
                self.end(sandbox, "daemon_stopped", "the daemon was stopped")
            await asyncio.sleep(0)
        await closing
        await self.detach()

    async def detach(self) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.stop_clock()
            sandbox.guest.end()
        self._upkeep.cancel()
        await self.network.close()
        await self._pools.close()
        await self._upkeep.wait()
        await self._removals.wait()

    async def create(self, caller: Caller, request: Create, store: bool = True) -> Sandbox:
        """A sandbox that is not stored is removed, and not adopted, after a crash."""
        pool = self._pools[self._pool_name(caller, request.pool)]
        idle_timeout_s = self._within("idle_timeout_s", request.idle_timeout_s)
        lifetime_s = self._within("max_lifetime_s", request.max_lifetime_s)
        rules = self.network.policies.narrow(pool.name, request.allow, request.deny)
        if len(self._sandboxes) + self._claiming >= self.limits.max_sandboxes:
            raise AtCapacity(
                f"The host is at capacity, with {self.limits.max_sandboxes} sandboxes "
                "(limits.max_sandboxes). Kill one that you no longer need, or try again shortly."
            )
        self._claiming += 1
        try:
            while (guest := await pool.claim(caller.tenant)).ended:
                self._removals.start(guest)
        finally:
            self._claiming -= 1
        now = time.time()
        lease = Lease(
            id=_new_id(),
            machine=guest.machine.id,
            tenant=caller.tenant,
            pool=pool.name,
            created_at=now,
            expires_at=now + lifetime_s,
            idle_timeout_s=idle_timeout_s,
            env=request.env or {},
            labels=request.labels or {},
            memory_mib=pool.config.memory_mib,
            disk_mib=pool.config.disk_mib,
            max_processes=pool.config.max_processes,
            **rules,
        )
        sandbox = self._sandboxes[lease.id] = Sandbox(lease, guest, self.end)
        self.network.watch(sandbox)
        if store:
            self.store(sandbox)
        return sandbox

    def store(self, sandbox: Sandbox) -> None:
        try:
            self._store.save_lease(sandbox.lease)
        except HostError:
            if not sandbox.stored:
                self.end(sandbox, "lost", "its lease could not be stored")
            raise
        sandbox.stored = True
        sandbox.guest.rest_when_idle()

    def amend(self, sandbox: Sandbox, **fields: Any) -> None:
        """Changes the lease, unless that cannot be stored."""
        if sandbox.stored:
            self._store.save_lease(dataclasses.replace(sandbox.lease, **fields))
        vars(sandbox.lease).update(fields)

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        lease = sandbox.lease
        shown = ("id", "tenant", "pool", "labels", "created_at", "expires_at", "idle_timeout_s", "deny")
        return {
            "runtime": sandbox.guest.runtime,
            "allow": self.network.policies.allowed(lease),
            **{key: getattr(lease, key) for key in shown},
        }

    def find(self, caller: Caller, sandbox_id: str) -> Sandbox:
        """Another tenant's sandbox looks exactly like none."""
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox and caller.may_reach(sandbox.lease.tenant, sandbox.lease.pool):
            return sandbox
        if (end := self._ends.get(sandbox_id)) and caller.may_reach(*end[:2]):
            raise _gone(sandbox_id, *end[2:])
        raise SandboxGone(
            f"There is no sandbox {printable(sandbox_id, 40)}. Check the id, or create a new sandbox.",
            "not_found",
        )

    def list_for(self, caller: Caller) -> list[Sandbox]:
        if not caller.may_list:
            raise NotAllowed("This token may not list sandboxes. One made with `--allow-list` may.")
        return [box for box in self._sandboxes.values() if caller.may_reach(box.lease.tenant, box.lease.pool)]

    def extend(self, sandbox: Sandbox, seconds: float) -> None:
        """Makes the sandbox last at least `seconds` from now, used or not."""
        lease, now = sandbox.lease, time.time()
        if now + seconds > lease.created_at + self.limits.max_lifetime_s:
            raise BadRequest(
                f"That would take the sandbox past {self.limits.max_lifetime_s:g} s (limits.max_lifetime_s)."
            )
        lease.expires_at = max(lease.expires_at, now + seconds)
        lease.idle_not_before = max(lease.idle_not_before, now + seconds)
        sandbox.set_clock()
        self.store(sandbox)

    def end(
        self, sandbox: Sandbox, reason: str, detail: str, awaited: bool = False
    ) -> asyncio.Task[None] | None:
        """The sandbox is gone at once. The task, given the first time only, removes its machine."""
        lease = sandbox.lease
        if not self._sandboxes.pop(lease.id, None):
            return None
        log.log(
            logging.DEBUG if reason == "killed" else logging.INFO, "Sandbox %s ended: %s", lease.id, detail
        )
        sandbox.stop_clock()
        sandbox.guest.end(_gone(lease.id, reason, detail))
        self.network.forget(sandbox)
        self._remember_end(lease, reason, detail)
        if sandbox.stored:
            self._forget(lease)
        return self._removals.start(sandbox.guest, awaited)

    def status(self, caller: Caller) -> dict[str, Any]:
        own = [
            box.lease
            for box in self._sandboxes.values()
            if caller.may_reach(box.lease.tenant, box.lease.pool)
        ]
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_s": time.time() - self._started_at,
            "listen": self.http_address,
            "ports_listen": self.urls.address,
            "gateway_pid": self.network.gateway.pid,
            "sandboxes": len(own),
            "pools": {
                name: {**status, "sandboxes": sum(lease.pool == name for lease in own)}
                for name, status in self._pools.status().items()
                if caller.may_use(name)
            },
        }

    def _pool_name(self, caller: Caller, wanted: str | None) -> str:
        usable = [name for name in self._pools if caller.may_use(name)]
        name = wanted if wanted is not None else "default" if "default" in usable or not usable else usable[0]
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

    def _remember_end(self, lease: Lease, reason: str, detail: str) -> None:
        self._ends[lease.id] = (lease.tenant, lease.pool, reason, detail)
        if len(self._ends) > _REMEMBERED_ENDS:
            del self._ends[next(iter(self._ends))]

    def _forget(self, lease: Lease) -> None:
        try:
            self._store.delete_lease(lease.id)
        except HostError as error:
            # The machine goes all the same, and the next start drops a lease that has none.
            log.error("%s", error)

    async def _adopt(self) -> None:
        """Takes over the claimed sandboxes of a daemon that died, and removes all else that it left."""
        found = [Machine.found(path) for path in self._machines.iterdir()] if self._machines.exists() else []
        machines = {machine.id: machine for machine in found}
        greetings = []
        for lease in self._store.leases():
            if lease.machine in machines and not machines[lease.machine].exited.done():
                sandbox = self._sandboxes[lease.id] = Sandbox(
                    lease, Guest(machines.pop(lease.machine)), self.end
                )
                sandbox.stored = True
                greetings.append(self._greet(sandbox))
            else:
                self._remember_end(lease, "lost", "it stopped while the daemon was away")
                self._forget(lease)
        for machine in machines.values():
            self._upkeep.start(machine.remove())
        await asyncio.gather(*greetings)
        await self._upkeep.wait()
        await self._removals.wait()
        if found:
            log.info("Adopted %d sandboxes and removed %d leftovers", len(self), len(found) - len(self))

    async def _greet(self, sandbox: Sandbox) -> None:
        try:
            await sandbox.guest.link.connect(deadlines.RECONNECT_S)
            sandbox.guest.rest_when_idle()
            await self.network.resume(sandbox)
        except (OSError, SandboxGone):
            self.end(sandbox, "lost", "its agent did not answer the restarted daemon")

    async def _checkpoint_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_EVERY_S)
            try:
                await in_thread(self._store.checkpoint)
            except HostError as error:
                log.error("%s", error)


def _gone(sandbox_id: str, reason: str, detail: str) -> SandboxGone:
    return SandboxGone(
        f"Sandbox {sandbox_id} is gone: {detail}. Its variables and files are lost; create a new sandbox.",
        reason,
    )
