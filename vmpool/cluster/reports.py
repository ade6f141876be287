"""What a node tells the others of itself. They ignore fields that they do not know."""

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
    ready: int
    waiting: int
    has_room: bool
    runtime: str
    snapshot: str | None
    """The key of the one that it is kept warm from."""


class Report(BaseModel):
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


def report_of(service: Service, tag: str, name: str, address: str, state: str) -> Report:
    admission, paused = service.admission, service.shelf.paused_bytes
    pools = {
        pool: PoolReport(
            ready=service.pools[pool].ready_count,
            waiting=service.pools[pool].waiting_count,
            has_room=not service.pools[pool].is_failing
            and admission.has_room_for(Resources.of(supply.source.origin_fields)),
            runtime=supply.source.runtime.name,
            snapshot=supply.saved.directory.name if supply.saved else None,
        )
        for pool, supply in service.pools.supplies.items()
    }
    tenants = {
        tenant: TenantUsage(*admission.by_tenant.get(tenant, Resources())[:2], paused[tenant])
        for tenant in {*admission.by_tenant, *paused}
    }
    own = {"tag": tag, "name": name, "address": address, "cpu": _own_cpu(), "machine": platform.machine()}
    return Report.model_validate(
        own | {"time": time.time(), "state": state, "pools": pools, "tenants": tenants}
    )
