"""Each tenant's quota, and what the tenant holds on other nodes."""

from collections.abc import Mapping
from typing import NamedTuple

from vmpool.config import LiveConfig
from vmpool.config.access import QuotaConfig

EVERY_TENANT = ""
Terms = Mapping[str, Mapping[str, float]]
"""The keys that one node's configuration sets, by tenant."""


class TenantUsage(NamedTuple):
    sandboxes: int = 0
    memory_mib: int = 0
    paused_bytes: int = 0


class Quotas:
    def __init__(self, config: LiveConfig) -> None:
        self.other_terms: list[Terms] = []
        self.holdings: dict[str, Mapping[str, TenantUsage]] = {}
        """By node and tenant."""
        self._config = config

    def own_terms(self) -> Terms:
        config = self._config.now
        tables = {**config.tenants, EVERY_TENANT: config.quota}
        return {tenant: table.model_dump(exclude_unset=True) for tenant, table in tables.items()}

    def of(self, tenant: str) -> QuotaConfig:
        """Where nodes set a key to different values, the lowest holds."""
        quota = self._config.now.quota_of(tenant)
        for terms in self.other_terms:
            theirs = {**terms.get(EVERY_TENANT, {}), **terms.get(tenant, {})}
            ours = quota.model_dump(exclude_unset=True)
            lowest = {key: min(value, ours.get(key, value)) for key, value in theirs.items()}
            quota = quota.model_copy(update=lowest)
        return quota

    def held_elsewhere(self, tenant: str) -> TenantUsage:
        found = (node[tenant] for node in self.holdings.values() if tenant in node)
        return TenantUsage(*map(sum, zip(*found, strict=True)))
