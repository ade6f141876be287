"""Defines the configuration's keys and their defaults."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from vmpool.config.access import E2bConfig, OauthConfig, QuotaConfig, ServerConfig
from vmpool.config.cluster import ClusterConfig
from vmpool.config.fields import AbsolutePath, Name, Seconds, Section, WebUrl
from vmpool.config.monitoring import AuditConfig, MonitorConfig, RuleConfig, merge_built_in_rules
from vmpool.config.network import NetworkConfig, PortsConfig, RuleText, SecretConfig
from vmpool.policy.decision import Rules
from vmpool.policy.rules import expand
from vmpool.text import printable


class PoolConfig(Section):
    """`[pools.NAME]` says what a pool's sandboxes run, what each may use, and how many are kept ready."""

    template: Name = "python"
    templates: list[str] = []
    snapshot: str | None = None
    runtime: Name = "auto"
    min_ready: int = Field(default=2, ge=0, le=10_000)
    max_ready: int = Field(default=16, ge=0, le=10_000)
    preload: bool = True
    vcpus: int = Field(default=1, ge=1, le=32)
    memory_mib: int = Field(default=512, ge=128, le=1 << 20)
    disk_mib: int = Field(default=1024, ge=16, le=1 << 22)
    max_vcpus: int | None = Field(default=None, ge=1, le=32)
    max_memory_mib: int | None = Field(default=None, ge=128, le=1 << 20)
    max_disk_mib: int | None = Field(default=None, ge=16, le=1 << 22)
    disk_mib_s: int = Field(default=256, ge=8, le=1 << 20)
    max_processes: int = Field(default=256, ge=16, le=16_384)
    sudo: bool | None = None
    on_idle: Literal["kill", "pause"] = "pause"
    allow: list[str] = []
    deny: list[str] = []
    secrets: list[str] = []
    require_monitor: bool = False
    max_connections: int = Field(default=128, ge=1, le=4096)
    bandwidth_mib_s: float | None = Field(default=None, ge=0.01, le=1 << 20)

    @property
    def is_open(self) -> bool:
        """Tells whether it hands its callers nothing private, so that a token need not name it."""
        return not self.secrets and self.snapshot is None

    @model_validator(mode="before")
    @classmethod
    def _fit_ready_defaults(cls, table: Any) -> Any:
        """Setting one end of the range moves the default of the other end out of its way."""
        if isinstance(table, dict):
            low, high = table.get("min_ready"), table.get("max_ready")
            if isinstance(low, int) and high is None:
                return {**table, "max_ready": max(low, cls.model_fields["max_ready"].default)}
            if isinstance(high, int) and low is None:
                return {**table, "min_ready": max(0, min(high, cls.model_fields["min_ready"].default))}
        return table

    @model_validator(mode="after")
    def _check_snapshot(self) -> Self:
        if self.snapshot is not None and "template" in self.model_fields_set:
            raise ValueError("set either template or snapshot")
        return self

    @model_validator(mode="after")
    def _check_ceilings(self) -> Self:
        for key in ("vcpus", "memory_mib", "disk_mib"):
            size, most = getattr(self, key), getattr(self, f"max_{key}")
            if most is not None and size > most:
                raise ValueError(f"{key} ({size}) must not be above max_{key} ({most})")
        return self

    @model_validator(mode="after")
    def _check_ready(self) -> Self:
        if self.min_ready > self.max_ready:
            raise ValueError(f"min_ready ({self.min_ready}) must not be above max_ready ({self.max_ready})")
        return self


class LimitsConfig(Section):
    """`[limits]` bounds the number of sandboxes, their time, and their share of the host."""

    max_sandboxes: int = Field(default=100, ge=1)
    max_waiting: int = Field(default=128, ge=1)
    claim_timeout_s: Seconds = 60
    idle_timeout_s: Seconds = 900
    max_lifetime_s: Seconds = 86400
    timeout_s: Seconds = 60
    max_timeout_s: Seconds = 3600
    max_paused_s: Seconds | None = None
    overcommit: float = Field(default=1, ge=0.01, le=1000)
    reserve_memory_mib: int | None = Field(default=None, ge=0)
    reserve_disk_mib: int = Field(default=256, ge=0)

    @model_validator(mode="after")
    def _check_timeouts(self) -> Self:
        if self.timeout_s > self.max_timeout_s:
            raise ValueError(
                f"timeout_s ({self.timeout_s:g}) must not be above max_timeout_s ({self.max_timeout_s:g})"
            )
        return self


class FirecrackerConfig(Section):
    """Names the operator's own Firecracker, jailer and kernel, and the oldest version to accept."""

    binary: AbsolutePath | None = None
    jailer: AbsolutePath | None = None
    kernel: AbsolutePath | None = None
    min_version: Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+){0,2}$")] | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.binary is None) != (self.jailer is None):
            raise ValueError("set both binary and jailer, from one release, or neither")
        return self


class GvisorConfig(Section):
    """Names the operator's own runsc and the oldest version to accept, and may waive cgroups."""

    binary: AbsolutePath | None = None
    min_version: Annotated[str, Field(pattern=r"^[0-9]{8}(\.[0-9]+)?$")] | None = None
    without_limits: bool = False


class ImagesConfig(Section):
    """`[images]` says where the built-in templates get their packages."""

    debian_mirror: str | None = None


class TracesConfig(Section):
    """`[traces]` says where OpenTelemetry traces go, and what share of them."""

    endpoint: WebUrl | None = None
    sample: float = Field(default=1, ge=0, le=1)


class Config(Section):
    """This is the whole configuration file, with the references between its sections checked."""

    server: ServerConfig = Field(default_factory=ServerConfig)
    pools: dict[Name, PoolConfig] = Field(default_factory=lambda: {"default": PoolConfig()}, min_length=1)
    limits: LimitsConfig = LimitsConfig()
    firecracker: FirecrackerConfig = FirecrackerConfig()
    gvisor: GvisorConfig = GvisorConfig()
    images: ImagesConfig = ImagesConfig()
    hosts: dict[Name, list[RuleText]] = {}
    network: NetworkConfig = NetworkConfig()
    secrets: dict[Name, SecretConfig] = {}
    ports: PortsConfig = PortsConfig()
    e2b: E2bConfig = E2bConfig()
    quota: QuotaConfig = QuotaConfig()
    tenants: dict[str, QuotaConfig] = {}
    oauth: OauthConfig | None = None
    cluster: ClusterConfig | None = None
    traces: TracesConfig = TracesConfig()
    monitor: MonitorConfig = MonitorConfig()
    rules: dict[Name, RuleConfig] = Field(default={}, validate_default=True)
    audit: AuditConfig = AuditConfig()

    _add_built_in_rules = field_validator("rules", mode="before")(merge_built_in_rules)

    @property
    def pool_templates(self) -> set[str]:
        """Returns the names of the templates that the pools keep ready."""
        return {pool.template for pool in self.pools.values() if not pool.snapshot}

    def quota_of(self, tenant: str) -> QuotaConfig:
        """Returns a tenant's quota: `[quota]`, overridden by the keys of the tenant's own table."""
        own = self.tenants.get(tenant)
        return self.quota.model_copy(update=own.model_dump(exclude_unset=True)) if own else self.quota

    def rules_of(self, pool: PoolConfig) -> Rules:
        """Returns a pool's network rules, with the lists under `[hosts]` expanded."""
        return Rules(expand(pool.allow, self.hosts), expand(pool.deny, self.hosts))

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, secret in self.secrets.items():
            _check_key(f"secrets.{name}.hosts", secret.rules, self.hosts)
        for name, pool in self.pools.items():
            _check_key(f"pools.{name}.allow", expand, pool.allow, self.hosts)
            _check_key(f"pools.{name}.deny", expand, pool.deny, self.hosts)
            _check_key(f"pools.{name}.secrets", self._check_secrets, pool)
            if pool.require_monitor and not self.monitor.enabled:
                raise ValueError(f"pools.{name}.require_monitor needs monitor.enabled")
        for name, target in self.e2b.templates.items():
            if target not in self.pools:
                key, pools = printable(name, 64), ", ".join(self.pools)
                raise ValueError(
                    f"e2b.templates.{key} names `{target}`, which is no pool; use one of: {pools}"
                )
        for name, rule in self.rules.items():
            if "webhook" in rule.action and not self.monitor.webhook_url:
                raise ValueError(f"rules.{name}.action has `webhook`; set monitor.webhook_url")
            for unknown in set(rule.pools or ()) - self.pools.keys():
                raise ValueError(f"rules.{name}.pools names `{printable(unknown, 64)}`, which is no pool")
        return self

    def _check_secrets(self, pool: PoolConfig) -> None:
        variables: dict[str, str] = {}
        for name in pool.secrets:
            if not (secret := self.secrets.get(name)):
                raise ValueError(f"there is no table [secrets.{printable(name, 64)}]; add one")
            if (other := variables.setdefault(secret.variable(name), name)) != name:
                raise ValueError(f"{other} and {name} use the same variable; give one of them another `env`")
            for rule in secret.rules(self.hosts):
                if not self.rules_of(pool).cover(rule):
                    raise ValueError(
                        f"{name} is for {rule}, which the pool does not allow; add it to `allow`"
                    )


class LiveConfig:
    """This holds the configuration in force.

    The parts of a daemon share it, so that a reload reaches them all at once.
    """

    def __init__(self, config: Config) -> None:
        self.now = config


def _check_key(key: str, check: Callable[..., object], *arguments: object) -> None:
    try:
        check(*arguments)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
