"""Types the results that the command line reads. Each names only the keys that a command uses."""

from typing import NotRequired, TypedDict


class PoolStatus(TypedDict):
    """Describes a pool."""

    runtime: str
    runtime_version: str
    runtime_reason: str
    template: str
    ready: int
    target: int
    starting: int
    waiting: int
    sandboxes: int
    last_error: str | None
    roll_error: str | None


class HostStatus(TypedDict):
    """Says how much of a host's memory is promised, and how much is free."""

    promised_mib: int
    budget_mib: int
    free_memory_mib: int


class NodeStatus(TypedDict):
    """Describes a node of a cluster. What only the node can say is None if it did not answer."""

    name: str
    state: str
    address: str | None
    version: str | None
    sandboxes: int | None
    paused: int | None
    pools: dict[str, PoolStatus] | None
    host: HostStatus | None


class ClusterStatus(TypedDict):
    """Describes a cluster, as the node that answered sees it."""

    node: str
    nats_error: str | None
    nodes: list[NodeStatus]


class Status(TypedDict):
    """Describes a daemon. In a cluster, the counts are those of all nodes."""

    version: str
    pid: int
    uptime_s: float
    draining: bool
    listen: str | None
    tls: bool
    audit_error: str | None
    sandboxes: int
    paused: int
    pools: dict[str, PoolStatus]
    host: NotRequired[HostStatus]
    """Only an admin gets this."""
    cluster: NotRequired[ClusterStatus]


class ReloadResult(TypedDict):
    """Names the pools that have new clones, and the settings whose change takes a restart."""

    rolled: list[str]
    need_restart: list[str]


class StagedBackup(TypedDict):
    """Names the directory that holds the saves for a backup, and says why any sandbox is not in it."""

    directory: str
    left_out: dict[str, str]


class SandboxSummary(TypedDict):
    """Describes a sandbox."""

    id: str
    pool: str
    tenant: str
    node: str | None
    runtime: str
    versions: dict[str, str]
    labels: dict[str, str]
    created_at: float
    paused: bool
    quarantine: str | None
    allow: list[str]
    deny: list[str]


class SandboxUsage(SandboxSummary):
    """Describes a running sandbox, with what it uses of the host."""

    memory_bytes: int
    cpu_s: float
    busy: bool


class SnapshotSummary(TypedDict):
    """Describes a named snapshot."""

    name: str
    tenant: str
    template: str
    runtime: str
    runtime_version: str
    size: int
    created_at: float


class TokenSummary(TypedDict):
    """Describes a token's rights."""

    name: str
    tenant: str
    pools: list[str] | None
    sandbox: str | None
    labels: dict[str, str]
    admin: bool
    may_list: bool
    may_build: NotRequired[bool]
    metrics_only: bool
    created_at: float
    expires_at: float | None


class JobProgress(TypedDict):
    """Says how far a job's output has been read, and whether the job still runs."""

    running: bool
    offset: int
    exit_code: int | None
