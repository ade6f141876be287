"""Builds the service from its parts, and starts and stops it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from vmpool import __version__, deadlines, ids
from vmpool.errors import HostError, going_away
from vmpool.guests.restore import GuestStarter
from vmpool.host.tasks import Tasks, in_thread, logging_failure, until, wait_at_most
from vmpool.images.catalog import ImageCatalog
from vmpool.pool.manager import PoolManager
from vmpool.saved.catalog import SnapshotCatalog
from vmpool.saved.lease import Lease
from vmpool.service.admission import Resources
from vmpool.service.alerts import Alerts
from vmpool.service.auth.keys import Credential
from vmpool.service.builds.detached import DetachedBuilds
from vmpool.service.builds.manager import BuildManager
from vmpool.service.builds.storage import BuildStorage
from vmpool.service.caches import Caches
from vmpool.service.caller import Caller
from vmpool.service.lifecycle import activity, recovery
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.lifecycle.eviction import Evictor
from vmpool.service.lifecycle.fork import Forker
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.lifecycle.save_queue import SaveQueue
from vmpool.service.lifecycle.saver import Saver
from vmpool.service.lifecycle.stopping import pause_all
from vmpool.service.lifecycle.tenant_parts import PartFinder
from vmpool.service.lifecycle.timekeeper import Timekeeper
from vmpool.service.peers import Peers
from vmpool.service.reload import Load, Reloader
from vmpool.service.sandboxes.sandbox import Cause, Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.sidecars.urls import Urls
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

_TIDY_EVERY_S = 30
_LAPSED_URLS_EVERY_S = 0.5
_LAST_WEBHOOKS_S = 2
_FOLLOW_FILES_EVERY_S = 2 * deadlines.SCALE


class Service:
    """Owns the parts of a daemon, below its fronts. Each part gets the others that it uses from here."""

    def __init__(
        self, local: LocalState, load: Load, peers: Peers | None = None, address: str | None = None
    ) -> None:
        self.local = local
        self.peers = peers = peers or Peers(SnapshotCatalog(local.saved), ImageCatalog(local.tenant_images))
        self.http_address = address
        self.config = config = local.config
        may_grow = local.admission.host_has_spare_memory
        self.pools = PoolManager(
            config, local.state_dir, peers.catalog, local.burst_gate, local.reaper, may_grow
        )
        # What a lower part reports comes back up through this object, since those above it need it first.
        self.monitor = monitor = MonitorClient(local, self._on_alert)
        self.gateway = gateway = GatewayClient(local, monitor, peers, self._on_visit)
        self.urls = Urls(config.now.ports, gateway.process, local.store.tag)
        starter = GuestStarter(config, local.state_dir, local.reaper)
        queue = SaveQueue(config, local.admission, self._free_storage)
        self.saver = Saver(local, peers, gateway, queue, self._free_storage)
        manager = SandboxManager(
            local, gateway, monitor, starter, self.saver, self._on_timer, self._on_shortage
        )
        self.manager = manager
        self._timekeeper = Timekeeper(local, manager)
        self.caches = Caches(local, self.pools, peers)
        self._evictor = Evictor(local, manager, self.pools, self.caches)
        self.forker = Forker(local, manager, starter, queue)
        parts = PartFinder(local, peers)
        self.factory = SandboxFactory(local, manager, self.pools, peers, starter, gateway, monitor, parts)
        storage = BuildStorage(local, peers, self.caches, self._free_storage)
        self.builds = BuildManager(local, peers, manager, gateway, storage)
        self.detached_builds = DetachedBuilds(self.builds, local.auth, local.audit)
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
        sandbox_id = sandbox_id and ids.without_secret(sandbox_id)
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
            local.pool_access.record_old_grants()
            await local.audit.open()
            self.monitor.start()
            await in_thread(local.saved.load)
            await in_thread(local.tenant_images.load)
            await self.builds.remove_leftovers()
            (await self.gateway.prepare(self.config.now))()
            await recovery.recover(local, self.manager, self.gateway, self.monitor)
            await local.reaper.removals.wait()
            await self.peers.fetch_templates(self.config.now.pool_templates)
            await self.pools.apply(self.config.now, lambda: None)
            await self.monitor.wait_until_up()
            with_urls = [sandbox.lease for sandbox in local.sandboxes if sandbox.lease.urls]
            for lease in with_urls:
                self.gateway.set_urls(lease.id, self._without_lapsed_urls(lease).urls)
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
        self._upkeep.start(self._evictor.watch_memory())
        self._upkeep.start(activity.watch_activity(self.local))
        self._upkeep.start(self._timekeeper.stop_clocks_while_refusing())
        self._upkeep.start(_every(_LAPSED_URLS_EVERY_S, self._revoke_lapsed_urls))
        self._upkeep.start(_every(_TIDY_EVERY_S, self._tidy_and_flush))
        self._upkeep.start(_every(_TIDY_EVERY_S, self.caches.tidy))
        self._upkeep.start(_every(_FOLLOW_FILES_EVERY_S, self.pools.follow_files))

    async def wind_down(self) -> None:
        """Lets changes finish. After a stop no sandbox runs; after a restart all do, and `detach` follows."""
        how, table = self.local.phase.ending.result(), self.local.sandboxes
        self._upkeep.cancel()
        self.reloader.tasks.cancel()
        closing = self.pools.close(going_away(how))
        await self.builds.stop(going_away(how))
        # A pause that has begun may finish, since its sandbox then outlives the daemon.
        await until(lambda: not self.manager.tasks and not any(box.lock.locked() for box in table))
        # Claims that already hold a clone become sandboxes, and share their fate.
        await until(lambda: not self.local.admission.arriving)
        if how == "stopping":
            await self._stop_sandboxes()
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
        self.detached_builds.tasks.cancel()
        await self.detached_builds.tasks.wait()
        await self.monitor.close()
        await self.gateway.close()
        await self.pools.close(going_away("stopping"))
        for owner in (self._upkeep, self.reloader.tasks, local.reaper.removals, self.manager.tasks):
            await owner.wait()
        await self.caches.tasks.wait()
        await local.saved.finish_deletions()
        await wait_at_most(_LAST_WEBHOOKS_S, self._alerts.webhooks.wait())
        self._alerts.webhooks.cancel()
        with suppress(HostError):
            self.monitor.baselines.save()
        if self._has_started:
            ending = local.phase.ending
            local.audit.add("daemon", outcome=ending.result() if ending.done() else "failed")
        await local.audit.close()

    async def _stop_sandboxes(self) -> None:
        """Pauses or discards the sandboxes. One that cannot be saved stands still for the next daemon."""
        table, discards = self.local.sandboxes, self.local.phase.discards
        for sandbox in list(table.resident.values()):
            if discards or sandbox.lease.once:
                self.manager.end(sandbox, Cause("daemon_stopped", "the daemon was stopped"))
        for problem in await pause_all(self.manager, table):
            log.error("A sandbox could not be paused, and is left to the next daemon. %s", problem)
        for sandbox in table.resident.values():
            assert sandbox.resident
            sandbox.resident.machine.suspend()

    def _on_alert(self, sandbox: Sandbox, rule: str, event: dict[str, str]) -> None:
        self._alerts.raise_alert(sandbox, rule, event)

    async def _on_timer(self, sandbox: Sandbox) -> None:
        await self._timekeeper.expire(sandbox)

    async def _on_shortage(self, tenant: str, wanted: Resources) -> None:
        await self._evictor.make_room(tenant, wanted)

    def _free_storage(self, wanted_bytes: int, tenant: str | None) -> list[asyncio.Task[None]]:
        return self._evictor.free_storage(wanted_bytes, tenant)

    def _on_visit(self, sandbox_id: str) -> None:
        if not (sandbox := self.local.sandboxes.by_id.get(sandbox_id)):
            return
        if not sandbox.is_paused:
            sandbox.note_visit()
            self.gateway.attach(sandbox)
        elif not sandbox.lock.locked():
            visitor = Caller(sandbox.lease.tenant, sandbox=sandbox_id)
            self.manager.in_background(self.manager.use(visitor, sandbox_id))

    async def _revoke_lapsed_urls(self) -> None:
        """Polls, because `vmpool token revoke` works on the state and not through the daemon."""
        for sandbox in filter(None, map(self.local.sandboxes.by_id.get, self.gateway.sandboxes_with_urls())):
            if (lease := self._without_lapsed_urls(sandbox.lease)) is not sandbox.lease:
                # At once, since the lease may have to wait for a save.
                self.gateway.set_urls(sandbox.id, lease.urls)
                if not sandbox.lock.locked():
                    self.manager.in_background(self.manager.update(sandbox, self._without_lapsed_urls))

    def _without_lapsed_urls(self, lease: Lease) -> Lease:
        lapsed = [
            key for key, holder in lease.url_holders.items() if not self.local.keys.holder_of(key, holder)
        ]
        return lease.without_urls(lapsed) if lapsed else lease

    def _tidy(self) -> None:
        local = self.local
        self._timekeeper.end_long_paused()
        local.rates.tidy()
        local.audit.shares.tidy()
        local.tokens.drop_expired()
        local.store.drop_old_tombstones()
        self.monitor.baselines.save()
        self.caches.drop_unused_parts()

    async def _tidy_and_flush(self) -> None:
        self._tidy()
        await in_thread(self.local.store.checkpoint)


async def _every(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        with logging_failure():
            await work()
