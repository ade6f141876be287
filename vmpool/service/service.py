"""Puts the service's parts together, and starts, reloads, drains and stops them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from vmpool import __version__, deadlines, metrics
from vmpool.audit.log import AuditLog
from vmpool.config import Config, LimitsConfig, LiveConfig
from vmpool.config.reloading import keep_fixed_keys
from vmpool.errors import HostError, VmpoolError, going_away
from vmpool.host.room import measure_room
from vmpool.host.tasks import Tasks, in_thread
from vmpool.pool.pools import Pools
from vmpool.pool.starts import Starts
from vmpool.saved.shelf import Saved, Shelf
from vmpool.service.access import Access
from vmpool.service.admission import Admission
from vmpool.service.adoption import adopt, wait_for_callers
from vmpool.service.alerts import Alerts
from vmpool.service.baselines import Baselines
from vmpool.service.branching import Branching
from vmpool.service.claims import Claims
from vmpool.service.keys import Keys
from vmpool.service.lease import Lease, lease_of
from vmpool.service.network import Network
from vmpool.service.pausing import Pausing
from vmpool.service.peers import Peers
from vmpool.service.pressure import watch_room
from vmpool.service.quarantine import Quarantine
from vmpool.service.roster import Roster
from vmpool.service.sandbox import Sandbox
from vmpool.service.save_queue import SaveQueue
from vmpool.service.store import Store
from vmpool.service.tokens import Tokens
from vmpool.service.urls import Urls
from vmpool.service.watching import Watching

log = logging.getLogger(__name__)

Prepare = Callable[[Config], Awaitable[Callable[[], None]]]
"""Does all of a reload that can fail, and gives the rest."""

_TIDY_EVERY_S = 30
_LAST_WEBHOOKS_S = 2
_FOLLOW_FILES_EVERY_S = 2 * deadlines.SCALE


class Service:
    def __init__(self, config: Config, load: Callable[[], Config], state_dir: Path, store: Store) -> None:
        self.config = live = LiveConfig(config)
        self.started_at = time.time()
        self.http_address: str | None = None
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives `stopping` or `restarting`, when the daemon is to end."""
        self.peers: Peers | None = None
        self.shelf = Shelf(state_dir)
        self.audit = AuditLog(live, state_dir)
        self.watching = Watching(live, self.audit, Baselines(live, store))
        self.admission = Admission(live, measure_room(state_dir))
        self.pools = Pools(live, state_dir, self.shelf)
        self.pools.may_grow = self.admission.host_has_spare_memory
        self.lull = self.pools.lull
        self.network = Network(config, state_dir)
        self.network.on_visit = self._on_visit
        self.urls = Urls(config, self.network.gateway, store.tag)
        self.roster = Roster(
            self.admission, store, self.network, self.watching, self.audit, self.pools.removals
        )
        tokens = Tokens(store)
        keys = Keys(tokens, self.roster, self.shelf, store)
        self.access = Access(live, tokens, keys, self.admission.quotas, self.audit)
        starts = Starts(live, state_dir, self.shelf, self.pools.removals)
        saves = SaveQueue(live, self.admission, state_dir)
        self.pausing = Pausing(live, self.roster, self.shelf, starts, saves)
        self.branching = Branching(self.roster, self.pausing, self.shelf, starts, saves, self.pools.removals)
        self.claims = Claims(
            live, self.roster, self.pools, starts, self.branching, self.network, self.watching
        )
        self.quarantine = Quarantine(self.roster, self.pausing, self.network, self.audit)
        self._alerts = Alerts(live, self.audit, self.pausing, self.quarantine)
        self.watching.on_alert = self._alerts.raise_alert
        self.network.on_decision = self.watching.on_decision
        self.on_reload: list[Prepare] = [self.network.prepare]
        self._load = load
        self._state_dir = state_dir
        self._store = store
        self._upkeep = Tasks()
        self._reloading = asyncio.Lock()
        self._has_started = False

    @property
    def limits(self) -> LimitsConfig:
        return self.config.now.limits

    @property
    def unready(self) -> str | None:
        """Why a load balancer should send new work elsewhere."""
        failing = all(self.pools[name].is_failing for name in self.pools)
        if self.audit.refuses:
            return "the audit log cannot be written"
        return self.admission.closed or ("no pool can start a sandbox" if failing else None)

    def check_is_serving(self) -> None:
        """Once the next daemon has the sandboxes, they would look gone here."""
        if self.roster.has_let_go:
            raise going_away("restarting")

    def everything(self) -> list[tuple[Lease, Sandbox | Saved]]:
        paused = [(lease_of(saved), saved) for saved in self.pausing.all_paused()]
        return [*((sandbox.lease, sandbox) for sandbox in self.roster.running.values()), *paused]

    async def start(self) -> None:
        """If this fails, `detach` leaves adopted sandboxes for the next daemon."""
        async with self._reloading:
            await self._start()

    async def _start(self) -> None:
        self._store.keep_off_the_disk()
        self.access.follow_config()
        await self.audit.open()
        self.watching.start()
        await in_thread(self.shelf.load)
        (await self.network.prepare(self.config.now))()
        await adopt(self._state_dir / "machines", self._store.leases(), self.roster, self.shelf, self.network)
        for sandbox in list(self.roster.running.values()):
            if sandbox.lease.quarantine:
                self.pausing.tasks.start(self.quarantine.put_in([sandbox.lease.id], sandbox.lease.quarantine))
        await self.pools.removals.wait()
        if self.peers:
            await self.peers.prepare(self.config.now)
        await self.pools.apply(self.config.now, lambda: None)
        await self.watching.wait_until_up()
        with_urls = [lease for lease, _ in self.everything() if lease.urls]
        for lease in with_urls:
            self.network.set_urls(lease.id, lease.urls)
        self.urls.start(with_urls)
        self._tidy()
        # Only now: starts that fail over and over must not push older records out of the log.
        self._has_started = True
        self.audit.add("daemon", outcome="started", version=__version__)

    def begin_upkeep(self) -> None:
        """Comes just before callers are let in."""
        self._upkeep.start(wait_for_callers(self.roster, list(self.roster.running.values())))
        self._upkeep.start(self.audit.keep_up())
        self._upkeep.start(watch_room(self.roster, self._state_dir))
        self._upkeep.start(_every(_TIDY_EVERY_S, self._tidy_and_flush))
        self._upkeep.start(_every(_FOLLOW_FILES_EVERY_S, self.pools.follow_files))

    def reload(self) -> asyncio.Task[dict[str, list[str]] | VmpoolError]:
        """Changes all or nothing. The task returns its error, since after a signal nobody catches it."""
        return self._upkeep.start(self._reload())

    async def drain(self, wait_s: float) -> int:
        """Takes no new sandbox from now on. Gives how many still run after the wait."""
        if not self.admission.closed:
            log.info("Draining")
            self.admission.closed = "draining"
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await _until(lambda: not self.admission.total.sandboxes or not self.admission.closed, 0.05)
        return self.admission.total.sandboxes

    def cancel_drain(self) -> None:
        if self.admission.closed == "draining":
            log.info("Taking sandboxes again")
            self.admission.closed = None

    async def pause_all(self) -> None:
        """Afterwards nothing lasting runs, and nothing can start. If it fails, the daemon goes on serving."""
        before, self.admission.closed = self.admission.closed, "stopping"
        try:
            await _until(lambda: not self.admission.arriving)
            if problems := await self.pausing.pause_all():
                raise HostError(
                    f"The daemon was not stopped, since {len(problems)} sandboxes could not be paused. "
                    f"Those that were resume at their next call. {problems[0]}"
                )
        except BaseException:
            if not self.ending.done():
                self.admission.closed = before
            raise

    def end(self, how: str) -> None:
        if not self.ending.done():
            self.ending.set_result(how)

    async def wind_down(self) -> None:
        """After a stop no sandbox is left. After a restart they all are, and `roster.let_go` must follow."""
        how = self.admission.closed = self.ending.result()
        self._upkeep.cancel()
        closing = self.pools.close(going_away(how))
        # A pause that has begun may finish, since its sandbox then outlives the daemon.
        await _until(lambda: not (self.pausing.turns or self.pausing.tasks))
        # Claims that already hold a clone become sandboxes, and share their fate.
        while self.admission.arriving or (how == "stopping" and self.roster.running):
            for sandbox in list(self.roster.running.values()) if how == "stopping" else ():
                self.roster.end(sandbox, "daemon_stopped", "the daemon was stopped")
            await asyncio.sleep(0.001)
        await closing

    async def detach(self) -> None:
        self.roster.let_go()
        self._upkeep.cancel()
        await self.watching.close()
        await self.network.close()
        await self.pools.close(going_away("stopping"))
        await self._upkeep.wait()
        await self.pools.removals.wait()
        await self.pausing.tasks.wait()
        await self.shelf.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WEBHOOKS_S):
                await self._alerts.webhooks.wait()
        self._alerts.webhooks.cancel()
        with suppress(HostError):
            self.watching.baselines.save()
        if self._has_started:
            self.audit.add("daemon", outcome=self.ending.result() if self.ending.done() else "failed")
        await self.audit.close()

    async def _reload(self) -> dict[str, list[str]] | VmpoolError:
        def commit() -> None:
            self.config.now = config
            self.access.follow_config()
            self.watching.follow_config()
            self.audit.add("daemon", outcome="reloaded")
            for rest in prepared:
                rest()

        try:
            async with self._reloading:
                if self.ending.done():
                    raise going_away(self.ending.result())
                config, fixed = keep_fixed_keys(self.config.now, await in_thread(self._load))
                prepared = [await prepare(config) for prepare in self.on_reload]
                if self.peers:
                    await self.peers.prepare(config)
                rolled = await self.pools.apply(config, commit)
                await self.network.settle()
        except VmpoolError as error:
            log.error("The configuration was not reloaded, and the old one stays in force. %s", error)
            metrics.RELOADS.labels("failed").inc()
            return error
        log.info("Reloaded the configuration")
        if fixed:
            log.warning("A change to these takes a restart: %s", ", ".join(fixed))
        metrics.RELOADS.labels("applied").inc()
        return {"rolled": rolled, "need_restart": fixed}

    def _on_visit(self, sandbox_id: str) -> None:
        if sandbox := self.roster.running.get(sandbox_id):
            sandbox.note_visit()
            self.network.attach(sandbox)
        else:
            self.pausing.wake_for_visitor(sandbox_id)

    def _tidy(self) -> None:
        self.pausing.expire()
        self.access.tidy()
        self.watching.baselines.save()
        self._store.drop_old_ends()
        if not self.admission.arriving:
            origins = [sandbox.guest.origin for sandbox in self.roster.running.values()]
            self.pools.drop_unused({part["key"] for origin in origins for part in origin["parts"].values()})

    async def _tidy_and_flush(self) -> None:
        self._tidy()
        await in_thread(self._store.checkpoint)


async def _until(condition: Callable[[], bool], every_s: float = 0.005) -> None:
    while not condition():
        await asyncio.sleep(every_s)


async def _every(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except (OSError, VmpoolError) as error:
            log.error("%s", error)
