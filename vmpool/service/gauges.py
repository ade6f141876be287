"""Reads the gauges off the service when metrics are asked for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vmpool import __version__
from vmpool.images.tenant_images import total_bytes
from vmpool.metrics import REGISTRY, gauge, tenant_label
from vmpool.service.service import Service

_OF_POOLS = {
    "ready": "Clones that are ready",
    "target": "Clones that the pool wants to have ready",
    "starting": "Clones that are being restored",
    "waiting": "Callers in the queue",
}


@dataclass
class _Gauges(Collector):
    service: Service

    def collect(self) -> Iterator[Metric]:
        yield gauge("info", "The daemon's version", "version", {__version__: 1})
        yield from _of_pools(self.service)
        yield from _of_tenants(self.service)
        yield from _of_host(self.service)
        yield from self.service.peers.gauges(self.service.state)


def _of_pools(service: Service) -> Iterator[Metric]:
    pools = service.pools.status()
    for key, meaning in _OF_POOLS.items():
        yield gauge(f"pool_{key}", meaning, "pool", {name: pool[key] for name, pool in pools.items()})
    running = Counter(sandbox.lease.pool for sandbox in service.local.sandboxes.resident.values())
    yield gauge("pool_sandboxes", "Sandboxes that run", "pool", dict.fromkeys(pools, 0) | running)
    stuck = {name: bool(pool["roll_error"]) for name, pool in pools.items()}
    yield gauge("pool_roll_failed", "1 if its files were replaced and it cannot use them", "pool", stuck)
    built_at = {name: source.image_built_at for name, source in service.pools.sources.items()}
    yield gauge("pool_image_timestamp_seconds", "When its template's image was built", "pool", built_at)


def _of_tenants(service: Service) -> Iterator[Metric]:
    sandboxes, memory, stored = Counter[str](), Counter[str](), Counter[str]()
    for sandbox in service.local.sandboxes.resident.values():
        sandboxes[tenant := tenant_label(sandbox.lease.tenant)] += 1
        memory[tenant] += sandbox.lease.memory_mib << 20
    for saved in service.local.saved:
        stored[tenant_label(saved.manifest.lease.tenant)] += saved.manifest.stored_bytes
    for owner in service.local.tenant_images.by_tenant:
        stored[tenant_label(owner)] += total_bytes(service.local.tenant_images.by_tenant[owner].values())
    yield gauge("tenant_sandboxes", "Sandboxes that run", "tenant", sandboxes)
    yield gauge("tenant_memory_bytes", "The memory that its sandboxes may use", "tenant", memory)
    yield gauge("tenant_stored_bytes", "Its saves, templates and volumes", "tenant", stored)


def _of_host(service: Service) -> Iterator[Metric]:
    admission, is_closed = service.local.admission, bool(service.local.phase.closed)
    yield GaugeMetricFamily("vmpool_monitor_up", "1 while the monitor answers", service.monitor.is_up)
    yield GaugeMetricFamily("vmpool_draining", "1 while it takes no new sandbox", is_closed)
    for name, meaning, mib in (
        ("memory_budget", "The memory that sandboxes may be promised", admission.memory_budget_mib),
        ("memory_promised", "The memory that they are promised", admission.promised_mib),
        ("memory_free", "The host's free memory", admission.capacity.free_memory_mib),
        ("disk_free", "The state directory's free space", admission.capacity.free_disk_mib),
    ):
        yield GaugeMetricFamily(f"vmpool_{name}_bytes", meaning, mib << 20)


def exposition(service: Service) -> bytes:
    """Returns all metrics in Prometheus's text format."""
    return generate_latest(REGISTRY) + generate_latest(_Gauges(service))
