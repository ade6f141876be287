"""Turns sandboxes and snapshots into what callers are shown."""

from dataclasses import dataclass
from typing import Any

from vmpool.config import LiveConfig
from vmpool.errors import NotAllowed
from vmpool.rpc.requests import Filter
from vmpool.saved.store import Saved
from vmpool.service.caller import Caller
from vmpool.service.sandboxes.sandbox import Paused, Sandbox
from vmpool.service.sandboxes.table import SandboxTable
from vmpool.service.sidecars.gateway_client import GatewayClient

_SHOWN = (
    *("id", "tenant", "pool", "labels", "alias", "created_at", "idle_timeout_s", "memory_mib", "disk_mib"),
    *("pauses_at_deadline", "keys_wake", "public_ports", "port_secret", "deny", "cut", "quarantine"),
    "paused_by_user",
)
"""The fields of a lease that are shown as they are."""


@dataclass(frozen=True)
class Views:
    """Describes the sandboxes of this node."""

    config: LiveConfig
    gateway: GatewayClient
    node: str | None

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        """Returns all that a caller who reaches the sandbox may know of it."""
        lease, origin, state = sandbox.lease, sandbox.origin, sandbox.state
        pool = self.config.now.pools.get(lease.pool)
        return {
            **{key: getattr(lease, key) for key in _SHOWN},
            "expires_at": min(lease.expires_at, lease.deadline or lease.expires_at),
            "node": self.node,
            "template": origin.template.name,
            "volumes": origin.volumes,
            "vcpus": origin.sizes.vcpus,
            "runtime": origin.runtime,
            "versions": origin.all_versions,
            "paused": isinstance(state, Paused),
            "allow": self.gateway.policies.allowed(lease),
            "narrowed": lease.allow is not None,
            "saved_at": state.saved.manifest.saved_at if isinstance(state, Paused) else None,
            "pauses": not pool or pool.on_idle == "pause",
            "looks_running": sandbox.looks_running,
        }


def describe_snapshot(saved: Saved) -> dict[str, Any]:
    """Returns all that a caller who reaches the snapshot may know of it."""
    manifest = saved.manifest
    lease, origin = manifest.lease, manifest.origin
    return {
        "name": manifest.name,
        "created_at": manifest.saved_at,
        "size": manifest.stored_bytes,
        "in_use": bool(saved.users),
        "sandbox_id": lease.id,
        "versions": origin.all_versions,
        "template": origin.template.name,
        "runtime": origin.runtime,
        "runtime_version": origin.runtime_version,
        **{key: getattr(lease, key) for key in ("tenant", "pool", "labels", "memory_mib", "disk_mib")},
    }


def matching(table: SandboxTable, caller: Caller, wanted: Filter) -> list[Sandbox]:
    """Returns the caller's sandboxes that pass a filter, if the caller may list any."""
    if not caller.may_list:
        raise NotAllowed("This token may not list sandboxes. One made with `--allow-list` may.")
    own = (sandbox for sandbox in table if caller.may_reach(sandbox.lease))
    return [sandbox for sandbox in own if wanted.matches(sandbox.lease.tenant, sandbox.lease.labels)]
