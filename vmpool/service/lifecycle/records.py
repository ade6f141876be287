"""Writes down each sandbox's start and end: in the logs, the metrics and state.db."""

import logging

from vmpool import metrics
from vmpool.host.tasks import logging_failure
from vmpool.saved.lease import Lease
from vmpool.service.sandboxes.sandbox import Cause, Sandbox
from vmpool.service.state import LocalState
from vmpool.service.store import Tombstone

log = logging.getLogger(__name__)

_LOG_LEVELS = {"killed": logging.DEBUG, "crashed": logging.WARNING}


def record_start(local: LocalState, sandbox: Sandbox) -> None:
    """Records a claim, a fork or a resume."""
    lease, origin = sandbox.lease, sandbox.origin
    metrics.TENANT_CLAIMS.labels(metrics.tenant_label(lease.tenant)).inc()
    made_by = (
        {"resumed": True} if sandbox.has_resumed else {"call": lease.call, "labels": lease.labels or None}
    )
    made_from = {"template": origin.template.name, "machine": lease.machine, "versions": origin.all_versions}
    made_from |= {"volumes": origin.volumes} if origin.volumes else {}
    local.audit.add("start", sandbox=lease.id, tenant=lease.tenant, pool=lease.pool, **made_from, **made_by)


def record_pause(local: LocalState, lease: Lease, reason: str) -> None:
    """Records a pause that no caller asked for."""
    about = {"sandbox": lease.id, "tenant": lease.tenant, "pool": lease.pool, "reason": reason}
    log.info("The daemon paused sandbox %s (%s)", lease.id, reason, extra=about)
    local.audit.add("pause", sandbox=lease.id, tenant=lease.tenant, why=reason)
    metrics.SANDBOX_PAUSES.labels(reason).inc()


def record_end(local: LocalState, lease: Lease, cause: Cause) -> Tombstone:
    """Records an end, and returns its tombstone."""
    about = {"sandbox": lease.id, "tenant": lease.tenant, "pool": lease.pool, "reason": cause.reason}
    level = _LOG_LEVELS.get(cause.reason, logging.INFO)
    log.log(level, "Sandbox %s ended: %s", lease.id, cause.detail, extra=about)
    local.audit.add("end", sandbox=lease.id, tenant=lease.tenant, outcome=cause.reason, why=cause.detail)
    metrics.SANDBOX_ENDS.labels(cause.reason).inc()
    tombstone = Tombstone(lease.id, lease.tenant, lease.pool, lease.labels, *cause, lease.keys)
    # Nobody has the id of a one-shot.
    if not lease.once:
        with logging_failure():
            local.store.save_tombstone(tombstone)
    return tombstone
