"""Decides whether there is room for more sandboxes: in a tenant's quota, and on the host."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from vmpool.config import LiveConfig
from vmpool.errors import AtCapacity, going_away
from vmpool.host.capacity import HostCapacity, measure_capacity
from vmpool.saved.origin import Origin
from vmpool.service.phase import DaemonPhase
from vmpool.service.quotas import Quotas
from vmpool.text import size

_RETRY_S = 1.0
_OWED_S = 5 * _RETRY_S
_MAX_OWED = 64
_FREE_ONE = "Kill a sandbox that you no longer need, or try again shortly."


class Resources(NamedTuple):
    """Counts sandboxes, with the memory and the disk of the host that they may use."""

    sandboxes: int = 0
    memory_mib: int = 0
    disk_mib: int = 0

    @classmethod
    def of(cls, origin: Origin, count: int = 1) -> "Resources":
        """Returns what `count` machines of one origin take."""
        return cls(count, count * origin.sizes.memory_mib, count * origin.host_disk_mib)

    def plus(self, other: "Resources", sign: int = 1) -> "Resources":
        """Returns the sum, or with a `sign` of -1 the difference."""
        return Resources(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])


_NONE = Resources()


class Admission:
    """Counts what sandboxes are promised, and refuses those for which there is no room.

    A tenant that is refused for a full host is owed the next free place, before any that holds more.
    """

    def __init__(self, config: LiveConfig, quotas: Quotas, phase: DaemonPhase, state_dir: Path) -> None:
        self.capacity = measure_capacity(state_dir)
        self.arriving = 0
        self.total = _NONE
        self.by_tenant: dict[str, Resources] = {}
        self._config = config
        self._quotas = quotas
        self._phase = phase
        self._state_dir = state_dir
        self._queued = _NONE
        self._disks_in_memory: dict[str, int] = {}
        self._all_disks_in_memory_mib = 0
        self._owed: dict[str, tuple[float, Resources]] = {}

    @property
    def reserve_memory_mib(self) -> int:
        chosen = self._config.now.limits.reserve_memory_mib
        return max(256, self.capacity.memory_mib // 20) if chosen is None else chosen

    @property
    def memory_budget_mib(self) -> int:
        return int((self.capacity.memory_mib - self.reserve_memory_mib) * self._config.now.limits.overcommit)

    @property
    def promised_mib(self) -> int:
        """Gives the memory that sandboxes may use, with what they have written to disks in memory."""
        return self.total.memory_mib - self._queued.memory_mib + self._all_disks_in_memory_mib

    def note_disk_in_memory(self, sandbox_id: str, mib: int) -> None:
        """Counts what a sandbox has written to a disk that is in the host's memory."""
        self._all_disks_in_memory_mib += mib - self._disks_in_memory.pop(sandbox_id, 0)
        if mib:
            self._disks_in_memory[sandbox_id] = mib

    def measure(self) -> HostCapacity:
        """Looks anew at how much memory and disk the host has free."""
        self.capacity = measure_capacity(self._state_dir)
        return self.capacity

    def host_has_spare_memory(self) -> bool:
        """Tells whether pools may restore clones that nobody waits for."""
        return self.capacity.free_memory_mib > 2 * self.reserve_memory_mib

    def count(self, tenant: str, wanted: Resources) -> None:
        """Adds to what the tenant holds, or with a negative amount takes from it."""
        self.total = self.total.plus(wanted)
        self.by_tenant[tenant] = self.by_tenant.get(tenant, _NONE).plus(wanted)
        if not self.by_tenant[tenant].sandboxes:
            del self.by_tenant[tenant]

    @contextmanager
    def reserve(
        self, tenant: str, wanted: Resources, queued: bool = False, resuming: bool = False
    ) -> Iterator[None]:
        """Holds room for sandboxes that are on their way.

        One that is `queued` for a clone takes nothing of the host yet, and must pass `check_host` later.
        One that is `resuming` frees its save, so a full disk stops it only if it has a disk of its own there.
        """
        self.check_caller(tenant, wanted)
        self.check_host(tenant, wanted, on_disk=bool(wanted.disk_mib) or not resuming)
        not_yet = wanted if queued else _NONE
        self.count(tenant, wanted)
        self._queued = self._queued.plus(not_yet)
        self.arriving += wanted.sandboxes
        try:
            yield
        finally:
            self.arriving -= wanted.sandboxes
            self._queued = self._queued.plus(not_yet, -1)
            self.count(tenant, _NONE.plus(wanted, -1))

    def shortage_for(self, wanted: Resources) -> AtCapacity | None:
        """Says why the host cannot take this much more, if it cannot. It leaves quotas and fairness aside."""
        return self._shortage(self.total.plus(self._queued, -1).plus(wanted), wanted)

    def disk_shortfall_mib(self, wanted: Resources) -> int:
        """Returns how much more of the disk must be free for this much more."""
        limits = self._config.now.limits
        promised_mib = self.total.disk_mib - self._queued.disk_mib + wanted.disk_mib
        return (
            math.ceil(promised_mib / limits.overcommit)
            + limits.reserve_disk_mib
            - self.capacity.free_disk_mib
        )

    def tenants_that_yield_to(self, tenant: str, wanted: Resources, refusal: AtCapacity) -> list[str]:
        """Returns the tenants above an equal share, furthest first, if this one is below its own."""
        what = "sandboxes" if refusal.reason == "host_full" else "memory_mib"
        held = {tenant: 0} | {name: getattr(amounts, what) for name, amounts in self.by_tenant.items()}
        share = sum(held.values()) / len(held)
        if held[tenant] >= share:
            return []
        # Otherwise two tenants would take one place from each other in turn.
        least = max(share, held[tenant] + getattr(wanted, what)) if held[tenant] else share
        return sorted((name for name in held if held[name] > least), key=held.__getitem__, reverse=True)

    def check_caller(self, tenant: str, wanted: Resources) -> None:
        """Raises AtCapacity if no sandbox may start now, or these would pass the tenant's quota."""
        if closed := self._phase.closed:
            raise going_away(closed)
        self._check_quota(tenant, wanted)

    def check_host(self, tenant: str, wanted: Resources, fairly: bool = True, on_disk: bool = True) -> None:
        """Raises AtCapacity unless the host has room.

        With `fairly`, room that is owed to other tenants does not count.
        """
        after = self.total.plus(self._queued, -1).plus(wanted)
        refusal = self._shortage(after, wanted, on_disk)
        may_be_owed = not refusal and fairly and self._owed
        if may_be_owed and self._shortage(after.plus(self._owed_before(tenant)), wanted, on_disk):
            why = "The host is full, and its last places are kept for tenants that hold fewer."
            refusal = AtCapacity(f"{why} {_FREE_ONE}", _RETRY_S, "fair_share")
        if not refusal:
            self._owed.pop(tenant, None)
            return
        one = Resources(*(amount // wanted.sandboxes for amount in wanted))
        if not self._shortage(one, _NONE) and (len(self._owed) < _MAX_OWED or tenant in self._owed):
            self._owed[tenant] = time.monotonic() + _OWED_S, one
        raise refusal

    def _owed_before(self, tenant: str) -> Resources:
        now, held, total = time.monotonic(), self.by_tenant.get(tenant, _NONE).sandboxes, _NONE
        for other, (until, wanted) in list(self._owed.items()):
            if until < now:
                del self._owed[other]
            elif self.by_tenant.get(other, _NONE).sandboxes < held:
                total = total.plus(wanted)
        return total

    def _check_quota(self, tenant: str, wanted: Resources) -> None:
        quota = self._quotas.of(tenant)
        if quota.max_sandboxes is None and quota.max_memory_mib is None:
            return
        elsewhere = self._quotas.held_elsewhere(tenant)
        after = self.by_tenant.get(tenant, _NONE).plus(wanted).plus(Resources(*elsewhere[:2]))
        if quota.max_sandboxes is not None and after.sandboxes > quota.max_sandboxes:
            passed = f"{quota.max_sandboxes} running sandboxes (max_sandboxes)"
        elif quota.max_memory_mib is not None and after.memory_mib > quota.max_memory_mib:
            passed = f"{size(quota.max_memory_mib << 20)} of memory (max_memory_mib)"
        else:
            return
        raise AtCapacity(f"That would pass your quota of {passed}. {_FREE_ONE}", _RETRY_S, "quota")

    def _shortage(self, after: Resources, wanted: Resources, on_disk: bool = True) -> AtCapacity | None:
        limits, capacity = self._config.now.limits, self.capacity
        promised_mib = after.memory_mib + self._all_disks_in_memory_mib
        spare_disk_mib = capacity.free_disk_mib - limits.reserve_disk_mib
        if after.sandboxes > limits.max_sandboxes:
            reason = "host_full"
            why = f"it has room for {limits.max_sandboxes} sandboxes (limits.max_sandboxes)"
        elif promised_mib > (budget := self.memory_budget_mib):
            promised = f"{size(promised_mib << 20)} of memory, and it has {size(max(0, budget) << 20)}"
            reason = "host_memory"
            why = f"its sandboxes would be promised {promised} for them (limits.overcommit)"
        elif wanted.memory_mib > (capacity.free_memory_mib - self.reserve_memory_mib) * limits.overcommit:
            free = size(max(0, capacity.free_memory_mib) << 20)
            reason, why = "host_memory", f"it has only {free} of memory free (limits.reserve_memory_mib)"
        elif on_disk and after.disk_mib > spare_disk_mib * limits.overcommit:
            free = size(capacity.free_disk_mib << 20)
            reason, why = "host_disk", f"it has only {free} of disk free (limits.reserve_disk_mib)"
        else:
            return None
        return AtCapacity(f"The host is at capacity: {why}. {_FREE_ONE}", _RETRY_S, reason)
