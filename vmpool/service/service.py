"""Builds the service from its parts, and starts and stops it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from vmpool import __version__, deadlines
from vmpool.errors import HostError, going_away
from vmpool.guests.restore import GuestStarter
from vmpool.host.tasks import Tasks, in_thread, logging_failure, until, wait_at_most
from vmpool.pool.manager import PoolManager
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.service.alerts import Alerts
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import DAEMON, Caller
from vmpool.service.lifecycle import eviction, recovery
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.lifecycle.fork import Forker
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.save_queue import SaveQueue
from vmpool.service.lifecycle.saver import Saver
from vmpool.service.peers import Peers
from vmpool.service.reload import Load, Reloader
from vmpool.service.sandboxes.sandbox import Cause
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.sidecars.urls import Urls
from vmpool.service.state import LocalState

_TIDY_EVERY_S = 30
_LAST_WEBHOOKS_S = 2
_FOLLOW_FILES_EVERY_S = 2 * deadlines.SCALE


class Service:
    """Owns the parts of a daemon, below its fronts. Each part gets the others that it uses from here."""

    def __init__(
        self, local: LocalState, load: Load, peers: Peers | None = None, address: str | None = None
    ) -> None:
        self.local = local
        self.peers = peers = peers or Peers(SnapshotCatalog(local.saved))
        self.http_address = address
        self.config = config = local.config
        may_grow = local.admission.host_has_spare_memory
        self.pools = PoolManager(
            config, local.state_dir, peers.catalog, local.burst_gate, local.reaper, may_grow
        )
        # What the two sidecars report comes back up through this object, since the manager needs them first.
        self.monitor = monitor = MonitorClient(local, lambda *alert: self._alerts.raise_alert(*alert))
        self.gateway = gateway = GatewayClient(local, monitor, peers, self._on_visit)
        self.urls = Urls(config.now.ports, gateway.process, local.store.tag)
        starter = GuestStarter(config, local.state_dir, local.reaper)
        queue = SaveQueue(config, local.admission)
        self.saver = Saver(local.saved, peers.catalog, local.quotas, queue)
        self.manager = manager = SandboxManager(local, gateway, monitor, starter, self.saver)
        self.forker = Forker(local, manager, starter, queue)
        self.factory = SandboxFactory(local, manager, self.pools, peers.catalog, starter, gateway, monitor)
        self.reloader = Reloader(local, load, self.pools, gateway, monitor, peers)
        self._alerts = Alerts(config, local.audit, manager)
        self._upkeep = Tasks()
        self._has_started = False

    @property
    def unready(self) -> str | None:
        """Says why a load balancer should send new work elsewhere, if it should."""
        if self.local.audit.refuses:
            return "the audit log cannot be written"
        if closed := self.local.phase.closed:
            return closed
        if all(self.pools[name].is_failing for name in self.pools):
            return "no pool can start a sandbox"
        return None

    @property
    def state(self) -> str:
        """Gives the daemon's state as one word, for the other nodes."""
        return self.local.phase.closed or ("unready" if self.unready else "serving")

    async def identify(self, token: str) -> Caller:
        """Returns who a token stands for, or raises NotAllowed."""
        return await self.local.auth.identify(token, self.peers.fetch_tokens)

    async def identify_by_key(self, sandbox_id: str | None, credential: Credential) -> Caller | None:
        """Returns who holds a key to a sandbox of any node."""
        self.local.phase.check_is_serving()
        caller = self.local.keys.find(sandbox_id, credential)
        caller = caller or await self.peers.find_key(sandbox_id, credential)
        if not caller:
            self.local.auth.note_refusal()
        return caller

    async def start(self) -> None:
        """Adopts sandboxes and fills the pools. If this fails, `close` leaves them to the next daemon."""
        local = self.local
        async with self.reloader.lock:
            local.store.keep_off_the_disk()
            local.auth.follow_config()
            await local.audit.open()
            self.monitor.start()
            await in_thread(local.saved.load)
            (await self.gateway.prepare(self.config.now))()
            await recovery.recover(local, self.manager, self.gateway, self.monitor)
            await local.reaper.removals.wait()
            await self.peers.fetch_templates(self.config.now)
            await self.pools.apply(self.config.now, lambda: None)
            await self.monitor.wait_until_up()
            with_urls = [sandbox.lease for sandbox in local.sandboxes if sandbox.lease.urls]
            for lease in with_urls:
                self.gateway.set_urls(lease.id, lease.urls)
            self.urls.start(with_urls)
            self._tidy()
        # Only now: starts that fail over and over must not push older records out of the log.
        self._has_started = True
        local.audit.add("daemon", outcome="started", version=__version__)

    def begin_upkeep(self) -> None:
        """Starts the background work. This comes just before callers are let in."""
        table = self.local.sandboxes
        self._upkeep.start(recovery.wait_for_callers(self.manager, [box for box in table if box.in_use]))
        self._upkeep.start(self.local.audit.run_maintenance())
        self._upkeep.start(eviction.watch_memory(self.manager, table, self.local.admission))
        self._upkeep.start(_every(_TIDY_EVERY_S, self._tidy_and_flush))
        self._upkeep.start(_every(_FOLLOW_FILES_EVERY_S, self.pools.follow_files))

    async def wind_down(self) -> None:
        """Lets changes finish. After a stop no sandbox runs; after a restart all do, and `detach` follows."""
        how, table = self.local.phase.ending.result(), self.local.sandboxes
        self._upkeep.cancel()
        self.reloader.tasks.cancel()
        closing = self.pools.close(going_away(how))
        # A pause that has begun may finish, since its sandbox then outlives the daemon.
        await until(lambda: not self.manager.tasks and not any(box.lock.locked() for box in table))
        # Claims that already hold a clone become sandboxes, and share their fate.
        await until(lambda: not self.local.admission.arriving)
        if how == "stopping":
            for sandbox in list(table.resident.values()):
                self.manager.end(sandbox, Cause("daemon_stopped", "the daemon was stopped"), force=True)
        await closing

    def detach(self) -> None:
        """Leaves the sandboxes that still run to the next daemon."""
        self.local.phase.has_detached = True
        self.manager.detach_all()

    async def close(self) -> None:
        """Ends the sidecars and the background work, and closes the audit log."""
        local = self.local
        self.detach()
        self._upkeep.cancel()
        self.reloader.tasks.cancel()
        await self.monitor.close()
        await self.gateway.close()
        await self.pools.close(going_away("stopping"))
        for owner in (self._upkeep, self.reloader.tasks, local.reaper.removals, self.manager.tasks):
            await owner.wait()
        await local.saved.close()
        await wait_at_most(_LAST_WEBHOOKS_S, self._alerts.webhooks.wait())
        self._alerts.webhooks.cancel()
        with suppress(HostError):
            self.monitor.baselines.save()
        if self._has_started:
            ending = local.phase.ending
            local.audit.add("daemon", outcome=ending.result() if ending.done() else "failed")
        await local.audit.close()

    def _on_visit(self, sandbox_id: str) -> None:
        if not (sandbox := self.local.sandboxes.by_id.get(sandbox_id)):
            return
        if not sandbox.is_paused:
            sandbox.note_visit()
            self.gateway.attach(sandbox)
        elif not sandbox.lock.locked():
            self.manager.in_background(self.manager.use(DAEMON, sandbox_id))

    def _tidy(self) -> None:
        local = self.local
        if most_s := self.config.now.limits.max_paused_s:
            eviction.end_long_paused(self.manager, local.sandboxes, most_s)
        local.rates.tidy()
        local.tokens.drop_expired()
        local.store.drop_old_tombstones()
        self.monitor.baselines.save()
        in_use = self.pools.parts_in_use()
        if in_use is not None and not local.admission.arriving:
            for sandbox in local.sandboxes.resident.values():
                in_use.update(part.key for part in sandbox.origin.parts.values())
            local.saved.drop_unused_parts(in_use)

    async def _tidy_and_flush(self) -> None:
        self._tidy()
        await in_thread(self.local.store.checkpoint)


async def _every(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        with logging_failure():
            await work()
