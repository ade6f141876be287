"""What callers are shown of the daemon. Each sees only what it may reach."""

import os
import time
from typing import Any

from vmpool import __version__
from vmpool.errors import NotAllowed
from vmpool.host.tasks import in_thread
from vmpool.saved.origin import versions_in
from vmpool.saved.store import Saved
from vmpool.service.caller import Caller
from vmpool.saved.lease import lease_of
from vmpool.rpc.requests import Filter
from vmpool.service.lifecycle.sandbox import Sandbox
from vmpool.service.service import Service

_SHOWN = (
    "id",
    "tenant",
    "pool",
    "labels",
    "created_at",
    "idle_timeout_s",
    "memory_mib",
    "disk_mib",
    "alias",
    "pauses_at_deadline",
    "keys_wake",
    "public_ports",
    "deny",
    "cut",
    "quarantine",
)


def describe(service: Service, found: Sandbox | Saved) -> dict[str, Any]:
    lease, origin = (
        (found.lease, found.guest.origin)
        if isinstance(found, Sandbox)
        else (lease_of(found), found.manifest.origin)
    )
    return {
        **{key: getattr(lease, key) for key in _SHOWN},
        "expires_at": min(lease.expires_at, lease.deadline or lease.expires_at),
        "node": service.peers and service.peers.own_name,
        "vcpus": origin["sizes"]["vcpus"],
        "runtime": origin["runtime"],
        "versions": versions_in(origin),
        "paused": isinstance(found, Saved),
        "allow": service.network.policies.allowed(lease),
        "narrowed": lease.allow is not None,
        "saved_at": found.manifest.saved_at if isinstance(found, Saved) else None,
        "pauses": lease.pauses_when_idle,
    }


def matching(service: Service, caller: Caller, wanted: Filter) -> list[Sandbox | Saved]:
    if not caller.may_list:
        raise NotAllowed("This token may not list sandboxes. One made with `--allow-list` may.")
    return [
        found
        for lease, found in service.everything()
        if caller.may_reach(lease)
        and wanted.tenant in (None, lease.tenant)
        and (wanted.labels or {}).items() <= lease.labels.items()
    ]


async def usage(service: Service, caller: Caller, wanted: Filter) -> list[dict[str, Any]]:
    running = [found for found in matching(service, caller, wanted) if isinstance(found, Sandbox)]
    measured = await in_thread(lambda: [sandbox.guest.machine.usage() for sandbox in running])
    return [
        describe(service, sandbox)
        | {"memory_bytes": memory_bytes, "cpu_s": cpu_s, "busy": sandbox.guest.link.busy}
        for sandbox, (memory_bytes, cpu_s) in zip(running, measured, strict=True)
    ]


def status(service: Service, caller: Caller) -> dict[str, Any]:
    own = [pair for pair in service.everything() if caller.may_reach(pair[0])]
    running = [lease for lease, found in own if isinstance(found, Sandbox)]
    shown = {
        "version": __version__,
        "pid": os.getpid(),
        "uptime_s": time.time() - service.started_at,
        "draining": bool(service.admission.closed),
        "listen": service.http_address,
        "tls": bool(service.config.now.server.tls_cert),
        "ports_listen": service.urls.address,
        "gateway_pid": service.network.gateway.pid,
        "monitor_pid": service.watching.monitor.pid if service.watching.is_up else None,
        "audit_error": service.audit.problem,
        "tenant": caller.tenant,
        "sandboxes": len(running),
        "paused": len(own) - len(running),
        "pools": {
            name: {**pool, "sandboxes": sum(lease.pool == name for lease in running)}
            for name, pool in service.pools.status().items()
            if caller.may_use(name)
        },
    }
    if not caller.is_scoped:
        quotas, tenant = service.admission.quotas, caller.tenant
        shown["stored_bytes"] = (
            service.shelf.stored_bytes(tenant) + quotas.held_elsewhere(tenant).paused_bytes
        )
        shown["quota"] = quotas.of(tenant).model_dump()
    if caller.admin:
        admission = service.admission
        promised = {"promised_mib": admission.total.memory_mib, "budget_mib": admission.memory_budget_mib}
        shown["host"] = admission.room._asdict() | promised
    return shown
