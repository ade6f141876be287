"""Applies a changed configuration: all of it, or none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from vmpool import metrics
from vmpool.config import Config
from vmpool.config.reloading import keep_fixed_keys
from vmpool.errors import VmpoolError, going_away
from vmpool.host.tasks import Tasks, in_thread
from vmpool.pool.manager import PoolManager
from vmpool.service.peers import Peers
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

Load = Callable[[], Config]
Step = Callable[[Config], Awaitable[Callable[[], None]]]
"""Does all of its part of a reload that can fail, and returns the rest."""
Outcome = dict[str, list[str]] | VmpoolError


@dataclass
class Reloader:
    """Runs one reload at a time."""

    local: LocalState
    load: Load
    pools: PoolManager
    gateway: GatewayClient
    monitor: MonitorClient
    peers: Peers
    front_steps: list[Step] = field(default_factory=list)
    """A front adds one, to have its own settings reloaded."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Is also held during the daemon's start."""
    tasks: Tasks = field(default_factory=Tasks)

    def start(self) -> asyncio.Task[Outcome]:
        """Begins a reload. The task returns its error, since after a signal nobody would catch it."""
        return self.tasks.start(self._reload())

    async def _reload(self) -> Outcome:
        def commit() -> None:
            local.config.now = config
            local.auth.follow_config()
            self.monitor.follow_config()
            local.audit.add("daemon", outcome="reloaded")
            for rest in prepared:
                rest()

        local = self.local
        try:
            async with self.lock:
                if local.phase.ending.done():
                    raise going_away(local.phase.ending.result())
                config, fixed = keep_fixed_keys(local.config.now, await in_thread(self.load))
                prepared = [await step(config) for step in (self.gateway.prepare, *self.front_steps)]
                await self.peers.fetch_templates(config.pool_templates)
                rolled = await self.pools.apply(config, commit)
                await self.gateway.sync()
        except VmpoolError as error:
            log.error("The configuration was not reloaded, and the old one stays in force. %s", error)
            metrics.RELOADS.labels("failed").inc()
            return error
        log.info("Reloaded the configuration")
        if fixed:
            log.warning("A change to these takes a restart: %s", ", ".join(fixed))
        metrics.RELOADS.labels("applied").inc()
        return {"rolled": rolled, "need_restart": fixed}
