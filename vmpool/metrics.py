"""Holds the daemon's counters and histograms. docs/operations.md lists them, with the gauges."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = (0.0001, 0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_MAX_TENANTS = 1000
_named_tenants: set[str] = set()


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"vmpool_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, label: str = "pool") -> Histogram:
    return Histogram(f"vmpool_{name}", meaning, [label], registry=REGISTRY, buckets=_SECONDS)


CLAIMS = _counter("claims", "Claims that found a clone ready (hit) or had to wait (miss)", "pool", "outcome")
CLAIM_SECONDS = _histogram("claim_seconds", "From a claim until it has its clone")
RESTORE_SECONDS = _histogram("restore_seconds", "From the start of a restore until the clone is ready")
POOL_FAILURES = _counter("pool_failures", "Clones that did not start, or died while ready", "pool", "cause")
SANDBOX_ENDS = _counter("sandbox_ends", "Sandboxes that ended", "reason")
SANDBOX_PAUSES = _counter("sandbox_pauses", "Sandboxes that the daemon paused by itself", "reason")
CALL_FAILURES = _counter("call_failures", "Calls that raised an error", "error", "reason")
CALL_SECONDS = _histogram("call_seconds", "From a call's arrival until its result", "method")
WORK_FAILURES = _counter("work_failures", "Cells, commands and programs that were stopped or died", "kind")
COUNTED_OUTCOMES = ("timeout", "out_of_memory", "interpreter_died")
for _kind in COUNTED_OUTCOMES:
    WORK_FAILURES.labels(_kind)
RELOADS = _counter("reloads", "Reloads of the configuration", "outcome")
ALERTS = _counter("alerts", "Rules that were broken", "rule")
MONITOR_GAPS = _counter("monitor_gaps", "Times that something went unobserved")
EVENTS_LOST = _counter("monitor_lost_events", "Events that a source dropped, or that were malformed")
AUDIT_FAILURES = _counter("audit_failures", "Writes of the audit log or of a checkpoint that failed")
PASSED_ON = _counter("passed_on", "Claims and other calls that another node served", "kind")
TENANT_CALLS = _counter("tenant_calls", "Calls", "tenant")
TENANT_CLAIMS = _counter("tenant_claims", "Sandboxes that began to run", "tenant")


def tenant_label(tenant: str) -> str:
    """Returns a tenant's label, or `(others)` once too many are named.

    An OAuth issuer can bring any number of tenants, and each series costs memory for good.
    """
    if len(_named_tenants) < _MAX_TENANTS:
        _named_tenants.add(tenant)
    return tenant if tenant in _named_tenants else "(others)"


def gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    """Returns a gauge with one label, for a collector that reads its values when it is asked."""
    family = GaugeMetricFamily(f"vmpool_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
