"""Reads the gauges off the service when metrics are asked for."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from vmpool import __version__, metrics
from vmpool.service.service import Service

_OF_POOLS = {
    "ready": "Clones that are ready",
    "target": "Clones that the pool wants to have ready",
    "starting": "Clones that are being restored",
    "waiting": "Callers in the queue",
}


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"vmpool_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class _Gauges(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield _gauge("info", "The daemon's version", "version", {__version__: 1})
        yield from self._of_pools()
        yield from self._of_tenants()
        yield from self._of_host()
        if peers := self._service.peers:
            states = {"serving": 0, "lost": 0, **(peers.count_states() + Counter([self._service.state]))}
            yield _gauge("cluster_nodes", "The nodes, as this one sees them", "state", states)
            yield GaugeMetricFamily("vmpool_nats_up", "1 while NATS answers", not peers.nats_problem)

    def _of_pools(self) -> Iterator[GaugeMetricFamily]:
        pools = self._service.pools.status()
        for key, meaning in _OF_POOLS.items():
            yield _gauge(f"pool_{key}", meaning, "pool", {name: pool[key] for name, pool in pools.items()})
        running = Counter(sandbox.lease.pool for sandbox in self._service.local.sandboxes.resident.values())
        yield _gauge("pool_sandboxes", "Sandboxes that run", "pool", dict.fromkeys(pools, 0) | running)
        stuck = {name: bool(pool["roll_error"]) for name, pool in pools.items()}
        yield _gauge("pool_roll_failed", "1 if its files were replaced and it cannot use them", "pool", stuck)
        built_at = {name: source.image_built_at for name, source in self._service.pools.sources.items()}
        yield _gauge("pool_image_timestamp_seconds", "When its template's image was built", "pool", built_at)

    def _of_tenants(self) -> Iterator[GaugeMetricFamily]:
        sandboxes, memory, stored = Counter[str](), Counter[str](), Counter[str]()
        for sandbox in self._service.local.sandboxes.resident.values():
            sandboxes[tenant := metrics.tenant_label(sandbox.lease.tenant)] += 1
            memory[tenant] += sandbox.lease.memory_mib << 20
        for saved in self._service.local.saved:
            stored[metrics.tenant_label(saved.manifest.lease.tenant)] += saved.manifest.stored_bytes
        yield _gauge("tenant_sandboxes", "Sandboxes that run", "tenant", sandboxes)
        yield _gauge("tenant_memory_bytes", "The memory that its sandboxes may use", "tenant", memory)
        yield _gauge("tenant_stored_bytes", "Its paused sandboxes and snapshots", "tenant", stored)

    def _of_host(self) -> Iterator[GaugeMetricFamily]:
        admission = self._service.admission
        for name, meaning, value in (
            ("monitor_up", "1 while the monitor answers", self._service.monitor.is_up),
            ("draining", "1 while it takes no new sandbox", bool(self._service.local.phase.closed)),
            (
                "memory_budget_bytes",
                "The memory that sandboxes may be promised",
                admission.memory_budget_mib << 20,
            ),
            ("memory_promised_bytes", "The memory that they are promised", admission.total.memory_mib << 20),
            ("memory_free_bytes", "The host's free memory", admission.capacity.free_memory_mib << 20),
            ("disk_free_bytes", "The state directory's free space", admission.capacity.free_disk_mib << 20),
        ):
            yield GaugeMetricFamily(f"vmpool_{name}", meaning, value)


def exposition(service: Service) -> bytes:
    """Returns all metrics in Prometheus's text format."""
    return generate_latest(metrics.REGISTRY) + generate_latest(_Gauges(service))
