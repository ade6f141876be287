"""Defines what a node tells the others of itself. They ignore fields that they do not know."""

import platform
import time
from functools import cache

from pydantic import BaseModel

from vmpool.host.cpu import CpuIdentity, cpu_identity, instructions_of, make_of
from vmpool.saved.checksums import checksum_of_bytes
from vmpool.service.admission import Resources
from vmpool.service.quotas import TenantUsage
from vmpool.service.service import Service

RETURNING = ("starting", "restarting")


class PoolReport(BaseModel):
    """Describes one pool of a node."""

    ready: int
    waiting: int
    has_room: bool
    runtime: str
    snapshot: str | None
    """The key of the one that it is kept warm from."""


class Report(BaseModel):
    """Describes a node, and what its tenants hold."""

    tag: str
    name: str
    address: str
    time: float
    state: str
    """`starting`, `serving`, `draining`, `unready`, `stopping`, `restarting` or `stopped`."""
    cpu: str = ""
    machine: str = ""
    pools: dict[str, PoolReport] = {}
    tenants: dict[str, TenantUsage] = {}
    calls: dict[str, int] = {}
    """Since the last report, of the tenants that have a rate."""


def cpu_mark(identity: CpuIdentity) -> str:
    """Digests a CPU's make and its instructions, which nodes with different kernels still agree on."""
    return checksum_of_bytes(repr((make_of(identity), sorted(instructions_of(identity)))).encode())


@cache
def _own_cpu() -> str:
    return cpu_mark(cpu_identity())


def report_of(service: Service, name: str, address: str, state: str) -> Report:
    """Describes this node."""
    admission, paused = service.admission, service.local.saved.paused_bytes
    pools = {}
    for pool_name, source in service.pools.sources.items():
        pool, origin = service.pools[pool_name], source.restorer.origin
        pools[pool_name] = PoolReport(
            ready=pool.ready_count,
            waiting=pool.waiting_count,
            has_room=not pool.is_failing and admission.has_room_for(Resources.of(origin)),
            runtime=origin.runtime,
            snapshot=source.saved.directory.name if source.saved else None,
        )
    tenants = {}
    for tenant in {*admission.by_tenant, *paused}:
        held = admission.by_tenant.get(tenant, Resources())
        tenants[tenant] = TenantUsage(held.sandboxes, held.memory_mib, paused[tenant])
    return Report(
        tag=service.local.store.tag,
        name=name,
        address=address,
        time=time.time(),
        state=state,
        cpu=_own_cpu(),
        machine=platform.machine(),
        pools=pools,
        tenants=tenants,
    )
