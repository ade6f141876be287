"""Publishes this node's report: soon after each change, and in any case as a heartbeat."""

import asyncio
import time
from contextlib import suppress

from vmpool.cluster.nats_connection import NatsUnavailable, NatsConnection
from vmpool.cluster.members import BEAT_S, Members
from vmpool.cluster.reports import Report, report_of
from vmpool.config import split_address
from vmpool.service.service import Service

_SOONEST_S = 0.1
_FOR_EACH_NODE_S = 0.002
"""Every node reads every report, so a large cluster reports less often."""
_RENEW_TERMS_S = 3600


class Heartbeat:
    def __init__(self, service: Service, nats: NatsConnection, members: Members, tag: str, port: int) -> None:
        self.phase: str | None = "starting"
        """None while the service decides the state."""
        self._service = service
        self._nats = nats
        self._members = members
        self._tag = tag
        self._port = port
        self._lock = asyncio.Lock()
        self._sent: Report | None = None
        self._sent_at = 0.0
        self._terms_of: object = None
        self._terms_at = 0.0
        nats.on_up.append(self._forget)

    def report(self) -> Report:
        service = self._service
        state = self.phase or service.admission.closed or ("unready" if service.unready else "serving")
        return report_of(service, self._tag, self._nats.config.node, self._address(), state)

    async def run(self) -> None:
        """It polls, so that a claim does nothing for the cluster's sake."""
        while True:
            await self.publish()
            await asyncio.sleep(min(BEAT_S, max(_SOONEST_S, _FOR_EACH_NODE_S * len(self._members))))

    async def publish(self) -> None:
        async with self._lock:
            report, now, counted = self.report(), time.monotonic(), self._service.access.counted
            report.calls = dict(counted)
            counted.clear()
            is_news = not self._sent or report != self._sent.model_copy(update={"time": report.time})
            if self._nats.up_since and (is_news or report.calls or now - self._sent_at > 0.9 * BEAT_S):
                with suppress(NatsUnavailable):
                    await self._publish_terms(now)
                    await self._members.table.put(f"report.{self._tag}", report.model_dump())
                    self._sent, self._sent_at = report, now

    async def _publish_terms(self, now: float) -> None:
        if (
            config := self._service.config.now
        ) is not self._terms_of or now - self._terms_at > _RENEW_TERMS_S:
            await self._members.table.put(f"terms.{self._tag}", self._service.admission.quotas.own_table())
            self._terms_of, self._terms_at = config, now

    def _forget(self) -> None:
        self._sent = self._terms_of = None

    def _address(self) -> str:
        config = self._nats.config
        host = split_address(config.listen)[0]
        if host in ("0.0.0.0", "::"):
            host = self._nats.own_host or host
        return config.advertise or f"{f'[{host}]' if ':' in host else host}:{self._port}"
