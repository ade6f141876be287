"""Serves the methods that show the daemon and its sandboxes. Each caller sees only what it may reach."""

import asyncio
import os
import time
from dataclasses import dataclass, field
from typing import Any

from vmpool import __version__, deadlines
from vmpool.agent.replies import Usage
from vmpool.host.tasks import in_thread
from vmpool.pool.manager import PoolManager
from vmpool.rpc import requests
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.api.views import Views, matching
from vmpool.service.peers import Peers
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.sidecars.monitor_client import MonitorClient
from vmpool.service.sidecars.urls import Urls
from vmpool.service.state import LocalState

_KEPT_SAMPLES = 60
_CPU_WINDOW_S = 0.2
_FRESH_S = 1


@dataclass(frozen=True)
class StatusHandlers:
    """Serves the methods that only look. What is measured is measured when somebody asks."""

    local: LocalState
    pools: PoolManager
    peers: Peers
    gateway: GatewayClient
    monitor: MonitorClient
    urls: Urls
    views: Views
    http_address: str | None
    started_at: float = field(default_factory=time.time)

    @Method("status", route=Route.SUMMED, audit=Audit.IF_FAILED)
    async def status(self, context: Context, request: requests.Request) -> dict[str, Any]:
        """Describes the daemon and its pools."""
        local, caller = self.local, context.caller
        own = [sandbox for sandbox in local.sandboxes if caller.may_reach(sandbox.lease)]
        running = [sandbox for sandbox in own if sandbox.resident]
        shown = {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_s": time.time() - self.started_at,
            "draining": bool(local.phase.closed),
            "listen": self.http_address,
            "tls": bool(local.config.now.server.tls_cert),
            "ports_listen": self.urls.address,
            "gateway_pid": self.gateway.process.pid,
            "monitor_pid": self.monitor.process.pid if self.monitor.is_up else None,
            "audit_error": local.audit.problem,
            "tenant": caller.tenant,
            "sandboxes": len(running),
            "paused": len(own) - len(running),
            "pools": {
                name: {**pool, "sandboxes": sum(sandbox.lease.pool == name for sandbox in running)}
                for name, pool in self.pools.status().items()
                if local.pool_access.may_claim(caller, name)
            },
        }
        if not caller.is_scoped:
            elsewhere = local.quotas.held_elsewhere(caller.tenant).paused_bytes
            shown["stored_bytes"] = self.peers.stored_bytes(caller.tenant) + elsewhere
            shown["quota"] = local.quotas.of(caller.tenant).model_dump()
        if caller.admin:
            admission = local.admission
            promises = {"promised_mib": admission.promised_mib, "budget_mib": admission.memory_budget_mib}
            shown["host"] = admission.capacity._asdict() | promises
        return shown

    @Method("list", route=Route.ALL, audit=Audit.IF_FAILED)
    async def list_all(self, context: Context, request: requests.Filter) -> list[dict[str, Any]]:
        """Describes the caller's sandboxes."""
        return [self.views.describe(box) for box in matching(self.local.sandboxes, context.caller, request)]

    @Method("usage", route=Route.REACHABLE, audit=Audit.IF_FAILED)
    async def usage(self, context: Context, request: requests.Filter) -> list[dict[str, Any]]:
        """Describes the caller's running sandboxes, with the memory and CPU that the host counts for each."""
        found = matching(self.local.sandboxes, context.caller, request)
        guests = {sandbox: guest for sandbox in found if (guest := sandbox.resident)}
        measured = await in_thread(lambda: [guest.machine.usage() for guest in guests.values()])
        return [
            self.views.describe(sandbox) | {"memory_bytes": memory, "cpu_s": cpu_s, "busy": guest.link.busy}
            for (sandbox, guest), (memory, cpu_s) in zip(guests.items(), measured, strict=True)
        ]

    @Method("samples", audit=Audit.IF_FAILED)
    async def samples(self, context: Context, request: requests.OnSandbox) -> list[dict[str, Any]]:
        """Returns the latest samples of a sandbox's use, oldest first. A paused one has none."""
        sandbox = self.local.sandboxes.find(context.caller, request.sandbox)
        if sandbox.is_paused:
            return []
        if not sandbox.samples or time.time() - sandbox.samples[-1]["time"] > _FRESH_S:
            sample = await _take_sample(context, sandbox)
            sandbox.samples = [*sandbox.samples[1 - _KEPT_SAMPLES :], sample]
        return sandbox.samples


async def _take_sample(context: Context, sandbox: Sandbox) -> dict[str, Any]:
    """Measures the CPU on the host. Memory and disk are the guest's own word."""
    machine, sizes = sandbox.guest.machine, sandbox.origin.sizes

    def cpu_and_time() -> tuple[float, float]:
        return machine.usage()[1], time.monotonic()

    cpu_before_s, began = await in_thread(cpu_and_time)
    await asyncio.sleep(_CPU_WINDOW_S)
    cpu_after_s, ended = await in_thread(cpu_and_time)
    usage = await sandbox.call(context.call_id, Usage, "usage", {"timeout_s": deadlines.RUNTIME_CALL_S})
    share = (cpu_after_s - cpu_before_s) / (ended - began) / sizes.vcpus
    totals = {"vcpus": sizes.vcpus, "memory_mib": sizes.memory_mib, "disk_mib": sizes.disk_mib}
    return {"time": time.time(), "cpu_share": min(max(share, 0), 1), **usage.model_dump(), **totals}
