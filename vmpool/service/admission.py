"""Decides whether there is room for more sandboxes: in a tenant's quota, and on the host."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity, NotAllowed, going_away
from vmpool.host.capacity import HostCapacity
from vmpool.saved.origin import host_disk_mib
from vmpool.service.quotas import Quotas
from vmpool.text import size

_RETRY_S = 1.0
_OWED_S = 5 * _RETRY_S
_MAX_OWED = 64
_FREE_ONE = "Kill a sandbox that you no longer need, or try again shortly."


class Resources(NamedTuple):
    sandboxes: int = 0
    memory_mib: int = 0
    disk_mib: int = 0

    @classmethod
    def of(cls, origin: dict[str, Any], count: int = 1) -> "Resources":
        return cls(count, count * origin["sizes"]["memory_mib"], count * host_disk_mib(origin))

    def plus(self, other: "Resources", sign: int = 1) -> "Resources":
        return Resources(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])


_NONE = Resources()


class Admission:
    """A tenant that is refused for a full host is owed the next free place, before any that holds more."""

    def __init__(self, config: LiveConfig, room: HostCapacity) -> None:
        self.quotas = Quotas(config)
        self.room = room
        self.closed: str | None = None
        """`draining`, `stopping` or `restarting`."""
        self.arriving = 0
        self.total = _NONE
        self.by_tenant: dict[str, Resources] = {}
        self._config = config
        self._queued = _NONE
        self._owed: dict[str, tuple[float, Resources]] = {}

    @property
    def reserve_memory_mib(self) -> int:
        chosen = self._config.now.limits.reserve_memory_mib
        return max(256, self.room.memory_mib // 20) if chosen is None else chosen

    @property
    def memory_budget_mib(self) -> int:
        return int((self.room.memory_mib - self.reserve_memory_mib) * self._config.now.limits.overcommit)

    def host_has_spare_memory(self) -> bool:
        return self.room.free_memory_mib > 2 * self.reserve_memory_mib

    def count(self, tenant: str, share: Resources) -> None:
        """Adds to what the tenant holds, or with a negative share takes from it."""
        self.total = self.total.plus(share)
        self.by_tenant[tenant] = self.by_tenant.get(tenant, _NONE).plus(share)
        if not self.by_tenant[tenant].sandboxes:
            del self.by_tenant[tenant]

    @contextmanager
    def place(
        self, tenant: str, share: Resources, queued: bool = False, resuming: bool = False
    ) -> Iterator[None]:
        """Holds room for sandboxes that are on their way.

        One that is `queued` for a clone has no memory or disk yet, and must pass `check_host` when it does.
        One that is `resuming` frees its save, so a full disk stops it only if it has a disk of its own there.
        """
        if self.closed:
            raise going_away(self.closed)
        self._check_quota(tenant, share)
        self.check_host(tenant, share, on_disk=bool(share.disk_mib) or not resuming)
        not_yet = Resources(0, share.memory_mib, share.disk_mib) if queued else _NONE
        self.count(tenant, share)
        self._queued = self._queued.plus(not_yet)
        self.arriving += share.sandboxes
        try:
            yield
        finally:
            self.arriving -= share.sandboxes
            self._queued = self._queued.plus(not_yet, -1)
            self.count(tenant, _NONE.plus(share, -1))

    def has_room_for(self, share: Resources) -> bool:
        return not self._lack(self.total.plus(self._queued, -1).plus(share), share)

    def check_host(self, tenant: str, share: Resources, fairly: bool = True, on_disk: bool = True) -> None:
        after = self.total.plus(self._queued, -1).plus(share)
        refusal = self._lack(after, share, on_disk)
        may_be_owed = not refusal and fairly and self._owed
        if may_be_owed and self._lack(after.plus(self._owed_before(tenant)), share, on_disk):
            refusal = AtCapacity(
                f"The host is full, and its last places are kept for tenants that hold fewer. {_FREE_ONE}",
                _RETRY_S,
                "fair_share",
            )
        if not refusal:
            self._owed.pop(tenant, None)
            return
        one = Resources(*(amount // share.sandboxes for amount in share))
        if not self._lack(one, _NONE) and (len(self._owed) < _MAX_OWED or tenant in self._owed):
            self._owed[tenant] = time.monotonic() + _OWED_S, one
        raise refusal

    def check_storage(self, tenant: str, stored_bytes: int, more_bytes: int) -> None:
        stored_bytes += self.quotas.held_elsewhere(tenant).paused_bytes
        if stored_bytes + more_bytes > (most := self.quotas.of(tenant).max_stored_mib << 20):
            raise NotAllowed(
                f"That would pass the quota of {size(most)} for saved sandboxes (max_stored_mib), of which "
                f"{size(stored_bytes)} is used. Remove a snapshot or kill a paused sandbox. "
                "This sandbox is still running."
            )

    def _owed_before(self, tenant: str) -> Resources:
        now, held, total = time.monotonic(), self.by_tenant.get(tenant, _NONE).sandboxes, _NONE
        for other, (until, share) in list(self._owed.items()):
            if until < now:
                del self._owed[other]
            elif self.by_tenant.get(other, _NONE).sandboxes < held:
                total = total.plus(share)
        return total

    def _check_quota(self, tenant: str, share: Resources) -> None:
        quota = self.quotas.of(tenant)
        if quota.max_sandboxes is None and quota.max_memory_mib is None:
            return
        elsewhere = self.quotas.held_elsewhere(tenant)
        after = self.by_tenant.get(tenant, _NONE).plus(share).plus(Resources(*elsewhere[:2]))
        if quota.max_sandboxes is not None and after.sandboxes > quota.max_sandboxes:
            passed = f"{quota.max_sandboxes} running sandboxes (max_sandboxes)"
        elif quota.max_memory_mib is not None and after.memory_mib > quota.max_memory_mib:
            passed = f"{size(quota.max_memory_mib << 20)} of memory (max_memory_mib)"
        else:
            return
        raise AtCapacity(f"That would pass your quota of {passed}. {_FREE_ONE}", _RETRY_S, "quota")

    def _lack(self, after: Resources, share: Resources, on_disk: bool = True) -> AtCapacity | None:
        limits, room = self._config.now.limits, self.room
        if after.sandboxes > limits.max_sandboxes:
            reason, why = (
                "host_full",
                f"it has room for {limits.max_sandboxes} sandboxes (limits.max_sandboxes)",
            )
        elif after.memory_mib > (budget := self.memory_budget_mib):
            promised = (
                f"{size(after.memory_mib << 20)} of memory, and it has {size(max(0, budget) << 20)} for them"
            )
            reason, why = "host_memory", f"its sandboxes would be promised {promised} (limits.overcommit)"
        elif share.memory_mib > (room.free_memory_mib - self.reserve_memory_mib) * limits.overcommit:
            free = size(max(0, room.free_memory_mib) << 20)
            reason, why = "host_memory", f"it has only {free} of memory free (limits.reserve_memory_mib)"
        elif on_disk and after.disk_mib > (room.free_disk_mib - limits.reserve_disk_mib) * limits.overcommit:
            free = size(room.free_disk_mib << 20)
            reason, why = "host_disk", f"it has only {free} of disk free (limits.reserve_disk_mib)"
        else:
            return None
        return AtCapacity(f"The host is at capacity: {why}. {_FREE_ONE}", _RETRY_S, reason)
