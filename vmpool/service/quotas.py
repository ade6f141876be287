"""Knows each tenant's quota, and what the tenant holds on other nodes."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from vmpool.config import LiveConfig
from vmpool.config.access import QuotaConfig
from vmpool.errors import AtCapacity, StorageQuotaFull
from vmpool.service.caller import Caller
from vmpool.text import size

_HANDSHAKE_REQUESTS = 20
EVERY_TENANT = ""
QuotaTable = Mapping[str, Mapping[str, float]]
"""The keys that one node's configuration sets, by tenant."""


class TenantUsage(NamedTuple):
    """Counts what a tenant holds on one node."""

    sandboxes: int = 0
    memory_mib: int = 0
    paused_bytes: int = 0
    """Without those that the daemon paused, which only their own node can remove to make room.

    It includes the removed templates and volumes that sandboxes there keep.
    """


class Quotas:
    """Joins this node's quotas with those of the other nodes."""

    def __init__(self, config: LiveConfig) -> None:
        self.other_tables: list[QuotaTable] = []
        self.usage_by_node: dict[str, Mapping[str, TenantUsage]] = {}
        """By node and tenant."""
        self._config = config

    def own_table(self) -> QuotaTable:
        """Returns the keys that this node's configuration sets."""
        config = self._config.now
        tables = {**config.tenants, EVERY_TENANT: config.quota}
        return {tenant: table.model_dump(exclude_unset=True) for tenant, table in tables.items()}

    def of(self, tenant: str) -> QuotaConfig:
        """Returns a tenant's quota. Where nodes set a key to different values, the lowest holds."""
        quota = self._config.now.quota_of(tenant)
        for table in self.other_tables:
            theirs = {**table.get(EVERY_TENANT, {}), **table.get(tenant, {})}
            ours = quota.model_dump(exclude_unset=True)
            lowest = {key: min(value, ours.get(key, value)) for key, value in theirs.items()}
            quota = quota.model_copy(update=lowest)
        return quota

    def held_elsewhere(self, tenant: str) -> TenantUsage:
        """Adds up what a tenant holds on the other nodes."""
        found = (node[tenant] for node in self.usage_by_node.values() if tenant in node)
        return TenantUsage(*map(sum, zip(*found, strict=True)))

    def excess_bytes(self, tenant: str, stored_bytes: int) -> int:
        """Returns by how much a tenant would pass `max_stored_mib`, with so much stored on this node."""
        return (
            stored_bytes + self.held_elsewhere(tenant).paused_bytes - (self.of(tenant).max_stored_mib << 20)
        )

    def storage_refusal(self, tenant: str, stored_bytes: int) -> StorageQuotaFull:
        """Returns the error for a save that does not fit."""
        most = size(self.of(tenant).max_stored_mib << 20)
        used = size(stored_bytes + self.held_elsewhere(tenant).paused_bytes)
        return StorageQuotaFull(
            f"That would pass the quota of {most} for saved sandboxes (max_stored_mib), of which {used} is "
            "used. Remove a snapshot, a template or a volume, or kill a paused sandbox. "
            "This sandbox is still running."
        )


class RateLimiter:
    """Holds each tenant to its `requests_per_s`, by the time until which its calls so far are paid."""

    def __init__(self, quotas: Quotas) -> None:
        self.counted = Counter[str]()
        """The calls of each tenant that has a rate, until a report to the other nodes takes them."""
        self._quotas = quotas
        self._paid_at: dict[str, float] = {}

    def check(self, caller: Caller) -> None:
        """Counts a call, or refuses it. A second's worth may come at once, and an admin is never refused."""
        if caller.admin or not (per_s := self._quotas.of(caller.tenant).requests_per_s):
            return
        self._take(caller.tenant, per_s, max(1, 1 / per_s), per_s)
        self.counted[caller.tenant] += 1

    def check_protocol(self, caller: Caller) -> None:
        """Counts a request that need make no call, such as one that opens an MCP session.

        These get twice the rate, and room for a few handshakes.
        """
        if not caller.admin and (per_s := self._quotas.of(caller.tenant).requests_per_s):
            self._take(f"{caller.tenant}\0protocol", 2 * per_s, 1 + _HANDSHAKE_REQUESTS / (2 * per_s), per_s)

    def _take(self, key: str, per_s: float, burst_s: float, quota: float) -> None:
        now = time.monotonic()
        paid_at = max(self._paid_at.get(key, now), now) + 1 / per_s
        if (wait_s := paid_at - now - burst_s) > 1e-6:
            wait_s = round(wait_s + 0.005, 2)
            problem = f"You are past your quota of {quota:g} requests a second. Try again in {wait_s:g} s."
            raise AtCapacity(problem, wait_s, "rate")
        self._paid_at[key] = paid_at

    def charge(self, tenant: str, calls: int) -> None:
        """Counts the calls that another node took."""
        if per_s := self._quotas.of(tenant).requests_per_s:
            now = time.monotonic()
            self._paid_at[tenant] = max(self._paid_at.get(tenant, now), now) + calls / per_s

    def tidy(self) -> None:
        """Forgets the tenants that owe nothing."""
        now = time.monotonic()
        self._paid_at = {tenant: paid_at for tenant, paid_at in self._paid_at.items() if paid_at > now}
        self.counted.clear()
