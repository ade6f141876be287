"""Writes down each sandbox's start and end: in the logs, the metrics and state.db."""

import logging

from vmpool import metrics
from vmpool.audit.log import AuditLog
from vmpool.errors import HostError
from vmpool.saved.lease import Lease
from vmpool.saved.origin import Origin
from vmpool.service.sandboxes.sandbox import Cause
from vmpool.service.store import Store, Tombstone

log = logging.getLogger(__name__)

_LOG_LEVELS = {"killed": logging.DEBUG, "crashed": logging.WARNING}


def record_start(audit: AuditLog, lease: Lease, origin: Origin) -> None:
    """Records a claim, a fork or a resume."""
    metrics.TENANT_CLAIMS.labels(metrics.tenant_label(lease.tenant)).inc()
    made_by = {"resumed": True} if lease.paused_s else {"call": lease.call}
    audit.add(
        "start",
        sandbox=lease.id,
        tenant=lease.tenant,
        pool=lease.pool,
        template=origin.template.name,
        machine=lease.machine,
        versions=origin.all_versions,
        **made_by,
    )


def record_end(audit: AuditLog, store: Store, lease: Lease, cause: Cause) -> Tombstone:
    """Records an end, and returns its tombstone."""
    about = {"sandbox": lease.id, "tenant": lease.tenant, "pool": lease.pool, "reason": cause.reason}
    level = _LOG_LEVELS.get(cause.reason, logging.INFO)
    log.log(level, "Sandbox %s ended: %s", lease.id, cause.detail, extra=about)
    audit.add("end", sandbox=lease.id, tenant=lease.tenant, outcome=cause.reason, why=cause.detail)
    metrics.SANDBOX_ENDS.labels(cause.reason).inc()
    tombstone = Tombstone(lease.id, lease.tenant, lease.pool, lease.labels, *cause, lease.keys)
    # Nobody has the id of a one-shot.
    if not lease.once:
        try:
            store.save_tombstone(tombstone)
        except HostError as error:
            log.error("%s", error)
    return tombstone
