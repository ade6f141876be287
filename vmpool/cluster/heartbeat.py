"""Publishes this node's report: soon after each change, and in any case as a heartbeat."""

import asyncio
import platform
import time
from contextlib import suppress

from vmpool.cluster.members import BEAT_S, Members
from vmpool.cluster.nats_connection import NatsConnection, NatsUnavailable
from vmpool.cluster.reports import PoolReport, Report, cpu_mark
from vmpool.config import split_address
from vmpool.host.cpu import cpu_identity
from vmpool.service.admission import Resources
from vmpool.service.quotas import TenantUsage
from vmpool.service.service import Service

_SOONEST_S = 0.1
_FOR_EACH_NODE_S = 0.002
"""Every node reads every report, so a large cluster reports less often."""
_RENEW_QUOTAS_S = 3600


class Heartbeat:
    """Tells the other nodes of this one, and of the quotas that its configuration sets."""

    def __init__(self, service: Service, nats: NatsConnection, members: Members, port: int) -> None:
        self.phase: str | None = "starting"
        """None while the service decides the state."""
        self._service = service
        self._nats = nats
        self._members = members
        self._tag = service.local.store.tag
        self._port = port
        self._cpu = cpu_mark(cpu_identity())
        self._lock = asyncio.Lock()
        self._sent: Report | None = None
        self._sent_at = 0.0
        self._quotas_of: object = None
        self._quotas_at = 0.0
        nats.on_up.append(self._forget)

    def report(self) -> Report:
        """Returns this node's report as it is now."""
        service, admission = self._service, self._service.local.admission
        paused_bytes = service.local.saved.paused_bytes - service.local.sandboxes.evictable_bytes
        paused_bytes += service.peers.images.retained_bytes
        tenants = {}
        for tenant in {*admission.by_tenant, *service.local.saved.paused_bytes, *paused_bytes}:
            held = admission.by_tenant.get(tenant, Resources())
            tenants[tenant] = TenantUsage(held.sandboxes, held.memory_mib, paused_bytes[tenant])
        return Report(
            tag=self._tag,
            name=self._nats.config.node,
            address=self._address(),
            time=time.time(),
            state=self.phase or service.state,
            cpu=self._cpu,
            machine=platform.machine(),
            pools={name: self._pool_report(name) for name in service.pools},
            tenants=tenants,
        )

    async def announce(self, phase: str | None) -> None:
        """Publishes a step of the node's start or end at once."""
        self.phase = phase
        await self.publish()

    async def run(self) -> None:
        """Publishes for ever. It polls, so that a claim does nothing for the sake of the cluster."""
        while True:
            await self.publish()
            await asyncio.sleep(min(BEAT_S, max(_SOONEST_S, _FOR_EACH_NODE_S * len(self._members))))

    async def publish(self) -> None:
        """Publishes the report if it has changed or is due."""
        async with self._lock:
            report, now, counted = self.report(), time.monotonic(), self._service.local.rates.counted
            report.calls = dict(counted)
            counted.clear()
            has_changed = not self._sent or report != self._sent.model_copy(update={"time": report.time})
            if self._nats.up_since and (has_changed or report.calls or now - self._sent_at > 0.9 * BEAT_S):
                with suppress(NatsUnavailable):
                    await self._publish_quotas(now)
                    await self._members.table.put(f"report.{self._tag}", report.model_dump())
                    self._sent, self._sent_at = report, now

    def _pool_report(self, name: str) -> PoolReport:
        pool, source = self._service.pools[name], self._service.pools.sources[name]
        shortage = self._service.local.admission.shortage_for(Resources.of(source.restorer.origin))
        return PoolReport(
            ready=pool.ready_count,
            waiting=pool.waiting_count,
            has_room=not (shortage or pool.is_failing),
            runtime=source.restorer.origin.runtime,
            snapshot=source.saved.directory.name if source.saved else None,
        )

    async def _publish_quotas(self, now: float) -> None:
        config = self._service.config.now
        if config is not self._quotas_of or now - self._quotas_at > _RENEW_QUOTAS_S:
            await self._members.table.put(f"terms.{self._tag}", self._service.local.quotas.own_table())
            self._quotas_of, self._quotas_at = config, now

    def _forget(self) -> None:
        self._sent = self._quotas_of = None

    def _address(self) -> str:
        config = self._nats.config
        host = split_address(config.listen)[0]
        if host in ("0.0.0.0", "::"):
            host = self._nats.own_host or host
        return config.advertise or f"{f'[{host}]' if ':' in host else host}:{self._port}"
