"""Defines what a node tells the others of itself. They ignore fields that they do not know."""

from pydantic import BaseModel

from vmpool.host.cpu import CpuIdentity, instructions_of, make_of
from vmpool.saved.checksums import checksum_of_bytes
from vmpool.service.quotas import TenantUsage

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
